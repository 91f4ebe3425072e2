"""Gathers ordinary kernels into kernels of records, wherever that saves traffic or launches.

    a[n, 4] = concatenate(0, v[n, 3])
    b[n, 4] = sum over j of q[index[n], table[i, j]] * a[n, j]     =>    records over n: a, b, c
    c[n] = norm(b)                                                       total = sum(c)
    total = sum(c)

Each length of batch is tried on its own: in the order of the dependencies, every kernel joins those that it reads from,
as far as they fit one thread. The groups that save the most are then kept. Stages that cross records, as the last sum
does, stay behind as the *rest* of their kernel, which runs after the group.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import ZERO, Expr, Var
from braze.ir.factors import fresh_axis
from braze.ir.graph import Value
from braze.ir.sizes import floor_power_of_two
from braze.plan.fusion.partition import MOST_BUFFERS, storage
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.fusion.strides import bytes_touched, usual_stride
from braze.plan.kernels.records import LARGEST_RECORD_BYTES, Record, RecordStage, RecordStep, batch_digits, operands_of
from braze.plan.schedules.search import LINE_BYTES
from braze.plan.steps import KernelStep, Step, dependencies_of, users_and_writers, without_junctions
from braze.runtime.target import SECTOR_BYTES, WARP

_LONGEST_SUM = 32
_NEIGHBOURS = 8  # So many of each value's readers are tried.
_MOST_PIECES = 64
_SMALL_RECORD_BYTES = 128  # a block takes more records that are smaller, or starting blocks would be the limit
_BYTES_OF_A_LINE = 12  # Memory moves this many for a multiprocessor while its cache looks up one line.
_BUSY_THREADS = 1 << 15  # With fewer, arithmetic takes as long as it does with these.


@dataclass(eq=False)
class _Member:
    """An ordinary kernel, taken apart."""

    step: KernelStep
    stages: list[RecordStage]
    rest: Region | None


@dataclass(eq=False)
class _Group:
    members: list[_Member]
    record: Record | None = None

    @property
    def leader(self) -> Step:
        """The step that stands for it among the dependencies."""
        return self.members[0].step


def _batches(region: Region, tuning: Tuning) -> Iterator[int]:
    """The lengths of batch that a region suggests."""
    if size_of(region.inner_axes) <= _LONGEST_SUM:
        written = region.stages[-1].outputs[0].type
        sizes = [load.value.type.size for load in region.loads] + [written.size] * _writes_slivers(region)
        for count in dict.fromkeys(math.prod(written.shape[:rank]) for rank in range(len(written.shape), 0, -1)):
            has_parts = any(count < size <= count * LARGEST_RECORD_BYTES for size in sizes)
            if has_parts and count >= max(tuning.fewest_records, 2) and written.nbytes <= count * LARGEST_RECORD_BYTES:
                yield count


def _writes_slivers(region: Region) -> bool:
    """Whether it interleaves pieces of a concatenation, each of which fills only part of a sector."""
    pieces = ((s.sources[0], s.node.op.axis) for s in region.stages if isinstance(s.node.op, ops.Concatenate))
    runs = ((piece, math.prod(piece.shape[axis:])) for piece, axis in pieces)
    return any(run < piece.type.size and run * piece.dtype.itemsize < SECTOR_BYTES for piece, run in runs)


def _has_ragged_rows(region: Region, tuning: Tuning) -> bool:
    """Whether it reduces many rows that an ordinary kernel could not load in whole vectors."""
    return (
        size_of(region.inner_axes) % 4 > 0 and bool(region.reductions) and region.size >= tuning.smallest_ragged_domain
    )


def _rereads(region: Region, record: Record) -> bool:
    """Whether an ordinary kernel would load each element several times, as it does for a product."""
    loads = sum(load.value in record.pitches for load in region.loads) * region.size
    return loads >= 2 * sum(value.type.size for value in record.pitches)


def _shares_much(record: Record) -> bool:
    """Whether a thread would load more of what all records share than of its own."""
    accesses = (access for each in record.stages for access in each.accesses)
    shared = {value for value, position in accesses if record.batch not in position.variables}
    return sum(value.type.size for value in shared) > 2 * sum(map(record.share, record.pitches))


def _reads(wanted: list[Access], loaded: set[Value]) -> list[Access]:
    """The elements of the `loaded` values that the `wanted` ones are computed from."""
    seen = set(wanted)
    for access in wanted:
        if access.value not in loaded:
            wanted += (operands := [each for each in dict.fromkeys(operand_accesses(*access)) if each not in seen])
            seen.update(operands)
    return [access for access in dict.fromkeys(wanted) if access.value in loaded]


def _divergence(accesses: Iterable[Access], batch: Var) -> float:
    """The traffic that takes as long as the extra lookups in the cache, when each thread walks along rows of its own.

    An ordinary kernel spreads a row over its threads, and so looks it up once.
    """
    rows: dict[Access, list[Expr]] = defaultdict(list)
    for value, position in accesses:
        if start := tuple(term for term in position.terms if batch in term[0].variables):
            rows[Access(value, Expr(start))].append(position - Expr(start))
    lines = 0.0
    for (value, row), offsets in rows.items():
        span = max(offset.high for offset in offsets) - min(offset.low for offset in offsets) + 1
        loads = min(sum(size_of(offset.variables) for offset in offsets), span) - 1
        apart = usual_stride(row, batch) * value.dtype.itemsize / LINE_BYTES
        lines += loads * size_of(row.variables) * min(max(apart, 1 / WARP), 1)
    return lines * _BYTES_OF_A_LINE


class _Program:
    def __init__(self, steps: list[Step], results: set[Value], tuning: Tuning) -> None:
        self.results, self.tuning = results, tuning
        self.dependencies = dependencies_of(steps)
        self.ranks = {step: rank for rank, step in enumerate(self.dependencies.before)}
        self.users, self.writers = users_and_writers(steps)
        stages = (stage for step in steps for stage in getattr(step, "stages", ()))
        self._evaluations = Counter(storage(source) for stage in stages for source in stage.evaluated)

    def _with_terms_apart(self, stage: Stage) -> list[Stage]:
        """A long sum or a scatter may cross records where its terms do not. Those are stored if that saves traffic."""
        term = storage(stage.sources[0])
        may_cross = stage.bases or (stage.is_reduction and size_of(stage.reduced_axes) > _LONGEST_SUM)
        if not may_cross or not isinstance(term.op, ops.Elementwise) or self._evaluations[term] > 1:
            return [stage]
        if len(stage.outputs) > 1 or bytes_touched(stage.reads) <= 3 * term.type.nbytes:
            return [stage]
        loaded, at = {read.value for read in stage.reads}, stage.point
        terms = Stage(term.node, (term,), at, (term,), at, _reads([Access(term, at)], loaded), stage.cost)
        wanted = [Access(value, at if value in stage.sources else ZERO) for value in stage.evaluated]
        return [terms, replace(stage, reads=_reads(wanted, {*loaded, term}), cost=1, sums_products=False)]

    def member(self, step: Step, batch: Var) -> _Member | None:
        if not isinstance(step, KernelStep):
            return None
        stages = [part for stage in step.stages for part in self._with_terms_apart(stage)]
        for write in dict.fromkeys([stages[0].writes[0], stages[-1].writes[0]]):
            for digits in batch_digits(write, batch):
                taken: list[RecordStage] = []
                left: list[Stage] = []
                for stage in stages:
                    each = RecordStage(stage.substitute(digits), batch) if stage.axes >= digits.keys() else None
                    if each and each.is_independent:
                        taken.append(each)
                    else:
                        left.append(stage)
                rest = Region(left) if left else None
                if taken and not (rest and rest.flaw()):
                    return _Member(step, taken, rest)
        return None

    def record(self, members: Sequence[_Member], batch: Var) -> Record | None:
        """None unless one thread can run them all."""
        stages = [each for member in members for each in member.stages]
        if sum(each.work for each in stages) > self.tuning.record_cost:
            return None
        steps, rests = {member.step for member in members}, [member.rest for member in members if member.rest]
        later = {value for rest in rests for stage in rest.stages for value in operands_of(stage)}
        leaving = (
            value
            for each in stages
            for value in each.stage.outputs
            if value in self.results or value in later or not steps.issuperset(self.users[value])
        )
        record = Record(stages, leaving, batch)
        fits = (
            record.holds_what_it_must
            and all(record.used.isdisjoint(rest.producers) for rest in rests)
            and record.registers <= self.tuning.record_registers
            and len(in_memory := record.in_memory) <= MOST_BUFFERS
            and sum(value in record.pitches for value in in_memory) <= self.tuning.max_buffers
        )
        return record if fits else None

    def _cost(self, moved: float, instructions: float) -> float:
        """Of one kernel, in bytes."""
        machine = self.tuning.machine
        return machine.launch_bytes + max(moved, instructions / machine.byte_cost)

    def _ordinary_cost(self, step: KernelStep, region: Region) -> float:
        stores = (
            store
            for store in region.stores
            if store.value in self.results or any(user is not step for user in self.users[store.value])
        )
        instructions = sum(size_of(stage.axes) * stage.cost for stage in region.stages)
        return self._cost(bytes_touched([*region.loads, *stores]), instructions)

    def saving(self, members: Sequence[_Member], record: Record) -> float:
        """In bytes. Without a saving, a lone kernel still gains if its ordinary form would access memory badly."""
        batch = record.batch
        direct = {access for each in record.stages for access in each.accesses if access.value not in record.pitches}
        moved = sum(value.type.nbytes for value in record.in_memory if value in record.pitches) + bytes_touched(direct)
        cost = self._cost(moved + _divergence(direct, batch), record.work * max(batch.extent, _BUSY_THREADS))
        cost += sum(self._ordinary_cost(member.step, member.rest) for member in members if member.rest)
        before = sum(self._ordinary_cost(member.step, member.step.region) for member in members)
        if len(members) > 1:
            return before - cost
        region = members[0].step.region
        interleaves = _writes_slivers(region) and record.produced.keys() <= record.pitches.keys()
        holds_all = not any(batch in position.variables for _, position in direct)
        is_awkward = interleaves or (holds_all and (_rereads(region, record) or _has_ragged_rows(region, self.tuning)))
        has_parts = max(record.pitches.values(), default=1) > 1
        return float(is_awkward and has_parts and not members[0].rest and cost <= 1.5 * before)

    def step(self, record: Record) -> RecordStep:
        tuning, batch, stages = self.tuning, record.batch, [each.stage for each in record.stages]
        record_bytes = max(sum(value.type.unpacked_bytes for value in record.pitches) // batch.extent, 1)
        takes_two = (
            _shares_much(record)
            and record.produced.keys() <= record.pitches.keys()
            and 2 * record.registers <= tuning.record_registers
            and 2 * record.work <= tuning.record_cost
            and all(2 * value.type.unpacked_bytes <= LARGEST_RECORD_BYTES * batch.extent for value in record.pitches)
        )
        return RecordStep(
            stages[-1].node,
            batch=batch,
            in_order=stages,
            pitches=record.pitches,
            tables={
                table: tuple(array.ravel().tolist()) for each in record.stages for table, array in each.tables.items()
            },
            early=record.early,
            threads=tuning.record_threads * min(floor_power_of_two(_SMALL_RECORD_BYTES // record_bytes), 2),
            per_thread=1 + takes_two,
            stored=list(record.leaving),
        )


class _Sweep:
    """The groups for one length of batch."""

    def __init__(self, program: _Program, seeds: list[Step], batch: Var) -> None:
        self.program, self.batch, self.seeds = program, batch, set(seeds)
        members = sorted(self._reach(seeds), key=lambda member: program.ranks[member.step])
        self.groups: dict[Step, _Group] = {member.step: _Group([member]) for member in members}
        self._refused: set[frozenset[_Group]] = set()
        if len(members) > 1:
            self.dependencies = program.dependencies.copy()
            for with_siblings, member in itertools.product((False, True), members):
                self._grow(member, with_siblings)

    def _reach(self, seeds: list[Step]) -> Iterator[_Member]:
        """The kernels that share records with the seeds, directly or through others."""
        program, pending, seen, followed = self.program, list(seeds), set(seeds), set()
        for step in pending:
            if member := program.member(step, self.batch):
                yield member
                for value in (value for each in member.stages for value, pitch in each.pitches.items() if pitch):
                    if value not in followed:
                        followed.add(value)
                        others = dict.fromkeys(program.writers[value] + program.users[value])
                        pending += [other for other in others if other not in seen]
                        seen.update(others)

    def _grow(self, member: _Member, with_siblings: bool) -> None:
        """All writers of a value join at once. Each success may open the way for one that was refused before."""
        program = self.program
        values = {value: None for each in member.stages for value, pitch in each.pitches.items() if pitch}
        choices = [program.writers[value] for value in reversed(values) if len(program.writers[value]) <= _MOST_PIECES]
        if with_siblings:
            choices += [[user] for value in values for user in program.users[value][:_NEIGHBOURS]]
        choices = [steps for steps in choices if steps and all(step in self.groups for step in steps)]
        if not with_siblings:
            self._join([member.step, *itertools.chain(*choices)])
        while any(self._join([*steps, member.step]) for steps in choices):
            pass

    def _join(self, steps: Sequence[Step]) -> bool:
        groups = list(dict.fromkeys(self.groups[step] for step in steps))
        if len(groups) == 1 or (key := frozenset(groups)) in self._refused:
            return False
        members, leaders = [member for group in groups for member in group.members], [group.leader for group in groups]
        if not (self.dependencies.can_merge_all(leaders) and (record := self.program.record(members, self.batch))):
            self._refused.add(key)
            return False
        self.dependencies.merge_all(leaders, leaders[0])
        self.groups.update(dict.fromkeys((member.step for member in members), _Group(members, record)))
        return True

    def found(self) -> Iterator[tuple[float, list[_Member], Record]]:
        """Those with a seed and a saving."""
        for group in dict.fromkeys(group for step, group in self.groups.items() if step in self.seeds):
            record = group.record or self.program.record(group.members, self.batch)
            if record and (saving := self.program.saving(group.members, record)) > 0:
                yield saving, group.members, record


def gather_records(steps: list[Step], results: set[Value], tuning: Tuning) -> list[Step]:
    seeds: dict[int, list[Step]] = {}
    for step in steps:
        for count in _batches(step.region, tuning) if isinstance(step, KernelStep) else ():
            seeds.setdefault(count, []).append(step)
    if not seeds:
        return steps
    program = _Program(steps, results, tuning)
    found = [each for n in sorted(seeds, reverse=True) for each in _Sweep(program, seeds[n], fresh_axis(n)).found()]
    dependencies, rests = program.dependencies, []
    for _, members, record in sorted(found, key=lambda each: -each[0]):
        taken: list[Step] = [member.step for member in members]
        if all(step in dependencies.before for step in taken) and dependencies.can_merge_all(taken):
            dependencies.merge_all(taken, program.step(record))
            rests += [KernelStep(member.rest) for member in members if member.rest]
    return without_junctions([*dependencies.before, *rests])
