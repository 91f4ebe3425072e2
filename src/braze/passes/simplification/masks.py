"""Lets a batched loop that carries its own test as a mask ask that mask whether to go on.

Equinox's loops, and so those of Diffrax and Optimistix, have this form. Afterwards it is plain that an element which
has finished changes no more, so each can loop on its own.

    while any(x < n):                       while any(mask):
      y = x + 1                               y = x + 1
      next x = select mask, y, x      =>      next x = select mask, y, x
      next mask = mask & (y < n)              next mask = mask & (y < n)
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Parameter, Value, make
from braze.ir.types import BOOL
from braze.passes.patterns import Rewriter, computable_from, function_of, without_reshape
from braze.passes.replacement import replace_nodes

_LONGEST_TEST = 200  # nodes


def _carries_read(test: Value, condition: Graph, count: int) -> list[int] | None:
    """None unless each element of `test` depends on the same element of those carries, and on no other."""
    fixed = computable_from(condition.parameters[count:], condition, lambda node: type(node.op) is not Parameter)
    found, pending = [], [test]
    for value in pending:
        if value in fixed:
            continue
        if isinstance(op := value.op, Parameter):
            found.append(op.index)
        elif isinstance(op, ops.Elementwise) or without_reshape(value) is not value:
            pending += [operand for operand in value.operands if operand not in pending]
        elif isinstance(op, ops.Gather) and value.operands[0] in fixed:
            pending += [operand for operand in value.operands[1:] if operand not in pending]
        else:
            return None
    return found


def _is_same(test: Value, other: Value, given: Sequence[Value | None], known: set[tuple[Value, Value]]) -> bool:
    """Whether `other` is what `test` would be if its graph's parameters were `given`."""
    if isinstance(test.op, Parameter):
        return given[test.op.index] is other
    if (test, other) not in known:
        pairs = zip(test.operands, other.operands)
        if test.op != other.op or test.index != other.index or not all(_is_same(*each, given, known) for each in pairs):
            return False
        known.add((test, other))
    return True


def _stays_equal(test: Value, op: ops.While, index: int) -> bool:
    """Whether carry `index`, if it equals `test` before an iteration, does so after it."""
    body, count = op.body, len(op.body.results)
    mask, result = body.parameters[index], body.results[index]
    if function_of(result) is not Fn.AND or mask not in result.operands:
        return False
    if not (carries := _carries_read(test, op.condition, count)):
        return False
    given: list[Value | None] = [*[None] * count, *body.parameters[count:]]
    for carry in carries:
        new = body.results[carry]
        if function_of(new) is not Fn.SELECT or new.operands[::2] != (mask, body.parameters[carry]):
            return False
        given[carry] = new.operands[1]
    return _is_same(test, result.operands[result.operands[0] is mask], given, set())


def asking_mask(op: ops.While, operands: Sequence[Value], rewriter: Rewriter) -> ops.While:
    condition = op.condition
    reductions = [node for node in condition.nodes if isinstance(node.op, ops.Reduce)]
    if len(reductions) != 1 or len(condition.nodes) > _LONGEST_TEST or condition.effects:
        return op
    test = reductions[0].operands[0]
    for index, mask in enumerate(condition.parameters[: len(op.body.results)]):
        is_mask = mask.dtype == BOOL and mask.type == test.type and _stays_equal(test, op, index)
        if is_mask and rewriter.inline(Graph(condition.parameters, [test]), operands) == [operands[index]]:
            return replace(op, condition=_replacing(condition, test, index))
    return op


def _replacing(graph: Graph, old: Value, parameter: int) -> Graph:
    return replace_nodes(graph, {old.node: Parameter(parameter, old.type)}, lambda node, op, new: make(op))
