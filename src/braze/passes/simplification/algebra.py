"""Rules for elementwise functions. None changes a NaN, an infinity, an overflow or the sign of a zero."""

import math
from functools import cache

import ml_dtypes
import numpy as np

from braze.ir import build, movement, ops
from braze.ir.arithmetic import convert
from braze.ir.functions import Fn
from braze.ir.graph import Node, Value
from braze.ir.types import BF16, BOOL, F16, F32, F64, Bounds, DType, fits, is_float, is_integer, is_narrow_float
from braze.passes.patterns import (
    Replacement,
    RuleTable,
    as_view,
    function_of,
    keep_axes,
    number,
    rounds_by_context,
    varying_axes,
)
from braze.passes.ranges import Ranges

_IEEE = (F16, BF16, F32, F64)


def _fn(node: Node) -> Fn:
    assert isinstance(node.op, ops.Elementwise)
    return node.op.fn


def before_broadcast(node: Node, ranges: Ranges) -> Replacement:
    """Compute on the axes along which some operand varies, and broadcast the result."""
    for operand in node.operands:
        if type(operand.op) is not ops.View and type(operand.op) is not ops.Iota:
            return None
    views = [operand for operand in node.operands if type(operand.op) is ops.View]
    if len(views) < len(node.operands) and all(number(view) is not None for view in views):
        return None  # index arithmetic is free wherever it is
    shape = node.results[0].shape
    kept = sorted(set().union(*map(varying_axes, node.operands)))
    if len(kept) == len(shape):
        return None
    return movement.broadcast(build.remake(node.op, [keep_axes(o, kept) for o in node.operands])[0], shape, kept)


def before_repeat(node: Node, ranges: Ranges) -> Replacement:
    """Computes before repeating, where all operands repeat their elements in one way that is not along whole axes."""
    first = node.operands[0]
    if not isinstance(first.op, ops.View) or not 1 < first.operands[0].type.size < first.type.size:
        return None
    shape, sources = first.operands[0].shape, []
    for operand in node.operands:
        if operand.op == first.op and operand.operands[0].shape == shape:
            sources.append(operand.operands[0])
        elif number(operand) is not None:
            sources.append(build.full(shape, keep_axes(operand, [])))
        else:
            return None
    return build.remake(first.op, build.remake(node.op, sources))


@cache
def _right_identity(fn: Fn, dtype: DType) -> bytes | None:
    """The bytes of the y for which fn(x, y) is x."""
    if is_float(dtype) and dtype not in _IEEE:  # these may lack a negative zero or an infinity
        return np.ones((), dtype).tobytes() if fn in (Fn.MUL, Fn.DIV) else None
    if fn in (Fn.DIV, Fn.POW):
        return np.ones((), dtype).tobytes()
    if fn is Fn.ADD and is_float(dtype):
        return np.asarray(-0.0, dtype).tobytes()
    return (np.zeros((), dtype) if fn in _ZERO_CHANGES_NOTHING else build.identity(fn, dtype)).tobytes()


_ZERO_CHANGES_NOTHING = (Fn.SUB, Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC)


def identity_operand(node: Node, ranges: Ranges) -> Replacement:
    x, y = node.operands
    fill = build.uniform_value(y)
    return x if fill is not None and fill.tobytes() == _right_identity(_fn(node), y.dtype) else None


def equal_operands(node: Node, ranges: Ranges) -> Replacement:
    (x, y), fn, result = node.operands, _fn(node), node.results[0]
    if x is not y:
        return None
    if fn in (Fn.MAX, Fn.MIN, Fn.AND, Fn.OR):
        return x
    return None if is_float(x.dtype) else build.full(result.shape, fn in (Fn.EQ, Fn.LE), result.dtype)


def ordered_operands(node: Node, ranges: Ranges) -> Replacement:
    """A maximum or minimum that the ranges decide."""
    if not is_float(node.results[0].dtype):
        for lower, higher in (node.operands, node.operands[::-1]):
            if ranges[lower][1] <= ranges[higher][0]:
                return higher if _fn(node) is Fn.MAX else lower
    return None


def involution(node: Node, ranges: Ranges) -> Replacement:
    (x,) = node.operands
    return x.operands[0] if function_of(x) is _fn(node) else None


def negated_term(node: Node, ranges: Ranges) -> Replacement:
    x, y = node.operands
    if function_of(y) is Fn.NEG:
        return build.apply(Fn.SUB if _fn(node) is Fn.ADD else Fn.ADD, x, y.operands[0])
    return build.apply(Fn.SUB, y, x.operands[0]) if _fn(node) is Fn.ADD and function_of(x) is Fn.NEG else None


def gather_integer_constants(node: Node, ranges: Ranges) -> Replacement:
    """Wrapping sums are associative, so offsets of an index become one."""
    x, y = node.operands
    if not is_integer(x.dtype) or number(y) is None:
        return None
    if _fn(node) is Fn.SUB:
        return build.apply(Fn.ADD, x, build.apply(Fn.NEG, y))
    if function_of(x) is Fn.ADD and number(x.operands[1]) is not None:
        return build.apply(Fn.ADD, x.operands[0], build.apply(Fn.ADD, x.operands[1], y))
    if function_of(x) is Fn.SUB and number(x.operands[0]) is not None:
        return build.apply(Fn.SUB, build.apply(Fn.ADD, x.operands[0], y), x.operands[1])
    return None


