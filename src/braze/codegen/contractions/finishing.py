"""Runs a contraction's finishers, and stores its results.

A thread's accumulators are pairs of elements from two rows. Each warp passes them through a slab of shared memory, a
chunk of columns at a time, so that finishers load and store whole vectors along rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from braze.codegen.contractions.block import Block, EarlyLoads, ResultTile, clamped, vector_in
from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Layout
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import Fragment, ReadAccumulators
from braze.codegen.tile.ir import Combiner, Tile
from braze.cost.tensor_cores import SLAB_BYTES, WARP_ROWS, spare_registers
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr, const
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div
from braze.ir.types import F32, I32, DType
from braze.passes.contractions.boxes import ALIGNMENT
from braze.plan.contractions.finishers import chunk_columns
from braze.plan.contractions.step import Finisher
from braze.plan.schedules.schedule import Scope
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import WARP

T = TypeVar("T")

_PREFETCHED_BYTES = 64
_Reducer = Callable[[Finisher, Elemental], tuple[Sequence[Tile], tuple[Expr, ...]]]


def _run(block: Block, columns: int, elemental: Elemental, held: dict[Value, Tile], reduce: _Reducer | None) -> None:
    """Runs the finishers of one frame. All is computed first, since a result may take the memory of an input."""
    builder, step, excesses = block.builder, block.step, elemental.layout.excesses
    stores: list[tuple[Value, Tile, Expr, Tile, Combiner | None]] = [
        (result, held[result], step.held[result][0], builder.mask(excesses), None)
        for result in step.results
        if step.held[result][1] == columns
    ]
    for finisher in (each for each in step.finishers if each.columns == columns):
        stage, op = finisher.stage, finisher.stage.node.op
        if stage.is_reduction:
            assert reduce
            tiles, others = reduce(finisher, elemental)
            mask = builder.mask(others)
        else:
            tiles = [elemental.tile(Access(source, stage.point)) for source in stage.sources]
            mask = builder.mask(excesses, *tiles[1:2])
        if stage.outputs[0] in step.held:
            held[stage.outputs[0]] = tiles[0]
        combiner = Combiner.of(op.combiner) if isinstance(op, ops.Scatter) and op.combiner else None
        stores += [(output, tile, stage.destination, mask, combiner) for output, tile in zip(stage.outputs, tiles)]
    for value, tile, position, mask, combiner in stores:
        if value in step.writes:
            place = block.site.places[value]
            builder.store(ir.Store((place.memory,), place.locate(elemental.locate(position)), combiner), [tile], mask)


def finish_rows(block: Block, tile: ResultTile, fragment: Fragment, held: dict[Value, Tile]) -> None:
    """`held` has a sweep's results for each row, in the layout of `fragment`. It gains those of the finishers."""
    member, row, _ = block.step.frame()
    own = block.warp_row(tile) + block.fragment_point(fragment)[0]
    layout = Layout({member: tile.batch, row: clamped(own, row.extent)}, (own - row.high, block.lane % 4))
    _run(block, 0, block.elemental(layout, held), held, None)


