"""Eigenvalues and eigenvectors of float32 matrices that fit the registers of a block or of a cluster.

One kernel reflects the matrix into a tridiagonal one. The rest is ordinary operations, in which every eigenvalue is
found by itself, by bisection, and every eigenvector by a twisted factorisation. Such vectors are orthogonal only to
within the precision divided by the gap between their values. So this part runs in float64, and where a gap is too small
even for that, the diagonal is moved by less than float32 can tell.
"""

import math
from dataclasses import replace

from braze.frontend.matrices import Matrices, where
from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.linalg import Linalg
from braze.ir.sizes import floor_power_of_two, round_up
from braze.ir.types import F32, F64, I32
from braze.passes.linear_algebra import in_registers
from braze.passes.linear_algebra.elimination import first_largest
from braze.passes.linear_algebra.jacobi import hermitian
from braze.passes.linear_algebra.loops import Results, converge, repeat
from braze.runtime.target import WARP, Target

_SMALLEST, _SMALLEST_IN_BATCH, _LARGE_BATCH = 17, 12, 256
"""For smaller matrices, Jacobi's method is quicker."""
_PROBES_IN_ALL = 1 << 15
"""With fewer eigenvalues than this, each interval is cut in more than two, to fill the GPU."""
_UNROLLED_TERMS = 8
# These are fractions of a bound on the spectrum.
_LEAST_GAP, _NUDGE, _RESOLUTION = 2.0**-43, 2.0**-23, 2.0**-54
_MOST_ATTEMPTS = 24
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def applies(op: Linalg, target: Target) -> bool:
    smallest = _SMALLEST_IN_BATCH if op.count >= _LARGE_BATCH else _SMALLEST
    is_suitable = op.routine == "syevd" and op.dtype == F32 and op.rows >= smallest
    return is_suitable and target.has_fast_float64 and bool(in_registers.tiling(op, target))


def _power_of_two_below(size: Matrices) -> Matrices:
    exponent = build.apply(Fn.AND, build.bitcast(size.parts[0], I32), 0x7F800000)
    return Matrices(build.bitcast(exponent, F32)).maximum(2.0**-126)


def _reflected(op: Linalg, a: Matrices, target: Target) -> tuple[Matrices, Matrices, Matrices]:
    """The diagonal and the elements beside it of the tridiagonal Qᵀ a Q, and Q. A zero ends the second."""
    n = op.rows
    rows, beside = in_registers.run(op, target, a)
    beside, offsets = where(beside.row_index < n - 1, beside, 0), rows.column_index - rows.row_index
    taus, tails = in_registers.reflector(rows.at(beside.row_index, beside.row_index + 1), beside, rows)
    vectors = where(offsets > 1, tails, offsets.equals(1).converted(F32))
    reflections = vectors[: n - 2, :], taus[: n - 2, :]
    (q,) = in_registers.run(replace(op, routine="orgqr"), target, Matrices.identity(a.shape, F32), *reflections)
    return rows.diagonal, beside, q


def _previous(column: Matrices) -> Matrices:
    """The column moved down by one row, with a zero on top."""
    return where(column.row_index > 0, column.at(column.row_index - 1), 0)


