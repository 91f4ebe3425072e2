"""Computes a slice of an elementwise result from slices of its operands, so that the whole is never made.

That is how short reductions are unrolled, and how a stencil reads its neighbours without a padded copy.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence

from braze.ir import build, ops
from braze.ir.expr import Expr, const, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, rebuild
from braze.ir.indexing import axes
from braze.ir.types import BOOL, Shape, TensorType
from braze.passes.patterns import as_view, function_of, is_broadcast, number
from braze.passes.simplification.reductions import combine_in_turn
from braze.passes.simplification.simplify import Simplifier

_MOST_UNROLLED = 4
_MOST_PAIRED, _FEWEST_PAIRS = 16, 1 << 22
_MOST_NODES_COPIED = 16
_LONGEST_POSITION = 300  # characters


def read_through(
    value: Value, position: Expr, through: Container[Value], read: Callable[[Value, Expr], Value]
) -> Value:
    """The elements of `value` at `position`. The few views and elementwise results in `through` are
    computed at those positions alone; `read` gets the elements of any other value.
    """
    found: dict[tuple[Value, Expr], Value] = {}

    def at(value: Value, position: Expr) -> Value:
        if value not in through or len(position.key) > _LONGEST_POSITION:
            return read(value, position)
        if isinstance(value.op, ops.View):
            return at(value.operands[0], value.op.map.at(position))
        if (value, position) not in found:
            found[value, position] = build.remake(value.op, [at(operand, position) for operand in value.operands])[0]
        return found[value, position]

    return at(value, position)


def private_producers(values: Sequence[Value], graph: Graph) -> list[Value]:
    """The nearest of the views and elementwise results that serve only to make `values`, which have one user."""
    found: list[Value] = []
    pending = list(dict.fromkeys(values))
    for value in pending:
        private = len(set(graph.users[value])) == 1 and not is_broadcast(value)
        if private and isinstance(value.op, ops.Elementwise | ops.View) and len(found) < _MOST_NODES_COPIED:
            found.append(value)
            pending += dict.fromkeys(value.operands)
    return found


def _padding(value: Value) -> list[Value]:
    """The values that make `value`, if it is a view where the position says so and a constant elsewhere."""
    if function_of(value) is not Fn.SELECT or number(value.operands[2]) is None:
        return []
    tests = [value.operands[0]]
    for test in tests:
        if not isinstance(test.op, ops.Elementwise) or len(tests) > _MOST_NODES_COPIED:
            return []
        tests += [part for part in test.operands if not isinstance(part.op, ops.Iota) and number(part) is None]
    return [value, *tests] if isinstance(value.operands[1].op, ops.View) else []


def _is_short_reduction(node: Node, graph: Graph) -> bool:
    if not isinstance(node.op, ops.Reduce):
        return False
    if [value.type for value in graph.results] == [node.results[0].type] == [TensorType((), BOOL)]:
        return False  # a loop's test whether any member of a small batch goes on: unrolled, it would hide the batch
    length = math.prod(node.operands[0].shape[axis] for axis in node.op.axes)
    return length <= _MOST_UNROLLED or (length <= _MOST_PAIRED and _is_pairwise(node, graph))


def _is_pairwise(node: Node, graph: Graph) -> bool:
    """Whether it makes a large result, such as all distances, from far smaller arrays, only to be reduced again."""
    result = node.results[0]
    if len(node.results) > 1 or result.type.size < _FEWEST_PAIRS:
        return False
    inside = private_producers(node.operands[:1], graph)
    leaves = {operand for value in inside for operand in value.operands}.difference(inside)
    if not inside or any(_MOST_PAIRED * as_view(leaf)[0].type.size > result.type.size for leaf in leaves):
        return False
    return is_only_reduced(result, graph)


def is_only_reduced(result: Value, graph: Graph) -> bool:
    """Whether every use of it ends in a reduction after a little elementwise work, so that it need not be stored."""
    reached = [result]
    for value in reached:
        for user in graph.users[value]:
            if user and isinstance(user.op, ops.Elementwise | ops.View) and not is_broadcast(user.results[0]):
                reached += [each for each in user.results if each not in reached]
            elif not (user and isinstance(user.op, ops.Reduce)):
                return False
        if len(reached) > _MOST_NODES_COPIED:
            return False
    return True


def _is_slice_of_padding(node: Node) -> bool:
    if not isinstance(node.op, ops.View) or not node.op.map.position.is_affine:
        return False
    return node.results[0].type.size < node.operands[0].type.size and bool(_padding(node.operands[0]))


def push_slices(graph: Graph) -> Graph:
    """Leaves the graphs inside `graph` as they are."""
    chosen = {node for node in graph.nodes if _is_short_reduction(node, graph) or _is_slice_of_padding(node)}
    if not chosen:
        return graph
    simplifier = Simplifier()
    new: dict[Value, Value] = {}

    def sliced(value: Value, shape: Shape, position: Expr, through: Sequence[Value]) -> Value:
        return read_through(value, position, through, lambda old, at: build.view_at(new[old], shape, at))

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        new.update(zip(node.operands, operands))
        if node not in chosen:
            return simplifier.unchanged(op, operands)
        shape, inputs = node.results[0].shape, node.operands[: len(node.results)]
        if isinstance(op, ops.View):
            return [simplifier.settle(sliced(inputs[0], shape, op.map.position, _padding(inputs[0])))]
        through = private_producers(inputs, graph)
        elements = [[sliced(value, shape, at, through) for value in inputs] for at in _reduced_positions(node)]
        return [simplifier.settle(total) for total in combine_in_turn(Node(op, operands), elements)]

    return rebuild(graph, rule)


def _reduced_positions(node: Node) -> list[Expr]:
    """Where each of the elements that make a result of a Reduce lies in its input."""
    assert isinstance(node.op, ops.Reduce)
    shape, positions = node.operands[0].shape, []
    for indices in itertools.product(*[range(shape[axis]) for axis in node.op.axes]):
        coordinates = axes(node.results[0].shape)
        for axis, index in zip(node.op.axes, indices):
            coordinates.insert(axis, const(index))
        positions.append(linearise(coordinates, shape))
    return positions
