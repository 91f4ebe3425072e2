"""A caching allocator for the memory of a device with one stream.

A released block may be handed out again at once, because its next use is enqueued after its last.
Blocks are never split or merged, so a program that repeats itself sees the same addresses again.

Python code holds a `Lease` from `allocate`. Generated code works on the records of `free_lists`
directly, and comes here only when a list is empty. It may remember a block and ask for that one
again: records live as long as the pool, so a stale one is merely refused.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from braze.errors import OutOfMemoryError
from braze.ir.sizes import ceil_div
from braze.runtime.executable.kernel import ALIGNMENT
from braze.runtime.memory.free_lists import Block, Lease, Ledger, SizeClass, free_lists

CLASSES_PER_DOUBLING = 32
SPARE_BYTES = 256 << 20
"""When the pool grows, its free blocks are cut down to the peak use so far plus this."""


def block_size(size: int) -> int:
    """The size of the block that serves a request: at most 3% more, or the next multiple of the alignment."""
    step = max(ALIGNMENT, (1 << size.bit_length()) // (2 * CLASSES_PER_DOUBLING))
    return max(1, ceil_div(size, step)) * step


@dataclass(frozen=True)
class PoolStatistics:
    """Sizes are those of whole blocks."""

    bytes_in_use: int
    peak_bytes_in_use: int
    bytes_reserved: int
    """The bytes that are in use or cached."""
    allocations: int
    largest_allocation: int


class MemoryPool:
    """Every method may be called from any thread.

    `acquire(size)` returns an aligned address, or None if the device is full. `give_back(address, size)`
    may get a block that enqueued work still uses, and must not free it before that work has ended.
    The pool never holds more than `capacity` bytes.
    """

    def __init__(
        self, acquire: Callable[[int], int | None], give_back: Callable[[int, int], None], capacity: int | None = None
    ) -> None:
        self.capacity = capacity
        self._acquire, self._give_back = acquire, give_back
        self._lists = free_lists()
        self._ledger = Ledger()
        self._classes: dict[int, ctypes.Structure] = {}
        self._records: list[ctypes.Structure] = []
        self._unused_records: list[int] = []
        self._reserved = self._largest = 0
        self._lock = threading.RLock()  # never held while the device is called, which may wait for its stream

    def allocate(self, size: int, wanted: int | None = None) -> Lease:
        """`size` uninitialised bytes, in the `wanted` block if that is free. Raises `OutOfMemoryError`.

        The lease may be dropped once its last use has been enqueued.
        """
        size_class, take = self.size_class(size), self._lists.take
        lease = take(size_class, wanted) or take(size_class, None) or self._grow(size)
        lease.pool = self
        return lease

    def trim(self) -> None:
        """Give every free block back to the device."""
        self._shrink_cache(0)

    def statistics(self) -> PoolStatistics:
        ledger = self._ledger
        return PoolStatistics(ledger.bytes_in_use, ledger.peak_bytes, self._reserved, ledger.allocations, self._largest)

    def size_class(self, size: int) -> int:
        """The address of the `SizeClass` record that serves `size`."""
        size = block_size(size)
        if size not in self._classes:
            self._classes.setdefault(size, SizeClass(ctypes.addressof(self._ledger), size))
        return ctypes.addressof(self._classes[size])

    def _grow(self, request: int) -> Lease:
        size = block_size(request)
        self._shrink_cache(self._ledger.peak_bytes + SPARE_BYTES)
        if not (lease := self._new_block(size)):
            self.trim()
            lease = self._new_block(size)
        if not lease:
            limit = "" if self.capacity is None else f" of {self.capacity:,}"
            in_use = f"{self._ledger.bytes_in_use:,}{limit} bytes are in use"
            raise OutOfMemoryError(f"Out of memory while allocating {request:,} bytes: {in_use}")
        with self._lock:
            self._largest = max(self._largest, size)
        return lease

    def _new_block(self, size: int) -> Lease | None:
        """Its record is ready first, so that nothing can be interrupted between acquiring and admitting it."""
        block = Block.from_address(record := self._unused_record())
        block.size_class = self.size_class(size)
        address, counted = None, 0
        try:
            with self._lock:
                if self.capacity is not None and self._reserved + size > self.capacity:
                    return None
                self._reserved += (counted := size)
            address = self._acquire(size)
        finally:
            if address is None:
                with self._lock:
                    self._reserved -= counted
                    self._unused_records.append(record)
        if address is None:
            return None
        block.address = address
        return self._lists.admit(record)

    def _unused_record(self) -> int:
        with suppress(IndexError):
            return self._unused_records.pop()
        self._records.append(block := Block())
        return ctypes.addressof(block)

    def _shrink_cache(self, limit: int) -> None:
        """Give back free blocks, those of the sizes used longest ago first, until at most `limit` bytes are left."""

        def over_limit() -> bool:
            return self._reserved - self._ledger.bytes_in_use > limit

        if not over_limit():
            return
        for size_class in sorted(self._classes.values(), key=lambda size_class: size_class.last_used):
            while over_limit() and (evicted := self._lists.evict(ctypes.addressof(size_class))):
                address = Block.from_address(evicted).address
                with self._lock:
                    self._reserved -= size_class.size
                    self._unused_records.append(evicted)
                self._give_back(address, size_class.size)
