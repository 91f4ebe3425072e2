"""Gives each stored value a buffer, updating in place where that is safe and copying where it is not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

from braze.ir import ops
from braze.ir.graph import Module, Value
from braze.ir.placement import OnHost
from braze.ir.types import BOOL, U8, TensorType
from braze.plan.fusion.partition import storage
from braze.plan.schedules.schedule import Schedule
from braze.plan.steps import CallStep, KernelStep, Plan, Step, TiledStep, inputs, is_collective, is_overlapped, outputs
from braze.runtime.executable.kernel import Slice

_SLIGHT_COPY = 1024  # bytes


@dataclass(eq=False)
class Buffer:
    """Memory that is in use from one time to another, on a clock that runs through nested plans."""

    type: TensorType
    first: int = 0
    last: int = 0
    home: Slice | Buffer | None = None
    """Its place, or the buffer whose place it shares. Packing the arena places the rest."""
    on_host: bool = False
    in_kernel: bool = False
    """Whether it may come to lie in shared memory or in registers, where nothing is packed."""

    @property
    def size(self) -> int:
        return self.type.unpacked_bytes if self.in_kernel else self.type.nbytes

    @property
    def root(self) -> Buffer:
        return self.home.root if isinstance(self.home, Buffer) else self

    @property
    def slice(self) -> Slice:
        place = self.root.home
        assert isinstance(place, Slice), "buffers are placed before they are used"
        return place


@dataclass(frozen=True)
class Copy:
    source: Buffer
    destination: Buffer


@dataclass(frozen=True)
class Placed:
    """A step with its memory. An operand that it updates is already in the buffer of the result."""

    step: Step
    buffers: dict[Value, Buffer]
    bodies: list[list[Action]] = field(default_factory=list)
    private: Buffer | None = None
    """A loop's predicate, or a library's workspace."""
    repeats: int | None = None
    """How often the body of a counted loop runs. It may hold two iterations."""

    @property
    def members(self) -> list[Placed]:
        return [self]

    @property
    def schedule(self) -> Schedule:
        assert isinstance(self.step, KernelStep) and self.step.schedule
        return self.step.schedule

    @property
    def written(self) -> list[Slice]:
        values = [*outputs(self.step), *(new for _, new in self.step.updates)]
        return [buffer.slice for buffer in (*map(self.buffers.__getitem__, values), self.private) if buffer]


@dataclass(frozen=True)
class Joint:
    """Steps that share one launch. Each chain runs in order, beside the others."""

    chains: Sequence[Sequence[Placed]]
    are_equal: bool = False
    """Whether each chain is one step, and all those have the same kernel."""

    @property
    def members(self) -> list[Placed]:
        return [placed for chain in self.chains for placed in chain]


Action = Copy | Placed | Joint


def placed_steps(actions: Sequence[Action]) -> Iterator[Placed]:
    for action in actions:
        if isinstance(action, Joint):
            yield from action.members
        elif isinstance(action, Placed):
            yield action
            for body in action.bodies:
                yield from placed_steps(body)


class Assignment:
    def __init__(self, module: Module, plan: Plan, *, in_kernel: bool = False) -> None:
        """Inside a kernel, results that have no alias are far away: they are copied there, once, at the end."""
        self.in_kernel = in_kernel
        self.temporaries: list[Buffer] = []
        self.constants: dict[ops.Constant, Buffer] = {}
        self.clock = 1
        types = module.parameters + module.results
        allocations = [Buffer(type, home=Slice(i, 0, type.nbytes), in_kernel=in_kernel) for i, type in enumerate(types)]
        self.parameters, self.results = allocations[: len(module.parameters)], allocations[len(module.parameters) :]
        self.distant = set(self.results) if in_kernel else set()
        for result, parameter in module.aliases:
            self.results[result] = self.parameters[parameter]
        self.actions = _Walk(self, plan, self.parameters, self.results).actions

    def temporary(self, type: TensorType) -> Buffer:
        self.temporaries.append(Buffer(type, self.clock, self.clock, in_kernel=self.in_kernel))
        return self.temporaries[-1]


def may_double(body: Plan) -> bool:
    """Whether a loop's body may be unrolled by two. With loops or branches inside, each level would double the code."""
    return not any(isinstance(step, CallStep) and step.bodies for step in body.steps)


