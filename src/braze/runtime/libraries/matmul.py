"""A matrix product for a library, described as data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from braze.ir.types import F32, I8, DType, dtype_named

E4M3, E5M2 = FLOAT8 = dtype_named("float8_e4m3fn"), dtype_named("float8_e5m2")
BYTE_PRODUCT_UNIT = 16
"""With operands of one byte, contiguous lengths, strides and offsets are multiples of this many elements."""


@dataclass(frozen=True, slots=True)
class MatrixLayout:
    """A strided batch of matrices. Strides count elements."""

    dtype: DType
    rows: int
    columns: int
    order: Literal["row", "column"]
    leading_stride: int
    batch_stride: int = 0
    """Zero gives every member of the batch the same matrix."""

    @property
    def strides(self) -> tuple[int, int, int]:
        """Along the batch, from row to row, and from column to column."""
        matrix = (self.leading_stride, 1) if self.order == "row" else (1, self.leading_stride)
        return self.batch_stride, *matrix

    @property
    def lines(self) -> tuple[int, int]:
        """How many contiguous rows or columns there are, and their length."""
        return (self.rows, self.columns) if self.order == "row" else (self.columns, self.rows)

    @property
    def transposed(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows, order="column" if self.order == "row" else "row")

    @property
    def suits_byte_products(self) -> bool:
        return not any(count % BYTE_PRODUCT_UNIT for count in (self.lines[1], self.leading_stride, self.batch_stride))

    def span_bytes(self, batch: int) -> int:
        """The bytes from the first element to the end of the last."""
        shape = (batch, self.rows, self.columns)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, self.strides))
        return (last + 1) * self.dtype.itemsize if all(shape) else 0

    def view(self, memory: memoryview, batch: int) -> np.ndarray:
        """The matrices in host memory."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return np.ndarray((batch, self.rows, self.columns), self.dtype, memory, strides=strides)


def byte_layout_problem(
    a: MatrixLayout, b: MatrixLayout, *results: MatrixLayout, offsets: Sequence[int] = ()
) -> str | None:
    """The rule that these break, of a GPU's products of one-byte operands."""
    if (a.order, b.order) != ("row", "column"):
        return f"{a.dtype} operands need a row-major A and a column-major B"
    aligned = not any(offset % BYTE_PRODUCT_UNIT for offset in offsets)
    if not (aligned and all(layout.suits_byte_products for layout in (a, b, *results))):
        return f"{a.dtype} operands need lengths, strides and offsets in multiples of {BYTE_PRODUCT_UNIT}"
    return None


@dataclass(frozen=True, slots=True)
class Matmul:
    """D = activation(alpha scale A B + beta C + bias).

    Its thunk's operands are A and B, then C if beta is not zero, then the scale and the bias if there
    are any. C has the layout of D and may be the same memory. The bias has D's type and one element for
    each of D's columns; it needs a row-major D. The one result is D.
    """

    batch: int
    a: MatrixLayout
    b: MatrixLayout
    d: MatrixLayout
    compute: Literal["f32", "tf32", "f64", "i32"]
    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: Literal["none", "relu", "gelu"] = "none"
    """ "gelu" is the tanh approximation."""
    scaled: bool = False
    """The scale is one float32 in device memory. Only float8 operands can have one."""

    @property
    def buffer_layouts(self) -> dict[str, MatrixLayout]:
        """The layout of each buffer, in the order of the thunk's operands and result."""
        layouts = {"A": self.a, "B": self.b}
        if self.beta != 0:
            layouts["C"] = self.d
        if self.scaled:
            layouts["scale"] = MatrixLayout(F32, 1, 1, "row", 1)
        if self.bias:
            layouts["bias"] = MatrixLayout(self.d.dtype, 1, self.d.columns, "row", self.d.columns)
        return layouts | {"D": self.d}

    def byte_product_problem(self, offsets: Sequence[int]) -> str | None:
        """The rule of a GPU's one-byte products that this breaks, given the offsets of its buffers in bytes."""
        if self.scaled and self.a.dtype not in FLOAT8:
            return "only float8 operands take a scale"
        if self.a.dtype not in (I8, *FLOAT8):
            return None
        return byte_layout_problem(self.a, self.b, self.d, offsets=offsets)
