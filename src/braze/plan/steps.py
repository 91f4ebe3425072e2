"""The steps of a plan: kernels, and calls that run outside them."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from braze.ir.collective import Collective
from braze.ir.custom import Emitted
from braze.ir.dependencies import Dependencies
from braze.ir.graph import Graph, Node, Value
from braze.passes.library import LibraryOp
from braze.plan.fusion.partition import storage
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.schedules.schedule import Schedule


@dataclass(eq=False)
class KernelStep:
    region: Region
    schedule: Schedule | None = None
    """Once it is set, the region is final."""
    stored: list[Value] = field(default_factory=list)
    """The outputs that go to memory, once all merging is done."""
    refusals: dict[KernelStep, str] = field(default_factory=dict, repr=False, compare=False)
    """Why it was not merged with each of these, which may have merged with others since."""
    prologue: KernelStep | None = None
    """A step that each block runs first, into its own shared memory."""
    sliced_by: int | None = None
    """The outer split whose digit tells a block which of the prologue's blocks it is, if that has several."""

    @property
    def serial(self) -> int:
        return self.region.stages[-1].node.serial

    @property
    def stages(self) -> list[Stage]:
        return self.region.stages

    @property
    def launch(self) -> tuple[int, int]:
        """The blocks that it takes, and the threads of each."""
        assert self.schedule
        return self.schedule.blocks, self.schedule.threads

    @property
    def code_length(self) -> int:
        """An estimate of the instructions in its kernel."""
        assert self.schedule
        registers = math.prod([split.registers for split in self.schedule.splits])
        return registers * (self.region.cost + len(self.region.loads) + 4 * len(self.region.reductions))

    @property
    def reads(self) -> list[Value]:
        loaded = self.region.loaded
        if not self.prologue:
            return list(loaded)
        return [value for value in dict.fromkeys(self.prologue.reads) | loaded if value not in self.prologue.stored]

    def may_overwrite(self, written: Value, read: Value) -> bool:
        """Whether `written` can take the memory of `read`."""
        return not (self.prologue and read in self.prologue.reads) and self.region.may_overwrite(written, read)

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        """Pairs of an operand that it changes in place, and the result that this becomes."""
        return self.region.updates

    @property
    def writes(self) -> list[Value]:
        return list(self.region.producers)


@dataclass(eq=False)
class CallStep:
    node: Node
    bodies: list[Plan] = field(default_factory=list)
    replaced: dict[int, int] = field(default_factory=dict)
    """For each operand that it changes in place, the result that this becomes."""

    @property
    def serial(self) -> int:
        return self.node.serial

    @property
    def reads(self) -> list[Value]:
        return [storage(operand) for index, operand in enumerate(self.node.operands) if index not in self.replaced]

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        return [(storage(self.node.operands[old]), self.node.results[new]) for old, new in self.replaced.items()]

    @property
    def writes(self) -> list[Value]:
        return list(self.node.results)

    def may_overwrite(self, written: Value, read: Value) -> bool:
        return False

    @property
    def workspace_bytes(self) -> int:
        return self.node.op.workspace_bytes if isinstance(self.node.op, LibraryOp | Emitted) else 0


class TiledStep(CallStep, ABC):
    """A stage that brings its own tiling and has an emitter of its own, as a sort does."""

    @property
    @abstractmethod
    def stages(self) -> list[Stage]:
        """They say what its operands, and any consumers of its results, are computed from."""

    @property
    @abstractmethod
    def launch(self) -> tuple[int, int]:
        """The blocks that it takes, and the threads of each."""


class Junction(CallStep):
    """Among dependencies, it stands between the many pieces of a concatenation and its many users. It runs nothing."""

    @property
    def reads(self) -> list[Value]:
        return []

    @property
    def writes(self) -> list[Value]:
        return []


Step = KernelStep | CallStep
_OVERLAPPED_BYTES = 512 << 20
MOST_PAIRS = 4096
"""With more pairs of a value's writers and readers than this, each pair does not get a dependency of its own."""


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[Step]


def inputs(step: Step) -> list[Value]:
    return step.reads + [operand for operand, _ in step.updates]


def is_collective(step: Step) -> bool:
    return isinstance(step, CallStep) and isinstance(step.node.op, Collective)


def is_overlapped(step: Step) -> bool:
    """Whether it is a collective that other steps should run beside. That keeps its arrays for longer."""
    return is_collective(step) and sum(value.type.nbytes for value in step.reads + step.writes) <= _OVERLAPPED_BYTES


def outputs(step: Step) -> list[Value]:
    """The values that a step stores in memory."""
    return step.stored if isinstance(step, KernelStep) else step.writes


def users_and_writers(steps: Iterable[Step]) -> tuple[dict[Value, list[Step]], dict[Value, list[Step]]]:
    users: dict[Value, list[Step]] = defaultdict(list)
    writers: dict[Value, list[Step]] = defaultdict(list)
    for step in steps:
        for value in dict.fromkeys(inputs(step)):
            users[value].append(step)
        for value in step.writes:
            writers[value].append(step)
    return users, writers


def dependencies_of(steps: list[Step]) -> Dependencies[Step]:
    """Each step follows those that write its inputs, and effects keep the program's order."""
    users, writers = users_and_writers(steps)
    before: dict[Step, list[Step]] = {}
    for value, pieces in writers.items():
        if (len(pieces) - 1) * (len(users[value]) - 1) > MOST_PAIRS:
            writers[value] = [junction := Junction(value.node)]
            before[junction] = pieces
    before |= {step: [writer for value in inputs(step) for writer in writers[value]] for step in steps}
    effects = [step for step in steps if isinstance(step, CallStep) and step.node.op.is_effectful]
    effects.sort(key=lambda step: step.serial)
    for earlier, later in itertools.pairwise(effects):
        before[later].append(earlier)
    dependencies: Dependencies[Step] = Dependencies()
    for step in TopologicalSorter(before).static_order():
        dependencies.add(step, before[step])
    return dependencies


def without_junctions(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if not isinstance(step, Junction)]
