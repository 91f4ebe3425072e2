"""Kernels in which each thread takes one *record*: its small part of every array in a long batch.

Products of tiny matrices have more axes than one region allows. Here any number of regions run one after another in
a thread's registers, if all they share is the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

from braze.cost.tuning import Tuning
from braze.ir.expr import Expr, Var
from braze.ir.factors import Substitution, fresh_axis
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, floor_power_of_two
from braze.plan.fusion.partition import MOST_BUFFERS
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.steps import (
    KernelStep,
    Step,
    TiledStep,
    dependencies_of,
    users_and_writers,
    without_junctions,
)

_LONGEST_SUM = 32
_NEIGHBOURS = 8  # So many of each value's readers are tried.
_LARGEST_RECORD_BYTES = 256
_SMALL_RECORD_BYTES = 128  # a block takes more records that are smaller, or starting blocks would be the limit


@dataclass(eq=False, kw_only=True)
class RecordStep(TiledStep):
    batch: Var
    regions: list[Region]
    """The regions that a thread runs, in order. An access that depends on `batch` stays within that record."""
    threads: int
    per_thread: int
    """The records that each thread takes."""
    stored: list[Value]

    @property
    def reads(self) -> list[Value]:
        return _inputs(self.regions)

    @property
    def writes(self) -> list[Value]:
        return self.stored

    @property
    def stages(self) -> list[Stage]:
        return [stage for region in self.regions for stage in region.stages]

    @property
    def launch(self) -> tuple[int, int]:
        return ceil_div(self.batch.extent, self.threads * self.per_thread), self.threads

    def share(self, value: Value) -> int:
        """The elements that each thread holds."""
        return value.type.size // self.batch.extent * self.per_thread


def _inputs(regions: list[Region]) -> list[Value]:
    produced = {value for region in regions for value in region.producers}
    return list({load.value: None for region in regions for load in region.loads if load.value not in produced})


def record_values(regions: list[Region], batch: Var) -> dict[Value, None]:
    """The values that have a part for each record, unlike a matrix that all share."""
    accesses = (access for region in regions for stage in region.stages for access in stage.reads + stage.writes)
    return {value: None for value, position in accesses if batch in position.variables}


def _batch_digits(position: Expr, size: int, batch: Var) -> Substitution | None:
    """The axes of a dense position in terms of the number of the record, which has `size` elements."""
    digits: Substitution = {}
    for axis, stride in position.terms:
        if not isinstance(axis, Var) or stride < 0:
            return None
        if stride % size == 0:
            digits[axis] = batch.expr // (stride // size) % axis.extent
        elif stride * axis.extent > size:
            inside = size // stride
            if size % stride or axis.extent % inside:
                return None
            digits[axis] = batch.expr % (axis.extent // inside) * inside + fresh_axis(inside).expr
    return digits


def _by_record(region: Region, batch: Var) -> Region | None:
    """The same region with `batch` among its axes, if each record is independent of the others."""
    value, position = region.stages[-1].writes[0]
    if (
        value.type.size % batch.extent
        or region.column_reductions
        or any(stage.is_partial_writer for stage in region.stages)
    ):
        return None
    if not (digits := _batch_digits(position, value.type.size // batch.extent, batch)):
        return None
    along = region.substitute(digits)
    for stage in along.stages:
        for value, position in stage.reads + stage.writes:
            size, rest = divmod(value.type.size, batch.extent)
            fits = not rest and size * value.dtype.itemsize <= _LARGEST_RECORD_BYTES
            if batch in position.variables and not (fits and position.is_affine and position // size == batch.expr):
                return None
    return along if all(batch in stage.destination.variables for stage in along.stages) else None


def _fit_one_thread(regions: list[Region], batch: Var, tuning: Tuning, records: int = 1) -> bool:
    values, inputs = record_values(regions, batch), _inputs(regions)
    words = {value: value.type.size // batch.extent * max(value.dtype.itemsize // 4, 1) for value in values}
    held = sum(words.get(value, 0) for value in inputs) + 2 * max(words.values())
    work = sum(size_of(stage.axes - {batch}) * stage.cost for region in regions for stage in region.stages)
    return (
        records * held <= tuning.record_registers
        and records * work <= tuning.record_cost
        and records * max(value.type.unpacked_bytes for value in values) <= _LARGEST_RECORD_BYTES * batch.extent
        and len(values) <= tuning.max_buffers
        and len({*values, *inputs}) <= MOST_BUFFERS
        and all(batch in position.variables for r in regions for value, position in r.loads if value in values)
    )


def _batches(region: Region, tuning: Tuning) -> Iterator[int]:
    """The counts of records to try, the largest first."""
    if size_of(region.inner_axes) <= _LONGEST_SUM:
        written = region.stages[-1].outputs[0].type
        for count in dict.fromkeys(math.prod(written.shape[:rank]) for rank in range(len(written.shape), 0, -1)):
            has_parts = any(count < load.value.type.size <= count * _LARGEST_RECORD_BYTES for load in region.loads)
            if has_parts and count >= max(tuning.fewest_records, 2) and written.nbytes <= count * _LARGEST_RECORD_BYTES:
                yield count


def _rereads(region: Region, batch: Var) -> bool:
    """Whether an ordinary kernel would load each element several times, as it does for a product."""
    loads = sum(batch in load.position.variables for load in region.loads) * region.size
    return loads >= 2 * sum(value.type.size for value in record_values([region], batch))


def _has_ragged_rows(region: Region, tuning: Tuning) -> bool:
    """Whether it reduces many rows that an ordinary kernel could not load in whole vectors."""
    return (
        size_of(region.inner_axes) % 4 > 0 and bool(region.reductions) and region.size >= tuning.smallest_ragged_domain
    )


def _shares_much(regions: list[Region], batch: Var) -> bool:
    """Whether a thread would load more of what all records share than of its own."""
    records = record_values(regions, batch)
    shared = sum(value.type.size for value in _inputs(regions) if value not in records)
    return shared * batch.extent > 2 * sum(value.type.size for value in records)


class _Gathering:
    def __init__(self, steps: list[Step], results: set[Value], tuning: Tuning) -> None:
        self.results, self.tuning = results, tuning
        self.free = {step for step in steps if isinstance(step, KernelStep)}
        self.dependencies = dependencies_of(steps)
        self.users, self.writers = users_and_writers(steps)

    def _admitted(self, step: Step, batch: Var, regions: Iterable[Region]) -> Region | None:
        region = _by_record(step.region, batch) if isinstance(step, KernelStep) and step in self.free else None
        return region if region and _fit_one_thread([*regions, region], batch, self.tuning) else None

    def _neighbours(self, region: Region, batch: Var) -> list[Step]:
        """The steps that touch the same records. Producers come last, so that they are tried first."""
        values = record_values([region], batch)
        return [step for table in (self.users, self.writers) for value in values for step in table[value][:_NEIGHBOURS]]

    def grow(self, seed: KernelStep, batch: Var) -> None:
        """Take in the seed's neighbours, and theirs, as far as they fit."""
        dependencies = self.dependencies
        if not (first := self._admitted(seed, batch, [])):
            return
        members: dict[Step, Region] = {seed: first}
        tried: set[Step] = {seed}
        pending = self._neighbours(first, batch)
        while pending:
            if (other := pending.pop()) not in tried:
                tried.add(other)
                region = self._admitted(other, batch, members.values())
                if region and dependencies.can_merge(seed, other):
                    members[other] = region
                    dependencies.merge(seed, other, seed)
                    pending += self._neighbours(region, batch)
        if len(members) == 1 and not (_rereads(first, batch) or _has_ragged_rows(first, self.tuning)):
            return
        regions = _in_order(list(members.values()))
        outputs = (value for region in regions for value in region.producers)
        stored = [value for value in outputs if value in self.results or not members.keys() >= set(self.users[value])]
        last = max((region.stages[-1].node for region in regions), key=lambda node: node.serial)
        record_bytes = sum(value.type.unpacked_bytes for value in record_values(regions, batch)) // batch.extent
        threads = self.tuning.record_threads * min(floor_power_of_two(_SMALL_RECORD_BYTES // record_bytes), 2)
        per_thread = 2 if _shares_much(regions, batch) and _fit_one_thread(regions, batch, self.tuning, 2) else 1
        step = RecordStep(last, batch=batch, regions=regions, threads=threads, per_thread=per_thread, stored=stored)
        dependencies.merge(seed, seed, step)
        self.free -= members.keys()


def gather_records(steps: list[Step], results: set[Value], tuning: Tuning) -> list[Step]:
    seeds = [(step, count) for step in steps if isinstance(step, KernelStep) for count in _batches(step.region, tuning)]
    if not seeds:
        return steps
    gathering = _Gathering(steps, results, tuning)
    for seed, count in seeds:
        gathering.grow(seed, fresh_axis(count))
    return without_junctions(gathering.dependencies.before)


def _in_order(regions: list[Region]) -> list[Region]:
    producers = {value: region for region in regions for value in region.producers}
    before = {region: [producers[load.value] for load in region.loads if load.value in producers] for region in regions}
    return list(TopologicalSorter(before).static_order())
