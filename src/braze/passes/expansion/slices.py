"""Computes a slice of an elementwise result from slices of its operands, so that the whole is never made.

    reduce add, (mul a, b) along an axis of 2     =>      add (mul a[:, 0], b[:, 0]), (mul a[:, 1], b[:, 1])

That is how short reductions are unrolled, and how a stencil reads its neighbours without a padded copy.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence

from braze.ir import build, ops
from braze.ir.expr import Expr, const, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value
from braze.ir.indexing import axes
from braze.ir.types import BOOL, TensorType
from braze.passes.patterns import as_view, function_of, is_broadcast, number
from braze.passes.replacement import replace_nodes
from braze.passes.simplification.reductions import combine_in_turn
from braze.passes.simplification.simplify import Simplifier

_MOST_UNROLLED = 4
_MOST_PAIRED, _FEWEST_PAIRS = 16, 1 << 22
_MOST_NODES_COPIED = 16
LONGEST_READ_THROUGH = 300
"""A position of more characters is not followed into the operands of a value."""


def read_through(
    value: Value, position: Expr, through: Container[Value], read: Callable[[Value, Expr], Value]
) -> Value:
    """The elements of `value` at `position`. The few views and elementwise results in `through` are
    computed at those positions alone; `read` gets the elements of any other value.
    """
    found: dict[tuple[Value, Expr], Value] = {}

    def at(value: Value, position: Expr) -> Value:
        if value not in through or len(position.key) > LONGEST_READ_THROUGH:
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
    simplifier = Simplifier()

    def from_slices(node: Node, op: Op, new: Rebuilt) -> list[Value]:
        shape, inputs = node.results[0].shape, node.operands[: len(node.results)]
        through = _padding(inputs[0]) if isinstance(op, ops.View) else private_producers(inputs, graph)

        def sliced(value: Value, position: Expr) -> Value:
            return read_through(value, position, through, lambda old, at: build.view_at(new[old], shape, at))

        if isinstance(op, ops.View):
            return [simplifier.settle(sliced(inputs[0], op.map.position))]
        elements = [[sliced(value, at) for value in inputs] for at in _reduced_positions(node)]
        return [simplifier.settle(total) for total in combine_in_turn(Node(op, new.of(node.operands)), elements)]

    found = {node: node.op for node in graph.nodes if _is_short_reduction(node, graph) or _is_slice_of_padding(node)}
    return replace_nodes(graph, found, from_slices, simplifier.unchanged)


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
