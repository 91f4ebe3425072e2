"""What the emitter of a tiled stage knows of the kernel that it stands in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from braze.codegen.stages.elemental import Place
from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Memory
from braze.ir.expr import Expr, Var
from braze.ir.graph import Value
from braze.ir.sizes import round_up
from braze.ir.types import DType
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import Target


@dataclass
class Site:
    builder: TileBuilder
    target: Target
    places: Mapping[Value, Place]
    """Where each value lies that the stage loads or stores."""
    block: Expr
    thread: Expr
    """These two range over exactly the blocks and threads that the stage asked for."""
    shared_bytes: int
    """Where the shared memory that is in use ends."""
    symbols: dict[Var, int] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The fields of the `TileKernel` that the stage needs to be set."""

    def allocate(self, dtype: DType, count: int) -> Memory:
        """Shared memory that lasts as long as the stage."""
        memory = Memory(dtype, "shared", ir.STAGE_MEMORY, self.shared_bytes, count * dtype.itemsize, Scope.BLOCK)
        self.shared_bytes += round_up(memory.size, 16)
        return memory

    def symbol(self, value: int, most: int) -> Expr:
        """A number that is given at launch, so that launches which differ only in it share a kernel."""
        symbol = self.builder.variable(ir.SYMBOL, most + 1)
        self.symbols[symbol] = value
        return symbol.expr
