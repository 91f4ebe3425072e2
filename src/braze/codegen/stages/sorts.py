"""Merge sort. Each thread makes a stretch of a merge on its own, once it has found where that starts in both runs.

Every position is clamped as it is used, so even a comparator that is no order stays inside the arrays.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.numbers import Number
from braze.codegen.stages.shared_tile import StagedKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import build
from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div
from braze.ir.types import I32
from braze.passes.rows.ops import MergeRuns, SortOp, SortTiles
from braze.plan.kernels.rows import RowStep

_MOST_UNROLLED_COST = 40
_PROBE_BITS = 4  # a search of device memory tries this power of two of places at once, since each iteration waits long

Element = Sequence[Tile]


class _Runs(NamedTuple):
    """Two sorted runs, one after the other."""

    begin: Number
    middle: Number
    end: Number

    def bounds(self, place: Number) -> tuple[Number, Number]:
        """The least and the greatest position that the first run can have reached when the merge reaches `place`."""
        return (place - (self.end - self.middle)).at_least(self.begin), place.at_most(self.middle)

    def in_second(self, place: Number, in_first: Number) -> Number:
        return self.middle + place - in_first


class _Sorting(StagedKernel):
    """A block's elements lie in shared memory, and each thread holds some neighbours in registers."""

    def __init__(self, step: RowStep, site: Site, op: SortOp, rows: int = 1) -> None:
        super().__init__(step, site, op, rows)
        self.op, self.key_count = op, len(op.less.parameters) // 2
        self.own = self.thread * op.held + self.register
        # A merge looks one element ahead.
        self.shared = [self.site.allocate(operand.dtype, self.capacity + 1) for operand in step.node.operands]

    def less(self, left: Element, right: Element) -> Number:
        graph, keys = self.op.less, [*left[: self.key_count], *right[: self.key_count]]
        elemental = Elemental(self.builder, Layout(), {}, dict(zip(graph.parameters, keys, strict=True)))
        return Number(self.builder, elemental.tile(Access(graph.results[0], ZERO)))

    def has_passed(self, runs: _Runs, place: Number, in_first: Number, keys: Callable[[Number], Element]) -> Number:
        """Whether all of the first run up to `in_first` is merged before `place`. It wins ties."""
        return ~self.less(keys(runs.in_second(place, in_first)), keys(in_first - 1))

    def fetch_keys(self, position: Number, ahead: int = 0) -> list[Tile]:
        return self.take(self.shared[: self.key_count], self.builder.lookup(position.tile, self.capacity) + ahead)

    def declare_held(self) -> list[Tile]:
        return self.declare([memory.dtype for memory in self.shared], self.register.variables)

    def put_held(self, held: Sequence[Tile]) -> None:
        with self.builder.step():
            self.put(self.shared, self.own, self.read(held))

    def merge(self, runs: _Runs, place: Number, halvings: Expr, held: Sequence[Tile]) -> None:
        """Assign to `held` the elements from `place` on of the merge of two runs in shared memory."""
        builder = self.builder
        with builder.step():
            bounds = [builder.declare(bound.tile, ()) for bound in runs.bounds(place)]
            with builder.loop(halvings):
                low, high = (Number(builder, bound) for bound in self.read(bounds))
                probe = (low + high + 1) >> 1
                passed = self.has_passed(runs, place, probe, self.fetch_keys)
                self.assign(bounds, [passed.choose(probe, low).tile, passed.choose(high, probe - 1).tile])

            in_first = Number(builder, builder.read(bounds[0]))
            in_second = runs.in_second(place, in_first)
            first, second, merged = self.fetch_keys(in_first), self.fetch_keys(in_second), []
            for _ in range(self.held):
                from_second = (in_second < runs.end) & ((runs.middle <= in_first) | self.less(second, first))
                source = from_second.choose(in_second, in_first)
                values = self.take(self.shared[self.key_count :], builder.lookup(source.tile, self.capacity))
                merged.append(builder.select(from_second.tile, second, first) + values)
                in_first, in_second = (
                    from_second.choose(in_first, source + 1),
                    from_second.choose(source + 1, in_second),
                )
                head = self.fetch_keys(source, 1)
                first = builder.select(from_second.tile, first, head)
                second = builder.select(from_second.tile, head, second)
            self.assign(held, self.stack(merged, self.register))

    def write(self, returned: Sequence[int]) -> None:
        with self.stripes() as flat:
            element = self.take(self.shared, flat)
            self.store_results([element[index] for index in returned], self.staged_layout(flat))


