"""What a machine must provide for the operations in `tile/asynchronous.py`, which says what each means."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from braze.codegen.tile.asynchronous import SLICE_BYTES, Multiply, Panels
from braze.native.builder import Value
from braze.runtime.executable.kernel import LINE_BYTES


def slice_offsets(op: Multiply, panels: Panels) -> list[int]:
    """Where the terms of each of a product's instructions start, in bytes from the operand's start."""
    starts = range(0, op.depth * op.dtype.itemsize, SLICE_BYTES)
    if panels.depth_is_minor:
        return [start // LINE_BYTES * panels.panel_bytes + start % LINE_BYTES for start in starts]
    return [start // op.dtype.itemsize * LINE_BYTES for start in starts]


class TensorUnit(ABC):
    """Emits into the code of one thread. Offsets, parities and coordinates are of type i32."""

    @abstractmethod
    def uniform(self, word: Value) -> Value: ...

    @abstractmethod
    def elect(self) -> Value: ...

    @abstractmethod
    def set_registers(self, count: int, *, grows: bool) -> None: ...

    @abstractmethod
    def init_barrier(self, offset: Value, arrivals: int) -> None: ...

    @abstractmethod
    def arrive(self, offset: Value, expected_bytes: int, mask: Value) -> None: ...

    @abstractmethod
    def wait(self, offset: Value, parity: Value) -> None: ...

    @abstractmethod
    def copy(self, map: int, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None: ...

    @abstractmethod
    def fence(self) -> None: ...

    @abstractmethod
    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        """An operand is its offset. A left one may be this thread's words instead, four for each instruction."""

    @abstractmethod
    def await_products(self, pending: int) -> None: ...

    @abstractmethod
    def read(self, accumulator: int) -> Value: ...

    @abstractmethod
    def write(self, accumulator: int, value: Value) -> None: ...
