"""Collectives in main memory. A device reads the memory of those in its process, and gets bytes from the others."""

import ctypes

from braze.errors import DeviceError
from braze.native.memory import memory_at
from braze.runtime.distributed.peers import DIFFERENT_PROGRAMS


class MainMemoryMover:
    def offer(self, addresses: list[int], sizes: list[int], is_near: bool) -> list[int] | bytes:
        return addresses if is_near else b"".join(map(memory_at, addresses, sizes))

    def take(self, addresses: list[int], sizes: list[int], offer: list[int] | bytes) -> bool:
        if isinstance(offer, bytes):
            if len(offer) != sum(sizes):
                raise DeviceError(DIFFERENT_PROGRAMS)
            start = ctypes.cast(ctypes.c_char_p(offer), ctypes.c_void_p).value or 0
            sources = [start + sum(sizes[:index]) for index in range(len(sizes))]
        else:
            sources = offer
        for copy in zip(addresses, sources, sizes):
            ctypes.memmove(*copy)
        return True

    def reclaim(self, receipt: bool) -> None:
        """A receipt comes only after the copy."""