def alternating_carries(body: Plan, in_kernel: bool) -> set[int]:
    """The carries whose old value is still needed when the new one is written, so that they would need a copy.

    Between kernels the counter alternates too: in place, it would wait for one iteration and hold up the next.
    """
    origins: dict[Value, Value] = {}
    for step in body.steps:
        origins.update((new, origins.get(old, old)) for old, new in step.updates)
    last_reader = {origins.get(value, value): index for index, step in enumerate(body.steps) for value in inputs(step)}
    writers = {value: index for index, step in enumerate(body.steps) for value in step.writes if value not in origins}
    found = set()
    for index, (old, result) in enumerate(zip(body.graph.parameters, map(storage, body.graph.results))):
        new = origins.get(result, result)
        if new in writers and old in last_reader:
            step, gap = body.steps[writers[new]], last_reader[old] - writers[new]
            read = [value for value in inputs(step) if origins.get(value, value) is old]
            overwrites = isinstance(step, KernelStep | TiledStep) and all(
                step.may_overwrite(new, value) for value in read
            )
            copies = gap > 0 or (gap == 0 and not overwrites)
            if (copies and new.type.nbytes > _SLIGHT_COPY) if in_kernel else (copies or new.type.size == 1):
                found.add(index)
    return found


def _exchanged_carries(body: Plan) -> dict[int, int]:
    """Pairs, both ways round, in which one carry is the last value of the other, as in a leapfrog step."""
    graph = body.graph
    carries = {carry: index for index, carry in enumerate(graph.parameters[: len(graph.results)])}
    pairs: dict[int, int] = {}
    for index, result in enumerate(map(storage, graph.results)):
        other = carries.get(result, index)
        fits = result.type == graph.parameters[index].type and result.type.nbytes > _SLIGHT_COPY
        if fits and storage(graph.results[other]) is not result and pairs.keys().isdisjoint((index, other)):
            pairs |= {index: other, other: index}
    return pairs


