"""A device's second stream, on which its collectives run while the first goes on computing."""

from collections.abc import Sequence

from braze.devices.cuda.collectives.copies import GpuMover
from braze.devices.cuda.collectives.nccl import Communicators
from braze.devices.cuda.driver.context import Context, EventFence
from braze.ir.collective import Collective
from braze.runtime.distributed.peers import Peers, exchange


class CollectiveStream:
    def __init__(self, main: Context) -> None:
        self._main, self._own = main, Context(main.gpu)
        self.communicators = Communicators(self._own)

    def start(self, collective: Collective, addresses: Sequence[int], peers: Peers, has_nccl: bool) -> EventFence:
        """Enqueue it after the device's work so far. Nothing waits for the fence that this gives, until told to."""
        EventFence(self._main).hold_back(self._own)
        if has_nccl:
            self.communicators.enqueue(collective, addresses, peers)
        else:
            exchange(collective, addresses, peers, GpuMover(self._own))
        return EventFence(self._own)

    def join(self) -> None:
        """Make the device's later work wait for all that has been started."""
        EventFence(self._own).hold_back(self._main)
