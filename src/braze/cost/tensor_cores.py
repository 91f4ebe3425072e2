"""Chooses the tiling of a kernel on tensor cores: which tilings fit, and how many clocks each would take."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from braze.ir.interning import memoised
from braze.ir.sizes import ceil_div, round_up
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import CORE_REGISTERS, WARP, Target

WARPGROUP_ROWS, WARP_ROWS = 64, 16
WIDEST = 256
"""The most columns of one `wgmma`."""
GRANULE = 128
"""A bounded contraction has one pair of bounds for each so many rows, and those are rounded to so many terms."""
SLAB_BYTES = WARP_ROWS * (LINE_BYTES + 32)
"""The shared memory through which a warp turns its accumulators into vectors along rows."""
BARRIER_BYTES = 512
LOADER_REGISTERS, CONSUMER_REGISTERS = 40, 232

PROMOTED_COLUMNS = 128
"""The most columns of float8 products whose sums over one step are kept apart, before they join the totals."""

_CORE_BYTES_PER_CLOCK = 74
_LATENCY, _START, _TURNING = 800, 3500, 300
_SPARE_REGISTERS = 36
_RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each block."""


class _Rates(NamedTuple):
    """For each clock. Those of products are a multiprocessor's multiplications of 16-bit floats."""

    generated: int
    library: int
    memory_bytes: int


_RATES = {
    80: _Rates(1024, 1024, 1300),
    86: _Rates(512, 512, 350),
    89: _Rates(512, 512, 250),
    90: _Rates(2048, 2048, 1900),
    100: _Rates(1024, 4096, 4000),
    120: _Rates(512, 512, 700),
}
"""Only Hopper's are measured. The others are from the data sheets of the cards that the targets stand for."""
_WARP_EFFICIENCY, _LIBRARY_EFFICIENCY = 0.6, 0.85
"""The share of its rate that `mma.sync` is taken to reach, and that cuBLASLt is."""


def _rates(target: Target) -> _Rates:
    return _RATES[max(capability for capability in _RATES if capability <= target.capability)]


class Finishing(NamedTuple):
    """What the finishers need for each element of a result."""

    cost: int = 0
    moved_bytes: float = 0
    registers: int = 0
    """The registers that a thread needs for a whole chunk."""


class Work(NamedTuple):
    """What a kernel computes. For each of `batch * rows` rows it sums `depth` terms, on average."""

    batch: int
    rows: int
    depth: int
    itemsize: int
    widths: tuple[int, ...]
    """The columns of each product that it accumulates."""
    transients: tuple[int, ...] = ()
    """For a sweep, the depth of each product that it makes anew in every step."""
    cost: int = 0
    """For a sweep, the instructions for each element of a transient."""
    staged_bytes: int = 0
    """For a sweep, what threads compute for each column ahead of the consumers."""
    side_bytes: int = 0
    """For a sweep, what it loads for each element."""
    split_widths: int = 0
    """For a sweep, the columns of the products whose left operand is the sum of two."""
    computed: tuple[float, float] = (0, 0)
    """The clocks that workers take for each vector of the left operands and of the right ones, or zero."""
    turns_left: bool = False
    """Whether the left operand is contiguous along its rows and of TF32, which `wgmma` takes so only from registers."""
    bounded: bool = False
    promotes: bool = False
    """Whether each step's sums are made apart and then added to the totals, as float8 needs for its accuracy."""
    is_symmetric: bool = False
    """Whether it leaves out the tiles above the diagonal, and finishes the others twice."""
    finishing: Finishing = Finishing()


