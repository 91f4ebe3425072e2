"""A product that a user plans once and runs on any arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import numpy as np

from braze.devices import open_device
from braze.devices.cuda.device import CudaDevice
from braze.devices.cuda.driver.foreign_streams import LEGACY_STREAM
from braze.devices.cuda.driver.timer import timed
from braze.devices.cuda.libraries.cublaslt.arguments import (
    Buffer,
    bind,
    bind_workspace,
    check_overlaps,
    layout_of,
    new_output,
)
from braze.devices.cuda.libraries.cublaslt.autotuner import CANDIDATES, Tuning, autotune
from braze.devices.cuda.libraries.cublaslt.library import create_handle
from braze.devices.cuda.libraries.cublaslt.operation import Algorithm, Operation, alignment_of
from braze.devices.cuda.libraries.cublaslt.problem import SCALARS, Descriptor, Layout, Problem, factor, require
from braze.ir.types import BF16, I8, I32, U8
from braze.runtime.arrays import DeviceArray
from braze.runtime.executable.kernel import ALIGNMENT
from braze.runtime.libraries.matmul import BYTE_PRODUCT_UNIT, E4M3, E5M2

WORKSPACE_LIMIT = 32 << 20
_USUAL_RESULTS = {I8: I32, E4M3: BF16, E5M2: BF16}


@dataclass(frozen=True)
class Result:
    """Each output is what the caller gave for it, or else a new `DeviceArray`."""

    d: Any
    aux: Any = None
    bias_gradient: Any = None
    amax: Any = None
    seconds: float | None = None
    """The time on the GPU, if the run was profiled."""


@cache
def _handle(device: CudaDevice) -> int:
    return create_handle()


def _stream_number(stream: Any) -> int:
    """Takes a number, or a stream of any library that follows CUDA's protocol for them."""
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        stream = (protocol() if callable(protocol) else protocol)[1]
    require(hasattr(stream, "__int__"), f"a {type(stream).__name__} is not a stream")
    return int(stream) or LEGACY_STREAM


class _Use:
    """Dies when a run has been enqueued."""


