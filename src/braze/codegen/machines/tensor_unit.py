"""What a machine must provide for the operations in `tile/asynchronous.py`, which says what each means."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from braze.codegen.tile.asynchronous import SLICE_BYTES, Multiply, Panels
from braze.native.builder import Value
from braze.runtime.executable.kernel import LINE_BYTES, TensorMap


def slice_offsets(op: Multiply, panels: Panels) -> list[int]:
    """Where the terms of each of a product's instructions start, in bytes from the operand's start."""
    size = op.dtypes[0].itemsize
    starts = range(0, op.depth * size, SLICE_BYTES)
    if panels.depth_is_minor:
        return [start // LINE_BYTES * panels.panel_bytes + start % LINE_BYTES for start in starts]
    return [start // size * LINE_BYTES for start in starts]


class TensorUnit(ABC):
    """Emits into the code of one thread. Offsets, parities and coordinates are of type i32."""

    @abstractmethod
    def uniform(self, word: Value) -> Value: ...

    @abstractmethod
    def elect(self) -> Value: ...

    def set_registers(self, count: int, *, grows: bool) -> None:
        raise ValueError("only Hopper moves registers between warps")

    @abstractmethod
    def init_barrier(self, offset: Value, arrivals: int) -> None: ...

    @abstractmethod
    def arrive(self, offset: Value, mask: Value) -> None: ...

    @abstractmethod
    def arrive_after_copies(self, offset: Value, copied_bytes: int) -> None: ...

    @abstractmethod
    def wait(self, offset: Value, parity: Value) -> None: ...

    @abstractmethod
    def copy(self, view: TensorMap, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None: ...

    def fence(self) -> None:  # noqa: B027
        """Only `wgmma` needs one."""

    @abstractmethod
    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        """An operand is its offset. A left one may be this thread's words instead, four for each instruction."""

    @abstractmethod
    def await_products(self, pending: int) -> None: ...

    @abstractmethod
    def read(self, accumulator: int) -> Value: ...

    @abstractmethod
    def write(self, accumulator: int, value: Value) -> None: ...
