"""The machine model: a GPU's rates and delays, in microseconds and bytes, and the function that prices work by them.

Whoever chooses between plans describes each as `Work`. `benchmarks/fit_machine.py` fits the numbers to a GPU's timings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from braze.runtime.target import H100, WARP


class Work(NamedTuple):
    """Part of a plan. Its delays and its uses of the units overlap with each other, but not with other parts."""

    launches: float = 0
    branches: float = 0
    """The conditional nodes of a graph that it passes."""
    barriers: Sequence[float] = ()
    """How many it waits at in turn: those of a warp, a block, a cluster and the grid."""
    cycles: float = 0
    """The time along its longest chain of dependent instructions."""
    instructions: float = 0
    """What the busiest multiprocessor issues, counted for whole warps."""
    core_bytes: float = 0
    """What the busiest multiprocessor loads and stores."""
    bytes: float = 0
    is_cached: bool = False
    """Whether those bytes are likely to be in L2."""


@dataclass(frozen=True)
class Machine:
    """The defaults are an H100's. Plans for other GPUs use them too, with their own number of multiprocessors."""

    launch_us: float = 2.0
    """The time from the end of a short kernel to the end of the next."""
    branch_us: float = 7.5
    warp_us: float = 0.1
    block_us: float = 0.12
    cluster_us: float = 0.86
    grid_us: float = 1.3
    """These four are for a barrier, and the trip through memory of the values that wait for it."""
    bytes_per_us: float = 3e6
    core_bytes_per_us: float = 50e3
    cache_speedup: float = 1.4
    cache_bytes: float = 32e6
    cycles_per_us: float = 1750
    issued_per_us: float = 5600
    """The instructions of whole warps that one multiprocessor keeps up."""
    unhidden: float = 0.6
    """The share of the shorter of waiting and working that the longer does not hide."""

    def price(self, *parts: Work) -> float:
        """The microseconds that the parts take, one after another."""
        total, delays = 0.0, (self.warp_us, self.block_us, self.cluster_us, self.grid_us)
        for work in parts:
            waiting = work.cycles / self.cycles_per_us + sum(n * delay for n, delay in zip(work.barriers, delays))
            moving = max(work.bytes / self.bytes_per_us, work.core_bytes / self.core_bytes_per_us)
            busy = max(work.instructions / self.issued_per_us, moving / (self.cache_speedup if work.is_cached else 1))
            total += work.launches * self.launch_us + work.branches * self.branch_us
            total += max(waiting, busy) + self.unhidden * min(waiting, busy)
        return total

    @property
    def launch_bytes(self) -> float:
        """The traffic that takes as long as a launch."""
        return self.launch_us * self.bytes_per_us

    @property
    def byte_cost(self) -> float:
        """The instructions of single threads that take as long as moving a byte."""
        return self.issued_per_us * WARP * H100.cores / self.bytes_per_us

    @property
    def launch_cost(self) -> float:
        """The instructions of single threads that take as long as a launch."""
        return self.launch_bytes * self.byte_cost
