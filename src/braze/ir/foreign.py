"""A call of code that a library has built for XLA: a handler of its foreign function interface (FFI), or a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from braze.errors import InvalidProgramError
from braze.ir.types import DType, TensorType

MOSAIC = "mosaic_gpu_v2"
"""The target of a Mosaic GPU kernel, whose attribute `module` holds its MLIR."""
TRITON = "__gpu$xla.gpu.triton"
"""The target of a Pallas kernel in Triton's IR. It is compiled with the program, so no executable has such a call."""
JAX_TRITON = "triton_kernel_call_ffi"
"""The same for a kernel that `jax_triton` has compiled to PTX."""
GPU_KERNELS = (MOSAIC, TRITON, JAX_TRITON)
BUFFER_CALLBACK = "braze.buffer_callback"
"""The target of a Python function that works on the arrays in place."""


@dataclass(frozen=True)
class Numbers:
    dtype: DType
    data: bytes
    is_scalar: bool


@dataclass(frozen=True)
class ForeignAttribute:
    name: str
    value: bytes | Numbers | tuple[ForeignAttribute, ...]
    """A string, a scalar or an array, or a dictionary."""


@dataclass(frozen=True, repr=False)
class ForeignCall:
    """The descriptor of a thunk that has a slice for each operand and result. An aliased pair has the same slice.

    The types are those that the handler is told. In memory, each array has the layout that the program asked for,
    and elements of under a byte are packed.
    """

    target: str
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    attributes: tuple[ForeignAttribute, ...]
    has_side_effect: bool
    tokens: frozenset[int] = frozenset()
    """The positions, among the operands and then the results, of those that are tokens and not empty arrays."""

    def attribute(self, name: str) -> Any:
        """A string's bytes, or a scalar's number."""
        for each in self.attributes:
            if each.name == name and isinstance(value := each.value, bytes | Numbers):
                return value if isinstance(value, bytes) else np.frombuffer(value.data, value.dtype).item()
        raise InvalidProgramError(f"A call of {self.target} lacks its attribute {name}")

    def __repr__(self) -> str:
        return self.target
