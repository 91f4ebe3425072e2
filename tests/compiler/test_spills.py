"""The second, smaller plan for regions that spill registers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, run

from braze.codegen import thunks
from braze.compiler import pipeline
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.devices.cuda import toolchain
from braze.plan.schedules import spills
from braze.runtime.target import H100

HUNGRY = [jax.ShapeDtypeStruct((8192, 4096), np.float32), jax.ShapeDtypeStruct((1 << 22,), np.float32)]


def moments_and_a_map(x, y):
    return [jnp.sum(x**power, 0) for power in range(1, 25)], y + 1


@pytest.fixture
def assemblies(monkeypatch):
    """The outcome of each call: the names of the kernels, or the exception."""
    outcomes, assemble = [], toolchain.assemble

    def spy(*arguments, **options):
        try:
            assembly = assemble(*arguments, **options)
        except toolchain.ToolchainError as failure:
            outcomes.append(failure)
            raise
        outcomes.append(list(assembly.kernels))
        return assembly

    monkeypatch.setattr(toolchain, "assemble", spy)
    return outcomes


def worst_spill(executable):
    return max(kernel.spill_bytes for kernel in executable.kernels)


def test_only_the_region_that_spills_is_compiled_again(assemblies):
    executable = compiled(moments_and_a_map, HUNGRY, H100)
    assert worst_spill(executable) <= 64
    names = [name for outcome in assemblies for name in outcome]
    assert len(names) == len(executable.kernels) + 1 and "sum" in names[-1]


def test_the_second_plan_emits_only_the_kernel_that_changes(monkeypatch):
    emitted, emit = [], thunks.emit_kernel
    monkeypatch.setattr(thunks, "emit_kernel", lambda *arguments: emitted.append(arguments) or emit(*arguments))
    assert len(compiled(moments_and_a_map, HUNGRY, H100).kernels) + 1 == len(emitted)


def test_a_second_plan_that_is_no_better_is_cancelled(assemblies, monkeypatch):
    monkeypatch.setattr(spills, "_smaller", lambda tuning: replace(tuning, column_unroll=8, code_budget=4096))
    executable = compiled(moments_and_a_map, HUNGRY, H100)
    assert isinstance(assemblies[-1], toolchain.RegisterSpillError)
    assert worst_spill(executable) > 512
    assert {kernel.entry for kernel in executable.kernels} == {name for names in assemblies[:-1] for name in names}


def test_regions_that_share_a_launch_are_all_planned_again():
    arguments = [[HUNGRY[0]] * 2]
    tuning = Tuning(fewest_joined=2)
    executable = compiled(lambda xs: [moments_and_a_map(x, 0)[0] for x in xs], arguments, H100, tuning=tuning)
    assert len(executable.thunks) == len(executable.kernels)
    assert worst_spill(executable) <= 64


def test_nothing_is_done_if_nothing_spills(assemblies, monkeypatch):
    monkeypatch.setattr(pipeline, "Spills", None)
    assert len(compiled(jnp.exp, HUNGRY[:1], H100).kernels) == len(assemblies) == 1


@pytest.mark.gpu
def test_the_second_plan_gives_the_right_results():
    device, random = open_device("cuda"), np.random.default_rng(0)
    arguments = [random.random(each.shape, np.float32) for each in HUNGRY]
    results = run(compiled(moments_and_a_map, arguments, device.target), device, arguments)
    assert all(error(got, wanted) < 1e-5 for got, wanted in zip(results, in_float64(moments_and_a_map, arguments)))
