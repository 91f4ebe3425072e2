"""Attention runs as accurately as it was written, however it is spelt and whatever its inputs."""

from functools import partial

import attention_programs as programs
import jax.numpy as jnp
import numpy as np
import pytest
from attention_programs import SPELLINGS, causal, inputs, nn, plain, training, with_gradients
from compiled_functions import compiled, error, imported, in_float64, run
from imported_programs import sample

from braze.cost.tuning import Tuning
from braze.ir.evaluate import evaluate
from braze.ir.types import BF16, F16, F32

FUSED = Tuning(tiled_products=True)


def check(device, function, arguments):
    """The error against float64 is at most twice that of the program as written, and NaNs are where it has them."""
    executable = compiled(function, arguments, device.target, tuning=FUSED)
    results = run(executable, device, arguments)
    written = evaluate(imported(function, arguments), arguments)
    for index, (got, before, wanted) in enumerate(zip(results, written, in_float64(function, arguments), strict=True)):
        finite = np.isfinite(before.astype(F32))
        assert (np.isfinite(got.astype(F32)) == finite).all(), f"result {index}"
        got, before, wanted = (each[finite & np.isfinite(wanted)] for each in (got, before, wanted))
        assert error(got, wanted) <= 2 * error(before, wanted) + 1e-6, f"result {index}"
    assert [r.tobytes() for r in run(executable, device, arguments)] == [r.tobytes() for r in results]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_and_its_gradient(gpu, name):
    check(gpu, *training(name))


def with_large_logits(size):
    """Their standard deviation is 1.2 times the square of `size`."""
    return with_gradients(partial(plain, adjust=causal), 3), (sample(programs.SHAPE, BF16, 3), *inputs(size=size))


@pytest.mark.parametrize("size", [3, 10, 100])
def test_large_logits(gpu, size):
    check(gpu, *with_large_logits(size))


def retrieving(dtype=BF16, key_heads=2, features=64):
    """A cotangent and the arguments of `nn`, with which each query gives its own key a probability near 0.99."""
    shape = (2, 72, 2, features)
    _, key, value = inputs(F32, 72, key_heads, shape)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    query = np.broadcast_to(key, shape) * features**0.5 * 9.5
    return tuple(each.astype(dtype) for each in (sample(shape, F32, 3), query, key, value))


RETRIEVALS = {
    "plain": (nn, retrieving()),
    "float16, causal": (partial(nn, is_causal=True), retrieving(F16)),
    "grouped": (nn, retrieving(key_heads=1)),
    "wide": (nn, retrieving(features=192)),
    "biased": (partial(nn, bias=sample((1, 2, 72, 72), BF16)), retrieving()),
    "blind rows": (partial(nn, mask=np.tri(72, dtype=bool) & (np.arange(72) >= [[[[0]]], [[[5]]]])), retrieving()),
}


@pytest.mark.parametrize("name", RETRIEVALS)
def test_heads_that_retrieve_one_key(gpu, name):
    function, arguments = RETRIEVALS[name]
    check(gpu, with_gradients(function, 3), arguments)


LONG = (1, 160, 2, 16)
PADDED = np.arange(160) >= 20


def with_offsets(q, k, v, w):
    return q, k + 2 * sample((2, 16), seed=4), v + 2 * sample((2, 16), seed=5), w


def with_few_sharp_rows(q, k, v, w):
    q[:, :4], w[:, 4:] = 2.5 * k[:, :4], 0
    return q, k, v + 3, w


def with_a_key_of_minus_infinity(q, k, v, w):
    k[0, 150, 0, 0] = -np.inf
    return np.abs(q), k, v, w


def with_a_nan_in_the_last_value(q, k, v, w):
    v[0, -1, 0, 0] = np.nan
    return q, k, v, w


def unchanged(*arrays):
    return arrays


HAZARDS = {
    "keys and values with a mean": (lambda s: s, with_offsets),
    "a gradient on a few sharp rows": (lambda s: s, with_few_sharp_rows),
    "rows of minus infinity": (lambda s: jnp.where(PADDED, causal(s, -np.inf), -np.inf), unchanged),
    "scores lower than the mask": (lambda s: causal(s, -1e9) + jnp.where(PADDED, 0, np.finfo(F32).min), unchanged),
    "rows with no open key": (lambda s: jnp.where(PADDED & np.tri(160, dtype=bool), s, -1e30), unchanged),
    "a mild mask": (partial(causal, fill=-10.0), unchanged),
    "a key of minus infinity": (lambda s: jnp.where(sample((160, 160)) > 0, s, -1e9), with_a_key_of_minus_infinity),
    "a hidden NaN": (causal, with_a_nan_in_the_last_value),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hard_inputs(gpu, name):
    adjust, change = HAZARDS[name]
    *arguments, cotangent = (each.astype(BF16) for each in change(*(sample(LONG, F32, seed) for seed in range(4))))
    check(gpu, with_gradients(partial(plain, adjust=adjust), 3), (cotangent, *arguments))


def test_values_near_the_largest_number(gpu):
    q, k, _ = inputs(shape=LONG, keys=160, key_heads=2)
    check(gpu, plain, (q, k, np.full(LONG, 1e37, BF16)))
