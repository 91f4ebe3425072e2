"""Runs the products of compiled programs."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import cast

from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.libraries.cublaslt.autotuner import autotune
from braze.devices.cuda.libraries.cublaslt.library import create_handle
from braze.devices.cuda.libraries.cublaslt.operation import Algorithm, Operation, alignment_of
from braze.devices.cuda.libraries.cublaslt.problem import Descriptor, Epilogue, Layout, Problem, refusal, require
from braze.errors import OutOfMemoryError
from braze.runtime.device import Device
from braze.runtime.executable.kernel import ALIGNMENT
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.process.environment import flag


@lru_cache(256)
def _problem_of(matmul: Matmul) -> Problem:
    """Its buffers are in the order of the thunk's operands and result."""
    require(matmul.d.order == "row" or not matmul.bias, "a bias needs a row-major result")
    epilogue = "_".join([matmul.activation] * (matmul.activation != "none") + ["bias"] * matmul.bias) or "none"
    descriptor = Descriptor(matmul.compute, epilogue=cast(Epilogue, epilogue), scales="a" * matmul.scaled)
    a, b, d = (
        Layout(each.dtype, each.rows, each.columns, each.order, each.leading_stride, each.batch_stride, matmul.batch)
        for each in (matmul.a, matmul.b, matmul.d)
    )
    problem = Problem(descriptor, a, b, d, alpha=matmul.alpha, beta=matmul.beta)
    same_types = all(layout.dtype == d.dtype for name, layout in problem.inputs.items() if name in ("c", "bias"))
    require(same_types, "float8 operands take C or a bias only with a 16-bit result")
    return problem


def _check_buffers(matmul: Matmul, problem: Problem, thunk: LibraryThunk) -> None:
    buffers, counts = thunk.operands + thunk.results, (len(problem.inputs), 1)
    require((len(thunk.operands), len(thunk.results)) == counts, f"it takes {counts[0]} operands and has one result")
    for (name, layout), buffer in zip(problem.buffers.items(), buffers):
        fits = buffer.offset % layout.dtype.itemsize == 0 and buffer.size >= layout.nbytes
        require(fits, f"the buffer for {name} is misaligned or too small")
    require(not thunk.workspace or thunk.workspace.offset % ALIGNMENT == 0, "its workspace is misaligned")
    if broken := matmul.byte_product_problem([buffer.offset for buffer in buffers]):
        raise refusal(broken)


class MatmulPlan:
    def __init__(self, operation: Operation, algorithm: Algorithm) -> None:
        self._operation, self._algorithm, self.workspace_bytes = operation, algorithm, algorithm.workspace_bytes

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        self._operation.enqueue(self._algorithm, addresses, workspace, stream)


class CublasLt:
    """The library, for the context that is current."""

    def __init__(self, device: Device, context: Context) -> None:
        self._device, self._context, self._handle = device, context, create_handle()
        self._plans: weakref.WeakValueDictionary[tuple, MatmulPlan] = weakref.WeakValueDictionary()

    def plan(self, thunk: LibraryThunk) -> MatmulPlan:
        matmul = cast(Matmul, thunk.call)
        problem = _problem_of(matmul)
        _check_buffers(matmul, problem, thunk)
        buffers = zip(thunk.operands + thunk.results, problem.buffers.values())
        alignments = tuple(alignment_of(buffer.offset, layout) for buffer, layout in buffers)
        limit, tunes = thunk.workspace.size if thunk.workspace else 0, flag("BRAZE_AUTOTUNE", False)
        key = (matmul, alignments, limit, tunes)
        if (plan := self._plans.get(key)) is None:
            operation = Operation(self._handle, problem, alignments)
            plan = self._plans[key] = MatmulPlan(operation, self._choose(operation, limit, tunes))
        return plan

    def _choose(self, operation: Operation, workspace_limit: int, tunes: bool) -> Algorithm:
        if tunes:
            with suppress(OutOfMemoryError):  # the program may fit though the trials' own buffers do not
                return autotune(self._device, self._context, operation, workspace_limit).algorithm
        return operation.algorithms(1, workspace_limit)[0]
