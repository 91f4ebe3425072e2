"""What the rules of simplification are, and the questions about values that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, const
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Parameter, Value
from braze.ir.indexing import IndexMap, axes, axis_variables, identity_position
from braze.ir.types import Shape, fits, is_float, is_integer, is_narrow_float
from braze.passes.memory_budget import MemoryBudget
from braze.passes.ranges import Ranges

Replacement = Value | Sequence[Value] | None
Rewrite = Callable[[Node, Ranges], Replacement]
"""Builds simpler results for a node whose operands are simplified already, or declines with None."""

RuleTable = list[tuple[Rewrite, Iterable[type[Op] | Fn]]]
"""Each rule with the ops and elementwise functions that it is tried on, in order."""

SMALL = 1024
"""A constant with more elements than this is data: it is never folded or copied."""


class Rewriter(Protocol):
    ranges: Ranges
    budget: MemoryBudget

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Build a simplified copy of `graph` on `arguments`."""


def function_of(value: Value) -> Fn | None:
    op = value.node.op
    return op.fn if type(op) is ops.Elementwise else None


def number(value: Value) -> int | float | None:
    """The one number that fills `value`, if it is such a constant."""
    array = build.uniform_value(value)
    if array is None:
        return None
    return float(array) if is_float(array.dtype) else int(array)


def only_user(value: Value, graph: Graph) -> Node | None:
    users = graph.users.get(value, ())
    return users[0] if len(users) == 1 else None


def reduces_by(node: Node, fn: Fn) -> bool:
    return isinstance(node.op, ops.Reduce) and build.combiner_function(node.op.combiner) is fn


def is_float_product(node: Node) -> bool:
    return isinstance(node.op, ops.Dot) and is_float(node.op.dtype) and is_float(node.operands[0].dtype)


def is_update(value: Value) -> bool:
    """Whether it is the only result of a scatter, whose operands are then a base, updates, a mask and the starts."""
    return isinstance(value.op, ops.Scatter) and len(value.node.results) == 1


def is_overwrite(node: Node) -> bool:
    """Whether it is such a scatter, and replaces the elements that it reaches."""
    return isinstance(node.op, ops.Scatter) and not node.op.combiner and len(node.results) == 1


def is_unmasked(update: Node) -> bool:
    return number(update.operands[2]) == 1


def as_view(value: Value) -> tuple[Value, Expr]:
    """The tensor that `value` reads, and where: a value that is no view reads itself."""
    op = value.node.op
    return (value.operands[0], op.map.position) if type(op) is ops.View else (value, identity_position(value.shape))


def without_reshape(value: Value) -> Value:
    op = value.node.op
    reshapes = type(op) is ops.View and op.map.is_identity and value.type.size == value.operands[0].type.size
    return value.operands[0] if reshapes else value


def is_broadcast(value: Value) -> bool:
    return isinstance(value.op, ops.View) and min(value.op.map.footprint, value.operands[0].type.size) < value.type.size


def is_small_constant(value: Value) -> bool:
    """Whether `value` is a small constant or a view of one."""
    op = value.node.op
    if type(op) is ops.View:
        op = value.operands[0].op
    return type(op) is ops.Constant and op.array.size <= SMALL


def rounds_by_context(value: Value) -> bool:
    """Whether two copies of `value` might get different bits, when rounding points are decided later."""
    fn = function_of(value)
    if fn is None or fn is Fn.CONVERT or not is_float(value.dtype):
        return False
    return fn is Fn.MUL or is_narrow_float(value.dtype)


def as_expression(value: Value) -> Expr | None:
    """An integer value as a function of its own coordinates, if it is one."""
    op = value.op
    if isinstance(op, ops.Iota):
        return op.map.position
    if not is_integer(value.dtype):
        return None
    if (fill := number(value)) is not None:
        return const(int(fill))
    source, position = as_view(value)
    if function_of(source) is Fn.CONVERT and isinstance(iota := source.operands[0].op, ops.Iota):
        found = iota.map.at(position)
        return found if fits((found.low, found.high), value.dtype) else None
    return None


def equated_indices(value: Value) -> set[Expr]:
    """If `value` is `where(i == j, x, 0)` for expressions i and j of its coordinates, those two. Otherwise none."""
    if function_of(value) is not Fn.SELECT or number(value.operands[2]) != 0:
        return set()
    test, position = as_view(value.operands[0])
    sides = map(as_expression, test.operands) if function_of(test) is Fn.EQ else ()
    found = {IndexMap(test.shape, side).at(position) for side in sides if side}
    return found if len(found) == 2 else set()


def varying_axes(value: Value) -> set[int]:
    """The axes along which the elements of `value` may differ."""
    op = value.op
    if isinstance(op, ops.View | ops.Iota):
        used = op.map.position.variables
        return {axis for axis, variable in enumerate(axis_variables(value.shape)) if variable in used}
    return {axis for axis, extent in enumerate(value.shape) if extent > 1}


def keep_axes(value: Value, kept: Sequence[int]) -> Value:
    """The slice of `value` at index zero of every other axis."""
    shape: Shape = tuple(value.shape[axis] for axis in kept)
    coordinates = [const(0)] * len(value.shape)
    for axis, coordinate in zip(kept, axes(shape)):
        coordinates[axis] = coordinate
    return movement.view(value, shape, coordinates)


def used_range(node: Node, axis: int, graph: Graph) -> range:
    """The places along `axis` at which the results of `node` are read."""
    shape = node.results[0].shape
    views = [user and user.op for result in node.results for user in graph.users[result]]
    places = [op.map.position // math.prod(shape[axis + 1 :]) % shape[axis] for op in views if isinstance(op, ops.View)]
    if len(places) < len(views):
        return range(shape[axis])
    return range(min(place.low for place in places), max(place.high for place in places) + 1)


def unguarded(shift: Value) -> Value:
    """Looks through the clamps and selects with which a softmax keeps an infinite maximum from being subtracted."""
    while True:
        fn, operands = function_of(shift), shift.operands
        if isinstance(shift.op, ops.View) or (fn is Fn.MAX and number(operands[1]) is not None):
            shift = operands[0]
        elif fn is Fn.SELECT and number(operands[2]) is not None:
            shift = operands[1]
        else:
            return shift


def reachable(roots: Iterable[Node], seen: set[Node]) -> list[Node]:
    """The nodes that `roots` depend on and that are not in `seen`, which then gains them."""
    found = [root for root in dict.fromkeys(roots) if root not in seen]
    seen.update(found)
    for node in found:
        for operand in node.operands:
            if operand.node not in seen:
                seen.add(operand.node)
                found.append(operand.node)
    return found


def computable_from(given: Iterable[Value], graph: Graph, allows: Callable[[Node], bool]) -> set[Value]:
    """The `given` values, and all that the nodes which it `allows` make of them alone."""
    known = set(given)
    for node in graph.nodes:
        if allows(node) and known.issuperset(node.operands):
            known.update(node.results)
    return known


def parameters_read(roots: Iterable[Node], seen: set[Node]) -> list[int]:
    return [node.op.index for node in reachable(roots, seen) if isinstance(node.op, Parameter)]
