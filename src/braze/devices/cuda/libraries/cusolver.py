"""Chooses cuSOLVER's or cuBLAS's function for each of LAPACK's routines, and lists its arguments."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from braze.devices.cuda.libraries.cublaslt.library import DATA_TYPES
from braze.devices.cuda.libraries.dispatch import RoutineLibrary
from braze.devices.cuda.libraries.math_libraries import cublas, cusolver
from braze.devices.cuda.libraries.solver_plans import Handles, HostPlan, Place, SolverPlan, SparsePlan
from braze.ir.fortran import LARGEST_INTEGER
from braze.ir.linalg import Linalg
from braze.ir.types import component_type

_SIDES, _TRIANGLES, _OPERATIONS, _DIAGONALS = "LR", "LU", "NTC", "NU"
"""LAPACK's letters, in the order of cuBLAS's enumerations."""
_VECTORS = 1
"""CUSOLVER_EIG_MODE_VECTOR."""

_MOST_BATCHED_JACOBI = 32
_MOST_JACOBI = 1024
"""Beyond this size, the QR method finds singular values sooner."""
_ROWS_PER_MEMBER = 128
"""cuBLAS's batched routines give each matrix one block, so they pay only if the batch is large for the size."""
_MOST_EIGENPROBLEMS = 1024
"""The limit for one call, whose workspace grows with their number."""


def _batches_well(op: Linalg) -> bool:
    return op.count > 1 and max(op.rows, op.columns) <= _ROWS_PER_MEMBER * op.count


def _scalar(op: Linalg, value: int) -> np.ndarray:
    return np.array(value, op.dtype)


def _potrf(op: Linalg, plan: SolverPlan) -> None:
    lower, n = _TRIANGLES.index("L"), op.rows
    if _batches_well(op):
        plan.batched("potrf", lower, n, plan.pointers("a"), n, plan["info"], library=cusolver)
    else:
        arguments = lower, n, plan["a"], n
        plan.each("potrf", *arguments, *plan.work("potrf", *arguments), plan["info"])


def _trsm(op: Linalg, plan: SolverPlan) -> None:
    modes = map(str.index, (_SIDES, _TRIANGLES, _OPERATIONS, _DIAGONALS), op.modes)
    problem = *modes, op.rows, op.columns, _scalar(op, 1)
    if _batches_well(op):
        plan.batched("trsm", *problem, plan.pointers("a"), op.order, plan.pointers("b"), op.rows)
    else:
        plan.each("trsm", *problem, plan["a"], op.order, plan["b"], op.rows, library=cublas)


def _getrf(op: Linalg, plan: SolverPlan) -> None:
    """cuBLAS has a batched routine, but it gives wrong factors for a singular matrix."""
    arguments = op.rows, op.columns, plan["a"], op.rows
    plan.each("getrf", *arguments, plan.work("getrf", *arguments)[0], plan["pivots"], plan["info"])


def _geqrf(op: Linalg, plan: SolverPlan) -> None:
    if _batches_well(op):
        host_info = np.zeros(1, np.int32)
        plan.batched("geqrf", op.rows, op.columns, plan.pointers("a"), op.rows, plan.pointers("tau"), host_info)
    else:
        arguments = op.rows, op.columns, plan["a"], op.rows
        plan.each("geqrf", *arguments, plan["tau"], *plan.work("geqrf", *arguments), plan["info"])


def _each_with_work(plan: SolverPlan, routine: str, *arguments: Place | int) -> None:
    plan.each(routine, *arguments, *plan.work(routine, *arguments), plan["info"])


def _orgqr(op: Linalg, plan: SolverPlan) -> None:
    _each_with_work(plan, "orgqr", op.rows, op.columns, op.reflectors, plan["a"], op.rows, plan["tau"])


def _ormqr(op: Linalg, plan: SolverPlan) -> None:
    problem = _SIDES.index(op.modes[0]), _OPERATIONS.index(op.modes[1]), op.rows, op.columns, op.reflectors
    _each_with_work(plan, "ormqr", *problem, plan["a"], op.order, plan["tau"], plan["b"], op.rows)


def _sytrd(op: Linalg, plan: SolverPlan) -> None:
    results = plan["d"], plan["e"], plan["tau"]
    _each_with_work(plan, "sytrd", _TRIANGLES.index(op.modes), op.rows, plan["a"], op.rows, *results)


