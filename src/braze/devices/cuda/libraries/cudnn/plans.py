"""Loads cuDNN, and turns graphs of its frontend into plans, which are kept on disk."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from braze.devices.cuda import INSTALL_HINT
from braze.devices.cuda.driver.api import cuda, driver_version
from braze.errors import DeviceError, InvalidProgramError
from braze.ir.types import BF16, F16, F32, DType
from braze.runtime.cache.keys import build_key
from braze.runtime.cache.store import Store, digest
from braze.runtime.executable.file_format import DamagedError, deserialise, serialise
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.strided import VECTOR_BYTES, Strided, buffer_problem

_DATA_TYPES = {BF16: "BFLOAT16", F16: "HALF", F32: "FLOAT"}
_NEVER = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")
"""Numerical notes of engines that do not repeat their results, or that are less accurate than a plain sum."""


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Make importing `module` fail, unless it is imported already."""
    hides = module not in sys.modules
    if hides:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules[module]


@cache
def frontend() -> ModuleType:
    """Loads the library, and raises `DeviceError` if that fails."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # Left to itself, the frontend takes the first of each on the loader's path, which may be for CUDA 12.
        runtime, _, library = map(load_nvidia_dynamic_lib, ("cudart", "nvrtc", "cudnn"))
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", Path(str(runtime.abs_path)).name)
        with _hidden("torch"):  # which it would import if it could, for conversions that are of no use here
            module = importlib.import_module("cudnn")
            module.datatypes.is_torch_available()  # it remembers the answer
        module._pybind_module._set_dlhandle_cudnn(library._handle_uint)
        return module
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"cuDNN cannot be loaded ({error}). {INSTALL_HINT}") from None


@contextmanager
def _explained(action: str, subject: object) -> Iterator[None]:
    try:
        yield
    except (frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cuDNN failed to {action} {subject}: {error}") from None


def _data_type(dtype: DType) -> Any:
    return getattr(frontend().data_type, _DATA_TYPES[dtype])


def operand(graph: Any, position: int, tensor: Strided) -> Any:
    """Declare the tensor at `position` among a call's operands and results."""
    return graph.tensor(list(tensor.shape), list(tensor.strides), _data_type(tensor.dtype), uid=position + 1)


def result(made: Any, position: int, tensor: Strided) -> None:
    made.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.strides))
    made.set_data_type(_data_type(tensor.dtype)).set_uid(position + 1)


class Handle:
    """The library's state for the context that is current. It enqueues on one stream at a time."""

    def __init__(self) -> None:
        with _explained("create", "its handle"):
            self._handle = frontend().create_handle()
        self._lock = threading.Lock()
        self._idle_stream = cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        gpu = cuda.cuDeviceGetName(256, cuda.cuCtxGetDevice()).partition(b"\0")[0]
        self.key = digest(
            build_key(), repr([gpu, driver_version(), frontend().backend_version(), frontend().__version__])
        )
        """A digest of all that decides a plan, other than its call."""

    def new_graph(self, **types: Any) -> Any:
        return frontend().pygraph(handle=self._handle, **types)

    def restored(self, data: bytes) -> Any:
        """The graph that was serialised.

        Unless its stream is being captured, the frontend tries the plan out, and then waits for the whole GPU with
        the GIL, which a callback may need.
        """
        graph, stream = self.new_graph(), self._idle_stream
        with self._lock:
            frontend().set_stream(self._handle, int(stream))
            cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                graph.deserialize(self._handle, list(data))
            finally:
                cuda.cuGraphDestroy(cuda.cuStreamEndCapture(stream))
        return graph

    def execute(self, graph: Any, addresses: Sequence[int], workspace: int, stream: int) -> None:
        with self._lock:
            frontend().set_stream(self._handle, stream)
            graph.execute(dict(enumerate(map(int, addresses), 1)), int(workspace), self._handle)


def built(
    handle: Handle,
    call: Any,
    describe: Callable[[Any, Any], None],
    workspace_limit: int,
    required: Sequence[str] = (),
    barred: Sequence[str] = (),
) -> Any:
    """A graph with its plan. For attention this compiles CUDA source, which takes about a second."""
    cudnn, wide = frontend(), _data_type(F32)
    with _explained("plan", call):
        graph = handle.new_graph(
            io_data_type=_data_type(call.dtype), intermediate_data_type=wide, compute_data_type=wide
        )
        describe(graph, call)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.select_numeric_notes([getattr(cudnn.numerical_note, note) for note in required])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in (*_NEVER, *barred)])
        graph.deselect_workspace_greater_than(workspace_limit)
        graph.check_support()
        graph.build_plans()
    return graph


class GraphPlan:
    """The engine that the heuristics like best, of those that fit the workspace and repeat their results."""

    def __init__(
        self,
        handle: Handle,
        call: Any,
        describe: Callable[[Any, Any], None],
        workspace_limit: int,
        required: Sequence[str] = (),
        barred: Sequence[str] = (),
    ) -> None:
        """`describe` adds the call to a graph. The last two arguments name numerical notes."""
        self._handle, self._call = handle, call
        store, key = Store.from_environment(), digest(handle.key, repr([call, workspace_limit, required, barred]))
        if not (graph := self._saved(store.read(key, "cudnn"))):
            graph = built(handle, call, describe, workspace_limit, required, barred)
            with suppress(DeviceError), _explained("save", call):  # not every engine can be
                store.write(key, "cudnn", serialise(bytes(graph.serialize())))
        self._graph, self.workspace_bytes = graph, graph.get_workspace_size()
        if self.workspace_bytes > workspace_limit:  # the filter does not count what the frontend itself adds
            raise DeviceError(f"cuDNN needs {self.workspace_bytes} bytes, not {workspace_limit}, for {call}")

    def _saved(self, entry: bytes | None) -> Any:
        with suppress(DamagedError, DeviceError), _explained("restore", self._call):
            return entry and self._handle.restored(deserialise(entry, bytes))

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        with _explained("run", self._call):
            self._handle.execute(self._graph, addresses, workspace, stream)


class Cudnn:
    """The library, for one type of descriptor. Plans are kept for good: they own code that may still be running."""

    def __init__(self, handle: Handle | None = None) -> None:
        self.handle = handle or Handle()
        self._plans: dict[tuple[object, int], Any] = {}

    def build(self, call: Any, workspace_limit: int) -> Any:
        raise NotImplementedError

    def plan(self, thunk: LibraryThunk) -> Any:
        call: Any = thunk.call
        if problem := buffer_problem(call.tensors, thunk.operands, thunk.results, VECTOR_BYTES):
            raise InvalidProgramError(f"Invalid library call: {problem}, in {call}")
        key = call, thunk.workspace.size if thunk.workspace else 0
        if key not in self._plans:
            self._plans[key] = self.build(*key)
        return self._plans[key]
