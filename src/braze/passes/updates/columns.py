"""Stores a large carry transposed if its loop writes one column at a time, as GMRES and Lanczos do to their bases.

    while (v: [n, 21]):                          while (t: [21, n] = transpose v):
      next v = v.at[:, k].set(q)        =>         next t = t.at[k].set(q)

A column's elements lie in sectors of their own, so writing one moves many times its size.
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.expr import Expr
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, inline, make, trace
from braze.ir.indexing import identity_position, start_variables
from braze.ir.types import TensorType
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import varying_axes
from braze.passes.replacement import replace_nodes

_SMALLEST_COLUMN, _FEWEST_COLUMNS = 1 << 14, 4


def _writes_a_column(node: Node) -> bool:
    if not isinstance(op := node.op, ops.Scatter) or len(node.results) > 1 or len(op.map.starts) != 1:
        return False
    (start,), base = start_variables(op.map.starts), node.operands[0]
    column = identity_position(op.map.shape) * base.shape[-1] + start.expr
    is_large = node.operands[1].type.size >= _SMALLEST_COLUMN and base.shape[-1] >= _FEWEST_COLUMNS
    return is_large and op.map.position == column and not varying_axes(node.operands[-1])


def _column_writes(carry: Value, following: Value) -> list[Node]:
    """The updates that make the next value of a carry, if all are of columns."""
    found = []
    while _writes_a_column(following.node):
        found.append(following.node)
        following = following.operands[0]
    return found if following is carry else []


def _turned(position: Expr, like: TensorType) -> Expr:
    """Where an element of an array of this type lies, once its last axis has become the first."""
    columns = like.shape[-1]
    return position % columns * (like.size // columns) + position // columns


def _transposed(array: Value) -> Value:
    return movement.transpose(array, [len(array.shape) - 1, *range(len(array.shape) - 1)])


def _restored(stored: Value, like: TensorType) -> Value:
    return build.view_at(stored, like.shape, _turned(identity_position(like.shape), like))


def _with_turned_carries(loop: Node, writes: dict[int, list[Node]], new: Rebuilt) -> Sequence[Value]:
    op = loop.op
    assert isinstance(op, ops.While)
    operands = [_transposed(each) if index in writes else each for index, each in enumerate(new.of(loop.operands))]
    stored: dict[Value, Value] = {}

    def restored(values: Sequence[Value]) -> list[Value]:
        found = list(values)
        for index in writes:
            found[index] = _restored(values[index], loop.operands[index].type)
            stored[found[index]] = values[index]
        return found

    def rule(node: Node, inner: Op, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if not (isinstance(inner, ops.Scatter) and any(node in each for each in writes.values())):
            return build.remake(inner, inputs)
        rows = replace(inner.map, position=_turned(inner.map.position, inputs[0].type))
        (written,) = make(replace(inner, map=rows), stored[inputs[0]], *inputs[1:])
        stored[result := _restored(written, inputs[0].type)] = written
        return [result]

    def body(*parameters: Value) -> list[Value]:
        results = inline(op.body, restored(parameters), rule)
        return [stored[each] if index in writes else each for index, each in enumerate(results)]

    condition = trace(operands, lambda *parameters: inline(op.condition, restored(parameters)))
    return restored(make(replace(op, condition=condition, body=trace(operands, body)), *operands))


def transpose_carries(graph: Graph, budget: MemoryBudget) -> Graph:
    """A carry may then be copied before its loop and after it."""

    def writes_of(body: Graph) -> dict[int, list[Node]]:
        every = enumerate(map(_column_writes, body.parameters, body.results))
        return {index: found for index, found in every if found and budget.take(2 * body.results[index].type.nbytes)}

    loops = {node: writes_of(node.op.body) for node in graph.nodes if isinstance(node.op, ops.While)}
    return replace_nodes(graph, {node: found for node, found in loops.items() if found}, _with_turned_carries)
