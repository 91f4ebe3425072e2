"""Scatters whose colliding updates are sorted, so that their results repeat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, run

from braze.cost.tuning import Tuning
from braze.devices.sim.device import DEFAULT_SEED, SimDevice
from braze.ir.types import BF16, F32
from braze.runtime.target import H100

DETERMINISTIC = Tuning(deterministic=True, run_chunk=12)


def uses_runs(executable):
    return any("runs" in kernel.entry for kernel in executable.kernels)


def windows(base, places, updates):
    numbers = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    return jax.lax.scatter_add(base, places[:, None], updates, numbers)


SCATTERS = {
    "rows": (lambda base, at, x: base.at[at].add(x), F32, (9, 8), (200,), (200, 8)),
    "columns": (lambda base, at, x: base.at[:, at].add(x), BF16, (3, 9), (150,), (3, 150)),
    "pairs": (lambda base, at, x: base.at[at[0], at[1]].add(x), F32, (300, 9), (2, 145), (145,)),
    "batched": (jax.vmap(lambda base, at, x: base.at[at].add(x)), F32, (3, 9, 2), (3, 70), (3, 70, 2)),
    "overlapping": (windows, F32, (12,), (40,), (40, 3)),
    "products": (lambda base, at, x: base.at[at].mul(jnp.sign(x + 0.5)), F32, (9,), (99,), (99,)),
    "the last is kept": (lambda base, at, x: base.at[at].set(x), F32, (9, 5), (160,), (160, 5)),
    "the base is read later": (lambda base, at, x: base.at[at].add(x) * base, F32, (9,), (80,), (80,)),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_sorted_updates_reach_their_places(gpu, name):
    function, dtype, base, places, updates = SCATTERS[name]
    rng = np.random.default_rng(0)
    base, updates = (rng.integers(-2, 3, shape).astype(dtype) for shape in (base, updates))
    places = rng.choice([-20, -1, 0, 2, 3, 3, 3, 3, 3, 7, 9], places).astype(np.int32)
    executable = compiled(function, (base, places, updates), gpu.target, tuning=DETERMINISTIC)
    assert uses_runs(executable)
    np.testing.assert_array_equal(
        run(executable, gpu, (base, places, updates))[0], jax.jit(function)(base, places, updates)
    )


def test_sums_repeat_and_are_accurate(gpu):
    rng = np.random.default_rng(1)
    arguments = rng.standard_normal((3000, 4), F32), rng.zipf(1.5, 3000).astype(np.int32)
    executable = compiled(lambda x, at: jax.ops.segment_sum(x, at, 400), arguments, gpu.target, tuning=DETERMINISTIC)
    wanted = np.zeros((401, 4))
    np.add.at(wanted, np.minimum(arguments[1], 400), arguments[0])
    results = []
    for seed in (2, 1, DEFAULT_SEED):
        if isinstance(gpu, SimDevice):
            gpu.set_seed(seed)
        results += run(executable, gpu, arguments)
    assert len({result.tobytes() for result in results}) == 1
    assert error(results[0], wanted[:400]) < 2e-7


def test_exact_updates_keep_their_atomics():
    def function(places, x):
        return jnp.zeros(9).at[places].max(x), jnp.bincount(places, length=9)

    arguments = np.zeros(5000, np.int32), np.zeros(5000, F32)
    plain, deterministic = (compiled(function, arguments, H100, tuning=each) for each in (Tuning(), DETERMINISTIC))
    assert plain.thunks == deterministic.thunks
