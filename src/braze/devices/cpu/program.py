"""An executable, loaded for the interpreter."""

import ctypes
from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial

from braze.devices.cpu.bytecode import Code
from braze.devices.cpu.collectives import MainMemoryMover
from braze.devices.cpu.interpreter import UNLIMITED, Frame, interpreter
from braze.devices.cpu.memory import Block
from braze.devices.cpu.steps import CallbackStep, CollectiveStep, PythonStep
from braze.devices.cpu.stream import Stream, Work
from braze.errors import DeviceError, HandlerError
from braze.native.jit import Library
from braze.runtime.callbacks import Host, require_host
from braze.runtime.device import Program
from braze.runtime.distributed.peers import Peers, exchange, require_peers
from braze.runtime.executable.executable import Executable
from braze.runtime.memory.pool import MemoryPool

SHORT_NANOSECONDS = 200_000
"""A program whose last run took less than this is not worth handing to another thread."""
INLINE_BUDGET_NANOSECONDS = 1_000_000
"""An inline run that turns out longer than this is finished on the stream's thread."""
_Arenas = tuple[int, int]
"""The addresses of a run's temporaries: those of the device, and those that were offloaded to the host."""


def _address(words: array) -> int:
    return words.buffer_info()[0]


class _Runner:
    """All that a run changes, which includes the counters of loops in the code."""

    def __init__(self, executable: Executable, code: Code, constants: int, team: int, stream: Stream) -> None:
        self._words = code.words[:]
        self.table = array("q", bytes(8 * code.table_length))
        self.table[executable.constants_allocation] = constants
        self._arguments = array("q", bytes(8 * code.most_arguments))
        arrays = map(_address, (self._words, self.table, self._arguments))
        self.frame = Frame(*arrays, team, ctypes.addressof(stream.cancelled), 8 * executable.constants_allocation)
        self.interpret = partial(interpreter().run, ctypes.addressof(self.frame))

    def prepare(self, addresses: int, arenas: _Arenas) -> None:
        """The addresses must stay where they are until the next call of `interpret`."""
        self.frame.given = addresses
        self.table[-3], self.table[-2] = arenas


class CpuProgram(Program):
    """The stream never overlaps its runs, except that a signal handler may enqueue one while another is inline."""

    def __init__(
        self,
        executable: Executable,
        code: Code,
        libraries: Sequence[Library],
        *,
        stream: Stream,
        pools: Sequence[MemoryPool],
        team: int,
    ) -> None:
        self.executable = executable
        self._code, self._libraries, self._stream, self._pools = code, libraries, stream, pools
        self._constants = Block(len(executable.constants))
        ctypes.memmove(self._constants.address, executable.constants, len(executable.constants))
        self._new_runner = partial(_Runner, executable, code, self._constants.address, team, stream)
        self._queued, self._short = self._new_runner(), False

    @cached_property
    def _inline(self) -> _Runner:
        return self._new_runner()

    def launch(self, addresses: int, host: Host | None = None, peers: Peers | None = None) -> None:
        (size, host_size), lease, host_lease = self._code.arena_sizes, None, None
        try:
            lease = self._pools[0].allocate(size) if size else None
            host_lease = self._pools[1].allocate(host_size) if host_size else None
            arenas = lease.address if lease else 0, host_lease.address if host_lease else 0
            self._stream.submit(partial(self._begin, addresses, arenas, host, peers), bool(self._code.python_steps))
        finally:
            del lease, host_lease  # a traceback would keep them

    def _begin(
        self, addresses: int, arenas: _Arenas, host: Host | None, peers: Peers | None, idle: bool
    ) -> Work | None:
        if peers or not (idle and self._short):
            kept = array("q", ctypes.string_at(addresses, self._queued.frame.given_bytes))
            return partial(self._run, kept, arenas, host, peers)
        runner = self._inline
        runner.prepare(addresses, arenas)
        position = runner.interpret(0, INLINE_BUDGET_NANOSECONDS)
        if position != self._code.end:
            return partial(self._resume, runner, position, host, None)
        self._short = runner.frame.nanoseconds < SHORT_NANOSECONDS
        return None

    def _run(self, addresses: array, arenas: _Arenas, host: Host | None, peers: Peers | None) -> None:
        self._queued.prepare(_address(addresses), arenas)
        with peers.taking_part(self._stream.cancelled) if peers else nullcontext():
            self._resume(self._queued, 0, host, peers)

    def _resume(self, runner: _Runner, position: int, host: Host | None, peers: Peers | None) -> None:
        while (position := runner.interpret(position, UNLIMITED)) != self._code.end:
            if self._stream.cancelled:
                raise DeviceError(f"{self.executable.name} was cancelled")
            step = self._code.python_steps[position]
            if not self._take(step, [runner.table[part.allocation] + part.offset for part in step.slices], host, peers):
                if peers:
                    peers.leave("its callback or FFI handler failed")
                break
            position += 1
        self._short = runner.frame.nanoseconds < SHORT_NANOSECONDS

    def _take(
        self,
        step: PythonStep | CollectiveStep | CallbackStep,
        addresses: list[int],
        host: Host | None,
        peers: Peers | None,
    ) -> bool:
        """Whether the run may go on."""
        if isinstance(step, CallbackStep):
            return require_host(host, self.executable.name).answer(step.callback, addresses, ctypes.memmove)
        if isinstance(step, CollectiveStep):
            exchange(step.collective, addresses, require_peers(peers), MainMemoryMover())
            return True
        try:
            step.function(*addresses)
        except HandlerError as error:
            if host is None:
                raise
            host.handler_failed(error)
            return False
        return True