def _syevd(op: Linalg, plan: SolverPlan) -> None:
    n = op.rows
    problem = _VECTORS, _TRIANGLES.index(op.modes), n
    group = min(op.count, _MOST_EIGENPROBLEMS, LARGEST_INTEGER // plan["a"].stride)
    if group <= 1:
        _each_with_work(plan, "syevd", *problem, plan["a"], n, plan["w"])
    elif n <= _MOST_BATCHED_JACOBI:
        arguments, settings = (*problem, plan["a"], n, plan["w"]), plan.handles.get(cusolver, "create_syevj_info")
        work = plan.work("syevj_batched", *arguments, settings, op.count)
        plan.batched("syevj", *arguments, *work, plan["info"], settings, library=cusolver)
    else:
        type, real = DATA_TYPES[op.dtype], DATA_TYPES[component_type(op.dtype)]
        typed = plan.handles.get(cusolver, "create_params"), *problem, type, plan["a"], n, real, plan["w"], type
        size, host_size = plan.ask_size("xsyev_batched", *typed, group)
        buffers = plan.scratch(size), size, np.empty(host_size + 1, np.uint8), host_size
        for first in range(0, op.count, group):
            plan.add(cusolver, "xsyev_batched", [first], *typed, *buffers, plan["info"], min(group, op.count - first))


def _gesvd_jacobi(op: Linalg, plan: SolverPlan) -> None:
    job, m, n = op.modes[0], op.rows, op.columns
    batched = op.count > 1 and m <= _MOST_BATCHED_JACOBI and (job != "S" or m == n)
    if job == "N":  # the routines need room for the vectors all the same
        matrices, columns = (op.count, m) if batched else (1, n)
        u, v = (plan.scratch(matrices * size * op.dtype.itemsize) for size in (m * columns, n * n))
    else:
        u, v = plan["u"], plan["v"]
    arguments, settings = (m, n, plan["a"], m, plan["s"], u, m, v, n), plan.handles.get(cusolver, "create_gesvdj_info")
    vectors, economy = int(job != "N"), int(job != "A")
    if batched:
        work = plan.work("gesvdj_batched", vectors, *arguments, settings, op.count)
        plan.batched("gesvdj", vectors, *arguments, *work, plan["info"], settings, library=cusolver)
    else:
        work = plan.work("gesvdj", vectors, economy, *arguments, settings)
        plan.each("gesvdj", vectors, economy, *arguments, *work, plan["info"], settings)


def _gesvd(op: Linalg, plan: SolverPlan) -> None:
    (job, method), m, n = tuple(op.modes), op.rows, op.columns
    if method == "J" or (method == "D" and m <= _MOST_JACOBI):
        return _gesvd_jacobi(op, plan)
    u, adjoint = (0, 0) if job == "N" else (plan["u"], plan.scratch(n * n * op.dtype.itemsize))
    work = *plan.work("gesvd", m, n), plan.scratch(5 * n * op.dtype.itemsize)
    plan.each("gesvd", ord(job), ord(job), m, n, plan["a"], m, plan["s"], u, m, adjoint, n, *work, plan["info"])
    if job != "N":
        terms = _scalar(op, 1), adjoint, n, _scalar(op, 0), adjoint, n
        plan.each("geam", *map(_OPERATIONS.index, "CN"), n, n, *terms, plan["v"], n, library=cublas)


_ROUTINES: dict[str, Callable[[Linalg, SolverPlan], None]] = {
    "potrf": _potrf,
    "trsm": _trsm,
    "getrf": _getrf,
    "geqrf": _geqrf,
    "orgqr": _orgqr,
    "ormqr": _ormqr,
    "syevd": _syevd,
    "sytrd": _sytrd,
    "gesvd": _gesvd,
}


class Cusolver(RoutineLibrary[Linalg]):
    @cached_property
    def _handles(self) -> Handles:
        return Handles(self.context)

    def make_plan(self, call: Linalg) -> SolverPlan | HostPlan:
        if call.routine == "csrlsvqr":
            return SparsePlan(call, self._handles, self.device)
        if call.routine not in _ROUTINES:
            return HostPlan(call, self.device)
        plan = SolverPlan(call, self._handles, self.device)
        _ROUTINES[call.routine](call, plan)
        return plan
