"""Lays buffers out in the arena and in the block of constants."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from braze.ir import ops
from braze.ir.packing import packed
from braze.ir.sizes import round_up
from braze.plan.memory.buffers import Buffer
from braze.runtime.executable.kernel import ALIGNMENT, Slice

# Sharing memory orders steps that could overlap, so a small buffer rests a while before it is reused.
Rests = Sequence[tuple[int, int]]
"""Sizes in rising order, each with the steps for which a buffer up to that size rests."""
_RESTS = ((4 << 10, 1024), (1 << 20, 24))
_MOST_FITTED = 4096
"""Fitting buffers into gaps takes quadratic time."""


def pack_arena(
    temporaries: Sequence[Buffer], allocation: int, alignment: int = ALIGNMENT, rests: Rests = _RESTS
) -> int:
    """Largest first, each in the lowest gap among the buffers that live when it does. Returns the size."""
    buffers = sorted((buffer for buffer in temporaries if not buffer.home), key=lambda buffer: -buffer.size)
    fitted = _fit(buffers[:_MOST_FITTED], allocation, alignment, rests)
    return _recycle(buffers[_MOST_FITTED:], allocation, alignment, rests, fitted)


def _free_after(buffer: Buffer, rests: Rests) -> int:
    return buffer.last + next((steps for size, steps in rests if buffer.size <= size), 0)


def pack_within(buffers: Sequence[Buffer], limit: int, alignment: int, rests: Rests) -> int:
    """Places each in turn if it fits below `limit`, and leaves the others without a home. Returns the size."""
    return _fit(buffers[:_MOST_FITTED], 0, alignment, rests, limit)


def _fit(buffers: Sequence[Buffer], allocation: int, alignment: int, rests: Rests, limit: float = math.inf) -> int:
    first = np.array([buffer.first for buffer in buffers])
    last = np.array([_free_after(buffer, rests) for buffer in buffers])
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for index, buffer in enumerate(buffers):
        live = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        live = live[np.argsort(starts[live])]
        gap_starts = np.maximum.accumulate(np.concatenate([[0], ends[live]]))
        fits = np.flatnonzero(starts[live] - gap_starts[:-1] >= buffer.size)
        starts[index] = gap_starts[fits[0] if fits.size else -1]
        ends[index] = starts[index] + round_up(buffer.size, alignment)
        if ends[index] <= limit:
            buffer.home = Slice(allocation, int(starts[index]), buffer.size)
        else:
            starts[index] = ends[index] = 0
    return int(ends.max(initial=0))


def _recycle(buffers: Sequence[Buffer], allocation: int, alignment: int, rests: Rests, end: int) -> int:
    """In order of time, each in the place of a dead buffer of about its size, or else after `end`."""
    places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size, a heap of when each is free and where
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        size = round_up(round_up(buffer.size, 1 << max(buffer.size.bit_length() - 3, 0)), alignment)
        if (heap := places[size]) and heap[0][0] < buffer.first:
            _, start = heapq.heappop(heap)
        else:
            start, end = end, end + size
        heapq.heappush(heap, (_free_after(buffer, rests), start))
        buffer.home = Slice(allocation, start, buffer.size)
    return end


def pack_constants(constants: Mapping[ops.Constant, Buffer], allocation: int) -> bytes:
    pieces: list[bytes | memoryview] = []
    offset = 0
    for constant, buffer in constants.items():
        buffer.home = Slice(allocation, offset, buffer.size)
        pieces += [packed(constant.array).data, bytes(round_up(buffer.size, ALIGNMENT) - buffer.size)]
        offset += round_up(buffer.size, ALIGNMENT)
    return b"".join(pieces)
