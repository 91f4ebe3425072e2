"""The tensor unit of GPUs that lack TMA and `wgmma`, made from what a warp can do from sm_80.

All lanes of the copying warp share each box, with `cp.async`, and lay it out as TMA would. Each warp of a warpgroup
multiplies its own 16 rows with `mma.sync`, and has done so when `multiply` returns.
"""

from abc import abstractmethod
from collections.abc import Sequence

from braze.codegen.machines.base import WorkItem
from braze.codegen.machines.tensor_unit import TensorUnit, slice_offsets
from braze.codegen.tile.asynchronous import HALF_OF_TF32, TF32_NAN, Multiply, Panels
from braze.cost.tensor_cores import WARP_ROWS
from braze.devices.sim.abi import SWIZZLE_PERIOD, swizzled
from braze.ir.types import F32, DType
from braze.native.builder import Value, constant
from braze.runtime.executable.kernel import LINE_BYTES, TensorMap
from braze.runtime.target import WARP

VECTOR_BYTES = 16
_VECTORS_IN_LINE = LINE_BYTES // VECTOR_BYTES


class WarpUnit(TensorUnit):
    def __init__(self, item: WorkItem, accumulators: int) -> None:
        self.item, self.function = item, item.function
        self._sums = [self.function.variable(constant("float", 0)) for _ in range(accumulators)]
        self._lane = self.function.binary("and", item.item, WARP - 1)

    @abstractmethod
    def _copy_vector(self, offset: Value, source: Value, length: Value) -> None:
        """Starts to copy `length` bytes, an i32 of at most a vector, and fills the rest of the vector with zeros."""

    @abstractmethod
    def _hold_until_copied(self, barrier: Value) -> None:
        """Keeps the mbarrier's phase from ending before the copies that this thread has started."""

    @abstractmethod
    def _load_matrices(self, offset: Value, *, transposed: bool) -> list[Value]:
        """`ldmatrix` of four matrices. Lane l gives the offset of row `l % 8` of matrix `l // 8`."""

    @abstractmethod
    def _mma(self, dtype: DType, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        """`mma.sync` of 16 rows, 8 columns and 8 words of depth, with four words, two words and four floats a lane."""

    def elect(self) -> Value:
        return constant("i1", 1)

    def copy(self, view: TensorMap, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None:
        f, (minor, major, plane) = self.function, coordinates
        within = f.mul(f.binary("urem", self._lane, _VECTORS_IN_LINE), VECTOR_BYTES)
        start = f.add(f.mul(f.cast("zext", minor, "i64"), view.itemsize), f.cast("zext", within, "i64"))
        remaining = f.intrinsic("smax", f.sub(view.extents[0] * view.itemsize, start), constant("i64", 0))
        length = f.cast("trunc", f.intrinsic("smin", remaining, constant("i64", VECTOR_BYTES)), "i32")
        start = f.add(f.add(start, view.offset), f.mul(f.cast("zext", plane, "i64"), view.strides[1]))
        together = WARP // _VECTORS_IN_LINE
        with f.loop(0, constant("i32", view.lines // together)) as turn:
            line = f.add(f.mul(turn, together), f.binary("udiv", self._lane, _VECTORS_IN_LINE))
            row = f.add(major, line)
            source = f.add(start, f.mul(f.cast("zext", row, "i64"), view.strides[0]))
            self._copy_vector(
                f.add(offset, swizzled(f, f.add(f.mul(line, LINE_BYTES), within))),
                f.offset(self.item.buffers[view.buffer], source),
                f.select(f.compare("ult", row, view.extents[1]), length, 0),
            )

    def arrive_after_copies(self, offset: Value, copied_bytes: int) -> None:
        self._hold_until_copied(offset)
        self.item.warp_barrier()
        self.arrive(offset, self.function.compare("eq", self._lane, 0))

    def _operand(self, start: Value, panels: Panels, outer: Value | int, distance: int) -> list[Value]:
        """The words of one instruction's depth in 16 rows or columns. Those begin at `outer`, and `distance` bytes on
        from there. The first two words are the first half of the depth, for eight each.
        """
        f, lane = self.function, self._lane
        row, (upper, deeper) = f.binary("and", lane, 7), (f.binary("and", f.binary("lshr", lane, n), 1) for n in (3, 4))
        own = f.add(f.mul(upper, 8), outer)
        if panels.depth_is_minor:
            place = f.add(f.mul(f.add(own, row), LINE_BYTES), f.mul(deeper, VECTOR_BYTES))
        else:
            place = f.add(f.mul(f.add(f.mul(deeper, 8), row), LINE_BYTES), f.mul(own, 2))
        periods, rest = divmod(distance, SWIZZLE_PERIOD)
        place = f.add(f.add(start, swizzled(f, f.add(place, rest))), periods * SWIZZLE_PERIOD)
        return self._load_matrices(place, transposed=not panels.depth_is_minor)

    def _as_terms(self, words: Sequence[Value], dtype: DType) -> Sequence[Value]:
        """Rounds float32, whose low 13 bits tensor cores ignore. Adding to the bits of a NaN could make it a number."""
        if dtype != F32:
            return words
        f = self.function
        numbers = [f.cast("bitcast", word, "float") for word in words]
        return [
            f.select(f.compare("oeq", number, number), f.add(word, HALF_OF_TF32), TF32_NAN)
            for word, number in zip(words, numbers)
        ]

    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        f, dtype, panels = self.function, op.dtypes[0], op.right_panels
        rows = f.mul(f.binary("and", f.binary("udiv", self.item.item, WARP), 3), WARP_ROWS)
        numbers = range(op.first, op.first + op.columns // 2)
        sums = [self.read(number) if op.adds else constant("float", 0) for number in numbers]
        for index, deeper in enumerate(slice_offsets(op, panels)):
            if isinstance(left, Value):
                assert op.left_panels
                words = self._operand(left, op.left_panels, rows, slice_offsets(op, op.left_panels)[index])
            else:
                words = list(left[4 * index : 4 * index + 4])
            terms = self._as_terms(words, dtype)
            for column in range(0, op.columns, 16):
                panel, within = divmod(column * dtype.itemsize, LINE_BYTES)
                across = column * LINE_BYTES if panels.depth_is_minor else panel * panels.panel_bytes + within
                both = self._as_terms(self._operand(right, panels, 0, deeper + across), dtype)
                for half in range(min(2, (op.columns - column) // 8)):
                    own = slice(column // 2 + 4 * half, column // 2 + 4 * half + 4)
                    sums[own] = self._mma(dtype, terms, both[half::2], sums[own])
        for number, value in zip(numbers, sums):
            self.write(number, value)

    def await_products(self, pending: int) -> None:
        self.item.warp_barrier()

    def read(self, accumulator: int) -> Value:
        return self._sums[accumulator].get()

    def write(self, accumulator: int, value: Value) -> None:
        self._sums[accumulator].set(value)