class _Walk:
    """Assigns one plan. It may write to its destinations, and so to parameters that are among those."""

    def __init__(self, whole: Assignment, plan: Plan, parameters: Sequence[Buffer], destinations: Sequence[Buffer]):
        self.whole = whole
        self.actions: list[Action] = []
        self.buffers = dict(zip(plan.graph.parameters, parameters, strict=True))
        self.writable = set(destinations)
        self.births: dict[Buffer, tuple[Step, Value] | None] = {}
        """This plan's own buffers, each with the kernel that first writes it, if a kernel does."""
        results = [storage(result) for result in plan.graph.results]
        self.uses_left = Counter([value for step in plan.steps for value in inputs(step)] + results)
        self.pending: Counter[Buffer] = Counter()
        """The uses to come of whatever is in each buffer."""
        for parameter, buffer in self.buffers.items():
            self.pending[buffer] += self.uses_left[parameter]
        self._under_way: Step | None = None
        for step in plan.steps:
            self._place(step)
            self._spare_collective(step)
        self._deliver([self._buffer(result) for result in results], destinations)

    def _bind(self, value: Value, buffer: Buffer) -> Buffer:
        self.buffers[value] = buffer
        self.pending[buffer] += self.uses_left[value]
        return buffer

    def _fresh(self, type: TensorType, birth: tuple[Step, Value] | None = None) -> Buffer:
        buffer = self.whole.temporary(type)
        self.writable.add(buffer)
        self.births[buffer] = birth
        return buffer

    def _buffer(self, value: Value) -> Buffer:
        if value in self.buffers:
            return self.buffers[value]
        if isinstance(value.op, ops.Constant):
            new = Buffer(value.type, in_kernel=self.whole.in_kernel)
            return self._bind(value, self.whole.constants.setdefault(value.op, new))
        assert isinstance(value.op, ops.Undefined), "a step comes after the writers of its inputs"
        return self._bind(value, self._fresh(value.type))

    def _tick(self, buffers: Sequence[Buffer] | Set[Buffer]) -> None:
        for buffer in buffers:
            buffer.last = self.whole.clock
        self.whole.clock += 1

    def _copy(self, source: Buffer, destination: Buffer) -> Buffer:
        if source.size:
            self.actions.append(Copy(source, destination))
        self._tick([source, destination])
        return destination

    def _place(self, step: Step) -> None:
        used = {value: self._buffer(value) for value in step.reads}
        for operand, result in step.updates:
            if isinstance(operand.op, ops.Undefined):
                used[result] = self._bind(result, self._fresh(result.type))
                continue
            buffer = self._buffer(operand)
            self.pending[buffer] -= 1
            if buffer not in self.writable or self.pending[buffer] or buffer in used.values():
                buffer = self._copy(buffer, self._fresh(buffer.type))
            used[result] = self._bind(result, buffer)
        for value in step.reads:
            self.pending[used[value]] -= 1

        if isinstance(step, CallStep) and isinstance(step.node.op, ops.Barrier):
            for operand, result in zip(step.reads, step.writes):
                self._bind(result, used[operand]).on_host |= isinstance(step.node.op, OnHost)
            return
        for value in outputs(step):
            if value not in self.buffers:  # a concatenation has several writers
                self._bind(value, self._fresh(value.type, (step, value)))
            used[value] = self.buffers[value]
        reads, results = ([used[value] for value in values if value in used] for values in (step.reads, step.writes))
        if isinstance(step, KernelStep) or not step.bodies:
            size = step.workspace_bytes if isinstance(step, CallStep) else 0
            placed = Placed(step, used, [], self.whole.temporary(TensorType((size,), U8)) if size else None)
        elif isinstance(op := step.node.op, ops.While) and op.trip_count is not None:
            placed = self._place_counted(step, op.trip_count, used, results, reads)
        elif isinstance(op, ops.While):
            predicate = self.whole.temporary(TensorType((), BOOL))
            bodies = [
                self._nested(body, results + reads, into) for body, into in zip(step.bodies, ([predicate], results))
            ]
            placed = Placed(step, used, bodies, predicate)
        else:
            _, *arguments = (
                results[step.replaced[index]] if index in step.replaced else used[storage(operand)]
                for index, operand in enumerate(step.node.operands)
            )
            placed = Placed(step, used, [self._nested(branch, arguments, results) for branch in step.bodies])
        self.actions.append(placed)
        self._tick([*used.values(), *filter(None, [placed.private])])

    def _spare_collective(self, step: Step) -> None:
        """The last collective runs beside later steps until one needs it. So they must leave its operands alone."""
        if is_collective(step):
            self._under_way = step if is_overlapped(step) else None
        elif self._under_way and not set(self._under_way.writes).isdisjoint(inputs(step)):
            self._under_way = None
        elif self._under_way:
            for value in self._under_way.reads:
                self.buffers[value].last = self.whole.clock - 1

    def _nested(self, plan: Plan, parameters: list[Buffer], destinations: list[Buffer]) -> list[Action]:
        self._tick(destinations)
        return _Walk(self.whole, plan, parameters, destinations).actions

    def _place_counted(
        self,
        step: CallStep,
        iterations: int,
        used: dict[Value, Buffer],
        carries: list[Buffer],
        invariants: list[Buffer],
    ) -> Placed:
        """Carries that cannot be updated in place alternate between two buffers, with two iterations to a body."""
        (body,) = step.bodies
        doubles = iterations >= 4 and may_double(body)
        exchanged = _exchanged_carries(body) if doubles else {}
        alternating = alternating_carries(body, self.whole.in_kernel) - exchanged.keys() if doubles else set()
        if not (alternating or exchanged):
            return Placed(step, used, [self._nested(body, carries + invariants, carries)], repeats=iterations)
        if iterations % 2:
            self.actions += self._nested(body, carries + invariants, carries)
        others = [
            self.whole.temporary(carry.type) if index in alternating else carries[exchanged.get(index, index)]
            for index, carry in enumerate(carries)
        ]
        there = self._nested(body, carries + invariants, others)
        back = self._nested(body, others + invariants, carries)
        self._tick(others)
        return Placed(step, used, [there + back], repeats=iterations // 2)

    def _can_move_into(self, source: Buffer, destination: Buffer) -> bool:
        """Whether what was computed in `source` could have been computed in `destination` all along."""
        if (
            source not in self.births
            or source.home
            or destination.last > source.first
            or destination in self.whole.distant
        ):
            return False
        if destination.last < source.first or not (birth := self.births[source]):
            return destination.last < source.first
        step, written = birth
        occupants = [value for value in step.reads if self.buffers[value] is destination]
        return (
            isinstance(step, KernelStep | TiledStep)
            and not any(self.buffers[new] is destination for _, new in step.updates)
            and all(step.may_overwrite(written, value) for value in occupants)
        )

    def _deliver(self, sources: Sequence[Buffer], destinations: Sequence[Buffer]) -> None:
        self._tick(sources)
        moves = []
        for source, destination in zip(sources, destinations, strict=True):
            if self._can_move_into(source, destination):
                source.home, destination.last = destination, source.last
            elif source is not destination:
                moves.append((source, destination))
        overwritten = {destination for _, destination in moves}
        at_risk = dict.fromkeys(source for source, _ in moves if source in overwritten)
        saved = {source: self._copy(source, self._fresh(source.type)) for source in at_risk}
        for source, destination in moves:
            self._copy(saved.get(source, source), destination)
