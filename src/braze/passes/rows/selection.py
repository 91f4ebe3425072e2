"""Finds the few elements at one end of a sorted row without sorting it.

The first k elements lie in the k blocks whose own first elements come first. So one pass reduces blocks, and then
only their minima and the chosen blocks are sorted. Each key is packed with its place, which breaks ties as a
stable sort would.
"""

import math
from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.ir.types import I32, TensorType, bit_width, dtype_named, kind
from braze.passes.expansion.bitonic import permuted
from braze.passes.library import LibraryOp
from braze.passes.rows.keys import Order, plain_order
from braze.passes.rows.sorts import LONGEST_MERGE, as_rows, from_rows, sort_rows
from braze.runtime.libraries.row_sort import RowSort
from braze.runtime.libraries.strided import Strided
from braze.runtime.target import Target

_LEAST_RATIO = 16
_LONGEST_BLOCK = 64
_SMALLEST_FOR_LIBRARY = 1 << 11


def select_end(
    op: ops.Sort, order: Order, wanted: Sequence[Value], used: range, target: Target, tuning: Tuning
) -> Sequence[Value] | None:
    """Sorted operands that are right within `used`, unless sorting everything is as good."""
    (key, *_), shape = order.keys, wanted[0].shape
    length = shape[op.axis]
    count = min(used.stop, length - used.start)
    rows = as_rows(key, op.axis)
    pays = _is_worth_selecting(rows, count, tuning) or _suits_library(rows, target)
    fits = not target.is_gpu or min(length, count * _LONGEST_BLOCK) <= LONGEST_MERGE
    if order.descending is None or bit_width(key.dtype) > 32 or not (pays and fits):
        return None
    from_end = count < used.stop
    words = _packed(build.apply(Fn.NOT, rows) if order.descending else rows)
    if from_end:  # reverse the order of keys and of places
        words = build.apply(Fn.NOT, words)
    chosen = from_rows(_place_of(_least(words, count, 1, from_end, target, tuning), from_end), key, op.axis)

    coordinates = axes(shape)
    coordinates[op.axis] = (length - 1 - coordinates[op.axis] if from_end else coordinates[op.axis]) % count
    return [movement.view(permuted(value, op.axis, chosen), shape, coordinates) for value in wanted]


def _is_worth_selecting(rows: Value, count: int, tuning: Tuning) -> bool:
    large = rows.shape[1] > tuning.longest_sorted_row or rows.type.size > tuning.largest_sorted_rows
    return count == 1 or (large and rows.shape[1] >= _LEAST_RATIO * count)


def _suits_library(rows: Value, target: Target) -> bool:
    """The library of `host` sorts only integers, so even a whole row is packed with its places."""
    return not target.is_gpu and rows.type.size >= _SMALLEST_FOR_LIBRARY


def _packed(keys: Value) -> Value:
    """Words with a key in the upper half and its place in the lower."""
    half = 16 if bit_width(keys.dtype) <= 16 and keys.shape[1] <= 2**16 else 32
    words = build.convert(keys, dtype_named(f"{'int' if kind(keys.dtype) == 'signed' else 'uint'}{2 * half}"))
    places = build.iota(keys.shape, axes(keys.shape)[1], words.dtype)
    return build.apply(Fn.OR, build.apply(Fn.SHIFT_LEFT, words, half), places)


def _place_of(words: Value, inverted: bool) -> Value:
    low_bits = build.apply(
        Fn.AND, build.apply(Fn.NOT, words) if inverted else words, 2 ** (bit_width(words.dtype) // 2) - 1
    )
    return build.convert(low_bits, I32)


def _least(words: Value, count: int, span: int, inverted: bool, target: Target, tuning: Tuning) -> Value:
    """The `count` least of each row, in order. Each word is the least of `span` neighbouring elements."""
    rows, length = words.shape
    if count == 1:
        return movement.reshape(build.reduce(Fn.MIN, words, [1]), (rows, 1))
    if _is_worth_selecting(words, count, tuning):
        size = min(_LONGEST_BLOCK, ceil_power_of_two(math.isqrt(length // count)))
        padded = movement.pad_axis(words, 1, 0, -length % size, fill=build.identity(Fn.MIN, words.dtype))
        blocks = movement.reshape(padded, (rows, ceil_div(length, size), size))
        minima = _least(build.reduce(Fn.MIN, blocks, [2]), count, span * size, inverted, target, tuning)
        numbers = build.apply(Fn.SHIFT_RIGHT_LOGICAL, _place_of(minima, inverted), (span * size).bit_length() - 1)
        shape = rows, count, size
        starts = [movement.broadcast(numbers, shape, [0, 1])]
        chosen = movement.gather(blocks, shape, starts, blocks.shape[1:2], lambda at, s: [at[0], *s, at[2]])
        words = movement.reshape(chosen, (rows, count * size))
    if target.is_gpu:
        (ordered,) = sort_rows(plain_order(words), [words], [0], target, tuning)
    elif _suits_library(words, target):
        (ordered,) = make(LibraryOp(RowSort(Strided.dense(words.dtype, words.shape)), (words.type,)), words)
    else:
        less = trace([TensorType((), words.dtype)] * 2, lambda *pair: [build.apply(Fn.LT, *pair)])
        (ordered,) = make(ops.Sort(1, less), words)
    return movement.slice_axis(ordered, 1, range(count))
