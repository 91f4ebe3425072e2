"""Readiness and downloads: everything that waits for the device.

The event of an operation is an odd number: see `timelines.py`. That of a download is the address of its `Waiter`, and
so is even.

None of these functions enters Python, where the GIL could change hands. jaxlib asks about readiness under a
lock of the array, for which another thread may be waiting with the GIL; and it starts a download with nothing
but the GIL to keep other threads from freeing the destination. They poll the device's native probe for a
while, and leave longer waits, failures and most downloads to a Python thread of the device. Only a host callback, or a
finaliser on one of Braze's threads, is answered on the spot, since nothing could go on before it returns.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from braze.errors import BrazeError
from braze.ir.packing import unpack_into
from braze.native.builder import NULL, Function, Value, constant, pointer
from braze.native.clock import clock
from braze.native.memory import memory_at
from braze.native.records import View, is_clear, is_set, record
from braze.pjrt.abi import ErrorCode, HostLayout
from braze.pjrt.buffers import Buffer, address_of, device_address, elements_in, hold_or_fail, order_of, type_of
from braze.pjrt.devices import MOST_DEVICES, Devices
from braze.pjrt.errors import error_from
from braze.pjrt.failures import has_not_failed
from braze.pjrt.memory import free, read_words
from braze.pjrt.table import Table
from braze.pjrt.timelines import EVENT_STEP, Progress, Timeline, device_index, first_event, this_thread
from braze.pjrt.trampoline import python_api
from braze.runtime.device import QUICK_DOWNLOAD_BYTES
from braze.runtime.process.service_threads import on_service_thread, start_service

READY = first_event(0)
"""The event that precedes all work."""
POLL_NANOSECONDS = 10_000_000
"""Long enough that waking a thread is cheap beside it, and too short to delay Ctrl-C."""
_GLANCE_NANOSECONDS = 30_000
"""A download may be meant to go on in the background, so it is polled only for what waking a thread would cost."""

Waiter = record("Waiter", "event callback:pointer user_data:pointer next:pointer source:pointer destination:pointer")
"""If it has a `source`, that buffer is held, and is to be downloaded.

