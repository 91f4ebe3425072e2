"""Moves out of loops the copies that products and other routines need of their invariant operands.

    while (h; w):                              t = barrier (transpose w)
      t = barrier (transpose w)       =>       while (h; t):
      next h = tileddot h, t                     next h = tileddot h, t

Such a copy appears only when its routine is chosen, which is after other invariant work has left the loop.
"""

from collections.abc import Iterator, Sequence

from braze.ir import ops
from braze.ir.graph import Graph, Node, Op, Parameter, Value, inline, make, once_for_each, rebuild
from braze.ir.placement import Move
from braze.passes.library import LibraryOp
from braze.passes.memory_budget import ALWAYS_ALLOWED_BYTES, MemoryBudget
from braze.passes.patterns import computable_from, without_reshape
from braze.passes.replacement import contains
from braze.passes.simplification.invariants import taking

_COPYING = (ops.Constant, ops.Iota, ops.Elementwise, ops.View, ops.Gather, ops.Concatenate)


def _stored_invariants(loop: ops.While) -> Iterator[Value]:
    """The invariant values that each iteration would write to memory."""
    body = loop.body
    fixed = computable_from(body.parameters[len(body.results) :], body, lambda node: isinstance(node.op, _COPYING))
    for node in body.nodes:
        if type(node.op) is ops.Barrier and fixed.issuperset(node.operands):
            pairs = zip(node.operands, node.results)
            yield from (new for old, new in pairs if new in body.users and _is_computed(old))
        yield from (without_reshape(each) for each in _read_from_memory(node) if each in fixed and _is_computed(each))


def _read_from_memory(node: Node) -> Sequence[Value]:
    """The operands that a library call or an inner loop leaves as they are."""
    if isinstance(node.op, LibraryOp):
        return node.operands[: len(node.operands) - node.op.updates_last]
    return node.operands[len(node.results) :] if isinstance(node.op, ops.While) else ()


def _is_computed(value: Value) -> bool:
    return not isinstance(without_reshape(value).op, Parameter | ops.Constant)


def hoist_stored_operands(outermost: Graph, budget: MemoryBudget) -> Graph:
    """It takes only the memory that the rule always allows, so it never has a program planned twice."""
    has_copies = contains(outermost, ops.While) and contains(outermost, ops.Barrier | LibraryOp)
    if not has_copies or contains(outermost, Move):
        return outermost

    def affordable(value: Value) -> bool:
        return budget.spent + value.type.nbytes <= ALWAYS_ALLOWED_BYTES and budget.take(value.type.nbytes)

    @once_for_each
    def hoisted(graph: Graph) -> Graph:
        changes: dict[Node, tuple[Op, list[Value]]] = {}
        for node in (node for node in graph.nodes if isinstance(node.op, ops.While | ops.Case)):
            op = node.op.map_graphs(hoisted)
            values = (
                list(filter(affordable, dict.fromkeys(_stored_invariants(op)))) if isinstance(op, ops.While) else []
            )
            if values or any(new is not old for new, old in zip(op.graphs, node.op.graphs)):
                changes[node] = op, values

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            op, values = changes.get(node, (op, []))
            if not values or not isinstance(op, ops.While):
                return make(op, *operands)
            outside = inline(Graph(op.body.parameters, values), operands)
            return make(
                op.map_graphs(lambda inner: taking(inner, outside, dict(zip(values, outside)))), *operands, *outside
            )

        return rebuild(graph, rule) if changes else graph

    return hoisted(outermost)
