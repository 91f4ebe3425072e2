"""Takes a sum of exponentials over pairs in the same pass as the maximum that it waits for.

Pairs, such as the distances between two sets of points, are too many to store, so each pass computes them all again.
Instead, a few terms at a time are summed around their own maximum, and such sums are scaled as they are combined.
That pivot is rounded to a whole number, so that errors do not build up: the sums that matter mostly share one.

    m = max x                       p, s = combine (max of a few, sum of their exp (x - that))
    t = sum exp (x - m)      =>     t = s exp (p - m)
"""

import math
from collections.abc import Sequence

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.build import apply
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, make, rewrite, trace
from braze.ir.sizes import ceil_div
from braze.ir.types import F32, F64, TensorType
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import function_of, is_broadcast, keep_axes, number, reduces_by, unguarded, varying_axes

_FEW = 8
_SHORTEST_ROW, _FEWEST_PAIRS = 1 << 10, 1 << 22
_LEAST_COST, _LONGEST_CODE = 12, 256
"""Bounds on computing one term: the fewest instructions, and the most values."""


def _is_pairwise(terms: Value, consumers: set[Node], graph: Graph) -> bool:
    """Whether it takes some work, comes only from arrays that are repeated, and serves nothing but the consumers."""
    found = [terms]
    for value in found:
        if not isinstance(value.op, ops.Elementwise | ops.View) or len(found) > _LONGEST_CODE:
            return False
        computed = (each for each in value.operands if not (is_broadcast(each) or isinstance(each.op, ops.Iota)))
        found += (operand for operand in computed if operand not in found)
    inside = consumers | {value.node for value in found}
    cost = sum(value.op.fn.cost for value in found if isinstance(value.op, ops.Elementwise))
    return cost >= _LEAST_COST and all(inside.issuperset(graph.users[value]) for value in found)


def _peak_of(total: Node, graph: Graph) -> Node | None:
    """The maximum that the node's exponentials wait for, if it is such a sum."""
    if not isinstance(total.op, ops.Reduce) or total.operands[0].type.size < _FEWEST_PAIRS:
        return None
    terms, (axis, *others) = total.operands[0], total.op.axes
    if others or terms.dtype not in (F32, F64) or terms.shape[axis] < _SHORTEST_ROW or function_of(terms) is not Fn.EXP:
        return None
    if not reduces_by(total, Fn.ADD) or number(total.operands[1]) != 0 or function_of(terms.operands[0]) is not Fn.SUB:
        return None
    logits, shift = terms.operands[0].operands
    peak = unguarded(shift).node
    is_peak = reduces_by(peak, Fn.MAX) and peak.operands[0] is logits and getattr(peak.op, "axes", ()) == (axis,)
    return peak if is_peak and axis not in varying_axes(shift) and _is_pairwise(terms, {total, peak}, graph) else None


def _combined(pivot: Value, total: Value, other_pivot: Value, other_total: Value) -> list[Value]:
    factor = apply(Fn.EXP, apply(Fn.NEG, apply(Fn.ABS, apply(Fn.SUB, pivot, other_pivot))))
    rises = apply(Fn.LT, pivot, other_pivot)
    lower, higher = build.select(rises, total, other_total), build.select(rises, other_total, total)
    return [apply(Fn.MAX, pivot, other_pivot), apply(Fn.FMA, lower, factor, higher)]


def _in_one_pass(logits: Value, axis: int, least: Value) -> tuple[Value, Value, Value]:
    """The maximum, the nearest whole and finite number, and the sum of exponentials around that."""
    dtype, length = logits.dtype, ceil_div(logits.shape[axis], _FEW)

    def part(start: int) -> Value:
        taken = range(start, min(start + length, logits.shape[axis]))
        return movement.pad_axis(movement.slice_axis(logits, axis, taken), axis, 0, length - len(taken), fill=-math.inf)

    parts, largest = [part(start) for start in range(0, logits.shape[axis], length)], float(np.finfo(dtype).max)
    peaks = build.apply_in_turn(Fn.MAX, parts)
    pivots = apply(Fn.MAX, apply(Fn.MIN, apply(Fn.ROUND_EVEN, peaks), largest), -largest)
    totals = build.apply_in_turn(Fn.ADD, (apply(Fn.EXP, apply(Fn.SUB, each, pivots)) for each in parts))
    (peak,) = make(ops.Reduce((axis,), build.combiner(Fn.MAX, dtype)), peaks, least)
    combine = ops.Reduce((axis,), trace([TensorType((), dtype)] * 4, _combined))
    pivot, total = make(combine, pivots, totals, build.constant(-largest, dtype), build.constant(0, dtype))
    return peak, pivot, total


def sum_pairs_online(graph: Graph, budget: MemoryBudget) -> Graph:
    """The budget is charged for the pairs, so that the plan is checked for not storing them."""
    sums = ((node, _peak_of(node, each)) for each in graph.all_graphs() for node in each.nodes)
    peaks = {node: peak for node, peak in sums if peak and budget.take(node.operands[0].type.nbytes)}
    found: dict[Node, tuple[Value, Value, Value]] = {}

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.Reduce) and node in peaks.values():
            found[node] = _in_one_pass(operands[0], op.axes[0], operands[1])
            return found[node][:1]
        if isinstance(op, ops.Reduce) and node in peaks:
            (_, pivot, total), shift = found[peaks[node]], operands[0].operands[0].operands[1]
            shift = keep_axes(shift, [axis for axis in range(len(shift.shape)) if axis not in op.axes])
            total, pivot, shift = (build.convert(each, F64) for each in (total, pivot, shift))
            return [build.convert(apply(Fn.MUL, total, apply(Fn.EXP, apply(Fn.SUB, pivot, shift))), operands[0].dtype)]
        return build.remake(op, operands)

    return rewrite(graph, lambda _: rule) if peaks else graph
