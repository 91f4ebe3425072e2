"""Eigenvalues and singular values by Jacobi's method, in ordinary operations.

Both rotate pairs of rows and pairs of columns until the matrix is diagonal. The vectors are products of those
rotations, so they are orthogonal whatever the rank. Step k of a sweep pairs each index i with (k - i) mod n, which
is as sure to converge as taking the pairs row by row, and does n / 2 of them at once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from braze.frontend.matrices import Matrices, where
from braze.ir.functions import Fn
from braze.ir.linalg import Linalg
from braze.ir.types import I32
from braze.passes.linear_algebra import householder
from braze.passes.linear_algebra.loops import Results, converge, repeat

_MOST_SWEEPS = 100
_MOST_UNROLLED = 4
"""Up to this order a sweep is written out, so that its indices are known and a matrix stays in registers."""


class _Rotation(NamedTuple):
    """The unitary matrix [[cosine, -conj(sine)], [sine, cosine]], whose cosine is real and not negative."""

    cosine: Matrices
    sine: Matrices


_Rotations = Callable[[Matrices, Matrices, Matrices, Matrices], Sequence[_Rotation]]
"""Maps a block [[a, b], [c, d]] to the L and R that make Lᴴ block R diagonal; only one if they are the same."""


def _scaled(*values: Matrices) -> list[Matrices]:
    """Multiples of the values whose squares stay in range."""
    largest = values[0].largest_part
    for value in values[1:]:
        largest = largest.maximum(value.largest_part)
    factor = largest.maximum(float(np.finfo(largest.dtype).tiny)).reciprocal
    return [value * factor for value in values]


def _phase(value: Matrices) -> Matrices:
    """The phase as a number of magnitude one, also for zero."""
    if not value.is_complex:
        return where(value < 0, -1, value.filled(1))
    (unit,) = _scaled(value)
    return where(unit.equals(0), 1, unit * unit.squared_magnitude.each_part(Fn.RSQRT))


def _towards(first: Matrices, second: Matrices) -> _Rotation:
    """The rotation whose first column is a multiple of this vector, which `_scaled` has given."""
    square = first.squared_magnitude + second.squared_magnitude
    inverse, turn = square.each_part(Fn.RSQRT), _phase(first).conjugate
    return _Rotation(where(square > 0, (first * turn).real * inverse, 1), where(square > 0, second * turn * inverse, 0))


def _diagonalising(a: Matrices, c: Matrices, d: Matrices) -> _Rotation:
    """Diagonalises the Hermitian block with the real diagonal a, d and with c below it, by at most 45 degrees."""
    gap, twice = _scaled(a - d, c + c)
    root = (gap * gap + twice.squared_magnitude).each_part(Fn.SQRT)
    return _towards(gap + where(gap < 0, -root, root), twice)


def _hermitian_rotations(a: Matrices, b: Matrices, c: Matrices, d: Matrices) -> Sequence[_Rotation]:
    return [_diagonalising(a.real, c, d.real)]


def _general_rotations(a: Matrices, b: Matrices, c: Matrices, d: Matrices) -> Sequence[_Rotation]:
    """R makes the columns orthogonal. L comes from the longer, whose direction is accurate."""
    a, b, c, d = _scaled(a, b, c, d)
    first, second = a.squared_magnitude + c.squared_magnitude, b.squared_magnitude + d.squared_magnitude
    cosine, sine = right = _diagonalising(first, b.conjugate * a + d.conjugate * c, second)
    top = where(first < second, (d * cosine - c * sine.conjugate).conjugate, a * cosine + b * sine)
    bottom = where(first < second, (a * sine.conjugate - b * cosine).conjugate, c * cosine + d * sine)
    return [_towards(top, bottom), right]


def _rotated_columns(x: Matrices, rotation: _Rotation, k: Matrices) -> Matrices:
    """Adds a change to each element, which is small for a small angle. A cosine near one would lose its accuracy."""
    cosine, sine = rotation.cosine.transposed, rotation.sine.transposed
    shrinkage = sine.squared_magnitude / (cosine + 1)
    return x + (x.at(column=_partner(x.column_index, k, x.shape[-1])) * sine - x * shrinkage)


def _partner(index: Matrices, k: Matrices, order: int) -> Matrices:
    return where(index > k, k - index + order, k - index)


def _is_negligible(element: Matrices, diagonal: Matrices, other_diagonal: Matrices) -> Matrices:
    limits, size = np.finfo(element.real.dtype), element.largest_part
    beside = diagonal.largest_part.maximum(other_diagonal.largest_part) * float(limits.eps / 2)
    return size <= beside.maximum(float(limits.tiny))


def _diagonalise(a: Matrices, rotations: _Rotations, sides: int) -> tuple[Matrices, Matrices, Sequence[Matrices]]:
    """LAPACK's info, the diagonal, and the products of the rotations on so many sides."""
    order = a.shape[-1]

    def step(k: Matrices, a: Matrices, *vectors: Matrices) -> list[Matrices]:
        index = a.diagonal.row_index
        partner = _partner(index, k, order)
        low, high = where(index < partner, index, partner), index.maximum(partner)
        block = a.at(low, low), a.at(low, high), a.at(high, low), a.at(high, high)
        rests = index.equals(partner) | _is_negligible(
            block[1].largest_part.maximum(block[2].largest_part), *block[::3]
        )
        # Each index gets the column of its pair's rotation that is its own.
        found = [
            _Rotation(cosine, where(rests, 0, where(index < partner, sine, -sine.conjugate)))
            for cosine, sine in rotations(*block)
        ]
        a = _rotated_columns(_rotated_columns(a, found[-1], k).adjoint, found[0], k).adjoint
        row, column = a.row_index, a.column_index
        is_cleared = column.equals(_partner(row, k, order)) & ~column.equals(row)
        return [where(is_cleared, 0, a), *(_rotated_columns(*pair, k) for pair in zip(vectors, found))]

    def sweep(*carries: Matrices) -> list[Matrices]:
        a, *vectors = repeat(order, step, carries, unrolled=order <= _MOST_UNROLLED)
        settled = a.row_index.equals(a.column_index) | _is_negligible(a, a.diagonal, a.diagonal.transposed)
        return [settled.over_all(Fn.AND), a, *vectors]

    converged, (a, *vectors) = converge(_MOST_SWEEPS, sweep, [a, *[Matrices.identity(a.shape, a.dtype)] * sides])
    return (~converged).converted(I32), a.diagonal, vectors


