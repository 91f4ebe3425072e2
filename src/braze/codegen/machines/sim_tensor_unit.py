"""The tensor units on the simulator. Each operation happens at the moment that best shows a missing wait.

A copy happens as soon as it is started, and a warpgroup's product only when it is awaited.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from braze.codegen.machines.base import WorkItem
from braze.codegen.machines.tensor_unit import TensorUnit
from braze.codegen.machines.warp_unit import VECTOR_BYTES, WarpUnit
from braze.codegen.tile.asynchronous import Multiply
from braze.devices.sim import abi
from braze.devices.sim.abi import Wait
from braze.ir.types import DType
from braze.native.builder import Function, Value, constant, vector
from braze.native.records import View, is_clear
from braze.runtime.executable.kernel import LINE_BYTES, TensorMap
from braze.runtime.target import WARP

if TYPE_CHECKING:
    from braze.codegen.machines.sim import SimItem


class _SimulatedUnit(TensorUnit):
    def __init__(self, item: "SimItem", new_site: Callable[[Wait], int]) -> None:
        self.item: WorkItem = item
        self.function: Function = item.function
        self._new_site = new_site
        self._service, self._checked = item.function.service, item.function.real_address
        self.unfenced = self.function.variable(constant("i1", 0))
        """Whether this thread has written to a panel since its last fence."""

    def _shared(self, offset: Value) -> Value:
        return self.function.offset(self.item.scratch, offset)

    def _barrier(self, offset: Value) -> Value:
        return self._checked(abi.WRITE, self._shared(offset), "i64", 8)

    def uniform(self, word: Value) -> Value:
        return word

    def init_barrier(self, offset: Value, arrivals: int) -> None:
        self._service(abi.INIT_BARRIER, "void", self._barrier(offset), arrivals)

    def arrive(self, offset: Value, mask: Value) -> None:
        with self.function.when(mask):
            self._service(abi.ARRIVE, "void", self._barrier(offset), 1, 0, self.unfenced.get())

    def wait(self, offset: Value, parity: Value) -> None:
        self._service(abi.AWAIT_PHASE, "void", self._new_site(Wait.MBARRIER), self._barrier(offset), parity)

    def fence(self) -> None:
        self.unfenced.set(0)


class SimulatedWarpUnit(_SimulatedUnit, WarpUnit):
    def __init__(self, item: "SimItem", accumulators: int, new_site: Callable[[Wait], int]) -> None:
        _SimulatedUnit.__init__(self, item, new_site)
        WarpUnit.__init__(self, item, accumulators)
        self._given, self._taken = (self.function.stack(vector("i32", count)) for count in (6, 4))

    def _copy_vector(self, offset: Value, source: Value, length: Value) -> None:
        f = self.function
        f.store(constant(vector("i8", VECTOR_BYTES), 0), self._shared(offset), VECTOR_BYTES)
        with f.when(f.compare("ne", length, 0)):
            self._checked(abi.READ, source, "i8", VECTOR_BYTES)
        with f.loop(0, length) as byte:
            f.store(f.load("i8", f.offset(source, byte)), self._shared(f.add(offset, byte)))

    def _hold_until_copied(self, barrier: Value) -> None:
        pass

    def _four(self, type: str) -> list[Value]:
        taken = self.function.load(vector(type, 4), self._taken)
        return [self.function.extract(taken, index) for index in range(4)]

    def _load_matrices(self, offset: Value, *, transposed: bool) -> list[Value]:
        row = self._checked(abi.READ, self._shared(offset), vector("i8", VECTOR_BYTES), VECTOR_BYTES)
        self._service(abi.LOAD_MATRICES, "void", self._new_site(Wait.MMA), row, int(transposed), self._taken)
        return self._four("i32")

    def _mma(self, dtype: DType, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        f, type = self.function, abi.PRODUCT_TYPES.index(dtype)
        f.store(f.pack([*left[::2], *left[1::2], *right]), self._given, 4)
        f.store(f.pack(sums), self._taken)
        self._service(abi.MMA, "void", self._new_site(Wait.MMA), type, self._given, self._taken)
        return self._four("float")


class SimulatedHopperUnit(_SimulatedUnit):
    def __init__(self, item: "SimItem", accumulators: int, new_site: Callable[[Wait], int]) -> None:
        super().__init__(item, new_site)
        f = self.function
        self._accumulators = f.stack(f"[{accumulators} x float]")
        self._queue = View(f, abi.Queue, f.stack(f"[{ctypes.sizeof(abi.Queue) + abi.QUEUED_BYTES} x i8]"))
        self._queue["started"] = self._queue["ended"] = 0
        self._product = View(f, abi.Product, f.stack(f"[{ctypes.sizeof(abi.Product)} x i8]"))
        self._words = f.stack(f"[{abi.MOST_WORDS} x i32]")

    def elect(self) -> Value:
        self.item.warp_barrier()
        return is_clear(self.function, self.function.binary("and", self.item.item, WARP - 1))

    def set_registers(self, count: int, *, grows: bool) -> None:
        self.item.warp_barrier()

    def arrive_after_copies(self, offset: Value, copied_bytes: int) -> None:
        self._service(abi.ARRIVE, "void", self._barrier(offset), 1, copied_bytes, self.unfenced.get())

    def copy(self, view: TensorMap, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None:
        f = self.function
        size, start = view.itemsize, [f.cast("sext", each, "i64") for each in coordinates]
        type = f"i{8 * size}"
        with f.loop(0, constant("i64", view.lines)) as line, f.loop(0, constant("i64", LINE_BYTES // size)) as index:
            point = f.add(start[0], index), f.add(start[1], line), start[2]
            inside, source = constant("i1", 1), constant("i64", view.offset)
            for coordinate, extent, stride in zip(point, view.extents, (size, *view.strides)):
                inside = f.binary("and", inside, f.compare("ult", coordinate, extent))
                source = f.add(source, f.mul(coordinate, stride))
            element = f.variable(constant(type, 0))
            with f.when(inside):
                element.set(f.load(type, f.offset(self.item.buffers[view.buffer], source), size))
            place = f.add(f.cast("zext", offset, "i64"), f.add(f.mul(line, LINE_BYTES), f.mul(index, size)))
            value = self._as_tf32(element.get()) if view.rounds_to_tf32 else element.get()
            f.store(value, self._shared(abi.swizzled(f, place)), size)
        self._service(abi.ARRIVE, "void", self._barrier(barrier), 0, -view.lines * LINE_BYTES, constant("i1", 0))

    def _as_tf32(self, bits: Value) -> Value:
        """Rounds to nearest even."""
        f = self.function
        rounded = f.add(f.add(bits, 0xFFF), f.binary("and", f.binary("lshr", bits, 13), 1))
        return f.select(f.compare("ugt", f.binary("and", bits, 2**31 - 1), 0x7F800000), 2**31 - 1, rounded)

    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        f, product = self.function, self._product
        product["shared"] = self._checked(abi.READ, self.item.scratch, "i8", 1)
        product["sums"] = f.offset(self._accumulators, op.first, "float")
        product["columns"], product["depth"], product["adds"] = op.columns, op.depth, int(op.adds)
        product["left_type"], product["right_type"] = map(abi.PRODUCT_TYPES.index, op.dtypes)
        for name, operand, panels in (("left", left, op.left_panels), ("right", right, op.right_panels)):
            if isinstance(operand, Value):
                assert panels
                product[name] = f.cast("zext", operand, "i64")
                product[f"{name}_depth_is_minor"], product[f"{name}_panel_bytes"] = map(int, panels)
            else:
                product[name] = abi.IN_REGISTERS
                f.store(f.pack(operand), self._words, 4)
        self._service(
            abi.START_PRODUCT, "void", self._new_site(Wait.MMA), self._queue.address, product.address, self._words
        )

    def await_products(self, pending: int) -> None:
        self._service(abi.END_PRODUCTS, "void", self._new_site(Wait.MMA), self._queue.address, pending)

    def read(self, accumulator: int) -> Value:
        return self.function.load("float", self.function.offset(self._accumulators, accumulator, "float"))

    def write(self, accumulator: int, value: Value) -> None:
        self.function.store(value, self.function.offset(self._accumulators, accumulator, "float"))
