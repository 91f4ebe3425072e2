"""Turns a large product with a one-hot matrix into a gather or a scatter, so that the matrix is never made.

    one_hot(i) @ w        =>      w[i]
    one_hot(i).T @ x      =>      zeros.at[i].add(x)
    diag(d) @ x           =>      d[:, None] * x

A result is still NaN where a zero of the matrix would have met an infinity or a NaN. A product repeats bit for bit, so
the scatter adds in a fixed order.
"""

import math
from typing import NamedTuple

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value
from braze.ir.indexing import IndexMap, axes, axis_variables
from braze.ir.types import F32, F64, I32, DType, is_integer
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import as_expression, as_view, equated_indices, function_of, is_float_product, number
from braze.passes.replacement import find_nodes, replace_nodes
from braze.passes.rows.sorted_scatter import by_runs
from braze.passes.simplification.simplify import simplify
from braze.runtime.target import Target

_SUMMED_AXES = 2, 1


class _OneHot(NamedTuple):
    side: int
    """Which operand of the product it is."""
    class_axis: int
    """The axis of the operand as the product has it."""
    indices: Value
    position: Expr
    """Where `indices` has the class of an element, which is the same all along the class axis."""

    @property
    def is_gather(self) -> bool:
        return self.class_axis == _SUMMED_AXES[self.side]


def _comparison(value: Value) -> tuple[Value, Expr] | None:
    """The test for equality whose answers `value` holds as ones and zeros, and the positions of those."""
    value, position = as_view(value)
    while isinstance(value.op, ops.View | ops.Elementwise) and function_of(value) is not Fn.EQ:
        is_choice = function_of(value) is Fn.SELECT and list(map(number, value.operands[1:])) == [1, 0]
        if isinstance(value.op, ops.View):
            position = value.op.map.at(position)
        elif not is_choice and function_of(value) is not Fn.CONVERT:
            return None
        value = value.operands[0]
    return (value, position) if function_of(value) is Fn.EQ else None


def _one_hot(operand: Value, side: int) -> _OneHot | None:
    if not (found := _comparison(operand)) or not is_integer(found[0].operands[0].dtype):
        return None
    (test, position), variables = found, axis_variables(operand.shape)
    for classes, indices in test.operands, test.operands[::-1]:
        if (numbers := as_expression(classes)) is None:
            continue
        source, place = as_view(indices)
        numbers, place = (IndexMap(test.shape, each).at(position) for each in (numbers, place))
        for axis in 1, 2:
            if numbers == variables[axis].expr and variables[axis] not in place.variables:
                return _OneHot(side, axis, source, place)
    return None


class _Diagonal(NamedTuple):
    side: int
    entries: Value
    position: Expr
    """Where `entries` has an element of the diagonal, for a batch of columns."""


def _diagonal(operand: Value, side: int) -> _Diagonal | None:
    (matrix, position), (batch, order, columns) = as_view(operand), operand.shape
    equated = {IndexMap(matrix.shape, each).at(position) for each in equated_indices(matrix)}
    if order != columns or equated != set(axes(operand.shape)[1:]):
        return None
    member, row, _ = axes((batch, order, 1))
    on_diagonal = linearise([member, row, row], operand.shape)
    return _Diagonal(side, matrix.operands[1], IndexMap(operand.shape, position).at(on_diagonal))


def _meets_a_zero(table: Value, owners: Value, wanted: Value) -> Value:
    """For each result, whether its column of `table` is not finite in a row whose owner is not the `wanted` one."""
    (batch, _, columns), is_finite, tests = table.shape, build.is_finite(table), []
    for fn, order in (Fn.MIN, 1), (Fn.MAX, -1):
        spoilers = build.select(is_finite, int(build.identity(fn, I32)), movement.spread(owners, table.shape))
        furthest = movement.reshape(build.reduce(fn, spoilers, [1]), (batch, 1, columns))
        tests.append(movement.combine(Fn.LT, *(furthest, wanted)[::order]))
    return build.apply(Fn.OR, *tests)


def _row_at_start(point: list[Expr], starts: list[Expr]) -> list[Expr]:
    return [point[0], starts[0], point[2]]


