"""A region: stages that share one kernel, over shared axes.

The axes fall into outer ones and inner ones. A block of threads holds all of the inner axes, so a
reduction over them can be used in the same kernel. Every stage spans all axes, the outer ones, or
none. A reduction that crosses the outer axes leaves partial results for a later kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter

from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr, Var, flatten, unflatten
from braze.ir.factors import Substitution, extend, fresh_axis, unify
from braze.ir.graph import Value
from braze.ir.types import elements_per_byte
from braze.plan.fusion.partition import updates_of
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.fusion.strides import axis_order, traffic, usual_stride


class Region:
    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = sorted(stages, key=attrgetter("node.serial"))
        self.axes: frozenset[Var] = frozenset().union(*[stage.point.variables for stage in self.stages])
        self.producers = {output: stage for stage in self.stages for output in stage.outputs}

    @cached_property
    def size(self) -> int:
        return size_of(self.axes)

    @cached_property
    def cost(self) -> int:
        return sum(stage.cost for stage in self.stages)

    @cached_property
    def reductions(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_reduction]

    @cached_property
    def loads(self) -> list[Access]:
        """What it reads from memory."""
        return list({read: None for stage in self.stages for read in stage.reads if read.value not in self.producers})

    @cached_property
    def loaded(self) -> dict[Value, None]:
        return {load.value: None for load in self.loads}

    @cached_property
    def updates(self) -> list[tuple[Value, Value]]:
        return updates_of(self.stages)

    @cached_property
    def stores(self) -> list[Access]:
        return [write for stage in self.stages for write in stage.writes]

    @cached_property
    def positions(self) -> dict[Value, Expr]:
        """Where it first touches each value."""
        positions: dict[Value, Expr] = {}
        for stage in self.stages:
            for output in stage.outputs:
                positions.setdefault(output, stage.destination)
            for value, position in stage.reads:
                positions.setdefault(value, position)
        return positions

    @cached_property
    def edges(self) -> list[tuple[Stage, Stage, Expr]]:
        """A producer, a consumer, and the position that the consumer reads, in order of consumers."""
        return [
            (self.producers[value], stage, position)
            for stage in self.stages
            for value, position in stage.reads
            if value in self.producers
        ]

    @cached_property
    def ordered_axes(self) -> list[Var]:
        """Its axes, from the major to the minor in memory."""
        return axis_order(self.axes, self.loads, self.stores)

    @cached_property
    def wasted_traffic(self) -> int:
        """The bytes of those accesses that are not contiguous along the minor axis."""
        accesses, minor = self.loads + self.stores, self.ordered_axes[-1:]
        return sum(traffic(access) for access in accesses for axis in minor if usual_stride(access.position, axis) > 1)

    @cached_property
    def inner_axes(self) -> frozenset[Var]:
        """The axes that the main reduction reduces.

        That is one whose result is read in the region, or else one that keeps some axes and reduces the minor one.
        """
        used = {producer for producer, _, _ in self.edges}
        minor = self.ordered_axes[-1:] if len({stage.reduced_axes for stage in self.reductions}) > 1 else []

        def claim(stage: Stage) -> tuple[bool, ...]:
            return stage in used, stage.reduced_axes != self.axes, stage.reduced_axes.issuperset(minor)

        return max(self.reductions, key=claim).reduced_axes if self.reductions else frozenset()

    @cached_property
    def column_reductions(self) -> list[Stage]:
        return [stage for stage in self.reductions if stage.reduced_axes != self.inner_axes]

    @cached_property
    def phases(self) -> dict[Stage, int]:
        """For each stage, how many reductions must end, one after another, before it can start."""
        phases = dict.fromkeys(self.stages, 0)
        for producer, consumer, _ in self.edges:
            phases[consumer] = max(phases[consumer], phases[producer] + producer.is_reduction)
        return phases

    @cached_property
    def passes(self) -> int:
        """How many times the inner axes are traversed."""
        return 1 + max(phase for stage, phase in self.phases.items() if stage.axes == self.axes)

    def flaw(self) -> str | None:
        """Why no kernel can run it, if none can."""
        outer, spans = self.axes - self.inner_axes, {stage.axes for stage in self.stages}
        if self.axes not in spans or not spans <= {self.axes, outer, frozenset()}:
            return "they run over different axes"
        if not all(stage.axes == self.axes and stage.reduced_axes for stage in self.reductions):
            return "a reduction would span only part of the kernel"
        if not all(stage.reduced_axes in (outer, self.axes) for stage in self.column_reductions):
            return "they reduce over different axes"
        for producer, _, position in self.edges:
            if producer.is_partial_writer:
                return "a scatter or a concatenation must be complete before it is read"
            if producer in self.column_reductions:
                return "a reduction across blocks must end before it is read"
            if position != producer.destination:
                return "elements are read by other threads than those that compute them"
        if any(base in self.producers or base in self.loaded for base, _ in self.updates):
            return "a scatter updates in place an array that the other uses"
        return None

    def may_overwrite(self, written: Value, read: Value) -> bool:
        """Whether `written` can take the memory of `read`: each element is read only by the thread that replaces it."""
        writer = self.producers[written]
        if writer.is_partial_writer or writer.is_reduction or written.type.size != read.type.size:
            return False
        if elements_per_byte(written.dtype) != elements_per_byte(read.dtype):
            return False
        spreads = any(p.axes == writer.axes != c.axes and not p.is_reduction for p, c, _ in self.edges)
        return not (spreads and writer.axes != self.axes) and all(
            stage.axes == writer.axes and position == writer.destination
            for stage in self.stages
            for value, position in stage.reads
            if value is read
        )

    def substitute(self, values: Mapping[Var, Expr]) -> Region:
        return Region(stage.substitute(values) for stage in self.stages) if values else self

    def coalesced(self) -> Region:
        """Join axes that every access and every stage treats as one."""
        positions = {access.position for stage in self.stages for access in stage.reads + stage.writes}
        spans = {stage.axes for stage in self.stages}
        runs: list[list[Var]] = []
        for axis in self.ordered_axes:
            alike = (run for run in runs if all((run[-1] in span) == (axis in span) for span in spans))
            if run := next((run for run in alike if all(each.joins(run[-1], axis) for each in positions)), None):
                run.append(axis)
            else:
                runs.append([axis])
        wholes = [(run, fresh_axis(size_of(run)).expr) for run in runs if len(run) > 1]
        if not wholes:
            return self
        through_minor = {axis: whole if axis is run[-1] else ZERO for run, whole in wholes for axis in run}

        def joined(position: Expr) -> Expr:
            if position in positions:  # a stage's own point may take the axes apart
                return position.substitute(through_minor)
            digits = (unflatten(whole, run).items() for run, whole in wholes)
            return position.substitute(dict(itertools.chain(*digits)))

        return Region(stage.with_positions(joined) for stage in self.stages)

    def __str__(self) -> str:
        lines = [f"region over {self.ordered_axes}, inner {sorted(self.inner_axes, key=str)}"]
        for stage in self.stages:
            outputs = ", ".join(f"{output!r}: {output.type}" for output in stage.outputs)
            lines.append(f"  {outputs} = {stage.node.op.name} at {stage.destination}, cost {stage.cost}")
            lines += [f"    reads {value!r}: {value.type} at {position}" for value, position in stage.reads]
        return "\n".join(lines)


def _axes_after(axes: frozenset[Var], matched: Substitution) -> frozenset[Var]:
    changed = axes.intersection(matched)
    return (axes - changed).union(*[matched[axis].variables for axis in changed]) if changed else axes


def join(first: Region, second: Region) -> Region | None:
    """One region for both, with their axes identified so that they touch shared values at the same places."""
    ours, theirs = first.positions, second.positions
    shared = sorted(
        (value for value in ours if value in theirs),
        key=lambda value: (value not in first.producers and value not in second.producers, -value.type.size),
    )
    matched: Substitution = {}

    def unmatched() -> tuple[frozenset[Var], frozenset[Var]]:
        left, right = _axes_after(first.axes, matched), _axes_after(second.axes, matched)
        return left - right, right - left

    def flat(region: Region, free: frozenset[Var]) -> Expr:
        atoms = (atom for axis in region.ordered_axes for atom, _ in matched.get(axis, axis.expr).terms)
        axes: Sequence = [atom for atom in atoms if atom in free]
        return flatten(axes)

    free = unmatched()
    for value in shared:
        if all(free) and (more := unify(ours[value].substitute(matched), theirs[value].substitute(matched), *free)):
            extend(matched, more)
            free = unmatched()
    if all(free):  # no shared value pairs these, so any pairing of equal size will do
        extend(matched, unify(flat(first, free[0]), flat(second, free[1]), *free) or {})
        if all(unmatched()):
            return None
    return Region([stage.substitute(matched) for stage in first.stages + second.stages])
