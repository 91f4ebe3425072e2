"""Integer index expressions over variables with known ranges, simplified as they are built.

An `Expr` is a sum of multiples of atoms, plus a constant. Its `key` is canonical text, and there is one
object for each key, so comparing and hashing run no Python. The operand of a quotient or a remainder is never negative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from braze.ir.interning import Interned, memoised
from braze.ir.types import row_major_strides


class _Keyed(metaclass=Interned):
    __slots__ = ("__weakref__", "high", "key", "low", "variables")
    key: str
    low: int
    high: int
    variables: frozenset[Var]

    def __repr__(self) -> str:
        return self.key


class Atom(_Keyed):
    __slots__ = ("_expr", "operands")
    _expr: Expr
    operands: tuple[Expr, ...]

    def rebuilt(self, *operands: Expr) -> Expr:
        return self.expr

    def renamed(self, names: Mapping[Any, Atom]) -> Atom:
        raise NotImplementedError

    @property
    def expr(self) -> Expr:
        try:
            return self._expr
        except AttributeError:
            self._expr = Expr(((self, 1),)) if self.low < self.high else Expr((), self.low)
            return self._expr


class Var(Atom):
    """Ranges over 0 up to, but not including, `extent`."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent, self.operands = name, extent, ()
        self.key, self.low, self.high = f"{name}<{extent}", 0, max(extent - 1, 0)
        self.variables = frozenset((self,))


class _Division(Atom):
    __slots__ = ("divisor", "operand")
    symbol: str

    def __init__(self, operand: Expr, divisor: int, low: int, high: int) -> None:
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables
        self.key, self.low, self.high = f"(({operand.key}) {self.symbol} {divisor})", low, high
        self.operands = (operand,)

    def renamed(self, names: Mapping[Any, Atom]) -> Atom:
        return type(self)(self.operand.renamed(names), self.divisor, self.low, self.high)


class Quotient(_Division):
    __slots__ = ()
    symbol = "//"

    def rebuilt(self, *operands: Expr) -> Expr:
        return operands[0] // self.divisor


class Remainder(_Division):
    __slots__ = ()
    symbol = "%"

    def rebuilt(self, *operands: Expr) -> Expr:
        return operands[0] % self.divisor


class Minimum(Atom):
    __slots__ = ("left", "right")

    def __init__(self, left: Expr, right: Expr) -> None:
        self.left, self.right, self.variables = left, right, left.variables | right.variables
        self.key, self.low, self.high = f"min({left}, {right})", min(left.low, right.low), min(left.high, right.high)
        self.operands = left, right

    def rebuilt(self, *operands: Expr) -> Expr:
        return minimum(*operands)

    def renamed(self, names: Mapping[Any, Atom]) -> Atom:
        return Minimum(self.left.renamed(names), self.right.renamed(names))


class Lookup(Atom):
    """An index that depends on data: the element of `source` at `position`, clamped into `extent`."""

    __slots__ = ("extent", "position", "source")

    def __init__(self, source: Any, position: Expr, extent: int) -> None:
        self.source, self.position, self.extent, self.variables = source, position, extent, position.variables
        self.key, self.low, self.high = f"{source!r}[{position}]<{extent}", 0, extent - 1
        self.operands = (position,)

    def rebuilt(self, *operands: Expr) -> Expr:
        return Lookup(self.source, operands[0], self.extent).expr

    def renamed(self, names: Mapping[Any, Atom]) -> Atom:
        return Lookup(self.source, self.position.renamed(names), self.extent)


