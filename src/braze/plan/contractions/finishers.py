"""Moves the stages that read a contraction's results into its kernel, and merges the products that meet in one."""

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from braze.cost.tensor_cores import WARP_ROWS, Finishing, Tiling, best_tiling
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import Expr, Var, flatten, linearise
from braze.ir.factors import factorise, fresh_axis
from braze.ir.graph import Node, Value
from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType
from braze.passes.contractions.ops import MOST_SIBLINGS, TiledDot
from braze.plan.contractions.loads import rings_of, work_of
from braze.plan.contractions.step import ContractionStep, Finisher, Schedule
from braze.plan.fusion.partials import finishing_stage, partial_results
from braze.plan.fusion.partition import storage
from braze.plan.fusion.recompute import is_literal
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.steps import KernelStep, Step, dependencies_of, users_and_writers, without_junctions
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import Target

_WIDEST_CHUNK, _WIDEST_VECTOR = 64, 8
_MOST_STREAMS, _STREAMED_BYTES, _LONG_SUM = 4, 8, 2048


def chunk_columns(results: Sequence[Value], tiling: Tiling) -> int:
    """How many columns of a tile of some results pass through a warp's slab at a time."""
    return math.gcd(tiling.width(results[0].shape[2]), *(LINE_BYTES // result.dtype.itemsize for result in results))


def _stride_within(position: Expr, axis: Var, span: int) -> int | None:
    """The stride of a position, within each aligned run of `span` steps along an axis."""
    within = Var("within", min(span, axis.extent))
    return position.substitute({axis: Var("run", ceil_div(axis.extent, span)).expr * span + within.expr}).stride(within)


def _aligned(stage: Stage, held: dict[Value, tuple[Expr, int]]) -> Finisher | None:
    """The stage over a frame, if each thread would need only the elements that it holds."""
    if not (inputs := [read for read in stage.reads if read.value in held]):  # It only updates a result in place.
        return None
    value, position = max(inputs, key=lambda read: read.value.type.size)
    (flat, columns), coordinates, size = held[value], {}, 1
    if not position.is_affine or position.constant or position.variables != stage.axes:
        return None
    for axis, stride in reversed(position.terms):
        if stride != size or not isinstance(axis, Var):
            return None
        coordinates[axis], size = flat // stride % axis.extent, size * axis.extent
    stage = stage.substitute(coordinates)
    inner = ((held[value], position) for value, position in stage.reads if value in held)
    fits = all(position == own and width in (0, columns) for (own, width), position in inner)
    return Finisher(stage, columns) if fits and size == value.type.size else None


def _second_stage(finisher: Finisher, variables: Sequence[Var]) -> Stage | None:
    """The stage that combines a reduction's partial results, if a region can."""
    stage, spans = finisher.stage, (1, *finisher.spans)
    groups = [fresh_axis(ceil_div(variable.extent, span)) for variable, span in zip(variables, spans)]
    shape = tuple(group.extent for group in groups)
    partials = partial_results([TensorType(shape, output.dtype) for output in stage.outputs])
    point = flatten(groups)
    destination = stage.destination.substitute({v: g.expr * span for v, g, span in zip(variables, groups, spans)})
    reads = [Access(partial, point) for partial in partials]
    second = replace(finishing_stage(stage, partials), point=point, destination=destination, reads=reads)
    second = second.substitute(factorise([destination]))
    is_regular = second.destination.is_affine and size_of(second.destination.variables) == stage.outputs[0].type.size
    return second if is_regular and second.reduced_axes else None


def _streams(finisher: Finisher, held: Collection[Value], variables: Sequence[Var]) -> set[Access]:
    """The loads that differ for each element."""
    loads = (read for read in finisher.stage.reads if read.value not in held)
    return {load for load in loads if load.position.variables.issuperset(variables[1:])}


def _as_finisher(stage: Stage, step: ContractionStep, tuning: Tuning) -> Finisher | None:
    held, op = step.held, stage.node.op
    if not (finisher := _aligned(stage, held)):
        return None
    stage, variables = finisher.stage, step.frame(finisher.columns)
    _, row, column = variables
    bases = {base for base, _ in step.updates} | set(map(storage, stage.bases))
    touched = {*step.reads, *step.writes, *(read.value for read in stage.reads)}
    written = set(step.writes) - held.keys()
    if not bases.isdisjoint(touched) or any(read.value in written for read in stage.reads):
        return None
    if isinstance(op, ops.Scatter) and not (op.unique and len(stage.outputs) == 1):
        return None
    if stage.is_reduction and (
        not finisher.columns or (isinstance(root := step.node.op, TiledDot) and root.is_symmetric)
    ):
        return None
    if not finisher.columns:
        return finisher
    peers = [each for each in (*step.finishers, finisher) if each.columns]
    streams = {load for each in peers for load in _streams(each, held, variables)}
    vector = math.gcd(finisher.columns, _WIDEST_VECTOR)
    if len(streams) > _MOST_STREAMS or sum(each.stage.cost for each in peers) > tuning.finisher_cost:
        return None
    if any(_stride_within(load.position, column, max(vector, 2)) not in (0, 1) for load in streams):
        return None
    if not stage.is_reduction:
        return finisher if _stride_within(stage.destination, column, max(vector, 2)) == 1 else None
    rows, columns = (
        span if _stride_within(stage.destination, axis, span) == 0 else 1
        for axis, span in ((row, WARP_ROWS), (column, _WIDEST_CHUNK))
    )
    finisher = finisher._replace(spans=(rows, columns))
    suits = rows * columns > 1 and all(map(is_literal, stage.node.operands[len(stage.outputs) :]))
    return finisher if suits and _second_stage(finisher, variables) else None


def _are_siblings(first: ContractionStep, second: ContractionStep) -> bool:
    ours, theirs = first.node, second.node
    if not isinstance(ours.op, TiledDot) or ours.op != theirs.op:
        return False
    shared = [(node.operands[0], node.operands[1].type, node.operands[2:]) for node in (ours, theirs)]
    made = {*first.writes, *(value for update in first.updates for value in update)}
    are_independent = set(second.results).isdisjoint(first.reads) and made.isdisjoint(second.reads)
    return shared[0] == shared[1] and not second.finishers and are_independent


def _inputs(step: ContractionStep) -> tuple[list[Node], set[Value]]:
    """Its contractions, and the stored values that they read."""
    return [root.node for root in step.roots], {read.value for root in step.roots for read in root.reads}


def _streams_too_much(step: ContractionStep, readers: Sequence[Step]) -> bool:
    """Whether the readers of a long product load many arrays of its size, as Adam does. Few warps would wait for those,
    and a kernel of their own takes half the time.
    """
    held, size = step.held, step.results[0].type.size
    maps = (reader for reader in readers if isinstance(reader, KernelStep) and _aligned(reader.region.stages[0], held))
    arrays = {value for reader in maps for value in reader.reads if value not in held and value.type.size == size}
    is_long = isinstance(step.node.op, TiledDot) and step.node.operands[0].shape[2] >= _LONG_SUM
    return is_long and sum(array.dtype.itemsize for array in arrays) >= _STREAMED_BYTES


class _Attacher:
    def __init__(self, steps: list[Step], results: Collection[Value], target: Target, tuning: Tuning) -> None:
        self.dependencies, self.results, self.target, self.tuning = dependencies_of(steps), results, target, tuning
        self.users, self.writers = users_and_writers(steps)

    def is_live(self, step: Step) -> bool:
        return step in self.dependencies.before

    def _absorb(self, step: ContractionStep, other: Step) -> None:
        self.dependencies.merge(other, step, step)
        for value in other.reads:
            self.users[value].append(step)

    def _readers(self, value: Value, step: ContractionStep) -> list[Step]:
        return [user for user in self.users[value] if user is not step and self.is_live(user)]

    def _merge_siblings(self, step: ContractionStep, stage: Stage) -> list[Value]:
        """Takes in the products that `stage` reads beside the step's own, and returns their results."""
        writers = dict.fromkeys(writer for read in stage.reads for writer in self.writers[read.value])
        products = (each for each in writers if isinstance(each, ContractionStep) and each is not step)
        others = [each for each in products if self.is_live(each) and _are_siblings(step, each)]
        if not others:
            return []
        together = replace(step, roots=[root for each in (step, *others) for root in each.roots])
        fits = len(together.roots) <= MOST_SIBLINGS and best_tiling(work_of(*_inputs(together)), self.target)
        if not fits or not _as_finisher(stage, together, self.tuning):
            return []
        gained: list[Value] = []
        for other in others:  # One may read the result of another, which the step has just taken in.
            if _are_siblings(step, other) and self.dependencies.can_merge(step, other):
                step.roots = step.roots + other.roots
                self._absorb(step, other)
                gained += other.results
        return gained

    def _pays(self, finisher: Finisher, step: ContractionStep, reader: Step) -> bool:
        """A kernel of its own streams memory better, and can use the result of a reduction along rows at once. So such
        work moves only if that leaves no need to store what it reads.
        """
        held = step.held
        variables = step.frame(finisher.columns)
        inner = {read.value for read in finisher.stage.reads if read.value in held}
        others = [user for value in inner for user in self._readers(value, step) if user is not reader]
        if _streams_too_much(step, [reader, *others]):
            return False
        if len(_streams(finisher, held, variables)) <= 1 and finisher.spans[0] >= finisher.spans[1]:
            return True
        return inner.isdisjoint(self.results) and all(
            isinstance(user, KernelStep)
            and _as_finisher(user.region.stages[0], step, self.tuning)
            and self.dependencies.can_merge(step, user)
            and set(user.reads).isdisjoint(reader.writes)
            for user in others
        )

    def attach(self, step: ContractionStep) -> None:
        pending: list[tuple[int, int, KernelStep]] = []

        def offer_readers(values: Sequence[Value]) -> None:
            for reader in (each for value in values for each in self._readers(value, step)):
                if isinstance(reader, KernelStep):
                    heapq.heappush(pending, (reader.serial, ranks.setdefault(reader, len(ranks)), reader))

        ranks: dict[Step, int] = {}
        offer_readers(step.results)
        while pending:
            reader = heapq.heappop(pending)[2]
            if not self.is_live(reader) or not self.dependencies.can_merge(step, reader):
                continue
            (stage,) = reader.region.stages
            offer_readers(self._merge_siblings(step, stage))
            finisher = _as_finisher(stage, step, self.tuning)
            if finisher and self.dependencies.can_merge(step, reader) and self._pays(finisher, step, reader):
                step.finishers.append(finisher)
                self._absorb(step, reader)
                offer_readers([output for output in stage.outputs if output in step.held])


def _finishing(step: ContractionStep) -> Finishing:
    finishers, held = [each for each in step.finishers if each.columns], step.held
    streams = {load for each in finishers for load in _streams(each, held, step.frame(each.columns))}
    others = {
        read for each in finishers for read in each.stage.reads if read.value not in held and read.position.variables
    }
    reductions = sum(len(each.stage.outputs) for each in finishers if each.stage.is_reduction)
    loaded = sum(load.value.dtype.itemsize for load in streams)
    written = sum(each.stage.outputs[0].dtype.itemsize for each in finishers[1:] if not each.stage.is_reduction)
    chunk = LINE_BYTES // max(result.dtype.itemsize for result in step.results)
    registers = (loaded + written) * chunk // 8 + 8 * len(others - streams) + 8 * reductions + 8 * len(step.results)
    cost = sum(each.stage.cost for each in finishers) // len(step.results) + 2 * reductions
    return Finishing(cost, loaded + written + reductions / 2, registers)


def _schedule(step: ContractionStep, target: Target, tuning: Tuning) -> list[Step]:
    """Gives the step its schedule, and returns the steps that complete its reductions."""
    nodes, stored = _inputs(step)
    best = best_tiling(work := work_of(nodes, stored)._replace(finishing=_finishing(step)), target)
    assert best, "a contraction is only made if some tiling fits"
    tiling = best[1]
    step.schedule = Schedule(work, tiling, tiling.blocks(work, target), rings_of(nodes, stored, tiling, target))
    added: list[Step] = []
    for index, finisher in enumerate(step.finishers):
        if finisher.stage.is_reduction:
            chunk = chunk_columns([each for each in step.results if each.shape[2:] == (finisher.columns,)], tiling)
            finisher = finisher._replace(spans=(finisher.spans[0], min(finisher.spans[1], chunk)))
            variables = step.frame(finisher.columns)
            second = _second_stage(finisher, variables)
            assert second
            groups = [variable.expr // span for variable, span in zip(variables, (1, *finisher.spans))]
            destination = linearise(groups, second.sources[0].shape)
            stage = replace(finisher.stage, outputs=second.sources, destination=destination)
            step.finishers[index] = finisher._replace(stage=stage)
            added.append(KernelStep(Region([second])))
    return added


def plan_contractions(steps: list[Step], results: Collection[Value], target: Target, tuning: Tuning) -> list[Step]:
    """Each region must still be one stage. Later products choose first, so that no product waits for a later one.

    Among those with one left operand the first does, since it may take the others in.
    """
    contractions = [step for step in steps if isinstance(step, ContractionStep)]
    if contractions and tuning.fuse:
        attacher = _Attacher(steps, results, target, tuning)
        latest = {step.node.operands[0]: step.serial for step in sorted(contractions, key=lambda step: step.serial)}
        for step in sorted(contractions, key=lambda step: (-latest[step.node.operands[0]], step.serial)):
            if attacher.is_live(step):
                attacher.attach(step)
        steps = without_junctions(attacher.dependencies.before)
    contractions = [step for step in steps if isinstance(step, ContractionStep)]
    return steps + [added for step in contractions for added in _schedule(step, target, tuning)]
