"""Layouts: which element of a region's axes each register of each thread holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.ir.expr import ZERO, Expr, Var, const, delinearise, linearise, minimum
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div
from braze.ir.types import Shape
from braze.plan.schedules.schedule import Schedule, Split

_GENERIC_SIZE = 1 << 28  # a symbolic extent stands for every domain up to this size


@dataclass(frozen=True)
class Layout:
    coordinates: dict[Var, Expr] = field(default_factory=dict)
    """Always in bounds: a register past the end holds a repeat of some element."""
    excesses: tuple[Expr, ...] = ()
    """One of these is positive in each such register."""

    @staticmethod
    def at(shape: Shape, *coordinates: Expr) -> Layout:
        """Over the axes of an array of this shape."""
        return Layout(dict(zip(axis_variables(shape), coordinates, strict=True)))

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(expr.variables for expr in (*self.coordinates.values(), *self.excesses)))

    def __or__(self, other: Layout) -> Layout:
        return Layout(self.coordinates | other.coordinates, self.excesses + other.excesses)


@dataclass(frozen=True)
class Digits:
    """The variables of one split, other than its loop counter."""

    split: Split
    block: Expr
    unrolled: Expr
    thread: Expr
    element: Expr
    thread_stride: int
    """The distance between threads that are neighbours along this split."""
    last_vector: Expr | None = None
    """The number of the last vector, if the extent is symbolic."""

    @property
    def registers(self) -> frozenset[Var]:
        return self.unrolled.variables | self.element.variables

    @property
    def iterations(self) -> Expr:
        """How often this block goes round the split's loop."""
        split = self.split
        if split.tiles % split.loop == 0 or self.last_vector:
            return const(split.loop)
        return minimum(const(split.loop), split.tiles - self.block * split.loop)

    @property
    def stretches(self) -> list[tuple[int, Expr]]:
        """The first iteration and the length of each part of the loop. A ragged last iteration stands apart with its
        masks.
        """
        split = self.split
        if split.blocks == 1 and split.loop > 3 and split.extent % split.tile:
            return [(0, const(split.loop - 1)), (split.loop - 1, const(1))]
        return [(0, self.iterations)]

    def tile_start(self, counter: Expr) -> Expr:
        return (self.block * self.split.loop + counter) * self.split.tile

    @property
    def vector_offset(self) -> Expr:
        """Where in the tile a register's vector starts."""
        return (self.unrolled * self.split.threads + self.thread) * self.split.width

    def layout(self, counter: Expr) -> Layout:
        return place(self.split, self.tile_start(counter) + self.vector_offset, self.element, self.last_vector)


def peeled(digits: Digits, outer: Layout, body: Layout | None) -> Layout:
    """The layout of a peeled split's vectors, or without a `body`, of the elements that they leave over."""
    split, (axis,) = digits.split, digits.split.axes
    assert split.peel
    peel, last = split.peel.substitute(outer.coordinates), axis.extent - split.extent - 1
    if body:
        return Layout({axis: body.coordinates[axis] + peel}, body.excesses)
    coordinate = (peel + split.extent + minimum(digits.thread, const(last))) % axis.extent
    return Layout({axis: coordinate}, (digits.thread - last, digits.block))


