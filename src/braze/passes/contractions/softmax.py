"""Online softmax: takes sums of exponentials in the sweep that finds the maximum which they subtract.

    peak = max(x)                                  peak = max(x);  e = exp(x - pivot)
    total = sum(exp(x - peak))            =>       total = sum(e) * exp(pivot - peak)
    out = (exp(x - peak) / total) @ v              out = (e @ v) * (exp(pivot - peak) / total)

Any sum qualifies that is linear in the exponential. Factors that are the same along a row apply afterwards.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make, rebuild
from braze.ir.types import BF16, F16, F32
from braze.passes.contractions.families import End, Family
from braze.passes.contractions.functions import Varies
from braze.passes.contractions.ops import Pivot
from braze.passes.patterns import computable_from, function_of, number
from braze.passes.precision import widen

_TYPES = BF16, F16, F32
_LARGEST = float(np.finfo(F32).max)


class Weight(NamedTuple):
    """A value that is linear in the exponential."""

    factors: tuple[tuple[Fn, Value], ...] = ()
    """What multiplies or divides its sums in its place."""
    choices: tuple[tuple[Value, bool], ...] = ()
    """It is zero, whatever the factors, unless each of these conditions has the truth beside it."""
    is_bounded: bool = True
    """Whether it is at most one, without the factors."""


@dataclass(frozen=True, eq=False)
class Softmax:
    peak: End
    shift: Value
    exponential: Value
    weights: dict[End, Weight]
    """The weight of each end that can be taken online."""
    unchanged: list[End]
    """The ends that have nothing to do with the exponential."""
    function: Graph
    """The family's with those ends rewritten. Further results tell for each of `masked` which elements it keeps."""
    masked: list[End]
    headroom: int
    """The power of two that divides the exponentials, so that a sum cannot overflow before it is normalised."""

    def correction(self, end: End, peak: Value, for_rows: Callable[[Value], Value]) -> Value:
        """What multiplies an online sum. `for_rows` computes a value of the family's function for each row."""
        pivot = build.clamp(peak, -_LARGEST, _LARGEST)
        factor = build.apply(Fn.EXP, build.apply(Fn.SUB, pivot, for_rows(self.shift)))
        for fn, value in self.weights[end].factors:
            factor = build.apply(fn, factor, for_rows(value))
        return build.apply(Fn.MUL, factor, 2.0**self.headroom)


def unconverted(value: Value) -> Value:
    while isinstance(value.op, ops.View) or (function_of(value) is Fn.CONVERT and value.operands[0].dtype in _TYPES):
        value = value.operands[0]
    return value


def _unwidened(value: Value) -> Value:
    return value.operands[0] if function_of(value) is Fn.CONVERT and value.dtype == F32 else value


def _is_guarded(shift: Value, peak: Value, depth: int = 4) -> bool:
    """Whether it is the peak. Libraries keep an infinite one from being subtracted, and a sink may raise it."""
    shift = unconverted(shift)
    goes_on = depth > 0 and function_of(shift) in (Fn.MAX, Fn.SELECT)
    return shift is peak or (goes_on and any(_is_guarded(operand, peak, depth - 1) for operand in shift.operands))


def find_softmax(family: Family, peak: End, ends: Sequence[End], varies: dict[Value, Varies]) -> Softmax | None:
    """`ends` are those in the frame of `peak`."""
    function = family.function
    logits = function.results[peak.results[0]]
    if peak.function is not Fn.MAX or logits.dtype not in _TYPES:
        return None
    sides = dict(zip(function.parameters[len(family.transients) :], family.sides))
    for exponential in (node.results[0] for node in function.nodes):
        if (
            function_of(exponential) is Fn.EXP
            and function_of(difference := unconverted(exponential.operands[0])) is Fn.SUB
        ):
            first, shift = difference.operands
            side = sides.get(unconverted(shift))
            is_by_row = side and shift.dtype == F32 and Varies.COLUMNS not in varies[shift]
            if (
                side
                and is_by_row
                and _unwidened(first) is _unwidened(logits)
                and _is_guarded(side.value, peak.node.results[0])
            ):
                return _rewritten(family, peak, ends, varies, exponential, difference)
    return None


