"""Scatters that write one box for each batch index, so that an element can find its only update."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import Fn
from braze.ir.graph import Node, Value
from braze.ir.indexing import axes, axis_variables, identity_position, start_variables
from braze.ir.types import limits, row_major_strides
from braze.passes.patterns import varying_axes


@dataclass
class Placement:
    """Along one axis of the base, an update lands at `offset`, plus its own coordinate, plus a start."""

    offset: int
    update_axis: int | None = None
    start: int | None = None


def placements(node: Node) -> list[Placement] | None:
    """One for each axis of the base, if the Scatter has that form and its starts are the same throughout a box."""
    op, shape = node.op, node.results[0].shape
    assert isinstance(op, ops.Scatter)
    position = op.map.position
    if not position.is_affine or position.constant < 0:
        return None
    found = [Placement(int(offset)) for offset in np.unravel_index(position.constant, shape)]
    by_stride = {stride: place for stride, place, n in zip(row_major_strides(shape), found, shape) if n > 1}
    for attribute, variables in (
        ("update_axis", axis_variables(op.map.shape)),
        ("start", start_variables(op.map.starts)),
    ):
        for index, variable in enumerate(variables):
            if variable.extent > 1:
                place = by_stride.get(position.coefficient(variable))
                if place is None or getattr(place, attribute) is not None:
                    return None
                setattr(place, attribute, index)
    for place, extent in zip(found, shape):
        width = 1 if place.update_axis is None else op.map.shape[place.update_axis]
        if place.offset + width + (0 if place.start is None else op.map.starts[place.start] - 1) > extent:
            return None
    batch = {place.update_axis for place in found if place.start is None}
    _, _, (_, *starts) = op.partition(node.operands)
    return found if all(varying_axes(start) <= batch for start in starts) else None


def as_select(node: Node, places: list[Placement], spread: Sequence[Value] = ()) -> list[Value]:
    """The results of a Scatter, with each element reading its own update, if it has one.

    If the updates are known in the shape of the bases, they are `spread`.
    """
    op, shape = node.op, node.results[0].shape
    assert isinstance(op, ops.Scatter)
    bases, updates, (mask, *starts) = op.partition(node.operands)
    batch_point = [ZERO] * len(op.map.shape)
    for place, coordinate in zip(places, axes(shape)):
        if place.start is None and place.update_axis is not None:
            batch_point[place.update_axis] = (coordinate - place.offset) % op.map.shape[place.update_axis]

    tests, within_box = [], {}
    for place, coordinate, extent in zip(places, axes(shape), shape):
        width = 1 if place.update_axis is None else op.map.shape[place.update_axis]
        index = build.iota(shape, coordinate - place.offset, build.index_type(extent))
        if place.start is None:
            first = build.full(shape, 0, index.dtype)
        else:
            start = movement.view(starts[place.start], shape, batch_point)
            last = min(op.map.starts[place.start] - 1, limits(start.dtype)[1])
            start = build.apply(Fn.MIN, build.apply(Fn.MAX, start, 0), last)
            first = build.convert(start, index.dtype)
        within = build.apply(Fn.SUB, index, first)
        if place.start is not None and place.update_axis is not None:
            within_box[place.update_axis] = within
        if width == 1:
            tests.append(build.apply(Fn.EQ, index, first))
        else:
            tests += [build.apply(Fn.LE, 0, within), build.apply(Fn.LT, within, width)]

    def point(_: list[Expr], offsets: list[Expr]) -> list[Expr]:
        read = dict(zip(within_box, offsets))
        return [read.get(axis, coordinate) for axis, coordinate in enumerate(batch_point)]

    widths = tuple(op.map.shape[axis] for axis in within_box)
    hit, *news = [movement.gather(value, shape, [*within_box.values()], widths, point) for value in (mask, *updates)]
    return _updated(op, bases, spread or news, [hit, *tests])


def is_diagonal(node: Node) -> bool:
    """Whether a Scatter updates the whole diagonal of a square matrix, as the gradient of `diag` does."""
    assert isinstance(node.op, ops.Scatter)
    shape, position = node.results[0].shape, node.op.map.position
    if len(shape) != 2 or shape[0] != shape[1] or node.op.map.starts or math.prod(node.op.map.shape) != shape[0]:
        return False
    return position == identity_position(node.op.map.shape) * (shape[0] + 1)


def select_diagonal(node: Node) -> list[Value]:
    op, shape = node.op, node.results[0].shape
    assert isinstance(op, ops.Scatter)
    bases, updates, (mask,) = op.partition(node.operands)
    row, column = axes(shape)
    hit, *news = [build.view_at(value, shape, row) for value in (mask, *updates)]
    return _updated(op, bases, news, [hit, build.apply(Fn.EQ, build.iota(shape, row - column), 0)])


def _updated(op: ops.Scatter, bases: Sequence[Value], news: Sequence[Value], tests: Sequence[Value]) -> list[Value]:
    hit = functools.reduce(lambda left, right: build.apply(Fn.AND, left, right), tests)
    if op.combiner:
        news = build.map_scalars(op.combiner, [*bases, *news])
    return [build.select(hit, new, base) for new, base in zip(news, bases)]
