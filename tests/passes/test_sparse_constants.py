"""Products with a constant matrix that is mostly zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, library_thunks, normal, run, shaped
from graphs import numbers

from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F32
from braze.runtime.target import H100

AT_ANY_SIZE = Tuning(smallest_sparse_product=0)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("spelling", ["mk,kab->mab", "km,akb->amb", "mk,abk->bma"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1, ::-1], jnp.transpose], ids=["as is", "reversed", "T"])
def test_results_with_infinities_and_nan(device, spelling, view, dtype):
    rng = np.random.default_rng(0)
    matrix = (rng.integers(-2, 3, (9, 9)) * (rng.random((9, 9)) < 0.3)).astype(dtype)
    table = numbers(9, 9, 9, dtype=dtype)
    table.flat[rng.choice(table.size, 24)] = [np.inf, np.inf, -np.inf, np.nan] * 6

    def function(table):
        return jnp.einsum(spelling, matrix, view(table))

    executable = compiled(function, [table], device.target, tuning=AT_ANY_SIZE)
    wanted = np.asarray(function(table), F32)
    assert np.isnan(wanted).any() and np.isinf(wanted).any() and np.isfinite(wanted).any()
    np.testing.assert_array_equal(run(executable, device, [table])[0].astype(F32), wanted)


def resized(shape, method):
    def function(image):
        result, pullback = jax.vjp(lambda image: jax.image.resize(image, shape, method), image)
        return result, pullback(result)

    return function


@pytest.mark.parametrize(("shape", "method"), [((2, 24, 15, 3), "bilinear"), ((2, 5, 4, 3), "lanczos3")])
def test_resizing_and_its_gradient(device, shape, method):
    function, arguments = resized(shape, method), [normal(2, 12, 10, 3)]
    found = run(compiled(function, arguments, device.target, tuning=AT_ANY_SIZE), device, arguments)
    assert max(map(error, found, in_float64(function, arguments))) < 1e-6


def test_only_a_sparse_matrix_leaves_the_library():
    assert not library_thunks(
        compiled(resized((8, 256, 256, 16), "cubic"), [shaped(8, 128, 128, 16)], H100).thunks, object
    )
    dense = compiled(lambda x: jnp.matmul(x, jnp.tri(512), precision="highest"), [shaped(4096, 512)], H100)
    assert library_thunks(dense.thunks, object)