def divide_by_power_of_two(node: Node, ranges: Ranges) -> Replacement:
    x, y = node.operands
    divisor = number(y)
    if divisor is None or x.dtype not in _IEEE or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    tiny = float(ml_dtypes.finfo(x.dtype).smallest_normal)
    return build.apply(Fn.MUL, x, 1 / divisor) if tiny <= abs(divisor) <= 1 / tiny else None


def constant_power(node: Node, ranges: Ranges) -> Replacement:
    x, y = node.operands
    exponent = number(y)
    if exponent == 0:
        return build.full(x.shape, 1, x.dtype)
    if exponent in (2, 3, 4):
        square = build.apply(Fn.MUL, x, x)
        return square if exponent == 2 else build.apply(Fn.MUL, square, x if exponent == 3 else square)
    if exponent == -1 and x.dtype in _IEEE:
        return build.apply(Fn.DIV, 1, x)
    if exponent in (0.5, -0.5) and x.dtype in _IEEE:  # a power differs from a root at -0 and at -infinity
        root = build.apply(Fn.ABS, build.apply(Fn.SQRT if exponent == 0.5 else Fn.RSQRT, x))
        return build.select(build.apply(Fn.EQ, x, -math.inf), math.inf if exponent == 0.5 else 0, root)
    return None


def decided_select(node: Node, ranges: Ranges) -> Replacement:
    condition, if_true, if_false = node.operands
    low, high = ranges[condition]
    if low == high or if_true is if_false:
        return if_true if low else if_false
    if function_of(condition) is Fn.NOT:
        return build.select(condition.operands[0], if_false, if_true)
    if if_true.dtype == BOOL and number(if_false) == 0:
        return build.apply(Fn.AND, condition, if_true)
    if function_of(if_true) is Fn.SELECT and if_true.operands[0] is condition:
        return build.select(condition, if_true.operands[1], if_false)
    return None


def compared_boolean(node: Node, ranges: Ranges) -> Replacement:
    x, y = node.operands
    if x.dtype != BOOL or number(y) is None:
        return None
    return x if bool(number(y)) == (_fn(node) is Fn.EQ) else build.apply(Fn.NOT, x)


@cache
def _holds_floats(wide: DType, narrow: DType) -> bool:
    if wide in (F32, F64):
        return narrow.itemsize <= wide.itemsize
    if narrow.itemsize > 1:
        return False
    every = np.arange(2 ** ml_dtypes.finfo(narrow).bits, dtype=np.uint8).view(narrow)
    with np.errstate(all="ignore"):
        before, after = every.astype(F32), convert(every, wide).astype(F32)
    return wide in _IEEE and np.array_equal(before, after, equal_nan=True)


def _holds_integers(dtype: DType, bounds: Bounds) -> bool:
    if is_float(dtype):
        return dtype in _IEEE and max(-bounds[0], bounds[1]) <= 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    return fits(bounds, dtype)


def _may_run_wide(value: Value) -> bool:
    """If so, a conversion back to its own type is what rounds it."""
    source = as_view(value)[0]
    return rounds_by_context(source) or (is_narrow_float(source.dtype) and isinstance(source.op, ops.Reduce | ops.Scan))


def conversion_chain(node: Node, ranges: Ranges) -> Replacement:
    """Skip a first conversion that changes no value."""
    middle, position = as_view(node.operands[0])
    if function_of(middle) is not Fn.CONVERT:
        return None
    (source,), result = middle.operands, node.results[0]
    if is_float(source.dtype):
        exact = is_float(middle.dtype) and _holds_floats(middle.dtype, source.dtype)
        exact &= not (result.dtype == source.dtype and _may_run_wide(source))
    else:
        saturates = is_float(middle.dtype) and is_integer(result.dtype) and not fits(ranges[source], result.dtype)
        exact = _holds_integers(middle.dtype, ranges[source]) and not saturates
    return build.convert(build.view_at(source, result.shape, position), result.dtype) if exact else None


def bitcast_chain(node: Node, ranges: Ranges) -> Replacement:
    """A float's way to its bits and back marks a rounding, so it stays until `precision` has decided those."""
    (x,), dtype = node.operands, node.results[0].dtype
    if function_of(x) is Fn.BITCAST and not (is_float(dtype) and x.operands[0].dtype == dtype):
        return build.bitcast(x.operands[0], dtype)
    return build.convert(x, dtype) if is_integer(x.dtype) and is_integer(dtype) else None


MOVES: RuleTable = [(before_broadcast, Fn), (before_repeat, Fn)]

RULES: RuleTable = [
    (identity_operand, [Fn.ADD, Fn.MUL, Fn.DIV, Fn.POW, Fn.MAX, Fn.MIN, Fn.AND, Fn.OR, Fn.XOR, *_ZERO_CHANGES_NOTHING]),
    (equal_operands, [Fn.MAX, Fn.MIN, Fn.AND, Fn.OR, Fn.XOR, Fn.SUB, Fn.EQ, Fn.NE, Fn.LT, Fn.LE]),
    (ordered_operands, [Fn.MAX, Fn.MIN]),
    (involution, [Fn.NEG, Fn.NOT]),
    (negated_term, [Fn.ADD, Fn.SUB]),
    (gather_integer_constants, [Fn.ADD, Fn.SUB]),
    (divide_by_power_of_two, [Fn.DIV]),
    (constant_power, [Fn.POW]),
    (decided_select, [Fn.SELECT]),
    (compared_boolean, [Fn.EQ, Fn.NE]),
    (conversion_chain, [Fn.CONVERT]),
    (bitcast_chain, [Fn.BITCAST]),
]
