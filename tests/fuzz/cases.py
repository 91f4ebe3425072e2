"""One differential test: a random program, how to compile it, and what of the compiler that turned out to reach."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from compiled_functions import Posing, without_warpgroups
from imported_programs import lowered

from braze.compiler import Options
from braze.compiler.kernel_cache import Kernels
from braze.compiler.pipeline import compilation_of
from braze.compiler.small import compile_small
from braze.frontend import read_module
from braze.ir import ops
from braze.ir.evaluate import evaluate
from braze.ir.graph import Module
from braze.ir.printer import to_text
from braze.ir.verify import verify
from braze.passes.library import LibraryOp
from braze.plan.contractions.step import ContractionStep
from braze.plan.fusion.partials import is_partial
from braze.plan.kernels.launches import launches_in
from braze.plan.kernels.records import RecordStep
from braze.plan.kernels.rows import RowStep
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.buffers import Joint, placed_steps
from braze.plan.steps import KernelStep
from braze.runtime.arrays import DeviceArray
from braze.runtime.cache.store import Store
from braze.runtime.call import run
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import FLOAT8, Matmul
from fuzz import motifs
from fuzz.decisions import Decisions
from fuzz.forced_plans import forced_options, module_of
from fuzz.loops import draw_loop_program
from fuzz.programs import Program, assert_matches, draw_program

KINDS = {"graph": 96, "stock JAX": 3, "batched loop": 1}
"""The last two go through JAX, which takes several times as long."""
_EXACT_XLA = {"xla_cpu_experimental_ynn_fusion_type": ""}
"""Before JAX 0.12, the maximum that this library computes for XLA loses a NaN."""


@dataclass(frozen=True, repr=False)
class Case:
    kind: str
    program: Program
    module: Module
    options: Options
    cores: int | None
    has_warpgroups: bool = True

    def __repr__(self):
        usual, tuning = vars(Options().tuning), vars(self.options.tuning)
        settings = vars(self.options) | {"tuning": {name: now for name, now in tuning.items() if now != usual[name]}}
        return (
            f"{self.kind}, cores={self.cores}, warpgroups={self.has_warpgroups}, aliases={self.module.aliases}, "
            f"{settings}\n{to_text(self.module.graph)}"
        )


def draw_case(source, kind=None):
    """From a seed, or from `Decisions`."""
    rng = Decisions.of(source)
    kind, is_forced, donates = kind or rng.weighted(KINDS), rng.random() < 0.7, rng.random() < 0.6
    motif = rng.weighted(motifs.OUTERMOST_WEIGHTS) if rng.random() < 0.35 else None
    options, cores = Options(), None
    if is_forced:
        options = rng.group(lambda: forced_options(rng, **motifs.FAVOURED_BY.get(motif, {})))
        cores = rng.choice([None, 2, 5])
    options = replace(options, algorithm_rewrites=rng.random() >= 0.3)
    if kind == "batched loop":
        program = draw_loop_program(rng)
    else:  # XLA does not keep the sign of a zero
        program = draw_program(rng, motif=motif, signed_zeros=kind == "graph")
    graph = read_module(lowered(program.function, *program.arrays)).graph if kind == "stock JAX" else program.graph
    module, has_warpgroups = module_of(graph, rng if donates else None), rng.random() < 0.7
    return Case(kind, program, module, options, cores, has_warpgroups or not options.tuning.tiled_products)


def compile_case(case, target):
    """The executable, and the kinds of kernel and call in it. A small program takes the short way, as from JAX."""
    target = replace(target, cores=case.cores or target.cores)
    target = without_warpgroups(target) if target.is_gpu and not case.has_warpgroups else target
    empty_cache = Kernels(Store(Path(), limit=0), target)
    if executable := target.is_gpu and compile_small(case.module, target, case.options, empty_cache):
        return executable, {"generic kernel"}
    compilation = compilation_of(case.module, target, case.options)
    return compilation.executable, set(_reached(compilation.assignment.actions))


def check_case(case, device):
    """Returns the names of what it reached."""
    verify(case.module.graph)
    arrays, wanted = case.program.arrays, evaluate(case.program.graph, case.program.arrays)
    if case.kind != "graph":
        with jax.enable_x64():
            assert_matches(
                jax.jit(case.program.function, compiler_options=_EXACT_XLA)(*arrays),
                wanted,
                "stock JAX against the evaluator",
            )

    executable, reached = compile_case(case, device.target)
    program = Posing(device, executable.target).load(executable)

    placed = {id(array): DeviceArray.holding(device, array) for array in arrays}
    runs = 2 if device.target.device == "cuda" else 1  # the second replays a graph, on an arena that is not fresh
    for _ in range(runs):
        assert_matches(run(program, device, [placed[id(array)].shared for array in arrays]), wanted)
    for array in arrays:
        assert np.asarray(placed[id(array)]).tobytes() == array.tobytes(), (
            "an argument that was not donated has changed"
        )
    facts = {
        case.kind: True,
        "donation": case.module.aliases,
        "aliased arguments": len(placed) < len(arrays),
        "rewrites off": not case.options.algorithm_rewrites,
        "not finite": any(not np.isfinite(result.astype(np.float64)).all() for result in wanted),
    }
    return reached | {name for name, holds in facts.items() if holds}


def _reached(actions):
    for joint in (launch for launch in launches_in(actions) if isinstance(launch, Joint)):
        yield "twins" if joint.are_equal else "side by side"
        yield from ("chain in one block" for chain in joint.chains if len(chain) > 1)
    for placed in placed_steps(actions):
        step = placed.step
        if isinstance(step, KernelStep):
            yield from (name for name, holds in _features(step).items() if holds)
        elif isinstance(step, TeamStep):
            yield f"loop in one kernel: {step.team.scope.name.lower()}"
        elif isinstance(step, RecordStep):
            yield "records"
        elif isinstance(step, ContractionStep):
            kind = "sweep" if step.schedule.work.transients else "tiled product"
            yield from (f"{kind} with {name}" for name, holds in _contraction_features(step).items() if holds)
        elif isinstance(step, RowStep):
            yield f"rows: {type(step.node.op).__name__}"
        elif isinstance(op := step.node.op, LibraryOp):
            yield f"library: {type(op.call).__name__}"
            yield from _library_features(op.call)
        else:
            yield f"between kernels: {op.name}"


def _library_features(call):
    if isinstance(call, Conv):
        yield f"convolution for the {call.unknown}"
    elif isinstance(call, Matmul):
        taken = {"bias": call.bias, "residual": call.beta, "scales": call.scaled, "factor": call.alpha != 1}
        taken |= {call.activation: call.activation != "none", "float8": call.a.dtype in FLOAT8}
        yield from (f"product with {name}" for name, holds in taken.items() if holds)


def _contraction_features(step):
    work, tiling = step.schedule.work, step.schedule.tiling
    return {
        "a map": any(not each.stage.is_reduction for each in step.finishers),
        "a reduction": any(each.stage.is_reduction for each in step.finishers),
        "a sibling": len(step.roots) > 1,
        "alternating consumers": tiling.alternates,
        "workers": tiling.workers,
        "bounds": work.bounded,
        "mma.sync": not tiling.on_hopper,
        "a symmetric result": work.is_symmetric,
        "bytes": work.itemsize == 1,
    }


def _features(step):
    region, schedule = step.region, step.schedule
    return {
        "reduction": region.reductions,
        "several passes": region.passes > 1,
        "crossing reduction": region.column_reductions,
        "partial results": any(map(is_partial, step.stored)),
        "cluster": schedule.clustered,
        "skewed row": schedule.inner.peel,
        "tiled transpose": schedule.transposition,
        "scatter": any(isinstance(stage.node.op, ops.Scatter) for stage in region.stages),
        "ordered scatter": schedule.ordered,
        "bins": schedule.bins,
        "prologue": step.prologue,
    }
