"""Runs the routines of `linalg` on NumPy arrays, through SciPy."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from braze.errors import DeviceError
from braze.ir.fortran import LARGEST_INTEGER, Argument, Work, call_each
from braze.ir.linalg import Fft, Linalg, Routine, typed_name
from braze.ir.types import I32, TensorType, component_type, kind


def evaluate_routine(op: Routine, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    types = op.result_types([TensorType(array.shape, array.dtype) for array in operands])
    results = [np.zeros(type.shape, type.dtype) for type in types]
    run_routine(op, [*map(np.ascontiguousarray, operands), *results])
    return results


def run_routine(op: Routine, memory: Sequence[np.ndarray]) -> None:
    """Given a contiguous array of any type for each operand and then each result, fill in the results."""
    arrays: dict[str, np.ndarray] = {}
    for (name, type), raw in zip(op.buffers, memory, strict=True):
        array = raw.reshape(-1).view(type.dtype).reshape(type.shape)
        if name in arrays:
            array[...] = arrays[name]
        arrays[name] = array
    if isinstance(op, Linalg):
        arrays["info"].fill(0)
        _ROUTINES[op.routine](op, **arrays)
    else:
        assert isinstance(op, Fft)
        _fft(op, **arrays)


@cache
def _fft_module() -> ModuleType | None:
    """The extension behind `scipy.fft`. Called directly it writes in place, and takes two thirds of the time."""
    for name in "_duccfft.pyduccfft", "_pocketfft.pypocketfft":
        with suppress(ImportError):
            return importlib.import_module(f"scipy.fft.{name}")
    return None


def _fft(op: Fft, x: np.ndarray, y: np.ndarray) -> None:
    module, axes, is_forward = _fft_module(), range(len(op.batch), x.ndim), not op.kind.startswith("I")
    if not module:
        transform = getattr(importlib.import_module("scipy.fft"), f"{op.kind.lower()}n")
        y[...] = transform(x, op.lengths, norm="backward" if is_forward else "forward")
    elif op.kind == "IRFFT":
        module.c2r(x, axes, op.lengths[-1], forward=False, out=y)
    else:
        (module.r2c if op.kind == "RFFT" else module.c2c)(x, axes, forward=is_forward, out=y)


def _call(op: Linalg, *arguments: Argument, routine: str = "") -> None:
    call_each("lapack", typed_name(routine or op.routine, op.dtype), op.count, *arguments)


def _is_complex(op: Linalg) -> bool:
    return kind(op.dtype) == "complex"


def _real_work(op: Linalg, length: int | None = None) -> list[Work]:
    """The further work array of a complex routine."""
    return [Work(component_type(op.dtype), length)] if _is_complex(op) else []


def _require_countable(op: Linalg, length: int) -> None:
    """Asked for the length of such a work array, LAPACK would overflow."""
    if length > LARGEST_INTEGER:
        raise DeviceError(f"A {op.rows}x{op.columns} matrix is too large for LAPACK's {op.routine}")


def _trsm(op: Linalg, a: np.ndarray, b: np.ndarray, info: np.ndarray) -> None:
    arguments = op.modes, op.rows, op.columns, op.dtype.type(1), a, op.order, b, op.rows
    call_each("blas", typed_name("trsm", op.dtype), op.count, *arguments)


def _permutation(op: Linalg, pivots: np.ndarray, order: np.ndarray, info: np.ndarray) -> None:
    order[...] = np.arange(op.rows)
    for rows, exchanges in zip(order.reshape(op.count, -1), pivots.reshape(op.count, -1)):
        for row, other in enumerate(exchanges):
            if 0 <= other < op.rows:
                rows[[row, other]] = rows[[other, row]]


def _geqp3(op: Linalg, a: np.ndarray, pivots: np.ndarray, tau: np.ndarray, info: np.ndarray) -> None:
    _call(op, op.rows, op.columns, a, op.rows, pivots, tau, Work(op.dtype), *_real_work(op, 2 * op.columns), info)


def _ormqr(op: Linalg, a: np.ndarray, b: np.ndarray, tau: np.ndarray, info: np.ndarray) -> None:
    _call(op, op.modes, op.rows, op.columns, op.reflectors, a, op.order, tau, b, op.rows, Work(op.dtype), info)


def _syevd(op: Linalg, a: np.ndarray, w: np.ndarray, info: np.ndarray) -> None:
    _require_countable(op, 2 * (op.rows + 2) ** 2)
    _call(op, "V", op.modes, op.rows, a, op.rows, w, Work(op.dtype), *_real_work(op), Work(I32), info)


def _sytrd(op: Linalg, a: np.ndarray, d: np.ndarray, e: np.ndarray, tau: np.ndarray, info: np.ndarray) -> None:
    _call(op, op.modes, op.rows, a, op.rows, d, e, tau, Work(op.dtype), info)


def _gesvd(op: Linalg, a: np.ndarray, s: np.ndarray, info: np.ndarray, **vectors: np.ndarray) -> None:
    (job, method), m, n = tuple(op.modes), op.rows, op.columns
    u, v = (vectors.get(name, Work(op.dtype, 1)) for name in "uv")
    arguments = m, n, a, m, s, u, m, v, n, Work(op.dtype)
    if method == "Q":
        _call(op, job, job, *arguments, *_real_work(op, 5 * n), info)
    else:
        _require_countable(op, 0 if job == "N" else 4 * n * n + 7 * n)
        real_length = 7 * n if job == "N" else max(5 * n * n + 5 * n, 2 * m * n + 2 * n * n + n)
        _call(op, job, *arguments, *_real_work(op, real_length), Work(I32, 8 * n), info, routine="gesdd")
    if vectors:
        vectors["v"][...] = vectors["v"].mT.conj()


def _geev(op: Linalg, a: np.ndarray, w: np.ndarray, info: np.ndarray, **vectors: np.ndarray) -> None:
    n = op.rows
    values = [w] if _is_complex(op) else [np.zeros(w.shape, op.dtype) for _ in range(2)]
    packed = vectors if _is_complex(op) else {side: np.zeros_like(a) for side in vectors}
    left, right = (packed.get(side, Work(op.dtype, 1)) for side in ("left", "right"))
    _call(op, op.modes, n, a, n, *values, left, n, right, n, Work(op.dtype), *_real_work(op, 2 * n), info)
    if not _is_complex(op):
        w.real, w.imag = values
        # A pair of conjugate vectors comes as their real part and then the imaginary part of the first.
        first, second = w.imag.mT > 0, w.imag.mT < 0
        for side, parts in packed.items():
            vectors[side].real = np.where(second, np.roll(parts, 1, -2), parts)
            vectors[side].imag = np.where(first, np.roll(parts, -1, -2), np.where(second, -parts, 0))


def _gees(op: Linalg, a: np.ndarray, info: np.ndarray, **vectors: np.ndarray) -> None:
    n, unused = op.rows, Work(I32, 1)
    values = [Work(op.dtype, n)] * (1 if _is_complex(op) else 2)
    z, work = vectors.get("z", unused), (Work(op.dtype), *_real_work(op, n))
    _call(op, op.modes, "N", unused, n, a, n, unused, *values, z, n, *work, unused, info)


def sparse_matrix(op: Linalg, a: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> Any:
    """A copy for SciPy, or None if the indices describe no matrix."""
    import scipy.sparse  # slow to import

    with suppress(ValueError):
        matrix = scipy.sparse.csr_array((a.ravel(), indices.ravel(), starts.ravel()), (op.rows, op.rows), copy=True)
        matrix.check_format()
        return matrix if np.diff(starts.ravel()).min() >= 0 else None
    return None


def _csrlsvqr(op: Linalg, b: np.ndarray, x: np.ndarray, info: np.ndarray, **parts: np.ndarray) -> None:
    from scipy.sparse.linalg import splu

    info.fill(1)
    if (matrix := sparse_matrix(op, **parts)) is not None:
        with suppress(RuntimeError):  # which says that it is singular
            x[...], info[...] = splu(matrix.tocsc()).solve(b.ravel()), 0


_ROUTINES: dict[str, Callable[..., None]] = {
    "potrf": lambda op, a, info: _call(op, "L", op.rows, a, op.rows, info),
    "trsm": _trsm,
    "getrf": lambda op, a, pivots, info: _call(op, op.rows, op.columns, a, op.rows, pivots, info),
    "permutation": _permutation,
    "geqrf": lambda op, a, tau, info: _call(op, op.rows, op.columns, a, op.rows, tau, Work(op.dtype), info),
    "geqp3": _geqp3,
    "orgqr": lambda op, a, tau, info: _call(
        op, op.rows, op.columns, op.reflectors, a, op.rows, tau, Work(op.dtype), info
    ),
    "ormqr": _ormqr,
    "syevd": _syevd,
    "sytrd": _sytrd,
    "gesvd": _gesvd,
    "csrlsvqr": _csrlsvqr,
    "geev": _geev,
    "gees": _gees,
    "gehrd": lambda op, a, tau, info: _call(op, op.rows, 1, op.rows, a, op.rows, tau, Work(op.dtype), info),
}
