"""Computes only the part of a product that is read, such as the logits of the last token, or a diagonal.

(x @ w + bias)[:, -1]      =>      x[:, -1] @ w + bias
diag(a @ b)                =>      a[i] @ b[:, i], for each i
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braze.cost.tuning import Tuning
from braze.ir import movement, ops
from braze.ir.expr import ZERO, Expr, Var, delinearise, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.indexing import IndexMap, axes, axis_variables, start_variables
from braze.passes.expansion.slices import LONGEST_READ_THROUGH, private_producers, read_through
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import equated_indices, only_user, reduces_by, varying_axes
from braze.passes.replacement import contains, replace_nodes
from braze.passes.simplification.simplify import simplify

_LEAST_GAIN, _LEAST_GAIN_WITHOUT_REUSE = 2, 128
"""The factor by which a product must shrink. Results that share no rows or columns cannot use tensor cores."""
_LONGEST_CHAIN = 12


class _Sample(NamedTuple):
    """The elements of `source` that a node needs. `source` is computed from `product` through a few private values."""

    product: Value
    position: Expr
    """Where they lie in the product."""
    source: Value
    through: Sequence[Value]
    map: IndexMap
    starts: Sequence[Value]


def _diagonal(node: Node) -> IndexMap | None:
    """The only terms that count, if it sums over one or both axes of `where(i == j, x, 0)`. The first axis goes."""
    if not isinstance(node.op, ops.Reduce) or not reduces_by(node, Fn.ADD):
        return None
    terms = node.operands[0]
    point, compared = axes(terms.shape), equated_indices(terms)
    summed = node.op.axes
    pair = sorted((axis for axis, at in enumerate(point) if at in compared), key=lambda axis: axis not in summed)
    if len(pair) != 2 or pair[0] not in summed or terms.shape[pair[0]] != terms.shape[pair[1]]:
        return None
    shape = tuple(1 if axis == pair[0] else extent for axis, extent in enumerate(terms.shape))
    point = axes(shape)
    point[pair[0]] = point[pair[1]]
    return IndexMap(shape, linearise(point, terms.shape))


def _sample_at_end(chain: Sequence[Value], user: Node, graph: Graph) -> _Sample | None:
    """`chain` leads from a product to `user`."""
    if isinstance(user.op, ops.View | ops.Gather) and user.operands[0] is chain[-1]:
        index_map, starts = user.op.map, user.operands[1:]
    elif (diagonal := _diagonal(user)) and chain[-1].operands[1] in chain:
        index_map, starts, chain = diagonal, (), chain[:-1]
    else:
        return None
    position, through = index_map.position, private_producers(chain[-1:], graph)
    for value in reversed(chain[1:]):
        if len(position.key) > LONGEST_READ_THROUGH:
            return None
        position = value.op.map.at(position) if isinstance(value.op, ops.View) else position
    is_private = set(chain[1:]) <= set(through)
    return _Sample(chain[0], position, chain[-1], through, index_map, starts) if is_private else None


def _find(product: Value, graph: Graph) -> tuple[Node, _Sample] | None:
    chain = [product]
    while len(chain) < _LONGEST_CHAIN and (user := only_user(chain[-1], graph)):
        if not isinstance(user.op, ops.View | ops.Elementwise) or user.results[0].type.size < product.type.size:
            sample = _sample_at_end(chain, user, graph)
            return (user, sample) if sample and _pays(sample) else None
        chain += user.results
    return None


def _groups(sample: _Sample) -> tuple[list[int], list[int], list[int]]:
    """The axes of the sample that make the batch, the rows and the columns of the smaller product."""
    variables = axis_variables(sample.map.shape)
    moved_by: dict[Var, set[int]] = {variable: {axis} for axis, variable in enumerate(variables)}
    moved_by |= dict(zip(start_variables(sample.map.starts), map(varying_axes, sample.starts)))
    coordinates = delinearise(sample.position, sample.product.shape)
    batch, rows, columns = (set().union(*(moved_by[each] for each in at.variables)) for at in coordinates)
    batch |= rows & columns
    return sorted(batch), sorted(rows - batch), sorted(columns - batch)


def _extents(sample: _Sample) -> list[int]:
    return [math.prod(sample.map.shape[axis] for axis in group) for group in _groups(sample)]


def _copied_bytes(sample: _Sample) -> int:
    """The size of the smaller product's new operands, which a library needs to have stored."""
    (batch, *lines), operands = _extents(sample), sample.product.operands
    sizes = (batch * count * operands[0].shape[2] for count in lines)
    return sum(size * whole.dtype.itemsize for size, whole in zip(sizes, operands) if size != whole.type.size)


def _pays(sample: _Sample) -> bool:
    batch, rows, columns = _extents(sample)
    has_reuse = batch <= sample.product.shape[0] or min(rows, columns) > 16
    gain = _LEAST_GAIN if has_reuse else _LEAST_GAIN_WITHOUT_REUSE
    return gain * batch * rows * columns <= sample.product.type.size


def _smaller_product(sample: _Sample, new: Rebuilt) -> Value:
    shape, variables = sample.map.shape, axis_variables(sample.map.shape)
    batch, rows, columns = _groups(sample)
    member, row, column = delinearise(sample.position, sample.product.shape)

    def operand(whole: Value, kept: list[int], is_left: bool) -> Value:
        own = (*(shape[axis] for axis in batch + kept), whole.shape[1 + is_left])
        *point, term = axes(own)
        renamed = dict.fromkeys(variables, ZERO) | dict(zip((variables[axis] for axis in batch + kept), point))
        member_at, at = (each.substitute(renamed) for each in (member, row if is_left else column))
        place = linearise([member_at, at, term] if is_left else [member_at, term, at], whole.shape)
        starts = [movement.view(new[each], own, [renamed[axis] for axis in variables]) for each in sample.starts]
        read = movement.read_at(IndexMap(own, place, sample.map.starts), new[whole], *starts)
        return movement.group_axes(read, range(len(batch)), range(len(batch), len(point)), [len(point)])

    left, right = sample.product.operands
    (result,) = make(sample.product.op, operand(left, rows, True), movement.transposed(operand(right, columns, False)))
    order = batch + rows + columns
    return movement.broadcast(movement.reshape(result, tuple(shape[axis] for axis in order)), shape, order)


def _sampled(node: Node, sample: _Sample, new: Rebuilt) -> Sequence[Value]:
    def read(value: Value, position: Expr) -> Value:
        if value is sample.product:
            return _smaller_product(sample, new)
        return movement.read_at(replace(sample.map, position=position), new[value], *new.of(sample.starts))

    taken = read_through(sample.source, sample.map.position, sample.through, read)
    return make(node.op, taken, new[node.operands[1]]) if isinstance(node.op, ops.Reduce) else [taken]


def narrow_sampled_products(graph: Graph, tuning: Tuning, budget: MemoryBudget) -> Graph:
    """Takes a simplified graph, and returns one."""
    found: dict[Node, _Sample] = {}
    for each in graph.all_graphs() if contains(graph, ops.Dot) else ():
        for node in (node for node in each.nodes if isinstance(node.op, ops.Dot)):
            (product,) = node.results
            is_large = product.type.size * node.operands[0].shape[2] >= tuning.smallest_sampled_product
            if is_large and (pair := _find(product, each)) and budget.take(_copied_bytes(pair[1])):
                found.setdefault(*pair)
    if not found:
        return graph
    graph = simplify(replace_nodes(graph, found, _sampled), budget)
    return narrow_sampled_products(graph, tuning, budget)  # A smaller product may read only a part of another.
