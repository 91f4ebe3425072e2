"""Tensors that a library reads and writes through strides."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir.types import DType, Shape, row_major_strides
from braze.runtime.executable.kernel import Slice

VECTOR_BYTES = 16
"""Tensor cores load this much at once, so each tensor that they read starts at a multiple of it."""


@dataclass(frozen=True, slots=True)
class Strided:
    dtype: DType
    shape: Shape
    strides: Shape
    """They count elements, and none is negative."""

    @staticmethod
    def dense(dtype: DType, shape: Shape) -> "Strided":
        return Strided(dtype, shape, row_major_strides(shape))

    @property
    def span_bytes(self) -> int:
        """The bytes from the first element to the end of the last."""
        return (
            1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        ) * self.dtype.itemsize


def buffer_problem(
    tensors: Sequence[Strided], operands: Sequence[Slice], results: Sequence[Slice], alignment: int
) -> str | None:
    """Why these slices cannot hold the operands and then the results of a call, if they cannot."""
    buffers = [*operands, *results]
    if len(buffers) != len(tensors):
        return f"it needs {len(tensors)} buffers, not {len(buffers)}"
    for position, (tensor, buffer) in enumerate(zip(tensors, buffers)):
        if tensor.span_bytes > buffer.size:
            return f"tensor {position} spans {tensor.span_bytes} bytes, but its buffer has {buffer.size}"
        if buffer.offset % max(alignment, tensor.dtype.itemsize):
            return f"buffer {position} is misaligned"
        if position >= len(operands) and any(buffer.overlaps(other) for other in buffers[:position]):
            return f"buffer {position} is written, but overlaps another"
    return None
