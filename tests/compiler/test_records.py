"""Batches of tiny matrices, each of which one item takes whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, run

from braze.cost.tuning import Tuning


def rotate_and_project(rotation, points, camera):
    seen = jnp.einsum("ij,bj->bi", camera, jnp.einsum("bij,bj->bi", rotation, points))
    return seen / jnp.linalg.norm(seen, axis=-1, keepdims=True), (seen * points).sum(-1)


CHAINS = {
    "covariance": (lambda a, p: a @ p @ a.mT + p, [(131, 6, 6), (131, 6, 6)]),
    "two batch axes": (lambda a, b: jnp.tanh(a @ b) @ a, [(7, 19, 3, 5), (7, 19, 5, 3)]),
    "vmap": (jax.vmap(lambda a, x: (a @ x, jnp.trace(a @ a))), [(200, 4, 4), (200, 4)]),
    "two records an item": (lambda x, w: x @ w, [(301, 15), (15, 13)]),
    "a shared matrix": (rotate_and_project, [(150, 3, 3), (150, 3), (3, 3)]),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2e-2)])
def test_a_chain_of_tiny_products_is_one_kernel(gpu, name, dtype, tolerance):
    function, shapes = CHAINS[name]
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    executable = compiled(function, arguments, gpu.target, tuning=Tuning(fewest_records=100, small_domain=0))
    assert len(executable.thunks) == 1
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < tolerance


@pytest.mark.parametrize("count", [131, 132])
def test_items_past_the_last_record_read_within_a_shared_operand(gpu, count):
    def function(shared, a, b):
        return [(shared[:, :, None] * each.T).sum(1).T for each in (a, b)]

    arguments = [np.arange(size * 5, dtype=np.float32).reshape(size, 5) for size in (1, count, count)]
    tuning = Tuning(fewest_records=100, smallest_ragged_domain=0, small_domain=0)
    executable = compiled(function, arguments, gpu.target, tuning=tuning)
    assert any("records" in kernel.entry for kernel in executable.kernels)
    np.testing.assert_array_equal(run(executable, gpu, arguments), function(*arguments))
