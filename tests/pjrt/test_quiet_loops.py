"""Loops that call the host in a branch give the same results and calls when the other iterations are one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from jax.experimental import io_callback
from pjrt_support import jax_device

STATE = np.arange(37 * 11, dtype=np.int32).reshape(37, 11) % 9


def stir(x):
    return (jnp.roll(x, 1, -1) * 3 + x.sum(-1, keepdims=True)) % 101


def answered(note, x, period, trips):
    """The second branch depends on the answer to the first."""

    def ask(n):
        return io_callback(note, n, n, ordered=True)

    def body(i, x):
        first = lax.cond(i % period == period - 1, ask, lambda n: n + 1, i)
        return stir(x) + lax.cond(first % 7 != 0, lambda n: n * 2, ask, first)

    return lax.fori_loop(0, trips, body, x)


def reported(note, x, period, _):
    def step(x, i):
        x = stir(x)
        lax.cond(i % period == 0, lambda: jax.debug.callback(note, x.sum(), ordered=True), lambda: None)
        return x, x[:, 0]

    return lax.scan(step, x, jnp.arange(12))


def corrected(note, x, period, _):
    """The answer comes late in the iteration, and is both carried and stacked."""

    def step(x, i):
        old, x = x, stir(stir(x))
        total = lax.cond(i % period == 0, lambda n: io_callback(note, n, n, ordered=True), lambda n: n, x.sum())
        return (x + total + old) % 101, (total, x[:, 0] + total)

    return lax.scan(step, x, jnp.arange(12))


def outcome(function, device, *arguments):
    calls = []

    def note(number):
        calls.append(int(number))
        return np.int32(3 * int(number) + len(calls))

    arguments = jax.device_put(arguments, device)
    compiled = jax.jit(lambda *given: function(note, *given)).lower(*arguments).compile()
    results = jax.device_get(jax.tree.leaves(compiled(*arguments)))
    jax.effects_barrier()
    return results, calls, compiled.as_text()


@pytest.mark.parametrize(("period", "trips"), [(1, 4), (2, 1), (5, 0), (5, 20), (100, 16)])
@pytest.mark.parametrize("function", [answered, reported, corrected])
def test_results_and_calls_are_those_of_the_plain_loop(gpu, function, period, trips):
    results, calls, text = outcome(function, jax_device(gpu), STATE, period, trips)
    wanted, wanted_calls, _ = outcome(function, jax.devices("cpu")[0], STATE, period, trips)
    assert "braze_loop" in text
    assert calls == wanted_calls
    for pair in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_check_raises_only_in_an_iteration_that_runs(gpu):
    def refuse(i):
        raise ValueError(f"no {i}")

    @jax.jit
    def counted(x, trips):
        def body(i, x):
            return stir(x) + lax.cond(i >= 6, lambda: jax.pure_callback(refuse, i, i), lambda: i)

        return lax.fori_loop(0, trips, body, x)

    x = jax.device_put(STATE, jax_device(gpu))
    np.testing.assert_array_equal(counted(x, 6), counted(jax.device_put(STATE, jax.devices("cpu")[0]), 6))
    with pytest.raises(JaxRuntimeError, match="no 6"):
        counted(x, 9).block_until_ready()
