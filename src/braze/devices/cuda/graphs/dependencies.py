"""Which steps of a sequence must wait for which, judged by the bytes that they touch."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping

from braze.runtime.executable.kernel import Slice

WINDOW = 4096
"""An implied edge is dropped if it spans fewer steps than this, which keeps time and memory linear."""
_NOBODY = -1


class _History:
    """One allocation, cut into ranges that each have one last writer and one list of readers since."""

    def __init__(self) -> None:
        self._starts = [0]
        self._writers = [_NOBODY]
        self._readers: list[list[int]] = [[]]

    def _cut(self, offset: int) -> int:
        """The number of the range that starts at `offset`."""
        index = bisect_right(self._starts, offset) - 1
        if self._starts[index] == offset:
            return index
        self._starts.insert(index + 1, offset)
        self._writers.insert(index + 1, self._writers[index])
        self._readers.insert(index + 1, self._readers[index].copy())
        return index + 1

    def read(self, step: int, part: Slice, conflicts: set[int]) -> None:
        first, end = self._cut(part.offset), self._cut(part.offset + part.size)
        conflicts.update(self._writers[first:end])
        for readers in self._readers[first:end]:
            readers.append(step)

    def write(self, step: int, part: Slice, conflicts: set[int]) -> None:
        first, end = self._cut(part.offset), self._cut(part.offset + part.size)
        conflicts.update(self._writers[first:end], *self._readers[first:end])
        self._starts[first:end], self._writers[first:end], self._readers[first:end] = [part.offset], [step], [[]]


def predecessors(
    accesses: Iterable[tuple[Iterable[Slice], Iterable[Slice]]], aliases: Mapping[int, int]
) -> list[tuple[int, ...]]:
    """For each step, given as its reads and its writes, the earlier steps that it directly waits for, latest first.

    `aliases` maps an allocation to another that has the same address.
    """
    histories: defaultdict[int, _History] = defaultdict(_History)
    found: list[tuple[int, ...]] = []
    ancestries: list[int] = []  # bit k is set if the step comes after the one k places before it
    window = (1 << WINDOW) - 1
    for step, (reads, writes) in enumerate(accesses):
        conflicts: set[int] = set()
        for parts, record in ((reads, _History.read), (writes, _History.write)):
            for part in parts:
                if part.size:
                    record(histories[aliases.get(part.allocation, part.allocation)], step, part, conflicts)
        direct, ancestry = [], 1
        for earlier in sorted(conflicts - {step, _NOBODY}, reverse=True):
            distance = step - earlier
            if not ancestry >> distance & 1:
                direct.append(earlier)
                if distance < WINDOW:
                    ancestry |= ancestries[earlier] << distance & window
        found.append(tuple(direct))
        ancestries.append(ancestry)
    return found
