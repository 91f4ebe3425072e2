"""Runs workloads in parallel worker processes, and decides which of them may use the device.

A worker imports, builds inputs and compiles whenever it likes. It then waits for a *turn*, in which it may fill the
device's memory. While it takes its timings it is *alone*: every other worker is stopped by a signal, so that nothing
else runs on the device or on the processors.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Task:
    platform: str
    folder: Path
    """Holds the platform's caches and the samples of its results."""
    suite: str
    name: str

    @property
    def kind(self):
        """One worker may do several tasks of a kind. Suites get separate workers, since they change JAX's settings."""
        return self.folder, self.suite


class Channel:
    """A worker's side of its connection to the scheduler."""

    def __init__(self, descriptor):
        self._connection = Connection(descriptor)

    def _ask(self, *message):
        self._connection.send(message)
        return self._connection.recv()

    def receive(self):
        """The run's options, and after that each task. The scheduler ends the worker when it has no more."""
        return self._connection.recv()

    def take_turn(self):
        """Wait for a turn, unless this worker has one already."""
        self._ask("turn")

    def end_turn(self):
        self._connection.send(("end turn",))

    @contextmanager
    def alone(self):
        self._ask("alone")
        yield
        self._connection.send(("resume",))

    def seconds_of(self, work):
        """How long `work` takes, without the time for which this worker was stopped."""
        start = time.monotonic()
        work()
        end = time.monotonic()
        return end - start - self._ask("stopped", start, end)

    def finish(self, figures, can_continue):
        self._connection.send(("finished", figures, can_continue))


class _Worker:
    def __init__(self, script, environment, options, task):
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, script, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )
        self.has_turn, self.wants = False, None
        self.send(options)
        self.begin(task)

    def begin(self, task):
        self.task, self.seconds = task, 0.0
        self.send(task)

    def send(self, message):
        with suppress(OSError):  # the next read finds that it has died
            self.connection.send(message)

    def signal(self, number):
        """This reaches the compilers that it has started too."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Scheduler:
    """`options` gives `jobs`, `turns` and `patience`, and goes to each worker. `script` is what a worker runs."""

    def __init__(self, script, environment_of, options):
        self._script, self._environment_of, self._options = script, environment_of, options
        self._pending, self._workers, self._ending = [], [], []
        self._alone, self._stopped_at, self._stops = None, 0.0, []

    def run(self, tasks):
        """Yields each task as it ends, with its figures or else a word for how it failed."""
        self._pending, before = list(tasks), time.monotonic()
        try:
            while self._pending or self._workers:
                self._ending = [worker for worker in self._ending if worker.process.poll() is None]
                self._start_workers()
                self._grant_requests()
                running = [worker for worker in self._workers if not worker.wants and self._alone in (None, worker)]
                ready = wait([worker.connection for worker in self._workers], _POLL_SECONDS)
                before, elapsed = (now := time.monotonic()), now - before
                for worker in running:
                    worker.seconds += elapsed
                for worker in list(self._workers):
                    task = worker.task
                    if outcome := self._serve(worker) if worker.connection in ready else self._check_time(worker):
                        yield task, outcome
        finally:
            for worker in self._workers + self._ending:
                worker.signal(signal.SIGKILL)
                worker.process.wait()

    def _start_workers(self):
        while self._pending and not self._alone and len(self._workers) + len(self._ending) < self._options.jobs:
            task = self._pending.pop(0)
            self._workers.append(_Worker(self._script, self._environment_of(task), self._options, task))

    def _grant_requests(self):
        if self._alone:
            return
        is_draining = any(each.wants == "alone" for each in self._workers)
        for worker in () if is_draining else self._workers:
            if worker.wants == "turn" and sum(each.has_turn for each in self._workers) < self._options.turns:
                worker.has_turn, worker.wants = True, None
                worker.send(None)
        # No signal stops the driver's cleaning up after a process, or a kernel that spins while XLA autotunes.
        is_quiet = not self._ending and all(each.wants for each in self._workers if each.has_turn)
        if is_quiet and (worker := next((each for each in self._workers if each.wants == "alone"), None)):
            self._alone, self._stopped_at, worker.wants = worker, time.monotonic(), None
            self._signal_others(signal.SIGSTOP)
            worker.send(None)

    def _signal_others(self, number):
        for worker in self._workers:
            if worker is not self._alone:
                worker.signal(number)

    def _resume_others(self):
        self._stops.append((self._stopped_at, time.monotonic()))
        self._signal_others(signal.SIGCONT)
        self._alone = None

    def _serve(self, worker):
        """Handle one message. If that ends the worker's task, return the outcome."""
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            self._dismiss(worker)
            return "CRASHED"
        match message:
            case ("turn",) if worker.has_turn:
                worker.send(None)
            case ("turn" | "alone" as request,):
                worker.wants = request
            case ("resume",):
                self._resume_others()
            case ("end turn",):
                worker.has_turn = False
            case ("stopped", start, end):
                worker.send(sum(max(min(end, last) - max(start, first), 0) for first, last in self._stops))
            case ("finished", figures, can_continue):
                self._continue_or_dismiss(worker, can_continue)
                return figures
        return None

    def _continue_or_dismiss(self, worker, can_continue):
        task = next((task for task in self._pending if task.kind == worker.task.kind), None)
        if task and can_continue:
            self._pending.remove(task)
            worker.begin(task)
        else:
            self._dismiss(worker)

    def _check_time(self, worker):
        if worker.seconds <= self._options.patience:
            return None
        worker.process.send_signal(signal.SIGABRT)  # which has it print where it is
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(1)
        self._dismiss(worker)
        return "TIMED OUT"

    def _dismiss(self, worker):
        if self._alone is worker:
            self._resume_others()
        worker.signal(signal.SIGKILL)
        worker.connection.close()
        self._workers.remove(worker)
        self._ending.append(worker)
