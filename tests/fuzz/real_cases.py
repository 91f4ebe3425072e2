"""Checks the error rule and the memory rule on a random program with real-valued data.

Errors are measured against float64. With its rewrites, a program may have twice the error that it has without them.
Without them it is compared with XLA:CPU, so that a fault common to both compilations is found too.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from unittest import mock

import jax
import numpy as np
from compiled_functions import Posing, module_of, without_warpgroups

from braze.compiler import Options, graph_passes, pipeline
from braze.compiler.kernel_cache import kernels_for
from braze.cost.tuning import Tuning
from braze.ir.types import F32, F64, is_float
from braze.runtime.cache.store import Store
from braze.runtime.call import call
from fuzz.decisions import Decisions
from fuzz.real_data import Argument
from fuzz.real_programs import FAMILIES, TYPES

_MOST_SAMPLES = 24
"""The error of a few elements is a matter of luck, so a program fails only on this many samples together."""
_HOST_CORES = 16
"""A seed gets the same plan on every machine."""
_AGAINST_XLA = 4
"""Twice what the rule allows against XLA on the same device, as XLA:CPU has its own order and elementary functions."""
_XLA_OPTIONS = {
    "xla_allow_excess_precision": False,  # or it skips roundings that the program asks for
    "xla_cpu_experimental_ynn_fusion_type": "",  # before JAX 0.12, this library's maximum loses a NaN
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}


@dataclass(frozen=True)
class RealCase:
    seed: int
    family: str
    is_huge: bool
    """Such a program is only planned, for the memory rule."""
    cores: int | None
    """Few cores give each thread a long share even of a small array."""
    forces_tensor_cores: bool
    arguments: list[Argument]
    function: Callable = field(repr=False)

    @cached_property
    def module(self):
        return module_of(self.function, [each.type for each in self.arguments])

    def _setting(self, target, rewrites):
        tuning = Tuning(tiled_products=self.forces_tensor_cores or None)
        target = (
            without_warpgroups(target) if tuning.tiled_products and target.is_gpu and self.seed % 3 == 0 else target
        )
        cores = self.cores or (target.cores if target.is_gpu else _HOST_CORES)
        return replace(target, cores=cores), Options(algorithm_rewrites=rewrites, tuning=tuning)

    def compiled(self, target, rewrites):
        """Returns the executable, and the graph that it was made from."""
        planned_for, options = self._setting(target, rewrites)
        kernels = kernels_for(Store.from_environment(), planned_for)
        made = pipeline.compilation_of(self.module, planned_for, options, kernels)
        return made.executable, made.graph

    def plain_graph(self, target):
        return pipeline.optimise(self.module.graph, *self._setting(target, rewrites=False))


def draw_real_case(seed, family=None):
    rng, families = Decisions.of(seed), {each.__name__: each for each in FAMILIES}
    drawn, dtype, is_huge = rng.weighted(FAMILIES).__name__, rng.weighted(TYPES), rng.random() < 0.15
    cores, forces_tensor_cores = None if is_huge else rng.choice([None, 2]), not is_huge and rng.random() < 0.6
    function, arguments = families[family or drawn](rng, dtype, lambda *sizes: rng.choice(sizes[is_huge]))

    def traced(*arrays):
        with jax.default_matmul_precision("highest" if dtype == F32 else "default"):  # TF32 is no rewrite
            return function(*arrays)

    return RealCase(seed, family or drawn, is_huge, cores, forces_tensor_cores, arguments, traced)


def check_real_case(case, device):
    """Returns the names of what it reached."""
    if case.is_huge:
        return {f"memory of {case.family}"} | _check_memory(case, device.target)
    return {case.family} | _check_error(case, device)


def _check_memory(case, target):
    with mock.patch.object(pipeline, "assemble_kernels", lambda *_: ()):
        rewritten, _ = case.compiled(target, rewrites=True)
        with mock.patch.object(graph_passes, "optimise_counted_loops", lambda graph, *_, **__: graph):
            plain, _ = case.compiled(target, rewrites=False)
    peak = plain.arena_bytes + sum(type.nbytes for type in (*plain.parameters, *plain.results))
    growth = rewritten.arena_bytes - plain.arena_bytes
    assert growth <= max(256 << 20, peak / 10), f"rewrites add {growth >> 20} MB to {peak >> 20} MB in {case}"
    return {"rewrites that store more"} if growth > 0 else set()


def _check_error(case, device):
    executable, graph = case.compiled(device.target, rewrites=True)
    programs = [Posing(device, executable.target).load(executable)] * 2
    if graph != case.plain_graph(device.target):
        programs[1] = Posing(device, executable.target).load(case.compiled(device.target, rewrites=False)[0])
    stock, rng = jax.jit(case.function, compiler_options=_XLA_OPTIONS), np.random.default_rng(case.seed)
    squares, reached = 0.0, set()
    for sample in range(_MOST_SAMPLES):
        arrays = [argument.sample(rng) for argument in case.arguments]
        exact = _in_float64(stock, arrays)
        # A NaN from 0 / 0, as on data without any spread, may come or go with the order of a sum.
        stirred = _in_float64(stock, arrays, rng) if any(np.isnan(each).any() for each in exact) else exact
        results = {program: call(program, device, arrays) for program in dict.fromkeys(programs)}
        found = list(map(results.get, programs))
        if any(a.tobytes() != b.tobytes() for a, b in zip(*found)):
            reached.add("rewrites that round differently")
        if sample == 0 and _is_near_exact(case, exact, stirred, *found):
            return reached
        squares += _squared_errors(case, exact, stirred, *found, jax.tree.leaves(stock(*arrays)))
        if not (fault := _broken_bound(squares)):
            return reached
    rewritten, plain, xla, _ = np.sqrt(squares.T)
    raise AssertionError(f"{fault}: errors {rewritten} with rewrites, {plain} without, and {xla} in XLA in {case}")


def _broken_bound(squares):
    rewritten, plain, xla, rounding = np.sqrt(squares.T)
    if not (rewritten <= 2 * np.maximum(plain, rounding)).all():
        return "rewrites more than double an error"
    return None if (plain <= _AGAINST_XLA * np.maximum(xla, rounding)).all() else "far more error than XLA"


def _is_near_exact(case, exact, stirred, rewritten, plain):
    """Whether the results would pass even if XLA's were correctly rounded. XLA need not then compile the program."""
    with suppress(AssertionError), np.errstate(all="ignore"):
        ideal = [wanted.astype(found.dtype) for wanted, found in zip(exact, plain, strict=True)]
        return not _broken_bound(_squared_errors(case, exact, stirred, rewritten, plain, ideal))
    return False


