"""Resolves the descriptor of a library call to the library that runs it."""

import importlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar, cast

from braze.devices.cuda.driver.context import Context
from braze.errors import DeviceError
from braze.ir.foreign import ForeignCall
from braze.ir.linalg import Fft, Linalg, Routine
from braze.runtime.device import Device
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.libraries.routines import check_buffers

Call = TypeVar("Call", bound=Routine)


class Plan(Protocol):
    workspace_bytes: int
    """How much workspace it uses. If its thunk has less, the program's arena is extended."""

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Run on the operands and then the results. The stream may be capturing, and any thread may call."""


class DirectPlan(ABC):
    """A plan that cannot be captured."""

    workspace_bytes = 0

    @abstractmethod
    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """The stream is always the device's own, and this may wait for it."""


class Library(Protocol):
    def plan(self, thunk: LibraryThunk) -> Plan:
        """Check the call and choose how to run it."""


class RoutineLibrary(ABC, Generic[Call]):
    """A library whose plans depend on the descriptor alone, so that equal calls share one."""

    def __init__(self, device: Device, context: Context) -> None:
        self.device, self.context = device, context
        self._plans: weakref.WeakValueDictionary[Call, Plan] = weakref.WeakValueDictionary()

    @abstractmethod
    def make_plan(self, call: Call) -> Plan: ...

    def plan(self, thunk: LibraryThunk) -> Plan:
        call = cast(Call, thunk.call)
        check_buffers(call, thunk)
        return self._plans.get(call) or self._plans.setdefault(call, self.make_plan(call))


_LIBRARIES = {
    Fft: ("braze.devices.cuda.libraries.cufft", "Cufft"),
    ForeignCall: ("braze.devices.cuda.libraries.foreign", "Foreign"),
    Linalg: ("braze.devices.cuda.libraries.cusolver", "Cusolver"),
    Matmul: ("braze.devices.cuda.libraries.cublaslt.thunks", "CublasLt"),
    Conv: ("braze.devices.cuda.libraries.cudnn.convolution", "CudnnConvolution"),
    Sdpa: ("braze.devices.cuda.libraries.cudnn.attention", "CudnnAttention"),
}
"""The module and the class for each type of descriptor. They are slow to import, and most programs need none."""


class Libraries:
    """The libraries of one context, each opened when it is first needed."""

    def __init__(self, device: Device, context: Context) -> None:
        self._device, self._context = device, context
        self._lock = threading.Lock()
        self._open: dict[type, Library] = {}

    def plan(self, thunk: LibraryThunk) -> Plan:
        kind = type(thunk.call)
        if kind not in _LIBRARIES:
            raise DeviceError(f"The cuda device has no library for {kind.__name__}")
        library = self.open(kind)
        with self._lock:
            return library.plan(thunk)

    def open(self, kind: type) -> Library:
        with self._lock:
            if kind not in self._open:
                module, name = _LIBRARIES[kind]
                library = getattr(importlib.import_module(module), name)
                self._open[kind] = library() if kind in (Conv, Sdpa) else library(self._device, self._context)
            return self._open[kind]
