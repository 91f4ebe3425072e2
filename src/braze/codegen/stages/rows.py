"""Chooses the kernel for a row operation."""

from collections.abc import Callable, Mapping

from braze.codegen.chains.kernel import ChainKernel
from braze.codegen.stages.leaf import RowKernel
from braze.codegen.stages.radix import CountKernel, DistributeKernel
from braze.codegen.stages.scans import ScanKernel
from braze.codegen.stages.sorted_scatter import RunKernel
from braze.codegen.stages.sorts import MergeKernel, SortKernel
from braze.codegen.tile.ir import TileKernel
from braze.ir.graph import Value
from braze.passes.rows.ops import CombineRuns, CountDigits, Distribute, MergeRuns, ScanTiles, SortTiles, TileTotals
from braze.plan.chains.ops import ChainPass
from braze.plan.kernels.rows import RowStep

_KERNELS: dict[type, Callable[..., RowKernel]] = {
    TileTotals: ScanKernel,
    ScanTiles: ScanKernel,
    SortTiles: SortKernel,
    MergeRuns: MergeKernel,
    CountDigits: CountKernel,
    Distribute: DistributeKernel,
    CombineRuns: RunKernel,
    ChainPass: ChainKernel,
}


def emit_row_kernel(step: RowStep, buffers: Mapping[Value, int]) -> tuple[TileKernel, tuple[int, ...], int]:
    """The kernel, the values of its symbols, and the number of its blocks."""
    op = step.node.op
    kernel = _KERNELS[type(op)](step, buffers, op)
    return kernel.finished(), tuple(kernel.symbols.values()), kernel.blocks
