"""Turns a scatter through a small constant table, repeated over a large batch, into gathers through its inverse.

    zeros[n, 4].at[:, [0, 2, 2]].add(u)     =>      select([1, 0, 1, 0], u[:, [0, 0, 1, 0]], 0)
                                                  + select([0, 0, 1, 0], u[:, [0, 0, 2, 0]], 0)

That is the gradient of `x[:, table]`. The gathers need no fill and no atomics, and fuse with their neighbours.
"""

import math
from typing import NamedTuple

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, delinearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value
from braze.ir.indexing import axes, axis_variables, start_variables
from braze.ir.types import row_major_strides
from braze.passes.patterns import SMALL, as_view, is_small_constant, varying_axes
from braze.passes.replacement import replace_nodes

_SMALLEST_BATCH, _MOST_ROUNDS, _MOST_WORK = 256, 8, 4
"""A round is one gather, so it takes as many as updates share a place. Work is in gathered elements for each update."""


class _Inverse(NamedTuple):
    batch: dict[int, int]
    """The base's axis for each axis of the updates that the table does not depend on."""
    table_axes: list[int]
    sources: np.ndarray
    """For each round and each element of the base outside the batch, the entry of the table that goes there, or -1."""


def _targets(node: Node, table_axes: list[int]) -> np.ndarray:
    """The position in the base of each entry of the table, for the first member of the batch."""
    op = node.op
    assert isinstance(op, ops.Scatter)
    variables, extents = axis_variables(op.map.shape), [op.map.shape[axis] for axis in table_axes]
    point = dict.fromkeys(variables, np.zeros(math.prod(extents), int))
    point |= zip((variables[axis] for axis in table_axes), np.indices(extents).reshape(len(extents), -1))
    for variable, (table, position) in zip(start_variables(op.map.starts), map(as_view, node.operands[3:])):
        assert isinstance(table.op, ops.Constant)
        point[variable] = np.clip(table.op.array.ravel()[position.evaluate(point)].astype(int), 0, variable.high)
    return np.broadcast_to(op.map.position.evaluate(point), math.prod(extents))


def _inverse(node: Node) -> _Inverse | None:
    op = node.op
    if not (isinstance(op, ops.Scatter) and len(node.results) == 1 and op.map.starts and op.map.position.is_affine):
        return None
    shape, starts = node.results[0].shape, node.operands[3:]
    if not all(map(is_small_constant, starts)):
        return None
    whole = {(stride, extent): axis for axis, (stride, extent) in enumerate(zip(row_major_strides(shape), shape))}
    steps = ((axis, (op.map.position.coefficient(v), v.extent)) for axis, v in enumerate(axis_variables(op.map.shape)))
    tabled = set[int]().union(*map(varying_axes, starts))
    batch = {axis: whole[step] for axis, step in steps if step in whole and step[1] > 1 and axis not in tabled}
    table_axes = [axis for axis in range(len(op.map.shape)) if axis not in batch]
    members, cells = (
        math.prod(shape[axis] for axis in batch.values()),
        [1 if axis in batch.values() else extent for axis, extent in enumerate(shape)],
    )
    entries = node.operands[1].type.size // members
    if members < _SMALLEST_BATCH or not 1 < entries <= SMALL or math.prod(cells) > _MOST_WORK * entries:
        return None
    targets = np.ravel_multi_index(np.unravel_index(_targets(node, table_axes), shape), cells)
    rounds = np.bincount(targets).max()
    if rounds > _MOST_ROUNDS or rounds * math.prod(cells) > _MOST_WORK * entries:
        return None
    sources = np.full((rounds, math.prod(cells)), -1, np.int32)
    for entry, target in enumerate(targets):
        sources[np.argmax(sources[:, target] < 0), target] = entry
    return _Inverse(batch, table_axes, sources.reshape(rounds, *cells))


def _gathered(node: Node, inverse: _Inverse, new: Rebuilt) -> list[Value]:
    op = node.op
    assert isinstance(op, ops.Scatter)
    (result, updates, mask), shape = new.of(node.operands[:3]), node.results[0].shape
    extents = [op.map.shape[axis] for axis in inverse.table_axes]

    def point(_: list[Expr], entry: list[Expr]) -> list[Expr]:
        found = dict(zip(inverse.table_axes, delinearise(entry[0], extents)))
        found |= {axis: axes(shape)[own] for axis, own in inverse.batch.items()}
        return [found[axis] for axis in range(len(found))]

    for sources in inverse.sources:
        entries, exists = (movement.spread(build.constant(each), shape) for each in (sources, sources >= 0))
        update, is_kept = (
            movement.gather(each, shape, [entries], (math.prod(extents),), point) for each in (updates, mask)
        )
        combined = build.map_scalars(op.combiner, [result, update])[0] if op.combiner else update
        result = build.select(build.apply(Fn.AND, exists, is_kept), combined, result)
    return [result]


def invert_tables(graph: Graph) -> Graph:
    return replace_nodes(graph, {node: found for node in graph.nodes if (found := _inverse(node))}, _gathered)
