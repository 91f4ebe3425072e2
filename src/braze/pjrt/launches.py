"""Launches one program on several devices. A launch may wait for the other devices, so each has its own thread."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from braze.errors import DeviceError
from braze.pjrt.devices import LocalDevice
from braze.runtime.arrays import DeviceArray
from braze.runtime.distributed.peers import ECHO, Peers, Place, start_run
from braze.runtime.process.service_threads import start_service

if TYPE_CHECKING:
    from braze.runtime.distributed.network import Network

_one_order = threading.RLock()
"""Devices that got the same two programs in different orders would wait for each other for ever."""


class Part(NamedTuple):
    """One device's part in a program."""

    local: LocalDevice
    rank: int
    launch: Callable[..., None]
    """Takes the address of its addresses, and `peers`."""
    blame: Callable[[DeviceError], object]


@cache
def _launching_thread(local: LocalDevice) -> SimpleQueue[Callable[[], None]]:
    def serve() -> None:
        while True:
            queue.get()()

    queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
    start_service(f"launch-{local.index}", serve)
    return queue


@cache
def _rank_on(local: LocalDevice, rank: int) -> DeviceArray:
    return DeviceArray.holding(local.device, np.asarray(rank, np.int32))


class _Launch:
    def __init__(self, part: Part, addresses: int, peers: Peers) -> None:
        self._launch, self.peers = partial(part.launch, addresses, peers=peers), peers
        peers.blame = part.blame
        self.error: str | None = None
        self.ended = threading.Lock()
        self.ended.acquire()

    def __call__(self) -> None:
        try:
            self._launch()
        except BaseException as error:
            self.error = str(error) or type(error).__name__
            self.peers.leave(self.error)
        finally:
            self.ended.release()


class GroupLaunch:
    """Takes the addresses of all parts, `stride` bytes apart. Each has a gap at `rank_offset` for its rank's."""

    def __init__(
        self, parts: Sequence[Part], places: Sequence[Place], network: Network | None, stride: int, rank_offset: int
    ) -> None:
        self._parts, self._places, self._network = parts, places, network
        self._stride, self._rank_offset = stride, rank_offset
        self._ranks = [_rank_on(part.local, part.rank).address for part in parts]
        with _one_order:
            self._queues = [_launching_thread(part.local) for part in parts]

    def __call__(self, addresses: int) -> None:
        starts = range(addresses, addresses + self._stride * len(self._parts), self._stride)
        for start, rank in zip(starts, self._ranks):
            ctypes.c_int64.from_address(start + self._rank_offset).value = rank
        with _one_order:
            launches = list(map(_Launch, self._parts, starts, start_run(self._places, self._network)))
            _hand_over_and_outlast(self._queues, launches)
        if errors := [launch.error for launch in launches if launch.error]:
            # The others only echo the first. Not an OutOfMemoryError, which would say that no argument was touched.
            raise DeviceError(min(errors, key=lambda error: (error.startswith(ECHO), len(error))))


def _hand_over_and_outlast(queues: Sequence[SimpleQueue], launches: Sequence[_Launch]) -> None:
    """Ctrl-C is raised only once all have ended, since the caller then frees what they read."""
    waiting, puts, interruption = deque(launches), map(SimpleQueue.put, queues, launches), None
    while waiting:
        try:
            deque(puts, 0)  # no Python runs between two of these, so every device gets its part or none does
            while waiting:
                with waiting[0].ended:
                    waiting.popleft()
        except BaseException as error:
            interruption = error
            for launch in waiting:
                launch.peers.is_interrupted = True
    if interruption:
        raise interruption
