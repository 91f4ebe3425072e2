"""A frame sorts a family's digits into the batch, the rows and the columns of a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from braze.ir import build, movement
from braze.ir.expr import ZERO, Expr, Var, delinearise, linearise
from braze.ir.graph import Value
from braze.ir.indexing import axes, identity_position
from braze.ir.types import Shape
from braze.passes.contractions.families import End, Family, Transient

_FEWEST_COLUMNS = 32


def _size(digits: Iterable[Var]) -> int:
    size = 1
    for digit in digits:
        size *= digit.extent
    return size


def _flat(digits: Sequence[Var]) -> Expr:
    return linearise([digit.expr for digit in digits], [digit.extent for digit in digits])


def _variables(coordinates: Iterable[Expr]) -> frozenset[Var]:
    return frozenset().union(*(coordinate.variables for coordinate in coordinates))


@dataclass(frozen=True)
class Frame:
    """Each group of digits is in order, from its major one."""

    summed: tuple[Var, ...]
    """The major part of the batch, over which the sweep's results are then reduced."""
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    parts: int = 1
    """Into which the columns are cut. They are the most major part of the batch."""

    @cached_property
    def shape(self) -> Shape:
        return self.parts * _size(self.summed + self.batch), _size(self.rows), _size(self.columns) // self.parts

    def digits_at(self, member: Expr, row: Expr, column: Expr) -> dict[Var, Expr]:
        members = _size(self.summed + self.batch)
        groups = self.summed + self.batch, self.rows, self.columns
        flats = member % members, row, member // members * self.shape[2] + column
        return {
            digit: value
            for group, flat in zip(groups, flats)
            for digit, value in zip(group, delinearise(flat, [digit.extent for digit in group]))
        }

    def side(self, value: Value, position: Expr, shape: Shape | None = None) -> Value:
        """A side's elements in this frame. If `shape` has no columns, the first is taken."""
        shape = shape or self.shape
        member, row, column, *_ = *axes(shape), ZERO
        return build.view_at(value, shape, position.substitute(self.digits_at(member, row, column)))

    def transient_operands(self, transient: Transient, operands: Sequence[Value]) -> tuple[Value, Value]:
        """[batch, rows, depth] and [batch, depth, columns]."""
        (batch, rows, columns), depth = self.shape, operands[0].shape[2]
        outer, *free = transient.coordinates
        matrices = operands[0], movement.transpose(operands[1], (0, 2, 1))
        own = int(self.rows[-1] in free[1].variables)

        def arranged(side: int, extent: int, is_left: bool) -> Value:
            member, along, term = axes(shape := (batch, extent, depth))
            digits = self.digits_at(member, *((along, ZERO) if is_left else (ZERO, along)))
            return movement.view(matrices[side], shape, [outer.substitute(digits), free[side].substitute(digits), term])

        return arranged(own, rows, True), movement.transpose(arranged(1 - own, columns, False), (0, 2, 1))

    def right_operand(self, end: End, factor: Value) -> Value:
        """[batch, columns, width]."""
        member, column, across = axes(shape := (self.shape[0], self.shape[2], end.width))
        digits = self.digits_at(member, ZERO, column)
        outer, term = (end.coordinates[axis].substitute(digits) for axis in (0, *end.reduced_axes))
        return movement.view(factor, shape, [outer, term, across] if end.member_is_left else [outer, across, term])

    def as_result(self, end: End, total: Value) -> Value:
        """Arranges [batch, rows] or [batch, rows, width], without the summed part, as the end's own result."""
        shape, across = end.node.results[0].shape, Var("across", end.width if end.is_product else 1)
        kept = [coordinate for axis, coordinate in enumerate(end.coordinates) if axis not in end.reduced_axes]
        if end.is_product:
            kept.insert(1 + end.member_is_left, across.expr)
        flat = identity_position(shape)
        values = {digit: flat // stride % (digit.high + 1) for digit, stride in linearise(kept, shape).terms}
        return build.view_at(total, shape, _flat((*self.batch, *self.rows, across)).substitute(values))  # type: ignore[arg-type]

    def with_single_digits(self) -> "Frame":
        """With all but the largest digits of the rows and the columns in the batch, as bounds on the columns need."""
        return Frame(self.summed + self.columns[:-1], self.batch + self.rows[:-1], self.rows[-1:], self.columns[-1:])

    def only(self, digits: frozenset[Var]) -> "Frame":
        """Without the digits of the batch that are not among these."""
        summed, batch = (tuple(digit for digit in group if digit in digits) for group in (self.summed, self.batch))
        return replace(self, summed=summed, batch=batch)

    def member_of(self, other: "Frame", member: Expr) -> Expr:
        """Where a member of another frame's batch is in this one's."""
        return _flat(self.summed + self.batch).substitute(other.digits_at(member, ZERO, ZERO))


def frame_for(family: Family, end: End) -> Frame | None:
    """The columns are digits that the end reduces, and that every transient takes from one and the same operand."""
    sides = [each.variables for each in family.transients[0].coordinates[1:]]
    for transient in family.transients[1:]:
        own = [each.variables for each in transient.coordinates[1:]]
        pairings = ([side & other for side, other in zip(sides, order)] for order in (own, own[::-1]))
        sides = max(pairings, key=lambda pair: _size(pair[0]) * _size(pair[1]))
    reduced = _variables(end.coordinates[axis] for axis in end.reduced_axes)
    fixed = reduced | (end.coordinates[0].variables if end.is_product else frozenset())

    def frame(rows: frozenset[Var], columns: frozenset[Var]) -> Frame:
        others = [digit for digit in family.digits if digit not in rows | columns]
        batches = (tuple(digit for digit in others if (digit in reduced) == wanted) for wanted in (True, False))
        by_size = sorted(family.digits, key=lambda digit: digit.extent)
        return Frame(*batches, *(tuple(digit for digit in by_size if digit in group) for group in (rows, columns)))  # type: ignore[arg-type]

    options = (frame(sides[own] - fixed, sides[1 - own] & reduced) for own in (0, 1))
    usable = (option for option in options if option.rows and option.shape[2] >= _FEWEST_COLUMNS)
    return max(usable, key=lambda option: option.shape[1] * option.shape[2], default=None)
