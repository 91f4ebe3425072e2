"""Scans a tile: within each thread's run of neighbours, across the warp, over its unrolled runs, then across warps.

A combiner need have no identity, so a prefix comes with the number of elements in it, and counts only if there are any.
"""

import itertools
from collections.abc import Sequence

from braze.codegen.stages.layout import Grid, Layout, place
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.indexing import axis_variables
from braze.passes.rows.ops import ScanOp, ScanTiles, TileTotals
from braze.plan.kernels.rows import RowStep
from braze.runtime.target import WARP

Tiles = Sequence[Tile]


class ScanKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: ScanOp) -> None:
        super().__init__(step, site)
        self.combiner, count = Combiner.of(op.combiner), len(op.combiner.results)
        self.operands, self.carried = step.node.operands[:count], step.node.operands[count:]
        # Totals are taken backwards, so that what the scan reads first is still in the cache.
        block = self.blocks - 1 - self.block if isinstance(op, TileTotals) else self.block
        grid = Grid(self.builder, op.schedule, block, self.thread)
        self.along, (self.across,) = grid.inner, grid.outer
        self.lines = self.across.layout(ZERO)

        split = self.along.split
        self.in_warp = min(split.threads, max(WARP // self.along.thread_stride, 1))
        self.warp, self.member = self.along.thread // self.in_warp, self.along.thread % self.in_warp
        self.stretch = self.warp * split.unroll + self.along.unrolled
        """Numbers what a warp holds in one unrolled register."""
        if isinstance(op, ScanTiles):
            self._emit_prefixes([index for index, _ in op.returned])
        else:
            self._emit_totals()

    def _emit_totals(self) -> None:
        elements = self.elements(self.operands, self._layout(self.along.tile_start(ZERO)))
        _, totals = self._scan(elements, elements, ZERO)
        self.store_results(totals, self._in_totals(self.along.block) | Layout(excesses=(self.along.thread,)))

    def _in_totals(self, tile: Expr) -> Layout:
        _, axis, _ = axis_variables((1, self.along.split.tiles, 1))
        return self.lines | Layout({axis: tile})

    def _emit_prefixes(self, returned: Sequence[int]) -> None:
        builder, along = self.builder, self.along
        carry = self.declare([operand.dtype for operand in self.operands], self.across.registers)
        if self.carried:
            self.assign(carry, self.elements(self.carried, self._in_totals((along.block - 1) % along.split.tiles)))
        with builder.loop(along.iterations) as counter:
            start = along.tile_start(counter)
            layout = self._layout(start)
            prefixes, totals = self._scan(self.elements(self.operands, layout), self.read(carry), start)
            self.assign(carry, totals)
            self.store_results([prefixes[index] for index in returned], layout)

    def _layout(self, start: Expr) -> Layout:
        """What lies past the end of a row repeats other elements, and reaches no prefix that is stored."""
        split, element = self.along.split, self.along.element
        start += (self.stretch * self.in_warp + self.member) * split.width
        if split.extent % split.width == 0:
            return self.lines | place(split, start, element)
        last = split.extent - 1
        return self.lines | Layout({split.axes[0]: minimum(start + element, const(last))}, (start + element - last,))

    def _combine(self, left: Tiles, right: Tiles) -> Tiles:
        return self.builder.combine(self.combiner, left, right)

    def _extend(self, prefix: Tiles, count: Expr, values: Tiles) -> Tiles:
        """`values` after a prefix that is empty where `count` is zero."""
        if not count.high:
            return values
        return self.builder.select(self.builder.mask([1 - count]), self._combine(prefix, values), values)

    def _running(self, values: Tiles, register: Expr) -> list[Tiles]:
        return list(itertools.accumulate(self.unstack(values, register), self._combine))

    def _scan(self, elements: Tiles, carry: Tiles, start: Expr) -> tuple[Tiles, Tiles]:
        """The prefixes of a tile and their total, given the total of the `start` elements before it."""
        along = self.along
        in_run = self._running(elements, along.element)
        earlier_members, stretch_totals = self._across_warp(in_run[-1])
        *earlier_stretches, warp_total = self._running(stretch_totals, along.unrolled)
        before_warp, total = self._across_warps(warp_total, carry, start)

        extended = [self._extend(before_warp, start + self.warp, each) for each in earlier_stretches]
        before = self.stack([before_warp, *extended], along.unrolled)
        with_members = self._extend(before, start + self.stretch, earlier_members)
        before = self.builder.select(self.builder.mask([self.member]), before, with_members)
        return self._extend(before, start + self.stretch + self.member, self.stack(in_run, along.element)), total

    def _across_warp(self, totals: Tiles) -> tuple[Tiles, Tiles]:
        """The total of the members before this one, and of all. Spans of members pair up, doubling each time."""
        select, earlier = self.builder.select, totals
        for span in (1 << level for level in range(self.in_warp.bit_length() - 1)):
            others = [self.builder.shuffle(total, span * self.along.thread_stride) for total in totals]
            is_first = self.builder.mask([self.member // span % 2])
            leads_span = self.builder.mask([self.member % span])
            earlier = select(is_first, earlier, select(leads_span, others, self._combine(others, earlier)))
            if self.combiner.function:  # those are commutative
                totals = self._combine(totals, others)
            else:
                totals = self._combine(select(is_first, totals, others), select(is_first, others, totals))
        return earlier, totals

    def _across_warps(self, own: Tiles, carry: Tiles, start: Expr) -> tuple[Tiles, Tiles]:
        """The total of all that precedes this warp, and the total up to the end of the tile."""
        builder, warps = self.builder, self.warp.high + 1
        totals = [list(own)]
        if warps > 1:
            each, line = builder.variable(ir.UNROLLED, warps).expr, self.across.vector_offset + self.across.element
            source, target = (warp * self.across.split.tile + line for warp in (self.warp, each))
            totals = self.unstack(builder.exchange(own, builder.mask([self.member]), source, target), each)
        before, total = carry, self._extend(carry, start, totals[0])
        for warp in range(1, warps):
            before = builder.select(builder.mask([warp - self.warp]), total, before)
            total = self._combine(total, totals[warp])
        return before, total
