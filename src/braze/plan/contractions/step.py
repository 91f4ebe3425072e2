"""The step that runs contractions on tensor cores, with the stages that finish their results."""

from dataclasses import dataclass, field
from typing import NamedTuple

from braze.cost.tensor_cores import Tiling, Work
from braze.ir.accesses import Access
from braze.ir.expr import Expr, Var, flatten
from braze.ir.graph import Value
from braze.plan.contractions.loads import Ring
from braze.plan.fusion.partition import updates_of
from braze.plan.fusion.stage import Stage
from braze.plan.steps import TiledStep


class Finisher(NamedTuple):
    """A stage that takes a contraction's results from the registers. Its axes are those of a `frame`."""

    stage: Stage
    columns: int
    """The columns of its frame. With none, it runs once for each row."""
    spans: tuple[int, int] = (1, 1)
    """For a reduction, the rows and the columns that each of the partial results that it stores is over."""


class Schedule(NamedTuple):
    work: Work
    tiling: Tiling
    blocks: int
    rings: list[Ring]


@dataclass(eq=False, kw_only=True)
class ContractionStep(TiledStep):
    roots: list[Stage]
    """One sweep, or products of the same shape with the same left operand."""
    finishers: list[Finisher] = field(default_factory=list)
    schedule: Schedule | None = None
    stored: list[Value] | None = None
    """The results that go to memory, once all merging is done."""

    @property
    def stages(self) -> list[Stage]:
        return [*self.roots, *(finisher.stage for finisher in self.finishers)]

    @property
    def results(self) -> list[Value]:
        """The results of the contractions themselves, without those of finishers."""
        return [output for root in self.roots for output in root.outputs]

    def frame(self, columns: int = 0) -> tuple[Var, Var, Var]:
        """The variables in terms of which finishers give their positions."""
        batch, rows = self.node.results[0].shape[:2]
        return Var("member", batch), Var("row", rows), Var("column", columns or 1)

    @property
    def held(self) -> dict[Value, tuple[Expr, int]]:
        """The values that are whole in registers at some time, each with its position and its frame's columns."""
        found = {result: (flatten(self.frame(*result.shape[2:])), sum(result.shape[2:])) for result in self.results}
        for stage, columns, _ in self.finishers:
            if not (stage.is_reduction or stage.is_partial_writer):
                found[stage.outputs[0]] = stage.destination, columns
        return found

    @property
    def loads(self) -> list[Access]:
        held = self.held
        return [read for stage in self.stages for read in stage.reads if read.value not in held]

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(load.value for load in self.loads))

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        return updates_of(self.stages)

    @property
    def writes(self) -> list[Value]:
        made = dict.fromkeys(output for stage in self.stages for output in stage.outputs)
        return list(made) if self.stored is None else self.stored

    @property
    def launch(self) -> tuple[int, int]:
        assert self.schedule
        return self.schedule.blocks, self.schedule.tiling.threads

    def may_overwrite(self, written: Value, read: Value) -> bool:
        if written not in (held := self.held) or written.type.size != read.type.size:
            return False
        position, columns = held[written]
        readers = [(finisher.columns, access) for finisher in self.finishers for access in finisher.stage.reads]
        is_operand = any(access.value is read for root in self.roots for access in root.reads)
        return not is_operand and all(
            (width, access.position) == (columns, position) for width, access in readers if access.value is read
        )