class Finishing:
    """Finishes the results that have one number of columns. It is made before they are computed, to start its loads."""

    def __init__(self, block: Block, tile: ResultTile, results: Sequence[Value], *, mirrored: bool = False) -> None:
        """If `mirrored`, it finishes the elements of a symmetric result that lie across the diagonal from the tile."""
        self.block, self.builder, self.tile, self.results = block, block.builder, tile, results
        self.mirrored = mirrored
        self.columns, self.chunk = results[0].shape[2], chunk_columns(results, block.tiling)
        self.chunks = block.tiling.width(self.columns) // self.chunk
        self.finishers = [each for each in block.step.finishers if each.columns == self.columns]
        height, length = self._oriented(WARP_ROWS, self.chunk)
        width = math.gcd(self.columns, length // 2, *(ALIGNMENT // result.dtype.itemsize for result in results))
        self.lanes = min(length // width, WARP)
        """How many lanes lie along each row."""
        self.down = self.builder.variable(ir.UNROLLED, height * self.lanes // WARP).expr
        self.across = self.builder.variable(ir.UNROLLED, length // width // self.lanes).expr
        self.element = self.builder.variable(ir.VECTOR, width).expr
        self.row = self.down * (WARP // self.lanes) + block.lane // self.lanes
        self.start = (self.across * self.lanes + block.lane % self.lanes) * width
        wanted = [Access(source, each.stage.point) for each in self.finishers for source in each.stage.sources]
        self._loads = block.plain_loads(wanted, block.step.held)
        self._early = EarlyLoads(block, self._loads, self._layout(ZERO), spare_registers(block.work, block.tiling))
        for load in () if mirrored else self._loads:
            self._prefetch(load)

    def _oriented(self, row: T, column: T) -> tuple[T, T]:
        return (column, row) if self.mirrored else (row, column)

    def _corner(self, chunk: Expr) -> tuple[Expr, Expr]:
        """The first row and column of a warp's chunk of the tile."""
        return self.block.warp_row(self.tile), (self.tile.column * self.chunks + chunk) * self.chunk

    def _beyond_diagonal(self, chunk: Expr) -> Expr:
        """Positive if a chunk is not to be finished. Those that meet the tile's own rows are not mirrored."""
        rows = self.block.tiling.rows
        end = (self.tile.row + (not self.mirrored)) * rows
        return self._corner(chunk)[1] + 1 - end if self.block.work.is_symmetric else ZERO

    def _prefetch(self, load: Access) -> None:
        """Otherwise every block would want its share of a large array at once, when its products end."""
        block, (member, row, column) = self.block, self.block.step.frame(self.columns)
        if {row, column} <= load.position.variables:
            width, run = self.chunks * self.chunk, _PREFETCHED_BYTES // load.value.dtype.itemsize
            number = self.builder.variable(ir.UNROLLED, ceil_div(width, 2 * run)).expr * 2 + block.lane % 2
            coordinates = {
                member: self.tile.batch,
                row: clamped(block.warp_row(self.tile) + block.lane // 2, row.extent),
                column: clamped(self.tile.column * width + number * run, self.columns),
            }
            place = block.loaded[load.value]
            self.builder.issue(ir.Prefetch(place.memory, place.locate(load.position.substitute(coordinates))))

    def _layout(self, chunk: Expr, spans: tuple[int, int] = (1, 1)) -> Layout:
        """The layout of a chunk. With `spans`, every register has the first row or column of the span that it is in."""
        variables, (row, column) = self.block.step.frame(self.columns), self._oriented(*self._corner(chunk))
        row, column = row + (self.row if spans[0] == 1 else 0), column + (self.start if spans[1] == 1 else 0)
        points = (
            vector_in(row, ZERO, variables[1].extent),
            vector_in(column, self.element * (spans[1] == 1), self.columns),
        )
        coordinates = self.tile.batch, *(coordinate for coordinate, _ in points)
        return Layout(dict(zip(variables, coordinates)), tuple(excess for _, excess in points))

    def _through_slab(self, write: Callable[[], None], position: Expr, dtype: DType) -> Tile:
        self.builder.issue(ir.Barrier(Scope.WARP))
        write()
        self.builder.issue(ir.Barrier(Scope.WARP))
        return self.builder.current(self.block.shared(dtype), self._slab(dtype) + position)

    def _slab(self, dtype: DType) -> Expr:
        return (self.block.consumer * SLAB_BYTES + self.block.slabs) // dtype.itemsize

    def _put(self, values: Tile, position: Expr, *excesses: Expr) -> None:
        store = ir.Store((self.block.shared(values.dtype),), self._slab(values.dtype) + position)
        self.builder.store(store, [values], self.builder.mask(excesses))

    def _chunk_of(self, result: Value, first: int, chunk: Expr) -> Tile:
        """Accumulators have fixed names, so a branch for each chunk writes them. The pitch spreads the banks."""
        builder, size, fragment = self.builder, result.dtype.itemsize, self.block.fragment(None, self.chunk)
        pitch = WARP_ROWS + 4 * (size == 4) if self.mirrored else LINE_BYTES // size + 8
        row, column = self.block.fragment_point(fragment)
        row, column = self._oriented(row, column + fragment.element.expr)

        def write() -> None:
            for number in range(self.chunks):
                with builder.branch(builder.mask([chunk - number, number - chunk]), uniform=True):
                    read = ReadAccumulators(first + number * self.chunk // 2, fragment)
                    sums = builder.obtain(read, I32 if result.dtype == I32 else F32, dims=fragment)
                    self._put(builder.convert(sums, result.dtype), row * pitch + column)

        return self._through_slab(write, self.row * pitch + self.start + self.element, result.dtype)

    def _row_value(self, values: Tile, fragment: Fragment) -> Tile:
        row = self.block.fragment_point(fragment)[0]
        return self._through_slab(lambda: self._put(values, row, self.block.lane % 4), self.row, values.dtype)

    def _reduced(self, finisher: Finisher, elemental: Elemental) -> tuple[Sequence[Tile], tuple[Expr, ...]]:
        """The partial results of a chunk, and the excesses of the threads that are not to store them."""
        builder, (stage, _, (rows, columns)), lane = self.builder, finisher, self.block.lane
        assert isinstance(stage.node.op, ops.Reduce)
        values = [elemental.tile(Access(source, stage.point)) for source in stage.sources]
        identities = [elemental.tile(Access(each, ZERO)) for each in stage.node.operands[len(values) :]]
        values = builder.select(builder.mask(elemental.layout.excesses), values, identities)
        folded = (self.down.variables if rows > 1 else frozenset()) | (
            self.across.variables | self.element.variables if columns > 1 else frozenset()
        )
        masks = [1 << bit for bit in range(5) if (columns if 1 << bit < self.lanes else rows) > 1]
        repeats = lane // self.lanes * (rows > 1), lane % self.lanes * (columns > 1)
        totals = builder.fold(Combiner.of(stage.node.op.combiner), values, folded, masks)
        return totals, (*repeats, *self._layout(self._chunk, finisher.spans).excesses)

    def run(self, firsts: Mapping[Value, int], rows: Mapping[Value, Tile], fragment: Fragment | None = None) -> None:
        """`firsts` has each result's first accumulator, and `rows` the values of whole rows, laid out as `fragment`."""
        needed = {read.value for each in self.finishers for read in each.stage.reads}
        held = {value: self._row_value(tile, fragment) for value, tile in rows.items() if fragment and value in needed}
        with self.builder.loop(const(self.chunks)) as self._chunk:
            following = self._layout(clamped(self._chunk + 1, self.chunks)) if self.chunks > 1 else None
            early = self._early.advance(following)
            with self.builder.when(self._beyond_diagonal(self._chunk), uniform=True):
                elemental = self.block.elemental(self._layout(self._chunk), held, early)
                for load in self._loads:  # They are under way while the chunk passes through the slab.
                    elemental.tile(load)
                held |= {result: self._chunk_of(result, firsts[result], self._chunk) for result in self.results}
                _run(self.block, self.columns, elemental, held, self._reduced)
