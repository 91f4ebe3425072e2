"""Records when each thunk runs, over many runs of many programs.

A tiny kernel between any two thunks adds a mark and the time to the device's log. The mark says what starts there, and
that ends at the next mark. So the thunks of a traced program run one at a time.
"""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from braze.devices.cpu.interpreter import define_entry
from braze.devices.cuda.graphs import support_kernels
from braze.explanation.profiler import anchor_of
from braze.explanation.static_figures import call_name
from braze.ir.sizes import round_up
from braze.ir.types import I64, TensorType
from braze.native.builder import Module
from braze.native.clock import clock
from braze.native.jit import compile_object
from braze.runtime.arrays import DeviceArray
from braze.runtime.device import Device, Program
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, KernelSpec, LoaderSpec, Slice
from braze.runtime.executable.thunks import KernelThunk, LibraryThunk, Thunk, sequences, with_sequences

COPY = "copy"
MOST_MARKS = 1 << 20
_END, _PAUSE = range(2)
"""The marks that start no thunk: one ends a run, and the other a stretch of thunks within it."""


class Work(NamedTuple):
    """A thunk, for people."""

    name: str
    scope: str
    program: str


class Span(NamedTuple):
    """One run of some work, with times in nanoseconds since the Unix epoch."""

    work: Work
    start: int
    stop: int


@cache
def _host_log_time() -> LoaderSpec:
    """The counterpart of `support_kernels.log_time` for `host`."""
    module, name = Module(), support_kernels.log_time().entry
    f = define_entry(module, name)
    log = f.load_word(f.parameters[0], 3, "ptr")
    f.store_word(log, 0, count := f.add(f.load_word(log, 0), 1))
    with f.when(f.compare("sle", count, f.load_word(log, 1))):
        f.store_word(log, f.mul(count, 2), f.load_word(f.parameters[0], 4))
        f.store_word(log, f.add(f.mul(count, 2), 1), clock(f))
    return LoaderSpec("object", compile_object(module), name, 5)


def _name_of(thunk: Thunk) -> str:
    if isinstance(thunk, LibraryThunk):
        return call_name(thunk.call, type(thunk.call).__name__.lower())
    return thunk.spec.name if isinstance(thunk, KernelThunk) else COPY


class Timeline:
    """Records what one device runs, from when it is made until `stop`."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._kernel = support_kernels.log_time() if device.target.is_gpu else _host_log_time()
        self._works = [Work("", "", "")] * (_PAUSE + 1)
        """The work that each mark stands for."""
        self._traced: WeakKeyDictionary[Program, Program] = WeakKeyDictionary()
        self._log = DeviceArray(device, TensorType((1 + MOST_MARKS, 2), I64))
        self._clock_program = device.load(self._marked(Executable("clock", device.target, (), (), (), ())))
        self._read_clocks()  # the first run is slow, and would make a poor reading
        self._first_reading = self._read_clocks()
        self.is_cut_short = False

    def _restart_log(self) -> None:
        header = np.array([0, MOST_MARKS], np.int64)
        self._device.upload(self._log.address, header.ctypes.data, header.nbytes)

    def _entries(self) -> np.ndarray:
        header = np.empty(2, np.int64)
        self._device.download(header.ctypes.data, self._log.address, header.nbytes)
        rows = np.empty((1 + min(header), 2), np.int64)
        self._device.download(rows.ctypes.data, self._log.address, rows.nbytes)
        return rows[1:]

    def _read_clocks(self) -> tuple[int, int]:
        """The device's time and the host's, at one moment. It empties the log."""
        self._restart_log()
        self._device.fence().wait()
        before = time.time_ns()
        self._clock_program.launch(0)
        self._device.fence().wait()
        after, on_device = time.time_ns(), int(self._entries()[0, 1])
        self._restart_log()
        return on_device, (before + after) // 2

    def _marked(self, executable: Executable) -> Executable:
        """Each mark claims to write a new word of the arena, and something of each thunk beside it."""
        order = Slice(executable.arena_allocation, round_up(executable.arena_bytes, ALIGNMENT), 8)
        scopes = itertools.chain(executable.scopes, itertools.repeat(""))

        def mark(number: int, before: Slice, after: Slice) -> Thunk:
            buffers, scalars = (order, before, after), (self._log.address, number)
            spec = KernelSpec(self._kernel.entry, support_kernels.ONE_THREAD, buffers, frozenset(), scalars)
            return KernelThunk(len(executable.kernels), spec)

        def marked(thunks: Sequence[Thunk], last: int = _PAUSE) -> tuple[Thunk, ...]:
            made, before = list[Thunk](), order
            for thunk in thunks:
                if sequences(thunk):
                    made += mark(_PAUSE, before, order), with_sequences(thunk, marked)
                    before = order
                else:
                    self._works.append(Work(_name_of(thunk), next(scopes), executable.name))
                    made += mark(len(self._works) - 1, before, before := anchor_of(thunk, order)), thunk
            return (*made, mark(last, before, order))

        thunks, kernels = marked(executable.thunks, _END), (*executable.kernels, self._kernel)
        return replace(executable, thunks=thunks, kernels=kernels, arena_bytes=order.offset + order.size, scopes=())

    def traced(self, program: Program) -> Program:
        """A program that records its steps, to launch in place of `program` before `stop`."""
        with self._lock:
            if program not in self._traced:
                self._traced[program] = self._device.load(self._marked(program.executable))
            return self._traced[program]

    def stop(self) -> list[list[Span]]:
        """Waits for the device, and gives the spans of each run."""
        entries = self._entries()
        self.is_cut_short = len(entries) == MOST_MARKS
        (start, host_start), (stop, host_stop) = self._first_reading, self._read_clocks()
        rate = (host_stop - host_start) / max(stop - start, 1)
        times = ((entries[:, 1] - start) * rate).astype(np.int64) + host_start
        return [run for run in self._runs(entries[:, 0].tolist(), times.tolist()) if run]

    def _runs(self, marks: list[int], times: list[int]) -> Iterator[list[Span]]:
        run: list[Span] = []
        for mark, start, stop in zip(marks, times, times[1:]):
            if mark > _PAUSE:
                run.append(Span(self._works[mark], start, stop))
            elif mark == _END:
                yield run
                run = []
        yield run
