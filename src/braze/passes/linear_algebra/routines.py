"""Decides how linear algebra and Fourier transforms run: as ordinary operations, or in a library."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from braze.frontend.matrices import load_all
from braze.ir import build
from braze.ir.graph import Graph, Node, Op, Value, make
from braze.ir.linalg import Fft, Linalg, Routine
from braze.ir.types import F32, F64, component_type
from braze.passes.library import LibraryOp
from braze.passes.linear_algebra import elimination, fourier, householder, in_registers, jacobi, tridiagonal
from braze.passes.linear_algebra.loops import Results
from braze.passes.linear_algebra.siblings import join_siblings
from braze.passes.linear_algebra.substitution import substitute_in_kernel
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.target import Target

_TINY, _SMALL, _SMALL_IN_BATCH = 11, 16, 64
_LARGE_BATCH, _HUGE_BATCH = 32, 256
_SOME_SIDES, _SIDES_TO_FILL, _LARGEST_SUBSTITUTED = 16, 4096, 256
_QUICK_IN_BATCH = {"potrf": 20, "getrf": 24}
"""Up to these orders, ordinary operations factor a large batch more quickly than the kernels that use registers."""
_BATCHED_SVD = range(29, 33)
"""The orders at which cuSOLVER's batched routine is the quicker."""
_LARGEST_LONE_LU = 384
_LARGEST_ROTATED_ON_HOST = 4
_STEPS_PER_MEMBER = 16
_MOST_STEPS = {"getrf": 512, "geqrf": 512, "orgqr": 512, "ormqr": 512, "gesvd": 256, "syevd": 32}
"""cuSOLVER takes these one matrix a call, or is slow on small ones. So a larger batch is generated to a larger size."""
_ITERATIVE = ("syevd", "gesvd")

_GENERATED: dict[str, Callable[..., Results]] = {
    "potrf": elimination.potrf,
    "trsm": elimination.trsm,
    "getrf": elimination.getrf,
    "permutation": elimination.permutation,
    "geqrf": householder.geqrf,
    "orgqr": householder.orgqr,
    "ormqr": householder.ormqr,
    "syevd": jacobi.syevd,
    "gesvd": jacobi.gesvd,
}
_IN_REGISTERS: dict[str, Callable[..., Results]] = {
    "potrf": in_registers.potrf,
    "getrf": in_registers.getrf,
    "geqrf": in_registers.geqrf,
    "orgqr": in_registers.orgqr,
    "ormqr": in_registers.ormqr,
}


def lower_routines(graph: Graph, target: Target) -> Graph:
    """What this builds is meant to be simplified."""
    return join_siblings(_lowered(graph, target, in_loop=False)) if contains(graph, Routine) else graph


def _lowered(graph: Graph, target: Target, *, in_loop: bool) -> Graph:
    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, Linalg) and (method := _method(op, target, in_loop=in_loop)):
            return _generate(method, op, operands)
        if isinstance(op, Fft) and target.is_gpu and (found := fourier.transform_by_lines(op, operands[0], target)):
            return [found]
        if isinstance(op, Fft) and op.kind == "IRFFT" and target.is_gpu:
            return _library_call(replace(op, spoils_input=True), [fourier.hermitian(op, *operands)])[:1]
        return _library_call(op, operands) if isinstance(op, Linalg | Fft) else build.remake(op, operands)

    return rebuild_with_inner(graph, rule, partial(_lowered, target=target), in_loop)


def _library_call(op: Linalg | Fft, operands: Sequence[Value]) -> Sequence[Value]:
    return make(LibraryOp(op, op.result_types([operand.type for operand in operands])), *operands)


