"""Gives each device a stretch of a sharded dimension that reaches into other shards."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from braze.frontend.sharding.layouts import Axes, count, moved_to, places
from braze.frontend.sharding.reshard import counted_from, is_within, pairs_from
from braze.frontend.windows import Window
from braze.ir import build, movement
from braze.ir.communication import by_rank, communicate, no_term
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div


class Along(NamedTuple):
    """One sharded dimension of an array."""

    dimension: int
    axes: Axes
    extent: int


class _Transfer(NamedTuple):
    """Every shard offers the same part of itself, and each place that needs one names its source."""

    part: range
    sources: dict[int, int]

    @property
    def moved(self) -> int:
        return len(self.part) * any(place != source for place, source in self.sources.items())


def _transfers(needs: Sequence[range], shard: int, home: Callable[[int], int]) -> list[_Transfer]:
    """A transfer for each distance from a place's `home` to a shard that it needs."""
    found: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    for place, need in enumerate(needs):
        for source in range(need.start // shard, ceil_div(need.stop, shard)) if need else ():
            first, end = max(need.start - source * shard, 0), min(need.stop - source * shard, shard)
            found[source - home(place)].append((first, end, place, source))
    columns = (zip(*found[distance]) for distance in sorted(found))
    return [_Transfer(range(min(first), max(end)), dict(zip(to, source))) for first, end, to, source in columns]


@lru_cache(1024)
def _plan(starts: tuple[int, ...], length: int, extent: int, shard: int) -> tuple[list[_Transfer], list[int]]:
    """The transfers, and where each place's stretch starts in their concatenation.

    Distances from a place's own shard suit stencils, and distances from the start of its stretch suit reversals.
    """
    needs = [range(max(start, 0), min(start + length, extent)) for start in starts]
    plans = (_transfers(needs, shard, home) for home in (lambda place: place, lambda place: starts[place] // shard))
    transfers, positions, before = min(plans, key=lambda plan: sum(each.moved for each in plan)), dict[int, int](), 0
    for part, sources in transfers:
        for place, source in sources.items():
            positions.setdefault(place, before - part.start + starts[place] - source * shard)
        before += len(part)
    return transfers, [positions.get(place, next(iter(positions.values()), 0)) for place in range(len(starts))]


def stretch(shard: Value, along: Along, start: int, step: int, length: int, fill: Value | None = None) -> Value:
    """For the device at place p, `length` elements from `start + p * step`.

    Those outside the array are `fill`, or anything if that is None.
    """
    dimension, axes, extent = along
    starts, place = tuple(start + each * step for each in range(count(axes))), places(axes)
    transfers, positions = _plan(starts, length, extent, shard.shape[dimension])
    pieces = [movement.slice_axis(shard, dimension, range(0))]
    for part, sources in transfers:
        source = np.array([sources.get(each, -1) for each in range(len(starts))])[place]
        pairs = pairs_from(moved_to(axes, np.maximum(source, 0)), source >= 0)
        pieces += communicate("permute", pairs, [movement.slice_axis(shard, dimension, part)])
    joined, low = movement.concatenate(pieces, dimension), max(-min(positions), 0)
    high = max(max(positions) + length - joined.shape[dimension], 0)
    joined = movement.pad_axis(joined, dimension, low, high, fill=fill or no_term(shard.dtype))
    shape = (*shard.shape[:dimension], length, *shard.shape[dimension + 1 :])
    if len(set(positions)) == 1:
        taken = movement.slice_axis(joined, dimension, range(low + positions[0], low + positions[0] + length))
    else:
        corner = [by_rank(low + np.array(positions)[place] if each == dimension else [0]) for each in range(len(shape))]
        taken = movement.dynamic_slice(joined, corner, shape)
    if fill is None or (min(starts) >= 0 and max(starts) + length <= extent):
        return taken
    index = counted_from(by_rank(np.array(starts)[place]), shape, dimension)
    return build.select(is_within(index, extent), taken, fill)


def under_windows(shard: Value, along: Along, window: Window, windows: int, fill: Value) -> tuple[Value, Window]:
    """What this device's share of the windows covers, and the window that gives that share from it."""
    step, spread = windows * window.stride, window.input_dilation
    if step % spread:  # the gaps would fall differently on each device, so they are written out
        shard = movement.pad_axis(shard, along.dimension, 0, spread - 1, spread - 1, fill=fill)
        along, spread = along._replace(extent=(along.extent - 1) * spread + 1), 1
    covered, first = step - window.stride + (window.size - 1) * window.dilation + 1, -(window.low // spread)
    low = first * spread + window.low
    length = max(ceil_div(covered - low, spread), 1)
    taken = stretch(shard, along, first, step // spread, length, fill)
    return taken, window._replace(low=low, high=covered - low - (length - 1) * spread - 1, input_dilation=spread)
