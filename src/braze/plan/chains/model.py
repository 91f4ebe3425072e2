"""Tiles a pass over a product, and estimates its time and that of a library call whose result is stored."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from braze.cost.tuning import Tuning
from braze.ir.sizes import ceil_div, floor_power_of_two, round_up
from braze.ir.types import DType, Shape
from braze.plan.chains.ops import BLOCK_ROWS, QUAD, RESULT_WIDTH, Tiling, depth_vectors, load_width, padded_width
from braze.runtime.target import CORE_REGISTERS, WARP, Target

_SCHEDULERS = 4  # A multiprocessor has so many warp schedulers. The cycles below are those of one.
# Measured on an H200, where the times of a pass's instructions add up rather than overlap.
_MMA_CYCLES, _LIBRARY_MMA_CYCLES = 7.0, 5.0
_FRAGMENT_CYCLES = 6.0  # to read the right operand of one from shared memory, which all the blocks of rows share
_MAP_CYCLES = 1.15  # for an instruction
_STAGING_CYCLES, _STORE_CYCLES = 0.6, 4.0  # for each byte that a thread moves
_LOAD_CYCLES, _TILE_CYCLES, _TURN_CYCLES = 900, 50, 20
_ELEMENTS = 32  # for a thread on each turn
_UNALIGNED_STORES = 5.0  # how much longer they take
_MOST_REGISTERS, _SPARE_REGISTERS = 240, 24  # nearer the limit of 255, some spill


@dataclass(frozen=True)
class Work:
    """The size of one pass."""

    shape: Shape
    """Batch, rows and columns."""
    depth: int
    dtype: DType
    seconds: tuple[tuple[int, DType], ...]
    """The width and the type of each second product."""
    stored: tuple[DType, ...]
    totals: int
    """The words that reductions keep for each row."""
    cost: int
    """The instructions for each element."""
    side_bytes: int
    """The bytes of the sides that are as large as the product."""

    @property
    def width(self) -> int:
        return max(
            [
                RESULT_WIDTH,
                *(load_width(dtype) for _, dtype in self.seconds),
                *(load_width(dtype) for dtype in self.stored if dtype.itemsize > 1),
            ]
        )

    @cached_property
    def column_bytes(self) -> int:
        """What each column takes in shared memory."""
        right = depth_vectors(self.depth, self.dtype) * QUAD * 16
        return right + sum(padded_width(width) * dtype.itemsize for width, dtype in self.seconds)

    @property
    def mmas(self) -> float:
        """The matrix instructions for each element that a thread takes."""
        return self.column_bytes / 128

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * sum(dtype.itemsize for dtype in self.stored)

    def row_registers(self) -> int:
        kept = 4 * depth_vectors(self.depth, self.dtype) + self.totals
        return kept + sum(padded_width(width) // QUAD for width, _ in self.seconds)


@lru_cache(64)
def best_tiling(work: Work, target: Target, tuning: Tuning) -> tuple[float, Tiling] | None:
    """The time in microseconds of the best tiling, and that tiling. None if no tile fits on the chip."""
    timed = ((_time(work, tiling, target, tuning), tiling) for tiling in _tilings(work, target, tuning))
    return min(timed, key=lambda pair: pair[0], default=None)


def _tilings(work: Work, target: Target, tuning: Tuning) -> Iterator[Tiling]:
    columns, width = work.shape[2], work.width
    affordable = min(_ELEMENTS, 2 * tuning.code_budget // max(work.cost, 1))
    for warps, blocks, ahead in itertools.product(tuning.chain_warps, tuning.chain_blocks, tuning.chain_thread_bytes):
        if blocks > min(tuning.chain_blocks) and 2 * blocks * width > max(affordable, _ELEMENTS // 2):
            continue
        threads = warps * WARP
        staged = max(QUAD * width, floor_power_of_two(min(threads * ahead // work.column_bytes, columns)))
        strips = floor_power_of_two(min(affordable // (2 * blocks * width), staged // (QUAD * width)))
        registers = _SPARE_REGISTERS + blocks * (2 * work.row_registers() + 3 * strips * width)
        registers += staged * work.column_bytes // (4 * threads)
        shared = 3 * staged * work.column_bytes // 2  # with padding, at worst
        min_blocks = min(CORE_REGISTERS // (round_up(registers, 8) * threads), target.max_scratch_bytes // shared)
        if registers <= _MOST_REGISTERS and min_blocks:
            tiles, row_tiles = (
                ceil_div(columns, staged),
                work.shape[0] * ceil_div(work.shape[1], warps * blocks * BLOCK_ROWS),
            )
            waves = (
                max(1, count * target.cores // row_tiles)
                for count in (0, 1, min_blocks, 2 * min_blocks, 6 * min_blocks)
            )
            for each in dict.fromkeys(ceil_div(tiles, parts) for parts in waves):
                yield Tiling(warps, blocks, width, strips, staged, each, min_blocks)


def _time(work: Work, tiling: Tiling, target: Target, tuning: Tuning) -> float:
    batch, rows, columns = work.shape
    parts, size = tiling.parts(columns), math.prod(work.shape)
    element = work.mmas * (_MMA_CYCLES + _FRAGMENT_CYCLES / tiling.blocks) + work.cost * _MAP_CYCLES
    element += _STAGING_CYCLES * work.column_bytes / tiling.rows
    stored = work.stored_bytes * (_UNALIGNED_STORES if columns % work.width else 1)
    element += _STORE_CYCLES * (stored + work.side_bytes) / size
    tile = element * tiling.staged * tiling.blocks * BLOCK_ROWS / WARP
    tile += _TILE_CYCLES + _TURN_CYCLES * tiling.staged // tiling.turn
    blocks = ceil_div(batch * parts * ceil_div(rows, tiling.rows), target.cores)
    sharing = max(1, min(blocks, tiling.min_blocks) * tiling.warps / _SCHEDULERS)
    busy = max(1, blocks * tiling.warps / _SCHEDULERS) * tiling.tiles * tile * (0.8 + 0.45 / min(sharing, 4))
    waves = ceil_div(blocks, tiling.min_blocks)
    cycles = max(busy, waves * tiling.tiles * _LOAD_CYCLES) + _LOAD_CYCLES * (1 + waves / tiling.min_blocks)
    results = 4 * batch * parts * rows * (work.totals + sum(width for width, _ in work.seconds))
    operands = batch * (rows * work.depth * work.dtype.itemsize + columns * work.column_bytes)
    moving = (operands + work.side_bytes + results + stored) / tuning.machine.bytes_per_us
    finishing = tuning.machine.launch_us + results / tuning.machine.bytes_per_us if parts > 1 and results else 0
    shorter, longer = sorted((cycles / tuning.machine.cycles_per_us, moving))
    return tuning.machine.launch_us + longer + shorter / 8 + finishing


def stored_time(works: list[Work], product_bytes: int, absorbed: bool, target: Target, tuning: Tuning) -> float:
    """The best time that can be hoped for if the product is stored.

    One kernel then does the whole map and all the reductions, unless the library has `absorbed` them.
    """

    def step(cycles: float, nbytes: int) -> float:
        computing = (
            cycles * math.prod(works[0].shape) / (WARP * _SCHEDULERS * target.cores * tuning.machine.cycles_per_us)
        )
        return tuning.machine.launch_us + max(computing, nbytes / tuning.machine.bytes_per_us)

    def product(depth: int, dtype: DType, nbytes: int) -> float:
        batch, rows, columns = works[0].shape
        depth_bytes = depth * dtype.itemsize
        return step(depth_bytes / 128 * _LIBRARY_MMA_CYCLES, nbytes + batch * (rows + columns) * depth_bytes)

    seconds = [(*second, math.prod(work.shape) * second[1].itemsize) for work in works for second in work.seconds]
    time = product(works[0].depth, works[0].dtype, product_bytes) + sum(product(*second) for second in seconds)
    if not absorbed:
        written = max([sum(work.stored_bytes for work in works), *(nbytes for *_, nbytes in seconds)])
        time += step(max(work.cost for work in works), product_bytes + max(work.side_bytes for work in works) + written)
    return time