def place(split: Split, start: Expr, element: Expr, last_vector: Expr | None = None) -> Layout:
    """The layout in which a vector holds the elements of `split` from `start` on."""
    width, extent = element.high + 1, split.extent
    excesses: tuple[Expr, ...] = ()
    if last_vector or (extent % split.tile and extent % width == 0):
        last = last_vector or const(extent // width - 1)
        start, excesses = minimum(start // width, last) * width, (start // width - last,)
    elif extent % split.tile:  # the last vector steps back, and its elements that were covered already are masked
        stepped_back = minimum(start, const(extent - width))
        start, excesses = stepped_back, (start - stepped_back - element,)
    shape = [axis.extent for axis in split.axes]
    if split.row_padding:  # the same happens in each row
        *major, vector = delinearise(start // width, [*shape[:-1], ceil_div(shape[-1], width)])
        stepped_back = minimum(vector * width, const(shape[-1] - width))
        excesses += (vector * width - stepped_back - element,)
        return Layout(dict(zip(split.axes, [*major, stepped_back + element])), excesses)
    return Layout(dict(zip(split.axes, delinearise(start + element, shape))), excesses)


def generic_blocks(builder: TileBuilder, schedule: Schedule) -> tuple[int, tuple[Var, int]] | None:
    """If the outermost extent can be symbolic: the most blocks, and a symbol for the last vector with its value."""
    major = schedule.outer[0]
    if not major.axes or major.loop > 1 or schedule.inner.blocks > 1 or schedule.transposition:
        return None
    if major.extent % major.width:  # a last vector that steps back has no number
        return None
    others = math.prod(split.extent for split in schedule.splits) // major.axes[0].extent
    if others * major.axes[0].extent > _GENERIC_SIZE:
        return None
    most = _GENERIC_SIZE // others * (major.extent // major.axes[0].extent)
    symbol = builder.variable(ir.SYMBOL, most // major.width)
    return schedule.blocks // major.blocks * ceil_div(most, major.tile), (symbol, major.extent // major.width - 1)


class Grid:
    """The digits that the blocks and threads of a region, and their registers, stand for."""

    def __init__(
        self, builder: TileBuilder, schedule: Schedule, block: Expr, thread: Expr, last_vector: Expr | None = None
    ) -> None:
        self.block, self.thread = block, thread
        splits = [schedule.inner, *schedule.outer]
        coordinates = schedule.block_digits(block)
        self.outer_block = block // schedule.inner.blocks if schedule.clustered else block
        if not last_vector:
            self.outer_block %= schedule.outer_blocks
        order = [*range(1, len(splits)), 0] if schedule.inner_is_minor else list(range(len(splits)))
        digits: dict[int, Digits] = {}
        stride, vector_level = 1, ir.VECTOR
        for index in reversed(order):
            split = splits[index]
            unrolled, element = builder.variable(ir.UNROLLED, split.unroll), builder.variable(vector_level, split.width)
            symbol = last_vector if index == 1 else None
            own = thread // stride % split.threads
            digits[index] = Digits(split, coordinates[index], unrolled.expr, own, element.expr, stride, symbol)
            stride *= split.threads
            vector_level = ir.UNROLLED if split.width > 1 else vector_level  # only one split can be a vector
        self.inner, *self.outer = (digits[index] for index in range(len(splits)))


def owner_layout(builder: TileBuilder, grid: Grid, counters: Sequence[Expr], threads: int) -> tuple[Layout, Expr, Expr]:
    """The layout that deals the outer tile out element by element, and positions in that tile: usual, and its own."""
    sides = [digits.split.tile for digits in grid.outer]
    last = math.prod(sides) - 1
    own = builder.variable(ir.UNROLLED, ceil_div(last + 1, threads)).expr * threads + grid.thread % threads
    layout = Layout({}, (own - last,))
    for digits, counter, offset in zip(grid.outer, counters, delinearise(minimum(own, const(last)), sides)):
        last_element = digits.last_vector and (digits.last_vector + 1) * digits.split.width - 1
        layout |= place(digits.split, digits.tile_start(counter) + offset, ZERO, last_element)
    usual = linearise([digits.vector_offset + digits.element for digits in grid.outer], sides)
    return layout, usual, minimum(own, const(last))


def transposed_layouts(builder: TileBuilder, grid: Grid, schedule: Schedule) -> list[tuple[Layout, Expr]]:
    """The layout along the tile's rows and the one down its columns, each with its positions in shared memory.

    The last excess of each is positive past the end of the tile.
    """
    assert schedule.transposition
    rest, rows, columns = grid.outer
    found = []
    for major, minor, width in (
        (rows, columns, schedule.transposition.width),
        (columns, rows, schedule.transposition.other_width),
    ):
        last = rows.split.tile * columns.split.tile // width - 1
        element = builder.variable(ir.VECTOR, width).expr
        vector = (
            builder.variable(ir.UNROLLED, ceil_div(last + 1, schedule.threads)).expr * schedule.threads + grid.thread
        )
        start = minimum(vector, const(last)) * width
        across, along = start // minor.split.tile, start % minor.split.tile
        layout = rest.layout(ZERO) | place(major.split, major.block * major.split.tile + across, ZERO)
        layout |= place(minor.split, minor.block * minor.split.tile + along, element)
        layout |= Layout({}, (vector - last,))
        row, column = (across, along + element) if major is rows else (along + element, across)
        found.append((layout, row * (columns.split.tile | 1) + column))  # an odd pitch spreads the banks
    return found
