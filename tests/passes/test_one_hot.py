"""Products with a one-hot matrix, as gathers and scatters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, library_thunks, normal, run, shaped
from graphs import numbers

from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F32
from braze.runtime.target import SIMULATED_H100

AT_ANY_SIZE = Tuning(fewest_classes=2, smallest_one_hot=0)
EXTENTS = {"b": 2, "r": 70, "k": 9, "c": 12}
SPELLINGS = ["brk,kc->brc", "brk,bck->bcr", "brk,brc->kc", "brk,bcr->bck"]


def product(spelling, classes, dtype=F32):
    return lambda indices, table: jnp.einsum(spelling, jax.nn.one_hot(indices, classes, dtype=dtype), table)


def table_shape(spelling, extents):
    return [extents[axis] for axis in spelling.partition("->")[0].split(",")[1]]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_results_with_stray_indices_infinities_and_nan(device, spelling, dtype):
    rng, function = np.random.default_rng(0), product(spelling, EXTENTS["k"], dtype)
    indices = rng.integers(-2, EXTENTS["k"] + 2, (EXTENTS["b"], EXTENTS["r"]), np.int32)
    table = numbers(*table_shape(spelling, EXTENTS), dtype=dtype)
    table.flat[rng.choice(table.size, 5)] = np.inf, np.inf, -np.inf, np.nan, np.inf
    (got,) = run(compiled(function, (indices, table), device.target, tuning=AT_ANY_SIZE), device, (indices, table))
    wanted = np.asarray(function(indices, table), F32)
    assert np.isnan(wanted).any() and np.isfinite(wanted).any()
    np.testing.assert_array_equal(got.astype(F32), wanted)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_matrix_is_not_stored(spelling):
    extents = {"b": 2, "r": 4096, "k": 5000, "c": 64}
    arguments = shaped(2, 4096, dtype=np.int32), shaped(*table_shape(spelling, extents))
    executable = compiled(product(spelling, 5000), arguments, SIMULATED_H100)
    assert executable.arena_bytes < 8 << 20
    assert not any("dot" in kernel.entry for kernel in executable.kernels)


DIAGONAL = {
    "left": lambda d, x: jnp.diag(d) @ x[0],
    "right": lambda d, x: x @ jnp.diag(d),
    "batch": lambda d, x: jax.vmap(jnp.diag)(d * x[:, 0]) @ x,
}


@pytest.mark.parametrize("name", DIAGONAL)
def test_a_diagonal_matrix_scales(device, name):
    d, x = numbers(40), numbers(3, 40, 40)
    d[3], x[0, 7, 9], x[2, 5, 5] = np.inf, -np.inf, np.nan
    executable = compiled(DIAGONAL[name], (d, x), device.target, tuning=AT_ANY_SIZE)
    assert not any("dot" in kernel.entry for kernel in executable.kernels)
    assert not library_thunks(executable.thunks, object)
    np.testing.assert_array_equal(run(executable, device, (d, x))[0], DIAGONAL[name](d, x))


def test_long_sums_stay_accurate(device):
    arguments = np.arange(60_000, dtype=np.int32)[None] % 2, normal(1, 60_000, 4, mean=3)
    function = product("brk,brc->kc", 2)
    (got,) = run(compiled(function, arguments, device.target, tuning=AT_ANY_SIZE), device, arguments)
    assert error(got, in_float64(function, arguments)[0]) < 2e-7


def test_wide_sums_keep_the_memory_rule():
    arguments = shaped(1, 256, dtype=np.int32), shaped(1, 256, 4096, dtype=BF16)
    assert compiled(product("brk,brc->kc", 1 << 17, BF16), arguments, SIMULATED_H100).arena_bytes < 256 << 20
