"""What the cost models of all targets share, and the questions that the planner asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Set

from braze.cost.tuning import Tuning
from braze.ir import build, ops
from braze.ir.expr import Var
from braze.ir.factors import distinguishing_axes
from braze.ir.functions import Fn
from braze.ir.graph import Node
from braze.ir.sizes import floor_power_of_two
from braze.ir.types import is_float
from braze.plan.fusion.keys import Schedules
from braze.plan.fusion.partials import is_partial
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.fusion.strides import traffic
from braze.plan.schedules.schedule import Schedule
from braze.runtime.target import WARP, Target

Axes = tuple[Var, ...]
_WASTED_PER_BYTE = 3
"""What a transposed access usually moves in vain, if it does not pass through shared memory."""

_LAUNCHES_OF_A_SPLIT = 4
"""Work that one multiprocessor does in the time of so many launches is not worth spreading over more kernels."""


def colliding_axes(stage: Stage) -> frozenset[Var]:
    """The axes along which two updates of a scatter may go to one element."""
    if isinstance(stage.node.op, ops.Scatter) and not stage.node.op.unique:
        return stage.axes - distinguishing_axes(stage.destination)
    return frozenset()


def is_exact(scatter: Node) -> bool:
    """Whether its result is the same in whatever order the updates come."""
    assert isinstance(scatter.op, ops.Scatter)
    fn = build.combiner_function(scatter.op.combiner)
    return fn in (Fn.MAX, Fn.MIN) or (fn is not None and not is_float(scatter.results[0].dtype))


def partition_axes(region: Region, inner: Set[Var]) -> tuple[Axes, Axes]:
    """The outer and the inner axes, each from major to minor."""
    ordered = region.ordered_axes
    return tuple(axis for axis in ordered if axis not in inner), tuple(axis for axis in ordered if axis in inner)


def _minor_axes(region: Region) -> set[Var]:
    """The long axes along which some large access is contiguous."""
    bulk = [each.position for each in region.loads + region.stores if each.position.variables == region.axes]
    return {axis for axis in region.axes if axis.extent >= WARP and any(each.stride(axis) == 1 for each in bulk)}


def dividing_width(axes: Axes, most: int) -> int:
    """The widest vector, up to `most`, that divides the minor axis."""
    return min(floor_power_of_two(most), axes[-1].extent & -axes[-1].extent) if axes else 1


def bytes_read(region: Region) -> int:
    return sum(map(traffic, region.loads))


def bytes_moved(region: Region) -> int:
    return sum(map(traffic, region.loads + region.stores))


class Scheduler(ABC):
    def __init__(self, target: Target, tuning: Tuning) -> None:
        self.target, self.tuning = target, tuning
        self.schedules = Schedules(self.schedule)

    @abstractmethod
    def schedule(self, region: Region) -> Schedule:
        """Chooses the schedule of a coalesced region."""

    @abstractmethod
    def is_ordered(self, stage: Stage) -> bool:
        """Whether it is a scatter whose colliding updates are applied one after another."""

    @abstractmethod
    def wants_split(self, region: Region) -> bool:
        """Whether the outer axes give so little parallelism that a second kernel should finish the reductions."""

    @abstractmethod
    def can_reduce_columns(self, region: Region) -> bool:
        """Whether reductions across the outer axes are worth keeping beside the others."""

    def needs_split(self, region: Region) -> bool:
        return self.wants_split(region) and not any(is_partial(stage.sources[0]) for stage in region.reductions)

    def splits(self, region: Region) -> bool:
        uses_results = any(producer.is_reduction for producer, _, _ in region.edges)
        return not uses_results and not region.column_reductions and self.needs_split(region)

    def objection_to_merging(self, merged: Region, parts: tuple[Region, Region]) -> str | None:
        tuning = self.tuning
        buffers = len({load.value for load in merged.loads}) + len(merged.producers)
        if len(merged.stages) > tuning.max_stages or merged.cost > tuning.max_cost or buffers > tuning.max_buffers:
            return "the kernel would have too much code, or too many buffers"
        if any(map(self.is_ordered, merged.stages)):
            return "a scatter must apply its updates in order"
        if merged.column_reductions and not self.can_reduce_columns(merged):
            return "reducing both rows and columns in one kernel does not pay at this shape"
        is_small = merged.size <= tuning.small_domain
        is_brief = merged.size * merged.cost * self.target.cores <= _LAUNCHES_OF_A_SPLIT * tuning.machine.launch_cost
        uses_results = any(producer.is_reduction for producer, _, _ in merged.edges)
        if uses_results and not (is_small and is_brief) and self.needs_split(merged):
            return "a reduction has too few rows to fill the device, so it is split over blocks"
        if is_small:
            return None
        repeated = {producer for producer, consumer, _ in merged.edges if consumer.axes and not producer.axes}
        if sum(stage.cost for stage in repeated if not stage.is_reduction) > 2 * tuning.repeat_cost:
            return "every thread would repeat costly scalar work"
        if not merged.reductions:
            is_worse = len(_minor_axes(merged)) > max(2, *(len(_minor_axes(part)) for part in parts))
            return "they walk memory in more orders than a tile can serve" if is_worse else None
        # A reduction's kernel walks memory one way only, so it takes in no work that wants another.
        # A map on its own would pass its transposed accesses through shared memory, and waste nothing.
        # After a product, whose threads hold blocks of results, a small one is not worth its launch.
        is_product = any(stage.sums_products for stage in merged.reductions)
        negligible = is_product * tuning.machine.launch_bytes / _WASTED_PER_BYTE
        wasted = sum(part.wasted_traffic for part in parts if part.reductions or part.wasted_traffic <= negligible)
        if merged.wasted_traffic > wasted + bytes_read(merged) // 8:
            return "they walk memory in different orders"
        return None
