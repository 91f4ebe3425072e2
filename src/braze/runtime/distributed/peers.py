"""Messages among the devices of one run, and the collectives that are made of messages and copies."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from braze.errors import DeviceError
from braze.ir.collective import Collective

if TYPE_CHECKING:
    from braze.runtime.distributed.network import Network

DIFFERENT_PROGRAMS = "The processes are running different programs. All must make the same calls in the same order"
ECHO = "A collective needs"
"""How the message starts of an error that only follows from another device's."""
_GLANCE_SECONDS = 0.2
"""How often a device that waits for a message checks whether there is still any point."""
_runs: defaultdict[tuple[int, ...], itertools.count[int]] = defaultdict(itertools.count)


class Place(NamedTuple):
    """Where a device is. Its `id` is unique among all processes."""

    id: int
    process: int = 0
    gpu: str = ""
    """The UUID of its GPU, if it has one."""


class Job(NamedTuple):
    """This process among several, and the store of keys and values that they share."""

    process: int
    processes: int
    coordinator: tuple[str, int]
    put: Callable[[str, str], None]
    get: Callable[[str, float], str | None]
    """Waits for a key for some seconds. Gives None if it does not come."""


class Departure(NamedTuple):
    """The last message from a device whose run has ended."""

    reason: str


class Peers:
    """One device's end of one run. One thread uses it at a time."""

    def __init__(
        self, rank: int, places: Sequence[Place], inboxes: dict[int, SimpleQueue], network: Network | None, run: int
    ) -> None:
        self.rank, self.places, self.network = rank, places, network
        self._inboxes, self._run = inboxes, run
        self._arrived: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._failure = ""
        self._cancelled: object = False
        self.is_interrupted = False
        """Set by Ctrl-C, to stop waiting."""
        self.blame: Callable[[DeviceError], object] = bool
        """Fails the work that the device has enqueued and not yet finished, at any later time."""

    @contextmanager
    def taking_part(self, cancelled: object = False) -> Iterator[None]:
        """Takes part in one run. It stops waiting for its peers if `cancelled` turns true, as it does at exit."""
        self._cancelled = cancelled
        try:
            yield
        except BaseException as error:
            self.leave(str(error) or type(error).__name__)
            raise
        self.leave()

    def is_near(self, peer: int) -> bool:
        """Whether it is in this process."""
        return peer in self._inboxes

    def send(self, peer: int, message: Any) -> None:
        """Never waits for the receiver. Only bytes and departures can go to another process."""
        if self.is_near(peer):
            self._inboxes[peer].put((self.rank, message))
        elif self.network:
            self.network.send(self.places[peer].process, (self._run, peer), self.rank, message)

    def receive(self, peer: int) -> Any:
        """Its next message. None if it will send no more, and `check` then raises."""
        arrived, place = self._arrived[peer], self.places[peer]
        while not arrived:
            is_lost = self.network and place.process in self.network.lost  # and so has delivered all that it sent
            try:
                sender, message = self._inboxes[self.rank].get(not is_lost, _GLANCE_SECONDS)
                self._arrived[sender].append(message)
            except Empty:
                if is_lost or self._cancelled or self.is_interrupted:
                    arrived.append(Departure("is in a process that has ended" if is_lost else "was given up on"))
        if not isinstance(arrived[0], Departure):
            return arrived.popleft()
        where = f" of process {place.process}" if self.network else ""
        self._failure = self._failure or f"{ECHO} device {place.id}{where}, which {arrived[0].reason}"
        return None

    def check(self) -> None:
        if self._failure:
            raise DeviceError(self._failure)

    def meet(self, group: Sequence[int], message: bytes = b"") -> bytes:
        """Wait until all of the group are here, and give each the first's message. Others that have one must agree."""
        first, *others = group
        if self.rank != first:
            self.send(first, message)
            message = self.receive(first)
            self.check()
            return message
        claims = set(map(self.receive, others))
        self.check()
        if claims - {b"", message}:
            raise DeviceError(DIFFERENT_PROGRAMS)
        for other in others:
            self.send(other, message)
        return message

    def greet(self, others: Collection[int]) -> None:
        """Wait for those of them that are in this process. Each must greet this rank too."""
        near = list(filter(self.is_near, others))
        for peer in near:
            self.send(peer, b"")
        for peer in near:
            self.receive(peer)
        self.check()

    def leave(self, failure: str = "") -> None:
        """End this device's part, so that nobody waits for it in vain. Other processes hear only of failures."""
        departure = Departure(f"has failed: {failure}" if failure else "has finished the program without joining it")
        for peer in range(len(self.places)) if failure else self._inboxes:
            with suppress(DeviceError):
                self.send(peer, departure)
        if self.network:
            self.network.close_inbox((self._run, self.rank))


def start_run(places: Sequence[Place], network: Network | None) -> list[Peers]:
    """An end for each of this process's devices. All processes must start the runs of these devices in one order."""
    near = [rank for rank, place in enumerate(places) if not network or place.process == network.process]
    if not network or len(near) == len(places):
        inboxes: dict[int, SimpleQueue] = {rank: SimpleQueue() for rank in near}
        return [Peers(rank, places, inboxes, None, 0) for rank in near]
    ids = tuple(place.id for place in places)
    run = hash((ids, next(_runs[ids])))  # a tuple of integers has the same hash in every process
    inboxes = {rank: network.inbox((run, rank)) for rank in near}
    return [Peers(rank, places, inboxes, network, run) for rank in near]


class Mover(Protocol):
    """How one kind of device copies from another's memory."""

    def offer(self, addresses: list[int], sizes: list[int], is_near: bool) -> Any:
        """The message that lets a peer have these stretches of memory."""

    def take(self, addresses: list[int], sizes: list[int], offer: Any) -> Any:
        """Copy what a peer has offered to these addresses, and give a receipt."""

    def reclaim(self, receipt: Any) -> None:
        """Make later work wait until the peer has read what it was offered."""


def exchange(collective: Collective, addresses: Sequence[int], peers: Peers, mover: Mover) -> None:
    """Run a collective that only moves data, on its operands and then its results.

    Even if one peer has failed, it deals with all the others, since they may be reading this device's memory.
    """
    sizes = [piece.nbytes for piece in collective.pieces]
    operands, results = addresses[: len(sizes)], addresses[len(sizes) :]

    def pieces(arrays: Sequence[int], number: int) -> list[int]:
        return [address + number * size for address, size in zip(arrays, sizes)]

    sent, received = collective.routes(peers.rank)
    for peer, number in sent:
        peers.send(peer, mover.offer(pieces(operands, number), sizes, peers.is_near(peer)))
    for peer, number in received:
        if (offer := peers.receive(peer)) is not None:
            receipt = mover.take(pieces(results, number), sizes, offer)
            if peers.is_near(peer):
                peers.send(peer, receipt)
    for peer, _ in sent:
        if peers.is_near(peer) and (receipt := peers.receive(peer)) is not None:
            mover.reclaim(receipt)
    peers.check()


def require_peers(peers: Peers | None) -> Peers:
    if peers is None:
        raise DeviceError("One device's part of a sharded program cannot run alone. Call the program through JAX")
    return peers
