"""Factorisations and solves: StableHLO's own, XLA's custom calls for QR, and those of `jax_compat.linalg`."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, nan

from braze.frontend.importer import Instruction, Rule, Rules
from braze.frontend.items import Tensor
from braze.frontend.matrices import Matrices, run, where
from braze.frontend.refusal import Refusal
from braze.ir.fortran import LARGEST_INTEGER
from braze.ir.functions import Fn
from braze.ir.linalg import Linalg
from braze.ir.types import C64, C128, F32, F64, I32, is_narrow_float
from braze.jax_compat.mlir import stablehlo

_OPERATIONS = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}
_SVD_METHODS = {"QR": "Q", "JACOBI": "J"}


def _routine(name: str, overwritten: Matrices, modes: str = "", reflectors: int = 0) -> Linalg:
    *batch, rows, columns = overwritten.shape
    if overwritten.dtype not in (F32, F64, C64, C128) or max(rows, columns) > LARGEST_INTEGER:
        raise Refusal(f"linear algebra on {overwritten.tensor.type}")
    return Linalg(name, overwritten.dtype, tuple(batch), rows, columns, modes, reflectors)


def _square(a: Matrices) -> Matrices:
    if a.shape[-2] != a.shape[-1]:
        raise ValueError("the matrices are not square")
    return a


def _or_nan(succeeded: Matrices, result: Matrices) -> Matrices:
    return where(succeeded, result, complex(nan, nan) if result.is_complex else nan)


def _iterate(name: str, a: Matrices, modes: str, *wanted: str) -> list[Matrices]:
    """The wanted results that a routine has, or NaNs if it fails. It sees only finite matrices, or it might not end."""
    routine = _routine(name, a, modes)
    finite = (a.largest_part < inf).over_all(Fn.AND)
    results = run(routine, a=where(finite, a, 0))
    succeeded = finite & results["info"].equals(0)
    return [_or_nan(succeeded, results[name]) for name in wanted if name in results]


def _letter(op: Instruction, flag: str, letters: str) -> str:
    """The first if the flag is set."""
    return letters[not op.value(flag)]


def _cholesky(op: Instruction, a: Matrices) -> list[Matrices]:
    lower = op.value("lower", False)
    results = run(_routine("potrf", a), a=a if lower else a.transposed)
    factor = _or_nan(results["info"].equals(0), results["a"])
    return [factor if lower else factor.transposed]


def _triangular_solve(op: Instruction, a: Matrices, b: Matrices) -> list[Matrices]:
    operation = _OPERATIONS[stablehlo.TransposeAttr(op.attribute("transpose_a")).value]
    modes = _letter(op, "left_side", "LR") + _letter(op, "lower", "LU") + operation + _letter(op, "unit_diagonal", "UN")
    return [run(_routine("trsm", b, modes), a=a, b=b)["b"]]


def _permutation(pivots: Matrices, size: int) -> Matrices:
    *batch, count, _ = pivots.shape
    if count > size:
        raise ValueError("there are more pivots than rows")
    if not count:
        return Matrices.full((*batch, size, 1), 0, I32).row_index
    return run(Linalg("permutation", I32, tuple(batch), size, count), pivots=pivots)["order"]


def _lu(op: Instruction, a: Matrices) -> list[Matrices]:
    results = run(_routine("getrf", a), a=a)
    pivots = results["pivots"] - 1
    return [results["a"], pivots, _permutation(pivots, a.shape[-2])]


def _geqrf(op: Instruction, a: Matrices) -> list[Matrices]:
    results = run(_routine("geqrf", a), a=a)
    return [results["a"], results["tau"]]


def _geqp3(op: Instruction, a: Matrices, fixed: Matrices) -> list[Matrices]:
    results = run(_routine("geqp3", a), a=a, pivots=fixed.converted(I32))
    return [results["a"], results["pivots"] if a.shape[-2] else fixed.row_index + 1, results["tau"]]


def _reflectors(a: Matrices, tau: Matrices) -> int:
    if tau.shape[-2] > min(a.shape[-2:]):
        raise ValueError("there are more factors than reflectors")
    return tau.shape[-2]


def _householder_product(op: Instruction, a: Matrices, tau: Matrices) -> list[Matrices]:
    if a.shape[-2] < a.shape[-1]:
        raise ValueError("the matrices are wide")
    if count := _reflectors(a, tau):
        return [run(_routine("orgqr", a, reflectors=count), a=a, tau=tau)["a"]]
    return [Matrices.identity(a.shape, a.dtype)]


def _ormqr(op: Instruction, a: Matrices, tau: Matrices, b: Matrices) -> list[Matrices]:
    modes = _letter(op, "left", "LR") + _letter(op, "transpose", "CN" if a.is_complex else "TN")
    if count := _reflectors(a, tau):
        return [run(_routine("ormqr", b, modes, count), a=a[:, :count], b=b, tau=tau)["b"]]
    return [b]


def _eigh(op: Instruction, a: Matrices) -> list[Matrices]:
    row, column = _square(a).row_index, a.column_index
    triangle = where(row >= column if op.value("lower") else row <= column, a, 0)
    if a.is_complex:
        triangle = where(row.equals(column), triangle.real, triangle)
    vectors, values = _iterate("syevd", triangle, _letter(op, "lower", "LU"), "a", "w")
    taken = slice(op.value("first", 0), op.value("first", 0) + op.types[1].shape[-1])
    return [vectors[:, taken], values[taken, :]]


def _svd(op: Instruction, a: Matrices) -> list[Matrices]:
    wide = a.shape[-2] < a.shape[-1]
    tall = a.transposed if wide else a
    full, first = op.value("full_matrices"), op.value("first", 0)
    job = "N" if not op.value("compute_uv") else "A" if full else "S"
    s, *vectors = _iterate("gesvd", tall, job + _SVD_METHODS.get(op.value("algorithm"), "D"), "s", "u", "v")
    taken = slice(first, first + op.types[0].shape[-1])
    if not vectors:
        return [s[taken, :]]
    u, v = vectors if tall.shape[-1] else (Matrices.identity(each.shape, each.dtype) for each in vectors)
    if not full:
        u, v = u[:, taken], v[:, taken]
    return [s[taken, :], *((v.conjugate, u.transposed) if wide else (u, v.adjoint))]


def _eig(op: Instruction, a: Matrices) -> list[Matrices]:
    modes = "".join(_letter(op, f"compute_{side}_eigenvectors", "VN") for side in ("left", "right"))
    return _iterate("geev", _square(a), modes, "w", "left", "right")


def _schur(op: Instruction, a: Matrices) -> list[Matrices]:
    return _iterate("gees", _square(a), _letter(op, "compute_schur_vectors", "VN"), "a", "z")


def _hessenberg(op: Instruction, a: Matrices) -> list[Matrices]:
    results = run(_routine("gehrd", _square(a)), a=a)
    return [results["a"], results["tau"][:-1, :]]


def _tridiagonal(op: Instruction, a: Matrices) -> list[Matrices]:
    results = run(_routine("sytrd", _square(a), _letter(op, "lower", "LU")), a=a)
    return [results["a"], results["d"], results["e"][:-1, :], results["tau"][:-1, :]]


def _sparse_solve(op: Instruction, a: Matrices, indices: Matrices, starts: Matrices, b: Matrices) -> list[Matrices]:
    """A matrix that is singular, or whose indices are out of range, gives NaN."""
    routine = replace(_routine("csrlsvqr", b, str(op.value("reorder"))), columns=a.shape[-2])
    if not routine.columns:
        return [_or_nan(b.filled(0).equals(1), b)]
    results = run(routine, a=a, indices=indices.converted(I32), starts=starts.converted(I32), b=b)
    return [_or_nan(results["info"].equals(0), results["x"])]


def _on_matrices(function: Callable[..., list[Matrices]], vectors: tuple[int, ...] = ()) -> Rule:
    """`vectors` has the positions of the operands that are such. Narrow floats are widened."""

    def rule(op: Instruction, *tensors: Tensor) -> list[Tensor]:
        given = [(Matrices.vector if index in vectors else Matrices.of)(each) for index, each in enumerate(tensors)]
        results = function(op, *(each.converted(F32) if is_narrow_float(each.dtype) else each for each in given))
        if [each.tensor.type.size for each in results] != [type.size for type in op.types]:
            raise ValueError("the results have other sizes")
        return [each.as_type(type) for each, type in zip(results, op.types)]

    return rule


RULES: Rules = {
    "stablehlo.cholesky": _on_matrices(_cholesky),
    "stablehlo.triangular_solve": _on_matrices(_triangular_solve),
    "@Qr": _on_matrices(_geqrf),
    "@ProductOfElementaryHouseholderReflectors": _on_matrices(_householder_product, (1,)),
    "@cusolver_csrlsvqr_ffi": _on_matrices(_sparse_solve, (0, 1, 2, 3)),
    "@braze_eig": _on_matrices(_eig),
    "@braze_eigh": _on_matrices(_eigh),
    "@braze_geqp3": _on_matrices(_geqp3, (1,)),
    "@braze_hessenberg": _on_matrices(_hessenberg),
    "@braze_lu": _on_matrices(_lu),
    "@braze_lu_pivots_to_permutation": _on_matrices(lambda op, pivots: [_permutation(pivots, op.type.shape[-1])], (0,)),
    "@braze_ormqr": _on_matrices(_ormqr, (1,)),
    "@braze_schur": _on_matrices(_schur),
    "@braze_svd": _on_matrices(_svd),
    "@braze_tridiagonal": _on_matrices(_tridiagonal),
}
