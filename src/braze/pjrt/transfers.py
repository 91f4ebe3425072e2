"""Making buffers, and filling them from the host or from another buffer.

jaxlib gives a byte for each element of a type of under eight bits, so those are packed on their way to the device.
"""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from braze.ir.packing import packed
from braze.ir.types import TensorType, row_major_strides
from braze.native.builder import NULL, Function, Value
from braze.native.memory import memory_at
from braze.native.records import View, is_clear, is_set
from braze.pjrt.buffers import Buffer, address_of, elements_in, hold_or_fail, prototype, tensor_type, type_of
from braze.pjrt.devices import Devices, LocalDevice
from braze.pjrt.events import READY, Events, next_event
from braze.pjrt.memory import heap_copy, read_words
from braze.pjrt.table import Handler, Table


@lru_cache(maxsize=1024)
def _host_array(
    code: int, shape: tuple[int, ...], strides: tuple[int, ...], local: LocalDevice, on_host: bool
) -> tuple[TensorType, bytes, bool]:
    """Its type, the prototype of its buffer, and whether it lies as on the device. No strides mean that it is dense."""
    type = tensor_type(code, shape)
    steps = zip(type.shape, strides, row_major_strides(type.shape))
    dense = all(extent == 1 or stride == step * type.dtype.itemsize for extent, stride, step in steps)
    return type, prototype(type, local, on_host=on_host), dense and not type.is_packed


def _gather(address: int, type: TensorType, strides: tuple[int, ...]) -> np.ndarray:
    """The bytes for the device, from strided host memory."""
    width = type.dtype.itemsize
    element = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
    first = np.frombuffer(memory_at(address, width), element)
    steps = strides or tuple(step * width for step in row_major_strides(type.shape))
    return packed(np.ascontiguousarray(np.lib.stride_tricks.as_strided(first, type.shape, steps)).view(type.dtype))


class Transfers:
    def __init__(self, table: Table, devices: Devices, events: Events) -> None:
        self._table, self._devices, self._events = table, devices, events
        with table.define("Client_BufferFromHostBuffer") as (f, arguments):
            arguments["done_with_data"] = READY
            f.ret(self._create(f, arguments, self._upload))
        with table.define("Client_CreateUninitializedBuffer") as (f, arguments):
            f.ret(self._create(f, arguments, self._allocate))
        with table.define("Buffer_CopyToMemory") as (f, arguments):
            events.require_sound(arguments.follow("subject", Buffer))
            hold_or_fail(arguments.follow("subject", Buffer))
            error = self._create(f, arguments, self._copy)
            f.call("unhold", "void", arguments["subject"])
            f.ret(error)

    def _create(self, f: Function, arguments: View, handler: Handler) -> Value:
        """Emit a call of a handler that makes `arguments.buffer`, which is destroyed again if the handler fails."""
        arguments["buffer"] = NULL
        error = self._table.call_python(arguments, handler)
        buffer = arguments.follow("buffer", Buffer)
        with f.when(is_clear(f, error)):
            buffer["ready"] = next_event(f, buffer["ready"])
        with f.when(is_set(f, error)), f.when(is_set(f, buffer.address)):
            f.call("destroy_buffer", "void", buffer.address)
        return error

    def provide_block(self, buffer: ctypes.Structure) -> int:
        """The device address of a new buffer. It may have a block already, from an attempt that was interrupted."""
        if not buffer.block:
            local = self._devices[buffer.device]
            lease = local.device.pool_for(local.is_host(buffer.memory)).allocate(buffer.size)
            buffer.block, lease.value = lease.value, None
        return address_of(buffer)

    def _new_buffer(self, arguments: Any, record: bytes) -> int:
        arguments.buffer = address = arguments.buffer or heap_copy(record)
        return self.provide_block(Buffer.from_address(address))

    def _allocate(self, arguments: Any) -> None:
        type = tensor_type(arguments.element_type, read_words(arguments.dims, arguments.rank))
        local = self._devices[arguments.memory or arguments.device]
        self._new_buffer(arguments, prototype(type, local, on_host=local.is_host(arguments.memory)))

    def _upload(self, arguments: Any) -> None:
        local = self._devices[arguments.memory or arguments.device]
        shape, strides = (
            read_words(arguments.dims, arguments.rank),
            read_words(arguments.strides, arguments.stride_count),
        )
        type, record, dense = _host_array(
            arguments.element_type, shape, strides, local, local.is_host(arguments.memory)
        )
        destination, size = self._new_buffer(arguments, record), type.nbytes
        if size and dense:
            local.device.upload(destination, arguments.data, size)
        elif size:
            gathered = _gather(arguments.data, type, strides)
            local.device.upload(destination, gathered.ctypes.data, size)

    def _copy(self, arguments: Any) -> None:
        source = Buffer.from_address(arguments.subject)
        sender, receiver = self._devices[source.device], self._devices[arguments.memory]
        on_host = receiver.is_host(arguments.memory)
        # jaxlib takes an array that moves to another kind of memory to be row-major from then on.
        layout = source.layout if on_host == sender.is_host(source.memory) else None
        destination = self._new_buffer(arguments, prototype(type_of(source), receiver, on_host=on_host, layout=layout))
        if source.size and layout != source.layout:
            memory = np.empty(source.size, np.uint8)
            self._events.timeline_of(source.ready).verify(source.ready)
            sender.device.download(memory.ctypes.data, address_of(source), source.size)
            memory = packed(elements_in(memory, source))
            receiver.device.upload(destination, memory.ctypes.data, source.size)
        elif source.size and sender is receiver:
            receiver.device.copy(destination, address_of(source), source.size)
        elif source.size:
            if sender.device.sharing.stream is None:
                self._events.timeline_of(source.ready).verify(source.ready)
            receiver.device.copy_from(sender.device, destination, address_of(source), source.size)
