"""Updates of a large carry that are made after a run of iterations, and the bounds on iterations that allow it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, normal, run, shaped
from graphs import assert_identical

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.evaluate import evaluate
from braze.ir.verify import verify
from braze.passes import simplify
from braze.passes.iteration_bounds import most_iterations
from braze.passes.memory_budget import MemoryBudget
from braze.passes.updates import deferred

BATCH, WIDTH = 3, 40
ARRAYS = normal(BATCH, WIDTH), normal(WIDTH, WIDTH, spread=0.3), normal(BATCH, WIDTH, WIDTH)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(deferred, "_SMALLEST_CARRY", 0)


def outer(u, v):
    return u[:, :, None] * v[:, None, :]


UPDATES = {
    "product": lambda total, u, v: total + jnp.einsum("bi,bj->bij", u, v),
    "decay": lambda total, u, v: 0.9 * total - outer(u, v),
    "guarded": lambda total, u, v: jnp.where(u[:, :1, None] > 0, total + outer(u, u), total),
    "extreme": lambda total, u, v: jnp.minimum(total, u[:, :, None] + v[:, None, :]),
}


def counted(count):
    return lambda step, state, _: jax.lax.fori_loop(0, count, lambda _, state: step(state), state)


def clamped(step, state, count):
    return jax.lax.fori_loop(0, jnp.minimum(count, 7), lambda _, state: step(state), state)


def unbounded(step, state, count):
    return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)


def counted_down(step, state, count):
    """It undoes a loop that may stop early, as a gradient does."""
    done = jax.lax.while_loop(lambda c: (c[0] < 6) & (c[1] > 0), lambda c: (c[0] + 1, c[1] - 1), (0, count))[0]
    return jax.lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, step(c[1])), (done, state))[1]


def accumulating(loop, update, advance=lambda x, weights, total: jnp.tanh(x @ weights)):
    def program(x, weights, total, count):
        def step(state):
            y = advance(state[0], weights, state[1])
            return y, update(state[1], state[0], y)

        return loop(step, (x, total), count)

    return program


def graphs(program, arguments, limit=math.inf):
    before = simplify(imported(program, arguments))
    after = deferred.defer_updates(before, MemoryBudget(limit))
    verify(after)
    return before, after


def passes_in_innermost_loops(graph):
    bodies = [node.op.body for node in graph.all_nodes() if isinstance(node.op, ops.While)]
    innermost = [body for body in bodies if not any(isinstance(node.op, ops.While) for node in body.nodes)]
    return sum(
        len(result.shape) == 3 and result.shape[1] == result.shape[2] for body in innermost for result in body.results
    )


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("loop", [counted(5), counted(32), counted(37), clamped, counted_down])
def test_no_bit_changes(at_any_size, loop, update):
    before, after = graphs(accumulating(loop, UPDATES[update]), (*ARRAYS, np.int32(0)))
    assert (passes_in_innermost_loops(before), passes_in_innermost_loops(after)) == (1, 0)
    for count in -1, 0, 1, 6, 7, 20:
        assert_identical(evaluate(after, [*ARRAYS, np.int32(count)]), evaluate(before, [*ARRAYS, np.int32(count)]))


@pytest.mark.parametrize("scope", ["graph", "warp", "block"])
@pytest.mark.parametrize("loop", [counted(19), counted_down])
def test_deferred_updates_on_a_gpu(at_any_size, gpu, loop, scope):
    program, arguments = accumulating(loop, UPDATES["product"]), (*ARRAYS, np.int32(4))
    got = run(compiled(program, arguments, gpu.target, tuning=Tuning(loop_scope=scope)), gpu, arguments)
    for found, wanted in zip(got, jax.jit(program)(*arguments), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)


LARGE = shaped(1024, 128), shaped(128, 128), shaped(1024, 128, 128), np.int32(0)


def test_a_matrix_for_each_member_leaves_the_loop():
    assert passes_in_innermost_loops(graphs(accumulating(counted_down, UPDATES["product"]), LARGE)[1]) == 0


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        pytest.param(accumulating(unbounded, UPDATES["product"]), math.inf, id="unbounded"),
        pytest.param(accumulating(clamped, UPDATES["product"], lambda x, w, t: x @ w + t[:, 0]), math.inf, id="read"),
        pytest.param(accumulating(clamped, UPDATES["product"], lambda x, w, t: jnp.sin(x)), math.inf, id="uncoupled"),
        pytest.param(accumulating(clamped, UPDATES["product"]), 0, id="no memory to spare"),
    ],
)
def test_other_loops_stay(program, limit):
    before, after = graphs(program, LARGE, limit)
    assert after is before


@pytest.mark.parametrize(("loop", "bounds"), [(counted_down, [6, 6]), (clamped, [7]), (unbounded, [2**31 - 1])])
def test_bounds_on_iterations(loop, bounds):
    graph = simplify(imported(lambda x, count: loop(jnp.sin, x, count), (shaped(4), np.int32(0))))
    assert list(most_iterations(graph).values()) == bounds
