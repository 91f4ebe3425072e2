"""Turns a scheduled region into tile IR. One emitter serves every kind of region."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import product
from operator import or_

from braze.codegen.stages.accumulator import Accumulator
from braze.codegen.stages.collectives import Owners, Reducing, reduce_across_blocks, reduce_across_threads
from braze.codegen.stages.elemental import Elemental, Place
from braze.codegen.stages.layout import Grid, Layout, owner_layout, peeled, transposed_layouts
from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr, const
from braze.ir.graph import Value
from braze.plan.fusion.partials import part_count
from braze.plan.fusion.stage import Stage
from braze.plan.fusion.strides import is_transposed
from braze.plan.schedules.scheduler import colliding_axes
from braze.plan.steps import KernelStep
from braze.runtime.target import WARP, Target


class RegionEmitter:
    def __init__(
        self, builder: TileBuilder, step: KernelStep, grid: Grid, places: Mapping[Value, Place], target: Target
    ) -> None:
        assert step.schedule
        self.builder, self.grid, self.target = builder, grid, target
        self.region, self.schedule = step.region, step.schedule
        self.loaded = {load.value: places[load.value] for load in step.region.loads}
        self.stored = {value: places[value] for value in step.stored}
        self.reduced: dict[Value, Tile] = {}
        self.stretches = grid.inner.stretches

    def _elemental(self, layout: Layout) -> Elemental:
        return Elemental(self.builder, layout, self.loaded, self.reduced)

    def _accumulator(self, stage: Stage, outside: Layout) -> Accumulator:
        return Accumulator(
            stage, self.region, self.grid, self._elemental(outside), keeps_vectors=not self.target.is_gpu
        )

    def _is_private(self, stages: Sequence[Stage]) -> bool:
        return any(self.stored[out].is_private for stage in stages for out in stage.outputs if out in self.stored)

    def start_loads(self) -> None:
        """Issue the first iteration's loads from buffers, so that they arrive during whatever is emitted before the
        rest.
        """
        (_, iterations), *later = self.stretches
        schedule = self.schedule
        if iterations.terms or schedule.transposition or schedule.inner.peel or any(s.loop > 1 for s in schedule.outer):
            return
        if iterations.constant > 1:
            self.stretches = [(0, const(1)), (1, iterations - 1), *later]
        elemental = self._elemental(
            reduce(or_, (digits.layout(ZERO) for digits in (*self.grid.outer, self.grid.inner)))
        )
        for load in self.region.loads:
            varies = not load.position.variables.isdisjoint(self.region.inner_axes)
            if varies and load.position.is_affine and self.loaded[load.value].memory.space == "buffer":
                elemental.tile(load)

    def emit(self) -> None:
        region, grid = self.region, self.grid
        full: list[Stage] = []
        rows: list[Stage] = []
        scalars: list[Stage] = []
        for stage in region.stages:
            if any(output in self.stored for output in stage.outputs) and stage not in region.column_reductions:
                by_row = stage.is_reduction or (region.reductions and stage.axes == region.axes - region.inner_axes)
                (rows if by_row else full if stage.axes == region.axes else scalars).append(stage)

        column_reductions = [self._accumulator(stage, Layout()) for stage in region.column_reductions]
        if self.schedule.transposition:
            self._emit_transposing(full)
        else:
            with ExitStack() as loops:
                counters = [loops.enter_context(self.builder.loop(digits.iterations)) for digits in grid.outer]
                self._emit_tile(counters, full, rows, column_reductions)
                for accumulator, (digits, counter) in product(column_reductions, zip(grid.outer, counters)):
                    accumulator.end_iteration(digits, counter)
        for whole in (False, True):
            accumulators = [
                accumulator for accumulator in column_reductions if (grid.inner in accumulator.splits) == whole
            ]
            self._finish(accumulators)
            layout, repeat = (Layout(), grid.thread) if whole else (grid.inner.layout(ZERO), grid.outer[-1].thread)
            self._store_once([accumulator.stage for accumulator in accumulators], layout, repeat, grid.outer_block)
        self._store_once(scalars, Layout(), grid.block + grid.thread)

    def _emit_transposing(self, stages: Sequence[Stage]) -> None:
        """Computes along the tile's rows. Loads and stores that run down its columns pass through shared memory."""
        (layout, target), (other_layout, source) = transposed_layouts(self.builder, self.grid, self.schedule)
        across, within_tile = self._elemental(other_layout), self.builder.mask(other_layout.excesses[-1:])
        other, minor = (split.axes[-1] for split in self.schedule.outer[1:])

        def transposed_load(access: Access) -> Tile | None:
            if not is_transposed(access, minor, other):
                return None
            return self.builder.exchange([across.tile(access)], within_tile, source, target)[0]

        along = Elemental(self.builder, layout, self.loaded, self.reduced, transposed_load)

        def turned(stage: Stage, tiles: Sequence[Tile]) -> tuple[Sequence[Tile], Elemental]:
            if stage.bases or not is_transposed(stage.writes[0], minor, other):
                return tiles, along
            return self.builder.exchange(tiles, self.builder.mask(layout.excesses[-1:]), target, source), across

        self._store(stages, along, turned=turned)

    def _emit_tile(
        self, counters: list[Expr], full: list[Stage], rows: list[Stage], column_reductions: list[Accumulator]
    ) -> None:
        """One tile of the outer axes, with a pass over the inner axes for each phase.

        If they need no loop, later phases find the work of earlier ones in registers.
        """
        region, grid = self.region, self.grid
        outer = Layout()
        for digits, counter in zip(grid.outer, counters):
            outer |= digits.layout(counter)
        owned, owners = self._owners(counters, rows) or (outer, None)
        if owners:
            self._load_early([stage for stage in region.stages if stage.axes != region.axes], self._elemental(owned))

        resident: dict[bool, Elemental] = {}
        for phase in range(region.passes):
            stages = [s for s in region.reductions if region.phases[s] == phase and s not in region.column_reductions]
            accumulators = [self._accumulator(stage, outer) for stage in stages]
            for along, is_leftover in self._traverse(outer, accumulators):
                elemental = resident.get(is_leftover) or self._elemental(outer | along)
                if grid.inner.split.loop == 1 < region.passes and not phase:
                    resident[is_leftover] = elemental
                    self._load_early(region.stages, elemental)
                for accumulator in accumulators:
                    accumulator.add(elemental, along)
                if phase == region.passes - 1:
                    for accumulator in column_reductions:
                        accumulator.add(elemental, elemental.layout)
                    self._store(full, elemental)
            self._finish(accumulators, owners)
        self._store_once(rows, owned, ZERO if owners else grid.inner.thread, grid.inner.block)

    def _traverse(self, outer: Layout, accumulators: Sequence[Accumulator]) -> Iterator[tuple[Layout, bool]]:
        """Yields each layout of the inner axes from inside its loop, and whether it is that of left-over elements."""
        inner = self.grid.inner
        for first, iterations in self.stretches:
            with self.builder.loop(iterations) as counter:
                along = inner.layout(counter + first)
                yield peeled(inner, outer, along) if inner.split.peel else along, False
                for accumulator in accumulators:
                    accumulator.end_iteration(inner, counter)
        if inner.split.peel:
            yield peeled(inner, outer, None), True

    def _load_early(self, stages: Sequence[Stage], elemental: Elemental) -> None:
        """Start the loads that are needed only after a barrier, so that they arrive meanwhile."""
        outer_axes = self.region.axes - self.region.inner_axes
        for read in (read for stage in stages for read in stage.reads):
            if read.value in self.loaded and read.position.is_affine and read.position.variables & outer_axes:
                elemental.tile(read)

    def _owners(self, counters: list[Expr], rows: list[Stage]) -> tuple[Layout, Owners] | None:
        """Results that meet in shared memory, and go no further than the rows' stages, are spread one to a thread."""
        inner = self.grid.inner
        several = math.prod(split.registers for split in self.schedule.outer) > 1
        meets = inner.split.threads > 1 and inner.split.threads * inner.thread_stride > WARP
        if not (several and meets) or self.region.passes > 1 or self.region.column_reductions or self._is_private(rows):
            return None
        layout, result, own = owner_layout(self.builder, self.grid, counters, self.schedule.threads)
        return layout, Owners(result, own, self.grid.thread // self.schedule.threads)

    def _finish(self, accumulators: Sequence[Accumulator], owners: Owners | None = None) -> None:
        """Complete reductions over the same splits, as far as one block can."""
        if accumulators:
            spread = [digits for digits in accumulators[0].splits if digits.split.threads > 1]
            stride = min((digits.thread_stride for digits in spread), default=1)
            count = math.prod(digits.split.threads for digits in spread)
            in_thread = [accumulator.in_thread() for accumulator in accumulators]
            results = reduce_across_threads(self.builder, self.grid.thread, stride, count, in_thread, owners)
            if self.schedule.cluster > 1:
                in_block = [Reducing(each.combiner, tiles) for each, tiles in zip(in_thread, results)]
                results = reduce_across_blocks(self.builder, self.grid.inner.block, self.grid.thread, in_block)
            for accumulator, tiles in zip(accumulators, results):
                self.reduced.update(zip(accumulator.stage.outputs, tiles))

    def _spans_warps(self, scatter: Stage) -> bool:
        """Whether all threads of a warp store together, and hold neighbouring updates that may collide."""
        split, region = self.schedule.splits[-1] if self.schedule.inner.axes else self.schedule.outer[-1], self.region
        is_plain = scatter.axes == region.axes and not region.reductions
        return is_plain and split.threads >= WARP and split.axes[-1] in colliding_axes(scatter)

    def _store_once(self, stages: Sequence[Stage], layout: Layout, repeat: Expr, part: Expr = ZERO) -> None:
        """Stores the stages' results from one of the threads that hold them: the one whose `repeat` is zero."""
        if self._is_private(stages):
            self._store(stages, self._elemental(layout), part, repeat)
        elif stages:
            with self.builder.when(repeat):
                self._store(stages, self._elemental(layout), part)

    def _store(
        self,
        stages: Sequence[Stage],
        elemental: Elemental,
        part: Expr = ZERO,
        repeat: Expr = ZERO,
        turned: Callable[[Stage, Sequence[Tile]], tuple[Sequence[Tile], Elemental]] | None = None,
    ) -> None:
        """Blocks that differ only in `part` have the same elements, or different parts of a reduction.

        Everything is computed before anything is stored, since a result may take the memory of an input.
        `turned` may move a stage's results to another layout, in which they are then stored.
        """
        stores = []
        for stage in stages:
            op, count = stage.node.op, len(stage.outputs)
            if stage.is_reduction:
                tiles: Sequence[Tile] = [self.reduced[output] for output in stage.outputs]
            else:
                tiles = [elemental.tile(Access(source, stage.point)) for source in stage.sources]
            tiles, storing = turned(stage, tiles) if turned else (tiles, elemental)
            position, duplicate = storing.locate(stage.destination), part
            if stage.is_reduction and (parts := part_count(stage, self.region, self.schedule)) > 1:
                position, duplicate = position + part * (stage.outputs[0].type.size // parts), ZERO
            kept = [(self.stored[output], tile) for output, tile in zip(stage.outputs, tiles) if output in self.stored]
            combiner = Combiner.of(op.combiner) if isinstance(op, ops.Scatter) and op.combiner else None
            collides = bool(combiner and colliding_axes(stage)) and not self.schedule.ordered
            atomic: ir.Atomicity = "unless zero" if collides and stage.ignores_zeros else collides
            atomic = atomic or any(place.is_contended for place, _ in kept)
            for together in [kept] if combiner else ([pair] for pair in kept):
                place = together[0][0]
                others = () if place.is_private else (duplicate, repeat, *place.excesses)
                mask = self.builder.mask(storing.layout.excesses + others, *tiles[count : count + 1])
                memories, by_warp = tuple(place.memory for place, _ in together), collides and self._spans_warps(stage)
                races = isinstance(op, ops.Scatter) and not op.unique and place.memory.per_byte > 1
                store = ir.Store(memories, place.locate(position), combiner, atomic, by_warp=by_warp, may_collide=races)
                stores.append((store, [tile for _, tile in together], mask))
        for store, values, mask in stores:
            self.builder.store(store, values, mask)
