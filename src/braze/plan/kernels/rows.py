"""The step that runs one row operation."""

from dataclasses import dataclass

from braze.ir.graph import Value
from braze.plan.fusion.stage import Stage
from braze.plan.steps import CallStep


@dataclass(eq=False, kw_only=True)
class RowStep(CallStep):
    stage: Stage
    """Says what the operands are computed from."""

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(read.value for read in self.stage.reads))
