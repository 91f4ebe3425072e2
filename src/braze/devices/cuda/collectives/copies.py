"""Copies among the devices of one process, ordered by events so that no host thread waits for a GPU."""

from typing import NamedTuple

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import Context, EventFence


class Offer(NamedTuple):
    addresses: list[int]
    written: EventFence


class GpuMover:
    def __init__(self, context: Context) -> None:
        self._context = context

    def offer(self, addresses: list[int], sizes: list[int], is_near: bool) -> Offer:
        assert is_near, "NCCL carries everything between processes"
        return Offer(addresses, EventFence(self._context))

    def take(self, addresses: list[int], sizes: list[int], offer: Offer) -> EventFence:
        here, there = self._context, offer.written.context
        offer.written.hold_back(here)
        for destination, source, size in zip(addresses, offer.addresses, sizes):
            if here.gpu.uuid == there.gpu.uuid:
                cuda.cuMemcpyDtoDAsync(destination, source, size, here.stream)
            else:
                cuda.cuMemcpyPeerAsync(destination, here.handle, source, there.handle, size, here.stream)
        return EventFence(here)

    def reclaim(self, receipt: EventFence) -> None:
        receipt.hold_back(self._context)
