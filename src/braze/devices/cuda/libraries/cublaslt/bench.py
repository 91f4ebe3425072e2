"""Runs a problem's algorithms on random numbers, to compare their results and their speed."""

from collections.abc import Sequence
from functools import cache, partial

import ml_dtypes
import numpy as np

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.driver.timer import timed
from braze.devices.cuda.graphs.capture import Recording
from braze.devices.cuda.graphs.steps import LibraryStep
from braze.devices.cuda.libraries.cublaslt.operation import Algorithm, Operation
from braze.devices.cuda.libraries.cublaslt.problem import Layout, Problem
from braze.ir.sizes import ceil_div
from braze.ir.types import U8, DType, TensorType, is_integer
from braze.runtime.arrays import DeviceArray
from braze.runtime.device import Device
from braze.runtime.libraries.matmul import FLOAT8

Sample = list[np.ndarray]
"""Parts of each output."""

_PERIOD = 65521
"""The random numbers repeat after so many. It is prime, so that rows seldom repeat."""
_WINDOWS, _WINDOW_ELEMENTS = 8, 2048
_MOST_REPEATS, _ENOUGH_PRODUCTS = 16, 1 << 35
_UNCACHED_BYTES = 96 << 20
"""Repeats take turns with copies of the operands up to this size, since a model's weights are seldom in the cache."""
_TOLERANCES = {"i32": 0.0, "f64": 2.0**-30, "f32": 2.0**-9}
_COARSE_TOLERANCE = 2.0**-5
"""Tolerances are shares of the largest element. They only tell a faulty kernel from another order of summation."""


@cache
def _noise(dtype: DType) -> np.ndarray:
    real, imaginary = np.random.default_rng(0).standard_normal((2, _PERIOD), np.float32)
    if is_integer(dtype):
        return (32 * real).astype(np.int32).astype(dtype)
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def agree(problem: Problem, first: Sample, second: Sample) -> bool:
    usual = _COARSE_TOLERANCE if problem.a.dtype in FLOAT8 else _TOLERANCES.get(problem.compute, _COARSE_TOLERANCE)
    for one, other in zip(first, second):
        rounding = 0.0 if is_integer(one.dtype) else 2 * float(ml_dtypes.finfo(one.dtype).eps)
        one, other = (each.astype(complex if each.dtype.kind == "c" else float) for each in (one, other))
        largest = np.abs(other[np.isfinite(other)]).max(initial=0)
        if not np.allclose(one, other, rtol=rounding, atol=usual * largest, equal_nan=True):
            return False
    return True


class Bench:
    """Has buffers of its own."""

    def __init__(self, device: Device, context: Context, operation: Operation, workspace_bytes: int) -> None:
        self.context, self.operation, self._device = context, operation, device
        problem = operation.problem
        self._arrays = {name: self._filled(layout) for name, layout in problem.buffers.items()}
        self.workspace = DeviceArray(device, TensorType((workspace_bytes,), U8))
        products = problem.d.batch * problem.d.rows * problem.d.columns * problem.factors[0].columns
        repeats = min(_MOST_REPEATS, ceil_div(_ENOUGH_PRODUCTS, products))
        copies = min(repeats, ceil_div(_UNCACHED_BYTES, problem.a.nbytes + problem.b.nbytes))
        self._spares = [{"a": self._filled(problem.a), "b": self._filled(problem.b)} for _ in range(copies - 1)]
        turns = [[array.address for array in (self._arrays | spare).values()] for spare in ({}, *self._spares)]
        self.turns = [turns[repeat % copies] for repeat in range(repeats)]
        """The addresses for each repeat."""

    def _filled(self, layout: Layout) -> DeviceArray:
        """A lone number, such as a scale, is one."""
        count = layout.nbytes // layout.dtype.itemsize
        array = DeviceArray(self._device, TensorType((count,), layout.dtype))
        first = _noise(layout.dtype)[:count] if count > 1 else np.ones(1, layout.dtype)
        self._device.upload(array.address, first.ctypes.data, done := first.nbytes)
        while done < layout.nbytes:
            self._device.copy(array.address + done, array.address, min(done, layout.nbytes - done))
            done *= 2
        return array

    def sample(self, algorithm: Algorithm) -> Sample:
        """The parts are overwritten first, so that an algorithm cannot pass on its predecessor's work.

        ReLU's mask is left out: rounding flips its bits, and D tells as much.
        """
        outputs = [self._arrays[name] for name, layout in self.operation.problem.outputs.items() if layout.dtype != U8]
        parts = [np.empty((_WINDOWS, min(_WINDOW_ELEMENTS, each.type.size)), each.dtype) for each in outputs]
        windows = [
            (array.address + int(start) * array.dtype.itemsize, window)
            for array, part in zip(outputs, parts)
            for start, window in zip(np.linspace(0, array.type.size - part.shape[1], _WINDOWS), part)
        ]
        for address, window in windows:
            self._device.upload(address, _noise(window.dtype).ctypes.data, window.nbytes)
        self.operation.enqueue(algorithm, self.turns[0], self.workspace.address, int(self.context.stream))
        for address, window in windows:
            self._device.download(window.ctypes.data, address, window.nbytes)
        return parts


class Timer:
    """Times a graph of repeats, since Python takes longer to launch a small product than the GPU to run it."""

    def __init__(self, bench: Bench, algorithm: Algorithm) -> None:
        self._bench, self._algorithm, self.workspace_bytes = bench, algorithm, algorithm.workspace_bytes
        context, graph = bench.context, cuda.cuGraphCreate(0)
        Recording(context, graph, LibraryStep((), (), len(bench.turns), self, (), None), ())
        context.dispose_after(self, cuda.cuGraphDestroy, graph)
        executable = cuda.cuGraphInstantiate(graph, 0)
        context.dispose_after(self, cuda.cuGraphExecDestroy, executable)
        self._launch = partial(cuda.cuGraphLaunch, executable, context.stream)

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Enqueues a run on the bench's own buffers, as a plan would."""
        for turn in self._bench.turns:
            self._bench.operation.enqueue(self._algorithm, turn, self._bench.workspace.address, stream)

    def __call__(self) -> float:
        """The seconds of one run. An untimed launch keeps the GPU busy until the timed one is in the stream."""
        self._launch()
        return timed(int(self._bench.context.stream), self._launch) / len(self._bench.turns)
