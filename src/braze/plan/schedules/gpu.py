"""Chooses schedules for a GPU."""

from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.schedules.maps import Maps
from braze.plan.schedules.reductions import Reductions, Spread
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import Scheduler, colliding_axes, is_exact, partition_axes
from braze.runtime.target import WARP


class GpuScheduler(Scheduler):
    def is_ordered(self, stage: Stage) -> bool:
        if not colliding_axes(stage):
            return False
        return len(stage.outputs) > 1 or (self.tuning.deterministic and not is_exact(stage.node))

    def wants_split(self, region: Region) -> bool:
        return Spread(region, self.target, self.tuning).sharing == "kernels"

    def can_reduce_columns(self, region: Region) -> bool:
        columns = sum(len(stage.outputs) for stage in region.column_reductions if stage.reduced_axes != region.axes)
        fits = size_of(region.inner_axes) * max(columns, 2) <= 2 * self.tuning.longest_column_reduced_row
        reduces_rows = Spread(region, self.target, self.tuning).reduces_rows
        return region.size >= self.tuning.smallest_column_reduced_domain and reduces_rows and fits

    def schedule(self, region: Region) -> Schedule:
        if self.is_ordered(region.stages[0]):
            outer, inner = partition_axes(region, colliding_axes(region.stages[0]))
            return Schedule((Split(outer, threads=WARP),), Split(inner, loop=size_of(inner)), ordered=True)
        if not region.reductions:
            return Maps(region, self.target, self.tuning).schedule()
        return Reductions(region, self.target, self.tuning, self.splits(region)).schedule()
