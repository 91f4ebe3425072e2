"""Kernels in which each thread takes one *record*: its small part of every array in a long batch.

Arithmetic on quaternions or tiny matrices has more axes than one region allows. Here any number of stages run one after
another in a thread's registers, if all they share is the batch. `gathering.py` chooses those stages.

An array with records has the shape (planes, batch, pitch), and usually one plane. A thread *holds* its record of an
array if all accesses stay within that record. Other arrays, such as the table of a gather, are accessed in memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import Atom, Expr, Lookup, Var, var
from braze.ir.factors import Substitution, fresh_axis
from braze.ir.graph import Value
from braze.ir.interning import memoised
from braze.ir.sizes import ceil_div
from braze.plan.fusion.partition import updates_of
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.steps import TiledStep

LARGEST_RECORD_BYTES = 256
_LARGEST_TABLE = 1024
_EARLY_WORDS = 96


@dataclass(eq=False, kw_only=True)
class RecordStep(TiledStep):
    batch: Var
    in_order: list[Stage]
    pitches: dict[Value, int]
    """The arrays that are held in registers, each with the distance in memory between neighbouring records."""
    tables: dict[Value, tuple[int, ...]]
    """The constants that indices are looked up in, so that they can be resolved when the loops are unrolled."""
    early: list[Value]
    """The held inputs that are loaded at the start. The others are loaded at their first use."""
    threads: int
    per_thread: int
    """The records that each thread takes."""
    stored: list[Value]

    @property
    def reads(self) -> list[Value]:
        produced = {output for stage in self.in_order for output in stage.outputs}
        return list({value: None for stage in self.in_order for value in operands_of(stage) if value not in produced})

    @property
    def writes(self) -> list[Value]:
        return self.stored

    @property
    def stages(self) -> list[Stage]:
        return self.in_order

    @property
    def launch(self) -> tuple[int, int]:
        return ceil_div(self.batch.extent, self.threads * self.per_thread), self.threads


def operands_of(stage: Stage) -> list[Value]:
    """In a record, a scatter reads its base, and changes a copy."""
    return [read.value for read in stage.reads] + [base for base, _ in updates_of([stage])]


class RecordStage:
    """A stage with `batch` among its axes, and what a thread needs to run it for one record."""

    def __init__(self, stage: Stage, batch: Var) -> None:
        self.stage, self.batch = stage, batch
        self.work = size_of(stage.axes - {batch}) * stage.cost
        self.bases = [base for base, _ in updates_of([stage])]
        self.accesses = stage.reads + stage.writes
        lookups = [atom for _, at in self.accesses if not at.is_affine for atom in at.atoms() if type(atom) is Lookup]
        sources = {lookup.source for lookup in lookups}
        constants = {value: op.array for value, _ in stage.reads if isinstance(op := value.op, ops.Constant)}
        self.tables = {
            value: a for value, a in constants.items() if repr(value) in sources and a.size <= _LARGEST_TABLE
        }
        known = set(map(repr, self.tables))
        from_data = {lookup for lookup in lookups if lookup.source not in known or batch in lookup.variables}
        self.pitches: dict[Value, int] = {}
        """For each array that it touches; zero if an access leaves the record."""
        self.elements: Counter[Value] = Counter()
        """How many elements of each array one thread touches, with repeats."""
        for access in self.accesses:
            pitch = self._pitch(access)
            self.pitches[access.value] = pitch if self.pitches.get(access.value, pitch) == pitch else 0
            self.elements[access.value] += (count := size_of(access.position.variables - {batch}))
            if pitch and from_data and not from_data.isdisjoint(access.position.atoms()):
                self.work += count * pitch  # such an index tries each register
        for base, output in zip(self.bases, stage.outputs):
            self.pitches[base] = pitch if self.pitches.get(base, pitch := self.pitches[output]) == pitch else 0
            self.elements[base] += base.type.size // batch.extent

    def _pitch(self, access: Access) -> int:
        (value, position), count = access, self.batch.extent
        pitch = position.coefficient(self.batch)
        if pitch <= 0 or value.type.size % (pitch * count) or value.type.unpacked_bytes > LARGEST_RECORD_BYTES * count:
            return 0
        return pitch if _stays_in_record(position, self.batch) else 0

    @property
    def is_independent(self) -> bool:
        """Whether each thread writes only its own record. An unrolled scatter cannot repeat one and the same update."""
        stage = self.stage
        if self.bases and (len(self.bases) > 1 or stage.reduced_axes):
            return False
        return all(self.pitches[value] for value in (*stage.outputs, *self.bases))


@memoised
def _stays_in_record(position: Expr, batch: Var) -> bool:
    """Only data may make the place within the record differ between threads."""
    pitch = position.coefficient(batch)
    indices: dict[Atom, Expr] = {}

    def as_variable(atom: Atom) -> Expr | None:
        return indices.setdefault(atom, var(f"index{len(indices)}", atom.extent)) if type(atom) is Lookup else None

    offset = (position - batch.expr * pitch).map_atoms(as_variable)
    if batch in offset.variables:
        return False
    if offset.low >= 0 and (offset % (pitch * batch.extent)).high < pitch:
        return True
    if offset.is_affine or size_of(offset.variables) > _LARGEST_TABLE:
        return False
    axes = list(offset.variables)  # the bounds of a sum are loose if its terms share a variable
    offsets = offset.evaluate(dict(zip(axes, np.indices([axis.extent for axis in axes]))))
    return bool(np.all(offsets % (pitch * batch.extent) < pitch))


def batch_digits(write: Access, batch: Var) -> Iterator[Substitution]:
    """The ways to put the axes of a position in terms of the number of the record, and of axes within the record."""
    shape, count = write.value.shape, batch.extent
    if write.value.type.size % count == 0:
        planes = dict.fromkeys(math.prod(shape[:rank]) for rank in range(len(shape)))
        ends = {math.prod(shape[:rank]) for rank in range(len(shape) + 1)}
        for outer in (outer for outer in planes if outer == 1 or outer * count in ends):
            if digits := _digits(write.position, write.value.type.size // (outer * count), batch):
                yield digits


def _digits(position: Expr, pitch: int, batch: Var) -> Substitution | None:
    digits: Substitution = {}
    covered = 1
    for axis, stride in position.terms:
        if not isinstance(axis, Var) or not 0 < stride < pitch * batch.extent:
            continue
        if stride % pitch == 0:
            digits[axis] = batch.expr // (stride // pitch) % axis.extent
            covered *= axis.extent
        elif stride * axis.extent > pitch:
            inside = pitch // stride
            if pitch % stride or axis.extent % inside:
                return None
            digits[axis] = batch.expr % (axis.extent // inside) * inside + fresh_axis(inside).expr
            covered *= axis.extent // inside
    return digits if covered == batch.extent else None


class Record:
    """What a thread holds while it runs some stages. `leaving` are the results that other kernels need."""

    def __init__(self, stages: Iterable[RecordStage], leaving: Iterable[Value], batch: Var) -> None:
        self.stages, self.batch = sorted(stages, key=lambda each: each.stage.node.serial), batch
        self.leaving = dict.fromkeys(leaving)
        self.work = sum(each.work for each in self.stages)
        self.touched: dict[Value, int] = {}
        """As `RecordStage.pitches`."""
        self.elements: Counter[Value] = Counter()
        self.produced: Counter[Value] = Counter()
        """How many elements of each result a thread writes."""
        self.used: set[Value] = set()
        for each in self.stages:
            for value, pitch in each.pitches.items():
                self.touched[value] = pitch if self.touched.get(value, pitch) == pitch else 0
                if value in each.stage.outputs:
                    self.produced[value] += self.share(value) if each.bases else each.elements[value]
                else:
                    self.elements[value] += each.elements[value]
                    self.used.add(value)
        self.pitches = {value: pitch for value, pitch in self.touched.items() if pitch and self._is_mostly_used(value)}

    def share(self, value: Value) -> int:
        return value.type.size // self.batch.extent

    def words(self, value: Value) -> int:
        return self.share(value) * max(value.dtype.itemsize // 4, 1)

    def _is_mostly_used(self, value: Value) -> bool:
        """All of a result must be written here, and other kernels may write some pieces of a concatenation."""
        if value in self.produced:
            return self.produced[value] == self.share(value)
        return 2 * self.elements[value] >= self.share(value)

    @property
    def holds_what_it_must(self) -> bool:
        """Results pass to their users in registers, and only there does a scatter copy its base."""
        bases = (base for each in self.stages for base in each.bases)
        return all(value in self.pitches for value in (*self.used.intersection(self.produced), *bases))

    @cached_property
    def early(self) -> list[Value]:
        """The inputs that are needed first, as many as keep memory busy."""
        found, words = [], 0
        for value in self.pitches:
            if value not in self.produced and (words := words + self.words(value)) <= _EARLY_WORDS:
                found.append(value)
        return found

    @cached_property
    def registers(self) -> int:
        """The most that are live at once, with as many for temporaries as the stage's largest array takes."""
        last = {value: each for each in self.stages for value in each.pitches}
        live = {value: self.words(value) for value in self.early}
        most = 0
        for each in self.stages:
            own = {value: self.words(value) for value in each.pitches if value in self.pitches}
            live |= own
            most = max(most, sum(live.values()) + max(own.values(), default=0))
            for value in own:
                if last[value] is each:
                    del live[value]
        return most

    @property
    def in_memory(self) -> list[Value]:
        return [value for value in self.touched if value in self.leaving or value not in self.produced]