def _safe_scale(a: Matrices) -> Matrices:
    """A power of two that keeps the largest element far from overflow and from underflow."""
    largest = a.largest_part.over_all(Fn.MAX)
    bound = 2.0 ** (np.finfo(largest.dtype).maxexp // 4)
    return where(largest > bound**3, 1 / bound, where(largest < 1 / bound, bound**2, largest.filled(1)))


def _ascending(values: Matrices) -> Matrices:
    """The indices that sort a column, found by counting."""
    others = values.transposed
    precedes = (values < others) | (values.equals(others) & (values.row_index < others.column_index))
    ranks = precedes.converted(I32).down_columns(Fn.ADD).transposed
    return where(ranks.equals(others.column_index), values.row_index, 0).down_columns(Fn.ADD).transposed


def hermitian(op: Linalg, a: Matrices) -> Matrices:
    """The whole matrix, from the triangle that the routine is given."""
    given = a.row_index >= a.column_index if op.modes == "L" else a.row_index <= a.column_index
    return where(given, a, a.adjoint)


def syevd(op: Linalg, a: Matrices) -> Results:
    a = hermitian(op, a)
    scale = _safe_scale(a)
    info, values, (vectors,) = _diagonalise(a * scale, _hermitian_rotations, 1)
    order = _ascending(values.real)
    return {"a": vectors.at(column=order.transposed), "w": values.real.at(order) * scale.reciprocal, "info": info}


def gesvd(op: Linalg, a: Matrices) -> Results:
    """A tall matrix is first reduced to the triangle of its QR factorisation."""
    job, scale, is_tall = op.modes[0], _safe_scale(a), op.rows > op.columns
    a = a * scale
    if is_tall:
        factors = householder.geqrf(op, a)
        a = factors["a"][: op.columns, :]
        a = where(a.row_index <= a.column_index, a, 0)
    info, diagonal, vectors = _diagonalise(a, _general_rotations, 0 if job == "N" else 2)
    phases = _phase(diagonal)
    values = (diagonal * phases.conjugate).real.each_part(Fn.ABS)
    order = _ascending(-values)
    results = {"s": values.at(order) * scale.reciprocal, "info": info}
    if job == "N":
        return results
    u, v = (each.at(column=order.transposed) for each in (vectors[0] * phases.transposed, vectors[1]))
    if is_tall:
        whole = Matrices.identity((*op.batch, op.rows, op.rows if job == "A" else op.columns), op.dtype)
        row, column = whole.row_index, whole.column_index
        u = where(row.maximum(column) < op.columns, u.at(row, column), whole)
        u = householder.reflect_all(u, factors["a"], factors["tau"], adjoint=False)
    return results | {"u": u, "v": v}
