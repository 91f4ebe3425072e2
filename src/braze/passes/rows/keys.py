"""Takes out of a comparator what it computes from one element alone, so that this is done once for each element."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from braze.frontend.bits import total_order_key
from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Parameter, Value, trace
from braze.ir.types import TensorType, is_float
from braze.passes.patterns import function_of
from braze.passes.precision import widen


class Order(NamedTuple):
    keys: list[Value]
    less: Graph
    """Takes the keys of one element, then those of the other."""
    descending: bool | None = None
    """None unless there is one integer key, in its usual order or the reverse."""


def find_order(less: Graph, operands: Sequence[Value]) -> Order:
    sides = _sides(less)
    compared = [value for value in sides if len(sides[value]) == 1 and _meets_other_side(value, less, sides)]
    tensors = build.map_scalars(Graph(less.parameters, compared), [*operands, *operands])
    keys = list(dict.fromkeys(tensors))  # tracing makes what both sides compute only once

    def compare(*arguments: Value) -> list[Value]:
        given = {old: arguments[min(sides[old]) * len(keys) + keys.index(new)] for old, new in zip(compared, tensors)}
        parameters = [given.get(each) or build.constant(0, each.dtype) for each in less.parameters]
        return build.inline_given(less, parameters, given)

    return _with_integer_key(Order(keys, trace([TensorType((), key.dtype) for key in keys] * 2, compare)))


def plain_order(key: Value, *, descending: bool = False) -> Order:
    def less(left: Value, right: Value) -> list[Value]:
        return [build.apply(Fn.LT, right, left) if descending else build.apply(Fn.LT, left, right)]

    return Order([key], trace([TensorType((), key.dtype)] * 2, less), descending)


def _sides(less: Graph) -> dict[Value, frozenset[int]]:
    """Which of the two elements each value depends on."""
    sides: dict[Value, frozenset[int]] = {}
    for node in less.nodes:
        own = [2 * node.op.index // len(less.parameters)] if isinstance(node.op, Parameter) else []
        sides[node.results[0]] = frozenset(own).union(*(sides[operand] for operand in node.operands))
    return sides


def _meets_other_side(value: Value, less: Graph, sides: dict[Value, frozenset[int]]) -> bool:
    return any(user is None or len(sides[user.results[0]]) == 2 for user in less.users[value])


def _with_integer_key(order: Order) -> Order:
    """A bare comparison of floats is no order once there is a NaN, and merging needs one: NaN becomes the greatest."""
    (result,), parameters = order.less.results, order.less.parameters
    if function_of(result) not in (Fn.LT, Fn.LE) or set(result.operands) != set(parameters):
        return order
    (key,) = order.keys
    if is_float(key.dtype):
        key = widen(key)
        key = build.select(build.apply(Fn.EQ, key, 0), 0, key)
        key = total_order_key(build.select(build.apply(Fn.NE, key, key), np.nan, key))
    return plain_order(key, descending=result.operands != parameters)