class Plan:
    """`a`, `b`, `d` and `c` are layouts, or arrays that have them. Any thread may call any method.

    `d` may also be a type, for a dense row-major result. Every matrix must start at a multiple of `alignment` bytes.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        d: Any = None,
        c: Any = None,
        descriptor: Descriptor = Descriptor(),  # noqa: B008
        *,
        alpha: complex = 1,
        beta: complex = 0,
        alignment: int = 16,
    ) -> None:
        self._device = device = cast(CudaDevice, open_device("cuda"))
        self._stream = int(device.context.stream)
        describe: Callable[[str, Any], Layout] = partial(layout_of, device=device, stream=self._stream)
        a, b, c = describe("a", a), describe("b", b), None if c is None else describe("c", c)
        if d is None or isinstance(d, str | type | np.dtype):
            dtype = _USUAL_RESULTS.get(a.dtype, a.dtype) if d is None else d
            rows, columns = factor(a, descriptor.transpose_a).rows, factor(b, descriptor.transpose_b).columns
            d = Layout(dtype, rows, columns, batch=max(a.batch, b.batch))
        self.problem = Problem(descriptor, a, b, describe("d", d), c, alpha, beta)
        least = BYTE_PRODUCT_UNIT if a.dtype.itemsize == 1 else 1
        require(
            alignment >= least and alignment.bit_count() == 1, f"the alignment must be a power of two, from {least}"
        )
        self._alignments = {
            name: layout.dtype.itemsize if name in SCALARS else max(alignment, layout.dtype.itemsize)
            for name, layout in self.problem.buffers.items()
        }
        alignments = map(alignment_of, self._alignments.values(), self.problem.buffers.values())
        device.context.activate()
        self._operation = Operation(_handle(device), self.problem, list(alignments))
        self._accepted: set[Algorithm] = set()
        self.algorithm = self.algorithms(1)[0]
        """The one that `run` uses unless it is told otherwise."""

    def algorithms(self, count: int = 8, workspace_limit: int = WORKSPACE_LIMIT) -> list[Algorithm]:
        """Up to `count` that need at most `workspace_limit` bytes, in the order of the library's estimates."""
        self._device.context.activate()
        found = self._operation.algorithms(count, workspace_limit)
        self._accepted.update(found)
        return found

    def autotune(
        self, count: int = CANDIDATES, workspace_limit: int = WORKSPACE_LIMIT, *, cache: bool = True
    ) -> Tuning:
        """Time such algorithms on random numbers, and make the fastest of those that are right the plan's own."""
        self._device.context.activate()
        tuning = autotune(self._device, self._device.context, self._operation, workspace_limit, count, cache)
        self.algorithm = tuning.algorithm
        return tuning

    def run(
        self,
        a: Any,
        b: Any,
        *,
        algorithm: Algorithm | None = None,
        stream: Any = None,
        workspace: Any = None,
        profile: bool = False,
        **buffers: Any,
    ) -> Result:
        """Enqueue the product. `buffers` are the problem's other `inputs`, and any of its `outputs`, by name."""
        device, problem, algorithm = self._device, self.problem, algorithm or self.algorithm
        number = self._stream if stream is None else _stream_number(stream)
        device.context.activate()
        if algorithm not in self._accepted:
            require(self._operation.accepts(algorithm), "the algorithm does not suit this plan")
            self._accepted.add(algorithm)
        given = {"a": a, "b": b} | {name: value for name, value in buffers.items() if value is not None}
        for name in given.keys() ^ problem.buffers.keys():
            problem_is = f"{name} is missing" if name in problem.buffers else f"it has no {name}"
            require(name in problem.outputs, f"{problem_is}: its buffers are {', '.join(problem.buffers)}")
        made = {name: new_output(name, layout, device) for name, layout in problem.outputs.items() if name not in given}
        given |= made
        bound = self._bind(given, workspace, algorithm.workspace_bytes, number)

        owners = [buffer.owner for buffer in bound.values() if buffer.owner is not None]
        # The pool and the lives of borrowed arrays go by the device's own stream, so another must keep in step.
        in_step = owners and number != self._stream
        if in_step:
            device.sharing.precede(number)
        addresses, scratch = [bound[name].address for name in problem.buffers], bound.get("the workspace", Buffer(0, 0))
        enqueue = partial(self._operation.enqueue, algorithm, addresses, scratch.address, number)
        seconds = timed(number, enqueue) if profile else enqueue()
        if in_step:
            device.sharing.follow(number)
        if stream is None and len(made) < len(problem.outputs):
            device.sharing.precede(None)
        if lent := [owner for owner in owners if not isinstance(owner, DeviceArray)]:
            device.context.dispose_after(_Use(), lent.clear)
            device.context.collect()
        return Result(**{name: given[name] for name in problem.outputs}, seconds=seconds)

    def _bind(self, given: dict[str, Any], workspace: Any, workspace_bytes: int, stream: int) -> dict[str, Buffer]:
        layouts, written, alignments = dict(self.problem.buffers), set(self.problem.outputs), dict(self._alignments)
        bound = {
            name: bind(name, given[name], layout, self._device, stream, written=name in written)
            for name, layout in layouts.items()
        }
        if workspace_bytes:
            name = "the workspace"
            bound[name] = bind_workspace(workspace, workspace_bytes, self._device, stream)
            layouts[name], alignments[name] = Layout(U8, 1, workspace_bytes), ALIGNMENT
            written.add(name)
        for name, buffer in bound.items():
            require(
                buffer.address % alignments[name] == 0, f"{name} must start at a multiple of {alignments[name]} bytes"
            )
        check_overlaps(bound, layouts, written)
        return bound
