"""Indexing maps: where each element of one tensor lies in another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from braze.ir.expr import ZERO, Expr, Var, coordinate_of, linearise
from braze.ir.interning import Record, memoised
from braze.ir.types import Shape


@memoised
def axis_variables(shape: Shape) -> tuple[Var, ...]:
    return tuple(Var(f"d{axis}", extent) for axis, extent in enumerate(shape))


def axes(shape: Shape) -> list[Expr]:
    """An expression for each coordinate of `shape`."""
    return [variable.expr for variable in axis_variables(shape)]


@memoised
def identity_position(shape: Shape) -> Expr:
    return linearise(axes(shape), shape)


def start_variables(extents: Shape) -> tuple[Var, ...]:
    return tuple(Var(f"s{index}", extent) for index, extent in enumerate(extents))


@dataclass(frozen=True, eq=False)
class IndexMap(Record):
    """Sends each point of `shape` to a row-major position. Positions are flat, so a reshape is the identity."""

    shape: Shape
    position: Expr
    """The position, in terms of `axis_variables(shape)` and `start_variables(starts)`."""
    starts: Shape = ()
    """The extent of each index that is read from data, and clamped into that extent."""

    @cached_property
    def is_identity(self) -> bool:
        size = math.prod(self.shape)  # the range refutes most, and builds no expression
        return size in (0, self.position.high + 1) and self.position == identity_position(self.shape)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The start and the stop of each range of axes that the position depends on, and treats as one axis."""
        runs: list[tuple[int, int]] = []
        variables = axis_variables(self.shape)
        for axis, variable in enumerate(variables):
            if variable in self.position.variables:
                joins = runs and runs[-1][1] == axis and self.position.joins(variables[axis - 1], variable)
                runs.append((runs.pop()[0] if joins else axis, axis + 1))
        return runs

    def at(self, point: Expr, starts: Sequence[Expr] = ()) -> Expr:
        """The position for the point whose own row-major position is `point`."""
        if self.is_identity:
            return point
        return _at(self, point, tuple(starts)) if starts else _at_any_names(self, point)

    def positions(self, starts: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Every position, as an array of this shape."""
        values = dict(zip(axis_variables(self.shape), np.indices(self.shape, sparse=True)))
        for variable, start in zip(start_variables(self.starts), starts, strict=True):
            values[variable] = np.clip(start.astype(np.int64), 0, variable.high)
        return np.broadcast_to(self.position.evaluate(values), list(self.shape))

    @cached_property
    def footprint(self) -> int:
        """An upper bound on the number of distinct positions that it reaches."""
        if self.starts:
            return math.prod(self.shape)
        return math.prod(variable.extent for variable in self.position.variables)

    def __str__(self) -> str:
        return self.position.key


@memoised
def _at_any_names(index_map: IndexMap, point: Expr) -> Expr:
    """Equal layers ask about points that differ only in the names of their variables, and so share the algebra."""
    own = sorted(point.variables, key=attrgetter("key"))
    standard = axis_variables(tuple([variable.extent for variable in own]))
    return _at(index_map, point.renamed(dict(zip(own, standard))), ()).renamed(dict(zip(standard, own)))


@memoised
def _at(index_map: IndexMap, point: Expr, starts: tuple[Expr, ...]) -> Expr:
    variables = axis_variables(index_map.shape)
    values = dict.fromkeys(variables, ZERO)
    for start, stop in index_map.runs:  # the minor axis of each stands for all
        values[variables[stop - 1]] = coordinate_of(point, index_map.shape, start, stop)
    values.update(zip(start_variables(index_map.starts), starts, strict=True))
    return index_map.position.substitute(values)
