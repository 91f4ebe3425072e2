"""Replays a program with calls that no graph can hold: as graphs for the stretches between those calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from braze.devices.cuda.collectives.session import Session
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.graphs.dependencies import predecessors
from braze.devices.cuda.graphs.replay import DirectReplay, replay_for
from braze.devices.cuda.graphs.steps import CollectiveStep, DrivenStep, Step, is_capturable
from braze.errors import DeviceError, OutOfMemoryError
from braze.runtime.device import Device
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


def stretches_of(steps: list[Step], aliases: Mapping[int, int]) -> list[tuple[Step | None, list[Step]]]:
    """Cuts the steps wherever they must wait for a collective, which runs beside them until they touch its memory."""
    stretches: list[tuple[Step | None, list[Step]]] = [(None, [])]
    before = predecessors(((step.reads, step.writes) for step in steps), aliases)
    started = awaited = -1
    last_needed: list[int] = []
    for position, step in enumerate(steps):
        last_needed.append(max((last_needed[earlier] for earlier in before[position]), default=-1))
        if isinstance(step, CollectiveStep):
            started = last_needed[position] = position
        elif (needed := started if isinstance(step, DrivenStep) else last_needed[position]) > awaited:
            stretches.append((steps[awaited := needed], []))
        stretches[-1][1].append(step)
    return stretches + [(steps[started], [])] * (started > awaited)


class Segmenter:
    def __init__(
        self, device: Device, context: Context, table: np.ndarray, aliases: Mapping[int, int], session: Session | None
    ) -> None:
        self._device, self._context, self._table, self._aliases = device, context, table, aliases
        self._session = session

    def replay(self, steps: list[Step]) -> Action:
        """What enqueues the steps, at the addresses that are then in the table."""
        return partial(_run_program, self._actions(steps))

    def _actions(self, steps: list[Step]) -> list[Action]:
        actions: list[Action] = []
        for awaited, stretch in stretches_of(steps, self._aliases) if self._session else [(None, steps)]:
            if awaited and self._session:
                actions.append(partial(self._session.wait_for, awaited))
            for capturable, part in groupby(stretch, is_capturable):
                if capturable:
                    actions.append(replay_for(self._context, self._table, list(part), self._aliases).enqueue)
                else:
                    actions += map(self._direct, part)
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
        assert self._session
        self._session.start(step, step.collective, list(map(self._address, step.buffers)))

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
