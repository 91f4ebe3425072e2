"""The collectives of one loaded program."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from braze.devices.cuda.collectives.stream import CollectiveStream
from braze.devices.cuda.driver.context import Context, EventFence
from braze.ir.collective import Collective
from braze.runtime.cache.store import digest
from braze.runtime.distributed.peers import Peers, require_peers


class Session:
    def __init__(
        self, context: Context, stream: CollectiveStream, collectives: Sequence[Collective], has_nccl: bool
    ) -> None:
        self._context, self._stream, self._has_nccl = context, stream, has_nccl
        self._kinds = list({(each.kind, each.groups): each for each in collectives}.values())
        self._summary = digest(repr(collectives)).encode() if has_nccl else b""
        self._peers: Peers | None = None
        self._started: dict[object, EventFence] = {}

    @contextmanager
    def among(self, peers: Peers | None) -> Iterator[None]:
        """Takes part among `peers` while one run is enqueued."""
        self._peers = peers = require_peers(peers)
        with peers.taking_part():
            if self._has_nccl:
                self._stream.communicators.prepare(self._kinds, self._summary, peers)
            try:
                yield
            finally:
                self._started.clear()
                self._stream.join()

    def start(self, step: object, collective: Collective, addresses: Sequence[int]) -> None:
        self._started[step] = self._stream.start(collective, addresses, require_peers(self._peers), self._has_nccl)

    def wait_for(self, step: object) -> None:
        """Make the device's later work wait for that collective, and so for those before it."""
        self._started[step].hold_back(self._context)