If that buffer has a layout, the destination's axes follow the record, from minor to major.
"""

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def next_event(f: Function, earlier: Value) -> Value:
    """Emit the event for an operation that has just been enqueued, on the device of any `earlier` one."""
    return f.call("next_event", "ptr", earlier)


def _is_count(f: Function, event: Value) -> Value:
    return f.cast("trunc", f.cast("ptrtoint", event, "i64"), "i1")


def _new_waiter(f: Function, more_bytes: Value | int = 0) -> View:
    size = f.add(constant("i64", ctypes.sizeof(Waiter)), more_bytes)
    return View(f, Waiter, f.call("calloc", "ptr", constant("i64", 1), size))


def _download(waiter: ctypes.Structure, copy: Callable[[int, int, int], None]) -> None:
    source = Buffer.from_address(waiter.source)
    if not (source.converted and source.size):
        return copy(waiter.destination, address_of(source), source.size)
    type, stored, memory = type_of(source), order_of(source), np.empty(source.size, np.uint8)
    wanted = (
        read_words(ctypes.addressof(waiter) + ctypes.sizeof(Waiter), source.rank)[::-1] if source.layout else stored
    )
    if wanted == stored and not type.is_packed:
        return copy(waiter.destination, address_of(source), source.size)
    copy(memory.ctypes.data, address_of(source), source.size)
    array = np.ndarray(type.transposed(wanted).shape, type.dtype, memory_at(waiter.destination, source.host_size))
    if wanted == stored:
        unpack_into(array, memory)
    else:
        array[...] = elements_in(memory, source).transpose(wanted)


class Events:
    def __init__(self, table: Table, devices: Devices) -> None:
        self._table, self._device = table, devices.local[0].device  # all have the same native functions
        self.timelines = [Timeline(table, local) for local in devices.local]
        records = [timeline.address for timeline in self.timelines]
        self._records = pointer(table.storage.numbers(records + records[:1] * (MOST_DEVICES - len(records))))
        self._emit_counters()
        self._emit_is_ready()
        self._emit_download()
        self._emit_on_ready()
        self._emit_take_waiters()
        table.assign("succeed", "Event_Destroy", "Event_Error")  # an event that failed never says that it is ready

    def start(self) -> None:
        """Start the threads that wait, once the table has been compiled."""
        address = self._table.library.address
        self._take_waiters = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address("take_waiters"))
        self.unhold = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address("unhold"))
        for timeline in self.timelines:
            timeline.link()
            timeline.thread = start_service("events", partial(self._serve, timeline))

    def timeline_of(self, event: int) -> Timeline:
        return self.timelines[device_index(event)]

    def _progress(self, f: Function, event: Value) -> View:
        """The progress of the event's device. For the event of a download, it is that of any device."""
        index = f.binary("and", f.binary("lshr", f.cast("ptrtoint", event, "i64"), 1), MOST_DEVICES - 1)
        return View(f, Progress, f.load_word(self._records, index, "ptr"))

    def _is_complete(self, f: Function, event: Value) -> Value:
        return f.call("is_complete", "i1", event)

    def require_sound(self, buffer: View) -> None:
        """Emit the return of an error if a buffer's work has failed. If a callback has yet to decide that, wait."""
        f, event = buffer.function, buffer["ready"]
        failures = self._progress(f, event)["failures"]
        trusted = f.binary("and", is_clear(f, buffer["doubtful"]), has_not_failed(f, failures, event))
        with f.when(is_clear(f, trusted)), f.when(is_clear(f, self._is_complete(f, event))):
            error = self._table.call_python(buffer, self._vouch_for)
            with f.when(is_set(f, error)):
                f.ret(error)

    def _vouch_for(self, buffer: ctypes.Structure) -> None:
        if buffer.size:  # a token has no value that could be wrong, and must not stop all later ordered effects
            timeline = self.timeline_of(buffer.ready)
            timeline.verify(buffer.ready)
            buffer.ready = timeline.first

    def _emit_counters(self) -> None:
        f = self._table.helper("next_event", "ptr", "ptr")
        previous = self._progress(f, f.parameters[0]).update_atomic("enqueued", "add", constant("i64", EVENT_STEP))
        f.ret(f.cast("inttoptr", f.add(previous, EVENT_STEP), "ptr"))
        f = self._table.helper("complete", "void", "ptr", "i64")
        View(f, Progress, f.parameters[0]).update_atomic("completed", "max", f.parameters[1])
        f = self._table.helper("is_complete", "i1", "ptr")
        progress = self._progress(f, event := f.parameters[0])
        passed = f.compare("sle", f.cast("ptrtoint", event, "i64"), progress.load_atomic("completed"))
        passed = f.binary("and", passed, _is_count(f, event))
        f.ret(f.binary("and", passed, has_not_failed(f, progress["failures"], event)))

    def _emit_is_ready(self) -> None:
        with self._table.define("Event_IsReady") as (f, arguments):
            event = arguments["subject"]
            if self._device.idle_probe:
                with f.when(self._table.in_callback(f)):
                    arguments["value"] = False
                    f.ret(NULL)
                with f.when(_is_count(f, event)), f.when(is_clear(f, self._is_complete(f, event))):
                    # `is_ready` asks with the GIL, and gets one look. `block_until_ready` may as well wait.
                    patient = is_clear(f, python_api(f, "PyGILState_Check", "i32"))
                    self._poll(self._progress(f, event), patient, "polled", POLL_NANOSECONDS)
            arguments["value"] = f.cast("zext", self._is_complete(f, event), "i8")

    def _poll(self, progress: View, patient: Value, counter: str, nanoseconds: int) -> Value:
        """Whether the device is idle. `counter` remembers a wait, so that it is not repeated for each array."""
        assert self._device.idle_probe
        f, probe, stream = progress.function, pointer(self._device.idle_probe[0]), progress["probe_argument"]
        enqueued, deadline = progress.load_atomic("enqueued"), f.variable(constant("i64", 0))
        with f.when(patient), f.when(f.compare("slt", progress.update_atomic(counter, "max", enqueued), enqueued)):
            deadline.set(f.add(clock(f), nanoseconds))
        status = f.variable(f.call(probe, "i32", stream))
        with f.while_(lambda: f.binary("and", is_set(f, status.get()), f.compare("slt", clock(f), deadline.get()))):
            f.call("sched_yield", "i32")
            status.set(f.call(probe, "i32", stream))
        with f.when(is_clear(f, status.get())):
            f.call("complete", "void", progress.address, enqueued)
        return is_clear(f, status.get())

    def _emit_download(self) -> None:
        """The copy begins when jaxlib subscribes to its event, which it does at once."""
        too_small = self._table.error(ErrorCode.INVALID_ARGUMENT, "The host buffer is too small for the array")
        with self._table.define("Buffer_ToHostBuffer") as (f, arguments):
            source = arguments.follow("subject", Buffer)
            with f.when(is_clear(f, arguments["destination"])):  # the caller asks only for the size
                arguments["size"] = source["host_size"]
                f.ret(NULL)
            with f.when(f.compare("slt", arguments["size"], source["host_size"])):
                f.ret(too_small)
            with f.when(is_set(f, source["layout"])), f.when(is_clear(f, arguments["layout"])):
                f.ret(self._table.error(ErrorCode.INVALID_ARGUMENT, "The host buffer needs a layout"))
            hold_or_fail(source)
            waiter = _new_waiter(f, order_bytes := f.mul(source["rank"], 8))
            with f.when(is_set(f, source["layout"])):
                order = arguments.follow("layout", HostLayout)["minor_to_major"]
                f.call("memcpy", "ptr", f.offset(waiter.address, ctypes.sizeof(Waiter)), order, order_bytes)
            waiter["source"], waiter["destination"] = source.address, arguments["destination"]
            arguments["event"] = waiter.address

    def _emit_on_ready(self) -> None:
        with self._table.define("Event_OnReady") as (f, arguments):
            with f.when(self._is_complete(f, arguments["subject"])):
                f.call(arguments["callback"], "void", NULL, arguments["user_data"])
                f.ret(NULL)
            with f.when(is_clear(f, python_api(f, "Py_IsInitialized", "i32"))):
                f.ret(self._table.exiting)
            record = f.variable(arguments["subject"])
            with f.when(_is_count(f, arguments["subject"])):
                record.set(_new_waiter(f).address)
            waiter = View(f, Waiter, record.get())
            event = f.variable(arguments["subject"])
            with f.when(is_set(f, waiter["source"])):
                event.set(waiter.follow("source", Buffer)["ready"])
            waiter["event"], progress = f.cast("ptrtoint", event.get(), "i64"), self._progress(f, event.get())
            waiter["callback"], waiter["user_data"] = arguments["callback"], arguments["user_data"]
            with f.when(on_service_thread(f)):
                f.ret(self._table.call_python(waiter, lambda waiter: self._answer(waiter, self._serve_on_the_spot)))
            if self._device.quick_download:
                with f.when(is_set(f, waiter["source"])):
                    self._download_at_once(progress, waiter, pointer(self._device.quick_download[0]))
            self._enqueue(progress, waiter)

    def _download_at_once(self, progress: View, waiter: View, download: Value) -> None:
        """Emit an attempt that returns if it succeeds."""
        f, source, argument = waiter.function, waiter.follow("source", Buffer), progress["download_argument"]
        with (
            f.when(is_clear(f, source["converted"])),
            f.when(f.compare("ult", f.sub(source["size"], 1), QUICK_DOWNLOAD_BYTES)),
            f.when(self._poll(progress, constant("i1", 1), "glanced", _GLANCE_NANOSECONDS)),
            f.when(self._is_complete(f, source["ready"])),
        ):
            status = f.call(download, "i32", argument, waiter["destination"], device_address(source), source["size"])
            with f.when(is_clear(f, status)):
                f.call("unhold", "void", source.address)
                f.call(waiter["callback"], "void", NULL, waiter["user_data"])
                f.call("free", "void", waiter.address)
                f.ret(NULL)

    def defer(self, f: Function, action: Callable[[int], object], address: Value) -> None:
        """Emit a request that a Python thread call `action(address)`. This takes no GIL, and never blocks."""
        callback = _Callback(lambda _, address: action(address))
        self._table.storage.keep(callback)
        waiter = _new_waiter(f)
        waiter["event"], waiter["user_data"] = READY, address
        waiter["callback"] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        self._enqueue(self._progress(f, pointer(READY)), waiter)

    def _enqueue(self, progress: View, waiter: View) -> None:
        f = waiter.function
        with progress.locked():
            others = progress["waiters"]
            waiter["next"], progress["waiters"] = others, waiter.address
        with f.when(is_clear(f, others)):
            f.call("sem_post", "i32", progress["doorbell"])

    def _emit_take_waiters(self) -> None:
        """Sleeps until there are waiters, or a signal arrives."""
        f = self._table.helper("take_waiters", "ptr", "ptr")
        progress = View(f, Progress, f.parameters[0])
        f.call("sem_wait", "i32", progress["doorbell"])
        with progress.locked():
            waiters = progress["waiters"]
            progress["waiters"] = NULL
        f.ret(waiters)

    def _serve(self, timeline: Timeline) -> None:
        while True:
            self._answer_all(self._take_waiters(timeline.address))

    def _answer_all(self, newest: int | None) -> None:
        waiters = []
        while newest:
            waiters.append(Waiter.from_address(newest))
            newest = waiters[-1].next
        for waiter in reversed(waiters):
            self._answer(waiter, self._serve_in_turn)

    def _answer(self, waiter: ctypes.Structure, serve: Callable[[int, int, int, int], None]) -> None:
        """`serve` takes an event, and the destination, the source and the size of a download."""
        report = None
        try:
            if waiter.source:
                _download(waiter, partial(serve, waiter.event))
            else:
                serve(waiter.event, 0, 0, 0)
        except Exception as error:
            report = error_from(error)
        if waiter.source:
            self.unhold(waiter.source)
        _Callback(waiter.callback)(report, waiter.user_data)
        free(ctypes.addressof(waiter))

    def _serve_in_turn(self, event: int, destination: int, source: int, size: int) -> None:
        timeline = self.timeline_of(event)
        if size:
            timeline.wait(lambda: timeline.device.download(destination, source, size))
        timeline.verify(event)

    def _serve_on_the_spot(self, event: int, destination: int, source: int, size: int) -> None:
        if any(threading.current_thread() is timeline.thread for timeline in self.timelines):
            return self._serve_in_turn(event, destination, source, size)
        if not (pause := this_thread.pause):
            raise BrazeError("A finaliser that Python runs on the device's own thread cannot wait for an array")
        self.timeline_of(event).verify(event)
        if size:
            pause.read(destination, source, size)
