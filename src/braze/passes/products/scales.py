"""Finds the scalar factors of a product's operands, which a library can apply once to each sum instead."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from braze.ir import build, ops
from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import identity_position
from braze.ir.types import F32, F64, Shape
from braze.passes.patterns import function_of, keep_axes, number, varying_axes

_LARGEST_ALPHA = 2.0**32


class Factor(NamedTuple):
    fn: Fn
    """MUL or DIV."""
    value: Value
    """A value whose elements are all one scalar."""


@dataclass(frozen=True)
class Unscaled:
    """An operand is this view of `source`."""

    source: Value
    shape: Shape
    position: Expr

    def view(self, new: Mapping[Value, Value]) -> Value:
        return build.view_at(new[self.source], self.shape, self.position)


def scaling(value: Value) -> tuple[Value, Factor] | None:
    """The tensor and the scalar, if `value` multiplies or divides one by the other."""
    fn = function_of(value)
    if fn is Fn.MUL or fn is Fn.DIV:
        for tensor, scalar in [value.operands, value.operands[::-1]] if fn is Fn.MUL else [value.operands]:
            if not varying_axes(scalar):
                return tensor, Factor(fn, scalar)
    return None


def without_power_of_two(operand: Value, graph: Graph) -> tuple[Unscaled, float]:
    """The operand without a constant factor that changes no rounding, and that factor."""
    value, position = operand, identity_position(operand.shape)
    whole = Unscaled(value, operand.shape, position)
    if isinstance(op := value.op, ops.View):
        value, position = value.operands[0], op.map.position
    factor = number(value.operands[1]) if function_of(value) is Fn.MUL and len(graph.users[value]) == 1 else None
    # A factor under one may be what keeps the sum from overflowing.
    if factor and abs(math.frexp(factor)[0]) == 0.5 and 1 <= abs(factor) <= _LARGEST_ALPHA:
        return Unscaled(value.operands[0], operand.shape, position), factor
    return whole, 1.0


def joint_scale(factors: Sequence[Factor], new: Mapping[Value, Value]) -> Value:
    """A float32 scalar. It saturates where finite factors overflow, since a sum of zero must stay zero."""
    (fn, first), *others = factors
    if fn is Fn.MUL and not others:
        return build.convert(keep_axes(new[first], []), F32)
    scale, largest = build.constant(1, F64), float(np.finfo(F32).max)
    for fn, value in factors:
        scale = build.apply(fn, scale, build.convert(keep_axes(new[value], []), F64))
    saturated = build.apply(Fn.MAX, build.apply(Fn.MIN, scale, largest), -largest)
    return build.convert(build.select(build.is_finite(scale), saturated, scale), F32)
