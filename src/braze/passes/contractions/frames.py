"""A frame sorts a family's digits into the batch, the rows and the columns of a sweep."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from braze.ir import build, movement
from braze.ir.expr import ZERO, Expr, Var, flatten, linearise, unflatten
from braze.ir.graph import Value
from braze.ir.indexing import axes, identity_position
from braze.ir.types import Shape
from braze.passes.contractions.families import End, Family, Transient

_FEWEST_COLUMNS = 32

Reducer = Callable[[Sequence[Value], Sequence[int]], Sequence[Value]]
"""Reduces an end's partial results along some axes."""


def _size(digits: Iterable[Var]) -> int:
    return math.prod(digit.extent for digit in digits)


@dataclass(frozen=True)
class Frame:
    """Each group of digits is in order, from its major one."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    parts: int = 1
    """Into which the columns are cut. They are the most major part of the batch."""

    @cached_property
    def shape(self) -> Shape:
        return self.parts * _size(self.batch), _size(self.rows), _size(self.columns) // self.parts

    def digits_at(self, member: Expr, row: Expr, column: Expr) -> dict[Var, Expr]:
        members = _size(self.batch)
        groups = self.batch, self.rows, self.columns
        flats = member % members, row, member // members * self.shape[2] + column
        return {digit: value for group, flat in zip(groups, flats) for digit, value in unflatten(flat, group).items()}

    def side(self, value: Value, position: Expr, shape: Shape | None = None) -> Value:
        """A side's elements in this frame. If `shape` has no columns, the first is taken."""
        shape = shape or self.shape
        member, row, column, *_ = *axes(shape), ZERO
        return build.view_at(value, shape, position.substitute(self.digits_at(member, row, column)))

    def transient_operands(self, transient: Transient, operands: Sequence[Value]) -> tuple[Value, Value]:
        """[batch, rows, depth] and [batch, depth, columns]."""
        (batch, rows, columns), depth = self.shape, operands[0].shape[2]
        outer, *free = transient.coordinates
        matrices = operands[0], movement.transposed(operands[1])
        own = int(self.rows[-1] in free[1].variables)

        def arranged(side: int, extent: int, is_left: bool) -> Value:
            member, along, term = axes(shape := (batch, extent, depth))
            digits = self.digits_at(member, *((along, ZERO) if is_left else (ZERO, along)))
            return movement.view(matrices[side], shape, [outer.substitute(digits), free[side].substitute(digits), term])

        return arranged(own, rows, True), movement.transposed(arranged(1 - own, columns, False))

    def right_operand(self, end: End, factor: Value) -> Value:
        """[batch, columns, width]."""
        member, column, across = axes(shape := (self.shape[0], self.shape[2], end.width))
        digits = self.digits_at(member, ZERO, column)
        outer, term = (end.coordinates[axis].substitute(digits) for axis in (0, *end.reduced_axes))
        return movement.view(factor, shape, [outer, term, across] if end.member_is_left else [outer, across, term])

    def leftover(self, end: End) -> list[Var]:
        """The digits outside the columns that an end reduces too."""
        return [digit for digit in self.batch + self.rows if digit in end.reduced_digits]

    def as_results(self, end: End, totals: Sequence[Value], reduce: Reducer) -> list[Value]:
        """From the sweep's [batch, rows] or [batch, rows, width], the end's own results."""
        shape, across = end.node.results[0].shape, Var("across", end.width if end.is_product else 1)
        digits, leftover = [Var("part", self.parts), *self.batch, *self.rows, across], self.leftover(end)
        if reduced := [0] * (self.parts > 1) + [digits.index(digit) for digit in leftover]:
            totals = reduce(
                [movement.reshape(total, tuple(each.extent for each in digits)) for total in totals], reduced
            )
        kept = [coordinate for axis, coordinate in enumerate(end.coordinates) if axis not in end.reduced_axes]
        if end.is_product:
            kept.insert(1 + end.member_is_left, across.expr)
        landing, flat = linearise(kept, shape), identity_position(shape)
        values = {digit: flat // landing.coefficient(digit) % digit.extent for digit in landing.variables}
        position = flatten([digit for digit in digits[1:] if digit not in leftover]).substitute(values)
        return [build.view_at(total, shape, position) for total in totals]

    def with_single_digits(self) -> "Frame":
        """With all but the largest digits of the rows and the columns in the batch, as bounds on the columns need."""
        return Frame(self.batch + self.rows[:-1] + self.columns[:-1], self.rows[-1:], self.columns[-1:])

    def only(self, digits: frozenset[Var]) -> "Frame":
        """Without the digits of the batch that are not among these."""
        return replace(self, batch=tuple(digit for digit in self.batch if digit in digits))

    def member_of(self, other: "Frame", member: Expr) -> Expr:
        """Where a member of another frame's batch is in this one's."""
        return flatten(self.batch).substitute(other.digits_at(member, ZERO, ZERO))


def frame_for(family: Family, end: End) -> Frame | None:
    """The columns are digits that the end reduces, and that every transient takes from one and the same operand."""
    sides = [each.variables for each in family.transients[0].coordinates[1:]]
    for transient in family.transients[1:]:
        own = [each.variables for each in transient.coordinates[1:]]
        pairings = ([side & other for side, other in zip(sides, order)] for order in (own, own[::-1]))
        sides = max(pairings, key=lambda pair: _size(pair[0]) * _size(pair[1]))
    reduced = end.reduced_digits
    fixed = reduced | end.coordinates[0].variables if end.is_product else frozenset()

    def frame(rows: frozenset[Var], columns: frozenset[Var]) -> Frame:
        by_size = sorted(family.digits, key=lambda digit: digit.extent)
        batch = tuple(digit for digit in family.digits if digit not in rows | columns)
        return Frame(batch, tuple(filter(rows.__contains__, by_size)), tuple(filter(columns.__contains__, by_size)))

    options = (frame(sides[own] - fixed, sides[1 - own] & reduced) for own in (0, 1))
    usable = (option for option in options if option.rows and option.shape[2] >= _FEWEST_COLUMNS)
    return max(usable, key=lambda option: option.shape[1] * option.shape[2], default=None)
