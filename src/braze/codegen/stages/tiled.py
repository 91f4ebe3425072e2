"""The emitter of each stage that brings its own tiling. It takes the step, its `Site` and its operation."""

from collections.abc import Callable

from braze.codegen.contractions.kernel import emit_contraction
from braze.codegen.stages.factorisations import emit_factorisation
from braze.codegen.stages.fourier import FourierKernel
from braze.codegen.stages.radix import CountKernel, DistributeKernel
from braze.codegen.stages.records import emit_records
from braze.codegen.stages.scans import ScanKernel
from braze.codegen.stages.site import Site
from braze.codegen.stages.sorted_scatter import RunKernel
from braze.codegen.stages.sorts import MergeKernel, SortKernel
from braze.codegen.stages.substitution import SubstitutionKernel
from braze.passes.linear_algebra.fourier import TransformLines
from braze.passes.linear_algebra.in_registers import InRegisters
from braze.passes.linear_algebra.substitution import Substitute
from braze.passes.rows.ops import CombineRuns, CountDigits, Distribute, MergeRuns, ScanTiles, SortTiles, TileTotals
from braze.plan.contractions.step import ContractionStep
from braze.plan.kernels.records import RecordStep
from braze.plan.steps import TiledStep

EMITTERS: dict[type, Callable[..., object]] = {
    TileTotals: ScanKernel,
    ScanTiles: ScanKernel,
    SortTiles: SortKernel,
    MergeRuns: MergeKernel,
    CountDigits: CountKernel,
    Distribute: DistributeKernel,
    CombineRuns: RunKernel,
    Substitute: SubstitutionKernel,
    TransformLines: FourierKernel,
    InRegisters: emit_factorisation,
}


def emit_tiled(step: TiledStep, site: Site) -> None:
    if isinstance(step, RecordStep):
        return emit_records(step, site)
    if isinstance(step, ContractionStep):
        return emit_contraction(step, site)
    EMITTERS[type(step.node.op)](step, site, step.node.op)