class Expr(_Keyed):
    """Build these with `var`, `const` and the operators; the constructor takes terms already in order."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...] = (), constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        low = high = constant
        parts = []
        variables: frozenset[Var] = frozenset()
        for atom, factor in terms:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            parts.append(atom.key if factor == 1 else f"{factor}*{atom.key}")
            variables = variables | atom.variables if variables else atom.variables
        if constant or not terms:
            parts.append(str(constant))
        self.key, self.low, self.high, self.variables = " + ".join(parts), low, high, variables

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr(self.terms, self.constant + other) if other else self
        return _summed(((self, 1), (other, 1)), 0)

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other if isinstance(other, int) else _summed(((self, 1), (other, -1)), 0)

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __mul__(self, factor: int) -> Expr:
        return self if factor == 1 else _summed(((self, factor),), 0)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Expr:
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return _remainder(self, divisor)

    @property
    def is_affine(self) -> bool:
        return "(" not in self.key and "[" not in self.key  # which every other atom has

    def coefficient(self, atom: Atom) -> int:
        for candidate, factor in self.terms:
            if candidate is atom:
                return factor
        return 0

    def stride(self, variable: Var) -> int | None:
        """How far one step of `variable` moves the value, or None if that varies."""
        for atom, _ in self.terms:
            if type(atom) is not Var and variable in atom.variables:
                return None
        return self.coefficient(variable)

    def joins(self, major: Var, minor: Var) -> bool:
        """Whether it has the two only as neighbouring digits of one number, if at all."""
        if self.coefficient(major) != self.coefficient(minor) * minor.extent:
            return False
        return all(operand.joins(major, minor) for atom, _ in self.terms for operand in atom.operands)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 if the only value is 0."""
        return _alignment(self.terms, self.constant)

    def alignment_after(self, shift: int) -> int:
        """That of `self + shift`, without making it."""
        return _alignment(self.terms, self.constant + shift)

    def atoms(self) -> Iterator[Atom]:
        """Every atom at any depth, inner ones first."""
        for atom, _ in self.terms:
            for operand in atom.operands:
                yield from operand.atoms()
            yield atom

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        return _substituted(self, tuple(map(values.get, self.variables)))

    def renamed(self, names: Mapping[Any, Atom]) -> Expr:
        """`substitute` without its algebra: `names` gives every variable another of the same extent, each its own."""
        return _ordered([(names.get(atom) or atom.renamed(names), k) for atom, k in self.terms], self.constant)

    def at(self, numbers: Mapping[Var, int]) -> Expr:
        """`substitute`, for numbers."""
        if self.variables.isdisjoint(numbers):
            return self
        kept, constant = [], self.constant
        for term in self.terms:
            atom = term[0]
            if type(atom) is Var and atom in numbers:
                constant += term[1] * numbers[atom]
            elif atom.variables.isdisjoint(numbers):
                kept.append(term)
            else:
                return self.substitute({variable: const(number) for variable, number in numbers.items()})
        return Expr(tuple(kept), constant)

    def map_atoms(self, replacement: Callable[[Atom], Expr | None]) -> Expr:
        """Replace atoms, outer ones first; where `replacement` gives None, look inside."""
        parts = []
        for atom, factor in self.terms:
            new = replacement(atom)
            if new is None:
                new = atom.rebuilt(*(operand.map_atoms(replacement) for operand in atom.operands))
            parts.append((new, factor))
        return weighted_sum(parts, self.constant)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value for integers or broadcastable integer arrays, given for each variable."""
        total = self.constant
        for atom, factor in self.terms:
            operands = [operand.evaluate(values) for operand in atom.operands]
            match atom:
                case Quotient():
                    value = operands[0] // atom.divisor
                case Remainder():
                    value = operands[0] % atom.divisor
                case Minimum():
                    value = np.minimum(*operands)
                case _:
                    value = values[atom]
            total = total + factor * value
        return total


ZERO = Expr()


def const(number: int) -> Expr:
    return Expr((), number)


def var(name: str, extent: int) -> Expr:
    return Var(name, extent).expr


def minimum(left: Expr, right: Expr) -> Expr:
    if left.high <= right.low:
        return left
    return right if right.high <= left.low else Minimum(left, right).expr


def maximum(left: Expr, right: Expr) -> Expr:
    return minimum(left * -1, right * -1) * -1


def clamp(index: Expr, last: int) -> Expr:
    """The nearest index from zero to `last`."""
    return minimum(maximum(index, ZERO), const(last))


def weighted_sum(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    return _summed(tuple(parts), constant)


def _sum(parts: Iterable[tuple[Expr, int]], constant: int) -> Expr:
    factors: dict[Atom, int] = {}
    for part, weight in parts:
        constant += weight * part.constant
        for atom, factor in part.terms:
            factors[atom] = factors.get(atom, 0) + weight * factor
    total = _ordered(factors.items(), constant)
    return _recombined(total) if Remainder in map(type, factors) and len(factors) > 1 else total


_summed = memoised(_sum)


def linearise(coordinates: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of `coordinates`."""
    return weighted_sum(zip(coordinates, row_major_strides(tuple(shape))))


def delinearise(position: Expr, shape: Sequence[int]) -> list[Expr]:
    """The coordinates of a row-major `position`, which must lie inside `shape`."""
    return [coordinate_of(position, shape, axis, axis + 1) for axis in range(len(shape))]


def flatten(axes: Sequence[Var]) -> Expr:
    """The row-major position along some axes, which run from the major to the minor."""
    return linearise([axis.expr for axis in axes], [axis.extent for axis in axes])


def unflatten(position: Expr, axes: Sequence[Var]) -> dict[Var, Expr]:
    """Undoes `flatten`: the value of each axis at `position`."""
    return dict(zip(axes, delinearise(position, [axis.extent for axis in axes])))


def coordinate_of(position: Expr, shape: Sequence[int], start: int, stop: int) -> Expr:
    """The coordinate of a row-major `position` in `shape`, along the axes from `start` up to `stop` taken as one."""
    extent = math.prod(shape[start:stop])
    coordinate = position // math.prod(shape[stop:]) if extent > 1 else ZERO
    return coordinate % extent if math.prod(shape[:start]) > 1 else coordinate


