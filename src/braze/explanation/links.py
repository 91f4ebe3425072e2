"""Estimates the time of a sharded program from the rated figures of its GPUs and of the links between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from braze.explanation.limits import rates_at
from braze.explanation.report import Estimate, Step
from braze.explanation.rows import Row
from braze.ir.collective import Collective
from braze.runtime.executable.thunks import CaseThunk, LibraryThunk, RepeatThunk, Thunk, sequences
from braze.runtime.target import Target


class _Rating(NamedTuple):
    """Of the usual card of a generation. Bandwidths are in bytes a second, and a link's is in one direction."""

    memory: float
    hertz: float
    link: str
    bandwidth: float


_RATINGS = {
    80: _Rating(2.0e12, 1.41e9, "NVLink", 300e9),
    90: _Rating(3.35e12, 1.83e9, "NVLink", 450e9),
    100: _Rating(8e12, 1.85e9, "NVLink", 900e9),
}
_OTHER_RATING = _Rating(0.9e12, 1.7e9, "PCIe", 32e9)
_NETWORK = "a 400 Gb/s network", 50e9
_EFFICIENCY = 0.7
"""The share of any rated figure that a step is taken to reach."""
_LAUNCH_SECONDS, _COLLECTIVE_SECONDS = 1e-6, 20e-6


def received_bytes(thunks: Sequence[Thunk]) -> int:
    """By one device in a run. A loop of unknown length counts as one trip, and a choice as its dearest branch."""
    total = 0
    for thunk in thunks:
        if isinstance(thunk, LibraryThunk) and isinstance(thunk.call, Collective):
            total += thunk.call.received_bytes
        elif inner := list(map(received_bytes, sequences(thunk))):
            total += (
                max(inner)
                if isinstance(thunk, CaseThunk)
                else sum(inner) * (thunk.count if isinstance(thunk, RepeatThunk) else 1)
            )
    return total


class _Clock:
    """Steps run one after another on two streams, one for collectives and one for the rest."""

    def __init__(self, rows: Sequence[Row], steps: Sequence[Step], target: Target, rating: _Rating, bandwidth: float):
        self._rows, self._steps, self._rating, self._bandwidth = rows, steps, rating, bandwidth
        self._rates = rates_at(target, rating.hertz)

    def times(self, parent: Row | None) -> tuple[float, float, float]:
        """For one run of the steps directly in `parent`: to compute, to communicate, and in all."""
        computing = communicating = now = link_is_free = 0.0
        arrivals: dict[int, float] = {}
        for row, step in zip(self._rows, self._steps):
            if row.parent is not parent:
                continue
            if step.kind == "collective":
                communicating += (seconds := _COLLECTIVE_SECONDS + step.bytes / self._bandwidth / _EFFICIENCY)
                arrivals[step.number] = link_is_free = max(now, link_is_free) + seconds
            elif row.is_control:
                trips = getattr(row.action, "repeats", None) or 1
                own, shared, whole = (trips * seconds for seconds in self.times(row))
                computing, communicating, now = computing + own, communicating + shared, max(now, link_is_free) + whole
            else:
                least = max(step.bytes / self._rating.memory, step.operations / self._rates.get(step.unit, math.inf))
                computing += (seconds := _LAUNCH_SECONDS + least / _EFFICIENCY)
                now = max([now, *(arrivals.get(read.step, 0) for read in step.reads)]) + seconds
        return computing, communicating, max(now, link_is_free)


def estimates(rows: Sequence[Row], steps: Sequence[Step], target: Target) -> list[Estimate]:
    """Within a host and between hosts. A loop of unknown length counts once, and a choice as all its branches."""
    rating = _RATINGS.get(target.capability, _OTHER_RATING)
    links = [(rating.link, rating.bandwidth), _NETWORK] if target.is_gpu else []
    return [Estimate(*link, *_Clock(rows, steps, target, rating, link[1]).times(None)) for link in links]
