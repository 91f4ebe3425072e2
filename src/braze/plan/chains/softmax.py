"""Finds the sums in a chain that can be taken online: before the maximum that their exponentials wait for is known.

Such a sum is linear in exp(logit - shift). A pass takes it around a pivot of its own instead, and it is corrected
afterwards by exp(pivot - shift), and by the other factors that are the same all along a row.
"""

import math
from dataclasses import dataclass, replace

from braze.ir import build, ops
from braze.ir.expr import delinearise
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables
from braze.ir.types import BF16, F16, F32
from braze.passes.patterns import as_view, function_of, unguarded, varying_axes
from braze.plan.chains.chain import Chain, End, Side
from braze.plan.chains.ops import PIVOT_SLACK

_TYPES = BF16, F16, F32


@dataclass(frozen=True)
class Weight:
    """A member that is linear in the exponential."""

    factors: tuple[tuple[Fn, Side], ...] = ()
    """What multiplies or divides its sums instead of it."""
    masked: bool = False
    """Whether some of its elements are replaced by zero, even if the factors are not finite."""
    weighted: bool = False
    """Whether it is multiplied by something that varies along a row."""
    same_as: Value | None = None
    """The operand, if the value only applies one of those factors to that."""


@dataclass(frozen=True)
class Softmax:
    logits: Value
    shift: Side
    exponential: Value
    weights: dict[Value, Weight]
    ends: list[End]
    headroom: float
    """A power of two that divides the exponentials, so that those of a row add up to at most one."""

    def is_denominator(self, end: End) -> bool:
        """Whether it sums the exponentials themselves, along the columns alone."""
        if end not in self.ends or end.node.results[0].type.size * end.shape[2] != end.member.type.size:
            return False
        value = end.member
        while isinstance(value.op, ops.View) or function_of(value) is Fn.CONVERT:
            value = value.operands[0]
        return end.is_reduction and value is self.exponential


def find_softmax(chain: Chain) -> Softmax | None:
    peaks = {end.node.results[0]: end for end in chain.ends if end.function is Fn.MAX}
    for member in chain.members if peaks else ():
        if function_of(member) is Fn.EXP and function_of(difference := member.operands[0]) is Fn.SUB:
            logits, shift = difference.operands
            peak = peaks.get(unguarded(shift))
            if not (peak and as_view(peak.member)[0] is as_view(logits)[0] and member.dtype in _TYPES):
                continue
            if _is_row_factor(shift, member, chain, peak):
                weights = _weights(member, chain, peak)
                sums = (end for end in chain.ends if end.function is Fn.ADD and end.member in weights)
                ends = [end for end in sums if chain.frame(end) == chain.frame(peak)]
                bounded = [end for end in ends if not _may_overflow(end, weights[end.member])]
                if any(value.dtype == F16 for value in weights):  # it lacks the range for any headroom
                    ends = bounded
                if ends:
                    headroom = _headroom(peak.shape[2]) if len(bounded) < len(ends) else 1
                    return Softmax(logits, Side(shift, chain.members[member]), member, weights, ends, headroom)
    return None


def _may_overflow(end: End, weight: Weight) -> bool:
    """Whether its sum can overflow before it is divided. A second product sums float16 in float32."""
    return weight.weighted or bool(end.factor and end.member.dtype != F16)


def _headroom(columns: int) -> float:
    return 2.0 ** math.ceil(math.log2(columns * math.exp(PIVOT_SLACK)))


def _is_row_factor(side: Value, user: Value, chain: Chain, peak: End) -> bool:
    column = delinearise(chain.members[user].position, chain.product.results[0].shape)[2 - peak.row_operand]
    variables = axis_variables(user.shape)
    return side not in chain.members and column.variables.isdisjoint(variables[axis] for axis in varying_axes(side))


def _weights(exponential: Value, chain: Chain, peak: End) -> dict[Value, Weight]:
    found = {exponential: Weight()}
    for member, arrangement in chain.members.items():
        fn, inner = function_of(member), [operand for operand in member.operands if operand in chain.members]
        if len(inner) != 1 or inner[0] not in found or member.dtype not in _TYPES:
            continue
        weight = replace(found[inner[0]], same_as=None)
        *_, other = (None, *(operand for operand in member.operands if operand is not inner[0]))
        if isinstance(member.op, ops.View) or fn is Fn.CONVERT:
            found[member] = weight
        elif other and (fn is Fn.MUL or (fn is Fn.DIV and other is member.operands[1])):
            if _is_row_factor(other, member, chain, peak):
                factors = (*weight.factors, (fn, Side(other, arrangement)))
                found[member] = replace(weight, factors=factors, same_as=inner[0])
            else:
                found[member] = replace(weight, weighted=True)
        elif other and fn is Fn.SELECT and build.uniform_value(other) == 0:
            found[member] = replace(weight, masked=True)
    return found
