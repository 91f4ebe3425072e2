"""Why each step ends where it does. Where the planner had a choice, the words are those that it recorded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from braze.cost.tuning import Tuning
from braze.explanation.report import Stop
from braze.explanation.rows import Row
from braze.explanation.work import parts_of
from braze.ir import ops
from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.graph import Node, Value
from braze.passes.contractions.ops import Contraction
from braze.passes.library import LibraryOp
from braze.passes.linear_algebra.fourier import TransformLines
from braze.passes.linear_algebra.in_registers import InRegisters
from braze.passes.linear_algebra.substitution import Substitute
from braze.passes.rows.ops import CombineRuns, RowOp, ScanOp, StagedOp
from braze.plan.fusion.partials import is_partial
from braze.plan.fusion.partition import storage
from braze.plan.kernels.records import RecordStep
from braze.plan.kernels.rows import RowStep
from braze.plan.kernels.scopes import ranked_teams
from braze.plan.kernels.team import TeamStep
from braze.plan.steps import CallStep, KernelStep, Step, inputs
from braze.runtime.target import Target

_KINDS = {
    ScanOp: "a scan",
    StagedOp: "a sort",
    CombineRuns: "a scatter of sorted updates",
    Substitute: "a triangular solve",
    TransformLines: "a Fourier transform",
    InRegisters: "a factorisation",
    Contraction: "a product on tensor cores",
    RowOp: "a stage with its own tiling",
    LibraryOp: "a library call",
    Callback: "a callback",
    Collective: "a collective",
    ops.While: "a loop",
    ops.Case: "a branch",
}


def _stranger(step: CallStep) -> str:
    """What a step is, that can never share a kernel."""
    if isinstance(step, RecordStep):
        return "a kernel that gives each item one member of a batch"
    return next((words for kind, words in _KINDS.items() if isinstance(step.node.op, kind)), "a kernel of the user's")


def _behind_barriers(value: Value) -> Value:
    """A barrier has no row, and its results share the memory of its operands."""
    while isinstance(value.op, ops.Barrier):
        value = storage(value.operands[value.node.results.index(value)])
    return value


def _refusals(kernels: Sequence[KernelStep]) -> dict[Step, dict[Step, str]]:
    """Either way round. The kernel that a refusal names may since have become part of another."""
    parts = [(step, part) for step in kernels for part in parts_of(step)]
    holders: dict[Node, list[Step]] = defaultdict(list)
    for step, part in parts:
        for stage in part.region.stages:
            holders[stage.node].append(step)
    refusals: dict[Step, dict[Step, str]] = defaultdict(dict)
    for step, part in parts:
        for other, reason in part.refusals.items():
            for holder in holders[other.region.stages[-1].node]:
                refusals[step][holder] = refusals[holder][step] = reason
    return refusals


class Stops:
    def __init__(self, rows: Sequence[Row], target: Target, tuning: Tuning) -> None:
        self._rows, self._target, self._tuning = rows, target, tuning
        self._users: dict[Value, list[Row]] = defaultdict(list)
        self._first_rows: dict[Step, Row] = {}  # a body that makes two iterations has each step twice
        for row in rows:
            if row.step and self._first_rows.setdefault(row.step, row) is row:
                for value in inputs(row.step):
                    self._users[_behind_barriers(value)].append(row)
        self._refusals = _refusals([step for step in self._first_rows if isinstance(step, KernelStep)])

    def of(self, row: Row) -> list[Stop]:
        step = row.step
        if step is None:
            return [Stop("the value could not be computed or updated in the memory where it is needed")]
        if isinstance(step, KernelStep):
            return list(dict.fromkeys(self._of_kernel(step, row)))
        if row.is_control and isinstance(step.node.op, ops.While):
            return [self._of_loop(step, row)]
        return [] if row.is_control else [Stop(f"{_stranger(step)} leaves its results in memory")]

    def _of_kernel(self, step: KernelStep, row: Row) -> Iterator[Stop]:
        read_later = set()
        for value in step.stored:
            for user in self._users[value]:
                if user.step and user.step is not step:
                    read_later.add(user.step)
                    yield from (Stop(reason, user.number) for reason in self._between(step, value, user.step))
            if value in row.results:
                yield Stop(f"it writes a result of {'its loop or branch' if row.parent else 'the program'}")
        for other, reason in self._refusals[step].items():
            later = self._first_rows[other]
            if other not in read_later and later.number > self._first_rows[step].number:
                yield Stop(f"it does not merge with a kernel that uses the same array: {reason}", later.number)

    def _between(self, step: KernelStep, value: Value, user: Step) -> Iterator[str]:
        if isinstance(user, CallStep):
            yield f"{_stranger(user)} reads its output from memory"
        elif is_partial(value):
            yield "a reduction is split over groups, and a later kernel combines their parts"
        elif value not in map(_behind_barriers, user.reads):
            yield "a scatter updates its output in place, which must be complete by then"
        elif not self._tuning.fuse:
            yield "fusion is turned off"
        else:
            if stored := step.region.producers[value].why_stored:
                yield f"its output is not inlined: {stored}"
            is_split = any(map(is_partial, step.writes + user.writes))
            untried = "one was fixed early, when its reduction was split" if is_split else "merging ran out of rounds"
            refusal = self._refusals[step].get(user, untried if value in user.reads else "a barrier lies between them")
            yield f"it does not merge with its reader: {refusal}"

    def _of_loop(self, step: CallStep, row: Row) -> Stop:
        apart = "the loop is not one kernel, because"
        if not self._target.is_gpu:
            return Stop(f"{apart} only a GPU runs loops that way")
        if not self._tuning.fuse:
            return Stop(f"{apart} fusion is turned off")
        for inner in self._rows[row.number + 1 : row.last + 1]:
            may_nest = inner.is_control or (isinstance(inner.step, RowStep) and inner.step.op.is_nestable)
            if isinstance(inner.step, CallStep) and not (may_nest or isinstance(inner.step, TeamStep | RecordStep)):
                return Stop(f"{apart} it holds {_stranger(inner.step)}", inner.number)
        if ranked_teams(step.node, set(), self._target, self._tuning):
            return Stop(f"{apart} no team of work items can hold its state without large copies")
        return Stop(f"{apart} none is both possible and estimated to beat a kernel for each step")
