"""The step that runs one row operation."""

from dataclasses import dataclass

from braze.ir.graph import Value
from braze.passes.rows.ops import RowOp
from braze.plan.fusion.stage import Stage
from braze.plan.steps import TiledStep


@dataclass(eq=False, kw_only=True)
class RowStep(TiledStep):
    stage: Stage
    """Says what the operands are computed from."""

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(read.value for read in self.stage.reads))

    @property
    def stages(self) -> list[Stage]:
        return [self.stage]

    @property
    def launch(self) -> tuple[int, int]:
        assert isinstance(self.node.op, RowOp)
        return self.node.op.launch([operand.shape for operand in self.node.operands])
