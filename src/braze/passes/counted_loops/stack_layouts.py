"""Writes a stacked output in the order in which it is wanted, which saves transposing it after the loop.

    while (h, hs[t, b, d]):                      while (h, ys[b, t, d]):
      hs[i] = h                        =>          ys[:, i] = h
    ys = transpose hs

This is how `vmap` of `scan` returns its outputs.
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, ops
from braze.ir.expr import Expr, weighted_sum
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.indexing import IndexMap, axis_variables, identity_position
from braze.ir.types import Shape, TensorType
from braze.passes.counted_loops.loop import CountedLoop, reaches_all

_SHORTEST_RUN = 64
"""The neighbouring bytes that an iteration must write. With fewer, a tiled transpose is quicker."""


def _stored_permutation(user: Node | None, stack: Value, graph: Graph) -> IndexMap | None:
    if not user or not isinstance(user.op, ops.View) or user.op.map.is_identity:
        return None
    position = user.op.map.position
    permutes = user.results[0].type.size == stack.type.size and reaches_all(position, stack.type.size)
    needs_memory = any(not each or isinstance(each.op, ops.While | ops.Case) for each in graph.users[user.results[0]])
    return user.op.map if permutes and needs_memory and not position.constant else None


def _inverse(permutation: IndexMap, position: Expr) -> Expr:
    """Where the view has the element that lies at `position` in its operand."""
    own = identity_position(permutation.shape)
    return weighted_sum(
        (position // stride % (axis.high + 1), own.coefficient(axis)) for axis, stride in permutation.position.terms
    )


def _run(position: Expr, shape: Shape) -> int:
    """How many neighbouring elements an update of this shape writes."""
    run = 1
    for atom, factor in reversed(position.terms):
        if factor != run or atom not in axis_variables(shape):
            break
        run *= atom.high + 1
    return run


def _wanted_order(loop: CountedLoop, stack: Value, graph: Graph) -> IndexMap | None:
    users, write = graph.users[stack], loop.op.body.results[stack.index].op
    if None in users or not loop.filled_at(stack.index):
        return None
    assert isinstance(write, ops.Scatter)
    for order in filter(None, (_stored_permutation(user, stack, graph) for user in users)):
        if _run(_inverse(order, write.map.position), write.map.shape) * stack.dtype.itemsize >= _SHORTEST_RUN:
            return order
    return None


def stack_in_wanted_order(loop: CountedLoop, node: Node, graph: Graph) -> Sequence[Value] | None:
    """`node` is the loop in `graph`. Its results become views, which cancel against those that follow."""
    orders = {stack.index: order for stack in node.results if (order := _wanted_order(loop, stack, graph))}
    if not orders:
        return None
    writes = {loop.op.body.results[index].node: order for index, order in orders.items()}
    operands = list(loop.operands)
    for index, order in orders.items():
        operands[index] = build.undefined(TensorType(order.shape, operands[index].dtype))

    def rule(old: Node, op: Op, given: tuple[Value, ...]) -> Sequence[Value]:
        if old in writes and isinstance(op, ops.Scatter):
            op = replace(op, map=replace(op.map, position=_inverse(writes[old], op.map.position)))
        return make(op, *given)

    op = loop.op.map_graphs(lambda inner: trace(operands, lambda *inside: inline(inner, inside, rule)))
    results = list(make(op, *operands))
    for index, order in orders.items():
        shape = node.results[index].shape
        results[index] = build.view_at(results[index], shape, _inverse(order, identity_position(shape)))
    return results
