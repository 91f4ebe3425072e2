"""Fields whose components are written one at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, normal, run, shaped
from graphs import assert_identical, census, numbers

from braze.ir.evaluate import evaluate
from braze.ir.verify import verify
from braze.passes import simplify
from braze.passes.updates import components
from braze.runtime.target import H100


def lorenz(q):
    rates = jnp.zeros_like(q).at[0].set(10 * (q[1] - q[0])).at[1].set(q[0] * (28 - q[2]) - q[1])
    return rates.at[2].set(q[0] * q[1] - 3 * q[2])


def streamed(f):
    for direction in range(len(f)):
        f = f.at[direction].set(jnp.roll(f[direction], direction - 1))
    return f


def flux(q):
    pressure = q[2] - q[1] * q[1]
    return (q * q[1]).at[1].add(pressure).at[2].add(pressure * q[1]) - q


@pytest.mark.parametrize("function", [lorenz, streamed, flux])
def test_a_field_takes_one_kernel(gpu, function):
    field = normal(3, 20_000)
    assert len(compiled(function, [shaped(3, 1 << 20)], H100).thunks) == 1
    np.testing.assert_allclose(
        run(compiled(function, [field], gpu.target), gpu, [field])[0], function(jnp.asarray(field)), atol=1e-4
    )


@pytest.mark.parametrize("function", [lorenz, flux])
def test_components_may_be_the_minor_axis(function):
    assert len(compiled(jax.vmap(function), [shaped(1 << 20, 3)], H100).thunks) == 1


def test_a_few_components_of_a_given_array_are_updated_in_place():
    graph = simplify(imported(lambda q: q.at[0].set(1).at[3].add(2), [shaped(9, 1 << 20)]))
    assert components.concatenate_components(graph) is graph


def random_updates(seed):
    """Boxes of a 3 by 2 matrix, between two long axes, are set or changed from what is there so far."""

    def function(x, y):
        rng = np.random.default_rng(seed)
        result = jnp.broadcast_to(y[:, :1, :1], x.shape) if rng.integers(2) else x
        cells = [(row, column) for row, column in itertools.product(range(3), range(2)) if rng.random() < 0.9]
        boxes = [*cells, (slice(1, 3), 0), (rng.integers(3), slice(None))]
        for box in (np.s_[:, boxes[index][0], boxes[index][1]] for index in rng.permutation(len(boxes))):
            read = result[:, rng.integers(3), rng.integers(2)] if rng.random() < 0.95 else result.max((1, 2))
            update = y[box] - read.reshape(len(x), *[1] * (y[box].ndim - 2), -1)
            result = getattr(result.at[box], rng.choice(["set", "add", "subtract", "max"]))(update)
        return result

    return function


def test_random_updates_keep_their_bits(monkeypatch):
    monkeypatch.setattr(components, "_SMALLEST_CELL", 1)
    arrays, without_scatters = [numbers(7, 3, 2, 11), numbers(7, 3, 2, 11, seed=1)], 0
    for seed in range(40):
        before = simplify(imported(random_updates(seed), arrays))
        after = simplify(components.concatenate_components(before))
        verify(after)
        assert_identical(evaluate(after, arrays), evaluate(before, arrays))
        without_scatters += not census(after)["scatter"]
    assert without_scatters >= 10
