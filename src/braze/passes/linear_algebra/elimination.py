"""Cholesky, LU and triangular solves in ordinary operations, which fuse with their neighbours.

Each takes one step a column, on the whole matrix, with masks for the part that is still to do. A step reads
only what the last one left, and nothing joins the members of a batch. Each returns its results by name.
"""

from collections.abc import Callable
from functools import reduce
from math import inf, nan

from braze.frontend.matrices import Matrices, where
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.linalg import Linalg
from braze.ir.types import I32, TensorType
from braze.passes.linear_algebra.loops import Results, repeat

_MOST_UNROLLED = 4
"""Up to this size, what needs no reduction is written out element by element. The rest is one kernel as a loop."""
_FILLS_THE_DEVICE = 1 << 18
"""With so many elements in a batch, the work of a step counts for more than its latency."""
_MANY_SIDES, _MANY_IN_ALL = 64, 1 << 13


def has_many_sides(op: Linalg) -> bool:
    """Whether a solve has so many right-hand sides that steps over all of them are slow."""
    return op.sides >= _MANY_SIDES and op.count * op.sides >= _MANY_IN_ALL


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

    return scaled_by_roots(*repeat(a.shape[-1] - 1, step, [a]))


def _cholesky_by_products(a: Matrices) -> tuple[Matrices, Matrices]:
    """The left-looking form: a step takes longer, but writes only one row of the adjoint, and so is much less work.

    The diagonal is kept apart, so the rows that are still to do have a weight of zero and no infinite variance.
    """

    def step(k: Matrices, upper: Matrices, diagonal: Matrices) -> list[Matrices]:
        row = upper.at(k) - (upper * upper.at(column=k).conjugate).down_columns(Fn.ADD)
        pivot = diagonal.at(k) + row.at(column=k).real
        root = where(pivot > 0, pivot, nan).each_part(Fn.SQRT)
        return [upper.with_row(k, where(row.column_index > k, row / root, 0)), diagonal.with_row(k, root)]

    order = a.shape[-1]
    upper, roots = repeat(order, step, [where(a.column_index > a.row_index, a.adjoint, 0), a.diagonal.real])
    return where(a.row_index.equals(a.column_index), roots, upper.adjoint), roots[order - 1, 0]


def scaled_by_roots(a: Matrices) -> tuple[Matrices, Matrices]:
    """Cholesky's factor from the columns as elimination leaves them, and the last pivot."""
    last = a.shape[-1] - 1
    roots = a.diagonal.real.transposed.each_part(Fn.SQRT)
    return where(a.row_index.equals(a.column_index), roots, a / roots), a[last, last].real


def potrf(op: Linalg, a: Matrices) -> Results:
    """A pivot that is not positive spoils all later ones, so the last tells whether any failed."""
    looped = _cholesky_by_products if op.count * op.rows**2 >= _FILLS_THE_DEVICE else _cholesky_by_columns
    factor, last_pivot = (_cholesky_by_elements if op.rows <= _MOST_UNROLLED else looped)(a)
    return {"a": factor, "info": (~(last_pivot > 0)).converted(I32)}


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

    (b,) = repeat(a.shape[-1] - 1, step, [b], a)
    return b if unit else b / a.diagonal


def trsm(op: Linalg, a: Matrices, b: Matrices, substitute: Callable[..., Matrices] | None = None) -> Results:
    """`substitute` solves for a lower triangle on the left."""
    side, triangle, operation, diagonal = tuple(op.modes)
    transposes = (operation != "N") != (side == "R")
    a = a.conjugate if operation == "C" else a
    # Read backwards, an upper triangle is a lower one.
    order = slice(None, None, 1 if (triangle == "L") != transposes else -1)
    a, b = a.transposed if transposes else a, b if side == "L" else b.transposed
    if not substitute:
        is_written_out = op.order <= _MOST_UNROLLED or has_many_sides(op)
        substitute = _substitute_by_elements if is_written_out else _substitute_by_columns
    x = substitute(a[order, order], b[order, :], diagonal == "U")[order, :]
    return {"b": x if side == "L" else x.transposed}


def first_largest(sizes: Matrices) -> Matrices:
    """The row of the largest element in each column, which has no NaN."""

    def better(size: Value, row: Value, other_size: Value, other_row: Value) -> list[Value]:
        tie = build.apply(Fn.AND, build.apply(Fn.EQ, size, other_size), build.apply(Fn.LT, row, other_row))
        stays = build.apply(Fn.OR, build.apply(Fn.LT, other_size, size), tie)
        return [build.select(stays, size, other_size), build.select(stays, row, other_row)]

    *batch, rows, columns = sizes.shape
    op = ops.Reduce((len(batch),), trace([TensorType((), sizes.dtype), TensorType((), I32)] * 2, better))
    identities = build.constant(-inf, sizes.dtype), build.constant(rows, I32)
    _, row = make(op, *sizes.parts, *sizes.row_index.parts, *identities)
    return Matrices(movement.reshape(row, (*batch, 1, columns)))


def _exchanged(rows: Matrices, first: Matrices, second: Matrices) -> Matrices:
    return where(rows.equals(first), second, where(rows.equals(second), first, rows))


def getrf(op: Linalg, a: Matrices) -> Results:
    def step(k: Matrices, a: Matrices, pivots: Matrices) -> list[Matrices]:
        sizes = a.at(column=k).each_part(Fn.ABS).join_parts(Fn.ADD)
        chosen = first_largest(where(sizes.row_index < k, -1, where(sizes.equals(sizes), sizes, inf)))
        sources = _exchanged(sizes.row_index, k, chosen)
        moved, column, pivot = a.at(sources), a.at(sources, k), a.at(chosen, k)
        multipliers = where(pivot.equals(0), column, column / pivot)
        below = where(a.column_index > k, moved - multipliers * a.at(chosen), multipliers)
        changes = (a.row_index > k) & (a.column_index >= k)
        return [where(changes, below, moved), where(pivots.row_index.equals(k), chosen + 1, pivots)]

    steps = min(op.rows, op.columns)
    # The last row has nothing below it, and is its own pivot.
    pivots = Matrices.full((*op.batch, steps, 1), op.rows, I32)
    a, pivots = repeat(min(op.rows - 1, op.columns), step, [a, pivots])
    return {"a": a, "pivots": pivots}


def permutation(op: Linalg, pivots: Matrices) -> Results:
    """Each row follows the exchanges back to where it began, independently of the others."""

    def step(k: Matrices, rows: Matrices, pivots: Matrices) -> list[Matrices]:
        k = op.columns - 1 - k
        return [_exchanged(rows, k, pivots.at(k))]

    pivots = where((pivots >= 0) & (pivots < op.rows), pivots, pivots.row_index)
    rows = Matrices.full((*op.batch, op.rows, 1), 0, I32).row_index
    return {"order": repeat(op.columns, step, [rows], pivots, unrolled=op.columns <= _MOST_UNROLLED)[0]}
