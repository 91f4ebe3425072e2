"""Makes the plan for a graph: stages, regions, schedules, then order."""

from collections.abc import Callable, Sequence, Set

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.custom import Emitted
from braze.ir.graph import Graph, Node, once_for_each
from braze.passes.contractions.ops import Contraction
from braze.passes.library import LibraryOp
from braze.passes.rows.ops import RowOp
from braze.plan.contractions.finishers import plan_contractions
from braze.plan.contractions.step import ContractionStep
from braze.plan.fusion.merge import merge_regions
from braze.plan.fusion.partials import split_off_partials
from braze.plan.fusion.partition import find_stages, storage
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.kernels.gathering import gather_records
from braze.plan.kernels.prologues import absorb_prologues
from braze.plan.kernels.rows import RowStep, absorb_consumers
from braze.plan.memory.double_buffers import SecondIteration, pays_to_double, unroll_by_two
from braze.plan.memory.order import order_steps
from braze.plan.schedules.gpu import GpuScheduler
from braze.plan.schedules.host import HostScheduler
from braze.plan.schedules.schedule import Schedule
from braze.plan.schedules.scheduler import Scheduler
from braze.plan.schedules.team import TeamScheduler
from braze.plan.steps import CallStep, KernelStep, Plan, Step, inputs
from braze.runtime.target import Target

_MOST_TRIED_TEAMS = 3


def scheduler_for(target: Target, tuning: Tuning) -> Scheduler:
    return (GpuScheduler if target.is_gpu else HostScheduler)(target, tuning)


def make_plan(graph: Graph, scheduler: Scheduler, aliases: Sequence[tuple[int, int]] = ()) -> Plan:
    """`aliases` pairs each result that is to replace a parameter in memory with that parameter."""
    staging = find_stages(graph, scheduler.tuning)
    inner_plan = once_for_each(lambda inner, *aliases: make_plan(inner, scheduler, aliases))
    steps = [*map(_step_for, staging.stages), *(_call(node, graph, scheduler, inner_plan) for node in staging.calls)]
    results = [storage(result) for result in graph.results]
    steps = _merged(plan_contractions(steps, set(results), scheduler.target, scheduler.tuning), scheduler)
    is_whole_gpu = isinstance(scheduler, GpuScheduler) and scheduler.tuning.fuse
    if scheduler.tuning.fuse:
        steps = absorb_consumers(steps, set(results), scheduler.tuning, scatters=is_whole_gpu)
    if is_whole_gpu:
        steps = gather_records(steps, set(results), scheduler.tuning)
    steps = _scheduled(steps, scheduler)

    needed = {*results, *(value for step in steps for value in inputs(step))}
    for step in steps:
        if isinstance(step, KernelStep | ContractionStep):
            updated = {new for _, new in step.updates}
            step.stored = [value for value in step.writes if value in needed or value in updated]
    if is_whole_gpu:
        steps = absorb_prologues(steps, set(results), scheduler)
    replacements = [(graph.parameters[parameter], results[result]) for result, parameter in aliases]
    return Plan(graph, order_steps(steps, {*results, *graph.parameters}, replacements))


def _step_for(stage: Stage) -> Step:
    if isinstance(op := stage.node.op, Contraction):
        return ContractionStep(stage.node, roots=[stage])
    return (
        RowStep(stage.node, replaced=op.updated, stage=stage) if isinstance(op, RowOp) else KernelStep(Region([stage]))
    )


def as_one_kernel(loop: Node, unused: Set[int], scheduler: Scheduler, free_arithmetic: bool = False) -> CallStep | None:
    """The loop's best plan as one kernel, if any fits and beats a kernel a step. See `ranked_teams`."""
    from braze.plan.kernels.persistent import plan_team  # these are slow to import, and small programs have no loop
    from braze.plan.kernels.scopes import lone_thread, ranked_teams

    target, tuning = scheduler.target, scheduler.tuning
    teams = ranked_teams(loop, unused, target, tuning, free_arithmetic) if target.is_gpu else lone_thread(loop, tuning)
    options = teams[:_MOST_TRIED_TEAMS]
    return next(filter(None, (plan_team(loop, sliced, team, scheduler, make_plan) for sliced, team in options)), None)


def _call(node: Node, graph: Graph, scheduler: Scheduler, inner_plan: Callable[..., Plan]) -> CallStep:
    """`inner_plan` takes a graph, and then its aliases."""
    if isinstance(node.op, ops.While):
        unused = {result.index for result in node.results if not graph.users.get(result)}
        if not isinstance(scheduler, TeamScheduler) and (step := as_one_kernel(node, unused, scheduler)):
            return step
        carries = [(index, index) for index in range(len(node.results))]
        counted = node.op.trip_count is not None
        conditions = [] if counted else [inner_plan(node.op.condition)]
        body = inner_plan(node.op.body, *carries)
        if pays_to_double(node.op, body, scheduler.tuning):
            body = inner_plan(unroll_by_two(node.op), *carries)
        return CallStep(node, [*conditions, body], _replaced(node))
    if isinstance(node.op, ops.Case):
        replaced = _replaced(node)
        aliases = [(result, operand - 1) for operand, result in replaced.items()]
        return CallStep(node, [inner_plan(branch, *aliases) for branch in node.op.branches], replaced)
    return CallStep(node, replaced=_replaced(node))


def _replaced(node: Node) -> dict[int, int]:
    """For each operand whose memory should become a result's, that result. A branch need only pass it through."""
    if isinstance(node.op, Emitted):
        return dict(node.op.aliases)
    if isinstance(node.op, LibraryOp) and node.op.updates_last:
        return {len(node.operands) - 1: 0}
    if not isinstance(node.op, ops.Case):
        return {index: index for index in range(len(node.results)) if isinstance(node.op, ops.While | ops.Scatter)}
    found: dict[int, int] = {}
    for branch in node.op.branches[isinstance(node.op, SecondIteration) :]:
        origins = {parameter: index for index, parameter in enumerate(branch.parameters, 1)}
        for inner in branch.nodes:
            for old, new in _replaced(inner).items():
                origins[inner.results[new]] = origins.get(storage(inner.operands[old]), 0)
        for index, result in enumerate(branch.results):
            if (operand := origins.get(storage(result))) and index not in found.values():
                found.setdefault(operand, index)
    return found


def _merged(steps: list[Step], scheduler: Scheduler) -> list[Step]:
    return merge_regions(steps, scheduler) if scheduler.tuning.fuse and len(steps) > 1 else steps


def _scheduled(steps: list[Step], scheduler: Scheduler) -> list[Step]:
    """The stages that finish split reductions get a round of merging of their own."""
    chosen: dict[Step, tuple[Region, Schedule]] = {}
    while True:
        unsplit, finishers = [], []
        for step in steps:
            if isinstance(step, KernelStep) and not step.schedule:
                if step not in chosen:
                    chosen[step] = (coalesced := step.region.coalesced()), scheduler.schedules[coalesced]
                coalesced, schedule = chosen[step]
                region, more = split_off_partials(coalesced, schedule)
                if more:
                    step.region, step.schedule = region, schedule
                    finishers += more
                else:
                    unsplit.append((step, region, schedule))
        if not finishers:
            for step, region, schedule in unsplit:
                step.region, step.schedule = region, schedule
            return steps
        steps = _merged([*steps, *map(KernelStep, finishers)], scheduler)
