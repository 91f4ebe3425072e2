"""Host callbacks on a GPU: a thread that answers a kernel through mapped pinned memory.

The thread never calls the driver, where it could end up behind the kernel that waits for it. Other threads may
wait for that kernel as they like, provided that they let go of the GIL, as all of Braze's calls of the driver do.
"""

import atexit
import ctypes
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from braze.devices.cuda.callbacks import mailbox_kernels
from braze.devices.cuda.callbacks.mailbox_kernels import WINDOW_BYTES, WINDOW_OFFSET, Header, State
from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import REENTERED, Context, EventFence
from braze.devices.cuda.graphs import support_kernels
from braze.devices.cuda.graphs.support_kernels import Launch
from braze.errors import DeviceError
from braze.ir.callback import Callback
from braze.ir.sizes import round_up
from braze.native.builder import Function, Module, constant
from braze.native.jit import jit
from braze.native.records import View
from braze.runtime.callbacks import Host
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, Slice
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.process.service_threads import ended_by_ctrl_c, start_service

_EAGER_POLLS = 200
"""One callback often follows another closely. After this many polls the naps begin, and grow."""
_LONGEST_NAP_MICROSECONDS = 200
_LINGERING_POLLS = 100
"""How long polling goes on with no run under way, so that a series of runs does not enter Python for each."""
_WATCHDOG_POLLS = 10_000
"""A kernel's poll crosses the bus twice, so this many take some tens of milliseconds."""
_SMALLEST_STAGING = 1 << 16
_COUNT_MASK = (1 << 31) - 1


def _emit_listen(f: Function) -> None:
    """Returns 1 when a kernel has rung, and 0 when all runs have ended."""
    header = View(f, Header, f.parameters[0])
    nap, idle = f.variable(constant("i32", -_EAGER_POLLS)), f.variable(constant("i32", 0))
    with f.while_(lambda: f.compare("slt", idle.get(), _LINGERING_POLLS)):
        with f.when(f.compare("eq", header.load_atomic("state"), State.RUNG)):
            f.ret(constant("i32", 1))
        nap.set(f.intrinsic("smin", f.add(nap.get(), 1), constant("i32", _LONGEST_NAP_MICROSECONDS)))
        with f.when(f.compare("sle", nap.get(), 0)):
            f.call("sched_yield", "i32")
        with f.when(f.compare("sgt", nap.get(), 0)):
            f.call("usleep", "i32", nap.get())
            ended = f.compare("eq", header.load_atomic("finished"), header.load_atomic("launched"))
            idle.set(f.select(ended, f.add(idle.get(), 1), 0))
    f.ret(constant("i32", 0))


def _emit_reply(f: Function) -> None:
    View(f, Header, f.parameters[0]).store_atomic("state", f.parameters[1])


def _offsets(callback: Callback) -> list[int]:
    """Where each slice of its thunk is staged, and then where the last one ends."""
    sizes = (type.nbytes for type in callback.operands + callback.results if type.size)
    return list(accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0))


class _Pinned:
    """Pinned memory. With unified addressing, kernels reach it at the address that it has on the host."""

    def __init__(self, context: Context, size: int) -> None:
        self.address, self.size = int(cuda.cuMemHostAlloc(size, cuda.CU_MEMHOSTALLOC_DEVICEMAP)), size
        context.dispose_after(self, cuda.cuMemFreeHost, self.address)


class Sites:
    """The callbacks of one program. Its table gets two more allocations: the header, and the staging memory."""

    def __init__(self, mailbox: "Mailbox", executable: Executable, callbacks: Sequence[Callback]) -> None:
        self.mailbox, self.callbacks = mailbox, list(dict.fromkeys(callbacks))
        self._numbers = {callback: number for number, callback in enumerate(self.callbacks)}
        self.staging = mailbox.staging(max(_offsets(callback)[-1] for callback in self.callbacks))
        self.addresses = mailbox.address, self.staging.address
        self._header = Slice(executable.host_arena_allocation + 1, 0, ctypes.sizeof(Header))
        self._staged = Slice(executable.host_arena_allocation + 2, 0, self.staging.size)
        self.failed = Slice(self._header.allocation, Header.failed.offset, Header.failed.size)
        """An int32 that is 1 from the failure of a callback to the end of that run, and otherwise 0."""
        self.waiting = Slice(self._header.allocation, Header.state.offset, 1)
        """A byte that is not zero while a callback is unanswered."""
        self.keep_waiting = mailbox_kernels.ring(self._header, self._staged, None, mailbox.polls)

    def launches(self, callback: Callback, thunk: LibraryThunk) -> tuple[list[Launch], list[Launch]]:
        """The launches that make the call, and the launches that collect its results."""
        parts = thunk.operands + thunk.results
        pairs = [(part, Slice(self._staged.allocation, at, part.size)) for part, at in zip(parts, _offsets(callback))]
        return [
            *(support_kernels.copy(part, staged, early=False) for part, staged in pairs[: len(thunk.operands)]),
            mailbox_kernels.ring(self._header, self._staged, self._numbers[callback], self.mailbox.polls),
        ], [support_kernels.copy(staged, part, early=False) for part, staged in pairs[len(thunk.operands) :]]


