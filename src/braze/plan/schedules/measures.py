"""The measures of a region on a GPU that all its rules use."""

from functools import cached_property

from braze.cost.tuning import Tuning
from braze.ir.accesses import Access
from braze.ir.sizes import ceil_div, floor_power_of_two
from braze.plan.fusion.region import Region
from braze.plan.fusion.strides import traffic
from braze.plan.schedules.schedule import Split
from braze.plan.schedules.scheduler import Axes, dividing_width
from braze.runtime.target import Target


def shared_out(split: Split, blocks: int) -> Split:
    return Split(
        split.axes, ceil_div(split.tiles, max(blocks, 1)), split.unroll, split.threads, split.width, split.peel
    )


class Measures:
    def __init__(self, region: Region, target: Target, tuning: Tuning) -> None:
        self.region, self.target, self.tuning = region, target, tuning

    @cached_property
    def bulk_accesses(self) -> list[Access]:
        """The accesses that make up the kernel's traffic, unlike a row's mean or a column's bias."""
        accesses = self.region.loads + self.region.stores
        most = max(map(traffic, accesses))
        return [access for access in accesses if 16 * traffic(access) >= most]

    @cached_property
    def element_bytes(self) -> int:
        return max(access.value.dtype.itemsize for access in self.bulk_accesses)

    @cached_property
    def busy_threads(self) -> int:
        """A small reduction takes fewer, since it runs beside others and each thread adds to its exchange."""
        is_small = self.region.reductions and self.region.size < self.tuning.smallest_blocked_domain
        return self.target.cores * max(1, self.tuning.busy_threads // (4 if is_small else 1))

    @cached_property
    def most_elements(self) -> int:
        """The most elements that one thread can compute within the budget for code."""
        return floor_power_of_two(self.tuning.code_budget // self.region.cost)

    def loads_in_flight(self, usual: int, load_bytes: int) -> int:
        """How many loads a thread starts at once. Narrow ones must be more, or memory's latency limits the kernel."""
        return max(usual, min(self.tuning.bytes_in_flight // load_bytes, 16))

    def width(self, axes: Axes, most: int) -> int:
        return dividing_width(axes, min(most, self.target.vector_bytes // self.element_bytes))
