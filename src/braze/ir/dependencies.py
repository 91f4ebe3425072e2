"""The order that steps must keep, maintained while steps merge."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Step = TypeVar("Step", bound=Hashable)

_SPACING = 1024  # slack between levels, so that delaying one step seldom moves those after it
_MOST_SEARCHED_STEPS, _MOST_SEARCHED_EDGES = 512, 2048


class Dependencies(Generic[Step]):
    """An acyclic graph. Levels rise along every edge, which bounds each search."""

    def __init__(self) -> None:
        self.before: dict[Step, dict[Step, None]] = {}
        self.after: dict[Step, dict[Step, None]] = {}
        self._level: dict[Step, int] = {}

    def add(self, step: Step, before: Iterable[Step]) -> None:
        self.before[step], self.after[step] = dict.fromkeys(before), {}
        self._level[step] = max((self._level[earlier] for earlier in self.before[step]), default=0) + _SPACING
        for earlier in self.before[step]:
            self.after[earlier][step] = None

    def copy(self) -> "Dependencies[Step]":
        other: Dependencies[Step] = Dependencies()
        other.before, other.after = (
            {step: dict(e) for step, e in edges.items()} for edges in (self.before, self.after)
        )
        other._level = dict(self._level)
        return other

    def _may_detour(self, start: Step, end: Step) -> bool:
        """Whether a path may lead from `start` to `end` through another step."""
        low, high = self._level[start], self._level[end]
        is_hub = len(self.before[end]) > max(len(self.after[start]), _MOST_SEARCHED_STEPS)
        edges, origin, goal = (self.after, start, end) if is_hub else (self.before, end, start)
        pending, followed = [origin], -len(edges[origin])
        seen: set[Step] = set()
        while pending:
            neighbours = edges[pending.pop()]
            if (followed := followed + len(neighbours)) > _MOST_SEARCHED_EDGES:
                return True
            for step in neighbours:
                if low < self._level[step] < high and step not in seen:
                    if goal in edges[step] or len(seen) > _MOST_SEARCHED_STEPS:
                        return True
                    seen.add(step)
                    pending.append(step)
        return False

    def can_merge(self, first: Step, second: Step) -> bool:
        return not self._may_detour(*sorted((first, second), key=self._level.__getitem__))

    def can_merge_all(self, steps: Sequence[Step]) -> bool:
        """Whether no path leads from one of them to another through a step that is not among them."""
        members, low = set(steps), min(map(self._level.__getitem__, steps))
        pending, seen, followed = list(steps), set(steps), 0
        for step in pending:
            if step not in members:
                followed += len(self.before[step])
                if followed > _MOST_SEARCHED_EDGES or not members.isdisjoint(self.before[step]):
                    return False
            pending += (earlier := [s for s in self.before[step] if s not in seen and self._level[s] > low])
            seen.update(earlier)
        return True

    def span(self, first: Step, second: Step, most: int) -> list[Step] | None:
        """The two, in order, with the steps on all paths between them. None if finding those passes `most` steps."""
        start, end = sorted((first, second), key=self._level.__getitem__)
        earlier = [end]
        for step in earlier:
            if len(earlier) > most or len(self.before[step]) > most:
                return None
            earlier += [s for s in self.before[step] if self._level[s] > self._level[start] and s not in earlier]
        found = [start]
        for step in sorted(earlier, key=self._level.__getitem__):
            if step is end or any(member in self.before[step] for member in found):
                found.append(step)
        return found

    def merge(self, first: Step, second: Step, merged: Step) -> None:
        """The two may be the same, which replaces that step."""
        for edges, reverse in ((self.before, self.after), (self.after, self.before)):
            neighbours = edges.pop(first) | edges.pop(second, {})
            edges[merged] = {step: None for step in neighbours if step is not first and step is not second}
            for step in edges[merged]:
                reverse[step].pop(first, None)
                reverse[step].pop(second, None)
                reverse[step][merged] = None
        self._level[merged] = max(self._level.pop(first), self._level.pop(second, 0))
        self._delay_after(merged)

    def merge_all(self, steps: Sequence[Step], merged: Step) -> None:
        """The latest go first, so that no cycle arises on the way."""
        last, *others = sorted(steps, key=self._level.__getitem__, reverse=True)
        for step in others:
            self.merge(last, step, last)
        self.merge(last, last, merged)

    def prefer(self, earlier: Step, later: Step) -> None:
        """Add this edge unless it would close a cycle."""
        if earlier is not later and later not in self.before[earlier] and not self._may_detour(later, earlier):
            self.before[later][earlier] = self.after[earlier][later] = None
            self._delay_after(earlier)

    def _delay_after(self, step: Step) -> None:
        pending = [step]
        while pending:
            current = pending.pop()
            for later in self.after[current]:
                if self._level[later] <= self._level[current]:
                    self._level[later] = self._level[current] + 1
                    pending.append(later)
