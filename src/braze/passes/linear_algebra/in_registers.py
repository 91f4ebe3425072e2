"""Factorisations of medium matrices, each held in the registers of a block or of a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from braze.frontend.matrices import Matrices, where
from braze.ir import movement, ops
from braze.ir.graph import make
from braze.ir.linalg import Linalg
from braze.ir.sizes import ceil_div, ceil_power_of_two, round_up
from braze.ir.types import F32, F64, I32, Shape, TensorType
from braze.passes.linear_algebra import elimination, householder
from braze.passes.linear_algebra.loops import Results
from braze.passes.rows.ops import RowOp
from braze.runtime.target import WARP, Target

VECTOR_WIDTH = 4
_THREADS, _USUAL_SHARE, _MOST_BYTES = 256, 8, 640
"""A block's threads; a thread's elements of a line, if a warp suffices; and the bytes of its lines with two vectors."""


@dataclass(frozen=True)
class InRegisters(RowOp):
    """Works on matrices [count, lines, length]. Step k derives a vector from line k, which changes the later lines.

    The first result has each line as its step found it. Each of the others has a number from every step:

    | Routine | A line is | The numbers |
    |---|---|---|
    | potrf | A column | None |
    | getrf | A column. Later exchanges of rows apply to it | The row of the pivot, from zero |
    | geqrf | A column | The new diagonal element |
    | sytrd | A row of a symmetric matrix, whose largest element is near one | The new element beside the diagonal |

    `ormqr` instead reflects all lines in every step. It also takes vectors [count, steps, length] and their factors.
    """

    routine: str
    blocks: int
    """The blocks for each matrix. They are a cluster, unless the routine is `ormqr`."""
    team: int
    """The neighbouring threads that share some lines."""
    lines: int
    """The lines that each team of threads holds."""

    @property
    def name(self) -> str:
        return self.routine

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        count, lines, _ = operands[0]
        return count * self.blocks, round_up(ceil_div(lines, self.lines * self.blocks) * self.team, WARP)

    def result_types(self, operands: ops.Types) -> ops.Results:
        (count, *extents), dtype = operands[0].shape, I32 if self.routine == "getrf" else operands[0].dtype
        has_numbers = self.routine not in ("potrf", "ormqr")
        return (operands[0], TensorType((count, min(extents)), dtype)) if has_numbers else (operands[0],)


def tiling(op: Linalg, target: Target) -> InRegisters | None:
    """None if the matrices do not fit. Few of them are spread over more threads, which shortens a step."""
    length = op.order if op.routine == "ormqr" else op.rows
    team = min(ceil_power_of_two(ceil_div(length, _USUAL_SHARE)), WARP)
    share = round_up(ceil_div(length, team), VECTOR_WIDTH) * op.dtype.itemsize
    if not target.is_gpu or op.dtype not in (F32, F64) or (VECTOR_WIDTH + 2) * share > _MOST_BYTES:
        return None
    if op.routine in ("orgqr", "ormqr"):
        blocks = ceil_div(op.rows * op.columns // length * team, VECTOR_WIDTH * _THREADS // 2)
        return InRegisters("ormqr", blocks, team, VECTOR_WIDTH)
    routine = "sytrd" if op.routine == "syevd" else op.routine
    fitting = [
        InRegisters(routine, blocks, team, lines)
        for lines in (VECTOR_WIDTH, 2 * VECTOR_WIDTH)
        if (blocks := ceil_power_of_two(ceil_div(op.columns * team, lines * _THREADS))) <= target.cluster_blocks
        and (lines + 2) * share <= _MOST_BYTES
    ]
    spreads = (each for each in fitting if fitting[-1].blocks > 1 and op.count * each.blocks <= target.cores)
    return next(spreads, min(fitting, key=lambda each: each.blocks, default=None))


def run(op: Linalg, target: Target, lines: Matrices, *others: Matrices) -> list[Matrices]:
    """The lines are the rows of the operand, and of the first result. The others are columns."""
    kernel = tiling(op, target)
    assert kernel
    matrix, *given = (movement.reshape(each.parts[0], (op.count, *each.shape[-2:])) for each in (lines, *others))
    # Every team reads the others, so they are stored first.
    found, *numbers = make(kernel, matrix, *(make(ops.Barrier(), each)[0] for each in given))
    numbers = [movement.reshape(each, (*op.batch, each.shape[1], 1)) for each in numbers]
    return [Matrices(each) for each in (movement.reshape(found, lines.shape), *numbers)]


def _for_each_column(column: Matrices, a: Matrices) -> Matrices:
    """The column as a row. A wide matrix's further columns have nothing below the diagonal, and get the last number."""
    return column.transposed.at(column=a[0, :].column_index) if a.shape[-1] > column.shape[-2] else column.transposed


def potrf(op: Linalg, a: Matrices, target: Target) -> Results:
    factor, last_pivot = elimination.scaled_by_roots(run(op, target, a.transposed)[0].transposed)
    return {"a": factor, "info": (~(last_pivot > 0)).converted(I32)}


def getrf(op: Linalg, a: Matrices, target: Target) -> Results:
    lines, chosen = run(op, target, a.transposed)
    a = lines.transposed
    pivots = _for_each_column(a.diagonal, a)
    return {"a": where((a.row_index > a.column_index) & ~pivots.equals(0), a / pivots, a), "pivots": chosen + 1}


def reflector(alpha: Matrices, beta: Matrices, tail: Matrices) -> tuple[Matrices, Matrices]:
    """LAPACK's tau and v, of the reflection that turns alpha and the tail into beta and zeros."""
    is_identity = alpha.equals(beta)
    return where(is_identity, 0, (beta - alpha) / beta), where(is_identity, 0, tail / (alpha - beta))


def geqrf(op: Linalg, a: Matrices, target: Target) -> Results:
    lines, betas = run(op, target, a.transposed)
    a = lines.transposed
    alpha, beta = (_for_each_column(each, a) for each in (a.diagonal, betas))
    taus, vectors = reflector(alpha, beta, a)
    packed = where(a.row_index > a.column_index, vectors, where(a.row_index < a.column_index, a, beta))
    return {"a": packed, "tau": taus.transposed[: betas.shape[-2], :]}


def _reflect_all(op: Linalg, target: Target, b: Matrices, a: Matrices, tau: Matrices, adjoint: bool) -> Matrices:
    lines, order = a.transposed[: tau.shape[-2], :], slice(None, None, 1 if adjoint else -1)
    offsets = lines.column_index - lines.row_index
    vectors = where(offsets > 0, lines, offsets.equals(0).converted(a.dtype))
    return run(op, target, b.transposed, vectors[order, :], tau[order, :])[0].transposed


def orgqr(op: Linalg, a: Matrices, tau: Matrices, target: Target) -> Results:
    return householder.orgqr(op, a, tau, partial(_reflect_all, op, target))


def ormqr(op: Linalg, a: Matrices, b: Matrices, tau: Matrices, target: Target) -> Results:
    return householder.ormqr(op, a, b, tau, partial(_reflect_all, op, target))