def _in_float64(function, arrays, noise=None):
    def widened(array):
        return array.astype(F64) * (1 + 1e-6 * noise.standard_normal(array.shape) if noise else 1)

    with jax.enable_x64():
        return list(
            map(np.asarray, jax.tree.leaves(function(*(widened(a) if is_float(a.dtype) else a for a in arrays))))
        )


def _squared_errors(case, *outputs):
    with np.errstate(all="ignore"):
        return np.array([_squared_errors_of_one(case, *each) for each in zip(*outputs, strict=True)])


def _squared_errors_of_one(case, exact, stirred, *results):
    """Checks the special values. Returns the relative errors of the results and of the rounded reference."""
    rewritten, plain, xla, rounded = (
        np.asarray(each).astype(F64) for each in (*results, exact.astype(results[0].dtype))
    )
    for name, found, written, nans in ("a rewrite", rewritten, plain, exact), ("the compiler", plain, xla, stirred):
        lost = np.isfinite(rounded) & np.isfinite(written) & ~np.isfinite(found)
        assert not lost.any(), f"{name} makes {lost.sum()} finite results non-finite in {case}"
        invented = np.isnan(exact) & np.isnan(nans) & np.isnan(written) & ~np.isnan(found)
        assert not invented.any(), f"{name} makes numbers of {invented.sum()} NaNs in {case}"
    finite = np.isfinite([rewritten, plain, xla, rounded]).all(0)
    size = np.square(exact[finite]).sum() or 1
    return [np.square(each[finite] - exact[finite]).sum() / size for each in (rewritten, plain, xla, rounded)]
