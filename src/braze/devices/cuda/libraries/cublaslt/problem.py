"""Any product that cuBLASLt computes, as data that is checked when it is made. This needs no GPU."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from braze.errors import InvalidProgramError
from braze.ir.sizes import round_up
from braze.ir.types import BF16, C64, C128, F16, F32, F64, I8, I32, U8, DType, dtype_named
from braze.runtime.libraries.matmul import E4M3, E5M2, FLOAT8, MatrixLayout, byte_layout_problem

Compute = Literal["f16", "f32", "tf32", "f32_via_f16", "f32_via_bf16", "f64", "i32"]
Transpose = Literal["none", "transpose", "conjugate"]
Epilogue = Literal[
    "none",
    "bias",
    "relu",
    "relu_bias",
    "relu_aux",
    "relu_aux_bias",
    "gelu",
    "gelu_bias",
    "gelu_aux",
    "gelu_aux_bias",
    "drelu",
    "drelu_bgrad",
    "dgelu",
    "dgelu_bgrad",
    "bgrada",
    "bgradb",
]

_FLOAT8_PAIRS = ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3))
TYPES: dict[tuple[Compute, DType, DType, DType, DType], DType] = {
    **{("f32", half, half, result, result): F32 for half in (BF16, F16) for result in (half, F32)},
    ("f16", F16, F16, F16, F16): F16,
    **{(way, t, t, t, t): t for way in get_args(Compute) if "f32" in way for t in (F32, C64)},
    **{("f64", t, t, t, t): t for t in (F64, C128)},
    ("i32", I8, I8, I32, I32): I32,
    ("f32", I8, I8, F32, F32): F32,
    **{("f32", a, b, result, result): F32 for a, b in _FLOAT8_PAIRS for result in (BF16, F16, F32)},
    **{("f32", a, b, c, d): F32 for a, b in _FLOAT8_PAIRS for c in (BF16, F16) for d in (E4M3, a, b)},
}
"""The type of alpha and beta, for each valid combination of the arithmetic and the types of A, B, C and D."""
SCALARS = ("a_scale", "b_scale", "c_scale", "d_scale", "alpha", "beta", "amax")
"""The buffers that hold one number."""
_MASK_BITS, _AUX_UNIT = 128, 8
"""The strides of ReLU's mask, and of GELU's input, are multiples of these."""


class InvalidMatmulError(InvalidProgramError, ValueError):
    """A product, or what it is given to run on, breaks a rule. The library has not been called."""


def refusal(problem: str) -> InvalidMatmulError:
    return InvalidMatmulError(f"Invalid matrix product: {problem}")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise refusal(problem)


def _require_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} is {value!r}, and must be one of {', '.join(choices)}")


def _as_dtype(dtype: DTypeLike) -> DType:
    return dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)


@dataclass(frozen=True, init=False)
class Layout(MatrixLayout):
    """`batch` matrices in memory. Strides count elements, and by default leave no gaps."""

    batch: int = 1

    def __init__(
        self,
        dtype: DTypeLike,
        rows: int,
        columns: int,
        order: Literal["row", "column"] = "row",
        leading_stride: int | None = None,
        batch_stride: int | None = None,
        batch: int = 1,
    ) -> None:
        rows, columns, batch = map(operator.index, (rows, columns, batch))
        _require_one_of("the order", order, ("row", "column"))
        require(min(batch, rows, columns) >= 1, f"{batch} matrices of {rows}x{columns} are empty")
        lines, length = (rows, columns) if order == "row" else (columns, rows)
        leading = length if leading_stride is None else operator.index(leading_stride)
        step = lines * leading if batch_stride is None else operator.index(batch_stride)
        require(step >= 0 and (lines == 1 or leading >= length), "a stride is too small")
        # The library checks the leading stride even if there is only one line.
        super().__init__(_as_dtype(dtype), rows, columns, order, max(leading, length), step if batch > 1 else 0)
        object.__setattr__(self, "batch", batch)

    @property
    def nbytes(self) -> int:
        return self.span_bytes(self.batch)


def factor(layout: Layout, transpose: Transpose) -> Layout:
    return layout if transpose == "none" else layout.transposed


@dataclass(frozen=True)
class Descriptor:
    """How a product is computed, whatever its shapes."""

    compute: Compute | None = None
    """None is the accurate one for the types: "f64", "i32" or "f32"."""
    scale_type: DTypeLike | None = None
    """The type of alpha and beta. Each combination of types has one, so this is only checked."""
    transpose_a: Transpose = "none"
    transpose_b: Transpose = "none"
    epilogue: Epilogue = "none"
    scales: str = ""
    """The letters of the matrices that have a scale, such as "abd"."""
    amax: bool = False
    fast_accumulation: bool = False
    pointer_mode: Literal["host", "device"] = "host"

    def __post_init__(self) -> None:
        if self.compute is not None:
            _require_one_of("compute", self.compute, get_args(Compute))
        _require_one_of("transpose_a", self.transpose_a, get_args(Transpose))
        _require_one_of("transpose_b", self.transpose_b, get_args(Transpose))
        _require_one_of("the epilogue", self.epilogue, get_args(Epilogue))
        _require_one_of("the pointer mode", self.pointer_mode, ("host", "device"))
        require(set(self.scales) <= set("abcd"), f"scales is {self.scales!r}, and takes only the letters a, b, c and d")


@dataclass(frozen=True)
class Problem:
    """D = d_scale epilogue(alpha a_scale b_scale op(A) op(B) + beta c_scale C)."""

    descriptor: Descriptor
    a: Layout
    b: Layout
    d: Layout
    c: Layout | None = None
    """None is D's layout, in bfloat16 if D is float8."""
    alpha: complex = 1
    beta: complex = 0

    def __post_init__(self) -> None:
        self._check_types()
        self._check_shapes()
        self._check_epilogue()
        self._check_scalars()
        if self.a.dtype.itemsize == 1 and (problem := byte_layout_problem(*self.factors, self.addend, self.d)):
            raise refusal(problem)

    @cached_property
    def addend(self) -> Layout:
        """The layout of C, which the library wants even if it reads none."""
        return self.c or (replace(self.d, dtype=BF16) if self.d.dtype in FLOAT8 else self.d)

    @cached_property
    def factors(self) -> tuple[Layout, Layout]:
        """op(A) and op(B)."""
        return factor(self.a, self.descriptor.transpose_a), factor(self.b, self.descriptor.transpose_b)

    @property
    def compute(self) -> Compute:
        accurate: dict[DType, Compute] = {F64: "f64", C128: "f64", I32: "i32"}
        return self.descriptor.compute or accurate.get(self.d.dtype, "f32")

    @property
    def scale_type(self) -> DType:
        return TYPES[self.compute, self.a.dtype, self.b.dtype, self.addend.dtype, self.d.dtype]

    @property
    def swaps_operands(self) -> bool:
        """The library writes columns. A row-major D is the column-major storage of Dᵀ, which is Bᵀ Aᵀ."""
        return self.d.order == "row"

    @cached_property
    def inputs(self) -> dict[str, Layout]:
        """The buffers that it reads."""
        descriptor, on_device = self.descriptor, self.descriptor.pointer_mode == "device"
        layouts = {"a": self.a, "b": self.b}
        if self.beta != 0 or on_device:
            layouts["c"] = self.addend
        layouts |= {f"{letter}_scale": Layout(F32, 1, 1) for letter in sorted(descriptor.scales)}
        if descriptor.epilogue.endswith("bias"):
            layouts["bias"] = Layout(self._bias_type, 1, self.d.lines[1])
        if descriptor.epilogue.startswith(("drelu", "dgelu")):
            layouts["aux"] = self._aux
        return layouts | {name: Layout(self.scale_type, 1, 1) for name in ("alpha", "beta") if on_device}

    @cached_property
    def outputs(self) -> dict[str, Layout]:
        """The buffers that it writes."""
        epilogue, layouts = self.descriptor.epilogue, {"d": self.d}
        if "aux" in epilogue:
            layouts["aux"] = self._aux
        if "bgrad" in epilogue:
            length = {"bgrada": self.d.rows, "bgradb": self.d.columns}.get(epilogue, self.d.lines[1])
            layouts["bias_gradient"] = Layout(self._bias_type, 1, length, batch=self.d.batch)
        if self.descriptor.amax:
            layouts["amax"] = Layout(F32, 1, 1)
        return layouts

    @cached_property
    def buffers(self) -> dict[str, Layout]:
        return self.inputs | self.outputs

    @property
    def _bias_type(self) -> DType:
        return BF16 if self.a.dtype in FLOAT8 and self.d.dtype == F32 else self.addend.dtype

    @property
    def _aux(self) -> Layout:
        if "gelu" in self.descriptor.epilogue:
            return replace(self.d, dtype=self.addend.dtype)
        lines, length = self.d.lines
        mask = Layout(U8, lines, round_up(length, _MASK_BITS) // 8, batch=self.d.batch)
        return mask if self.d.order == "row" else mask.transposed

    def _check_types(self) -> None:
        a, b, c, d = types = [layout.dtype for layout in (self.a, self.b, self.addend, self.d)]
        result = f"{d}" if c == d else f"{d}, with a C of {c}"
        require((self.compute, *types) in TYPES, f"{self.compute} arithmetic does not take {a} and {b} to {result}")
        stated = self.descriptor.scale_type
        require(stated is None or _as_dtype(stated) == self.scale_type, f"its scale type must be {self.scale_type}")
        float8_only = self.descriptor.scales or self.descriptor.fast_accumulation
        require(a in FLOAT8 or not float8_only, "only float8 operands take a scale, or accumulate fast")
        quantises = self.descriptor.amax or "d" in self.descriptor.scales
        require(d in FLOAT8 or not quantises, "only a float8 result has a scale or an amax")

    def _check_shapes(self) -> None:
        (a, b), c, d = self.factors, self.addend, self.d
        shapes = f"{a.rows}x{a.columns} by {b.rows}x{b.columns} is not {d.rows}x{d.columns}"
        require((a.rows, a.columns, b.columns) == (d.rows, b.rows, d.columns), f"its shapes do not match: {shapes}")
        require((c.rows, c.columns, c.order) == (d.rows, d.columns, d.order), "C must have the shape and order of D")
        require({a.batch, b.batch, c.batch} <= {1, d.batch}, f"A, B and C must each have D's batch of {d.batch}, or 1")
        for name, layout, transpose in ("A", a, self.descriptor.transpose_a), ("B", b, self.descriptor.transpose_b):
            conjugates = transpose == "conjugate" and layout.dtype.kind == "c"
            require(not conjugates or layout.order != d.order, f"to be conjugated, {name} must be stored in D's order")
        length = d.lines[1]
        stacked = d.batch_stride >= d.span_bytes(1) // d.dtype.itemsize
        interleaved = d.batch_stride >= length and d.leading_stride >= (d.batch - 1) * d.batch_stride + length
        require(d.batch == 1 or stacked or interleaved, "the results of its batch overlap")

    def _check_epilogue(self) -> None:
        epilogue = self.descriptor.epilogue
        has_epilogues = self.a.dtype in (*FLOAT8, BF16, F16, F32, F64)
        require(epilogue == "none" or has_epilogues, f"there is no epilogue for {self.a.dtype}")
        require(epilogue != "bgrada" or self.factors[0].order == "column", "bgrada needs a column-major op(A)")
        require(epilogue != "bgradb" or self.factors[1].order == "row", "bgradb needs a row-major op(B)")
        if "gelu" in epilogue and "aux" in self.buffers:
            aligned = self.d.leading_stride % _AUX_UNIT == self.d.batch_stride % _AUX_UNIT == 0
            require(aligned, f"{epilogue} needs the strides of D to be multiples of {_AUX_UNIT}")

    def _check_scalars(self) -> None:
        alpha, beta, dtype = complex(self.alpha), complex(self.beta), self.scale_type
        on_host = self.descriptor.pointer_mode == "host"
        require(on_host or (alpha, beta) == (1, 0), "with device pointers, alpha and beta are given when it runs")
        require(dtype.kind == "c" or not (alpha.imag or beta.imag), f"alpha and beta must be real for {self.d.dtype}")
        whole = all(value.real % 1 == 0 and abs(value) < 2**31 for value in (alpha, beta))
        require(dtype != I32 or whole, "alpha and beta must be integers of 32 bits")
        require("c" in self.inputs or "c" not in self.descriptor.scales, "C has a scale, but beta is zero")
