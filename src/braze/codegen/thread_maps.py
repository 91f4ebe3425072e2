"""Indexing maps from the work items of a launch to the elements of an array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from braze.errors import InvalidProgramError
from braze.ir.expr import Expr, Var, delinearise, linearise
from braze.ir.sizes import ceil_div
from braze.ir.types import Shape
from braze.runtime.executable.kernel import WorkDimensions

_DIMENSIONS = ("item_x", "item_y", "item_z", "group_x", "group_y", "group_z")


def dimensions(work: WorkDimensions) -> tuple[Var, ...]:
    """The variables that name one work item: its place in its group, then that group's, each along x, y and z."""
    return tuple(map(Var, _DIMENSIONS, work.items + work.groups))


@dataclass(frozen=True)
class Piece:
    """An item touches the element at `position` once for each value of `symbols` at which no excess is positive."""

    position: Expr
    """Row-major, in terms of the `dimensions` and the symbols."""
    symbols: tuple[Var, ...] = ()
    excesses: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class ThreadMap:
    """It has several pieces if, say, the ragged end of a row has code of its own."""

    work: WorkDimensions
    shape: Shape
    pieces: tuple[Piece, ...]

    def counts(self) -> np.ndarray:
        """How often the whole launch touches each element, as an array of `shape`."""
        counts = np.zeros(math.prod(self.shape), np.int64)
        for positions in self._positions({}):
            counts += np.bincount(positions, minlength=counts.size)
        return counts.reshape(self.shape)

    def elements(self, group: int | Sequence[int], item: int | Sequence[int]) -> list[tuple[int, ...]]:
        """The coordinates of the elements that one item touches."""
        place = [*np.append(item, [0, 0])[:3], *np.append(group, [0, 0])[:3]]
        fixed = dict(zip(dimensions(self.work), place))
        if not all(0 <= number < variable.extent for variable, number in fixed.items()):
            raise InvalidProgramError(f"{self.work} has no item {item} in group {group}")
        positions = (position for piece in self._positions(fixed) for position in piece)
        return [tuple(map(int, np.unravel_index(position, self.shape))) for position in positions]

    def _positions(self, fixed: dict[Var, int]) -> Iterator[np.ndarray]:
        for piece in self.pieces:
            free = [variable for variable in dimensions(self.work) + piece.symbols if variable not in fixed]
            extents = [variable.extent for variable in free]
            values = fixed | dict(zip(free, np.indices(extents, sparse=True)))
            valid = np.ones(extents, bool)
            for excess in piece.excesses:
                valid &= excess.evaluate(values) <= 0
            positions = np.broadcast_to(piece.position.evaluate(values), extents)[valid]
            if positions.size and not 0 <= positions.min() <= positions.max() < math.prod(self.shape):
                raise InvalidProgramError(f"{piece.position} leaves an array of shape {self.shape}")
            yield positions

    def __str__(self) -> str:
        """`name<n` is a variable from 0 to n - 1."""
        lines = []
        for piece in self.pieces:
            clauses = [str(delinearise(piece.position, self.shape))]
            clauses += [f"for {', '.join(map(str, piece.symbols))}"] * bool(piece.symbols)
            lines.append(" ".join([*clauses, *(f"if {excess} <= 0" for excess in piece.excesses)]))
        return "\n".join(lines) or "nothing"


def default_thread_map(work: WorkDimensions, shape: Shape, unroll: int = 1) -> ThreadMap:
    """Each item takes `unroll` neighbouring elements, and comes back for more until the launch has covered `shape`."""
    shape, size = tuple(shape), math.prod(shape)
    if unroll < 1 or (size and min(work.groups + work.items) < 1):
        raise InvalidProgramError(f"{work}, unrolled {unroll} times, cannot cover the shape {shape}")
    if not size:
        return ThreadMap(work, shape, ())
    variables = dimensions(work)
    along = [group.expr * item.extent + item.expr for item, group in zip(variables[:3], variables[3:])]
    sides = [groups * items for groups, items in zip(work.groups, work.items)]
    turn, step = Var("turn", ceil_div(size, unroll * math.prod(sides))), Var("step", unroll)
    position = linearise([turn.expr, *reversed(along), step.expr], [turn.extent, *reversed(sides), unroll])
    symbols = tuple(symbol for symbol in (turn, step) if symbol.extent > 1)
    return ThreadMap(work, shape, (Piece(position, symbols, (position - (size - 1),) * (position.high >= size)),))
