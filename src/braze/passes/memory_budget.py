"""The memory rule: all rewrites together raise a program's peak memory by at most 10% or 256 MB, whichever is more.

People bound memory with `lax.map`, `scan` and `checkpoint`, and a rewrite that stores more to save time can defeat
them. So each such rewrite asks one `MemoryBudget`. A pass can only estimate what it will cost, since fusion and the
lifetimes of buffers are decided later. `within_memory_rule` therefore measures the finished plan, and has the program
rewritten again with a lower limit if the rule is broken.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

ALWAYS_ALLOWED_BYTES = 256 << 20
_ALLOWED_SHARE = 0.1


@dataclass
class MemoryBudget:
    limit: float = math.inf
    """The most bytes that one rewrite may expect to hold at a time. With zero, nothing more is stored."""
    spent: int = 0
    """The bytes of all values that rewrites have added, as if none were fused and none were ever freed."""

    def take(self, nbytes: int) -> bool:
        """Spends `nbytes` and returns True, unless they are over the limit."""
        allowed = nbytes <= self.limit
        self.spent += nbytes * allowed
        return allowed


class Planned(Protocol):
    @property
    def arena_bytes(self) -> int:
        """The bytes that its temporaries take."""

    @property
    def peak_bytes(self) -> int:
        """The bytes that it takes with its parameters, results and constants."""


P = TypeVar("P", bound=Planned)


def within_memory_rule(plan_with: Callable[[MemoryBudget], P]) -> P:
    """Returns the plan with the highest limit that keeps the rule. Most programs are planned only once."""
    plan = plan_with(budget := MemoryBudget())
    if min(budget.spent, plan.arena_bytes) <= ALWAYS_ALLOWED_BYTES:
        return plan
    as_written = plan_with(MemoryBudget(limit=0))
    allowed = max(ALWAYS_ALLOWED_BYTES, _ALLOWED_SHARE * as_written.peak_bytes)
    lower_limits = [allowed, allowed / 8]
    while plan.peak_bytes > as_written.peak_bytes + allowed:
        plan = plan_with(MemoryBudget(lower_limits.pop(0))) if lower_limits else as_written
    return plan