@memoised
def _substituted(expr: Expr, news: tuple[Expr | None, ...]) -> Expr:
    """`news` is in the order of `expr.variables`."""
    names: dict[Var, Any] = {old: _only_atom(new) if new else old for old, new in zip(expr.variables, news)}
    if len({new for old, new in names.items() if type(new) is Var and new.high == old.high}) == len(names):
        return expr.renamed(names)
    values: dict[Any, Expr] = {old: new for old, new in zip(expr.variables, news) if new}

    def replaced(atom: Atom) -> Expr:
        if atom.variables.isdisjoint(values):
            return atom.expr
        return atom.rebuilt(*[operand.substitute(values) for operand in atom.operands])

    return _sum([(values.get(atom) or replaced(atom), factor) for atom, factor in expr.terms], expr.constant)


def _alignment(terms: tuple[tuple[Atom, int], ...], constant: int) -> int:
    common, unwrapped, period = _unwrapped(terms)
    plain = math.gcd(common, constant)
    if unwrapped is None:
        return plain
    return max(plain, math.gcd(_alignment(unwrapped.terms, unwrapped.constant + constant), period))


@memoised
def _unwrapped(terms: tuple[tuple[Atom, int], ...]) -> tuple[int, Expr | None, int]:
    """What divides all factors; and the sum with one remainder undone, which moves it by multiples of a period."""
    common = math.gcd(*[factor for _, factor in terms])
    for atom, factor in terms:
        if isinstance(atom, Remainder):  # x % k differs from x by a multiple of k, as in x + -x % k
            return common, Expr(terms) + (atom.operand - atom.expr) * factor, factor * atom.divisor
    return common, None, 0


def _ordered(terms: Iterable[tuple[Atom, int]], constant: int) -> Expr:
    kept = [term for term in terms if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-abs(term[1]), term[0].key))
    return Expr(tuple(kept), constant)


def _recombined(total: Expr) -> Expr:
    """Join neighbouring digits of one number: k * (x // k) + x % k is x."""
    for atom, factor in total.terms:
        high = atom.operand if isinstance(atom, Remainder) else atom.expr
        for inner, inner_factor in high.terms:
            if not isinstance(inner, Quotient) or inner_factor != 1 or factor % inner.divisor:
                continue
            radix, weight = inner.divisor, factor // inner.divisor
            low = inner.operand % radix
            if not low.terms or any(total.coefficient(part) != weight * size for part, size in low.terms):
                continue
            joined = (high - inner.expr) * radix + inner.operand
            if isinstance(atom, Remainder):
                joined %= radix * atom.divisor
            gone = {atom, *(part for part, _ in low.terms)}
            rest = Expr(tuple(term for term in total.terms if term[0] not in gone), total.constant)
            return weighted_sum(((rest, 1), (joined, weight)), -weight * low.constant)
    return total


def _split(operand: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that operand = divisor * whole + rest, with 0 <= rest.low < divisor."""
    whole = [(atom, factor // divisor) for atom, factor in operand.terms if factor % divisor == 0]
    rest = Expr(tuple(term for term in operand.terms if term[1] % divisor), operand.constant)
    carry = rest.low // divisor
    return Expr(tuple(whole), carry), rest + -carry * divisor


def _coarser(operand: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A `unit` that divides `divisor`, with operand = unit * coarse + fine and 0 <= fine < unit."""
    unit = divisor
    for _, factor in operand.terms:
        unit = math.gcd(unit, factor)
        if unit == 1:
            break
        coarse, fine = _split(operand, unit)
        if fine.high < unit:
            return unit, coarse, fine
    return None


def _only_atom(expr: Expr) -> Atom | None:
    return expr.terms[0][0] if len(expr.terms) == 1 and expr.terms[0][1] == 1 and not expr.constant else None


@memoised
def _quotient(operand: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return operand
    whole, rest = _split(operand, divisor)
    if rest.high < divisor:
        return whole
    if found := _coarser(rest, divisor):
        return whole + found[1] // (divisor // found[0])
    for atom, factor in rest.terms:
        if isinstance(atom, Quotient) and factor == 1:
            return whole + ((rest - atom.expr) * atom.divisor + atom.operand) // (atom.divisor * divisor)
    only = _only_atom(rest)
    if isinstance(only, Remainder) and only.divisor % divisor == 0:
        return whole + only.operand // divisor % (only.divisor // divisor)
    return whole + Quotient(rest, divisor, 0, rest.high // divisor).expr


@memoised
def _remainder(operand: Expr, divisor: int) -> Expr:
    _, rest = _split(operand, divisor)
    if rest.high < divisor:
        return rest
    if found := _coarser(rest, divisor):
        unit, coarse, fine = found
        return coarse % (divisor // unit) * unit + fine
    for atom, factor in rest.terms:
        if isinstance(atom, Remainder) and factor * atom.divisor % divisor == 0:
            return (rest + (atom.operand - atom.expr) * factor) % divisor
    return Remainder(rest, divisor, 0, divisor - 1).expr
