"""Stages and scopes that combine in one kernel tree."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import imported, run
from fuzz.forced_plans import module_of
from jax import lax

from braze.compiler import Options
from braze.compiler.pipeline import compilation_of
from braze.cost.tuning import Tuning
from braze.plan.kernels.launches import launch_of, launches_in
from braze.plan.kernels.team import TeamStep
from braze.plan.kernels.tree import Repeat, leaves_of
from braze.plan.memory.buffers import placed_steps


def integers(*shape):
    return np.random.default_rng(shape).integers(0, 1000, shape, dtype=np.int32)


def checked(gpu, function, *arrays, cores=8, **tuning):
    """Returns the plan's actions."""
    module = module_of(imported(function, arrays))
    compilation = compilation_of(module, replace(gpu.target, cores=cores), Options(tuning=Tuning(**tuning)))
    got = run(replace(compilation.executable, target=gpu.target), gpu, arrays)
    for found, wanted in zip(got, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_array_equal(found, wanted)
    return compilation.assignment.actions


def kinds_in(kernel):
    return [stage.kind for leaf in leaves_of(kernel.body) for stage in leaf.step.stages]


def only_loop(actions):
    (step,) = (placed.step for placed in placed_steps(actions) if isinstance(placed.step, TeamStep))
    return step


@pytest.mark.parametrize(("scope", "chains"), [("warp", 9), ("block", 3), ("cluster", 2), ("grid", 1)])
def test_a_team_shares_out_updates_that_collide(gpu, scope, chains):
    def fit(effects, groups):
        def step(_, effects):
            return (effects + jnp.zeros_like(effects).at[groups].add(effects[groups] % 7)) % 1000

        return lax.fori_loop(0, 3, step, effects)

    arrays = integers(chains, 50), np.sort(integers(3000) % 50)
    loop = only_loop(checked(gpu, jax.vmap(fit, (0, None)), *arrays, loop_scope=scope))
    assert "scatter" in kinds_in(loop.kernel)
    assert not any(leaf.step.schedule.ordered for leaf in leaves_of(loop.kernel.body))


def resample(x):
    def body(step, x):
        places = jnp.argsort(jnp.cumsum(x, -1) % 97, -1)
        return (jnp.take_along_axis(x, places, -1) + jnp.sort(x, -1) + step) % 1000

    return lax.fori_loop(0, 5, body, x)


@pytest.mark.parametrize(
    ("shape", "scope", "slices"),
    [
        ((700,), "block", 1),
        ((5, 300), "block", 5),
        ((11, 100), "warp", 11),
        ((2, 1500), "cluster", 2),
        ((9000,), "cluster", 1),
        ((9000,), "grid", 1),
    ],
)
def test_a_sort_and_a_scan_inside_a_persistent_loop(gpu, shape, scope, slices):
    loop = only_loop(checked(gpu, resample, integers(*shape), loop_scope=scope, row_threads=64))
    assert (loop.team.scope.name.lower(), loop.team.slices) == (scope, slices)
    assert {"scantiles", "sorttiles"} <= set(kinds_in(loop.kernel))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jnp.cumsum(x, 1) * 3 - y,
        lambda x, y: (lax.cummax(x, 1, reverse=True) < y[:, :1]).astype(np.int8),
        lambda x, y: (prefixes := jnp.cumsum(x, 0), prefixes ^ y, prefixes + y[0]),
        lambda x, y: jnp.sort(x, 1) // (y + 1),
    ],
)
def test_a_scan_or_a_sort_takes_its_consumers(gpu, function):
    (launch,) = launches_in(checked(gpu, function, integers(12, 301), integers(12, 301)[::-1].copy()))
    assert "map" in kinds_in(launch_of(launch).kernel)


def test_a_consumer_that_reads_other_elements_waits_for_the_scan(gpu):
    def function(x):
        prefixes = jnp.cumsum(x, 1)
        return prefixes[:, -1:] - prefixes

    assert len(list(launches_in(checked(gpu, function, integers(12, 301))))) == 2


@pytest.mark.parametrize("slices", [2, 3, 4])
def test_several_slices_each_take_a_cluster(gpu, slices):
    def member(x, limit):
        def body(state):
            return (jnp.roll(state[0], 700) * 3 + state[0].sum()) % 1009, state[1] + 1

        return lax.while_loop(lambda state: state[1] < limit, body, (x, 0))[0]

    limits = np.int32([3, 0, 5, 1][:slices])
    team = only_loop(checked(gpu, jax.vmap(member), integers(slices, 5000), limits, loop_scope="cluster")).team
    assert (team.slices, team.blocks) == (slices, 4 if slices == 2 else 2)


def masked_loop(x, limit):
    """The form of Equinox's loops: the test is carried as a mask, and a count of the steps bounds all members."""

    def body(state):
        step, going, count, x = state
        raised = count + 1

        def keep(new, old):
            return jnp.where(going.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return step + 1, going & (raised < limit), keep(raised, count), keep((x * 3 + x.sum(1, keepdims=True)) % 97, x)

    count = x[:, 0] % 3
    return lax.while_loop(lambda s: (s[2] < limit).any() & (s[0] < 6), body, (0, count < limit, count, x))


@pytest.mark.parametrize(("first_result", "meets"), [(2, False), (0, True)])
def test_members_of_a_masked_loop_run_alone_unless_its_count_is_used(gpu, first_result, meets):
    limits = integers(70) % 10
    actions = checked(gpu, lambda *both: masked_loop(*both)[first_result:], integers(70, 3), limits)
    assert ("all-reduce" in str(only_loop(actions).kernel)) == meets


def test_a_carry_that_a_branch_only_passes_on_is_dropped(gpu):
    def function(x):
        def body(step, state):
            return lax.cond(step % 2 == 0, lambda a, b: (a + 1, a[::-1]), lambda a, b: (a * 2, b), *state)

        return lax.fori_loop(0, 9, body, (x, x))[0]

    assert only_loop(checked(gpu, function, integers(5000))).team.slices == 5000


@pytest.mark.parametrize(("steps", "reverse"), [(40, False), (67, False), (67, True)])
@pytest.mark.parametrize("scope", ["warp", "block"])
def test_a_team_reads_the_inputs_of_several_iterations_at_once(gpu, scope, steps, reverse):
    def function(state, rows, gains):
        def step(state, inputs):
            state = (jnp.roll(state, 1, 1) * inputs[1] + inputs[0] + state.max(1, keepdims=True)) % 1009
            return state, state

        return lax.scan(step, state, (rows, gains), reverse=reverse)

    actions = checked(gpu, function, integers(5, 12), integers(steps, 5, 12), integers(steps), loop_scope=scope)
    chunks = next(node for node in only_loop(actions).kernel.body if isinstance(node, Repeat))
    inner = [node for node in chunks.body if isinstance(node, Repeat)]
    assert inner and not any(leaf.homes[v].space == "buffer" for leaf in leaves_of(inner) for v in leaf.step.reads)


def test_temporaries_that_overflow_shared_memory_leave_the_small_ones_there(gpu):
    def function(x):
        def body(_, x):
            sums = (x + x[::-1]).sum(1) % 1009
            return (x.T * sums[::-1] + x) % 1009

        return lax.fori_loop(0, 3, body, x)

    leaves = leaves_of(only_loop(checked(gpu, function, integers(256, 256), loop_scope="block")).kernel.body)
    spaces = {(value.type.size, home.space) for leaf in leaves for value, home in leaf.homes.items()}
    assert {(256, "shared"), (256 * 256, "buffer")} <= spaces and (256, "buffer") not in spaces
