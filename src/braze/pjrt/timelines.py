"""How far each device has got with its work.

The event of an operation is only an odd number. Its low bits name the device, and the others count the operations
that were enqueued there before it. So dispatch makes no fence. The device is consulted when JAX asks about an event,
and the answer then covers everything enqueued up to that moment.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from braze.errors import BrazeError, DeviceError, OutOfMemoryError
from braze.native.records import record
from braze.pjrt.devices import MOST_DEVICES, LocalDevice
from braze.pjrt.failures import Failures
from braze.pjrt.memory import new_semaphore
from braze.pjrt.table import Table, marked_as_callback
from braze.runtime.callbacks import Read

EVENT_STEP = 2 * MOST_DEVICES

Progress = record(
    "Progress",
    """enqueued completed polled glanced lock waiters:pointer doorbell:pointer failures:pointer
    probe_argument:pointer download_argument:pointer""",
)
"""The doorbell is a semaphore, which is posted when the waiters stop being none."""


def first_event(index: int) -> int:
    """The one that precedes all work of a device."""
    return 2 * index + 1


def device_index(event: int) -> int:
    return event % EVENT_STEP // 2


class Pause(NamedTuple):
    """A device stands still for a callback, with its work up to the event `preceding` done."""

    timeline: "Timeline"
    preceding: int
    read: Read


class _Thread(threading.local):
    pause: Pause | None = None


this_thread = _Thread()


class Timeline:
    thread: threading.Thread
    """It waits for the device on jaxlib's behalf."""

    def __init__(self, table: Table, local: LocalDevice) -> None:
        self._table, self.device, self.first = table, local.device, first_event(local.index)
        self.failures = Failures()
        self._progress = progress = Progress(enqueued=self.first, completed=self.first)
        progress.doorbell, progress.failures = table.storage.keep(new_semaphore()), self.failures.address
        progress.probe_argument = (self.device.idle_probe or (0, 0))[1]
        progress.download_argument = (self.device.quick_download or (0, 0))[1]
        self.address = ctypes.addressof(progress)

    def link(self) -> None:
        """Looks up its native functions. The table must have been compiled."""
        address = self._table.library.address
        self._complete = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address("complete"))
        self._next = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address("next_event"))

    def next(self) -> int:
        """The event for an operation that has just been enqueued."""
        return self._next(self.first)

    @property
    def latest(self) -> int:
        return self._progress.enqueued

    @contextmanager
    def paused(self, preceding: int, read: Read) -> Iterator[None]:
        """This thread is in a callback of this device."""
        try:
            this_thread.pause = Pause(self, preceding, read)
            with marked_as_callback():
                yield
        finally:
            this_thread.pause = None

    def verify(self, event: int) -> None:
        """Wait for an event, and raise if it has failed."""
        if pause := this_thread.pause:
            if pause.timeline is not self:
                raise BrazeError("A callback cannot wait for an array on another device than its own")
            if event > pause.preceding:
                raise BrazeError("A callback cannot wait for an array that is computed after it")
        elif event > self._progress.completed:
            self.drain()
        self.failures.check(event)

    def fail_unfinished(self, error: DeviceError) -> None:
        """Fails every operation that has not ended, even one that is being enqueued."""
        self.failures.add(self._progress.completed + EVENT_STEP, self.latest + EVENT_STEP, error)

    def drain(self) -> None:
        self.wait(lambda: self.device.fence().wait())

    def wait(self, wait: Callable[[], None]) -> None:
        """A device does not say which work has failed, so all that is not known to have succeeded shares the blame."""
        completed, enqueued = self._progress.completed, self.latest
        try:
            wait()
        except DeviceError as error:
            if not isinstance(error, OutOfMemoryError):
                self.failures.add(completed + EVENT_STEP, self.latest, error)
            raise
        self._complete(self.address, enqueued)
