"""LAPACK's routines in ordinary operations, which fuse with their neighbours and need no library call.

Each takes one step a column, on the whole matrix, with masks for the part that is still to do. A step reads
only what the last one left, and nothing joins the members of a batch. Each returns its results by name.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import inf, nan

from braze.frontend.matrices import Matrices, where
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.linalg import Linalg
from braze.ir.types import I32, TensorType

_MOST_UNROLLED = 4
"""Up to this size, what needs no reduction is written out element by element. The rest is one kernel as a loop."""
_MANY_SIDES, _MANY_IN_ALL = 64, 1 << 13
Results = dict[str, Matrices]


def has_many_sides(op: Linalg) -> bool:
    """Whether a solve has so many right-hand sides that steps over all of them are slow."""
    sides = op.rows * op.columns // op.order
    return sides >= _MANY_SIDES and op.count * sides >= _MANY_IN_ALL


def _repeat(
    trips: int, step: Callable[..., Sequence[Matrices]], carries: Sequence[Matrices], *invariants: Matrices
) -> Sequence[Matrices]:
    """The carries after `step(k, *carries, *invariants)` has given new ones for each k below `trips`."""

    def flat(matrices: Sequence[Matrices]) -> list[Value]:
        return [part for each in matrices for part in each.parts]

    def like(models: Sequence[Matrices], values: Iterator[Value]) -> list[Matrices]:
        return [Matrices(*(next(values) for _ in model.parts)) for model in models]

    def body(k: Value, *values: Value) -> list[Value]:
        return flat(step(Matrices(k), *like([*carries, *invariants], iter(values))))

    return like(carries, iter(build.counted_loop(trips, body, *flat([*carries, *invariants]))))


def _assemble(position: Matrices, pieces: dict[int, Matrices], elsewhere: Matrices) -> Matrices:
    return reduce(lambda whole, at: where(position.equals(at), pieces[at], whole), pieces, elsewhere)


def _cholesky_by_elements(a: Matrices) -> tuple[Matrices, Matrices]:
    n, factor = a.shape[-1], dict[int, Matrices]()
    for j in range(n):
        for i in range(j, n):
            rest = a[i, j]
            for k in range(j):
                rest -= factor[i * n + k] * factor[j * n + k].conjugate
            factor[i * n + j] = rest.real.each_part(Fn.SQRT) if i == j else rest / factor[j * n + j]
    position = a.row_index * Matrices(build.constant(n, I32)) + a.column_index
    return _assemble(position, factor, Matrices.full(a.shape, 0, a.dtype)), factor[n * n - 1]


def _cholesky_by_columns(a: Matrices) -> tuple[Matrices, Matrices]:
    """Columns are scaled afterwards, which keeps square roots out of the chain of steps."""

    def step(k: Matrices, a: Matrices) -> list[Matrices]:
        column, pivot = a.at(column=k), a.at(k, k).real
        return [where(a.column_index > k, a - column * (column.adjoint / where(pivot > 0, pivot, nan)), a)]

    last = a.shape[-1] - 1
    (a,) = _repeat(last, step, [a])
    roots = a.diagonal.real.transposed.each_part(Fn.SQRT)
    return where(a.row_index.equals(a.column_index), roots, a / roots), a[last, last].real


def potrf(op: Linalg, a: Matrices) -> Results:
    """A pivot that is not positive spoils all later ones, so the last tells whether any failed."""
    factor, last_pivot = (_cholesky_by_elements if op.rows <= _MOST_UNROLLED else _cholesky_by_columns)(a)
    return {"a": factor, "info": (last_pivot > 0).each_part(Fn.NOT).converted(I32)}


def _substitute_by_elements(a: Matrices, b: Matrices, unit: bool) -> Matrices:
    """Solves a x = b for a lower triangle."""
    rows: dict[int, Matrices] = {}
    for i in range(a.shape[-1]):
        rest = b[i, :]
        for k in range(i):
            rest -= a[i, k] * rows[k]
        rows[i] = rest if unit else rest / a[i, i]
    if len(rows) <= _MOST_UNROLLED:
        return _assemble(b.row_index, rows, rows.pop(0))
    pieces = zip(*(row.parts for row in rows.values()))
    return Matrices(*(movement.concatenate(part, len(b.shape) - 2) for part in pieces))


def _substitute_by_columns(a: Matrices, b: Matrices, unit: bool) -> Matrices:
    def step(k: Matrices, b: Matrices, a: Matrices) -> list[Matrices]:
        solved = b.at(k) if unit else b.at(k) / a.at(k, k)
        return [where(b.row_index > k, b - a.at(column=k) * solved, b)]

    (b,) = _repeat(a.shape[-1] - 1, step, [b], a)
    return b if unit else b / a.diagonal


def trsm(op: Linalg, a: Matrices, b: Matrices) -> Results:
    side, triangle, operation, diagonal = tuple(op.modes)
    transposes = (operation != "N") != (side == "R")
    a = a.conjugate if operation == "C" else a
    # Read backwards, an upper triangle is a lower one.
    order = slice(None, None, 1 if (triangle == "L") != transposes else -1)
    a, b = a.transposed if transposes else a, b if side == "L" else b.transposed
    substitute = _substitute_by_elements if op.order <= _MOST_UNROLLED or has_many_sides(op) else _substitute_by_columns
    x = substitute(a[order, order], b[order, :], diagonal == "U")[order, :]
    return {"b": x if side == "L" else x.transposed}


def _first_largest(sizes: Matrices) -> Matrices:
    """The row of the largest element in a column that has no NaN."""

    def better(size: Value, row: Value, other_size: Value, other_row: Value) -> list[Value]:
        tie = build.apply(Fn.AND, build.apply(Fn.EQ, size, other_size), build.apply(Fn.LT, row, other_row))
        stays = build.apply(Fn.OR, build.apply(Fn.LT, other_size, size), tie)
        return [build.select(stays, size, other_size), build.select(stays, row, other_row)]

    *batch, rows, _ = sizes.shape
    op = ops.Reduce((len(batch),), trace([TensorType((), sizes.dtype), TensorType((), I32)] * 2, better))
    identities = build.constant(-inf, sizes.dtype), build.constant(rows, I32)
    return Matrices(movement.reshape(make(op, *sizes.parts, *sizes.row_index.parts, *identities)[1], (*batch, 1, 1)))


def _exchanged(rows: Matrices, first: Matrices, second: Matrices) -> Matrices:
    return where(rows.equals(first), second, where(rows.equals(second), first, rows))


def getrf(op: Linalg, a: Matrices) -> Results:
    def step(k: Matrices, a: Matrices, pivots: Matrices) -> list[Matrices]:
        sizes = a.at(column=k).each_part(Fn.ABS).join_parts(Fn.ADD)
        chosen = _first_largest(where(sizes.row_index < k, -1, where(sizes.equals(sizes), sizes, inf)))
        sources = _exchanged(sizes.row_index, k, chosen)
        moved, column, pivot = a.at(sources), a.at(sources, k), a.at(chosen, k)
        multipliers = where(pivot.equals(0), column, column / pivot)
        below = where(a.column_index > k, moved - multipliers * a.at(chosen), multipliers)
        changes = (a.row_index > k) & (a.column_index >= k)
        return [where(changes, below, moved), where(pivots.row_index.equals(k), chosen + 1, pivots)]

    steps = min(op.rows, op.columns)
    # The last row has nothing below it, and is its own pivot.
    pivots = Matrices.full((*op.batch, steps, 1), op.rows, I32)
    a, pivots = _repeat(min(op.rows - 1, op.columns), step, [a, pivots])
    return {"a": a, "pivots": pivots}


def permutation(op: Linalg, pivots: Matrices) -> Results:
    """Each row follows the exchanges back to where it began, independently of the others."""

    def step(k: Matrices, rows: Matrices, pivots: Matrices) -> list[Matrices]:
        k = op.columns - 1 - k
        return [_exchanged(rows, k, pivots.at(k))]

    pivots = where((pivots >= 0) & (pivots < op.rows), pivots, pivots.row_index)
    rows = Matrices.full((*op.batch, op.rows, 1), 0, I32).row_index
    if op.columns > _MOST_UNROLLED:
        return {"order": _repeat(op.columns, step, [rows], pivots)[0]}
    for k in range(op.columns):
        (rows,) = step(Matrices(build.constant(k, I32)), rows, pivots)
    return {"order": rows}


def _reflect(b: Matrices, column: Matrices, tau: Matrices, k: Matrices) -> Matrices:
    """Applies I - tau v vᴴ, where v is one at row k and `column` below that."""
    v = where(column.row_index > k, column, column.row_index.equals(k).converted(column.dtype))
    acts = b.row_index >= k
    return where(acts, b - v * (tau * where(acts, v.conjugate * b, 0).down_columns(Fn.ADD)), b)


def geqrf(op: Linalg, a: Matrices) -> Results:
    def step(k: Matrices, a: Matrices, taus: Matrices) -> list[Matrices]:
        column, alpha = a.at(column=k), a.at(k, k)
        tail = where(column.row_index > k, column, 0)
        largest = tail.each_part(Fn.ABS).join_parts(Fn.MAX).down_columns(Fn.MAX)
        scale = largest.maximum(alpha.each_part(Fn.ABS).join_parts(Fn.MAX))  # keeps the squares in range
        squares = (tail / scale).squared_magnitude.down_columns(Fn.ADD) + (alpha / scale).squared_magnitude
        norm = scale * squares.each_part(Fn.SQRT)
        beta = where(alpha.real < 0, norm, norm.each_part(Fn.NEG))
        done = largest.equals(0) & alpha.equals(alpha.real) if a.is_complex else largest.equals(0)
        tau, v = where(done, 0, (alpha - beta).each_part(Fn.NEG) / beta), where(done, 0, tail / (alpha - beta))
        packed = where(column.row_index > k, v, where(column.row_index < k, column, where(done, alpha, beta)))
        right = where(a.column_index > k, _reflect(a, v, tau.conjugate, k), a)
        return [where(a.column_index.equals(k), packed, right), where(taus.row_index.equals(k), tau, taus)]

    steps = min(op.rows, op.columns)
    a, taus = _repeat(steps, step, [a, Matrices.full((*op.batch, steps, 1), 0, op.dtype)])
    return {"a": a, "tau": taus}


def _reflect_all(b: Matrices, a: Matrices, tau: Matrices, adjoint: bool) -> Matrices:
    """Q b, or Qᴴ b."""
    count = tau.shape[-2]

    def step(k: Matrices, b: Matrices, a: Matrices, tau: Matrices) -> list[Matrices]:
        k = k if adjoint else count - 1 - k
        return [_reflect(b, a.at(column=k), tau.at(k), k)]

    return _repeat(count, step, [b], a, tau.conjugate if adjoint else tau)[0]


def orgqr(op: Linalg, a: Matrices, tau: Matrices) -> Results:
    return {"a": _reflect_all(Matrices.identity(a.shape, a.dtype), a, tau, adjoint=False)}


def ormqr(op: Linalg, a: Matrices, b: Matrices, tau: Matrices) -> Results:
    side, adjoint = op.modes[0], op.modes[1] != "N"
    product = _reflect_all(b, a, tau, adjoint) if side == "L" else _reflect_all(b.adjoint, a, tau, not adjoint).adjoint
    return {"b": product}
