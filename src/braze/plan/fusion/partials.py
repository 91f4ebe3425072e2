"""Reductions that span several blocks: each block stores a partial result, and a new stage combines them."""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.graph import Node, Parameter, Value
from braze.ir.types import TensorType
from braze.plan.fusion.partition import reduction_stage
from braze.plan.fusion.recompute import is_literal
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.schedules.schedule import Schedule

_PARTIAL = -2


def part_count(stage: Stage, region: Region, schedule: Schedule) -> int:
    """How many blocks contribute to each result of a reduction."""
    over_inner = not stage.reduced_axes.isdisjoint(region.inner_axes)
    over_outer = not stage.reduced_axes <= region.inner_axes
    clusters = schedule.inner.blocks // schedule.cluster
    return (clusters if over_inner else 1) * (schedule.outer_blocks if over_outer else 1)


def split_off_partials(region: Region, schedule: Schedule) -> tuple[Region, list[Region]]:
    """The region writing partial results, with the number of the part as their major axis, and those that finish."""
    stages, finishers = [], []
    for stage in region.stages:
        parts = part_count(stage, region, schedule) if stage.is_reduction else 1
        if parts > 1:
            partials = partial_results([TensorType((parts, *output.shape), output.dtype) for output in stage.outputs])
            finishers.append(Region([finishing_stage(stage, partials)]))
            stage = replace(stage, outputs=partials)
        stages.append(stage)
    return Region(stages) if finishers else region, finishers


def placeholder(type: TensorType, tag: int = -1) -> Value:
    """A value that the plan has and the graph does not."""
    return Node(Parameter(tag, type), ()).results[0]


def partial_results(types: Sequence[TensorType]) -> tuple[Value, ...]:
    return tuple(placeholder(type, _PARTIAL) for type in types)


def is_partial(value: Value) -> bool:
    return isinstance(value.op, Parameter) and value.op.index == _PARTIAL


def finishing_stage(stage: Stage, partials: tuple[Value, ...]) -> Stage:
    assert isinstance(stage.node.op, ops.Reduce)
    identities = stage.node.operands[len(partials) :]
    node = Node(ops.Reduce((0,), stage.node.op.combiner), partials + identities, stage.node.source)
    node.serial = stage.node.serial  # it takes the reduction's place in the program's order
    finisher = reduction_stage(node)
    reads = [Access(partial, finisher.point) for partial in partials]
    if not all(map(is_literal, identities)):  # they are computed from the stage's scalar reads
        reads += [read for read in stage.reads if not read.position.variables]
    return replace(finisher, outputs=stage.outputs, reads=reads)
