"""Schedules for regions that reduce: along rows, down columns, or in blocks as products do."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

from braze.cost.machine import Work
from braze.cost.tuning import Tuning
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import size_of
from braze.plan.schedules.measures import Measures, shared_out
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import Axes, bytes_read, dividing_width, partition_axes
from braze.plan.schedules.search import LINE_BYTES, Estimator, best_blocked, powers_of_two, reuse_axes
from braze.runtime.target import WARP, Target

Sharing = Literal["alone", "cluster", "kernels"]


class Spread(Measures):
    @cached_property
    def reduces_rows(self) -> bool:
        return not self.region.inner_axes.isdisjoint(self.region.ordered_axes[-1:])

    @cached_property
    def is_blocked(self) -> bool:
        """Whether it meets each element of its inputs many times, as a product does."""
        region = self.region
        largest = max((size_of(load.position.variables) for load in region.loads), default=0)
        if region.column_reductions or region.size < max(2 * largest, self.tuning.smallest_blocked_domain):
            return False
        return bool(reuse_axes(region, partition_axes(region, region.inner_axes)[0]))

    @cached_property
    def _element_cost(self) -> int:
        return sum(stage.cost for stage in self.region.stages if stage.axes == self.region.axes)

    @cached_property
    def sharing(self) -> Sharing:
        """The quickest way to spread reductions that have too few results to fill the device."""
        region, tuning, cores = self.region, self.tuning, self.target.cores
        blocks = size_of(region.axes - region.inner_axes)
        if not self.reduces_rows:
            blocks = ceil_div(blocks * self.element_bytes, tuning.strip_bytes)
        if blocks >= cores:
            return "alone"
        machine, most = tuning.machine, self.target.cluster_blocks
        moved = max(bytes_read(region), region.size * region.cost / machine.byte_cost)
        is_odd = any(axis.extent % 2 for axis in region.ordered_axes[-1:])
        is_one_row = self.reduces_rows and len(region.inner_axes) == 1  # a peel aligns it
        lacks_vectors = is_odd and not is_one_row and moved > machine.launch_bytes
        is_heavy = self._element_cost > tuning.heaviest_clustered_row  # a block can exceed only its share of memory

        def by(blocks: int) -> Work:
            share = moved / min(blocks, cores)
            instructions = share * machine.byte_cost / WARP * is_heavy
            return Work(instructions=instructions, core_bytes=share * (1 + lacks_vectors), bytes=moved)

        ways: dict[Sharing, list[Work]] = {"alone": [by(blocks)], "kernels": [Work(launches=1, bytes=moved)]}
        if most > 1 and self.reduces_rows and not region.column_reductions and not self.is_blocked:
            ways["cluster"] = [by(blocks * most), Work(barriers=(0, 0, 1))]
        return min(ways, key=lambda way: machine.price(*ways[way]))


class Reductions(Spread):
    def __init__(self, region: Region, target: Target, tuning: Tuning, splits: bool) -> None:
        super().__init__(region, target, tuning)
        self.splits = splits
        """Whether a second kernel finishes the reductions."""

    def schedule(self) -> Schedule:
        schedule = (self._blocked if self.is_blocked else self._rows if self.reduces_rows else self._columns)()
        sharing = max(ceil_div(schedule.blocks, self.target.cores), self.tuning.resident_threads // schedule.threads)
        is_long = schedule.inner.loop * schedule.inner.registers >= 8
        return (
            replace(schedule, min_blocks=min(sharing, 8))
            if is_long and sharing * schedule.threads <= 1024
            else schedule
        )

    @cached_property
    def _revisits_long_rows(self) -> bool:
        is_long = size_of(self.region.inner_axes) > self.tuning.longest_column_reduced_row
        return is_long and self.reduces_rows and self.region.passes > 1

    @cached_property
    def most_elements(self) -> int:
        """The work for each long row is not repeated, and a pass that is not unrolled can afford wider vectors."""
        if not self._revisits_long_rows:
            return super().most_elements
        most = floor_power_of_two(self.tuning.code_budget // self._element_cost)
        return 2 * most if most < 4 else most

    def _filling_cluster(self, blocks: int) -> int:
        """How many blocks should stand for each of `blocks`."""
        return max(1, min(self.target.cluster_blocks, self.tuning.cluster_fill * self.target.cores // blocks))

    def _blocked(self) -> Schedule:
        room = 2 * self.target.cores if self.splits else 0

        def finish(schedule: Schedule) -> Schedule:
            inner = shared_out(schedule.inner, room // schedule.outer_blocks)
            return Schedule(schedule.outer, inner, schedule.inner_is_minor)

        estimator = Estimator(self.region, self.target.cores, lambda access: False)
        return best_blocked(estimator, self.tuning.code_budget, 512, finish)

    def _rows(self) -> Schedule:
        region = self.region
        outer, inner = partition_axes(region, region.inner_axes)
        rows = size_of(outer)
        whole = self._vectorised_row(outer, inner)
        if self.splits:
            split = self._streamed(replace(whole, threads=256))
            return Schedule((Split(outer),), shared_out(split, ceil_div(8 * self.target.cores, rows)), True)
        size = self.element_bytes
        along = min(self._row_candidates(whole), key=lambda split: self._row_time(rows, size, split))
        if not region.column_reductions and (spread := self._clustered_row(rows, whole, along)):
            return Schedule((Split(outer),), spread, inner_is_minor=True, clustered=True)
        threads = max(
            256 if region.column_reductions else 128 if rows * along.threads > self.busy_threads // 4 else WARP,
            along.threads,
        )
        across = Split(outer, threads=threads // along.threads)
        if not region.column_reductions and along.loop == 1 and rows * along.threads >= 16 * self.busy_threads:
            affordable = min(max(16, 64 // size), self.most_elements) // along.registers
            wanted = self.loads_in_flight(self.tuning.short_rows, along.registers * size)
            across = replace(across, unroll=max(1, min(wanted, affordable)))
        if region.column_reductions:
            across = replace(across, unroll=self.tuning.column_reduced_rows)
            across = shared_out(across, self.target.cores * self.tuning.column_threads // threads)
        return Schedule((across,), along, inner_is_minor=True)

    def _clustered_row(self, rows: int, whole: Split, alone: Split) -> Split | None:
        """A row spread over a cluster: to fill the device, or to stay in registers between its passes."""
        region, tuning, most = self.region, self.tuning, self.target.cluster_blocks
        fewest = self._filling_cluster(rows) if self.sharing == "cluster" else 1
        words = max(1, bytes_read(region) // (4 * region.size))  # that each pass would read again
        is_heavy = self._element_cost > tuning.heaviest_clustered_row * words
        if most == 1 or (fewest == 1 and (alone.loop == 1 or region.passes == 1 or is_heavy)):
            return None
        streams = sum(not region.inner_axes.isdisjoint(load.position.variables) for load in region.loads)
        held = min(2 * tuning.cluster_registers // (1 + streams), 3 * self.most_elements)
        for threads in (
            count for count in powers_of_two(self.target.max_group_items) if count >= tuning.cluster_threads
        ):
            vectors = ceil_div(whole.extent, threads * whole.width)
            if (blocks := max(fewest, ceil_div(vectors, max(held // whole.width, 1)))) <= most:
                return replace(whole, threads=threads, unroll=ceil_div(vectors, blocks))
        streamed = self._streamed(replace(whole, threads=2 * tuning.cluster_threads))
        return shared_out(streamed, fewest) if fewest > 1 else None

    def _vectorised_row(self, outer: Axes, inner: Axes) -> Split:
        """With the widest vectors that its length allows or, if it is long, that a peel allows."""
        widest = floor_power_of_two(min(self.most_elements, self.target.vector_bytes // self.element_bytes))
        plain = Split(inner, width=dividing_width(inner, widest))
        if (
            plain.width == widest
            or len(inner) > 1
            or plain.extent < self.tuning.shortest_peeled_row
            or self.region.column_reductions
        ):
            return plain
        starts = {
            access.position - inner[0].expr for access in self.bulk_accesses if inner[0] in access.position.variables
        }
        if len(starts) != 1 or not (start := starts.pop()).is_affine or not start.variables <= set(outer):
            return plain
        peeled = Split(inner, width=widest, peel=(0 - start) % widest)
        return peeled if peeled.extent > WARP * widest and peeled.extent < plain.extent else plain

    def _streamed(self, split: Split) -> Split:
        """Keep several loads in flight on each iteration of a loop."""
        most = min(self.most_elements // split.width, max(4, 8 // split.width))
        unroll = max(1, min(most, split.extent // (split.threads * split.width)))
        loop = ceil_div(split.extent, unroll * split.threads * split.width)
        return Split(split.axes, loop, unroll, split.threads, split.width, split.peel)

    def _row_candidates(self, whole: Split) -> list[Split]:
        candidates = []
        narrower = [] if whole.peel else [replace(whole, width=width) for width in {max(whole.width // 2, 1), 1}]
        for split in (whole, *narrower):
            for threads in powers_of_two(self.target.max_group_items):
                if (WARP if split.peel else 1) <= threads < 2 * split.extent // split.width:
                    unroll = ceil_div(split.extent, threads * split.width)
                    candidates.append(spread := Split(split.axes, 1, unroll, threads, split.width, split.peel))
                    candidates += [] if self.region.column_reductions else [self._streamed(spread)]
        return candidates

    def _row_time(self, rows: int, element_bytes: int, split: Split) -> float:
        """Estimates the time with this split of each row, in units of one thread's time for one element."""
        region = self.region
        held = split.unroll * split.width
        time: float = split.loop * split.unroll * (split.width + 1) * (region.passes if split.loop > 1 else 1)
        time += math.log2(split.threads) + 4 * (split.threads > WARP)
        time *= max(1.0, rows * split.threads / (self.busy_threads / 2))
        span = split.threads * split.width * element_bytes
        time *= max(1.0, min(128, split.extent * element_bytes) / span) ** 0.5
        if split.loop > 1 and region.passes > 1:  # later passes hit the cache only if few rows are in flight
            time *= 1 + 256 / split.threads
        along_rows = [load for load in region.loads if not region.inner_axes.isdisjoint(load.position.variables)]
        live = 2 + len(along_rows) + sum(len(stage.outputs) for stage in region.column_reductions)
        registers = min(self.tuning.registers, 48 * 1024 // split.threads)
        allowed = min(registers / live, 2 * self.most_elements) if split.loop == 1 else held
        return time * max(1.0, held / allowed) ** 2

    def _columns(self) -> Schedule:
        region, tuning = self.region, self.tuning
        outer, inner = partition_axes(region, region.inner_axes)
        columns, rows, element_bytes = size_of(outer), size_of(inner), self.element_bytes
        spare = floor_power_of_two(4 * region.size // self.busy_threads)
        width = self.width(outer, min(self.most_elements, spare))
        vectors = ceil_power_of_two(columns // width)
        if self.splits:
            across = min(vectors, WARP)
            down = 512 // across
        else:
            across = min(vectors, max(1, tuning.strip_bytes // (width * element_bytes)), WARP)
            most_down = min(self.target.max_group_items // across, ceil_power_of_two(ceil_div(rows, 2)))
            down = min(floor_power_of_two(self.busy_threads * width // columns), most_down)
            across = max(across, min(vectors, 128 // down), WARP // down)
        cost = self._element_cost
        wanted = self.loads_in_flight(tuning.column_unroll, width * element_bytes)
        iterations = ceil_div(rows, down * max(1, min(wanted, floor_power_of_two(tuning.code_budget // cost) // width)))
        unroll = ceil_div(rows, down * iterations)
        kept, reduced = Split(outer, threads=across, width=width), Split(inner, unroll=unroll, threads=down)
        reduced = shared_out(reduced, 4 * self.target.cores // kept.blocks if self.splits else 1)
        is_dense = all(load.position.is_affine for load in self.bulk_accesses)
        whole_lines = is_dense and kept.tile * element_bytes < LINE_BYTES <= size_of(outer[-1:]) * element_bytes
        return Schedule((kept,), reduced, whole_lines=whole_lines)
