"""The place of the largest or the smallest element.

JAX's combiner for it keeps whichever NaN is on its left, so it finds the first NaN only if the elements keep their
order. One that compares the places instead finds it in any order, which a fast reduction needs.
"""

from collections.abc import Callable, Sequence

from braze.frontend.formula import Term, where
from braze.frontend.items import Tensor
from braze.frontend.scalar_functions import Function, are_alike
from braze.ir import build
from braze.ir.graph import Graph, trace
from braze.ir.indexing import axes

Combine = Callable[[bool, Term, Term, Term, Term], list[Term]]
"""Takes whether the largest is wanted, then an element and its place from each side."""


def _left_nan_wins(largest: bool, left: Term, left_place: Term, right: Term, right_place: Term) -> list[Term]:
    better = (left > right if largest else left < right) | left.is_nan
    chosen = better | (left.equals(right) & (left_place < right_place))
    return [where(better, left, right), where(chosen, left_place, right_place)]


def _first_nan_wins(largest: bool, left: Term, left_place: Term, right: Term, right_place: Term) -> list[Term]:
    def holds(first: Term, second: Term) -> Term:
        return (first >= second if largest else first <= second) | first.is_nan

    chosen = holds(left, right) & ((left_place < right_place) | ~holds(right, left))
    return [where(chosen, left, right), where(chosen, left_place, right_place)]


def commuting_form(combiner: Function, inputs: Sequence[Tensor], reduced: Sequence[int]) -> Function | None:
    """None unless this is such a search, over elements and their places along one axis."""
    if len(inputs) != 2 or len(reduced) != 1 or len(combiner.graph.results) != 2 or not combiner.is_plain:
        return None
    shape = inputs[0].shape
    if inputs[1] is not build.iota(shape, axes(shape)[reduced[0]], inputs[1].dtype):
        return None

    def traced(combine: Combine, largest: bool) -> Graph:
        return trace(
            combiner.graph.parameters, lambda *values: [term.value for term in combine(largest, *map(Term, values))]
        )

    for largest in (True, False):
        if are_alike(combiner.graph, traced(_left_nan_wins, largest)):
            return Function(traced(_first_nan_wins, largest), commutes=True)
    return None