class Tiling(NamedTuple):
    consumers: int
    """The warpgroups that multiply."""
    columns: int
    """The most for each product in one tile of the result."""
    depth: int
    """The terms of the sum that each step takes."""
    workers: int
    """The threads that compute what TMA cannot copy."""
    resident: int
    """The blocks on each multiprocessor."""
    alternates: bool = False
    """Whether the consumers take whole tiles in turn, so that one multiplies while the other finishes (ping-pong)."""
    on_hopper: bool = True

    @property
    def rows(self) -> int:
        return WARPGROUP_ROWS * (1 if self.alternates else self.consumers)

    @property
    def warps(self) -> int:
        """The warps of the consumers."""
        return self.consumers * WARPGROUP_ROWS // WARP_ROWS

    @property
    def reallocates(self) -> bool:
        """Whether one warpgroup holds all the other roles, and gives its registers to the consumers."""
        return self.on_hopper and self.consumers == 2 and self.workers <= 2 * WARP

    @property
    def threads(self) -> int:
        return WARP * (self.warps + 4) if self.reallocates else WARP * (self.warps + 1) + self.workers

    @property
    def registers(self) -> int:
        """The registers of a consumer thread. A multiprocessor deals warps out to four quarters, which share none."""
        warps_in_quarter = ceil_div(self.resident * self.threads, 4 * WARP)
        given = CORE_REGISTERS // (4 * WARP * warps_in_quarter) // 8 * 8
        return CONSUMER_REGISTERS if self.reallocates else min(given, 255)

    def width(self, extent: int) -> int:
        """The columns of a tile of a product that has so many."""
        return min(self.columns, round_up(extent, 32) if extent > 16 else round_up(extent, 8))

    def tiles(self, work: Work) -> tuple[int, int, int]:
        """How many tiles lie along the batch, the rows and the columns."""
        return work.batch, ceil_div(work.rows, self.rows), ceil_div(max(work.widths, default=1), self.columns)

    def tile_count(self, work: Work) -> int:
        batch, rows, columns = self.tiles(work)
        above_diagonal = self.columns // self.rows * columns * (columns - 1) // 2
        return batch * (rows * columns - work.is_symmetric * above_diagonal)

    def blocks(self, work: Work, target: Target) -> int:
        return min(self.tile_count(work), self.resident * target.cores)

    def promoted_columns(self, work: Work) -> int:
        """The columns of a float8 product that are summed apart at a time."""
        width = self.width(work.widths[0]) if work.promotes else 0
        return width // 2 if width > PROMOTED_COLUMNS else width

    def accumulators(self, work: Work) -> int:
        return (
            sum(map(self.width, work.widths)) + len(work.transients) * self.depth + self.promoted_columns(work)
        ) // 2

    def ring_bytes(self, target: Target) -> int:
        """The shared memory that is left for operands."""
        each = (target.max_scratch_bytes + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES
        return each - self.warps * SLAB_BYTES - BARRIER_BYTES


def spare_registers(work: Work, tiling: Tiling) -> int:
    """What is left beside the accumulators and what a sweep's function or a finisher holds."""
    lefts = bool(work.transients and work.widths) + bool(work.split_widths) + work.turns_left
    computed = tiling.depth * max(work.itemsize * lefts, work.side_bytes) // 8
    finishing = work.finishing.registers - len(work.transients) * tiling.depth // 2
    return tiling.registers - tiling.accumulators(work) - max(computed, finishing) - _SPARE_REGISTERS


def _slots(work: Work, tiling: Tiling, target: Target) -> int:
    """How many steps' operands fit in shared memory, at least."""

    def lines(*extents: int) -> int:
        return sum(round_up(extent * work.itemsize, LINE_BYTES) for extent in extents)

    for_each_term = lines(*map(tiling.width, work.widths), *(work.transients or [tiling.rows]))
    slot = for_each_term * tiling.depth + round_up(work.staged_bytes * tiling.depth, 1024)
    return (tiling.ring_bytes(target) - tiling.rows * lines(*work.transients)) // slot


def _computed_vectors(work: Work, tiling: Tiling) -> list[float]:
    """The vectors of the left operands and of the right ones that workers make in each step."""
    lines = tiling.rows, sum(map(tiling.width, work.widths))
    return [bool(clocks) * count * tiling.depth * work.itemsize / 16 for clocks, count in zip(work.computed, lines)]


def _suits_workers(work: Work, tiling: Tiling) -> bool:
    """A worker holds all its vectors of a step until the slot is free."""
    registers = LOADER_REGISTERS if tiling.reallocates else tiling.registers
    return 4 * sum(_computed_vectors(work, tiling)) <= tiling.workers * registers * 0.6


def _candidates(work: Work, target: Target) -> Iterator[Tiling]:
    line = LINE_BYTES // work.itemsize
    depths = {128, 64, line} if work.transients else {line, 2 * line, 4 * line} if any(work.computed) else {line}
    crews = (8 * WARP, 2 * WARP) if any(work.computed) else (2 * WARP * bool(work.staged_bytes),)
    columns = [WIDEST] if work.transients else range(WIDEST, 0, -64)
    for consumers, most, depth, workers, resident in itertools.product(
        (2, 1), columns, sorted(depths), crews, (1, 2, 3)
    ):
        tiling = Tiling(consumers, most, depth, workers, resident, on_hopper=target.has_warpgroup_products)
        if (
            (resident == 1 or (resident * tiling.threads <= 16 * WARP and (resident < 3 or work.transients)))
            and not ((work.bounded or work.promotes) and depth > GRANULE)
            and not (work.is_symmetric and most % tiling.rows)
            and spare_registers(work, tiling) >= -_SPARE_REGISTERS // 2
            and _slots(work, tiling, target) >= 2
            and _suits_workers(work, tiling)
        ):
            yield tiling
            if tiling.reallocates and not (
                work.transients or work.bounded or work.turns_left or work.promotes or workers
            ):
                yield tiling._replace(alternates=True)


def _step_clocks(work: Work, tiling: Tiling, target: Target) -> float:
    """The time of one step of all the blocks on a multiprocessor."""
    widths, groups = [tiling.width(width) for width in work.widths], tiling.rows // WARPGROUP_ROWS * tiling.resident

    def multiplying(columns: int, depth: int) -> float:
        """A narrow product waits for its left operand's bytes. With `mma.sync` each warp loads the right one too."""
        arithmetic, slices = columns * 1024 / _rates(target).generated, ceil_div(depth * work.itemsize, 32)
        if tiling.on_hopper:
            return max(arithmetic, 16 + columns / 4) * slices
        return max(arithmetic / _WARP_EFFICIENCY, 16 + columns) * slices

    tensor = sum(multiplying(width, min(tiling.depth, work.depth)) for width in widths)
    tensor += multiplying(work.split_widths, tiling.depth) if work.split_widths else 0
    tensor += sum(multiplying(tiling.depth, depth) for depth in work.transients)
    left, right = sum(work.transients) or min(tiling.rows, work.rows), sum(map(min, widths, work.widths))
    loaded = left + right
    feeding = tiling.resident * loaded * min(tiling.depth, work.depth) * work.itemsize / _CORE_BYTES_PER_CLOCK
    waiting = _LATENCY / min(_slots(work, tiling, target) - 1, 8)
    if any(work.computed):  # Each worker has about eight vectors under way, and several instructions an element.
        vectors = _computed_vectors(work, tiling)
        batches = math.ceil(sum(vectors) / (8 * tiling.workers))
        waiting = _LATENCY * batches + tiling.resident * sum(map(operator.mul, vectors, work.computed))
    if not work.transients:  # A warpgroup that turns its operand, or promotes its sums, does not multiply meanwhile.
        turning = _TURNING * work.turns_left + (_TURNING / 2 + sum(widths)) * work.promotes
        return max(groups * (tensor + turning / 8), tensor + turning, feeding, waiting) + 30
    # A warpgroup of a sweep either multiplies or computes, so it takes a second one to do both at once.
    computing = tiling.depth / 2 * (work.cost + 2) + sum(widths) / 2
    spilling = 8 * max(-spare_registers(work, tiling), 0)
    return max(groups * max(tensor, computing), tensor + computing + 300, feeding, waiting) + spilling


@memoised
def _timed_steps(step: Work, target: Target) -> list[tuple[Tiling, float]]:
    """The tilings that fit, each with the clocks of one step."""
    return [(tiling, _step_clocks(step, tiling, target)) for tiling in _candidates(step, target)]


def _clocks(work: Work, tiling: Tiling, step_clocks: float, target: Target) -> float:
    tiles, size = tiling.tile_count(work), work.itemsize
    spilled = max(-spare_registers(work, tiling), 0)
    steps = ceil_div(work.depth, tiling.depth) * step_clocks * (1 + spilled / 1000)  # A near tie goes to no spills.
    elements = sum(map(tiling.width, work.widths)) / 2 * (work.finishing.cost + 5 + 4 * spilled)
    finishing = (_LATENCY + 1.3 * elements * (1 + 0.6 * (tiling.rows > WARPGROUP_ROWS))) * (1 + work.is_symmetric)
    turns = ceil_div(tiles, tiling.resident * target.cores)
    if tiling.alternates:
        busy = steps + finishing + (turns - 1) * max(steps + finishing / 16, (steps + 1.3 * finishing) / 2)
    else:  # Two blocks on a multiprocessor finish at different times, so one multiplies meanwhile.
        busy = turns * max(steps + finishing / tiling.resident, 1.3 * finishing)
    streamed = sum(work.widths + work.transients)
    moved = work.depth * (streamed + work.rows * (not work.transients)) + work.rows * streamed
    extra = work.rows * sum(work.widths) * work.finishing.moved_bytes
    memory = work.batch * (moved * size + extra) / _rates(target).memory_bytes
    return _START + max(busy, memory) + min(busy, memory) / 16


@memoised
def best_tiling(work: Work, target: Target) -> tuple[float, Tiling] | None:
    """The fastest that fits, with its clocks."""
    # One step sees no more of the work than this, so the ways to split a product share their steps' estimates.
    rows, depth = min(work.rows, 2 * WARPGROUP_ROWS), min(work.depth, 4 * LINE_BYTES // work.itemsize)
    steps = _timed_steps(work._replace(batch=1, rows=rows, depth=depth, finishing=Finishing()), target)
    options = ((_clocks(work, tiling, step_clocks, target), tiling) for tiling, step_clocks in steps)
    return min(options, key=lambda option: option[0], default=None)


def pass_clocks(moved_bytes: float, target: Target) -> float:
    """The time of a kernel that only streams memory. Its start overlaps with the end of the one before."""
    return _START / 2 + moved_bytes / _rates(target).memory_bytes


def library_clocks(work: Work, target: Target) -> float:
    """The time of a product in cuBLASLt, if its operands are aligned."""
    (columns,), rate = work.widths, _rates(target).library * 2 / work.itemsize * target.cores * _LIBRARY_EFFICIENCY
    moved = work.batch * (work.depth * (work.rows + columns) + work.rows * columns) * work.itemsize
    return _START + max(work.batch * work.rows * columns * work.depth / rate, moved / _rates(target).memory_bytes)
