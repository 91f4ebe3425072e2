"""Schedules that keep fewer values in registers, for regions whose first kernels spilled."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from braze.cost.tuning import Tuning
from braze.ir.graph import Value
from braze.plan.fusion.region import Region
from braze.plan.schedules.gpu import GpuScheduler
from braze.plan.schedules.schedule import Schedule
from braze.plan.schedules.scheduler import Scheduler

Identity = frozenset[Value]


def identity(region: Region) -> Identity:
    """Names a region by what it reads. That is the same in each plan of a graph, and if its reductions are split."""
    return frozenset(load.value for load in region.loads)


def _smaller(tuning: Tuning) -> Tuning:
    halved = ("registers", "cluster_registers", "map_elements", "reuse_unroll", "column_unroll", "bytes_in_flight")
    changes: dict[str, Any] = {name: max(1, getattr(tuning, name) // 2) for name in halved}
    return replace(tuning, **changes, code_budget=max(1, tuning.code_budget // 4), short_rows=1, column_reduced_rows=1)


class SpillScheduler(GpuScheduler):
    """Every region but the `spilling` ones is planned as before, so that its kernel need not be compiled again."""

    def __init__(self, first: Scheduler, spilling: Collection[Identity]) -> None:
        super().__init__(first.target, first.tuning)
        self._first, self._spilling, self._frugal = first, spilling, GpuScheduler(first.target, _smaller(first.tuning))

    def schedule(self, region: Region) -> Schedule:
        if identity(region) not in self._spilling:
            return self._first.schedules[region]
        schedule = self._frugal.schedule(region)
        return replace(schedule, min_blocks=schedule.min_blocks or 1)  # or `ptxas` may spill to raise the occupancy
