"""Lets each slice loop on its own, where a slice that has finished provably changes nothing more."""

from collections.abc import Sequence, Set

import numpy as np

from braze.ir import build, ops
from braze.ir.evaluate import evaluate_op
from braze.ir.factors import invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, trace
from braze.ir.indexing import start_variables
from braze.ir.types import BOOL, is_float
from braze.passes.patterns import as_view, function_of, parameters_read, reachable
from braze.passes.unbatch.types import AllReduce, EachSlice

_DECIDING = {Fn.OR: True, Fn.AND: False}
"""The operand that settles the result."""


def on_its_own(loop: ops.While, unused: Set[int]) -> EachSlice | None:
    """`loop` is one slice's part of a loop that runs in lockstep.

    Its `unused` results may go on changing once the slice has finished, as a count of the iterations does.
    """
    if loop.body.effects or not (question := _whether_any(loop.condition)):
        return None

    def local(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return operands[:1] if isinstance(op, AllReduce) else build.remake(op, operands)

    def body_given(going: bool) -> tuple[Graph, "_Assumption"]:
        assumption = _Assumption()

        def build_graph(*parameters: Value) -> list[Value]:
            assumption.assume(inline(Graph(loop.condition.parameters, [question]), parameters, local)[0], going)
            return inline(loop.body, parameters, assumption.rule)

        return trace(loop.condition.parameters, build_graph), assumption

    idle, assumption = body_given(False)
    changing = {index for index, pair in enumerate(zip(idle.results, idle.parameters)) if not assumption.agree(*pair)}
    if not changing <= unused or not changing.isdisjoint(parameters_read([question.node], set())):
        return None
    condition = trace(loop.condition.parameters, lambda *parameters: inline(loop.condition, parameters, local))
    return EachSlice(condition, body_given(True)[0])


def _whether_any(condition: Graph) -> Value | None:
    """The factor of the condition that is true just if it would be for some slice alone.

    Any other factor, such as a limit on the iterations, is the same in all slices.
    """
    if len(condition.effects) != 1:
        return None
    (collective,), factor = condition.effects, condition.results[0]
    while function_of(factor) is Fn.AND or isinstance(factor.op, ops.View):
        asking = [operand for operand in factor.operands if collective in reachable([operand.node], set())]
        if len(asking) != 1:
            return None
        factor = asking[0]
    test, wanted = factor, Fn.OR
    while isinstance(test.op, ops.View) or function_of(test) is Fn.NOT:
        if function_of(test) is Fn.NOT:
            wanted = Fn.AND if wanted is Fn.OR else Fn.OR
        test = test.operands[0]
    asks = isinstance(test.op, AllReduce) and build.combiner_function(test.op.combiner) is wanted
    return factor if asks else None


class _Assumption:
    """Rebuilds a graph without the choices that the value of a condition decides.

    Equal nodes are merged as they are made, which is how the body's copy of the condition is recognised.
    """

    def __init__(self) -> None:
        self.known: dict[Value, bool] = {}
        """Booleans, and integers made from them, whose elements are all the same."""

    def assume(self, test: Value, truth: bool) -> None:
        pending = [(test, truth)]
        while pending:
            value, truth = pending.pop()
            if value not in self.known:
                self.known[value] = truth
                pending += _implied(value, truth)

    def agree(self, left: Value, right: Value) -> bool:
        return left is right or (left in self.known and self.known[left] == self.known.get(right))

    def rule(self, node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        results = build.remake(op, operands)
        if results[0] in self.known:
            return results
        if isinstance(op, ops.Scatter):
            bases, updates, (mask, *starts) = op.partition(operands)
            rewritten = not op.combiner and all(_is_read_from(op, starts, *pair) for pair in zip(bases, updates))
            return bases if rewritten or self.known.get(mask) is False else results
        facts = [self.known.get(operand) for operand in operands]
        if isinstance(op, ops.View) and facts[0] is not None:
            self.known[results[0]] = facts[0]
        if isinstance(op, ops.Elementwise) and (folded := _folded(op, operands)) is not None:
            result = build.full(results[0].shape, folded)
            if result.dtype == BOOL:
                self.known[result] = bool(folded)
            return [result]
        if isinstance(op, ops.Elementwise) and facts.count(None) < len(facts):
            return [self._elementwise(op.fn, operands, facts, results[0])]
        return results

    def _elementwise(self, fn: Fn, operands: Sequence[Value], facts: list[bool | None], result: Value) -> Value:
        if fn is Fn.SELECT:
            return result if facts[0] is None else operands[1 if facts[0] else 2]
        if fn is Fn.CONVERT and not is_float(result.dtype):
            self.known[result] = bool(facts[0])
        elif fn is Fn.NOT and result.dtype == BOOL:
            self.known[result] = not facts[0]
        elif fn in _DECIDING and result.dtype == BOOL:
            if _DECIDING[fn] in facts:
                return operands[facts.index(_DECIDING[fn])]
            return operands[facts[0] is not None]
        elif fn is Fn.ADD and False in facts:
            return operands[1 - facts.index(False)]
        return result


def _folded(op: ops.Elementwise, operands: Sequence[Value]) -> np.ndarray | None:
    """A decided select may leave constants, such as an index out of range that drops an update."""
    fills = [fill for operand in operands if (fill := build.uniform_value(operand)) is not None]
    exact = len(fills) == len(operands) and not any(is_float(dtype) for dtype in (op.dtype, operands[-1].dtype))
    return evaluate_op(op, fills)[0] if exact else None


def _implied(value: Value, truth: bool) -> list[tuple[Value, bool]]:
    """What follows for the operands of a boolean whose elements are all `truth`."""
    op, operands = value.op, value.operands
    if isinstance(op, ops.View):
        reads_all = operands[0].type.size == 1 or invert(op.map, operands[0].shape) is not None
        return [(operands[0], truth)] if reads_all else []
    fn = build.combiner_function(op.combiner) if isinstance(op, ops.Reduce) else function_of(value)
    if fn is Fn.NOT:
        return [(operands[0], not truth)]
    if fn in _DECIDING and _DECIDING[fn] != truth:
        return [(operand, truth) for operand in operands]
    return []


def _is_read_from(op: ops.Scatter, starts: Sequence[Value], base: Value, update: Value) -> bool:
    """Whether `update` is what `base` already holds where it is written."""
    read, position = as_view(update)
    if not isinstance(read.op, ops.Gather) or read.operands[0] is not base or read.op.map.starts != op.map.starts:
        return False
    if [build.view_at(start, update.shape, position) for start in read.operands[1:]] != list(starts):
        return False
    return read.op.map.at(position, [start.expr for start in start_variables(op.map.starts)]) == op.map.position
