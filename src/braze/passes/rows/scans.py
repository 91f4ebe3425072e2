"""Scans by tiles. A block walks along its rows; if rows are few, it takes one tile and the total of those before."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from braze.cost.tuning import Tuning
from braze.ir import movement, ops
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.ir.types import F32, F64, Shape
from braze.passes.expansion.scans import gains_from_float64, in_float64, rounds_in
from braze.passes.precision import wide_combiner, widen
from braze.passes.rows.ops import ScanTiles, TileTotals
from braze.plan.schedules.schedule import Schedule, Split
from braze.runtime.target import WARP, Target

_HELD = 16  # words for each thread
_LONGEST_WALK = 4  # tiles; more take longer than two further launches
_LONGEST_ROUNDED_WALK = 32  # tiles; the error grows with each, so a longer walk is made in a wider type or not at all
_FEWEST_NEIGHBOURS = 8  # threads that read one stretch of memory


def scan_by_tiles(
    op: ops.Scan, operands: Sequence[Value], wanted: Sequence[int], target: Target, tuning: Tuning
) -> list[Value]:
    """The results for the operands with the `wanted` indices."""
    shape = operands[0].shape
    folded = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
    operands = [movement.reshape(operand, folded) for operand in operands]
    results = _scan(wide_combiner(op.combiner), operands, wanted, target, tuning, op.wide)
    return [movement.reshape(result, shape) for result in results]


def _scan(
    combiner: Graph,
    operands: Sequence[Value],
    wanted: Iterable[int],
    target: Target,
    tuning: Tuning,
    wide: bool = False,
) -> Sequence[Value]:
    shape, dtypes = operands[0].shape, [operand.dtype for operand in operands]
    returned = tuple((index, dtypes[index]) for index in wanted)
    operands = [widen(operand) for operand in operands]
    held = floor_power_of_two(_HELD // sum(ceil_div(operand.dtype.itemsize, 4) for operand in operands))
    width = min(held, target.vector_bytes // max(2, *(dtype.itemsize for dtype in dtypes)))
    schedule = (_along_rows if shape[2] == 1 else _down_columns)(shape, held, width, target, tuning)
    along = schedule.inner
    fills_device, is_long = schedule.outer_blocks >= target.cores, along.tiles > _LONGEST_ROUNDED_WALK
    if wide or (fills_device and is_long and F32 in dtypes and gains_from_float64(combiner)):
        combiner, operands = in_float64(combiner, operands)
    elif is_long and rounds_in(combiner, F64):
        fills_device = False
    if fills_device or along.tiles <= _LONGEST_WALK:
        return make(ScanTiles(combiner, replace(schedule, inner=replace(along, loop=along.tiles)), returned), *operands)
    totals = _scan(combiner, make(TileTotals(combiner, schedule), *operands), range(len(operands)), target, tuning)
    return make(ScanTiles(combiner, schedule, returned), *operands, *totals)


def _lines(shape: Shape, threads_along: int, width: int, tuning: Tuning) -> Split:
    """The axes that are not scanned get the rest of a block, which is at least a warp."""
    before, _, after = axis_variables(shape)
    wanted = ceil_power_of_two(before.extent * after.extent // width)
    return Split(
        (before, after),
        threads=max(min(tuning.row_threads // threads_along, wanted), ceil_div(WARP, threads_along)),
        width=width,
    )


def _along_rows(shape: Shape, held: int, width: int, target: Target, tuning: Tuning) -> Schedule:
    width = math.gcd(shape[1], width)
    vectors, unroll = shape[1] // width, min(held // width, _HELD // 2)
    threads = max(ceil_power_of_two(ceil_div(vectors, unroll)), min(_FEWEST_NEIGHBOURS, floor_power_of_two(vectors)))
    threads = min(threads, tuning.row_threads)
    along = Split(
        axis_variables(shape)[1:2], unroll=min(unroll, ceil_div(vectors, threads)), threads=threads, width=width
    )
    return Schedule((_lines(shape, threads, 1, tuning),), along, inner_is_minor=True)


def _down_columns(shape: Shape, held: int, width: int, target: Target, tuning: Tuning) -> Schedule:
    """The fewer the columns, the narrower a block's strip, and the more of its threads lie along the scanned axis."""
    columns, busy = shape[0] * shape[2], target.cores * tuning.busy_threads
    width = math.gcd(shape[2], width, _HELD // 4) if columns * _FEWEST_NEIGHBOURS >= busy else 1
    run = min(max(held // width, 2), shape[1])
    strip = min(WARP // 2, ceil_power_of_two(shape[2] // width))
    useful = ceil_power_of_two(min(ceil_div(shape[1], run), ceil_div(busy * width, columns)))
    threads = min(useful, tuning.row_threads // strip)
    return Schedule(
        (_lines(shape, threads, width, tuning),), Split(axis_variables(shape)[1:2], threads=threads, width=run)
    )
