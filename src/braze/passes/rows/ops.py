"""The operations whose kernels work on a tile of a row at a time. Each computes its operands as it reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Op
from braze.ir.indexing import axis_variables
from braze.ir.ops import Results, Types
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.ir.types import I32, DType, Shape, TensorType
from braze.plan.schedules.schedule import Schedule
from braze.runtime.target import WARP

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
_RUN_THREADS = 128


@dataclass(frozen=True)
class RowOp(Op):
    """A stage that brings its own tiling, and so joins no region."""

    updated: ClassVar[dict[int, int]] = {}
    """For each operand that it changes in place, the result that this becomes."""
    takes_consumers: ClassVar[bool] = False
    """Whether its emitter hands all results to `store_results` together, which can then apply maps to them."""
    is_nestable: ClassVar[bool] = False
    """Whether it can stand in a loop's kernel. There spare threads repeat the work of others, and values may lie
    anywhere. The first axis of its operands must number independent rows.
    """

    @property
    def cost(self) -> int:
        """Roughly, the instructions for each element."""
        return 8

    def for_slice(self, operands: Sequence[Shape]) -> RowOp:
        """The same operation for fewer rows."""
        return self

    def shared_bytes(self, operands: Types) -> int:
        """What it allocates besides exchanges, if it is nestable."""
        return 0

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        """The blocks that it takes, and the threads of each."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScanOp(RowOp):
    """Works along the middle one of three axes, which is the schedule's inner split."""

    combiner: Graph
    schedule: Schedule

    is_nestable: ClassVar[bool] = True

    def for_slice(self, operands: Sequence[Shape]) -> ScanOp:
        (before, _, after), (lines,) = axis_variables(operands[0]), self.schedule.outer
        wanted = min(lines.threads, ceil_power_of_two(before.extent * after.extent // lines.width))
        lines = replace(lines, axes=(before, after), threads=max(wanted, WARP // self.schedule.inner.threads))
        return replace(self, schedule=replace(self.schedule, outer=(lines,)))

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        return self.schedule.blocks, self.schedule.threads


@dataclass(frozen=True)
class TileTotals(ScanOp):
    """Combines each tile's elements in order. The total of a tile that passes the end of the row means nothing."""

    def result_types(self, operands: Types) -> Results:
        before, _, after = operands[0].shape
        return tuple(TensorType((before, self.schedule.inner.tiles, after), type.dtype) for type in operands)


@dataclass(frozen=True)
class ScanTiles(ScanOp):
    """Inclusive prefixes. If blocks share a row, the prefixes of its `TileTotals` follow as operands."""

    returned: tuple[tuple[int, DType], ...]
    """For each result, its operand and its type, which may be narrower than the combiner's."""

    takes_consumers: ClassVar[bool] = True

    def result_types(self, operands: Types) -> Results:
        return tuple(TensorType(operands[0].shape, dtype) for _, dtype in self.returned)


@dataclass(frozen=True)
class StagedOp(RowOp):
    """Works along the rows of matrices."""

    threads: int
    """The threads for each tile: a power of two."""
    held: int
    """The elements for each thread."""

    @property
    def tile(self) -> int:
        return self.threads * self.held

    def tiles(self, length: int) -> int:
        return ceil_div(length, self.tile)

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        return operands[0][0] * self.tiles(operands[0][1]), self.threads


@dataclass(frozen=True)
class SortOp(StagedOp):
    """A stable sort. A thread holds an odd number of neighbouring elements, so threads start in different banks."""

    less: Graph
    """Takes the leading operands, which are the keys, of one element and then of the other."""

    takes_consumers: ClassVar[bool] = True
    is_nestable: ClassVar[bool] = True

    @property
    def cost(self) -> int:
        return 128

    def shared_bytes(self, operands: Types) -> int:
        threads = self.launch([type.shape for type in operands])[1]
        return sum(threads * self.held * type.dtype.itemsize + 16 for type in operands)


@dataclass(frozen=True)
class SortTiles(SortOp):
    """Sorts each tile of each row."""

    rows: int
    """The rows that each block sorts."""
    returned: tuple[int, ...]
    """The operands that have a result."""

    @property
    def cost(self) -> int:
        return 72 * self.threads.bit_length()

    def for_slice(self, operands: Sequence[Shape]) -> SortTiles:
        return replace(self, rows=max(min(self.rows, ceil_power_of_two(operands[0][0])), WARP // self.threads))

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        return ceil_div(operands[0][0], self.rows) * self.tiles(operands[0][1]), self.threads * self.rows

    def result_types(self, operands: Types) -> Results:
        return tuple(operands[index] for index in self.returned)


@dataclass(frozen=True)
class MergeRuns(SortOp):
    """Merges neighbouring sorted runs in pairs."""

    run: int
    """The length of a run, in tiles."""

    def result_types(self, operands: Types) -> Results:
        return tuple(operands)


@dataclass(frozen=True)
class RadixOp(StagedOp):
    """Looks at one digit of the unsigned integers that are its first operand."""

    shift: int


@dataclass(frozen=True)
class CountDigits(RadixOp):
    """Counts the elements that have each digit, in each row and tile."""

    def result_types(self, operands: Types) -> Results:
        rows, length = operands[0].shape
        return (TensorType((rows, DIGITS, self.tiles(length)), I32),)


@dataclass(frozen=True)
class Distribute(RadixOp):
    """For operands words, starts, totals, *moved: moves the elements, in order, to where their digits belong.

    Of what `CountDigits` counted, `starts` has the sums over earlier tiles, and `totals` those of all tiles.
    """

    def result_types(self, operands: Types) -> Results:
        return tuple(operands[3:])


@dataclass(frozen=True)
class CombineRuns(RowOp):
    """For operands updates [count, width], their sorted keys, and a base: updates the base by each run of equal keys.

    The updates are cut into chunks. If there are several, the run that opens each may have begun in an earlier one.
    Its total is then left out of the base, and is a row of a second result instead.
    """

    fn: Fn | None
    """None keeps the last."""
    chunk: int
    width: int
    places: int
    """The key of the updates that are masked. All others are less."""
    unit: int
    offset: Expr
    """An update goes to `unit` times its key, plus this function of its column."""

    updated: ClassVar[dict[int, int]] = {2: 0}

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        count, columns = operands[0]
        return ceil_div(ceil_div(count, self.chunk) * (columns // self.width), _RUN_THREADS), _RUN_THREADS

    def result_types(self, operands: Types) -> Results:
        updates, _, base = operands
        chunks = ceil_div(updates.shape[0], self.chunk)
        return (base, TensorType((chunks, updates.shape[1]), updates.dtype)) if chunks > 1 else (base,)
