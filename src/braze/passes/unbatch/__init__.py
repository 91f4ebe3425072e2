"""Finds the independent axes of a loop, and undoes the batching along them.

while (h[1000, 4]): h = f(h)     =>      for each of 1000 slices: while (h[4]): h = f(h)
"""

from collections.abc import Sequence, Set

from braze.ir.ops import While
from braze.ir.types import TensorType
from braze.passes.unbatch.axes import Axis, independent_axes
from braze.passes.unbatch.demand import Demand, UnsliceableError
from braze.passes.unbatch.nest import Nest, nest_of
from braze.passes.unbatch.one_slice import unbatch
from braze.passes.unbatch.types import AllReduce, EachSlice, Sliced

__all__ = ["AllReduce", "EachSlice", "Sliced", "slicings"]

_MOST_SLICES = 2**31 - 1


def slicings(op: While, operands: Sequence[TensorType], unused: Set[int] = frozenset()) -> list[Sliced]:
    """The legal ways to slice a loop, most slices first. They may leave anything in the `unused` results."""
    nest = nest_of(op, operands, unused)
    if nest is None:
        return []
    single = sorted((Demand(nest, [axis]) for axis in independent_axes(nest)), key=lambda demand: -demand.count)
    found = single + _products(nest, [demand.axes[0] for demand in single])
    found = [demand for demand in found if demand.count <= _MOST_SLICES and demand.is_worthwhile]
    return [unbatch(demand) for demand in sorted(found, key=lambda demand: -demand.count)]


def _products(nest: Nest, axes: Sequence[Axis]) -> list[Demand]:
    """The first axis together with more and more of the others."""
    chosen, found = list(axes[:1]), []
    for axis in axes[1:]:
        try:
            found.append(Demand(nest, _in_memory_order(nest, [*chosen, axis])))
        except UnsliceableError:
            continue
        chosen.append(axis)
    return found


def _in_memory_order(nest: Nest, axes: Sequence[Axis]) -> list[Axis]:
    """Orders the axes so that neighbouring slices hold neighbouring elements."""
    carries = sorted(nest.graph.results, key=lambda carry: -sum(carry in axis for axis in axes))
    return sorted(axes, key=lambda axis: [-axis[carry].stride for carry in carries if carry in axis])
