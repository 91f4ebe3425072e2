"""A convolution, or one of its gradients, for a library, described as data."""

from dataclasses import dataclass
from typing import Literal

from braze.ir.types import DType, Shape
from braze.runtime.libraries.strided import Strided

Unknown = Literal["output", "image", "filter"]


@dataclass(frozen=True, slots=True)
class Conv:
    """output[n, p, k] = the sum over t and c of image[n, p * strides + t * dilations - low, c] * filter[k, t, c].

    There are two or three spatial axes, and the tensors are dense with their channels last. If the filter has
    fewer channels than the image, the channels of image and output are split into groups.

    The result is the output, or the gradient of the image or of the filter, given that of the output. The
    operands are the other two, in the order image, filter, output.
    """

    unknown: Unknown
    dtype: DType
    image: Shape
    filter: Shape
    strides: Shape
    dilations: Shape
    low: Shape
    high: Shape
    """`low` and `high` count the zeros around the image, and are not negative."""
    tf32: bool = False

    @property
    def output(self) -> Shape:
        axes = zip(self.image[1:-1], self.filter[1:-1], self.strides, self.dilations, self.low, self.high)
        positions = ((low + n + high - (taps - 1) * gap - 1) // step + 1 for n, taps, step, gap, low, high in axes)
        return self.image[0], *positions, self.filter[0]

    @property
    def roles(self) -> list[Unknown]:
        """The roles of the operands and then of the result."""
        every: list[Unknown] = ["image", "filter", "output"]
        return sorted(every, key=lambda role: role == self.unknown)

    @property
    def tensors(self) -> list[Strided]:
        return [Strided.dense(self.dtype, getattr(self, role)) for role in self.roles]