def _method(op: Linalg, target: Target, *, in_loop: bool) -> Callable[..., Results] | None:
    """None leaves it to the library."""
    if in_loop and target.is_gpu and _may_join_loop(op):
        return _GENERATED[op.routine]
    if tridiagonal.applies(op, target):
        return partial(tridiagonal.syevd, target=target)
    if _suits_registers(op, target):
        return partial(_IN_REGISTERS[op.routine], target=target)
    if _is_generated(op, target):
        return _GENERATED[op.routine]
    return partial(elimination.trsm, substitute=substitute_in_kernel) if _suits_substitution(op, target) else None


def _steps(op: Linalg) -> int:
    return op.reflectors or (op.order if op.routine == "trsm" else min(op.rows, op.columns))


def _may_join_loop(op: Linalg) -> bool:
    """Whether it is so small that a quicker routine would not make up for keeping its loop out of one kernel."""
    is_direct = op.routine in _IN_REGISTERS or (op.routine == "trsm" and not elimination.has_many_sides(op))
    return is_direct and (op.order if op.routine == "trsm" else max(op.rows, op.columns)) <= _SMALL_IN_BATCH // 2


def _suits_registers(op: Linalg, target: Target) -> bool:
    """Small matrices stay ordinary operations, which fuse with their neighbours."""
    smallest = (_QUICK_IN_BATCH.get(op.routine, _SMALL) if op.count >= _LARGE_BATCH else _SMALL) + 1
    kernel = op.routine in _IN_REGISTERS and _steps(op) >= smallest and in_registers.tiling(op, target)
    if op.routine == "getrf" and op.count == 1 and _steps(op) > _LARGEST_LONE_LU:
        return False
    return bool(kernel and (kernel.blocks == 1 or op.routine != "potrf"))


def _suits_substitution(op: Linalg, target: Target) -> bool:
    if op.routine != "trsm" or op.dtype not in (F32, F64) or not target.is_gpu:
        return False
    largest = _LARGEST_SUBSTITUTED if op.count * op.sides >= _SIDES_TO_FILL else _LARGEST_SUBSTITUTED // 2
    return op.sides >= _SOME_SIDES and op.order <= largest


def _is_generated(op: Linalg, target: Target) -> bool:
    if op.routine == "permutation":
        return True
    if op.routine not in _GENERATED or (op.routine == "gesvd" and op.modes[1] == "Q"):
        return False
    if not target.is_gpu:
        size = op.order if op.routine in ("trsm", "ormqr") else max(op.rows, op.columns)
        if op.routine in _ITERATIVE:
            return size <= _LARGEST_ROTATED_ON_HOST and op.count >= _HUGE_BATCH
        return size <= _SMALL
    steps = _steps(op)
    if op.routine == "syevd" and op.count >= _HUGE_BATCH:  # the library then has the quicker method
        return steps <= _TINY
    if op.routine == "syevd" and component_type(op.dtype) == F64:
        return steps <= _SMALL
    if op.routine == "gesvd" and op.count >= _HUGE_BATCH and op.rows == steps in _BATCHED_SVD:
        return False
    if op.routine == "gesvd" and steps > _SMALL_IN_BATCH:  # it no longer fits shared memory
        return op.count >= _LARGE_BATCH // 2 and steps <= _MOST_STEPS["gesvd"]
    if op.routine in _MOST_STEPS:
        return steps <= min(_STEPS_PER_MEMBER * op.count, _MOST_STEPS[op.routine])
    if op.routine == "trsm" and op.sides < _SOME_SIDES:
        return steps <= _LARGEST_SUBSTITUTED // 2
    if op.count < _LARGE_BATCH or (op.routine == "trsm" and elimination.has_many_sides(op)):
        return steps <= _SMALL
    return steps <= (_SMALL if _suits_substitution(op, target) else _SMALL_IN_BATCH)


def _generate(method: Callable[..., Results], op: Linalg, operands: Sequence[Value]) -> list[Value]:
    """The results that are left out are those that the frontend ignores."""
    found = method(op, **load_all(op.operands, operands))
    types = op.result_types([operand.type for operand in operands])
    return [found[name].stored() if name in found else build.undefined(type) for name, type in zip(op.results, types)]
