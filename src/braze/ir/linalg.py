"""LAPACK's routines and Fourier transforms, as operations. Being plain data, they also describe library calls.

Their operands and results are laid out as the libraries want them: a complex array is a real one with a
last axis of two parts, and matrices are column-major.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from braze.ir.graph import Op
from braze.ir.ops import Results, Types, require
from braze.ir.types import C64, C128, F32, I32, DType, Shape, TensorType, component_type, interleaved_type, kind

Buffers = dict[str, TensorType]


def complex_type(dtype: DType) -> DType:
    return C64 if component_type(dtype) == F32 else C128


@dataclass(frozen=True)
class Routine(Op):
    """Has named operands and results. A result with an operand's name starts as a copy of that operand."""

    def signature(self) -> tuple[Buffers, Buffers]:
        """The operands and the results, with complex types left whole."""
        raise NotImplementedError

    @cached_property
    def operands(self) -> Buffers:
        return self.signature()[0]

    @cached_property
    def results(self) -> Buffers:
        return self.signature()[1]

    @property
    def buffers(self) -> list[tuple[str, TensorType]]:
        return [*self.operands.items(), *self.results.items()]

    def result_types(self, operands: Types) -> Results:
        wanted = [interleaved_type(type) for type in self.operands.values()]
        require(list(operands) == wanted, self, f"takes {', '.join(map(str, wanted))}", operands)
        return tuple(interleaved_type(type) for type in self.results.values())


