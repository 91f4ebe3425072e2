"""Scatters that write one box for each batch index, so that an element can find its only update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, weighted_sum
from braze.ir.functions import Fn
from braze.ir.graph import Node, Value
from braze.ir.indexing import axes, axis_variables, start_variables
from braze.ir.types import Shape, limits, row_major_strides
from braze.passes.patterns import varying_axes


@dataclass
class Placement:
    """Along one axis of the base, an update lands at `offset`, plus its own coordinate, plus a start."""

    offset: int
    update_axis: int | None = None
    start: int | None = None


def placements(node: Node) -> list[Placement] | None:
    """A placement for each axis of the base, if the Scatter has that form and each box has one set of starts."""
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
            first = build.convert(build.clamp(start, 0, last), index.dtype)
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


def slice_size(node: Node, places: Sequence[Placement]) -> int:
    """The elements of a Scatter's base for each index of the batch, whose axes lead or have their own starts."""
    assert isinstance(node.op, ops.Scatter)
    _, (update, *_), (_, *starts) = node.op.partition(node.operands)
    own_starts = set().union(*map(varying_axes, starts))
    size = 1
    for place, extent in zip(places, node.results[0].shape):
        whole = place.update_axis is not None and update.shape[place.update_axis] == extent
        if not (whole and (size == 1 or place.update_axis in own_starts)):
            size *= extent
    return size


def along_a_diagonal(node: Node) -> tuple[list[Placement], list[Expr]] | None:
    """The placements of a Scatter without starts, once its coordinates that are no plain offsets are made starts.

    Those coordinates are returned too. The update of a diagonal has one, since its row decides its column.
    """
    op, shape = node.op, node.results[0].shape
    assert isinstance(op, ops.Scatter)
    coordinates = None if op.map.starts else _coordinates(op.map.position, shape)
    if coordinates is None:
        return None
    unplaced = {
        variable.expr: axis for axis, variable in enumerate(axis_variables(op.map.shape)) if variable.extent > 1
    }
    places: list[Placement] = []
    starts: list[Expr] = []
    for coordinate in coordinates:
        axis = unplaced.pop(coordinate - coordinate.constant, None)
        if axis is not None or not coordinate.terms:
            places.append(Placement(coordinate.constant, axis))
        else:
            places.append(Placement(0, start=len(starts)))
            starts.append(coordinate)
    return None if unplaced else (places, starts)


def _coordinates(position: Expr, shape: Shape) -> list[Expr] | None:
    """Splits a position into sums of its own terms. Unlike `delinearise`, it may share a term among several axes."""
    for rounded in (int, round):
        found, rest = [], position
        for stride in row_major_strides(shape):
            whole = weighted_sum((atom.expr, rounded(Fraction(factor, stride))) for atom, factor in rest.terms)
            found.append(whole + (rest - whole * stride).low // stride)
            rest -= found[-1] * stride
        if all(coordinate.low >= 0 and coordinate.high < extent for coordinate, extent in zip(found, shape)):
            return found
    return None


def select_diagonal(node: Node, places: list[Placement], coordinates: Sequence[Expr]) -> list[Value]:
    """`as_select`, for what `along_a_diagonal` has found."""
    op, shape = node.op, node.results[0].shape
    assert isinstance(op, ops.Scatter)
    extents = tuple(extent for place, extent in zip(places, shape) if place.start is not None)
    starts = [build.iota(op.map.shape, coordinate) for coordinate in coordinates]
    return as_select(Node(replace(op, map=replace(op.map, starts=extents)), (*node.operands, *starts)), places)


def _updated(op: ops.Scatter, bases: Sequence[Value], news: Sequence[Value], tests: Sequence[Value]) -> list[Value]:
    hit = build.apply_in_turn(Fn.AND, tests)
    if op.combiner:
        news = build.map_scalars(op.combiner, [*bases, *news])
    return [build.select(hit, new, base) for new, base in zip(news, bases)]
