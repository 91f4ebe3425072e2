"""Scans by tiles. A group walks along its rows; if rows are few, it takes one tile and the total of those before."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from braze.cost.tuning import Tuning
from braze.ir import movement, ops
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.ir.types import Shape
from braze.passes.precision import wide_combiner, widen
from braze.passes.rows.ops import ScanTiles, TileTotals
from braze.plan.schedules.schedule import Schedule, Split
from braze.runtime.target import WARP, Target

_HELD = 16  # words for each item
_LONGEST_WALK = 4  # tiles; more take longer than two further launches
_FEWEST_NEIGHBOURS = 8  # items that read one stretch of memory


def scan_by_tiles(
    op: ops.Scan, operands: Sequence[Value], wanted: Sequence[int], target: Target, tuning: Tuning
) -> list[Value]:
    """The results for the operands with the `wanted` indices."""
    shape = operands[0].shape
    folded = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
    operands = [movement.reshape(operand, folded) for operand in operands]
    results = _scan(wide_combiner(op.combiner), operands, wanted, target, tuning)
    return [movement.reshape(result, shape) for result in results]


def _scan(
    combiner: Graph, operands: Sequence[Value], wanted: Iterable[int], target: Target, tuning: Tuning
) -> Sequence[Value]:
    shape, dtypes = operands[0].shape, [operand.dtype for operand in operands]
    returned = tuple((index, dtypes[index]) for index in wanted)
    operands = [widen(operand) for operand in operands]
    held = floor_power_of_two(_HELD // sum(ceil_div(operand.dtype.itemsize, 4) for operand in operands))
    lanes = min(held, target.vector_bytes // max(2, *(dtype.itemsize for dtype in dtypes)))
    schedule = (_along_rows if shape[2] == 1 else _down_columns)(shape, held, lanes, target, tuning)
    along = schedule.inner
    if schedule.outer_groups >= target.cores or along.tiles <= _LONGEST_WALK:
        return make(ScanTiles(combiner, replace(schedule, inner=replace(along, loop=along.tiles)), returned), *operands)
    totals = _scan(combiner, make(TileTotals(combiner, schedule), *operands), range(len(operands)), target, tuning)
    return make(ScanTiles(combiner, schedule, returned), *operands, *totals)


def _lines(shape: Shape, items_along: int, lanes: int, tuning: Tuning) -> Split:
    """The axes that are not scanned get the rest of a group, which is at least a warp."""
    before, _, after = axis_variables(shape)
    wanted = ceil_power_of_two(before.extent * after.extent // lanes)
    return Split(
        (before, after),
        items=max(min(tuning.row_items // items_along, wanted), ceil_div(WARP, items_along)),
        lanes=lanes,
    )


def _along_rows(shape: Shape, held: int, lanes: int, target: Target, tuning: Tuning) -> Schedule:
    lanes = math.gcd(shape[1], lanes)
    vectors, unroll = shape[1] // lanes, min(held // lanes, _HELD // 2)
    items = max(ceil_power_of_two(ceil_div(vectors, unroll)), min(_FEWEST_NEIGHBOURS, floor_power_of_two(vectors)))
    items = min(items, tuning.row_items)
    along = Split(axis_variables(shape)[1:2], unroll=min(unroll, ceil_div(vectors, items)), items=items, lanes=lanes)
    return Schedule((_lines(shape, items, 1, tuning),), along, inner_is_minor=True)


def _down_columns(shape: Shape, held: int, lanes: int, target: Target, tuning: Tuning) -> Schedule:
    """The fewer the columns, the narrower a group's strip, and the more of its items lie along the scanned axis."""
    columns, busy = shape[0] * shape[2], target.cores * tuning.busy_items
    lanes = math.gcd(shape[2], lanes, _HELD // 4) if columns * _FEWEST_NEIGHBOURS >= busy else 1
    run = min(max(held // lanes, 2), shape[1])
    strip = min(WARP // 2, ceil_power_of_two(shape[2] // lanes))
    useful = ceil_power_of_two(min(ceil_div(shape[1], run), ceil_div(busy * lanes, columns)))
    items = min(useful, tuning.row_items // strip)
    return Schedule((_lines(shape, items, lanes, tuning),), Split(axis_variables(shape)[1:2], items=items, lanes=run))
