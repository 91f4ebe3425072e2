"""Splits and joins the variables of index expressions, so that positions become affine and comparable."""

import itertools
import math
from collections.abc import Iterable, Mapping

from braze.ir.expr import Expr, Quotient, Remainder, Var, weighted_sum
from braze.ir.indexing import IndexMap, axis_variables, identity_position

Substitution = dict[Var, Expr]

_serials = itertools.count()


def fresh_axis(extent: int) -> Var:
    return Var(f"a{next(_serials):08}", extent)


def is_fresh(axis: Var) -> bool:
    """Whether `fresh_axis` made it, so that its name means nothing."""
    return axis.name[0] == "a" and axis.name[1:].isdigit()


def extend(substitution: Substitution, more: Mapping[Var, Expr]) -> None:
    """Make `substitution` do `more` afterwards."""
    for variable, value in substitution.items():
        substitution[variable] = value.substitute(more)
    substitution.update(more)


def _cuts(positions: Iterable[Expr]) -> dict[Var, list[int]]:
    """The radices at which the positions take each variable apart, as far as those divide one another."""
    found: dict[Var, list[int]] = {}
    for atom in (atom for position in positions for atom in position.atoms()):
        if isinstance(atom, Quotient | Remainder):
            for part, factor in atom.operand.terms:
                radix = atom.divisor // math.gcd(atom.divisor, factor)
                if isinstance(part, Var) and 1 < radix < part.extent and part.extent % radix == 0:
                    radices = found.setdefault(part, [])
                    if radix not in radices and all(radix % other == 0 or other % radix == 0 for other in radices):
                        radices.append(radix)
    return found


def _in_digits(variable: Var, radices: Iterable[int]) -> Expr:
    units = [variable.extent, *sorted(radices, reverse=True), 1]
    return weighted_sum((fresh_axis(above // unit).expr, unit) for above, unit in itertools.pairwise(units))


def factorise(positions: Iterable[Expr]) -> Substitution:
    """Split variables into factors wherever a position takes one apart, as a reshape does."""
    pending = {position: None for position in positions if not position.is_affine}
    substitution: Substitution = {}
    while cuts := _cuts(pending):
        splits = {variable: _in_digits(variable, radices) for variable, radices in cuts.items()}
        extend(substitution, splits)
        pending = {position.substitute(splits): None for position in pending}
    return substitution


def _paired(left: Expr, right: Expr) -> Substitution | None:
    """The usual case of `unify`: term by term, the two sides differ only in the names of their variables."""
    if len(left.terms) != len(right.terms) or left.constant != right.constant:
        return None
    pairs: Substitution = {}
    for (ours, stride), (theirs, other_stride) in zip(left.terms, right.terms):
        if type(ours) is not Var or type(theirs) is not Var or stride != other_stride or ours.high != theirs.high:
            return None
        pairs[theirs] = ours.expr
    return pairs


def unify(left: Expr, right: Expr, left_free: frozenset[Var], right_free: frozenset[Var]) -> Substitution | None:
    """A way to identify free variables of the two sides, or their factors, that makes the sides equal."""
    if left.variables <= left_free and right.variables <= right_free and (pairs := _paired(left, right)):
        return pairs
    difference = left - right
    if difference.constant or not difference.is_affine:
        return None
    sides = [
        [(sign * factor, atom) for atom, factor in difference.terms if atom in free]  # the largest first
        for sign, free in ((1, left_free), (-1, right_free))
    ]
    if sum(map(len, sides)) != len(difference.terms):
        return None
    digits: dict[Var, list[tuple[Expr, int]]] = {}
    origins: dict[Var, tuple[Var, int]] = {}  # of what is left of a variable: that variable, and the unit there
    while all(sides):
        (stride, ours), (other_stride, theirs) = sides[0].pop(), sides[1].pop()
        assert isinstance(ours, Var) and isinstance(theirs, Var)
        narrow, wide, wide_side = (ours, theirs, 1) if ours.extent <= theirs.extent else (theirs, ours, 0)
        if stride != other_stride or wide.extent % narrow.extent:
            return None
        origin, unit = origins.get(wide, (wide, 1))
        digits.setdefault(origin, []).append((narrow.expr, unit))
        if wide.extent > narrow.extent:
            origins[rest := fresh_axis(wide.extent // narrow.extent)] = origin, unit * narrow.extent
            sides[wide_side].append((stride * narrow.extent, rest))
        if narrow in origins:  # what was left is now a digit in its own right
            origin, unit = origins[narrow]
            digits[origin].append((narrow.expr, unit))
    return None if any(sides) else {variable: weighted_sum(parts) for variable, parts in digits.items()}


def invert(index_map: IndexMap, operand_shape: tuple[int, ...]) -> Expr | None:
    """Where the element at `axes(operand_shape)` lands in the result. None unless the map permutes its operand."""
    renaming = {variable: fresh_axis(variable.extent).expr for variable in axis_variables(index_map.shape)}
    extend(renaming, factorise([index_map.position.substitute(renaming)]))
    source, target = index_map.position.substitute(renaming), identity_position(index_map.shape).substitute(renaming)
    if source.constant or not source.is_affine or source.variables != target.variables:
        return None
    size, digits = 1, []
    for atom, stride in reversed(source.terms):
        if stride != size:
            return None
        size *= atom.high + 1
        digits.append((identity_position(operand_shape) // stride % (atom.high + 1), target.coefficient(atom)))
    return weighted_sum(digits) if size == math.prod(operand_shape) else None


def distinguishing_axes(position: Expr) -> frozenset[Var]:
    """The variables whose value can be told from the position, whatever the others are."""
    found = []
    for index, (atom, factor) in enumerate(position.terms):
        below = sum(abs(size) * (part.high - part.low) for part, size in position.terms[index + 1 :])
        above = math.gcd(*(size for _, size in position.terms[:index]))
        if isinstance(atom, Var) and below < abs(factor) and (not above or below + abs(factor) * atom.high < above):
            found.append(atom)
    return frozenset(found)
