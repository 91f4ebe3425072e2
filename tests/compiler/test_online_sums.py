"""A logsumexp over pairs computes each pair once, and stays as accurate as two passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, in_float64, normal, run, shaped
from rewritten_programs import check_error

from braze.passes.reductions import online_sums
from braze.runtime.target import SIMULATED_H100


def logits(x, y, bias):
    return bias - ((x[:, None] - y) ** 2).sum(-1)


def soft_nearest(*arguments):
    return jax.nn.logsumexp(logits(*arguments), 1)


def denominators(*arguments):
    found = logits(*arguments)
    return jnp.exp(found - found.max(1, keepdims=True)).sum(1)


@pytest.fixture
def few_pairs(monkeypatch):
    monkeypatch.setattr(online_sums, "_FEWEST_PAIRS", 1)


def is_rewritten(function, arguments):
    texts = [repr(compiled(function, arguments, SIMULATED_H100, algorithm_rewrites=on).thunks) for on in (True, False)]
    return texts[0] != texts[1]


@pytest.mark.parametrize("function", [soft_nearest, denominators])
@pytest.mark.parametrize("spread", [0.01, 0.5, 100])
def test_the_error_rule(device, few_pairs, function, spread):
    arguments = normal(96, 3, spread=spread), normal(1029, 3, spread=spread), np.linspace(0, spread, 1029, dtype="f")
    assert is_rewritten(function, arguments)
    check_error(device, function, arguments, in_float64(function, arguments))


@pytest.mark.parametrize("function", [soft_nearest, denominators])
def test_infinities_and_nan(device, few_pairs, function):
    bias = np.zeros((6, 1029), np.float32)
    bias[0], bias[1, 7], bias[2, 1028], bias[3, :-1], bias[4, 500] = -np.inf, np.inf, np.nan, -np.inf, 3e38
    arguments = normal(2, 3), normal(1029, 3), bias
    mapped = jax.vmap(function, (None, None, 0))
    (found,) = run(compiled(mapped, arguments, device.target), device, arguments)
    np.testing.assert_allclose(found, mapped(*arguments), rtol=1e-5)


def test_the_pairs_are_not_stored():
    arguments = shaped(9000, 5), shaped(20001, 5), shaped(20001)
    assert is_rewritten(soft_nearest, arguments)
    assert len(compiled(soft_nearest, arguments, SIMULATED_H100).thunks) == 1
