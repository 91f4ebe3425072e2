"""Runs a library call on strided tensors as a function of NumPy arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from braze.devices.cpu.steps import PythonStep, Step
from braze.errors import DeviceError
from braze.native.memory import memory_at
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.strided import Strided, buffer_problem


def array_at(address: int, tensor: Strided) -> np.ndarray:
    memory = memory_at(address, tensor.span_bytes)
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    return np.ndarray(tensor.shape, tensor.dtype, memoryview(memory), strides=strides)


def strided_steps(
    function: Callable[..., None], tensors: Sequence[Strided], thunk: LibraryThunk, alignment: int = 1
) -> list[Step]:
    """`function` takes an array for each operand and each result, and fills the results."""
    if problem := buffer_problem(tensors, thunk.operands, thunk.results, alignment):
        raise DeviceError(f"Invalid library call: {problem}, in {thunk.call}")

    def run(*addresses: int) -> None:
        with np.errstate(all="ignore"):
            function(*map(array_at, addresses, tensors))

    return [PythonStep(run, thunk.operands + thunk.results)]
