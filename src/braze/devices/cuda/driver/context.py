"""A GPU's primary context and a device's one stream in it, with fences and deferred destruction."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from braze.devices.cuda.driver.api import Handle, bindings, cuda
from braze.devices.cuda.driver.gpu import Gpu
from braze.errors import DeviceError
from braze.runtime.device import Fence
from braze.runtime.process.forks import require_unforked

_SPIN_SECONDS, _NAP_SECONDS = 0.01, 0.0001
"""How long a wait polls without pause, as the driver would, and how long it then sleeps between looks."""
REENTERED = "A signal handler or a finaliser cannot launch this program in the middle of the launch that it interrupted"
_Disposal = tuple[Callable[..., object], tuple[Any, ...]]
_capture_locks: dict[str, threading.Lock] = {}
"""There is a lock for each GPU, since the devices that share one also share its primary context."""


class Context:
    """Lasts as long as the process: nothing is torn down at exit, when the driver may be gone already."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = cuda.cuDevicePrimaryCtxRetain(gpu.handle)
        self.callback_threads: set[int] = set()
        """These would wait behind the kernel that waits for them."""
        self.activate()
        self.stream = cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.capture_stream = cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        """Runs nothing: it only records library calls into graphs."""
        self.capture_lock = _capture_locks.setdefault(gpu.uuid, threading.Lock())
        self.spare_events: list[Handle] = []
        self._dropped: deque[_Disposal] = deque()
        self._draining: deque[tuple[Fence, list[_Disposal]]] = deque()

    def activate(self) -> None:
        """Make this the calling thread's context."""
        require_unforked()
        if threading.get_ident() in self.callback_threads:
            raise DeviceError("A callback cannot use the device that is waiting for it")
        cuda.cuCtxSetCurrent(self.handle)

    def dispose_after(self, owner: object, dispose: Callable[..., object], *arguments: Any) -> weakref.finalize:
        """Have `collect` call `dispose`, once `owner` is gone and the work enqueued until then has ended.

        An owner may die in any thread, or in the middle of a capture, so its death only queues this.
        """
        disposal = weakref.finalize(owner, self._dropped.append, (dispose, arguments))
        disposal.atexit = False  # later exit handlers, and daemon threads, may still use the owner
        return disposal

    def collect(self) -> None:
        """Dispose of what is no longer in use, and leave the rest for a later call."""
        # Unloading a module during a capture could invalidate the capture.
        if not (self._dropped or self._draining) or self.capture_lock.locked():
            return
        with self.capture_lock:
            self._fence_dropped()
            while self._draining and self._draining[0][0].reached():
                self._dispose_oldest()
                self._fence_dropped()  # a graph's end may be that of its modules

    def _fence_dropped(self) -> None:
        if dropped := [self._dropped.popleft() for _ in range(len(self._dropped))]:
            self._draining.append((EventFence(self), dropped))

    def _dispose_oldest(self) -> None:
        _, disposals = self._draining.popleft()
        for dispose, arguments in disposals:
            dispose(*arguments)


class EventFence(Fence):
    _event: Handle = None

    def __init__(self, context: Context) -> None:
        self.context = context
        context.activate()
        try:
            self._event = context.spare_events.pop()
        except IndexError:
            self._event = cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        cuda.cuEventRecord(self._event, context.stream)

    def __del__(self) -> None:
        if self._event is not None:  # an event may be recorded again while it is pending
            self.context.spare_events.append(self._event)

    def hold_back(self, other: Context) -> None:
        """Make the later work of another device wait for this point. That device's context is left current."""
        other.activate()
        cuda.cuStreamWaitEvent(other.stream, self._event, 0)

    def reached(self) -> bool:
        """Work that has failed has ended too, and `wait` reports it."""
        self.context.activate()
        return bindings().cuEventQuery(self._event)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY

    def wait(self) -> None:
        """The main thread polls, since Ctrl-C cannot reach it inside the driver."""
        if threading.current_thread() is threading.main_thread():
            start = time.monotonic()
            while not self.reached():
                if time.monotonic() - start > _SPIN_SECONDS:
                    time.sleep(_NAP_SECONDS)
        self.context.activate()
        cuda.cuEventSynchronize(self._event)
