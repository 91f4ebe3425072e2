"""A matrix product for `host`, described as data. Its operands need not be strided matrices."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from braze.ir.sizes import ceil_div
from braze.ir.types import F32, F64, DType

PART_UNIT = 16


class Digit(NamedTuple):
    extent: int
    stride: int
    """The stride, in elements. It may be zero or negative."""


Digits = tuple[Digit, ...]
"""One axis, as its factors from major to minor."""


def extent_of(digits: Digits) -> int:
    return math.prod(digit.extent for digit in digits)


def run_of(digits: Digits) -> int:
    """How many elements at a time are neighbours in memory."""
    return digits[-1].extent if digits and digits[-1].stride == 1 else 1


@dataclass(frozen=True, slots=True)
class Operand:
    """A batch of matrices, whose elements may repeat as those of a convolution's patches do."""

    dtype: DType
    """Bfloat16 or float32 for a float32 result; otherwise float64."""
    start: int
    batch: Digits
    kept: Digits
    """The result's rows for the left operand, and its columns for the right."""
    summed: Digits

    @property
    def span(self) -> range:
        """The elements from the first to the last that it reads."""
        reaches = [(extent - 1) * stride for extent, stride in self.batch + self.kept + self.summed]
        return range(self.start + sum(min(r, 0) for r in reaches), self.start + sum(max(r, 0) for r in reaches) + 1)


@dataclass(frozen=True, slots=True)
class Contraction:
    """result[b, i, j] = the sum over k of left[b, i, k] * right[b, j, k]. No axis is empty."""

    left: Operand
    right: Operand
    batch_stride: int
    row_stride: int
    """The row stride of the result, whose rows are contiguous."""
    part_depth: int
    """A multiple of `PART_UNIT`. The sum is cut into parts this long, whose results lie one after another."""

    @property
    def dtype(self) -> DType:
        return F64 if self.left.dtype == F64 else F32

    @property
    def shape(self) -> tuple[int, int, int]:
        return extent_of(self.left.batch), extent_of(self.left.kept), extent_of(self.right.kept)

    @property
    def depth(self) -> int:
        return extent_of(self.left.summed)

    @property
    def parts(self) -> int:
        return ceil_div(self.depth, self.part_depth)

    @property
    def part_size(self) -> int:
        batch, rows, columns = self.shape
        return (batch - 1) * self.batch_stride + (rows - 1) * self.row_stride + columns
