"""A team: the threads that run one slice of a loop together."""

from dataclasses import dataclass

from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import WARP

PRIVATE_ELEMENTS = 4


def is_private(type: TensorType) -> bool:
    """Whether every thread of a team computes such a value for itself, and keeps it in registers."""
    return type.size <= PRIVATE_ELEMENTS


@dataclass(frozen=True)
class Team:
    slices: int
    threads: int
    """In each of its blocks."""
    block_threads: int
    """Of the kernel's blocks, which may hold several teams."""
    blocks: int = 1
    """More than one only if there is one slice."""
    meeting: Scope = Scope.BLOCK
    """Where all the blocks of the kernel can meet. `BLOCK` if there is only one, or they never need to."""

    @property
    def scope(self) -> Scope:
        if self.blocks > 1:
            return self.meeting
        return Scope.THREAD if self.threads == 1 else Scope.WARP if self.threads <= WARP else Scope.BLOCK

    @property
    def per_block(self) -> int:
        return self.block_threads // self.threads

    @property
    def kernel_blocks(self) -> int:
        return self.blocks * ceil_div(self.slices, self.per_block)
