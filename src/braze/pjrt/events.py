"""Readiness and downloads: everything that waits for the device.

The event of an operation is only an odd number, which counts the operations enqueued before it. So dispatch
makes no fence. The device is consulted when JAX asks about an event, and the answer then covers everything
enqueued up to that moment. The event of a download is the address of its `Waiter`, and so is even.

None of these functions enters Python, where the GIL could change hands. jaxlib asks about readiness under a
lock of the array, for which another thread may be waiting with the GIL; and it starts a download with nothing
but the GIL to keep other threads from freeing the destination. They poll the device's native probe for a
while, and leave longer waits, failures and most downloads to a Python thread. Only a host callback, or a finaliser on
one of Braze's threads, is answered on the spot, since nothing could go on before it returns.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from braze.errors import BrazeError, DeviceError, OutOfMemoryError
from braze.native.builder import NULL, Function, Value, constant, pointer
from braze.native.clock import clock
from braze.native.records import View, is_clear, is_set, record
from braze.pjrt.abi import ErrorCode
from braze.pjrt.buffers import Buffer, address_of, device_address, hold_or_fail
from braze.pjrt.errors import error_from
from braze.pjrt.failures import Failures
from braze.pjrt.memory import free, new_semaphore
from braze.pjrt.table import Table
from braze.pjrt.trampoline import python_api
from braze.runtime.callbacks import Read
from braze.runtime.device import QUICK_DOWNLOAD_BYTES, Device
from braze.runtime.process.service_threads import on_service_thread, start_service

READY = 1
"""The event that precedes all work."""
_EVENT_STEP = 2
POLL_NANOSECONDS = 10_000_000
"""Long enough that waking a thread is cheap beside it, and too short to delay Ctrl-C."""
_GLANCE_NANOSECONDS = 30_000
"""For a download, which may be meant to go on in the background: about what waking a thread would cost."""

Progress = record("Progress", "enqueued completed polled glanced lock waiters:pointer")
Waiter = record("Waiter", "event callback:pointer user_data:pointer next:pointer source:pointer destination:pointer")
"""If it has a `source`, that buffer is held, and is to be downloaded."""

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def next_event(f: Function) -> Value:
    """Emit the event for an operation that has just been enqueued."""
    return f.call("next_event", "ptr")


def _is_count(f: Function, event: Value) -> Value:
    return f.cast("trunc", f.cast("ptrtoint", event, "i64"), "i1")


def _new_waiter(f: Function) -> View:
    return View(f, Waiter, f.call("calloc", "ptr", constant("i64", 1), constant("i64", ctypes.sizeof(Waiter))))


class Events:
    def __init__(self, table: Table, device: Device) -> None:
        self._table, self._device = table, device
        self._progress = Progress(enqueued=READY, completed=READY)
        self.failures = Failures()
        self._doorbell = pointer(table.storage.keep(new_semaphore()))  # posted when the waiters stop being none
        self._emit_counters()
        self._emit_is_ready()
        self._emit_download()
        self._emit_on_ready()
        self._emit_take_waiters()
        table.assign("succeed", "Event_Destroy", "Event_Error")  # an event that failed never says that it is ready

    def start(self) -> None:
        """Start the thread that waits, once the table has been compiled."""
        address = self._table.library.address
        self._take_waiters = ctypes.CFUNCTYPE(ctypes.c_void_p)(address("take_waiters"))
        self._complete = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(address("complete"))
        self.unhold = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address("unhold"))
        self.next = ctypes.PYFUNCTYPE(ctypes.c_int64)(address("next_event"))
        self._thread = start_service("events", self._serve)

    def _view(self, f: Function) -> View:
        return View(f, Progress, pointer(ctypes.addressof(self._progress)))

    def _is_complete(self, f: Function, event: Value) -> Value:
        passed = f.compare("sle", f.cast("ptrtoint", event, "i64"), self._view(f).load_atomic("completed"))
        return f.binary("and", f.binary("and", passed, _is_count(f, event)), self.failures.excludes(f, event))

    def require_sound(self, buffer: View) -> None:
        """Emit the return of an error if a buffer's work has failed. If a callback has yet to decide that, wait."""
        f, event = buffer.function, buffer["ready"]
        trusted = f.binary("and", is_clear(f, buffer["doubtful"]), self.failures.excludes(f, event))
        with f.when(is_clear(f, trusted)), f.when(is_clear(f, self._is_complete(f, event))):
            error = self._table.call_python(buffer, self._vouch_for)
            with f.when(is_set(f, error)):
                f.ret(error)

    def _vouch_for(self, buffer: ctypes.Structure) -> None:
        if buffer.size:  # a token has no value that could be wrong, and must not stop all later ordered effects
            self.verify(buffer.ready or READY)
            buffer.ready = READY

    def _emit_counters(self) -> None:
        f = self._table.helper("next_event", "ptr")
        previous = self._view(f).update_atomic("enqueued", "add", constant("i64", _EVENT_STEP))
        f.ret(f.cast("inttoptr", f.add(previous, _EVENT_STEP), "ptr"))
        f = self._table.helper("complete", "void", "i64")
        self._view(f).update_atomic("completed", "max", f.parameters[0])

    def _emit_is_ready(self) -> None:
        with self._table.define("Event_IsReady") as (f, arguments):
            event = arguments["subject"]
            if self._device.idle_probe:
                with f.when(self._table.in_callback(f)):
                    arguments["value"] = False
                    f.ret(NULL)
                with f.when(_is_count(f, event)), f.when(is_clear(f, self._is_complete(f, event))):
                    # `is_ready` asks with the GIL, and gets one look. `block_until_ready` may as well wait.
                    self._poll(f, is_clear(f, python_api(f, "PyGILState_Check", "i32")), "polled", POLL_NANOSECONDS)
            arguments["value"] = f.cast("zext", self._is_complete(f, event), "i8")

    def _poll(self, f: Function, patient: Value, counter: str, nanoseconds: int) -> Value:
        """Whether the device is idle. `counter` remembers a wait, so that it is not repeated for each array."""
        assert self._device.idle_probe
        progress, (probe, stream) = self._view(f), map(pointer, self._device.idle_probe)
        enqueued, deadline = progress.load_atomic("enqueued"), f.variable(constant("i64", 0))
        with f.when(patient), f.when(f.compare("slt", progress.update_atomic(counter, "max", enqueued), enqueued)):
            deadline.set(f.add(clock(f), nanoseconds))
        status = f.variable(f.call(probe, "i32", stream))
        with f.while_(lambda: f.binary("and", is_set(f, status.get()), f.compare("slt", clock(f), deadline.get()))):
            f.call("sched_yield", "i32")
            status.set(f.call(probe, "i32", stream))
        with f.when(is_clear(f, status.get())):
            f.call("complete", "void", enqueued)
        return is_clear(f, status.get())

    def _emit_download(self) -> None:
        """The copy begins when jaxlib subscribes to its event, which it does at once."""
        too_small = self._table.error(ErrorCode.INVALID_ARGUMENT, "The host buffer is too small for the array")
        with self._table.define("Buffer_ToHostBuffer") as (f, arguments):
            source = arguments.follow("subject", Buffer)
            with f.when(is_clear(f, arguments["destination"])):  # the caller asks only for the size
                arguments["size"] = source["size"]
                f.ret(NULL)
            with f.when(f.compare("slt", arguments["size"], source["size"])):
                f.ret(too_small)
            hold_or_fail(source)
            waiter = _new_waiter(f)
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
            waiter["event"] = f.cast("ptrtoint", arguments["subject"], "i64")
            waiter["callback"], waiter["user_data"] = arguments["callback"], arguments["user_data"]
            with f.when(on_service_thread(f)):
                f.ret(self._table.call_python(waiter, lambda waiter: self._answer(waiter, self._serve_on_the_spot)))
            if self._device.quick_download:
                with f.when(is_set(f, waiter["source"])):
                    self._download_at_once(f, waiter, *map(pointer, self._device.quick_download))
            self._enqueue(f, waiter)

    def _download_at_once(self, f: Function, waiter: View, download: Value, argument: Value) -> None:
        """Emit an attempt that returns if it succeeds."""
        source = waiter.follow("source", Buffer)
        with (
            f.when(f.compare("ult", f.sub(source["size"], 1), QUICK_DOWNLOAD_BYTES)),
            f.when(self._poll(f, constant("i1", 1), "glanced", _GLANCE_NANOSECONDS)),
            f.when(self._is_complete(f, source["ready"])),
        ):
            status = f.call(download, "i32", argument, waiter["destination"], device_address(source), source["size"])
            with f.when(is_clear(f, status)):
                f.call("unhold", "void", source.address)
                f.call(waiter["callback"], "void", NULL, waiter["user_data"])
                f.call("free", "void", waiter.address)
                f.ret(NULL)

    def defer(self, f: Function, action: Callable[[int], object], address: Value) -> None:
        """Emit a request that the Python thread call `action(address)`. This takes no GIL, and never blocks."""
        callback = _Callback(lambda _, address: action(address))
        self._table.storage.keep(callback)
        waiter = _new_waiter(f)
        waiter["event"], waiter["user_data"] = READY, address
        waiter["callback"] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        self._enqueue(f, waiter)

    def _enqueue(self, f: Function, waiter: View) -> None:
        progress = self._view(f)
        with progress.locked():
            others = progress["waiters"]
            waiter["next"], progress["waiters"] = others, waiter.address
        with f.when(is_clear(f, others)):
            f.call("sem_post", "i32", self._doorbell)

    def _emit_take_waiters(self) -> None:
        """Sleeps until there are waiters, or a signal arrives."""
        f = self._table.helper("take_waiters", "ptr")
        f.call("sem_wait", "i32", self._doorbell)
        progress = self._view(f)
        with progress.locked():
            waiters = progress["waiters"]
            progress["waiters"] = NULL
        f.ret(waiters)

    def _serve(self) -> None:
        while True:
            self._answer_all(self._take_waiters())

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
                source = Buffer.from_address(waiter.source)
                serve(source.ready or READY, waiter.destination, address_of(source), source.size)
            else:
                serve(waiter.event, 0, 0, 0)
        except Exception as error:
            report = error_from(error)
        if waiter.source:
            self.unhold(waiter.source)
        _Callback(waiter.callback)(report, waiter.user_data)
        free(ctypes.addressof(waiter))

    def _serve_in_turn(self, event: int, destination: int, source: int, size: int) -> None:
        if size:
            self._wait(lambda: self._device.download(destination, source, size))
        self.verify(event)

    def _serve_on_the_spot(self, event: int, destination: int, source: int, size: int) -> None:
        if threading.current_thread() is self._thread:
            return self._serve_in_turn(event, destination, source, size)
        if self._table.callback_thread.value != threading.get_ident():
            raise BrazeError("A finaliser that Python runs on the device's own thread cannot wait for an array")
        self.verify(event)
        if size:
            self._read(destination, source, size)

    @property
    def latest(self) -> int:
        return self._progress.enqueued

    @contextmanager
    def paused(self, preceding: int, read: Read) -> Iterator[None]:
        """This thread is in a callback. The device stands still, with the work up to the event `preceding` done."""
        self._preceding, self._read, self._table.callback_thread.value = preceding, read, threading.get_ident()
        try:
            yield
        finally:
            self._table.callback_thread.value = 0

    def verify(self, event: int) -> None:
        """Wait for an event, and raise if it has failed."""
        if self._table.callback_thread.value == threading.get_ident():
            if event > self._preceding:
                raise BrazeError("A callback cannot wait for an array that is computed after it")
        elif event > self._progress.completed:
            self.drain()
        self.failures.check(event)

    def drain(self) -> None:
        self._wait(lambda: self._device.fence().wait())

    def _wait(self, wait: Callable[[], None]) -> None:
        """A device does not say which work has failed, so all that is not known to have succeeded shares the blame."""
        completed, enqueued = self._progress.completed, self.latest
        try:
            wait()
        except DeviceError as error:
            if not isinstance(error, OutOfMemoryError):
                self.failures.add(completed + _EVENT_STEP, self.latest, error)
            raise
        self._complete(enqueued)