class SortKernel(_Sorting):
    def __init__(self, step: RowStep, site: Site, op: SortTiles) -> None:
        super().__init__(step, site, op, op.rows)
        with self.stripes(unrolled=step.stage.cost <= _MOST_UNROLLED_COST) as flat:
            self.put(self.shared, flat, self.elements(step.node.operands, self.staged_layout(flat)))
        held, member = self.declare_held(), self.thread % op.threads
        count = minimum(const(op.tile), self.length - self.tile_start)
        self._sort_held(held, count - member * op.held)
        self.put_held(held)
        if op.threads > 1:
            with self.builder.loop(const(op.threads.bit_length() - 1)) as level:
                self._merge_level(held, level, self.number(self.thread // op.threads * op.tile + count))
                self.put_held(held)
        self.write(op.returned)

    def _sort_held(self, held: Sequence[Tile], count: Expr) -> None:
        """Sorts a thread's first `count` elements by swapping neighbours, odd and even pairs in turn."""
        size = self.op.held
        with self.builder.step():
            self.assign(held, self.take(self.shared, self.own))
        with self.builder.loop(const(ceil_div(size, 2))):
            elements = self.unstack(self.read(held), self.register)
            for upper in [*range(1, size, 2), *range(2, size, 2)]:
                left, right = elements[upper - 1 : upper + 1]
                swap = self.builder.mask([upper + 1 - count], self.less(right, left).tile)
                elements[upper - 1] = self.builder.select(swap, right, left)
                elements[upper] = self.builder.select(swap, left, right)
            self.assign(held, self.stack(elements, self.register))

    def _merge_level(self, held: Sequence[Tile], level: Expr, row_end: Number) -> None:
        size, thread = self.op.held, self.number(self.thread)
        threads = self.number(const(1)) << self.number(level)  # for each run
        begin = (thread & threads * -2) * size
        runs = _Runs(*((begin + threads * (size * index)).at_most(row_end) for index in range(3)))
        self.merge(runs, (thread * size).at_most(row_end), level + size.bit_length(), held)


class MergeKernel(_Sorting):
    """A block finds the parts of two runs that make one tile of their merge, and merges those in shared memory."""

    def __init__(self, step: RowStep, site: Site, op: MergeRuns) -> None:
        super().__init__(step, site, op)
        run, zero = self.number(self.site.symbol(op.run, op.tiles(self.length))), self.number(ZERO)
        begin = self.number(self.tile_start // op.tile) & run * -2
        runs = _Runs(*(((begin + run * index) * op.tile).at_most(self.length) for index in range(3)))

        edge = self.builder.variable(ir.UNROLLED, 2).expr
        places = self.number(minimum(self.tile_start + edge * op.tile, const(self.length)))
        iterations = self.site.symbol(ceil_div((op.run * op.tile).bit_length(), _PROBE_BITS), 32 // _PROBE_BITS)
        reached = self._search(runs, places, iterations)
        (start, first), (stop, last) = (
            [Number(self.builder, tile) for tile in tiles] for tiles in self.unstack([places.tile, reached.tile], edge)
        )

        middle, end, second = last - first, stop - start, runs.in_second(start, first)
        with self.stripes() as flat:
            offset = self.number(flat)
            self.put(
                self.shared,
                flat,
                self._load(step.node.operands, (offset < middle).choose(first, second - middle) + offset),
            )
        held, place = self.declare_held(), self.number(self.thread * op.held).at_most(end)
        self.merge(_Runs(zero, middle, end), place, const((op.tile // 2).bit_length()), held)
        self.put_held(held)
        self.write(range(len(held)))

    def _load(self, operands: Sequence[Value], position: Number) -> list[Tile]:
        return self.elements(operands, self.layout(self.first_row, self.builder.lookup(position.tile, self.length)))

    def _search(self, runs: _Runs, place: Number, iterations: Expr) -> Number:
        """Where the first run is when the merge reaches `place`. Every warp finds it, a digit an iteration."""
        builder, keys = self.builder, self.step.node.operands[: self.key_count]
        low, high = runs.bounds(place)
        found = builder.declare(low.tile, low.tile.dims)
        with builder.loop(iterations) as iteration:
            low, shift = Number(builder, builder.read(found)), self.number((iterations - 1 - iteration) * _PROBE_BITS)
            probe = low + (self.number(self.thread % (1 << _PROBE_BITS)) << shift)
            within = probe.at_most(high)
            passed = (probe <= high) & self.has_passed(runs, place, within, lambda at: self._load(keys, at))
            masks = [1 << bit for bit in range(_PROBE_BITS)]
            furthest = builder.fold(
                Combiner.of(build.combiner(Fn.MAX, I32)), [passed.choose(probe, low).tile], (), masks
            )
            self.assign([found], furthest)
        return Number(builder, builder.read(found))
