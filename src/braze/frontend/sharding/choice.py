"""Chooses the axes of each factor of an operation, so that the least data moves.

Each operand and result proposes the axes that it has. A candidate follows those proposals in some order, as far as
they agree.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

from braze.frontend.sharding.factors import Dimensions, Factors, Role
from braze.frontend.sharding.layouts import Axes, Layout, count, dividing
from braze.frontend.sharding.routes import elements_received
from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType

Assignment = tuple[Axes, ...]
"""The axes of each factor."""

# These three are in units of the time to receive a byte.
_PRODUCT_COST = 1 / 700
_HALO_COST = 0.05
_TIE_BREAK = 1e-4
_MOST_PROPOSALS = 4


class Array(NamedTuple):
    type: TensorType
    layouts: tuple[Layout, ...]
    """The layouts in which an operand exists, the propagated one first. An operand that is one number throughout has
    none. A result has the one that it should get.
    """


def layout_of(dimensions: Dimensions, assignment: Assignment, summed: Sequence[int] = ()) -> Layout:
    own = sum(dimensions, ())
    unreduced = tuple(axis for factor in summed if factor not in own for axis in assignment[factor])
    sharded = tuple(tuple(axis for factor in each for axis in assignment[factor]) for each in dimensions)
    return Layout(sharded).also_unreduced(unreduced)


def summed_in(factors: Factors) -> list[int]:
    return [factor for factor, role in enumerate(factors.roles) if Role.SUMMED in role]


def _proposal(factors: Factors, dimensions: Dimensions, layout: Layout) -> Assignment:
    proposed: list[Axes] = [()] * len(factors.sizes)
    for own, axes in zip(dimensions, layout.dimensions):
        for factor in own:
            taken = proposed[factor] = axes if len(own) == 1 else dividing(axes, factors.sizes[factor])
            axes = axes[len(taken) :] if count(taken) == factors.sizes[factor] else ()
    return tuple(proposed)


def _legal(factors: Factors, assignment: Assignment) -> Assignment:
    """In a dimension of several factors none has padding, and a minor one is cut only if the major ones are used up."""
    joint = [each for array in factors.operands + factors.results for each in array if len(each) > 1]
    even = {factor for each in joint for factor in each}
    kept = [
        () if Role.WHOLE in role else dividing(axes, size) if Role.EVEN in role or factor in even else axes
        for factor, (axes, size, role) in enumerate(zip(assignment, factors.sizes, factors.roles))
    ]
    for each in joint:
        for position, factor in enumerate(each):
            if kept[factor] and any(count(kept[major]) < factors.sizes[major] for major in each[:position]):
                return _legal(factors, (*kept[:factor], (), *kept[factor + 1 :]))
    return tuple(kept)


def _merged(first: Assignment, second: Assignment) -> Assignment:
    merged, used = list(first), list(sum(first, ()))
    for factor, (have, offered) in enumerate(zip(first, second)):
        for axis in offered[len(have) :] if offered[: len(have)] == have else ():
            if not all(map(axis.is_independent_of, used)):
                break
            merged[factor] += (axis,)
            used.append(axis)
    return tuple(merged)


def _rehoused(factors: Factors, proposal: Assignment) -> Iterator[Assignment]:
    """The axes of a dimension that must be whole may move to another, as in a transform along a sharded dimension."""
    legal = _legal(factors, proposal)
    if lost := tuple(axis for axis in sum(proposal, ()) if axis not in sum(legal, ())):
        for factor, (axes, size, role) in enumerate(zip(legal, factors.sizes, factors.roles)):
            if not role & (Role.WHOLE | Role.SHIFTED | Role.SUMMED) and size % count(axes + lost) == 0:
                yield (*legal[:factor], axes + lost, *legal[factor + 1 :])


def _candidates(factors: Factors, proposals: Sequence[Assignment]) -> Iterator[Assignment]:
    distinct = list(dict.fromkeys(_legal(factors, proposal) for proposal in proposals))
    for order in permutations(distinct[:_MOST_PROPOSALS]):
        yield (candidate := order[0])
        for proposal in order[1:]:
            yield (candidate := _legal(factors, _merged(candidate, proposal)))
    for proposal in proposals:
        yield from (_legal(factors, moved) for moved in _rehoused(factors, proposal))


@lru_cache(4096)
def choose(factors: Factors, operands: tuple[Array, ...], results: tuple[Array, ...], multiplies: bool) -> Assignment:
    """`multiplies` says that the operation does a product's work for each combination of its factors."""
    summed = summed_in(factors)

    def cost(assignment: Assignment) -> float:
        extents = [ceil_div(size, count(axes)) for size, axes in zip(factors.sizes, assignment)]
        halos = sum(Role.SHIFTED in role for role, axes in zip(factors.roles, assignment) if axes)
        total = _PRODUCT_COST * math.prod(extents) * multiplies
        for (type, layouts), dimensions in zip(operands, factors.operands):
            needed = layout_of(dimensions, assignment)
            moved = min((elements_received(type.shape, each, needed) for each in layouts), default=0)
            total += moved * type.dtype.itemsize + _TIE_BREAK * type.nbytes / math.prod(needed.counts)
        for (type, (wanted,)), dimensions in zip(results, factors.results):
            made = layout_of(dimensions, assignment, summed)
            total += elements_received(type.shape, made, wanted) * type.dtype.itemsize
            total += (_TIE_BREAK + _HALO_COST * halos) * type.nbytes / math.prod(made.counts)
        return total

    arrays = zip(results + operands, factors.results + factors.operands)
    proposals = [_proposal(factors, dimensions, layouts[0]) for (_, layouts), dimensions in arrays if layouts]
    return min(dict.fromkeys(_candidates(factors, proposals)), key=cost, default=((),) * len(factors.sizes))
