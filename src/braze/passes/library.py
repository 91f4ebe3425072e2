"""The operation that stands for a library call, once a pass has claimed some work for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir.graph import Op
from braze.ir.ops import Precision
from braze.ir.types import TensorType
from braze.runtime.executable.thunks import LibraryCall

TF32_PAYS = 1 << 22
"""The multiplications from which float32 work at default precision may use TF32."""


def permits_tf32(precision: Precision, multiplications: float) -> bool:
    return precision == "tf32" or (precision == "default" and multiplications >= TF32_PAYS)


@dataclass(frozen=True)
class LibraryOp(Op):
    call: LibraryCall
    results: tuple[TensorType, ...]
    offsets: tuple[int, ...] = ()
    """The element at which each leading operand starts, if not its first."""
    workspace_bytes: int = 0
    updates_last: bool = False
    """Whether its first result is its last operand, changed in place."""

    @property
    def name(self) -> str:
        return type(self.call).__name__.lower()

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return self.results
