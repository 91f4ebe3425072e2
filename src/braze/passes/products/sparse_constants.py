"""Multiplies by only the nonzero elements of a matrix that is known at compile time, as in resizing an image.

    matrix @ x       =>      (weights[:, :, None] * x[columns]).sum(1)

The tables hold the matrix in ELLPACK format. A result is still NaN where a zero would have met an infinity or a NaN.
"""

import math
from typing import NamedTuple

import numpy as np

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.evaluate import evaluate
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value
from braze.ir.indexing import axes, axis_variables, identity_position
from braze.ir.types import F32, F64, I32
from braze.passes.library import permits_tf32
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import as_view, computable_from, is_float_product, varying_axes
from braze.passes.replacement import replace_nodes
from braze.passes.simplification.simplify import simplify
from braze.runtime.target import Target

_EVALUATED = ops.Constant | ops.Iota | ops.View | ops.Elementwise | ops.Reduce | ops.Concatenate
_MOST_EVALUATED = 1 << 24
"""The elements of all the values that are computed at compile time for one matrix."""
_ON_FLOAT_UNITS, _ON_HOST, _IN_TF32, _NARROW = 8, 32, 48, 96
"""How many multiplications of a dense product take as long as one of a sparse one."""
_GLANCE = 1 << 14
"""So many elements of a large constant tell that it is dense, as a model's weights are, without evaluating it."""
_SPARE_TERMS = 4
"""The search for infinities and NaNs takes as long as so many more terms."""


class _Sparse(NamedTuple):
    side: int
    """Which operand of the product it is."""
    columns: np.ndarray
    weights: np.ndarray
    """Both are [row, term]. A short row is filled up with some of its zeros."""


def _terms_that_pay(node: Node, target: Target) -> float:
    assert isinstance(node.op, ops.Dot)
    left = node.operands[0]
    is_tf32 = left.dtype == F32 and permits_tf32(node.op.precision, math.inf)
    on_gpu = _NARROW if left.dtype.itemsize < 4 else _IN_TF32 if is_tf32 else _ON_FLOAT_UNITS
    return left.shape[2] / (on_gpu if target.is_gpu else _ON_HOST) - _SPARE_TERMS


def _sparse(operand: Value, side: int, most_terms: float) -> _Sparse | None:
    source = Graph([], [operand])
    if sum(result.type.size for node in source.nodes for result in node.results) > _MOST_EVALUATED:
        return None
    constants = (node.op.array for node in source.nodes if isinstance(node.op, ops.Constant))
    if any(each.size >= _GLANCE and np.count_nonzero(each.flat[:_GLANCE]) > _GLANCE // 2 for each in constants):
        return None
    matrix = evaluate(source, [])[0][0].astype(F64 if operand.dtype == F64 else F32)
    matrix = matrix.T if side else matrix
    terms = max(np.count_nonzero(matrix, axis=1).max(), 1)
    if terms > most_terms or not np.isfinite(matrix).all():
        return None
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :terms]
    return _Sparse(side, columns.astype(I32), np.take_along_axis(matrix, columns, 1))


def _as_stored(table: Value) -> tuple[Value, Expr]:
    """The table as [major, depth, minor] in the order of its memory, if it has one; and its elements' positions."""
    (source, position), depth = as_view(table), table.shape[1]
    variable = axis_variables(table.shape)[1]
    minor = position.stride(variable) or 0
    if minor > 0 and source.type.size == table.type.size and source.type.size % (depth * minor) == 0:
        stored = movement.reshape(source, (source.type.size // (depth * minor), depth, minor))
        if position // minor % depth == variable.expr:
            return stored, position
    return table, identity_position(table.shape)


def _product(matrix: _Sparse, table: Value) -> Value:
    """[major, row, minor], from a table of [major, depth, minor]."""
    (major, depth, minor), (rows, terms) = table.shape, matrix.columns.shape
    shape, result = (major, rows, terms, minor), (major, rows, minor)
    columns, weights = (movement.broadcast(build.constant(each), shape, [1, 2]) for each in matrix[1:])
    met = movement.gather(table, shape, [columns], (depth,), lambda point, starts: [point[0], starts[0], point[3]])
    sums = build.reduce(Fn.ADD, build.apply(Fn.MUL, weights, build.convert(met, weights.dtype)), [2])

    def not_finite(value: Value, axis: int) -> Value:
        return build.reduce(Fn.ADD, build.convert(build.apply(Fn.NOT, build.is_finite(value)), I32), [axis])

    meets_a_zero = build.apply(Fn.LT, not_finite(met, 2), movement.broadcast(not_finite(table, 1), result, [0, 2]))
    return build.select(meets_a_zero, math.nan, sums)


def multiply_sparse_constants(graph: Graph, target: Target, tuning: Tuning, budget: MemoryBudget) -> Graph:
    def is_large(node: Node) -> bool:
        if not is_float_product(node):
            return False
        return node.operands[0].type.size * node.results[0].shape[2] >= tuning.smallest_sparse_product

    found: dict[Node, _Sparse] = {}
    for each in graph.all_graphs():
        products = list(filter(is_large, each.nodes))
        known = computable_from([], each, lambda node: isinstance(node.op, _EVALUATED)) if products else set()
        for node in products:
            most_terms = _terms_that_pay(node, target) if tuning.smallest_sparse_product else math.inf
            for side, operand in enumerate(node.operands):
                is_shared = operand in known and (operand.shape[0] == 1 or 0 not in varying_axes(operand))
                if is_shared and most_terms >= 1 and (matrix := _sparse(operand, side, most_terms)):
                    found[node] = matrix

    def multiplied(node: Node, matrix: _Sparse, new: Rebuilt) -> list[Value]:
        table = movement.transposed(new[node.operands[0]]) if matrix.side else new[node.operands[1]]
        (stored, position), (batch, depth, width), rows = _as_stored(table), table.shape, len(matrix.columns)
        member, row, column = axes(shape := (batch, rows, width))
        first, minor = (
            position.substitute(dict(zip(axis_variables(table.shape), (member, ZERO, column)))),
            stored.shape[2],
        )
        product = build.convert(_product(matrix, stored), node.results[0].dtype)
        result = movement.view(product, shape, [first // (depth * minor), row, first % minor])
        return [movement.transposed(result) if matrix.side else result]

    return simplify(replace_nodes(graph, found, multiplied), budget) if found else graph
