"""Loops that run as one kernel, at every scope, against JAX's CPU backend."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, run, shaped
from graphs import census, only

from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.compiler.targets import resolve_target
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.ir import ops
from braze.passes.memory_budget import MemoryBudget
from braze.plan.kernels import prefetch
from braze.plan.kernels.scopes import candidates
from braze.runtime.executable.thunks import leaves
from braze.runtime.target import H100

BATCH, WIDTH = 37, 11
RNG = np.random.default_rng(0)
STATE = RNG.integers(1, 9, (BATCH, WIDTH), dtype=np.int32)
TRIPS = np.int32([0, 1, 300, *RNG.integers(0, 6, BATCH - 3)])


def stir(x):
    return (jnp.roll(x, 1, -1) * 3 + x.sum(-1, keepdims=True)) % 101


def zero_trips(x, trips):
    return jax.lax.fori_loop(0, trips[0], lambda _, x: stir(x), x)


def swapped(x, trips):
    return jax.lax.fori_loop(0, trips[1] + 4, lambda _, pair: (pair[1], pair[0]), (x, stir(x)))


def rotated(x, trips):
    return jax.lax.scan(lambda c, _: ((c[1], c[2], stir(c[0])), c[0]), (x, x + 1, x + 2), length=7)


def uneven(x, trips):
    return jax.vmap(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: stir(x), x))(x, trips)


def lockstep(x, trips):
    def body(state):
        return stir(state[0]) + state[0].max() % 2, state[1] + 1

    return jax.lax.while_loop(lambda state: (state[0] != 100).any() & (state[1] < 9), body, (x, 0))


def branching(x, trips):
    def body(i, x):
        return jax.lax.switch(
            i % 4, [stir, jnp.negative, lambda x: jax.lax.fori_loop(0, i, lambda _, x: stir(x), x)], x
        )

    return jax.lax.fori_loop(0, trips[1] + 7, body, x)


@pytest.mark.parametrize("scope", ["thread", "warp", "block", "cluster", "grid"])
@pytest.mark.parametrize("function", [zero_trips, swapped, rotated, uneven, lockstep, branching])
def test_a_loop_at_each_scope(gpu, function, scope):
    target = replace(gpu.target, cores=5) if gpu.target.device == "sim" else replace(gpu.target, has_watchdog=False)
    trips = np.minimum(TRIPS, 20) if scope in ("cluster", "grid") else TRIPS  # there all slices wait for the longest
    executable = compiled(function, (STATE, trips), target, tuning=Tuning(loop_scope=scope))
    assert any(f"braze_loop_{scope}" in kernel.entry for kernel in executable.kernels)
    got = run(replace(executable, target=gpu.target), gpu, (STATE, trips))
    for found, wanted in zip(got, jax.tree.leaves(jax.jit(function)(STATE, trips)), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_short_loop_leaves_the_device_to_the_batched_loops_inside_it():
    """One block could hold the whole nest, and would beat a kernel for every inner step. It would run far longer."""

    def fit(weights, sequences):
        def epoch(_, weights):
            def step(state, x):
                return (state := jnp.tanh(state @ weights + x)), state

            states = jax.lax.scan(step, sequences[0], sequences)[1]
            return weights + jnp.einsum("tbi,tbj->ij", states[::100], sequences[::100])

        return jax.lax.fori_loop(0, 5, epoch, weights)

    executable = compiled(fit, [shaped(16, 16), shaped(1000, 32, 16)], H100)
    assert max(thunk.spec.work.group_count for thunk in leaves(executable.thunks) if "loop" in repr(thunk)) > 1


def adaptive_solves(states, weights):
    """Each member takes its own number of steps, of two or three stages, through a small network."""

    def field(y):
        return jnp.tanh(jnp.tanh(y.astype(weights[0].dtype) @ weights[0]) @ weights[1]) @ weights[0].T.astype(y.dtype)

    def step(state):
        y, t, dt = state
        slope = jax.lax.fori_loop(0, 2 + (t > 0), lambda _, slope: field(y + dt * slope), jnp.zeros_like(y))
        return y + dt * slope, t + dt, 0.5 / (1 + jnp.linalg.norm(slope))

    return jax.vmap(lambda y: jax.lax.while_loop(lambda state: state[1] < 1, step, (y, 0.0, 0.1))[0])(states)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("batch", "dtype"), [(1000, np.float32), (1024, np.float32), (512, jnp.bfloat16)])
def test_products_of_moderate_size_leave_a_busy_loop_one_kernel(batch, dtype, architecture):
    arguments = shaped(batch, 8), (shaped(8, 128, dtype=dtype), shaped(128, 128, dtype=dtype))
    executable = compiled(adaptive_solves, arguments, resolve_target(architecture))
    assert executable.thunks == tuple(leaves(executable.thunks))
    assert sum("braze_loop" in kernel.entry for kernel in executable.kernels) == 1


def test_a_loop_that_is_mostly_its_product_keeps_the_tensor_cores():
    def layers(x, weights):
        return jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ weights), x)

    executable = compiled(layers, [shaped(4096, 128), shaped(128, 128)], H100)
    assert any("tiled_dot" in kernel.entry for kernel in executable.kernels)


def test_a_small_step_of_descent_joins_the_product_of_its_gradient():
    def descend(weights, x):
        return weights - 0.1 * jax.grad(lambda weights: jnp.tanh(x @ weights).sum())(weights)

    assert len(compiled(descend, [shaped(512, 256), shaped(64, 512)], H100).thunks) == 2


def mapped_scan(xs, reverse=False):
    def step(state, x):
        return (state := stir(state + x)), (state, state[:2])

    return jax.vmap(lambda xs: jax.lax.scan(step, xs[0], xs, reverse=reverse)[1])(xs)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("scope", ["graph", "warp"])
def test_a_mapped_scan_stacks_its_outputs_where_they_are_returned(device, scope, reverse):
    xs, function = RNG.integers(0, 9, (5, 40, 64), dtype=np.int32), partial(mapped_scan, reverse=reverse)
    executable = compiled(function, [xs], device.target, tuning=Tuning(loop_scope=scope))
    assert executable.arena_bytes < xs.nbytes / 2
    for found, wanted in zip(run(executable, device, [xs]), function(xs), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_large_outputs_of_a_small_state_are_written_after_the_loop(device):
    def products(x):
        return jax.lax.scan(lambda x, _: (stir(x), jnp.outer(x, x)), x, length=9)[1]

    x = RNG.integers(0, 9, 70, dtype=np.int32)
    graph = optimise(imported(products, [x]), device.target, Options())
    assert max(result.type.size for result in only(graph, ops.While).results) == 9 * 70
    np.testing.assert_array_equal(run(compiled(products, [x], device.target), device, [x])[0], products(x))


def test_the_price_of_a_team_counts_its_stacked_outputs():
    def price(stacks):
        def rolled(x):
            return jax.lax.scan(lambda x, _: (jnp.roll(x, 1) + 1, [x + i for i in range(stacks)]), x, length=500)

        loop = only(optimise(imported(rolled, [shaped(4096)]), H100, Options(), MemoryBudget(0)), ops.While)
        found = [each for each in candidates(loop, set(), H100, Tuning()) if each.team and each.team.blocks == 1]
        return min(each.works[0].core_bytes for each in found)

    assert price(0) == 0
    assert price(1) >= 500 * 4096 * 4


@pytest.mark.parametrize("trips", [24, 23])
@pytest.mark.parametrize("scope", ["warp", "block"])
def test_a_team_draws_the_noise_of_several_iterations_at_once(gpu, scope, trips, monkeypatch):
    def noisy(x):
        def step(i, x):
            return stir(x) + (jax.random.bits(jax.random.fold_in(jax.random.key(0), i)) % 9).astype(np.int32)

        return jax.lax.fori_loop(0, trips, step, x)

    monkeypatch.setattr("braze.passes.counted_loops.optimise.hoist", lambda loop: None)
    computed = mock.Mock(wraps=prefetch._needed)
    monkeypatch.setattr(prefetch, "_needed", computed)
    executable = compiled(noisy, [STATE], gpu.target, tuning=Tuning(loop_scope=scope))
    assert any(call.args[1] for call in computed.call_args_list)
    np.testing.assert_array_equal(run(executable, gpu, [STATE])[0], noisy(STATE))


@pytest.mark.parametrize(("width", "is_one_kernel"), [(1, True), (3, True), (64, False)])
def test_on_host_a_loop_of_scalar_work_is_one_kernel(width, is_one_kernel):
    def smoothed(xs):
        def step(state, x):
            return (state := jax.lax.cond(x[0] > 4, stir, lambda state: state + x, state)), state

        return jax.lax.scan(step, xs[0], xs)[1]

    host, xs = open_device("host"), RNG.integers(0, 9, (301, width), dtype=np.int32)
    executable = compiled(smoothed, [xs], host.target, tuning=Tuning(largest_scalar_step=9))
    assert any("braze_loop" in kernel.entry for kernel in executable.kernels) == is_one_kernel
    np.testing.assert_array_equal(run(executable, host, [xs])[0], smoothed(xs))


@pytest.mark.parametrize("trips", [None, 1 << 30])
def test_on_host_a_loop_that_may_run_for_long_can_be_interrupted(trips):
    def looped(x, count):
        return jax.lax.fori_loop(0, trips or count, lambda _, x: jnp.cos(x), x)

    executable = compiled(looped, [shaped(), shaped(dtype=np.int32)], open_device("host").target)
    assert not any("braze_loop" in kernel.entry for kernel in executable.kernels)


def test_a_mapped_function_of_elements_needs_no_loop(device):
    def mapped(xs):
        return jax.lax.map(lambda x: (x.T * 3 + 1) % 7 // (x.T + 1) + x.T % 5, xs)

    xs = RNG.integers(0, 9, (3, 20, 17), dtype=np.int32)
    assert "while" not in census(optimise(imported(mapped, [xs]), device.target, Options()))
    np.testing.assert_array_equal(run(compiled(mapped, [xs], device.target), device, [xs])[0], mapped(xs))


@pytest.mark.parametrize("scope", ["graph", "block"])
@pytest.mark.parametrize("function", [jnp.cumsum, jnp.sort])
def test_a_scan_or_a_sort_writes_its_stacked_output_itself(gpu, function, scope):
    def stacked(x):
        def step(i, state):
            x, rows = state
            return jnp.roll(x, 1) + 1, jax.lax.dynamic_update_index_in_dim(rows, function(x), i, 0)

        count = 3 - (x[0] < 0)  # It is unknown, so that the work cannot move out of the loop.
        return jax.lax.fori_loop(0, count, step, (x, jnp.zeros((3, 700))))[1]

    x = RNG.integers(0, 9, 700).astype(np.float32)
    executable = compiled(stacked, [x], gpu.target, tuning=Tuning(loop_scope=scope))
    names = [thunk.spec.name for thunk in leaves(executable.thunks) if hasattr(thunk, "spec")]
    assert names and not any(name.startswith("braze_scatter") for name in names)
    np.testing.assert_array_equal(run(executable, gpu, [x])[0], stacked(x))


@pytest.mark.parametrize("function", [jnp.cumsum, jnp.sort, lambda x: jax.lax.cummax(x, 0, reverse=True)])
def test_a_scan_or_a_sort_may_write_over_what_it_reads(device, function):
    def shifted(x):
        def step(i, x):
            return jax.lax.dynamic_update_slice(x, function(jax.lax.dynamic_slice(x, [i], [20_000]) % 9), [i + 5000])

        return jax.lax.fori_loop(0, 3, step, x)

    x = RNG.integers(0, 9, 30_000).astype(np.float32)
    np.testing.assert_array_equal(run(compiled(shifted, [x], device.target), device, [x])[0], shifted(x))


@pytest.mark.parametrize(("size", "is_one_kernel"), [(100_000, True), (50_000_000, False)])
def test_the_grid_runs_a_loop_only_if_launches_would_delay_it(size, is_one_kernel):
    def relax(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: 0.4 * (x + jnp.roll(x, 1)), x)

    executable = compiled(relax, [shaped(size)], H100)
    assert any("braze_loop" in kernel.entry for kernel in executable.kernels) == is_one_kernel
