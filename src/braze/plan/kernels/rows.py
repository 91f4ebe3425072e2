"""The step that runs one row operation, such as a scan, and the maps and scatters that consume its results.

p = scantiles x          =>      one leaf: p stays in registers
y = map p / total
"""

from __future__ import annotations

from dataclasses import dataclass, field

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.expr import Atom, Expr, Var
from braze.ir.graph import Value
from braze.ir.types import is_float
from braze.passes.rows.ops import RowOp, ScanTiles
from braze.plan.fusion.partition import storage, updates_of
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.schedules.scheduler import colliding_axes
from braze.plan.steps import KernelStep, Step, TiledStep, dependencies_of, users_and_writers, without_junctions

POSITION_IN_RESULT = "result"
"""The name of the one axis of a consumer: the position in the operation's results."""


@dataclass(eq=False, kw_only=True)
class RowStep(TiledStep):
    stage: Stage
    """Says what the operands are computed from."""
    consumers: list[Stage] = field(default_factory=list)
    unstored: list[Value] = field(default_factory=list)
    """The values that only the consumers use."""

    @property
    def made(self) -> list[Value]:
        return [value for stage in self.stages for value in stage.outputs]

    @property
    def reads(self) -> list[Value]:
        made = self.made
        return list({read.value: None for stage in self.stages for read in stage.reads if read.value not in made})

    @property
    def writes(self) -> list[Value]:
        return [value for value in self.made if value not in self.unstored]

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        return super().updates + updates_of(self.consumers)

    @property
    def stages(self) -> list[Stage]:
        return [self.stage, *self.consumers]

    @property
    def op(self) -> RowOp:
        assert isinstance(self.node.op, RowOp)
        return self.node.op

    @property
    def launch(self) -> tuple[int, int]:
        return self.op.launch([operand.shape for operand in self.node.operands])


def _solved(position: Expr, size: int) -> dict[Var, Expr] | None:
    """The axes in terms of the position, if it visits each of `size` elements once, forwards or backwards."""
    at, unit, digits = Var(POSITION_IN_RESULT, size).expr, 1, {}
    for axis, stride in sorted(position.terms, key=lambda term: abs(term[1])):
        if not isinstance(axis, Var) or abs(stride) != unit:
            return None
        digits[axis] = at // unit % axis.extent if stride > 0 else axis.high - at // unit % axis.extent
        unit *= axis.extent
    return digits if unit == size else None


def _may_scatter(step: RowStep, stage: Stage, strides: set[tuple[Atom, int]], tuning: Tuning) -> bool:
    """It may write the results to a window, as of a stacked output. A scan of integers takes in any scatter, since it
    yields the indices of a compaction, which come in order.
    """
    op = stage.node.op
    if not isinstance(op, ops.Scatter) or len(stage.outputs) > 1 or storage(stage.bases[0]) in step.made:
        return False
    if op.unique and {(atom, abs(stride)) for atom, stride in stage.destination.terms if atom.variables} == strides:
        return True
    counts = isinstance(step.op, ScanTiles) and not any(is_float(result.dtype) for result in step.node.results)
    return counts and not (tuning.deterministic and colliding_axes(stage))


def _as_consumers(step: RowStep, region: Region, tuning: Tuning, scatters: bool) -> list[Stage] | None:
    """A map's stores must lie as the results do, so that they coalesce as well as those would."""
    positions = {position for value, position in region.loads if value in step.made}
    if len(positions) != 1 or (position := positions.pop()).variables != region.axes:
        return None
    if any(load.value in step.made and load.value not in step.node.results for load in region.loads):
        return None
    strides = {(axis, abs(stride)) for axis, stride in position.terms}
    for stage in region.stages:
        if scatters and stage.axes == region.axes and _may_scatter(step, stage, strides, tuning):
            continue
        if stage.kind != "map" or {(axis, abs(stride)) for axis, stride in stage.destination.terms} != strides:
            return None
    digits = _solved(position, step.node.results[0].type.size)
    return region.substitute(digits).stages if digits else None


def absorb_consumers(steps: list[Step], results: set[Value], tuning: Tuning, *, scatters: bool) -> list[Step]:
    takers = [step for step in steps if isinstance(step, RowStep) and step.op.takes_consumers]
    if not takers:
        return steps
    dependencies, (users, _) = dependencies_of(steps), users_and_writers(steps)
    for step in takers:
        absorbed: set[Step] = set()
        for user in dict.fromkeys(user for result in step.node.results for user in users[result]):
            if not isinstance(user, KernelStep) or user not in dependencies.before:
                continue
            cost = sum(stage.cost + len(stage.reads) for stage in step.consumers + user.stages)
            is_cheap = cost <= tuning.most_consumed_cost
            consumers = _as_consumers(step, user.region, tuning, scatters) if is_cheap else None
            if consumers and dependencies.can_merge(step, user):
                dependencies.merge(step, user, step)
                step.consumers += consumers
                absorbed.add(user)
        if absorbed:
            kept = results | {new for _, new in step.updates}
            step.unstored = [value for value in step.made if value not in kept and absorbed >= set(users[value])]
    return without_junctions(dependencies.before)
