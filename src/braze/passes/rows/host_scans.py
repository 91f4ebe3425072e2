"""Scans along rows on `host`, where a task walks along a row a vector at a time."""

import math
from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.sizes import ceil_div, round_up
from braze.passes.precision import wide_combiner, widen
from braze.passes.rows.ops import ScanTiles
from braze.plan.schedules.schedule import Schedule, Split

_WIDTH, _SHORTEST = 8, 24
_LONGEST_WALK = 2048
"""A longer row is cut into blocks, which gives work to all cores and keeps the error of a sum small."""


def suits_walking(op: ops.Scan, operand: Value, tuning: Tuning) -> bool:
    """Any other scan is decomposed: it then fuses, or has its vectors across the scanned axis."""
    is_minor = math.prod(operand.shape[op.axis + 1 :]) == 1
    return is_minor and operand.shape[op.axis] >= _SHORTEST and operand.type.size > tuning.small_domain


def scan_by_walking(op: ops.Scan, operands: Sequence[Value]) -> list[Value]:
    shape, length = operands[0].shape, operands[0].shape[op.axis]
    rows = [movement.reshape(widen(operand), (operand.type.size // length, length)) for operand in operands]
    prefixes = _prefixes(wide_combiner(op.combiner), rows)
    return [build.convert(movement.reshape(each, shape), old.dtype) for each, old in zip(prefixes, operands)]


def _prefixes(combiner: Graph, values: Sequence[Value]) -> list[Value]:
    rows, length = values[0].shape
    size = min(round_up(length, _WIDTH), _LONGEST_WALK)
    blocks = ceil_div(length, size)
    shape, lines = (rows, blocks, size), (rows * blocks, size, 1)
    row, block, place = axes(shape)
    # The last block runs on into repeated elements, which reach no prefix that is kept.
    padded = [movement.reshape(movement.view(v, shape, [row, (block * size + place) % length]), lines) for v in values]
    before, along, after = axis_variables(lines)
    schedule = Schedule((Split((before, after)),), Split((along,), loop=size // _WIDTH, width=_WIDTH), True)
    returned = tuple(enumerate(value.dtype for value in values))
    prefixes = [movement.reshape(each, shape) for each in make(ScanTiles(combiner, schedule, returned), *padded)]
    if blocks > 1:
        ends = (movement.slice_axis(each, 2, range(size - 1, size)) for each in prefixes)
        totals = _prefixes(combiner, [movement.reshape(end, shape[:2]) for end in ends])
        carried = [movement.view(total, shape, [row, (block - 1) % blocks]) for total in totals]
        is_later = build.apply(Fn.LT, 0, build.iota(shape, block))
        extended = build.map_scalars(combiner, [*carried, *prefixes])
        prefixes = [build.select(is_later, *pair) for pair in zip(extended, prefixes)]
    return [movement.slice_axis(movement.reshape(each, (rows, blocks * size)), 1, range(length)) for each in prefixes]
