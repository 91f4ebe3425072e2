"""Chooses schedules for `host`, where a block is one task with loops of vector code."""

from dataclasses import replace

from braze.ir.accesses import Access
from braze.ir.expr import Var
from braze.ir.sizes import ceil_div, floor_power_of_two
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.fusion.strides import is_transposed, traffic, usual_stride
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import Axes, Scheduler, colliding_axes, partition_axes

_FEWEST_TASKS = 4
"""Less work does not repay waking a worker."""
_SHORT = 8
"""An axis up to this long may be unrolled, and elements this far apart are still loaded as whole vectors."""
_FEW_VECTORS = 4
"""A row of no more is unrolled whole, so that its masks are constant and its values stay in registers."""
_CHEAP_UPDATE = 4
"""An ordered scatter that costs no more gains nothing from vectors."""
_FOLD_COST = 12
"""The cost of combining the elements of a vector."""


class HostScheduler(Scheduler):
    def is_ordered(self, stage: Stage) -> bool:
        return bool(colliding_axes(stage))

    def can_reduce_columns(self, region: Region) -> bool:
        return False

    @property
    def _width(self) -> int:
        return min(self.target.vector_bytes // 4, 16)

    def _tasks(self, region: Region) -> int:
        tasks = region.size * (region.cost + 4 * len(region.loads)) // self.tuning.task_cost
        return min(tasks, 4 * self.target.cores) if tasks >= _FEWEST_TASKS else 1

    def wants_split(self, region: Region) -> bool:
        outer, _ = partition_axes(region, region.inner_axes)
        width = 64 if outer[-1:] == tuple(region.ordered_axes[-1:]) else 1
        return ceil_div(size_of(outer), width) < min(self._tasks(region), self.target.cores)

    def objection_to_merging(self, merged: Region, parts: tuple[Region, Region]) -> str | None:
        along_rows = merged.reductions and merged.ordered_axes[-1] in merged.inner_axes
        if (
            along_rows
            and merged.size >= self.tuning.smallest_turned_domain
            and size_of(merged.axes - merged.inner_axes) >= self._width
        ):
            by_row = sum(stage.cost for stage in merged.stages if stage.axes not in (merged.axes, frozenset()))
            vectors = ceil_div(size_of(merged.inner_axes), self._width)
            if by_row > 2 * _FOLD_COST + vectors * (merged.cost - by_row):
                return "most of the work would be done a row at a time, without vectors"
        return super().objection_to_merging(merged, parts)

    def _is_large(self, region: Region) -> bool:
        return region.size > self.tuning.small_domain

    def _copies(self, region: Region) -> int:
        """How many times its code may be unrolled."""
        return max(1, self.tuning.code_budget // (8 * region.cost))

    def _vector_axis(self, region: Region, inner: Axes) -> Var:
        """The minor axis, unless it is short enough to unroll and another is estimated to take fewer instructions."""
        minor = region.ordered_axes[-1]
        longest = min(2 * _SHORT if self._is_large(region) else _SHORT, self.tuning.code_budget // region.cost)
        if minor.extent > longest or region.size < self.tuning.smallest_turned_domain:
            return minor
        writes = [write for stage in region.stages if not stage.is_reduction for write in stage.writes]

        def instructions(axis: Var) -> float:
            width = min(self._width, floor_power_of_two(axis.extent))

            def moving(access: Access, longest_stride: int) -> int:
                stride = usual_stride(access.position, axis)
                return max(stride, 1) if stride <= longest_stride else 2 * width

            each = region.cost + sum(moving(load, _SHORT) for load in region.loads)
            each += sum(moving(write, minor.extent if minor in write.position.variables else 1) for write in writes)
            folds = _FOLD_COST * len(region.reductions) / size_of(inner) if axis in inner else 0
            return each * ceil_div(axis.extent, width) / axis.extent + folds

        return min(reversed(region.ordered_axes), key=instructions)

    def _vectorised(self, region: Region, axes: Axes, most_unroll: int = 1) -> Split:
        accesses = region.loads + region.stores
        jumping = sum(usual_stride(access.position, axes[-1]) > _SHORT for access in accesses if traffic(access) > 64)
        pays = region.cost + 8 >= 4 * jumping  # Otherwise scalar accesses would outweigh the vector arithmetic.
        split = Split(axes, width=min(self._width, floor_power_of_two(axes[-1].extent)) if pays else 1)
        if self._is_large(region) and split.tiles <= min(_FEW_VECTORS, 4 * self._copies(region)):
            return replace(split, unroll=split.tiles)
        return replace(split, unroll=ceil_div(split.tiles, ceil_div(split.tiles, most_unroll)))

    def _unrolled_rows(self, region: Region, major: Axes, vector: Var) -> Split | None:
        """Several rows are taken at once if they share cache lines, as in a transpose, or a reduction's work."""
        if region.size < self.tuning.smallest_tiled_domain:
            return None

        def shared(axis: Var) -> int:
            if not region.reductions:
                whole = (load for load in region.loads if size_of(load.position.variables) == region.size)
                return any(is_transposed(load, vector, axis) for load in whole)
            streamed = (load for load in region.loads if load.position.variables & region.inner_axes)
            vectors = (load for load in streamed if vector in load.position.variables)
            has_divisions = len(region.inner_axes) > 1
            return has_divisions + sum(traffic(load) for load in vectors if axis not in load.position.variables)

        axis = max(major, key=shared, default=None)
        if not axis or not shared(axis):
            return None
        most = min(self.tuning.reuse_unroll if region.reductions else _SHORT, self._copies(region))
        return Split((axis,), unroll=ceil_div(axis.extent, ceil_div(axis.extent, most)))

    def _ordered_splits(self, region: Region) -> tuple[list[Split], Split]:
        """The outer splits and the inner, for a scatter whose colliding updates are applied one after another."""
        outer, inner = partition_axes(region, colliding_axes(region.stages[0]))
        if region.ordered_axes[-1] in outer:  # each pass reads all the indices, so it takes many cache lines of a row
            unroll = min(_SHORT * self._copies(region), 4 * _SHORT) if self._is_large(region) else 1
            return [Split(outer[:-1]), self._vectorised(region, outer[-1:], unroll)], Split(inner)
        computes = self._is_large(region) and region.cost > _CHEAP_UPDATE  # A vector's elements are stored in order.
        return [Split(outer)], self._vectorised(region, inner) if computes else Split(inner)

    def _splits(self, region: Region) -> tuple[list[Split], Split]:
        """The outer splits and the inner, as yet without loops."""
        if not region.axes:
            return [Split()], Split()
        outer, inner = partition_axes(region, region.inner_axes)
        vector, minor, copies = self._vector_axis(region, inner), region.ordered_axes[-1], self._copies(region)
        major = tuple(axis for axis in outer if axis not in (vector, minor))
        if vector in outer:
            last = [self._vectorised(region, (vector,), min(copies, 4) if region.reductions else 1)]
            along = Split(inner, unroll=minor.extent if inner == (minor,) else 1)
        else:
            last = []
            along = self._vectorised(region, (*(axis for axis in inner if axis != vector), vector), min(copies, 2))
        if vector != minor and minor in outer:
            last.append(Split((minor,), unroll=minor.extent))
        elif vector == minor and (rows := self._unrolled_rows(region, major, vector)):
            major, last = tuple(axis for axis in major if axis not in rows.axes), [rows, *last]
        # One loop over several axes divides to find them, which shows when little is done at each iteration.
        if major and self._is_large(region) and region.size < 32 * self._width * size_of(major):
            return [*(Split((axis,)) for axis in major), *last], along
        return [Split(major), *last], along

    def schedule(self, region: Region) -> Schedule:
        ordered = self.is_ordered(region.stages[0])
        splits, along = self._ordered_splits(region) if ordered else self._splits(region)
        tasks = self._tasks(region)
        for index, split in enumerate(splits):
            splits[index] = replace(split, loop=ceil_div(split.tiles, tasks))
            tasks = max(1, tasks // splits[index].blocks)
        parts = tasks if region.reductions and self.splits(region) else 1
        along = replace(along, loop=ceil_div(along.tiles, parts))
        return Schedule(tuple(splits), along, along.width > 1, None, ordered)
