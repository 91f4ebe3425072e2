"""Lends buffers to other libraries, and makes buffers of their memory."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from braze.errors import DeviceError
from braze.ir.types import strides_in_order
from braze.native.builder import NULL, pointer
from braze.native.records import View, is_clear
from braze.pjrt.buffers import Buffer, address_of, hold_or_fail, order_of, prototype, tensor_type, type_of
from braze.pjrt.devices import Devices
from braze.pjrt.events import Events, next_event
from braze.pjrt.memory import heap_copy, read_words
from braze.pjrt.table import Table
from braze.pjrt.timelines import Timeline
from braze.runtime.memory.dlpack import SharedArray
from braze.runtime.memory.free_lists import Block

_OnDelete = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Exchange:
    def __init__(self, table: Table, devices: Devices, events: Events) -> None:
        self._table, self._devices, self._events = table, devices, events
        self._borrowed: dict[int, tuple[ctypes.Structure, Timeline, int, int]] = {}
        """By the address of a block's record: that record, its device, and the call that gives it back."""
        self._lending, self._lender = threading.Lock(), ctypes.c_uint64()
        self._emit_pointer()
        with table.define("Client_CreateViewOfDeviceBuffer") as (f, arguments):
            error = table.call_python(arguments, self._borrow, attempts=1)
            with f.when(is_clear(f, error)):
                buffer = arguments.follow("buffer", Buffer)
                buffer["ready"] = next_event(f, buffer["ready"])
            f.ret(error)
        # Either end can come on any thread at any time, such as in a callback, which must not call the driver.
        for name, action in ("give_back", self._give_back), ("take_back", self._take_back):
            f = table.helper(name, "void", "ptr")
            events.defer(f, action, f.parameters[0])

    @cached_property
    def _end_loan(self) -> Callable[[int], None]:
        return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._table.library.address("take_back"))

    def _emit_pointer(self) -> None:
        """Python has no other way from an array to its buffer, so the thread in `lend` gets that, with a hold."""
        with self._table.define("Buffer_UnsafePointer", "Buffer_OpaqueDeviceMemoryDataPointer") as (f, arguments):
            buffer = arguments.follow("subject", Buffer)
            hold_or_fail(buffer)
            lender = f.load("i64", pointer(ctypes.addressof(self._lender)))
            with f.when(f.compare("eq", lender, f.call("pthread_self", "i64"))):
                arguments["value"] = f.cast("ptrtoint", buffer.address, "i64")
                f.ret(NULL)
            arguments["value"] = View(f, Block, buffer["block"])["address"]
            f.call("unhold", "void", buffer.address)

    def lend(self, unsafe_pointer: Callable[[], int], stream: int | None) -> SharedArray:
        """An array's memory, ready for use on `stream`. It outlasts the array's deletion or donation."""
        with self._lending:
            try:
                self._lender.value = threading.get_ident()
                handle = unsafe_pointer()
            finally:
                self._lender.value = 0
        buffer = Buffer.from_address(handle)
        timeline = self._events.timeline_of(buffer.ready)
        sharing = timeline.device.sharing
        shared = SharedArray.lent(address_of(buffer), type_of(buffer), partial(self._end_loan, handle))
        if buffer.layout:
            shared = replace(shared, strides=strides_in_order(shared.type.shape, order_of(buffer)))
        if sharing.stream is None or buffer.doubtful:
            timeline.verify(buffer.ready)
        timeline.failures.check(buffer.ready)
        sharing.precede(stream)
        return shared

    def _take_back(self, handle: int) -> None:
        """The borrower may have left work on the default stream. Any other stream could be gone by now."""
        with suppress(DeviceError):
            self._devices[Buffer.from_address(handle).device].device.sharing.follow(None)
        self._events.unhold(handle)

    def _borrow(self, arguments: Any) -> None:
        type = tensor_type(arguments.element_type, read_words(arguments.dims, arguments.rank))
        block = Block(address=arguments.data or 0)
        local = self._devices[arguments.memory or arguments.device]
        arguments.buffer = heap_copy(prototype(type, local, on_host=local.is_host(arguments.memory)))
        buffer = Buffer.from_address(arguments.buffer)
        buffer.block, buffer.borrowed = ctypes.addressof(block), True
        timeline = self._events.timeline_of(buffer.ready)
        self._borrowed[buffer.block] = block, timeline, arguments.on_delete, arguments.on_delete_data

    def _give_back(self, record: int) -> None:
        """The owner knows nothing of the device's stream, so all work that could read the memory must end first."""
        block, timeline, on_delete, data = self._borrowed.pop(record)
        with suppress(DeviceError):
            timeline.drain()
        if on_delete:
            _OnDelete(on_delete)(block.address, data)
