"""Calls the FFI handlers that libraries have built for the CPU. On `sim` they stand in for those built for CUDA."""

import ctypes
import weakref

from braze.devices.cpu.memory import Block
from braze.devices.cpu.steps import NativeStep, PythonStep, Step
from braze.ir.foreign import BUFFER_CALLBACK, ForeignCall
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.foreign.buffer_callbacks import BufferCallback
from braze.runtime.foreign.entry import Invocation, entry
from braze.runtime.foreign.handler import Handler, delete_states
from braze.runtime.foreign.registry import HOST
from braze.runtime.memory.foreign_access import Sharing


def foreign_steps(call: ForeignCall, thunk: LibraryThunk) -> list[Step]:
    """Python is entered only after an error or a future, unless the handler has several stages to each call."""
    slices = thunk.operands + thunk.results
    if call.target == BUFFER_CALLBACK:
        callback = BufferCallback(call, Sharing.location)
        return [PythonStep(lambda *addresses: callback.run(addresses), slices)]
    handler = Handler(call, HOST, Block)
    weakref.finalize(handler, delete_states, handler.context.states.values()).atexit = False
    if handler.early_stages:
        return [PythonStep(lambda *addresses: handler.run(addresses), slices)]
    invocation = ctypes.addressof(handler.invocation)
    return [
        NativeStep(entry().address, (invocation, *slices)),
        PythonStep(handler.settle, guard=invocation + Invocation.unsettled.offset),
    ]
