"""Turns an executable's transfers into plain copies, which can overlap its kernels.

A copy engine needs addresses that are known before the program runs, so a loop whose transfers move on is unrolled.

Each transfer also goes through the next free part of a *ring* at the end of the arena. The copy within the device is
quick, and frees the slow one from the kernels around it: a store has until the ring comes round to end, and a load
may start that much ahead of its use.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze.ir.sizes import round_up
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, Slice
from braze.runtime.executable.thunks import CopyThunk, LibraryThunk, RepeatThunk, Thunk, leaves, with_sequences
from braze.runtime.libraries.transfer import Transfer

_RING_TRANSFERS = 3
"""The ring holds this many of the largest transfer."""
_LEAST_TURNS = 4
"""All transfers together fill it at least this often, or it would take much of the memory that they save."""


def _transfer_of(thunk: Thunk) -> Transfer | None:
    return thunk.call if isinstance(thunk, LibraryThunk) and isinstance(thunk.call, Transfer) else None


def _on_device(thunk: LibraryThunk, transfer: Transfer) -> Slice:
    return (thunk.operands if transfer.to_host else thunk.results)[0]


def ring_bytes(executable: Executable) -> int:
    """What a device adds to the executable's arena."""
    totals, largest = dict[int, int](), 0
    for thunk in leaves(executable.thunks):
        if isinstance(thunk, LibraryThunk) and (transfer := _transfer_of(thunk)):
            size = round_up(_on_device(thunk, transfer).size, ALIGNMENT)
            totals[transfer.site], largest = size * transfer.trips, max(largest, size)
    return round_up(min(_RING_TRANSFERS * largest, sum(totals.values()) // _LEAST_TURNS), ALIGNMENT)


class _Stager:
    def __init__(self, ring: Slice) -> None:
        self._ring, self._used = ring, 0
        self._runs: Counter[int] = Counter()
        """How often each site has run so far."""

    def sequence(self, thunks: Sequence[Thunk]) -> tuple[Thunk, ...]:
        return tuple(each for thunk in thunks for each in self._staged(thunk))

    def _staged(self, thunk: Thunk) -> Iterator[Thunk]:
        if isinstance(thunk, LibraryThunk) and (transfer := _transfer_of(thunk)):
            yield from self._copies(thunk, transfer)
        elif isinstance(thunk, RepeatThunk) and any(each and each.trips > 1 for each in map(_transfer_of, thunk.body)):
            yield from self.sequence(thunk.body * thunk.count)
        else:
            yield with_sequences(thunk, self.sequence)

    def _copies(self, thunk: LibraryThunk, transfer: Transfer) -> Iterator[CopyThunk]:
        near, whole = _on_device(thunk, transfer), (thunk.results if transfer.to_host else thunk.operands)[0]
        far = whole.part(transfer.start + transfer.stride * (self._runs[transfer.site] % transfer.trips), near.size)
        self._runs[transfer.site] += 1
        stops = [far, *([self._next_part(near.size)] if near.size <= self._ring.size else []), near]
        route = stops[::-1] if transfer.to_host else stops
        return map(CopyThunk, route, route[1:])

    def _next_part(self, size: int) -> Slice:
        start = self._used if self._used + size <= self._ring.size else 0
        self._used = start + round_up(size, ALIGNMENT)
        return self._ring.part(start, size)


def staged(executable: Executable) -> Executable:
    """What a device loads in its place."""
    if not any(map(_transfer_of, leaves(executable.thunks))):
        return executable
    ring = Slice(executable.arena_allocation, round_up(executable.arena_bytes, ALIGNMENT), ring_bytes(executable))
    thunks = _Stager(ring).sequence(executable.thunks)
    return replace(executable, thunks=thunks, arena_bytes=ring.offset + ring.size, scopes=())
