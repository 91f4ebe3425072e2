"""Hopper's asynchronous units on the simulator, each at the moment that best shows a missing wait.

A copy happens as soon as it is started, and a product only when it is awaited.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from braze.codegen.machines.base import Prototype
from braze.codegen.machines.tensor_unit import TensorUnit
from braze.codegen.tile.asynchronous import Multiply
from braze.devices.sim import abi
from braze.devices.sim.abi import Wait
from braze.native.builder import Value, constant
from braze.native.records import View, is_clear
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import WARP

if TYPE_CHECKING:
    from braze.codegen.machines.sim import SimItem


class SimulatedUnit(TensorUnit):
    def __init__(self, item: "SimItem", prototype: Prototype, new_site: Callable[[Wait], int]) -> None:
        self.item, self.function, self._maps, self._new_site = item, item.function, prototype.tensor_maps, new_site
        f = self.function
        self._accumulators = f.stack(f"[{prototype.accumulators} x float]")
        self._queue = View(f, abi.Queue, f.stack(f"[{ctypes.sizeof(abi.Queue) + abi.QUEUED_BYTES} x i8]"))
        self._queue["started"] = self._queue["ended"] = 0
        self._product = View(f, abi.Product, f.stack(f"[{ctypes.sizeof(abi.Product)} x i8]"))
        self._words = f.stack(f"[{abi.MOST_WORDS} x i32]")
        self.unfenced = f.variable(constant("i1", 0))
        """Whether this thread has written to a panel since its last fence."""

    def _shared(self, offset: Value) -> Value:
        return self.function.offset(self.item.scratch, offset)

    def _barrier(self, offset: Value) -> Value:
        return self.function.real_address(abi.WRITE, self._shared(offset), "i64", 8)

    def uniform(self, word: Value) -> Value:
        return word

    def elect(self) -> Value:
        self.item.warp_barrier()
        return is_clear(self.function, self.function.binary("and", self.item.item, WARP - 1))

    def set_registers(self, count: int, *, grows: bool) -> None:
        self.item.warp_barrier()

    def init_barrier(self, offset: Value, arrivals: int) -> None:
        self.function.service(abi.INIT_BARRIER, "void", self._barrier(offset), arrivals)

    def arrive(self, offset: Value, expected_bytes: int, mask: Value) -> None:
        with self.function.when(mask):
            self.function.service(abi.ARRIVE, "void", self._barrier(offset), 1, expected_bytes, self.unfenced.get())

    def wait(self, offset: Value, parity: Value) -> None:
        self.function.service(abi.AWAIT_PHASE, "void", self._new_site(Wait.MBARRIER), self._barrier(offset), parity)

    def copy(self, map: int, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None:
        f, view = self.function, self._maps[map]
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
        f.service(abi.ARRIVE, "void", self._barrier(barrier), 0, -view.lines * LINE_BYTES, constant("i1", 0))

    def _as_tf32(self, bits: Value) -> Value:
        """Rounds to nearest even."""
        f = self.function
        rounded = f.add(f.add(bits, 0xFFF), f.binary("and", f.binary("lshr", bits, 13), 1))
        return f.select(f.compare("ugt", f.binary("and", bits, 2**31 - 1), 0x7F800000), 2**31 - 1, rounded)

    def fence(self) -> None:
        self.unfenced.set(0)

    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        f, product = self.function, self._product
        product["shared"] = f.real_address(abi.READ, self.item.scratch, "i8", 1)
        product["sums"] = f.offset(self._accumulators, op.first, "float")
        product["columns"], product["depth"], product["adds"] = op.columns, op.depth, int(op.adds)
        product["type"] = abi.PRODUCT_TYPES.index(op.dtype)
        for name, operand, panels in (("left", left, op.left_panels), ("right", right, op.right_panels)):
            if isinstance(operand, Value):
                assert panels
                product[name] = f.cast("zext", operand, "i64")
                product[f"{name}_depth_is_minor"], product[f"{name}_panel_bytes"] = map(int, panels)
            else:
                product[name] = abi.IN_REGISTERS
                f.store(f.pack(operand), self._words, 4)
        f.service(
            abi.START_PRODUCT, "void", self._new_site(Wait.MMA), self._queue.address, product.address, self._words
        )

    def await_products(self, pending: int) -> None:
        self.function.service(abi.END_PRODUCTS, "void", self._new_site(Wait.MMA), self._queue.address, pending)

    def read(self, accumulator: int) -> Value:
        return self.function.load("float", self.function.offset(self._accumulators, accumulator, "float"))

    def write(self, accumulator: int, value: Value) -> None:
        self.function.store(value, self.function.offset(self._accumulators, accumulator, "float"))
