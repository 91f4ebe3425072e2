"""Chains of reshapes and transposes whose index arithmetic doubles at each link compile in bounded time and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, run
from jax import lax

CARDS = np.arange(52, dtype=np.int32)


def riffled(x, between=lambda x: x, times=20):
    for _ in range(times):
        x = between(x.reshape(2, -1).T.reshape(x.shape))
    return x


CHAINS = {
    "alone": riffled,
    "of an iota": lambda x: x + riffled(jnp.arange(52)),
    "with arithmetic": lambda x: riffled(x, lambda x: x + 1),
    "with bitcasts": lambda x: riffled(x.astype(np.float32), lambda x: x.view("i4" if x.dtype == "f4" else "f4")),
    "as the indices of a gather": lambda x: x.at[riffled(x.astype(np.uint32))].get(mode="promise_in_bounds"),
    "as the indices of a scatter": lambda x: x.at[riffled(x)].add(x),
    "before a variance": lambda x: jnp.var(riffled(jnp.outer(jnp.ones(2050), x), jnp.negative), 0) > 200,
    "before a product": lambda x: riffled(jnp.outer(x % 3, x % 2) * 1.0, lambda x: x * 2) @ jnp.eye(52),
    "in a loop": lambda x: lax.fori_loop(0, 3, lambda _, x: riffled(x), x),
    "of the inputs of a scan": lambda x: lax.scan(lambda c, row: (c * 3 + riffled(row), None), x, jnp.outer(x, x))[0],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_riffles_gives_the_right_order(name, device):
    (got,) = run(compiled(CHAINS[name], [CARDS], device.target), device, [CARDS])
    np.testing.assert_array_equal(got, jax.disable_jit()(CHAINS[name])(jnp.asarray(CARDS)))
