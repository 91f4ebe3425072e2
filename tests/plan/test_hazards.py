"""Programs at the edges of what plans can hold, and orderings that only a real GPU would punish."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, run, shaped
from jax import lax
from jax.flatten_util import ravel_pytree

from braze.codegen.thunks import ThunkEmitter
from braze.codegen.tile import ir
from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.cost.tuning import Tuning
from braze.ir.graph import Module
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.arena import pack_arena, pack_constants
from braze.plan.memory.buffers import Assignment
from braze.plan.planner import make_plan, scheduler_for
from braze.plan.schedules.schedule import Scope
from braze.plan.steps import dependencies_of
from braze.runtime.executable.thunks import CopyThunk, sequences
from braze.runtime.target import H100


def planned(function, arguments, target=H100, **tuning):
    return make_plan(
        optimise(imported(function, arguments), target, Options()), scheduler_for(target, Tuning(**tuning))
    )


def kernels_of(function, arguments, target=H100, **tuning):
    plan = planned(function, arguments, target, **tuning)
    types = (tuple(value.type for value in values) for values in (plan.graph.parameters, plan.graph.results))
    assignment = Assignment(Module("planned", plan.graph, *types), plan)
    pack_constants(assignment.constants, 10_000)
    pack_arena(assignment.temporaries, 10_001)
    emitter = ThunkEmitter(target)
    emitter.emit(assignment.actions)
    return [kernel for _, kernel in emitter.kernels]


def run_as_if_large(function, arguments, device):
    """Each item takes several elements, as it does when there are more than enough for every multiprocessor."""
    executable = compiled(function, arguments, replace(device.target, cores=2), tuning=Tuning(busy_threads=1))
    return run(replace(executable, target=device.target), device, arguments)


@pytest.mark.parametrize("rows", [101, 102, 103])
def test_a_segment_sum_takes_rows_that_do_not_fill_a_vector(device, rows):
    ids = np.random.default_rng(0).integers(0, 300, rows, np.int32)
    arguments = [np.ones((rows, 16), np.float32), ids]
    (got,) = run_as_if_large(lambda x, ids: jax.ops.segment_sum(x, ids, 300), arguments, device)
    np.testing.assert_array_equal(got[:, 0], np.bincount(ids, minlength=300))


@pytest.mark.parametrize("update", [lambda at, x: at.subtract(x), lambda at, x: at.apply(lambda old: 2 * old + 1)])
def test_updates_that_do_not_commute_with_the_old_value_are_applied_one_by_one(device, update):
    def function(base, ids, x):
        return update(base.at[ids], x)

    arguments = [np.zeros(5000, np.int32), np.arange(400, dtype=np.int32) // 3, np.arange(400, dtype=np.int32)]
    np.testing.assert_array_equal(run_as_if_large(function, arguments, device)[0], jax.jit(function)(*arguments))


def with_prologue(arrays, others):
    return sum(arrays).sum() * sum(others)


def with_records(arrays, others, x):
    x = sum(arrays, x)
    return sum(others, x @ x)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (sum, [[shaped()] * 600]),
        (lambda arrays: sum([2 * array for array in arrays]), [[shaped()] * 600]),
        (lambda arrays: lax.fori_loop(0, 100, lambda _, xs: [x * 0.5 for x in xs], arrays), [[shaped()] * 300]),
        (with_prologue, [[shaped(16)] * 300, [shaped(256)] * 300]),
        (with_records, [[shaped()] * 300, [shaped()] * 300, shaped(4096, 2, 2)]),
    ],
)
def test_no_kernel_takes_more_than_four_kilobytes_of_parameters(function, arguments):
    kernels = kernels_of(function, arguments)
    assert max(len(kernel.written) + len(kernel.symbols) for kernel in kernels) <= 512


def test_warps_that_loop_alone_wait_for_their_shared_invariant_beforehand():
    def grow(x, weights):
        return lax.while_loop(lambda x: x.sum() < 100, lambda x: x + jnp.abs((weights * x).sum(1)) + 1, x)

    kernel = kernels_of(jax.vmap(grow, (0, None)), [shaped(1001, 32), shaped(32, 32)], loop_scope="warp")[-1]
    (loop,) = (instruction for instruction in kernel.body if isinstance(instruction.op, ir.While))
    whole_group = ir.Barrier(Scope.BLOCK)
    assert whole_group in [instruction.op for instruction in kernel.body]
    assert whole_group not in [instruction.op for instruction in ir.walk(loop.body)]


def test_stacking_many_arrays_takes_few_kernels(device):
    arrays = list(np.arange(600, dtype=np.float32).reshape(100, 6))
    assert len(planned(jnp.stack, [arrays]).steps) < 10
    np.testing.assert_array_equal(run(compiled(jnp.stack, [arrays], device.target), device, arrays)[0], arrays)


def test_complex_updates_that_collide_go_in_parallel_and_stay_whole(device):
    def function(base, ids, x):
        return base.at[ids].set(x)

    ids = np.random.default_rng(0).integers(0, 120, 2000, np.int32) * 2
    arguments = [np.zeros(200, np.complex64), ids, (np.arange(2000) * (1 - 1j)).astype(np.complex64)]
    assert not any(step.schedule.ordered for step in planned(function, arguments).steps)
    (got,) = run(compiled(function, arguments, device.target), device, arguments)
    np.testing.assert_array_equal(got.real, -got.imag)
    np.testing.assert_array_equal(ids[got.real[::2].astype(int)], np.arange(0, 200, 2))
    assert not got[1::2].any()


def copies_in(thunks):
    nested = [copy for thunk in thunks for inner in sequences(thunk) for copy in copies_in(inner)]
    return nested + [thunk for thunk in thunks if isinstance(thunk, CopyThunk)]


@pytest.mark.parametrize("scope", ["graph", None])
def test_a_branch_updates_a_carry_in_place(device, scope):
    def function(log, rows):
        def trip(i, log):
            return lax.cond(rows[i, 0] > 0, lambda log: log.at[i].add(rows[i] + log[i - 1]), lambda log: log, log)

        return lax.fori_loop(0, 20, trip, log)

    rng = np.random.default_rng(0)
    arguments = [rng.integers(-9, 9, shape, np.int32) for shape in ((300, 32), (20, 32))]
    executable = compiled(function, arguments, device.target, tuning=Tuning(loop_scope=scope))
    assert sum(copy.source.size == arguments[0].nbytes for copy in copies_in(executable.thunks)) <= 1  # the argument
    np.testing.assert_array_equal(run(executable, device, arguments)[0], jax.jit(function)(*arguments))


def test_a_small_team_is_not_left_to_copy_a_large_carry_on_every_trip():
    def function(now, before):
        return lax.fori_loop(0, 1000, lambda i, c: (c[0].at[i].add(c[1][i + 1]), c[0]), (now, before))

    steps = planned(function, [shaped(1 << 15, 32)] * 2).steps
    assert all(step.team.scope is Scope.GRID for step in steps if isinstance(step, TeamStep))


def normalised_together(arrays):
    flat, unravel = ravel_pytree(arrays)
    return unravel(flat / flat.max())


def test_the_users_of_a_concatenation_do_not_each_depend_on_every_piece():
    steps = planned(normalised_together, [[shaped(size) for size in range(2, 202)]]).steps
    assert sum(map(len, dependencies_of(steps).before.values())) < 3 * len(steps)


@pytest.mark.parametrize("most_pairs", [0, 1000])
def test_a_concatenation_is_whole_before_any_user_reads_it(device, most_pairs, monkeypatch):
    monkeypatch.setattr("braze.plan.steps.MOST_PAIRS", most_pairs)
    arrays = [np.arange(size, dtype=np.float32) for size in range(2, 18)]
    got = run(compiled(normalised_together, [arrays], device.target), device, arrays)
    np.testing.assert_array_equal(np.concatenate(got), np.concatenate(arrays) / 16)


def test_a_histogram_may_have_one_bin(device):
    arguments = [np.ones(1, np.int32), np.arange(9000, dtype=np.int32) % 3]
    (got,) = run(compiled(lambda x, at: x.at[at].add(at + 2), arguments, device.target), device, arguments)
    assert got.tolist() == [6001]


def test_a_histogram_of_floats_keeps_the_signs_of_zeros(device):
    places = np.arange(9000, dtype=np.int32) % 3
    arguments = [np.full(4, -0.0, np.float32), places, np.float32([0.0, -0.0, 1])[places]]
    (got,) = run(compiled(lambda x, at, u: x.at[at].add(u), arguments, device.target), device, arguments)
    assert got.tobytes() == np.float32([0.0, -0.0, 3000, -0.0]).tobytes()
