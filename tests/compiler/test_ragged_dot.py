"""`lax.ragged_dot` and its gradients, against JAX's own rule on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, normal, run, shaped
from jax import lax

from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F32, I32
from braze.jax_compat.plugin import register_capabilities
from braze.runtime.target import H100


@pytest.fixture(autouse=True)
def _lowering_rules():
    jax.devices()
    register_capabilities()


def with_gradients(x, w, sizes):
    out, back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return out, back(jnp.cos(out))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(300, [130, 0, 1, 169]), (300, [0, 128, 100, 0]), (300, [0, 0, 0, 0]), (300, [200, 200, 5, 5]), (5, [1, 0, 3, 1])],
)
def test_any_sizes(device, rows, sizes, dtype):
    arguments = normal(rows, 24, dtype=dtype, spread=0.2), normal(4, 24, 40, dtype=dtype), np.array(sizes, np.int32)
    with jax.numpy_rank_promotion("raise"):
        executable = compiled(with_gradients, arguments, device.target, tuning=Tuning(tiled_products=True))
    for got, wanted in zip(run(executable, device, arguments), in_float64(with_gradients, arguments), strict=True):
        assert error(got, wanted) < (1e-2 if dtype == BF16 else 2e-3)


def test_memory_is_in_proportion_to_the_rows():
    arguments = shaped(16384, 2048, dtype=BF16), shaped(64, 2048, 768, dtype=BF16), shaped(64, dtype=I32)
    assert compiled(with_gradients, arguments, H100).arena_bytes < 4 * 16384 * 2048 * 2