def _weights(
    function: Graph, exponential: Value, others: set[Value], varies: dict[Value, Varies]
) -> dict[Value, Weight]:
    """`others` are the values that do not depend on the exponential."""
    found = {exponential: Weight()}
    for node in function.nodes:
        inner, value = [operand for operand in node.operands if operand not in others], node.results[0]
        if len(inner) != 1 or inner[0] not in found or value.dtype not in _TYPES or value is exponential:
            continue
        weight, fn, at = found[inner[0]], function_of(value), node.operands.index(inner[0])
        if fn is Fn.NEG or (fn is Fn.CONVERT and (value.dtype != F16 or weight.is_bounded)):
            found[value] = weight
        elif fn is Fn.MUL or (fn is Fn.DIV and at == 0):
            other = node.operands[1 - at]
            is_factor = Varies.COLUMNS not in varies[other]
            found[value] = (
                weight._replace(factors=(*weight.factors, (fn, other)))
                if is_factor
                else weight._replace(is_bounded=False)
            )
        elif fn is Fn.SELECT and number(node.operands[3 - at]) == 0:
            found[value] = weight._replace(choices=(*weight.choices, (node.operands[0], at == 1)))
    return found


def _rewritten(
    family: Family, peak: End, ends: Sequence[End], varies: dict[Value, Varies], exponential: Value, difference: Value
) -> Softmax:
    function, new = family.function, Rebuilt()
    others = computable_from([], function, lambda node: node is not exponential.node)
    unchanged = [end for end in ends if others.issuperset(function.results[index] for index in end.results)]
    linear = _weights(function, exponential, others, varies)
    sums = ((end, function.results[end.results[0]]) for end in ends if end.function is Fn.ADD)
    weights = {end: linear[value] for end, value in sums if value in linear}
    columns = peak.member.type.size // peak.node.results[0].type.size
    # Float16 lacks the range for any headroom, and its sums cannot overflow float32.
    headroom = 0 if any(value.dtype == F16 for value in linear) else math.ceil(math.log2(columns))
    masked = [end for end, weight in weights.items() if weight.choices]

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        inner = [old for old in node.operands if old in linear]
        if node is exponential.node:
            logits = new[difference.operands[0]]
            below = build.apply(Fn.SUB, logits, make(Pivot(), logits)[0])
            return [build.apply(Fn.EXP2, build.apply(Fn.FMA, below, math.log2(math.e), -headroom))]
        if node.results[0] in linear and linear[node.results[0]].factors != linear[inner[0]].factors:
            return [new[inner[0]]]
        if function_of(node.results[0]) is Fn.CONVERT and _unwidened(operands[0]).dtype == node.results[0].dtype:
            return [_unwidened(operands[0])]
        return make(op, *operands)

    conditions = [condition for end in masked for condition, _ in weights[end].choices]
    online = rebuild(Graph(function.parameters, [*function.results, *conditions]), rule, new)
    return Softmax(peak, difference.operands[1], exponential, weights, unchanged, online, masked, headroom)


def quickened(family: Family, softmaxes: Sequence[Softmax]) -> Family:
    """With cheaper exponentials, which are still far more accurate than the products are, and with multiplications for
    the divisions by a constant or by a softmax's denominator, neither of whose reciprocals can overflow.
    """
    function = family.function
    denominators = {
        end.node.results[0]
        for softmax in softmaxes
        for end in softmax.weights
        if not end.is_product and unconverted(function.results[end.results[0]]) is softmax.exponential
    }
    sides = dict(zip(function.parameters[len(family.transients) :], family.sides))

    def has_reciprocal(divisor: Value) -> bool:
        if (fill := number(divisor)) is not None:
            return 2.0**-126 <= abs(fill) <= 2.0**126
        return unconverted(divisor) in sides and unconverted(sides[unconverted(divisor)].value) in denominators

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.Elementwise) and op.dtype == F32:
            if op.fn is Fn.DIV and has_reciprocal(node.operands[1]):
                return [build.apply(Fn.MUL, operands[0], build.apply(Fn.DIV, 1, widen(operands[1])))]
            op = ops.Elementwise(op.fn, F32, narrow=True) if op.fn is Fn.EXP else op
        return make(op, *operands)

    return replace(family, function=rebuild(function, rule))
