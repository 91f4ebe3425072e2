"""Sorts long rows by an integer key, a digit at a time from the least significant."""

from collections.abc import Callable, Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import const
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div
from braze.ir.types import I32, U32, U64, bit_width, kind
from braze.passes.rows.keys import Order
from braze.passes.rows.ops import DIGIT_BITS, DIGITS, CountDigits, Distribute
from braze.passes.rows.scans import scan_by_tiles
from braze.runtime.target import Target

_HELD_WORDS, _MOST_HELD = 32, 16


def sort_by_digits(
    order_of: Callable[[Value], Order], operands: Sequence[Value], target: Target, tuning: Tuning
) -> Sequence[Value]:
    """The operands are matrices. Each pass computes the key from the first again, which is cheaper than moving it."""
    held = min(_MOST_HELD, _HELD_WORDS // sum(ceil_div(operand.dtype.itemsize, 4) for operand in operands))
    for shift in range(0, bit_width(order_of(operands[0]).keys[0].dtype), DIGIT_BITS):
        words = _unsigned_key(order_of(operands[0]))
        (counts,) = make(CountDigits(DIGITS, held, shift), words)
        (ends,) = scan_by_tiles(ops.Scan(2, build.combiner(Fn.ADD, I32)), [counts], [0], target, tuning)
        totals = movement.view(ends, ends.shape, [*axes(ends.shape)[:2], const(ends.shape[2] - 1)])
        operands = make(Distribute(DIGITS, held, shift), words, build.apply(Fn.SUB, ends, counts), totals, *operands)
    return operands


def _unsigned_key(order: Order) -> Value:
    (key,), width = order.keys, bit_width(order.keys[0].dtype)
    words = build.convert(key, U32 if width <= 32 else U64)
    if kind(key.dtype) == "signed":
        words = build.apply(Fn.ADD, words, 2 ** (width - 1))
    return build.apply(Fn.NOT, words) if order.descending else words
