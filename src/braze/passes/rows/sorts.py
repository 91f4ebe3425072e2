"""Sorts tiles on the chip, and merges them in passes over memory until a row is one run, unless digits are quicker."""

from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.graph import Value, make
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.passes.expansion.bitonic import permuted
from braze.passes.rows.keys import Order, find_order
from braze.passes.rows.ops import MergeRuns, SortTiles
from braze.passes.rows.radix import sort_by_digits
from braze.passes.simplification.reductions import elements_read, on_elements
from braze.runtime.target import WARP, Target

MOST_KEYS = 32
LONGEST_MERGE = 1 << 28
"""A merge adds positions, and probes past the end of its runs, in int32."""
_MOST_HELD, _HELD_WORDS = 17, 34
_QUICK_HELD = 5  # when there are threads to spare, the time is that of one thread's work


def as_rows(value: Value, axis: int) -> Value:
    return movement.group_axes(value, [other for other in range(len(value.shape)) if other != axis], [axis])


def from_rows(rows: Value, like: Value, axis: int) -> Value:
    """Undoes `as_rows(like, axis)`, for rows of any length."""
    others = [other for other in range(len(like.shape)) if other != axis]
    unfolded = movement.reshape(rows, (*(like.shape[other] for other in others), rows.shape[1]))
    return movement.transpose(unfolded, [[*others, axis].index(each) for each in range(len(like.shape))])


def sort_whole(
    op: ops.Sort, operands: Sequence[Value], order: Order, wanted: Sequence[Value], target: Target, tuning: Tuning
) -> Sequence[Value] | None:
    """None if no kernel here can. One operand travels with the keys; if more are wanted, their places do."""
    like, read = operands[0], sorted(elements_read(op.less, op.less.results, set()))
    is_long = like.shape[op.axis] > tuning.longest_merged_row and like.type.size > tuning.largest_merged_rows
    by_digits = is_long and order.descending is not None and len(read) == 1
    if not target.is_gpu or (like.shape[op.axis] > LONGEST_MERGE and not by_digits):
        return None
    keys = [operands[read[0]]] if by_digits else order.keys
    others = [value for value in wanted if value not in keys]
    carried = keys + ([build.iota(like.shape, axes(like.shape)[op.axis])] if len(others) > 1 else others)
    rows = [as_rows(value, op.axis) for value in carried]
    if by_digits:
        less = on_elements(op.less, read, op.less.results)
        rows = list(sort_by_digits(lambda source: find_order(less, [source]), rows, target, tuning))
    else:
        returned = [index for index, value in enumerate(carried) if value in wanted or index == len(keys)]
        rows, carried = list(sort_rows(order, rows, returned, target, tuning)), [carried[index] for index in returned]
    found = {value: from_rows(each, like, op.axis) for value, each in zip(carried, rows)}
    return [found.get(value) or permuted(value, op.axis, found[carried[-1]]) for value in wanted]


def sort_rows(
    order: Order, operands: Sequence[Value], returned: Sequence[int], target: Target, tuning: Tuning
) -> Sequence[Value]:
    """The operands are matrices, the order's keys first."""
    rows, length = operands[0].shape
    words = sum(ceil_div(operand.dtype.itemsize, 4) for operand in operands)
    most_held = (min(_MOST_HELD, max(_HELD_WORDS // words, 1)) - 1) | 1
    most_threads = min(
        2 * tuning.row_threads, floor_power_of_two(target.max_scratch_bytes // (4 * words * (most_held + 1)))
    )
    is_small = rows * length <= target.cores * tuning.busy_threads * _QUICK_HELD // 2
    threads = min(
        most_threads, ceil_power_of_two(ceil_div(length, min(_QUICK_HELD, most_held) if is_small else most_held))
    )
    held = ceil_div(length, threads * ceil_power_of_two(ceil_div(length, threads * most_held))) | 1
    block_threads = max(min(most_threads // 4, threads * floor_power_of_two(rows // target.cores)), threads, WARP)
    if threads * held >= length:
        return make(SortTiles(threads, held, order.less, block_threads // threads, tuple(returned)), *operands)

    operands = make(SortTiles(threads, held, order.less, 1, tuple(range(len(operands)))), *operands)
    merging = min(threads, tuning.row_threads)
    run = threads // merging
    while run * merging * held < length:
        operands, run = make(MergeRuns(merging, held, order.less, run), *operands), 2 * run
    return [operands[index] for index in returned]
