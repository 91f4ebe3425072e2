"""How linear algebra is called: cuSOLVER and cuBLAS on the stream, or LAPACK on copies in main memory.

None of it is captured. cuSOLVER does not promise to allow that, and many of its routines wait for the stream;
cuBLAS may allocate memory, which the body of a conditional node cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import numpy as np

from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.libraries.dispatch import DirectPlan
from braze.devices.cuda.libraries.math_libraries import MathLibrary, cublas, cusolver, cusolver_sparse, cusparse
from braze.ir.lapack import run_routine, sparse_matrix
from braze.ir.linalg import Linalg, typed_name
from braze.runtime.device import Device
from braze.runtime.executable.kernel import ALIGNMENT

_WORKSPACE = -1


@dataclass(frozen=True)
class Place:
    """An address in one of a call's buffers, or in its workspace, for each member of the batch."""

    buffer: int
    offset: int = 0
    stride: int = 0

    def address(self, bases: Sequence[int], member: Any) -> Any:
        return bases[self.buffer] + self.offset + member * self.stride


class Handles:
    """What the libraries keep for one context, each made when it is first needed."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._made: dict[tuple[MathLibrary, str], int] = {}

    def get(self, library: MathLibrary, maker: str = "create") -> int:
        if (library, maker) not in self._made:
            with self.context.capture_lock:
                handle = library(maker)
                if maker == "create":
                    library("set_stream", handle, int(self.context.stream))
            self._made[library, maker] = handle
        return self._made[library, maker]


class SolverPlan(DirectPlan):
    """A list of library calls. An argument is a number, a `Place`, or an array in main memory."""

    def __init__(self, call: Linalg, handles: Handles, device: Device) -> None:
        self.call, self.handles, self._device = call, handles, device
        self._places = {name: Place(at, 0, type.nbytes // call.count) for at, (name, type) in enumerate(call.buffers)}
        self._tables: list[tuple[Place, Place]] = []
        self._calls: list[tuple[MathLibrary, str, Sequence[int], tuple[Any, ...]]] = []

    def __getitem__(self, name: str) -> Place:
        """The result of that name, or else the operand."""
        return self._places[name]

    def scratch(self, size: int, stride: int = 0) -> Place:
        place = Place(_WORKSPACE, self.workspace_bytes, stride)
        self.workspace_bytes += (size // ALIGNMENT + 1) * ALIGNMENT
        return place

    def pointers(self, name: str) -> Place:
        """A table with the address of each member, as the batched routines want."""
        table = self.scratch(8 * self.call.count)
        self._tables.append((table, self[name]))
        return table

    def ask_size(self, function: str, *arguments: Any) -> Any:
        """The answer depends on no address."""
        numbers = [0 if isinstance(argument, Place) else argument for argument in arguments]
        return cusolver(f"{function}_buffer_size", self.handles.get(cusolver), *numbers)

    def work(self, routine: str, *arguments: Any) -> tuple[Place, int]:
        """The work array that a cuSOLVER routine asks for, and its length."""
        length = self.ask_size(typed_name(routine, self.call.dtype), *arguments)
        return self.scratch(length * self.call.dtype.itemsize), length

    def add(self, library: MathLibrary, function: str, members: Sequence[int], *arguments: Any) -> None:
        """Call a function on each of `members`. Functions with the same members take turns on each."""
        self._calls.append((library, function, members, (self.handles.get(library), *arguments)))

    def each(self, routine: str, *arguments: Any, library: MathLibrary = cusolver) -> None:
        self.add(library, typed_name(routine, self.call.dtype), range(self.call.count), *arguments)

    def batched(self, routine: str, *arguments: Any, library: MathLibrary = cublas) -> None:
        """The size of the batch is the last argument."""
        self.add(library, typed_name(f"{routine}_batched", self.call.dtype), [0], *arguments, self.call.count)

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        bases = [*addresses, workspace]
        for table, place in self._tables:
            pointers = place.address(bases, np.arange(self.call.count, dtype=np.int64))
            self._device.upload(table.address(bases, 0), pointers.ctypes.data, pointers.nbytes)
        # A handle serves one thread at a time, and a routine that synchronises would spoil another's capture.
        with self.handles.context.capture_lock:
            for members, calls in groupby(self._calls, lambda call: call[2]):
                for member, (library, function, _, arguments) in product(members, calls):
                    library(function, *(_word(argument, bases, member) for argument in arguments))


def _word(argument: Any, bases: Sequence[int], member: int) -> int:
    if isinstance(argument, Place):
        return argument.address(bases, member)
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument


class HostPlan(DirectPlan):
    """Runs on the host a routine that cuSOLVER lacks."""

    def __init__(self, call: Linalg, device: Device) -> None:
        self._call, self._device = call, device

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        memory = [np.zeros(type.nbytes, np.uint8) for _, type in self._call.buffers]
        pairs, operands = list(zip(memory, addresses)), len(self._call.operands)
        for array, address in pairs[:operands]:
            self._device.download(array.ctypes.data, address, array.size)
        run_routine(self._call, memory)
        for array, address in pairs[operands:]:
            self._device.upload(address, array.ctypes.data, array.size)


class SparsePlan(HostPlan):
    """cuSOLVER trusts that each row's indices are in range, in order and distinct. Other matrices go to the host."""

    def __init__(self, call: Linalg, handles: Handles, device: Device) -> None:
        super().__init__(call, device)
        self._handles = handles

    def _is_canonical(self, *addresses: int) -> bool:
        call = self._call
        indices, starts = np.empty(call.columns, np.int32), np.empty(call.rows + 1, np.int32)
        for array, address in zip((indices, starts), addresses):
            self._device.download(array.ctypes.data, address, array.nbytes)
        matrix = sparse_matrix(call, np.ones(call.columns, bool), indices, starts)
        return matrix is not None and matrix.nnz == call.columns and matrix.has_canonical_format

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        (a, indices, starts, b, x, info), call, handles = addresses, self._call, self._handles
        if not self._is_canonical(indices, starts):
            return super().enqueue(addresses, workspace, stream)
        handle, description = handles.get(cusolver_sparse), handles.get(cusparse, "create_mat_descr")
        singular_row, name = np.zeros(1, np.int32), typed_name(call.routine, call.dtype)
        problem = call.rows, call.columns, description, a, starts, indices, b
        with handles.context.capture_lock:
            cusolver_sparse(name, handle, *problem, 0.0, int(call.modes), x, singular_row.ctypes.data)
        singular_row += 1  # it is -1 if there is none
        self._device.upload(info, singular_row.ctypes.data, singular_row.nbytes)
