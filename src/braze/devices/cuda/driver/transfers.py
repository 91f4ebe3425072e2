"""Copies between the host and the GPU, through rings of pinned chunks.

The processor fills or empties one chunk while the GPU works on another. Even a few bytes are staged:
the driver may stall on pageable memory, and would read pinned memory after the caller has changed it.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import Context, EventFence
from braze.ir.sizes import round_up
from braze.runtime.process.service_threads import if_threads_start

CHUNK_BYTES = 4 << 20
CHUNKS = 3
_STAGING_ALIGNMENT = 256
_BYTES_PER_THREAD = 2 << 20
COPYING_THREADS = min(8, len(os.sched_getaffinity(0)))

Copy = Callable[[int, int, int], None]
"""Takes a destination, a source and a size."""


def _outlast(helpers: list[Future[None]]) -> None:
    """Even after one Ctrl-C, since the caller may then free the memory that they are copying."""
    try:
        wait(helpers)
    finally:
        wait(helpers)


class _ParallelCopier:
    """One core copies at a fraction of the speed of the bus, and more slowly still into fresh pages.

    So a large transfer is cut into long stretches, each with a thread and a ring of its own. Threads that shared each
    chunk would have to be woken for each, and would fault on the same huge pages.
    """

    def __init__(self, new_ring: Callable[[], Copy]) -> None:
        self._new_ring, self._helpers = new_ring, ThreadPoolExecutor(COPYING_THREADS, "braze-copy")
        self._idle_rings: list[Copy] = []

    def _copy_part(self, destination: int, source: int, size: int) -> None:
        """It waits for no other, which may be suspended under a signal handler that waits for this one."""
        try:
            ring = self._idle_rings.pop()
        except IndexError:
            ring = self._new_ring()
        try:
            ring(destination, source, size)
        finally:
            self._idle_rings.append(ring)

    def copy(self, destination: int, source: int, size: int) -> None:
        count = min(COPYING_THREADS, size // _BYTES_PER_THREAD)
        if count < 2:
            return self._copy_part(destination, source, size)
        stretch, helped = round_up(size // count, _STAGING_ALIGNMENT), list[Future[None]]()
        try:
            with if_threads_start():
                for start in range(0, size, stretch)[: count - 1]:
                    helped.append(self._helpers.submit(self._copy_part, destination + start, source + start, stretch))
            start = stretch * len(helped)
            self._copy_part(destination + start, source + start, size - start)
        finally:
            _outlast(helped)
        for future in helped:
            future.result()


class Transfers:
    """Each direction has its own threads, so that uploads go on while a download waits for the stream."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.upload = _ParallelCopier(lambda: _Uploader(context).upload).copy
        self._download = _ParallelCopier(lambda: _Downloader(context).download).copy

    def download(self, destination: int, source: int, size: int) -> None:
        if size > _BYTES_PER_THREAD:  # or every thread would spin until earlier work has ended
            EventFence(self._context).wait()
        self._download(destination, source, size)


class _Ring:
    """It serves one copy at a time. Chunks are pinned when they are first needed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._chunks: dict[int, int] = {}

    def _chunk(self, turn: int) -> int:
        if turn % CHUNKS not in self._chunks:
            self._chunks[turn % CHUNKS] = int(cuda.cuMemHostAlloc(CHUNK_BYTES, 0))
        return self._chunks[turn % CHUNKS]


class _Uploader(_Ring):
    """Packs uploads one after another into a chunk, so that a small one needs no fence."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._turn = self._used = 0
        self._last_reads: dict[int, EventFence] = {}

    def upload(self, destination: int, source: int, size: int) -> None:
        self._context.activate()
        done = 0
        while done < size:
            if self._used == CHUNK_BYTES:
                self._advance()
            piece = min(size - done, CHUNK_BYTES - self._used)
            staging = self._chunk(self._turn) + self._used
            self._used += round_up(piece, _STAGING_ALIGNMENT)
            ctypes.memmove(staging, source + done, piece)
            cuda.cuMemcpyHtoDAsync(destination + done, staging, piece, self._context.stream)
            done += piece

    def _advance(self) -> None:
        self._last_reads[self._turn % CHUNKS] = EventFence(self._context)
        if last_read := self._last_reads.get((self._turn + 1) % CHUNKS):
            last_read.wait()
        self._turn, self._used = self._turn + 1, 0


class _Downloader(_Ring):
    def download(self, destination: int, source: int, size: int) -> None:
        arriving: deque[tuple[EventFence, int, int, int]] = deque()

        def receive() -> None:
            fence, start, staging, piece = arriving.popleft()
            fence.wait()
            ctypes.memmove(destination + start, staging, piece)

        self._context.activate()
        for turn, start in enumerate(range(0, size, CHUNK_BYTES)):
            if len(arriving) == CHUNKS:
                receive()
            staging, piece = self._chunk(turn), min(size - start, CHUNK_BYTES)
            cuda.cuMemcpyDtoHAsync(staging, source + start, piece, self._context.stream)
            arriving.append((EventFence(self._context), start, staging, piece))
        while arriving:
            receive()
