import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, run
from graphs import assert_identical, census
from jax import lax

from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.runtime.target import H100

INTEGERS = np.random.default_rng(0).integers(-(2**31), 2**31, (700, 3), np.int32)
FLOATS = np.where(np.arange(700)[:, None] == [[-1, 300, 650]], np.nan, INTEGERS).astype(np.float32)

ASSOCIATIVE = {
    "exclusive or": (lambda c, x: c ^ x, INTEGERS),
    "an exclusive or that cancels": (lambda c, x: jnp.where(x > 0, c, 3) ^ x ^ c, INTEGERS),
    "a polynomial hash": (lambda c, x: 31 * c + x, INTEGERS),
    "an affine step that uses its carry twice": (lambda c, x: x - c * x - (-c), INTEGERS.astype(np.uint8)),
    "the length of a run": (lambda c, x: jnp.where(x > 0, c + 1, 0), INTEGERS),
    "the last value that was valid": (lambda c, x: jnp.where(x > 1e9, x, c), FLOATS),
    "a maximum": (jnp.maximum, FLOATS),
    "a minimum that restarts": (lambda c, x: jnp.where(x > 2e9, x, jnp.minimum(c, jnp.abs(x))), FLOATS),
    "a conjunction": (lambda c, x: c & x, INTEGERS < 2.14e9),
}
SERIAL = {
    "a sum of floats": (lambda c, x: c + x, FLOATS),
    "a square": (lambda c, x: c * c + x, INTEGERS),
    "two families": (lambda c, x: (c + x) ^ 5, INTEGERS),
    "a choice by the carry": (lambda c, x: jnp.where(c > 0, c + x, x), INTEGERS),
    "a shuffle": (lambda c, x: c[::-1] + x, INTEGERS),
}


def loops_left(device, function, *arrays):
    wanted = [np.asarray(result) for result in jax.tree.leaves(jax.jit(function)(*arrays))]
    assert_identical(run(compiled(function, arrays, device.target), device, arrays), wanted)
    return census(optimise(imported(function, arrays), H100, Options()))["while"]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ASSOCIATIVE | SERIAL)
def test_only_an_exact_associative_step_becomes_a_scan(name, reverse, device):
    step, inputs = (ASSOCIATIVE | SERIAL)[name]

    def function(start, inputs):
        return lax.scan(lambda c, x: (step(c, x), (c, step(c, x))), start, inputs, reverse=reverse)

    assert loops_left(device, function, inputs[5], inputs) == (name in SERIAL)


def test_a_ufunc_accumulates_without_a_loop(device):
    assert loops_left(device, jnp.bitwise_xor.accumulate, INTEGERS[:, 0].copy()) == 0


def test_one_scan_may_feed_another(device):
    def deepest(steps):
        def step(state, x):
            depth = state[1] + jnp.sign(x)
            return (jnp.maximum(state[0], depth), depth, x), state[2]

        return lax.scan(step, (0, 0, 7), steps)

    assert loops_left(device, deepest, INTEGERS[:, 0].copy()) == 0
