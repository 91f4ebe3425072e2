"""QR by Householder's reflections, in ordinary operations. Each step makes or applies one reflection."""

from collections.abc import Callable

from braze.frontend.matrices import Matrices, where
from braze.ir.functions import Fn
from braze.ir.linalg import Linalg
from braze.passes.linear_algebra.loops import Results, repeat


def _reflect(b: Matrices, column: Matrices, tau: Matrices, k: Matrices) -> Matrices:
    """Applies I - tau v vᴴ, where v is one at row k and `column` below that."""
    v = where(column.row_index > k, column, column.row_index.equals(k).converted(column.dtype))
    acts = b.row_index >= k
    return where(acts, b - v * (tau * where(acts, v.conjugate * b, 0).down_columns(Fn.ADD)), b)


def geqrf(op: Linalg, a: Matrices) -> Results:
    def step(k: Matrices, a: Matrices, taus: Matrices) -> list[Matrices]:
        column, alpha = a.at(column=k), a.at(k, k)
        tail = where(column.row_index > k, column, 0)
        largest = tail.largest_part.down_columns(Fn.MAX)
        scale = largest.maximum(alpha.largest_part)  # keeps the squares in range
        squares = (tail / scale).squared_magnitude.down_columns(Fn.ADD) + (alpha / scale).squared_magnitude
        norm = scale * squares.each_part(Fn.SQRT)
        beta = where(alpha.real < 0, norm, -norm)
        done = largest.equals(0) & alpha.equals(alpha.real) if a.is_complex else largest.equals(0)
        tau, v = where(done, 0, -(alpha - beta) / beta), where(done, 0, tail / (alpha - beta))
        packed = where(column.row_index > k, v, where(column.row_index < k, column, where(done, alpha, beta)))
        right = where(a.column_index > k, _reflect(a, v, tau.conjugate, k), a)
        return [where(a.column_index.equals(k), packed, right), where(taus.row_index.equals(k), tau, taus)]

    steps = min(op.rows, op.columns)
    a, taus = repeat(steps, step, [a, Matrices.full((*op.batch, steps, 1), 0, op.dtype)])
    return {"a": a, "tau": taus}


def reflect_all(b: Matrices, a: Matrices, tau: Matrices, adjoint: bool) -> Matrices:
    """Q b, or Qᴴ b."""
    count = tau.shape[-2]

    def step(k: Matrices, b: Matrices, a: Matrices, tau: Matrices) -> list[Matrices]:
        k = k if adjoint else count - 1 - k
        return [_reflect(b, a.at(column=k), tau.at(k), k)]

    return repeat(count, step, [b], a, tau.conjugate if adjoint else tau)[0]


def orgqr(op: Linalg, a: Matrices, tau: Matrices, apply: Callable[..., Matrices] = reflect_all) -> Results:
    return {"a": apply(Matrices.identity(a.shape, a.dtype), a, tau, adjoint=False)}


def ormqr(op: Linalg, a: Matrices, b: Matrices, tau: Matrices, apply: Callable[..., Matrices] = reflect_all) -> Results:
    side, adjoint = op.modes[0], op.modes[1] != "N"
    product = apply(b, a, tau, adjoint) if side == "L" else apply(b.adjoint, a, tau, not adjoint).adjoint
    return {"b": product}