def _scattered(table: Value, chosen: Value, classes: int, target: Target, tuning: Tuning) -> Value:
    """On `host` the terms are added one after another, so they take a wider type."""
    wide = F32 if target.is_gpu and table.dtype != F64 else F64
    zeros = build.full((table.shape[0], classes, table.shape[2]), 0, wide)
    rows, mask = (movement.spread(each, table.shape) for each in (chosen, build.apply(Fn.LE, 0, chosen)))
    adding = build.combiner(Fn.ADD, wide)
    (sums,) = movement.scatter(
        [zeros], [build.convert(table, wide)], [rows], (classes,), _row_at_start, mask=mask, combiner=adding
    )
    assert isinstance(sums.op, ops.Scatter)
    return by_runs(sums.op, sums.operands, target, tuning) if target.is_gpu else sums


def _product(chosen: Value, classes: int, table: Value, dtype: DType, sums: Value | None) -> Value:
    """`chosen` has a class or -1 for each row. `sums` is the result of a scatter, and None for a gather."""
    numbers = build.iota((1, classes, 1), axes((1, classes, 1))[1], I32)
    if sums:
        return movement.combine(Fn.SELECT, _meets_a_zero(table, chosen, numbers), math.nan, build.convert(sums, dtype))
    shape = (*chosen.shape[:2], table.shape[2])
    rows = movement.gather(table, shape, [movement.spread(chosen, shape)], (classes,), _row_at_start)
    rows = movement.combine(Fn.SELECT, build.apply(Fn.LE, 0, chosen), build.convert(rows, dtype), 0)
    return build.select(_meets_a_zero(table, numbers, chosen), math.nan, build.apply(Fn.ADD, rows, 0))


def _scaled(table: Value, entries: Value, position: Expr, dtype: DType) -> Value:
    """The product of a diagonal matrix and `table`."""
    shape, wide = (*table.shape[:2], 1), F64 if F64 in (dtype, table.dtype) else F32
    factors = (build.convert(each, wide) for each in (build.view_at(entries, shape, position), table))
    rows, numbers = build.apply(Fn.ADD, movement.combine(Fn.MUL, *factors), 0), build.iota(shape, axes(shape)[1], I32)
    return build.select(_meets_a_zero(table, numbers, numbers), math.nan, build.convert(rows, dtype))


def _chosen(found: _OneHot, operand: Value, indices: Value) -> tuple[Value, int]:
    """The classes as a batch of columns, with -1 for any that is out of range; and how many classes there are."""
    along = found.class_axis
    batch, rows, classes = operand.shape[0], operand.shape[3 - along], operand.shape[along]
    shape, variables = (batch, rows, 1), axis_variables(operand.shape)
    point = dict(zip((variables[0], variables[3 - along], variables[along]), (*axes(shape)[:2], ZERO)))
    given = movement.as_start(build.view_at(indices, shape, found.position.substitute(point)))
    is_valid = build.apply(Fn.AND, build.apply(Fn.LE, 0, given), build.apply(Fn.LT, given, classes))
    return build.select(is_valid, build.convert(given, I32), -1), classes


def index_one_hot_products(graph: Graph, target: Target, tuning: Tuning, budget: MemoryBudget) -> Graph:
    def find(node: Node) -> _OneHot | _Diagonal | None:
        if not is_float_product(node):
            return None
        for side, operand in enumerate(node.operands):
            is_large = operand.type.size >= tuning.smallest_one_hot and operand.dtype.itemsize > 1
            is_large &= min(operand.shape[1:]) >= tuning.fewest_classes
            if is_large and (found := _one_hot(operand, side) or _diagonal(operand, side)):
                stores_sums = isinstance(found, _OneHot) and not found.is_gather
                return found if budget.take(stores_sums * node.results[0].type.size * F64.itemsize) else None
        return None

    def indexed(node: Node, found: _OneHot | _Diagonal, new: Rebuilt) -> list[Value]:
        table = movement.transposed(new[node.operands[0]]) if found.side else new[node.operands[1]]
        if isinstance(found, _Diagonal):
            result = _scaled(table, new[found.entries], found.position, node.results[0].dtype)
        else:
            chosen, classes = _chosen(found, node.operands[found.side], new[found.indices])
            sums = None if found.is_gather else _scattered(table, chosen, classes, target, tuning)
            result = _product(chosen, classes, table, node.results[0].dtype, sums)
        return [movement.transposed(result) if found.side else result]

    found = find_nodes(graph, find)
    return simplify(replace_nodes(graph, found, indexed), budget) if found else graph
