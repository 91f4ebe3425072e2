"""A team: the work items that run one slice of a loop together."""

from dataclasses import dataclass

from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import WARP

PRIVATE_ELEMENTS = 4


def is_private(type: TensorType) -> bool:
    """Whether every item of a team computes such a value for itself, and keeps it in registers."""
    return type.size <= PRIVATE_ELEMENTS


@dataclass(frozen=True)
class Team:
    slices: int
    items: int
    """In each of its groups."""
    group_items: int
    """Of the kernel's groups, which may hold several teams."""
    groups: int = 1
    """More than one only if there is one slice."""
    meeting: Scope = Scope.GROUP
    """Where all the groups of the kernel can meet. `GROUP` if there is only one, or they never need to."""

    @property
    def scope(self) -> Scope:
        if self.groups > 1:
            return self.meeting
        return Scope.ITEM if self.items == 1 else Scope.WARP if self.items <= WARP else Scope.GROUP

    @property
    def per_group(self) -> int:
        return self.group_items // self.items

    @property
    def kernel_groups(self) -> int:
        return self.groups * ceil_div(self.slices, self.per_group)
