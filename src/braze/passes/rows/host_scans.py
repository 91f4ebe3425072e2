"""Scans along rows on `host`, where a task walks along a row a vector at a time.

The rounding error of a walk grows with its length. So float32 is combined in float64, and float64 in short blocks.
"""

import math
from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, F64, DType
from braze.passes.expansion.scans import gains_from_float64, in_float64, rounds_in
from braze.passes.precision import wide_combiner, widen
from braze.passes.rows.ops import ScanTiles
from braze.plan.schedules.schedule import Schedule, Split

_WIDTH, _SHORTEST = 8, 24
_LONGEST_WALK = 2048
"""A longer row is cut into blocks, which gives work to all cores."""
_LONGEST_ROUNDED_WALK = 128


def suits_walking(op: ops.Scan, operand: Value, tuning: Tuning) -> bool:
    """Whether to walk. A scan that is decomposed instead fuses, or has its vectors across the scanned axis."""
    is_minor = math.prod(operand.shape[op.axis + 1 :]) == 1
    return is_minor and operand.shape[op.axis] >= _SHORTEST and operand.type.size > tuning.small_domain


def scan_by_walking(op: ops.Scan, operands: Sequence[Value]) -> list[Value]:
    shape, length = operands[0].shape, operands[0].shape[op.axis]
    rows = [movement.reshape(widen(operand), (operand.type.size // length, length)) for operand in operands]
    combiner, dtypes = wide_combiner(op.combiner), [row.dtype for row in rows]
    if op.wide or (length > _LONGEST_ROUNDED_WALK and gains_from_float64(op.combiner)):
        prefixes = _prefixes(*in_float64(combiner, rows), dtypes, round_up(length, _WIDTH))
    else:
        rounds = rounds_in(op.combiner, F32) or rounds_in(op.combiner, F64)
        prefixes = _prefixes(combiner, rows, dtypes, _LONGEST_ROUNDED_WALK if rounds else _LONGEST_WALK)
    return [build.convert(movement.reshape(each, shape), old.dtype) for each, old in zip(prefixes, operands)]


def _prefixes(combiner: Graph, values: Sequence[Value], dtypes: Sequence[DType], longest: int) -> list[Value]:
    """Scans the rows of `values` in blocks of at most `longest` elements. The results have the types `dtypes`."""
    rows, length = values[0].shape
    size = min(round_up(length, _WIDTH), longest)
    blocks = ceil_div(length, size)
    shape, lines = (rows, blocks, size), (rows * blocks, size, 1)
    row, block, place = axes(shape)
    # The last block runs on into repeated elements, which reach no prefix that is kept.
    padded = [movement.reshape(movement.view(v, shape, [row, (block * size + place) % length]), lines) for v in values]
    before, along, after = axis_variables(lines)
    schedule = Schedule((Split((before, after)),), Split((along,), loop=size // _WIDTH, width=_WIDTH), True)
    returned = tuple(enumerate(dtypes))
    prefixes = [movement.reshape(each, shape) for each in make(ScanTiles(combiner, schedule, returned), *padded)]
    if blocks > 1:
        ends = (movement.slice_axis(each, 2, range(size - 1, size)) for each in prefixes)
        totals = _prefixes(combiner, [movement.reshape(end, shape[:2]) for end in ends], dtypes, longest)
        carried = [movement.view(total, shape, [row, (block - 1) % blocks]) for total in totals]
        is_later = build.apply(Fn.LT, 0, build.iota(shape, block))
        extended = build.map_scalars(combiner, [*carried, *prefixes])
        prefixes = [build.select(is_later, *pair) for pair in zip(extended, prefixes)]
    return [movement.slice_axis(movement.reshape(each, (rows, blocks * size)), 1, range(length)) for each in prefixes]
