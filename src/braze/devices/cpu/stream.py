"""Runs work in order: on a thread of its own, or on the caller's when nothing is waiting.

A failure does not stop later work. It is raised by every fence made between the submission of the
work that failed and the first time that it is raised; after that the stream is as good as new. If another thread
was first, the one that submitted that work still gets it from its next fence.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from braze.errors import DeviceError
from braze.runtime.device import Fence
from braze.runtime.process.forks import FORKED
from braze.runtime.process.service_threads import ended_by_ctrl_c, start_service

Work = Callable[[], object]

MAX_BACKLOG = 64
"""Callers that get this far ahead wait for the stream to drain, which also lets short work run inline again."""
_CANCEL_SECONDS = 2.0


class _Job:
    def __init__(self, number: int, work: Work | None, epoch: "_Epoch") -> None:
        self.number, self.work, self.epoch = number, work, epoch
        self.done, self.failed = work is None, False
        self.latch = threading.Lock()
        """Held until the stream's thread is through with this job."""
        self.latch.acquire()


@dataclass
class _Epoch:
    """The time from one reported failure to the next."""

    error: DeviceError | None = None
    failed_job: int = 0


class _Caller(threading.local):
    job: _Job | None = None
    """What this thread submitted last, unless it has been told of a failure since."""


class _StreamFence(Fence):
    def __init__(self, stream: "Stream", job: _Job, epoch: _Epoch) -> None:
        self._stream, self._job, self._epoch = stream, job, epoch

    def reached(self) -> bool:
        return self._job.done

    def wait(self) -> None:
        self._stream.await_job(self._job, self._epoch)


class _AfterExitHandlers:
    """`atexit` drops the arguments of its handlers only when all of them have run, while threads still work."""

    def __init__(self, action: Work) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class Stream:
    """Lives as long as the process."""

    def __init__(self, name: str) -> None:
        self.cancelled = ctypes.c_bool(False)
        """Set at exit, to end a program that nobody wants any more."""
        self._epoch = _Epoch()
        self._last = _Job(0, None, self._epoch)
        self._interrupted = self._last
        """The last job whose waiter gave up."""
        self._effectful = self._last
        """The last job that something outside the device could notice."""
        self._caller = _Caller()
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.RLock()  # orders submissions
        self._is_submitting = False
        self._process = os.getpid()
        self._thread = start_service(name, self._serve)
        atexit.register(self._finish, _AfterExitHandlers(self._discard))

    def submit(self, begin: Callable[[bool], Work | None], has_effects: bool = False) -> None:
        """Call `begin(idle)`, and enqueue the work that it returns. If `idle`, it may do some or all itself.

        A signal handler or a finaliser may submit in the middle of this. Its work then ends before this goes on.
        """
        if not self._last.done and self._queue.qsize() >= MAX_BACKLOG and not self._is_own_thread():
            self._block_on(self._last)
        with self._lock:
            is_nested, self._is_submitting = self._is_submitting, True
            try:
                self._caller.job = None
                work = begin(self._last.done and not is_nested)
                if work is not None:
                    job = self._caller.job = self._enqueue(work)
                    if has_effects:
                        self._effectful = job
            finally:
                self._is_submitting = is_nested
            if is_nested:
                self._block_on(self._last)

    def keep_alive(self, resource: object) -> None:
        """Hold a reference until all earlier work has ended. Never blocks."""
        if not self._last.done:
            self._queue.put(_Job(0, lambda: resource, self._epoch))

    def fence(self) -> Fence:
        epoch, own = self._epoch, self._caller.job
        return _StreamFence(self, self._last, own.epoch if own and own.failed else epoch)

    def await_job(self, job: _Job, epoch: _Epoch) -> None:
        self._block_on(job)
        if epoch.error is not None and epoch.failed_job <= job.number:
            if self._epoch is epoch:
                self._epoch = _Epoch()
            self._caller.job = None
            # A copy, since the traceback of one that is kept would keep the waiter's arrays alive.
            raise DeviceError(*epoch.error.args) from epoch.error.__cause__

    def _is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _require_thread(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORKED)

    def _enqueue(self, work: Work) -> _Job:
        self._require_thread()
        job = _Job(self._last.number + 1, work, self._epoch)
        self._last = job
        self._queue.put(job)
        return job

    def _block_on(self, job: _Job) -> None:
        if job.done:
            return
        self._require_thread()
        if self._is_own_thread():
            raise DeviceError("A callback cannot wait for the device that is running it")
        try:
            with job.latch:
                pass
        except BaseException:
            self._interrupted = job
            raise

    def _serve(self) -> None:
        while True:
            self._run(self._queue.get())

    def _run(self, job: _Job) -> None:
        assert job.work is not None
        try:
            job.work()
        except BaseException as error:
            self._record(job, error)
        job.done = True
        job.latch.release()
        job.work = None

    def _record(self, job: _Job, error: BaseException) -> None:
        if isinstance(error, DeviceError):
            failure = DeviceError(*error.args)
            failure.__cause__ = error.__cause__
        else:
            failure = DeviceError(f"{type(error).__name__}: {error}")
            failure.__cause__ = error
        job.failed = True
        for epoch in (job.epoch, self._epoch):
            if epoch.error is None:
                epoch.failed_job, epoch.error = job.number, failure

    def _finish(self, _: _AfterExitHandlers) -> None:
        """Let work with effects end, unless Ctrl-C says that the user has given up on it."""
        if os.getpid() != self._process:
            return
        # Under JAX another thread does the waiting, and never sees the interrupt.
        given_up = not self._interrupted.done or ended_by_ctrl_c()
        try:
            if not given_up:
                self._block_on(self._effectful)
        finally:
            if (given_up or not self._effectful.done) and not self._last.done:
                self.cancelled.value = True
                self._last.latch.acquire(timeout=_CANCEL_SECONDS)

    def _discard(self) -> None:
        """Nothing is left that could read a result. Loops stop, but the rest must end before its memory is freed."""
        if os.getpid() == self._process and not self.cancelled:
            self.cancelled.value = True
            self._block_on(self._last)
