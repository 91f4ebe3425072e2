"""Finds a schedule by estimating the cycles of many, for regions where no rule of thumb will do.

Those are products, whose operands are reused along different axes, and the regions inside a loop's
kernel, whose time is mostly latency.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from braze.ir.accesses import Access
from braze.ir.expr import Var
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import size_of
from braze.plan.fusion.strides import usual_stride
from braze.plan.schedules.schedule import EXCHANGE_BYTES, Schedule, Split
from braze.plan.schedules.scheduler import Axes, dividing_width, partition_axes
from braze.runtime.target import WARP

LINE_BYTES = 128
_L2_BYTES_PER_CYCLE = 20  # for one multiprocessor
_LATENCY = {True: 30, False: 500}  # The cycles of a load from shared memory, and from L2
SHUFFLE_CYCLES, _EXCHANGE, _BLOCK = 26, 90, 30
_MOST_TOTALS = 16
_MOST_HELD = 40  # values that stay in registers throughout the inner loop


def powers_of_two(most: int) -> list[int]:
    return [1 << shift for shift in range(most.bit_length())]


@dataclass(frozen=True)
class _Stream:
    """One load or store, with its stride in bytes along each axis that it varies over."""

    strides: frozenset[tuple[Var, int]]
    size: int
    on_chip: bool
    each_iteration: bool
    steps: dict[Split, tuple[int, float, int, float]] = field(default_factory=dict, compare=False)

    def step(self, split: Split) -> tuple[int, float, int, float]:
        """Along a split: the stride between threads, a thread's accesses, their width, and the waste of a sector."""
        strides = dict(self.strides)
        varying = [axis for axis in split.axes if axis in strides]
        stride = strides[varying[-1]] if varying else 0
        run = split.width if split.threads > 1 else min(split.registers, 4)
        is_dense = stride == self.size
        vector = run if is_dense and varying[-1] == split.axes[-1] and (run == split.width or len(strides) == 1) else 1
        sector = max(1.0, 32 / (split.tile * self.size)) if is_dense else 0
        self.steps[split] = stride * split.width, split.registers / vector, vector, sector
        return self.steps[split]


