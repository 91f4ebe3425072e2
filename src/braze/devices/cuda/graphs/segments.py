"""Replays a program with calls that no graph can hold: as graphs for the stretches between those calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import numpy as np

from braze.devices.cuda.collectives import GpuMover
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.graphs.replay import DirectReplay, replay_for
from braze.devices.cuda.graphs.steps import CollectiveStep, DrivenStep, Step, is_capturable
from braze.errors import DeviceError, OutOfMemoryError
from braze.runtime.device import Device
from braze.runtime.distributed.peers import Peers, exchange, require_peers
from braze.runtime.executable.kernel import Slice

Action = Callable[[], None]


def _run(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _run_program(actions: Sequence[Action]) -> None:
    try:
        _run(actions)
    except OutOfMemoryError as error:  # which would tell the caller that its arguments are untouched
        raise DeviceError(str(error)) from None


class Segmenter:
    def __init__(self, device: Device, context: Context, table: np.ndarray, aliases: Mapping[int, int]) -> None:
        self._device, self._context, self._table, self._aliases = device, context, table, aliases
        self._peers: Peers | None = None

    @contextmanager
    def among(self, peers: Peers) -> Iterator[None]:
        """While one run of a sharded program is enqueued."""
        self._peers = peers
        with peers.taking_part():
            yield

    def replay(self, steps: list[Step]) -> Action:
        """What enqueues the steps, at the addresses that are then in the table."""
        return partial(_run_program, self._actions(steps))

    def _actions(self, steps: list[Step]) -> list[Action]:
        actions: list[Action] = []
        for capturable, stretch in groupby(steps, is_capturable):
            if capturable:
                actions.append(replay_for(self._context, self._table, list(stretch), self._aliases).enqueue)
            else:
                actions += map(self._direct, stretch)
        return actions

    def _direct(self, step: Step) -> Action:
        if isinstance(step, DrivenStep):
            return partial(self._drive, step, [self._actions(body) for body in step.bodies])
        if isinstance(step, CollectiveStep):
            return partial(self._communicate, step)
        return DirectReplay(self._context, self._table, [step], self._aliases).enqueue

    def _address(self, part: Slice) -> int:
        return int(self._table[part.allocation]) + part.offset

    def _communicate(self, step: CollectiveStep) -> None:
        addresses = list(map(self._address, step.buffers))
        exchange(step.collective, addresses, require_peers(self._peers), GpuMover(self._context))

    def _drive(self, step: DrivenStep, bodies: list[list[Action]]) -> None:
        if isinstance(step.control, int):
            for _ in range(step.control):
                _run(bodies[0])
        elif step.kind == "WHILE":
            while self._read(step.control, np.uint8):
                _run(bodies[0])
        else:  # read without its sign, a negative index is past the last branch too
            _run(bodies[min(self._read(step.control, np.uint32), len(bodies) - 1)])

    def _read(self, part: Slice, dtype: type) -> int:
        """Waits for the stream."""
        value: np.ndarray = np.zeros(1, dtype)
        self._device.download(value.ctypes.data, self._address(part), value.nbytes)
        return int(value[0])