def _count_below(x: Matrices, diagonal: Matrices, squares: Matrices) -> Matrices:
    """The changes of sign among the leading principal minors of the matrix less x, by Sturm's theorem."""

    def iteration(k: Matrices, minor: Matrices, before: Matrices, count: Matrices, *given: Matrices) -> list[Matrices]:
        x, diagonal, squares = given
        for term in range(_UNROLLED_TERMS):
            at = k * _UNROLLED_TERMS + term
            minor, before = (diagonal.at(at) - x) * minor - squares.at(at) * before, minor
            count += (~(minor < 0).equals(before < 0)).converted(I32)
        scale = where((minor.largest_part + before.largest_part) < 2.0**-200, 2.0**500, x.filled(1))
        return [minor * scale, before * scale, count]

    carries = [x.filled(1), x.filled(0), Matrices.full(x.shape, 0, I32)]
    return repeat(diagonal.shape[-2] // _UNROLLED_TERMS, iteration, carries, x, diagonal, squares)[2]


def _eigenvalues(diagonal: Matrices, beside: Matrices) -> Matrices:
    """They come in ascending order. The spectrum must lie between -1 and 1."""
    *batch, n, _ = diagonal.shape
    probes = min(floor_power_of_two(max(_PROBES_IN_ALL // math.prod(diagonal.shape), 1)), WARP)
    # Spare rows add only eigenvalues that are too large to count. No square is zero, or a zero minor would stay so.
    row = Matrices.full((*batch, round_up(n, _UNROLLED_TERMS), 1), 0, I32).row_index
    padded = where(row < n, diagonal.at(row), 1.5), (beside * beside).at(row - 1).maximum(2.0**-120)

    def narrow(_: Matrices, low: Matrices, width: Matrices, *padded: Matrices) -> list[Matrices]:
        place, width = Matrices.full((*batch, n, probes), 0, I32), width * (1 / (probes + 1))
        counts = _count_below(low + width * (place.column_index + 1).converted(F64), *padded)
        return [low + width * (counts <= place.row_index).converted(I32).along_rows(Fn.ADD).converted(F64), width]

    rounds = math.ceil(math.log(2 / _RESOLUTION, probes + 1))
    return repeat(rounds, narrow, [diagonal.filled(-1), diagonal.filled(2)], *padded)[0]


def _nudged(diagonal: Matrices, attempt: Matrices) -> Matrices:
    """Attempt 0 changes nothing. The next adds a ramp, which keeps equal elements in order. Later ones scatter."""
    phase = diagonal.row_index.converted(F64) * ((attempt - 1) * _GOLDEN_RATIO + 1 / diagonal.shape[-2])
    return where(attempt > 0, diagonal + (phase - phase.each_part(Fn.FLOOR) - 0.5) * _NUDGE, diagonal)


def _are_apart(values: Matrices) -> Matrices:
    return (values.row_index.equals(0) | (values - _previous(values) > _LEAST_GAP)).over_all(Fn.AND)


def _separated(diagonal: Matrices, beside: Matrices, values: Matrices) -> tuple[Matrices, Matrices, Matrices]:
    """Whether this diagonal or a nearby one has distinct eigenvalues, that diagonal, and those."""

    def step(attempt: Matrices, _: Matrices, diagonal: Matrices, beside: Matrices) -> list[Matrices]:
        values = _eigenvalues(_nudged(diagonal, attempt + 1), beside)
        return [_are_apart(values), attempt + 1, values]

    carries = [diagonal[0, :].filled(0), values]
    succeeded, (attempt, values) = converge(_MOST_ATTEMPTS, step, carries, diagonal, beside, done=_are_apart(values))
    return succeeded, _nudged(diagonal, attempt), values


def _running_products(factors: Matrices) -> Matrices:
    """The cumulative products down each column."""
    (part,) = factors.parts
    return Matrices(*make(ops.Scan(len(part.shape) - 2, build.combiner(Fn.MUL, part.dtype)), part))


def _eigenvectors(diagonal: Matrices, beside: Matrices, values: Matrices) -> Matrices:
    """Eliminates from the top and from the bottom. Each vector grows from the row where the two agree best."""
    n, above, values = diagonal.shape[-2], _previous(beside), values.transposed

    def step(k: Matrices, *state: Matrices) -> list[Matrices]:
        *carries, diagonal, values, above, below = state
        found = []
        for at, pivot, pivots, squares in (k, *carries[:2], above), (n - 1 - k, *carries[2:], below):
            pivot = diagonal.at(at) - values - squares.at(at) / pivot
            pivot = where(pivot.largest_part < 1e-100, 1e-100, pivot)
            found += [pivot, pivots.with_row(at, pivot)]
        return found

    shifted = diagonal - values
    carries = [values.filled(1), shifted.filled(0)] * 2
    _, downward, _, upward = repeat(n, step, carries, diagonal, values, above * above, beside * beside)
    twist, row = first_largest(-(downward + upward - shifted).largest_part), shifted.row_index
    vectors = _running_products(where(row < twist, -beside / downward, 1)[::-1, :])[::-1, :]
    vectors *= _running_products(where(row > twist, -above / upward, 1))
    return vectors * (vectors * vectors).down_columns(Fn.ADD).each_part(Fn.RSQRT)


def syevd(op: Linalg, a: Matrices, target: Target) -> Results:
    a = hermitian(op, a)
    scale = _power_of_two_below(a.largest_part.over_all(Fn.MAX))
    diagonal, beside, q = _reflected(op, a / scale, target)
    reach = diagonal.largest_part + beside.largest_part + _previous(beside).largest_part  # of Gershgorin's discs
    bound = reach.over_all(Fn.MAX).maximum(1).converted(F64) * 1.01  # with room for the nudge
    diagonal, beside = (each.converted(F64) / bound for each in (diagonal, beside))
    exact = _eigenvalues(diagonal, beside)
    succeeded, diagonal, values = _separated(diagonal, beside, exact)
    vectors = q @ _eigenvectors(diagonal, beside, values).converted(F32)
    for _ in range(2):  # each of Newton and Schulz's steps squares what is not orthogonal
        vectors += vectors @ ((Matrices.identity(a.shape, F32) - vectors.transposed @ vectors) * 0.5)
    exact = where(exact.largest_part < 16 * _RESOLUTION, 0, exact) * bound * scale.converted(F64)
    return {"a": vectors, "w": exact.converted(F32), "info": (~succeeded).converted(I32)}
