"""Starts a tool before its input exists. `ptxas` builds its tables before it reads, which is half of a small job."""

import atexit
import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Lock
from typing import IO, Any, cast

from braze.runtime.process.service_threads import if_threads_start

_FEW_PAGE_FAULTS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.mmap_threshold=33554432"
"""One heap, in huge pages where there are any. Faults otherwise take a sixth of the time."""

_SPARE_SECONDS = 1.0
"""Jobs come in bursts, as eager operations make them. So with each, a process starts that waits for the next."""
_PIPE_BYTES = 1 << 16

Command = Sequence[str | Path]
Process = subprocess.Popen[bytes]

_starting = threading.Lock()
"""No fork comes between the making of a pipe and its entry in `_open_inputs`."""
_open_inputs: set[IO[bytes] | None] = set()
_spare: "_Prestarted | None" = None


def _forget_processes() -> None:
    """A tool would wait for the end of its input for as long as a forked child held the pipe."""
    global _spare
    _spare = None
    _starting.release()
    while _open_inputs:
        if pipe := _open_inputs.pop():
            pipe.close()


def _start(command: Command) -> Process:
    environment, pipe = {b"GLIBC_TUNABLES": _FEW_PAGE_FAULTS.encode(), **os.environb}, subprocess.PIPE
    with _starting:
        process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        _open_inputs.add(process.stdin)
    return process


def _identity(command: Command) -> tuple[object, ...]:
    return os.stat(command[0]).st_mtime_ns, *command


class _Prestarted(threading.Thread):
    """Starts a process and ends it, so that the thread which uses it waits for neither.

    That thread claims it with a lock, which it holds while it needs the process. Ctrl-C cannot keep `with` from
    releasing a lock, as it could keep an event from being set.
    """

    def __init__(self, command: Command) -> None:
        super().__init__(name="braze-prestarted", daemon=True)
        self.command, self.identity = command, _identity(command)
        self.process: SimpleQueue[Process | None] = SimpleQueue()
        self.claims: list[Lock] = []
        """The jobs that have asked for this process. Only the first gets it."""
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        try:
            process = _start(self.command)
        except Exception:  # the caller runs the tool in another way, and reports that failure
            return self.process.put(None)
        with process:
            self.process.put(process)
            with suppress(Empty):
                self._doorbell.get(timeout=_SPARE_SECONDS)
            self.claim(Lock())
            with self.claims[0]:
                _open_inputs.discard(process.stdin)
                process.kill()

    def claim(self, job: Lock) -> bool:
        """Whether `job` gets this process. If several threads try, just one succeeds."""
        self.claims.append(job)
        self._doorbell.put(None)
        return self.claims[0] is job


@atexit.register
def _dismiss_spare() -> None:
    if (spare := _spare) and spare.claim(Lock()):
        spare.join()


os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_forget_processes)


def stand_by(command: Command) -> None:
    """Have a process ready for the next `run_ahead`."""
    global _spare
    with suppress(OSError), if_threads_start():
        if not _spare or _spare.claims or _spare.identity != _identity(command):
            _spare = _Prestarted(command)


def _claimed(command: Command, job: Lock) -> _Prestarted:
    tool = _spare
    while not (tool and tool.identity == _identity(command) and tool.claim(job)):
        tool = _Prestarted(command)
    return tool


def run_ahead(
    command: Command, make_input: Callable[[], str], is_complete: Callable[[bytes, str], bool], timeout: float
) -> tuple[bytes, str] | None:
    """What `command` writes to standard output and error, or None if it fails. Raises `TimeoutExpired`.

    Once those are complete, it does not wait for the tool to free its memory and exit, which takes milliseconds.
    """
    tool = process = None
    with (job := Lock()):
        with suppress(OSError), if_threads_start():
            tool = _claimed(command, job)
        if not tool:
            return None
        stand_by(command)
        data = make_input().encode()
        with suppress(Empty):
            process = tool.process.get(timeout=timeout)
        if not process:
            return None
        for output, log in _exchange(process, data, timeout):
            if is_complete(output, log):
                return output, log
        return (output, log) if output and not process.wait(timeout) else None


def _exchange(process: Process, data: bytes, timeout: float) -> Iterator[tuple[bytes, str]]:
    """Feeds the process, and yields all that it has written whenever there is more, until it closes its outputs."""
    stdin, stdout, stderr = cast(Any, (process.stdin, process.stdout, process.stderr))
    unsent, received, deadline = memoryview(data), {stdout: b"", stderr: b""}, time.monotonic() + timeout
    os.set_blocking(stdin.fileno(), False)
    with selectors.PollSelector() as pipes:
        pipes.register(stdin, selectors.EVENT_WRITE)
        for pipe in received:
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map():
            if not (ready := pipes.select(deadline - time.monotonic())):
                raise subprocess.TimeoutExpired(process.args, timeout)
            for pipe in (cast(IO[bytes], key.fileobj) for key, _ in ready):
                if pipe is stdin:
                    unsent = _after_writing(stdin, unsent)
                    has_ended = not unsent
                else:
                    received[pipe] += (more := pipe.read(_PIPE_BYTES))
                    has_ended = not more
                if has_ended:
                    pipes.unregister(pipe)
                    pipe.close()
            yield received[stdout], received[stderr].decode(errors="replace")


def _after_writing(pipe: IO[bytes], data: memoryview) -> memoryview:
    try:
        return data[pipe.write(data) :]
    except BrokenPipeError:
        return data[:0]
