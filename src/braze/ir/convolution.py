"""Convolution, in one order of dimensions. Other orders, reversals and batch groups are views of its operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from braze.ir.arithmetic import Array, convert, widen
from braze.ir.graph import Op
from braze.ir.ops import Precision, Results, Types, require
from braze.ir.types import DType, TensorType


class Sweep(NamedTuple):
    """Along one axis, tap t at position p meets the image at (p * stride + t * dilation - low) / spacing.

    Where that is a fraction, or lies outside the image, it meets nothing.
    """

    positions: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    spacing: int = 1


@dataclass(frozen=True)
class Convolution(Op):
    """Takes an image [batch, *space, group, feature] and a kernel [group, output, *taps, feature], of one element
    type, to [batch, *positions, group, output]. `dtype` and `precision` are as for `Dot`.
    """

    sweeps: tuple[Sweep, ...]
    dtype: DType
    precision: Precision = "default"

    def result_types(self, operands: Types) -> Results:
        image, kernel = operands
        fit = len(image.shape) == len(kernel.shape) == len(self.sweeps) + 3 and image.dtype == kernel.dtype
        require(fit and image.shape[-2:] == (kernel.shape[0], kernel.shape[-1]), self, "they do not match", operands)
        positions = (sweep.positions for sweep in self.sweeps)
        return (TensorType((image.shape[0], *positions, *kernel.shape[:2]), self.dtype),)


def evaluate_convolution(op: Convolution, operands: Sequence[Array]) -> list[Array]:
    image, kernel = map(widen, operands)
    total = np.zeros((len(image), *(sweep.positions for sweep in op.sweeps), *kernel.shape[:2]), image.dtype)
    for taps in np.ndindex(kernel.shape[2:-1]):
        written, read = [np.arange(len(image))], [np.arange(len(image))]
        for sweep, tap, extent in zip(op.sweeps, taps, image.shape[1:]):
            reached = np.arange(sweep.positions) * sweep.stride + tap * sweep.dilation - sweep.low
            meets = (reached % sweep.spacing == 0) & (reached >= 0) & (reached < extent * sweep.spacing)
            written.append(np.flatnonzero(meets))
            read.append(reached[meets] // sweep.spacing)
        total[np.ix_(*written)] += np.einsum("...gf,gof->...go", image[np.ix_(*read)], kernel[:, :, *taps])
    return [convert(total, op.dtype)]
