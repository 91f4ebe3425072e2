"""Layouts: which element of a region's axes each register of each work item holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.ir.expr import ZERO, Expr, Var, const, delinearise, linearise, minimum
from braze.ir.sizes import ceil_div
from braze.plan.schedules.schedule import Schedule, Split

_GENERIC_SIZE = 1 << 28  # a symbolic extent stands for every domain up to this size


@dataclass(frozen=True)
class Layout:
    coordinates: dict[Var, Expr] = field(default_factory=dict)
    """Always in bounds: a register past the end holds a repeat of some element."""
    excesses: tuple[Expr, ...] = ()
    """One of these is positive in each such register."""

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(expr.variables for expr in (*self.coordinates.values(), *self.excesses)))

    def __or__(self, other: Layout) -> Layout:
        return Layout(self.coordinates | other.coordinates, self.excesses + other.excesses)


@dataclass(frozen=True)
class Digits:
    """The variables of one split, other than its loop counter."""

    split: Split
    group: Expr
    unrolled: Expr
    item: Expr
    lane: Expr
    item_stride: int
    """The distance between items that are neighbours along this split."""
    last_vector: Expr | None = None
    """The number of the last vector, if the extent is symbolic."""

    @property
    def registers(self) -> frozenset[Var]:
        return self.unrolled.variables | self.lane.variables

    @property
    def turns(self) -> Expr:
        """How often this group goes round the split's loop."""
        split = self.split
        if split.tiles % split.loop == 0 or self.last_vector:
            return const(split.loop)
        return minimum(const(split.loop), split.tiles - self.group * split.loop)

    @property
    def stretches(self) -> list[tuple[int, Expr]]:
        """The first turn and the length of each part of the loop. A ragged last turn stands apart with its masks."""
        split = self.split
        if split.groups == 1 and split.loop > 3 and split.extent % split.tile:
            return [(0, const(split.loop - 1)), (split.loop - 1, const(1))]
        return [(0, self.turns)]

    def tile_start(self, counter: Expr) -> Expr:
        return (self.group * self.split.loop + counter) * self.split.tile

    @property
    def vector_offset(self) -> Expr:
        """Where in the tile a register's vector starts."""
        return (self.unrolled * self.split.items + self.item) * self.split.lanes

    def layout(self, counter: Expr) -> Layout:
        return place(self.split, self.tile_start(counter) + self.vector_offset, self.lane, self.last_vector)


def skewed(digits: Digits, outer: Layout, body: Layout | None) -> Layout:
    """The layout of a skewed split's vectors, or without a `body`, of the elements that they leave over."""
    split, (axis,) = digits.split, digits.split.axes
    assert split.skew
    skew, last = split.skew.substitute(outer.coordinates), axis.extent - split.extent - 1
    if body:
        return Layout({axis: body.coordinates[axis] + skew}, body.excesses)
    coordinate = (skew + split.extent + minimum(digits.item, const(last))) % axis.extent
    return Layout({axis: coordinate}, (digits.item - last, digits.group))