class Estimator:
    def __init__(self, region: Region, cores: int, on_chip: Callable[[Access], bool], sharers: float = 1) -> None:
        """`sharers` is how many copies of the region one multiprocessor runs at a time."""
        self.region, self.cores, self.sharers = region, cores, sharers
        self.streams = Counter(
            _Stream(
                frozenset((axis, usual_stride(access.position, axis) * access.value.dtype.itemsize) for axis in axes),
                access.value.dtype.itemsize,
                on_chip(access),
                not axes.isdisjoint(region.inner_axes),
            )
            for access in region.loads + region.stores
            if (axes := access.position.variables)
        )
        self.inner_cost = sum(s.cost - s.sums_products for s in region.stages if s.axes == region.axes)
        self.outer_cost = sum(stage.cost for stage in region.stages if stage.axes != region.axes)
        self.totals = sum(len(stage.outputs) for stage in region.reductions)

    def cycles(self, schedule: Schedule) -> float:
        inner, passes = schedule.inner, self.region.passes if schedule.inner.loop > 1 else 1
        outer_iterations = math.prod([split.loop for split in schedule.outer])
        kept = math.prod([split.registers for split in schedule.outer])
        iterations = outer_iterations * inner.loop * passes
        instructions: float = (
            iterations * (kept * inner.registers * self.inner_cost + 4) + outer_iterations * kept * self.outer_cost
        )
        transactions = traffic = latency = 0.0
        room, in_warps = WARP, []
        for split in reversed(schedule.splits):
            in_warps.append((split, threads := min(split.threads, room)))
            room //= threads
        for stream, copies in self.streams.items():
            count, lines, tile_bytes = _accesses(stream, in_warps)
            repeats = iterations if stream.each_iteration else outer_iterations
            instructions += copies * repeats * count
            transactions += copies * repeats * count * lines
            traffic += 0 if stream.on_chip else copies * repeats * tile_bytes
            latency = max(latency, repeats * _LATENCY[stream.on_chip])

        threads = schedule.threads
        stride = 1 if schedule.inner_is_minor else threads // inner.threads
        in_warp = min(inner.threads, max(WARP // stride, 1))
        shuffles, warps = math.log2(in_warp), inner.threads // in_warp
        exchanged = kept * self.totals * (warps > 1)
        if exchanged * threads // in_warp * 4 > EXCHANGE_BYTES:
            return math.inf
        exchanges: float = outer_iterations * (kept * self.totals * shuffles + 2 * exchanged + warps * (warps > 1) / 2)
        latency += outer_iterations * self.region.passes * (shuffles * SHUFFLE_CYCLES + _EXCHANGE * (warps > 1))
        instructions += 2 * exchanges

        blocks = ceil_div(schedule.blocks, self.cores) * self.sharers
        resident = blocks * max(threads / WARP, 1 / self.sharers)
        busy = max(
            resident * instructions / 4, resident * (transactions + exchanges), blocks * traffic / _L2_BYTES_PER_CYCLE
        )
        # Few large blocks leave a multiprocessor short of warps as they end, or when their registers do not fit.
        busy *= 1 + threads * (kept * self.totals + 24) / (4 << 16)
        return max(busy + _BLOCK * (blocks - self.sharers), 1.5 * instructions) + latency * max(1.0, resident / 32)

    def best(self, candidates: Iterator[Schedule]) -> Schedule:
        return min(candidates, key=self.cycles)


def _accesses(stream: _Stream, splits: Sequence[tuple[Split, int]]) -> tuple[float, float, float]:
    """For one tile: a thread's instructions, the cache lines or bank cycles of each, and the block's bytes.

    `splits` go from the minor one, each with how many of its threads a warp holds.
    """
    count, width, tile, sector = 1.0, stream.size, stream.size, 0.0
    steps = []
    for split, threads in splits:
        stride, accesses, vector, waste = stream.steps.get(split) or stream.step(split)
        if stride:
            count, width, tile, sector = count * accesses, width * vector, tile * split.tile, sector or waste
            if threads > 1:
                steps.append((threads, stride))
    lines, span = 1.0, width
    for threads, stride in steps:
        if stream.on_chip:  # an odd multiple of the width spreads over the banks as well as no gap does
            span *= threads * min(math.gcd(stride // width or 1, WARP), threads)
        elif stride >= LINE_BYTES:
            lines *= threads
        else:
            span += (threads - 1) * stride
    lines *= span / LINE_BYTES if span > LINE_BYTES else 1
    return count, lines, tile * (sector or 32 / stream.size)


def inner_splits(axes: Axes, threads: Sequence[int], most_registers: int) -> Iterator[Split]:
    """With the whole of each thread's share in registers where that fits, and a loop otherwise."""
    extent = size_of(axes)
    for width in dict.fromkeys((1, dividing_width(axes, min(4, most_registers)))):
        for count in threads:
            if count < 2 * extent // width or count == 1:
                share = ceil_div(extent, count * width)
                most = max(most_registers // width, 1)
                exact = (unroll for unroll in range(most, most // 2, -1) if share % unroll == 0)
                unroll = next(exact, ceil_div(share, ceil_div(share, most)))
                yield Split(axes, ceil_div(share, unroll), unroll, count, width)


def reuse_axes(region: Region, outer: Axes) -> Axes:
    """Up to two outer axes, each of which some load along the inner axes is the same across."""

    def gain(axis: Var) -> int:
        loads = (load.position.variables for load in region.loads)
        return sum(axis not in axes and not axes.isdisjoint(region.inner_axes) for axes in loads) * min(axis.extent, 8)

    best = sorted((axis for axis in reversed(outer) if gain(axis)), key=gain, reverse=True)[:2]
    return tuple(axis for axis in outer if axis in best)


def best_blocked(
    estimator: Estimator, budget: int, most_threads: int, finish: Callable[[Schedule], Schedule]
) -> Schedule:
    """Each thread takes a block of results along the axes of reuse. `finish` spreads a candidate over blocks.

    There are thousands of candidates, so the search changes one choice at a time.
    """
    region = estimator.region
    outer, inner = partition_axes(region, region.inner_axes)
    blocked = reuse_axes(region, outer)
    rest = Split(tuple(axis for axis in outer if axis not in blocked))
    elements = max(budget // max(estimator.inner_cost, 1), 1)

    summed = {read for stage in region.stages if stage.axes == region.axes for read in stage.reads}
    invariants = [read.position.variables for read in summed if read.position.variables.isdisjoint(inner)]
    most_held = max(_MOST_HELD, 2 * len(invariants))

    packed = [load.position for load in region.loads if load.value.type.is_packed]

    def holdings(axis: Var) -> list[Split]:
        """Packed elements that are neighbours are taken several bytes at a time."""
        if axis.extent % 8 == 0 and any(position.stride(axis) == 1 for position in packed):
            counts = (count for count in (4, 1, 2, 8, 16, 32) if count <= axis.extent // 8)
            return [Split((axis,), 1, 1, threads, width) for threads in counts for width in (8, 4)]
        sizes = (
            [axis.extent]
            if axis.extent <= 4
            else [size for size in (4, 1, 2, 8, axis.extent) if size <= min(axis.extent, 8)]
        )
        return [
            Split((axis,), 1, size // width, threads, width)
            for size in sizes
            for width in [dividing_width((axis,), min(size & -size, 4))]
            for threads in (4, 1, 2, 8, 16, 32)
            if threads <= ceil_power_of_two(ceil_div(axis.extent, size))
        ]

    along_inner = cache(lambda threads, most_registers: list(inner_splits(inner, [threads], most_registers)))

    @cache
    def estimate(outer: tuple[Split, ...], along: Split, inner_is_minor: bool) -> tuple[float, Schedule]:
        schedule = finish(Schedule(outer, along, inner_is_minor))
        return estimator.cycles(schedule), schedule

    @cache
    def outcome(threads: int, most_inner: int, inner_is_minor: bool, *splits: Split) -> tuple[float, Schedule]:
        kept, across = math.prod(split.registers for split in splits), math.prod(split.threads for split in splits)
        count = min(max(threads // across, 1), most_inner)
        room = min(threads // (across * count), ceil_power_of_two(rest.extent))
        filler = Split(rest.axes, threads=max(1, room, min(WARP, most_threads) // (across * count)))
        alongs = along_inner(count, max(1, min(32, elements // kept)))
        held = sum(math.prod(s.registers for s in splits if not axes.isdisjoint(s.axes)) for axes in invariants)
        excess = max(kept / min(_MOST_TOTALS, max(elements, 4)), across / most_threads, held / most_held, 1)
        estimates = (estimate((filler, *splits), along, inner_is_minor) for along in alongs)
        scored = [(cycles * (1 if excess == 1 else 1e6 * excess), schedule) for cycles, schedule in estimates]
        return min(scored, key=lambda pair: pair[0])

    totals = [total for total in (256, 32, 64, 128, 512, 1024) if total <= most_threads] or [most_threads]
    found = []
    for inner_is_minor in (False, True):
        options: list[Sequence] = [
            totals,
            powers_of_two(ceil_power_of_two(size_of(inner)))[::-1],
            [inner_is_minor],
            *map(holdings, blocked),
        ]
        chosen, previous = [choices[0] for choices in options], None
        while chosen != previous:
            previous = list(chosen)
            for index, choices in reversed(list(enumerate(options))):
                chosen[index] = min(choices, key=lambda c: outcome(*chosen[:index], c, *chosen[index + 1 :])[0])
        found.append(outcome(*chosen))
    return min(found, key=lambda pair: pair[0])[1]
