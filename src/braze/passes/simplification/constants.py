"""Rules that compute at compile time: small constants, index expressions, and what the ranges decide."""

from collections.abc import Callable

import numpy as np

from braze.ir import build, ops
from braze.ir.evaluate import evaluate_op
from braze.ir.expr import Expr, maximum, minimum, weighted_sum
from braze.ir.functions import Fn
from braze.ir.graph import Node, Value
from braze.ir.indexing import axes
from braze.ir.types import I32, I64, fits, is_integer
from braze.passes.patterns import SMALL, Replacement, RuleTable, as_expression, is_small_constant
from braze.passes.ranges import Ranges

_LONGEST_EXPRESSION = 200  # characters


def _array(value: Value) -> np.ndarray:
    return evaluate_op(value.op, [_array(operand) for operand in value.operands])[0]


def _folded(node: Node) -> list[Value]:
    return [build.constant(array) for array in evaluate_op(node.op, [_array(operand) for operand in node.operands])]


def fold_constants(node: Node, ranges: Ranges) -> Replacement:
    # Arithmetic on an Iota costs a kernel less than loading its result would.
    takes_iotas = not isinstance(node.op, ops.Elementwise)
    for operand in node.operands:
        if not (is_small_constant(operand) or (takes_iotas and isinstance(operand.op, ops.Iota))):
            return None
    return _folded(node) if all(value.type.size <= SMALL for value in node.operands + node.results) else None


def fold_view_of_constant(node: Node, ranges: Ranges) -> Replacement:
    """A broadcast stays a view."""
    op, source = node.op, node.operands[0]
    if isinstance(source.op, ops.Constant) and isinstance(op, ops.View) and source.shape:
        size = node.results[0].type.size
        if not op.map.position.terms:
            return build.full(op.map.shape, source.op.array.flat[op.map.position.constant], source.dtype)
        if size <= min(source.type.size, op.map.footprint, SMALL) and source.type.size <= SMALL:
            return _folded(node)
    return None


def recognise_constant(node: Node, ranges: Ranges) -> Replacement:
    """A constant of one repeated number is a broadcast, and one of evenly spaced indices an Iota."""
    assert isinstance(node.op, ops.Constant)
    array = node.op.array
    if not array.shape or array.size > SMALL:
        return None
    first = array.flat[0]
    if array.tobytes() == first.tobytes() * array.size:
        return build.full(array.shape, first, array.dtype)
    if array.dtype in (I32, I64) and fits((2 * int(array.min()), 2 * int(array.max())), I32):
        steps = [int(array.take(min(1, n - 1), axis).flat[0] - first) for axis, n in enumerate(array.shape)]
        if np.array_equal(array, first + np.tensordot(steps, np.indices(array.shape), 1)):
            return build.iota(array.shape, weighted_sum(zip(axes(array.shape), steps), int(first)), array.dtype)
    return None


def _is_division(x: Expr, y: Expr) -> bool:
    return x.low >= 0 and not y.terms and y.constant > 0


def _is_shift(x: Expr, y: Expr) -> bool:
    return x.low >= 0 and not y.terms and 0 <= y.constant < 31


ON_EXPRESSIONS: dict[Fn, Callable[..., Expr | None]] = {
    Fn.NEG: lambda x: x * -1,
    Fn.ADD: lambda x, y: x + y,
    Fn.SUB: lambda x, y: x - y,
    Fn.MUL: lambda x, y: None if y.terms else x * y.constant,
    Fn.DIV: lambda x, y: x // y.constant if _is_division(x, y) else None,
    Fn.REM: lambda x, y: x % y.constant if _is_division(x, y) else None,
    Fn.MIN: minimum,
    Fn.MAX: maximum,
    Fn.SHIFT_LEFT: lambda x, y: x * 2**y.constant if _is_shift(x, y) else None,
    Fn.SHIFT_RIGHT_LOGICAL: lambda x, y: x // 2**y.constant if _is_shift(x, y) else None,
}


def fold_into_iota(node: Node, ranges: Ranges) -> Replacement:
    op, result = node.op, node.results[0]
    if not (isinstance(op, ops.Elementwise) and result.shape and is_integer(result.dtype)):
        return None
    operands = []
    for operand in node.operands:
        expression = as_expression(operand)
        if expression is None or not fits((expression.low, expression.high), I32):
            return None
        operands.append(expression)
    folded = ON_EXPRESSIONS[op.fn](*operands)
    if folded and fits((folded.low, folded.high), result.dtype) and len(folded.key) < _LONGEST_EXPRESSION:
        return build.iota(result.shape, folded, result.dtype)
    return None


def decided_by_range(node: Node, ranges: Ranges) -> Replacement:
    result = node.results[0]
    bounds = ranges.get(result)
    return build.full(result.shape, bounds[0], result.dtype) if bounds and bounds[0] == bounds[1] else None


RULES: RuleTable = [
    (decided_by_range, Fn),
    (fold_into_iota, ON_EXPRESSIONS),
    (recognise_constant, [ops.Constant]),
    (fold_view_of_constant, [ops.View]),
    (fold_constants, [*Fn, ops.Gather, ops.Scatter, ops.Concatenate, ops.Reduce, ops.Scan, ops.Sort, ops.Dot]),
]