@dataclass(frozen=True)
class Fft(Routine):
    """Transforms the trailing axes. The inverse kinds do not divide by the length."""

    kind: Literal["FFT", "IFFT", "RFFT", "IRFFT"]
    dtype: DType
    """The complex type."""
    batch: Shape
    lengths: Shape
    spoils_input: bool = False
    """Whether it works on a copy of its operand, as cuFFT's complex-to-real transform must."""

    def signature(self) -> tuple[Buffers, Buffers]:
        source = result = TensorType((*self.batch, *self.lengths), self.dtype)
        real = TensorType(source.shape, component_type(self.dtype))
        half = TensorType((*source.shape[:-1], self.lengths[-1] // 2 + 1), self.dtype)
        source, result = {"RFFT": (real, half), "IRFFT": (half, real)}.get(self.kind, (source, result))
        return {"x": source}, {"y": result} | ({"x": source} if self.spoils_input else {})


@dataclass(frozen=True)
class Linalg(Routine):
    """A routine for each member of a batch. It has its real LAPACK name, and nothing about it is empty.

    Every buffer is a batch of matrices, with the axes (*batch, columns, rows); a vector is one column.
    """

    routine: str
    dtype: DType
    batch: Shape
    rows: int
    columns: int
    """The shape of the matrix that is overwritten is `rows` by `columns`."""
    modes: str = ""
    """The routine's arguments that are letters."""
    reflectors: int = 0

    @property
    def name(self) -> str:
        return self.routine

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def order(self) -> int:
        """For trsm and ormqr, that of the square matrix which is applied from the left or the right."""
        return self.rows if self.modes[0] == "L" else self.columns

    @property
    def sides(self) -> int:
        """The number of vectors that trsm solves for."""
        return self.rows * self.columns // self.order

    def signature(self) -> tuple[Buffers, Buffers]:
        operands, results = _SIGNATURES[self.routine](self)
        return operands, results | {"info": self.matrices(1, dtype=I32)}

    def matrices(self, rows: int, columns: int = 1, dtype: DType | None = None) -> TensorType:
        return TensorType((*self.batch, columns, rows), dtype or self.dtype)


def _in_place(op: Linalg, **results: TensorType) -> tuple[Buffers, Buffers]:
    a = op.matrices(op.rows, op.columns)
    return {"a": a}, {"a": a, **results}


def _diagonal(op: Linalg, dtype: DType | None = None) -> TensorType:
    return op.matrices(min(op.rows, op.columns), dtype=dtype)


def _real_diagonal(op: Linalg) -> TensorType:
    return _diagonal(op, component_type(op.dtype))


def _trsm(op: Linalg) -> tuple[Buffers, Buffers]:
    b = op.matrices(op.rows, op.columns)
    return {"a": op.matrices(op.order, op.order), "b": b}, {"b": b}


def _geqp3(op: Linalg) -> tuple[Buffers, Buffers]:
    pivots = op.matrices(op.columns, dtype=I32)
    operands, results = _in_place(op, pivots=pivots, tau=_diagonal(op))
    return operands | {"pivots": pivots}, results


def _orgqr(op: Linalg) -> tuple[Buffers, Buffers]:
    operands, results = _in_place(op)
    return operands | {"tau": op.matrices(op.reflectors)}, results


def _ormqr(op: Linalg) -> tuple[Buffers, Buffers]:
    """LAPACK writes to `a` and then restores it, so it gets a copy."""
    results = {"a": op.matrices(op.order, op.reflectors), "b": op.matrices(op.rows, op.columns)}
    return results | {"tau": op.matrices(op.reflectors)}, results


def _gesvd(op: Linalg) -> tuple[Buffers, Buffers]:
    """The singular value decomposition of a tall matrix. It gives V, not its adjoint. The second mode is the method:
    Default, QR or Jacobi.
    """
    job, n = op.modes[0], op.columns
    vectors = {} if job == "N" else {"u": op.matrices(op.rows, op.rows if job == "A" else n), "v": op.matrices(n, n)}
    return _in_place(op, s=_real_diagonal(op), **vectors)


def _geev(op: Linalg) -> tuple[Buffers, Buffers]:
    """The results are complex, whatever the operand is."""
    vectors = op.matrices(op.rows, op.rows, complex_type(op.dtype))
    wanted = {side: vectors for side, job in zip(("left", "right"), op.modes) if job == "V"}
    return _in_place(op, w=_diagonal(op, vectors.dtype), **wanted)


def _csrlsvqr(op: Linalg) -> tuple[Buffers, Buffers]:
    """cuSOLVER's sparse solve. The matrix has compressed rows and `columns` entries, and the mode is a reordering."""
    structure = {"indices": op.matrices(op.columns, dtype=I32), "starts": op.matrices(op.rows + 1, dtype=I32)}
    return {"a": op.matrices(op.columns), **structure, "b": op.matrices(op.rows)}, {"x": op.matrices(op.rows)}


# Vectors of n - 1 elements have room for n, so that none is empty.
_SIGNATURES: dict[str, Callable[[Linalg], tuple[Buffers, Buffers]]] = {
    "potrf": _in_place,  # of the lower triangle
    "trsm": _trsm,
    "getrf": lambda op: _in_place(op, pivots=_diagonal(op, I32)),
    # Not LAPACK's: what exchanging row i with row pivots[i], for each column i in turn, does to 0, 1, 2...
    "permutation": lambda op: ({"pivots": op.matrices(op.columns)}, {"order": op.matrices(op.rows)}),
    "geqrf": lambda op: _in_place(op, tau=_diagonal(op)),
    "geqp3": _geqp3,
    "orgqr": _orgqr,
    "ormqr": _ormqr,
    "syevd": lambda op: _in_place(op, w=_real_diagonal(op)),
    "sytrd": lambda op: _in_place(op, d=_real_diagonal(op), e=_real_diagonal(op), tau=_diagonal(op)),
    "gesvd": _gesvd,
    "csrlsvqr": _csrlsvqr,
    "geev": _geev,
    "gees": lambda op: _in_place(op, **({"z": op.matrices(op.rows, op.rows)} if op.modes == "V" else {})),
    "gehrd": lambda op: _in_place(op, tau=_diagonal(op)),
}

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_COMPLEX_SPELLINGS = {"or": "un", "sy": "he"}


def typed_name(routine: str, dtype: DType) -> str:
    """The name that LAPACK and NVIDIA's libraries use: syevd is zheevd for complex128."""
    if kind(dtype) == "complex":
        routine = _COMPLEX_SPELLINGS.get(routine[:2], routine[:2]) + routine[2:]
    return _PREFIXES[dtype.name] + routine
