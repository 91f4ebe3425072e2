"""Checks the error rule and the memory rule on a random program with real-valued data.

Errors are measured against float64. With its rewrites, a program may have twice the error that it has without them.
Without them it is compared with XLA:CPU, so that a fault common to both compilations is found too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from unittest import mock

import jax
import numpy as np
from compiled_functions import module_of

from braze import passes
from braze.compiler import Options, pipeline
from braze.cost.tuning import Tuning
from braze.ir.types import F32, F64, is_float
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
}


@dataclass(frozen=True)
class RealCase:
    seed: int
    family: str
    is_huge: bool
    """Such a program is only planned, for the memory rule."""
    cores: int | None
    """Few cores give each thread a long share even of a small array."""
    forces_chains: bool
    arguments: list[Argument]
    function: Callable = field(repr=False)

    @cached_property
    def module(self):
        return module_of(self.function, [each.type for each in self.arguments])

    def _setting(self, target, rewrites):
        tuning = Tuning(chain_advantage=0.0, tiled_products=self.seed % 3 > 0) if self.forces_chains else Tuning()
        cores = self.cores or (target.cores if target.is_gpu else _HOST_CORES)
        return replace(target, cores=cores), Options(algorithm_rewrites=rewrites, tuning=tuning)

    def compiled(self, target, rewrites):
        return replace(pipeline.compile_module(self.module, *self._setting(target, rewrites)), target=target)

    def is_rewritten(self, target):
        with_rewrites, without = (
            pipeline.optimise(self.module.graph, *self._setting(target, on)) for on in (True, False)
        )
        return with_rewrites != without


def draw_real_case(seed, family=None):
    rng, families = Decisions.of(seed), {each.__name__: each for each in FAMILIES}
    drawn, dtype, is_huge = rng.weighted(FAMILIES).__name__, rng.weighted(TYPES), rng.random() < 0.15
    cores, forces_chains = None if is_huge else rng.choice([None, 2]), not is_huge and rng.random() < 0.6
    function, arguments = families[family or drawn](rng, dtype, lambda *sizes: rng.choice(sizes[is_huge]))

    def traced(*arrays):
        with jax.default_matmul_precision("highest" if dtype == F32 else "default"):  # TF32 is no rewrite
            return function(*arrays)

    return RealCase(seed, family or drawn, is_huge, cores, forces_chains, arguments, traced)


def check_real_case(case, device):
    """Returns the names of what it reached."""
    if case.is_huge:
        return {f"memory of {case.family}"} | _check_memory(case, device.target)
    return {case.family} | _check_error(case, device)


def _check_memory(case, target):
    with mock.patch.object(pipeline, "assemble_kernels", lambda *_: ()):
        rewritten = case.compiled(target, rewrites=True)
        with mock.patch.object(passes, "lighten_loops", lambda graph, *_, **__: graph):
            plain = case.compiled(target, rewrites=False)
    peak = plain.arena_bytes + sum(type.nbytes for type in (*plain.parameters, *plain.results))
    growth = rewritten.arena_bytes - plain.arena_bytes
    assert growth <= max(256 << 20, peak / 10), f"rewrites add {growth >> 20} MB to {peak >> 20} MB in {case}"
    return {"rewrites that store more"} if growth > 0 else set()


def _check_error(case, device):
    programs = [device.load(case.compiled(device.target, rewrites=True))] * 2
    if case.is_rewritten(device.target):
        programs[1] = device.load(case.compiled(device.target, rewrites=False))
    stock, rng = jax.jit(case.function, compiler_options=_XLA_OPTIONS), np.random.default_rng(case.seed)
    squares, reached = 0.0, set()
    for _ in range(_MOST_SAMPLES):
        arrays = [argument.sample(rng) for argument in case.arguments]
        exact = _in_float64(stock, arrays)
        # A NaN from 0 / 0, as on data without any spread, may come or go with the order of a sum.
        stirred = _in_float64(stock, arrays, rng) if any(np.isnan(each).any() for each in exact) else exact
        results = {program: call(program, device, arrays) for program in dict.fromkeys(programs)}
        found = [*map(results.get, programs), jax.tree.leaves(stock(*arrays))]
        with np.errstate(all="ignore"):
            squares += np.array([_squared_errors(case, *each) for each in zip(exact, stirred, *found, strict=True)])
        if any(a.tobytes() != b.tobytes() for a, b in zip(*found[:2])):
            reached.add("rewrites that round differently")
        rewritten, plain, xla, rounding = np.sqrt(squares.T)
        keeps_rule = rewritten <= 2 * np.maximum(plain, rounding)
        if keeps_rule.all() and (plain <= _AGAINST_XLA * np.maximum(xla, rounding)).all():
            return reached
    errors = f"errors {rewritten} with rewrites, {plain} without, and {xla} in XLA"
    assert keeps_rule.all(), f"rewrites more than double an error: {errors} in {case}"
    raise AssertionError(f"far more error than XLA: {errors} in {case}")


def _in_float64(function, arrays, noise=None):
    def widened(array):
        return array.astype(F64) * (1 + 1e-6 * noise.standard_normal(array.shape) if noise else 1)

    with jax.enable_x64():
        return list(
            map(np.asarray, jax.tree.leaves(function(*(widened(a) if is_float(a.dtype) else a for a in arrays))))
        )


def _squared_errors(case, exact, stirred, *results):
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
