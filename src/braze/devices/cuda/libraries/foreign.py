"""Calls the FFI handlers that libraries have built for CUDA."""

from collections.abc import Callable, Sequence
from typing import cast

from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.libraries.dispatch import DirectPlan, Plan
from braze.devices.cuda.libraries.mosaic import MosaicKernels
from braze.ir.foreign import BUFFER_CALLBACK, MOSAIC, ForeignCall
from braze.runtime.device import Device
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.foreign.api import Memory
from braze.runtime.foreign.buffer_callbacks import BufferCallback
from braze.runtime.foreign.handler import Handler, delete_states
from braze.runtime.foreign.registry import CUDA


class CapturedHandler:
    """It is called only when a graph is built or patched. The graph goes on using its scratch memory afterwards."""

    workspace_bytes = 0

    def __init__(self, handler: Handler, context: Context) -> None:
        self._handler, self._context = handler, context
        self._allocate, self._requests = handler.context.allocate, 0
        self._scratch: dict[tuple[int, int], Memory] = {}
        """By the number of the request within a call, and its size."""
        handler.context.allocate = self._lasting

    def _lasting(self, size: int) -> Memory:
        self._requests += 1
        if (key := (self._requests, size)) not in self._scratch:
            self._scratch[key] = self._allocate(size)
        return self._scratch[key]

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        self._requests = 0
        self._handler.run(addresses, stream, int(self._context.stream))


class _Call:
    workspace_bytes = 0

    def __init__(self, run: Callable[[Sequence[int], int], None]) -> None:
        self._run = run

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        self._run(addresses, stream)


class _DirectCall(_Call, DirectPlan):
    """Made on every run, between graphs."""


class Foreign:
    def __init__(self, device: Device, context: Context) -> None:
        self._device, self._context, self._mosaic = device, context, MosaicKernels(context)

    def plan(self, thunk: LibraryThunk) -> Plan:
        """A call with side effects stays outside graphs, where it is made on every run and in the program's order."""
        call = cast(ForeignCall, thunk.call)
        if call.target == MOSAIC:
            return self._mosaic.kernel(call)
        if call.target == BUFFER_CALLBACK:
            run = BufferCallback(call, self._device.sharing.location).run
            return _Call(run) if call.attribute("capturable") and not call.has_side_effect else _DirectCall(run)
        handler = Handler(call, CUDA, self._device.pool.allocate, int(self._context.gpu.handle))
        self._context.dispose_after(handler, delete_states, handler.context.states.values())
        if handler.is_capturable and not call.has_side_effect:
            return CapturedHandler(handler, self._context)
        return _DirectCall(handler.run)
