"""Runs programs that call Python functions, or FFI handlers on the CPU.

If a callback lies outside every branch, the caller waits for the run and gets its exception, as with XLA. Otherwise,
as with an error check, the call returns at once. A failure is then raised by whatever uses one of its results.
"""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from braze.errors import BrazeError, DeviceError, HandlerError
from braze.ir.callback import FRESH_KEY
from braze.pjrt.timelines import Timeline
from braze.runtime.callbacks import Host, Read, callbacks_in, failure_of, fresh_key
from braze.runtime.device import Program
from braze.runtime.distributed.peers import Peers
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.thunks import foreign_calls

Functions = Sequence[Callable[..., Sequence[np.ndarray]]]


def may_fail(executable: Executable) -> bool:
    """Whether a run can fail after its call has returned. On `cuda`, FFI handlers run within the call."""
    has_handlers = executable.target.device != "cuda" and any(foreign_calls(executable.thunks))
    return has_handlers or any(callbacks_in(executable.thunks))


class _Run(Host):
    def __init__(self, functions: Functions, timeline: Timeline) -> None:
        self._functions, self._timeline, self._preceding = functions, timeline, timeline.latest
        self._event = 0
        self.failure = ""

    def call(self, index: int, operands: list[np.ndarray], read: Read) -> Sequence[np.ndarray]:
        with self._timeline.paused(self._preceding, read):
            return self._functions[index](*operands)

    def fail(self, error: BaseException) -> None:
        self.failure = failure_of(error)
        self._publish()

    def handler_failed(self, error: HandlerError) -> None:
        self.failure = str(error)
        self._publish()

    def enqueued_as(self, event: int) -> None:
        """The run may have failed already."""
        self._event = event
        self._publish()

    def _publish(self) -> None:
        """Records a failure once its event is known too. If two threads race here, at least one sees both."""
        if self._event and self.failure:
            self._timeline.failures.add(self._event, self._event, DeviceError(self.failure))


class CallingProgram:
    """A program with its functions, which live for as long as it does or one of its runs."""

    def __init__(self, program: Program, functions: Functions, timeline: Timeline) -> None:
        self._program, self._functions, self._timeline = program, [*functions, fresh_key], timeline
        executable = program.executable
        callbacks = list(callbacks_in(executable.thunks))
        if not all(FRESH_KEY <= callback.index < len(functions) for callback in callbacks):
            raise BrazeError(f"{executable.name} calls Python functions that were not given with it")
        self._waits = any(callbacks_in(executable.thunks, branches=False))
        self._event_offset = 8 * executable.constants_allocation
        self.leaves_effects = not self._waits and not all(callback.pure for callback in callbacks)
        """Whether `jax.effects_barrier` has anything to wait for."""

    def launch(self, addresses: int, peers: Peers | None = None) -> None:
        """Leaves the run's event in the word after the addresses."""
        run = _Run(self._functions, self._timeline)
        self._program.launch(addresses, run, peers)
        event = ctypes.c_int64.from_address(addresses + self._event_offset).value = self._timeline.next()
        if not self._waits:
            return run.enqueued_as(event)
        self._timeline.verify(event)
        if run.failure:
            raise DeviceError(run.failure)