def place(split: Split, start: Expr, lane: Expr, last_vector: Expr | None = None) -> Layout:
    """The layout in which a vector holds the elements of `split` from `start` on."""
    lanes, extent = lane.high + 1, split.extent
    excesses: tuple[Expr, ...] = ()
    if last_vector or (extent % split.tile and extent % lanes == 0):
        last = last_vector or const(extent // lanes - 1)
        start, excesses = minimum(start // lanes, last) * lanes, (start // lanes - last,)
    elif extent % split.tile:  # the last vector steps back, and its lanes that were covered already are masked
        stepped_back = minimum(start, const(extent - lanes))
        start, excesses = stepped_back, (start - stepped_back - lane,)
    shape = [axis.extent for axis in split.axes]
    if split.row_padding:  # the same happens in each row
        *major, vector = delinearise(start // lanes, [*shape[:-1], ceil_div(shape[-1], lanes)])
        stepped_back = minimum(vector * lanes, const(shape[-1] - lanes))
        excesses += (vector * lanes - stepped_back - lane,)
        return Layout(dict(zip(split.axes, [*major, stepped_back + lane])), excesses)
    return Layout(dict(zip(split.axes, delinearise(start + lane, shape))), excesses)


def generic_groups(builder: TileBuilder, schedule: Schedule) -> tuple[int, tuple[Var, int]] | None:
    """If the outermost extent can be symbolic: the most groups, and a symbol for the last vector with its value."""
    major = schedule.outer[0]
    if not major.axes or major.loop > 1 or schedule.inner.groups > 1 or schedule.transposition:
        return None
    if major.extent % major.lanes:  # a last vector that steps back has no number
        return None
    others = math.prod(split.extent for split in schedule.splits) // major.axes[0].extent
    if others * major.axes[0].extent > _GENERIC_SIZE:
        return None
    most = _GENERIC_SIZE // others * (major.extent // major.axes[0].extent)
    symbol = builder.variable(ir.SYMBOL, most // major.lanes)
    return schedule.groups // major.groups * ceil_div(most, major.tile), (symbol, major.extent // major.lanes - 1)


class Grid:
    """The digits that the groups and items of a region, and their registers, stand for."""

    def __init__(
        self, builder: TileBuilder, schedule: Schedule, group: Expr, item: Expr, last_vector: Expr | None = None
    ) -> None:
        self.group, self.item = group, item
        splits = [schedule.inner, *schedule.outer]
        groups = [split.groups for split in splits]
        if last_vector:
            groups[1] = (group.high + 1) // math.prod(groups[2:])
        if schedule.clustered:  # the groups of a cluster have consecutive numbers
            group = linearise([group % groups[0], group // groups[0]], [groups[0], math.prod(groups[1:])])
        self.outer_group = group % math.prod(groups[1:])
        coordinates = delinearise(group, groups)

        order = [*range(1, len(splits)), 0] if schedule.inner_is_minor else list(range(len(splits)))
        digits: dict[int, Digits] = {}
        stride, lane_level = 1, ir.LANE
        for index in reversed(order):
            split = splits[index]
            unrolled, lane = builder.variable(ir.UNROLLED, split.unroll), builder.variable(lane_level, split.lanes)
            symbol = last_vector if index == 1 else None
            own = item // stride % split.items
            digits[index] = Digits(split, coordinates[index], unrolled.expr, own, lane.expr, stride, symbol)
            stride *= split.items
            lane_level = ir.UNROLLED if split.lanes > 1 else lane_level  # only one split can be a vector
        self.inner, *self.outer = (digits[index] for index in range(len(splits)))


def owner_layout(builder: TileBuilder, grid: Grid, counters: Sequence[Expr], items: int) -> tuple[Layout, Expr, Expr]:
    """The layout that deals the outer tile out element by element, and positions in that tile: usual, and its own."""
    sides = [digits.split.tile for digits in grid.outer]
    last = math.prod(sides) - 1
    own = builder.variable(ir.UNROLLED, ceil_div(last + 1, items)).expr * items + grid.item % items
    layout = Layout({}, (own - last,))
    for digits, counter, offset in zip(grid.outer, counters, delinearise(minimum(own, const(last)), sides)):
        last_element = digits.last_vector and (digits.last_vector + 1) * digits.split.lanes - 1
        layout |= place(digits.split, digits.tile_start(counter) + offset, ZERO, last_element)
    usual = linearise([digits.vector_offset + digits.lane for digits in grid.outer], sides)
    return layout, usual, minimum(own, const(last))


def transposed_layouts(builder: TileBuilder, grid: Grid, schedule: Schedule) -> list[tuple[Layout, Expr]]:
    """The layout along the tile's rows and the one down its columns, each with its positions in scratch.

    The last excess of each is positive past the end of the tile.
    """
    assert schedule.transposition
    rest, rows, columns = grid.outer
    found = []
    for major, minor, lanes in (
        (rows, columns, schedule.transposition.lanes),
        (columns, rows, schedule.transposition.other_lanes),
    ):
        last = rows.split.tile * columns.split.tile // lanes - 1
        lane = builder.variable(ir.LANE, lanes).expr
        vector = builder.variable(ir.UNROLLED, ceil_div(last + 1, schedule.items)).expr * schedule.items + grid.item
        start = minimum(vector, const(last)) * lanes
        across, along = start // minor.split.tile, start % minor.split.tile
        layout = rest.layout(ZERO) | place(major.split, major.group * major.split.tile + across, ZERO)
        layout |= place(minor.split, minor.group * minor.split.tile + along, lane)
        layout |= Layout({}, (vector - last,))
        row, column = (across, along + lane) if major is rows else (along + lane, across)
        found.append((layout, row * (columns.split.tile | 1) + column))  # an odd pitch spreads the banks
    return found
