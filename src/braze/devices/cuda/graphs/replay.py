"""The two ways to enqueue a program's steps, given a table with the address of each allocation."""

import ctypes
import sys
import warnings
from collections import deque
from collections.abc import Mapping

import numpy as np

from braze.devices.cuda.driver.api import failure
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.driver.launch_configuration import configure_launch
from braze.devices.cuda.graphs.graph import InstantiatedGraph, Schedule
from braze.devices.cuda.graphs.launcher import PackedCall, Run, launcher
from braze.devices.cuda.graphs.steps import ConditionalStep, KernelStep, LibraryStep, Step
from braze.errors import DeviceError
from braze.runtime.device import DECLINED

DIRECT_STEPS = 2
"""A program with more steps than this is a graph."""
DIRECT_LAUNCHES = 64
"""After so many launches a short program becomes a graph too, which is slow to build but quicker to launch."""
_LITTLE_BYTES = 8 << 20
"""With more, the GPU sets the pace, and overlaps one launch with the next only if they are direct."""
MAX_INSTANCES = 4
"""How many graphs a program keeps, each for one set of addresses that recurs."""

# A distance between tables estimates the cost of a patch, in updates of one kernel node (about 1.3 µs).
_NATIVE_REACH = 4
_LIBRARY_WEIGHT = 32
_REMEMBERED_TABLES = 8
_RECURRENCE_GAIN = 4


class Replay:
    def __init__(self, context: Context, table: np.ndarray, record: ctypes.Structure | None = None) -> None:
        self._context, self._table, self._native = context, table, launcher()
        self._record = record or Run(int(context.handle), int(context.stream), table.size, table.ctypes.data)
        self._run = ctypes.addressof(self._record)
        self.native_run: int | None = self._run
        """The address of its `Run`, if generated code can launch all of it."""

    def fail(self, status: int) -> None:
        raise failure("cuGraphLaunch" if self._record.first else "cuLaunchKernelEx", status)


class DirectReplay(Replay):
    """Launches each step on the stream, unless generated code has done that so often that a graph takes over."""

    def __init__(self, context: Context, table: np.ndarray, steps: list[Step], aliases: Mapping[int, int]) -> None:
        super().__init__(context, table)
        self._loaded, self._aliases = steps, aliases  # steps hold their modules
        self._graph: GraphReplay | None = None
        traffic = sum(part.size for step in steps for parts in (step.reads, step.writes) for part in parts)
        self._record.allowance = DIRECT_LAUNCHES if traffic <= _LITTLE_BYTES else sys.maxsize
        self._steps = [self._pack(step) if isinstance(step, KernelStep) else step for step in steps]
        calls = [step for step in self._steps if isinstance(step, PackedCall)]
        if len(calls) < len(steps):
            self.native_run = None
        else:
            for call in reversed(calls):
                call.record.next, self._record.calls = self._record.calls, ctypes.addressof(call.record)

    def _pack(self, step: KernelStep) -> PackedCall:
        configuration = configure_launch(step.spec, self._context.stream, step.early)
        call = PackedCall(step.spec, step.spec.scalars, self._table.tolist())
        call.attach(int(step.function.handle), configuration, configuration.getPtr())
        return call

    def enqueue(self) -> None:
        if not self._record.allowance:
            self._graph = self._graph or GraphReplay(
                self._context, self._table, self._loaded, self._aliases, self._record
            )
            self._record.calls = None
            return self._graph.enqueue()
        for step in self._steps[:1] if self.native_run else self._steps:  # linked calls follow the first
            if isinstance(step, PackedCall):
                if status := self._native.launch_kernels(self._run, ctypes.addressof(step.record)):
                    self.fail(status)
            else:
                assert isinstance(step, LibraryStep)
                self._context.activate()
                step.enqueue(self._table.tolist(), self._record.stream)


class GraphReplay(Replay):
    """Launches a graph, which is built at the first launch, when there are addresses to build it with.

    Generated code launches the instance whose table is nearest, after a small patch if need be. A larger
    patch is made here, unless the table resembles one that needed such a patch before: then it gets an
    instance to itself, so that a loop which alternates between sets of addresses soon patches nothing.
    """

    def __init__(
        self,
        context: Context,
        table: np.ndarray,
        steps: list[Step],
        aliases: Mapping[int, int],
        record: ctypes.Structure | None = None,
    ) -> None:
        super().__init__(context, table, record)
        self._schedule = Schedule(steps, aliases)
        weights = [0] * table.size
        _add_weights(steps, weights)
        self._weights = np.array(weights, np.int64)
        few = len(steps) <= _NATIVE_REACH and all(isinstance(step, KernelStep) for step in steps)
        self._record.weights, self._record.reach = self._weights.ctypes.data, sum(weights) if few else _NATIVE_REACH
        self._instances: dict[int, InstantiatedGraph] = {}
        """The instantiated graphs, by the address of their records."""
        self._far_tables: deque[bytes] = deque(maxlen=_REMEMBERED_TABLES)

    def enqueue(self) -> None:
        status = self._native.launch_nearest(self._run)
        if status == DECLINED:
            self._bring_near()
            status = self._native.launch_nearest(self._run)
        if status:
            self.fail(status)

    def _bring_near(self) -> None:
        chosen = self._instance_to_patch()
        self._far_tables.append(self._table.tobytes())
        others = [instance for instance in self._instances.values() if instance is not chosen]
        if chosen:
            try:
                chosen.patch(self._run, self._table)
            except DeviceError as error:
                warnings.warn(f"Braze rebuilds a graph that it cannot patch: {error}", RuntimeWarning, stacklevel=1)
                chosen = None
        self._keep([*others, chosen or InstantiatedGraph(self._context, self._schedule, self._table)])

    def _instance_to_patch(self) -> InstantiatedGraph | None:
        """None asks for a new one."""
        nearest, distance = self._instances.get(self._record.nearest), self._native.distance
        if nearest is None or nearest.half_patched:
            return nearest
        cost = distance(self._run, nearest.record.table)
        if not any(_RECURRENCE_GAIN * distance(self._run, table) <= cost for table in self._far_tables):
            return nearest
        if len(self._instances) < MAX_INSTANCES:
            return None
        return min(self._instances.values(), key=lambda instance: instance.record.last_used)

    def _keep(self, instances: list[InstantiatedGraph]) -> None:
        self._record.first = None
        self._instances = {ctypes.addressof(instance.record): instance for instance in instances}
        for address, instance in self._instances.items():
            instance.record.next, self._record.first = self._record.first, address


def _add_weights(steps: list[Step], weights: list[int]) -> None:
    """Add to each allocation's weight the cost of patching the nodes that touch it."""
    for step in steps:
        if isinstance(step, ConditionalStep):
            _add_weights(step.inner, weights)
        else:
            for allocation in {part.allocation for parts in (step.reads, step.writes) for part in parts}:
                weights[allocation] += _LIBRARY_WEIGHT if isinstance(step, LibraryStep) else 1


def replay_for(
    context: Context, table: np.ndarray, steps: list[Step], aliases: Mapping[int, int]
) -> DirectReplay | GraphReplay:
    if len(steps) <= DIRECT_STEPS and not any(isinstance(step, ConditionalStep) for step in steps):
        return DirectReplay(context, table, steps, aliases)
    return GraphReplay(context, table, steps, aliases)