class Mailbox:
    """Serves every program of a device, since their runs take turns. It lives as long as the process."""

    def __init__(self, context: Context) -> None:
        self._context, self._process = context, os.getpid()
        self.polls = _WATCHDOG_POLLS if context.gpu.target.has_watchdog else sys.maxsize
        """How often one kernel looks for the answer."""
        self._memory = _Pinned(context, WINDOW_OFFSET + WINDOW_BYTES)
        self.address = self._memory.address
        ctypes.memset(self.address, 0, WINDOW_OFFSET)
        self._header = Header.from_address(self.address)
        self._staging: weakref.WeakSet[_Pinned] = weakref.WeakSet()
        self._runs: deque[tuple[Sites, Host]] = deque()
        """The runs that are not known to have ended, oldest first."""
        self._last_ended = 0
        """The number of the last run whose end has been enqueued."""
        self._launching, self._is_launching = threading.RLock(), False
        self._lock = threading.RLock()  # taken directly, since Ctrl-C can keep a condition from releasing it
        self._runs_changed = threading.Condition(self._lock)

        module = Module()
        _emit_listen(module.function("listen", "i32", ["ptr"]))
        _emit_reply(module.function("reply", "void", ["ptr", "i32"]))
        self._library = jit(module)
        self._listen = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self._library.address("listen"))
        self._reply = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)(self._library.address("reply"))
        start_service("callbacks", self._serve)
        atexit.register(self._close)

    def staging(self, size: int) -> _Pinned:
        """Memory for operands and results, which programs share."""
        with self._lock:
            found = next((memory for memory in self._staging if memory.size >= size), None)
        found = found or _Pinned(self._context, max(size, _SMALLEST_STAGING))
        with self._lock:
            self._staging.add(found)
        return found

    def launch(self, enqueue: Callable[[], None], sites: Sites, host: Host) -> None:
        with self._launching:
            if self._is_launching:
                raise DeviceError(REENTERED)
            try:
                self._is_launching = True
                self._launch(enqueue, sites, host)
            finally:
                self._is_launching = False

    def _launch(self, enqueue: Callable[[], None], sites: Sites, host: Host) -> None:
        self._end_last_run()  # in case Ctrl-C came before that
        try:
            with self._lock:
                self._forget_ended()
                self._header.launched = self._header.launched + 1 & _COUNT_MASK
                self._runs.append((sites, host))
                self._runs_changed.notify()
            enqueue()
        finally:
            self._end_last_run()

    def _end_last_run(self) -> None:
        if self._last_ended != (last := self._header.launched):
            self._context.activate()
            for field, value in (Header.failed, 0), (Header.finished, last):  # not every GPU writes 64 bits at once
                cuda.cuStreamWriteValue32(self._context.stream, self.address + field.offset, value, 0)
            self._last_ended = last

    def _forget_ended(self) -> None:
        while len(self._runs) > self._header.launched - self._header.finished & _COUNT_MASK:
            self._runs.popleft()

    def _serve(self) -> None:
        self._context.callback_threads.add(threading.get_ident())
        while True:
            with self._lock:
                self._forget_ended()
                self._runs_changed.wait_for(self._runs.__len__)
            while self._listen(self.address):
                if not self._header.failed:
                    self._answer()
                self._reply(self.address, State.ANSWERED)

    def _answer(self) -> None:
        with self._lock:
            self._forget_ended()
            sites, host = self._runs[0]
        callback = sites.callbacks[self._header.site]
        if not host.answer(callback, [sites.staging.address + at for at in _offsets(callback)], self._fetch):
            self._header.failed = 1

    def _fetch(self, destination: int, source: int, size: int) -> None:
        for start in range(0, size, WINDOW_BYTES):
            self._header.source, self._header.size = source + start, min(size - start, WINDOW_BYTES)
            self._reply(self.address, State.FETCH)
            self._listen(self.address)
            ctypes.memmove(destination + start, self.address + WINDOW_OFFSET, self._header.size)

    def _close(self) -> None:
        """Let the runs end, since they have effects, unless the user has given up. Then no kernel waits any more."""
        if os.getpid() != self._process:
            return
        try:
            if self._runs and not ended_by_ctrl_c():
                with suppress(DeviceError):
                    EventFence(self._context).wait()
        finally:
            self._header.closed = 1
