"""Estimates the time of a sharded program from the machine model and the bandwidth of the links between its GPUs."""

import math
from collections.abc import Sequence

from braze.cost.machine import Machine, Work
from braze.explanation.limits import rates_at
from braze.explanation.report import Estimate, Step
from braze.explanation.rows import Row
from braze.ir.collective import Collective
from braze.runtime.executable.thunks import CaseThunk, LibraryThunk, RepeatThunk, Thunk, sequences
from braze.runtime.target import Target

_NVLINK = {80: 300e9, 90: 450e9, 100: 900e9}
"""Bytes a second in one direction, by compute capability."""
_PCIE, _NETWORK = ("PCIe", 32e9), ("a 400 Gb/s network", 50e9)
_EFFICIENCY = 0.7
"""The share of its rated figure that a link or the arithmetic is taken to reach."""
_COLLECTIVE_SECONDS = 20e-6
_MACHINE = Machine()


def received_bytes(thunks: Sequence[Thunk]) -> int:
    """The bytes that a device receives. A loop of unknown length counts once, and a choice as its dearest branch."""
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

    def __init__(self, rows: Sequence[Row], steps: Sequence[Step], target: Target, bandwidth: float) -> None:
        self._rows, self._steps, self._bandwidth = rows, steps, bandwidth
        self._rates = rates_at(target, 1e6 * _MACHINE.cycles_per_us)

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
                iterations = getattr(row.action, "repeats", None) or 1
                own, shared, whole = (iterations * seconds for seconds in self.times(row))
                computing, communicating, now = computing + own, communicating + shared, max(now, link_is_free) + whole
            else:
                moving = 1e-6 * _MACHINE.price(Work(launches=1, bytes=step.bytes))
                arithmetic = step.operations / self._rates.get(step.unit, math.inf) / _EFFICIENCY
                computing += (seconds := max(moving, arithmetic))
                now = max([now, *(arrivals.get(read.step, 0) for read in step.reads)]) + seconds
        return computing, communicating, max(now, link_is_free)


def estimates(rows: Sequence[Row], steps: Sequence[Step], target: Target) -> list[Estimate]:
    """Estimates within a host and between hosts. A loop of unknown length counts once, a choice as all branches."""
    near = ("NVLink", _NVLINK[target.capability]) if target.capability in _NVLINK else _PCIE
    links = [near, _NETWORK] if target.is_gpu else []
    return [Estimate(*link, *_Clock(rows, steps, target, link[1]).times(None)) for link in links]
