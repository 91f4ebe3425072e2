"""A long variance takes one pass, and stays as accurate as two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, in_float64, run
from rewritten_programs import check_error

from braze.ir import ops
from braze.ir.evaluate import evaluate
from braze.ir.types import BF16, F32
from braze.passes import simplify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.reductions.variance import one_pass_variance


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def grouped(x):
    return x.reshape(2, -1, 2, 3).var((1, 3))


SPELLINGS = {
    "var": (lambda x: x.var((0, 1)), (50, 60, 3)),
    "std of rows": (lambda x: x.std(1, ddof=1), (2, 20011)),
    "everything": (jnp.var, (130, 131)),
    "by hand": (lambda x: (abs(x.sum(0) / len(x) - x) ** 2).sum(0), (3000, 2)),
    "a power": (lambda x: ((x - x.mean(0, keepdims=True)) ** 2.0).mean(0), (3000, 2)),
    "transposed": (lambda x: jnp.square(x.T - x.mean(0)[:, None]).T.sum(0), (3000, 2)),
    "groups": (grouped, (2, 80, 80, 6)),
    "computed": (lambda x: jnp.tanh(x).var(0), (3000, 2)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    function, shape = SPELLINGS[name]
    arguments = [(normal(*shape) + 3).astype(F32)]
    before = simplify(imported(function, arguments))
    after = one_pass_variance(before, MemoryBudget())
    assert after is not before
    np.testing.assert_allclose(evaluate(after, arguments)[0], evaluate(before, arguments)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.var(1), (4, 4096)),
        (lambda x: ((x - x[0]) ** 2).sum(0), (3000, 2)),
        (lambda x: ((x - x.mean(1, keepdims=True)) ** 2).sum(0), (3000, 8)),
    ],
)
def test_other_sums_stay(function, shape):
    graph = simplify(imported(function, [np.zeros(shape, F32)]))
    assert one_pass_variance(graph, MemoryBudget()) is graph


ROWS, COLUMNS = 4000, 192


def with_outliers(rows):
    x = normal(ROWS, COLUMNS)
    x[rows, np.arange(COLUMNS)] = 1e4 * (1 + normal(COLUMNS) ** 2)
    return x


HARD = {
    "plain": lambda: normal(ROWS, COLUMNS),
    "a huge mean": lambda: 1e5 + normal(ROWS, COLUMNS),
    "an outlier first": lambda: with_outliers(0),
    "an outlier anywhere": lambda: with_outliers(np.arange(COLUMNS)),
    "outliers in the samples": lambda: with_outliers(np.array([[21], [21 + 43]])),
    "a drift": lambda: normal(ROWS, COLUMNS) + np.arange(ROWS)[:, None],
    "a period": lambda: normal(ROWS, COLUMNS) + 1e3 * (np.arange(ROWS)[:, None] % 40 == 20),
    "nearly overflowing": lambda: 2.75e17 * normal(ROWS, COLUMNS),
}


def variance(x):
    return x.astype(F32).var(0)


@pytest.mark.parametrize(("name", "dtype"), [*((name, F32) for name in HARD), ("plain", BF16)], ids=str)
def test_error(device, name, dtype):
    x = HARD[name]().astype(dtype)
    check_error(device, variance, [x], [x.astype(np.float64).var(0)])


def normalised_gradient(x, cotangent):
    return jax.vjp(lambda x: (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5), x)[1](cotangent)


def test_the_gradient_reuses_the_sums():
    def reductions(graph):
        return sum(isinstance(node.op, ops.Reduce) and node.operands[0].shape == (ROWS, 2) for node in graph.nodes)

    before = simplify(imported(normalised_gradient, [np.zeros((ROWS, 2), F32)] * 2))
    after = one_pass_variance(before, MemoryBudget())
    assert reductions(after) == reductions(before)  # one more forwards, and one fewer backwards


@pytest.mark.parametrize("name", ["plain", "a huge mean", "an outlier anywhere"])
def test_error_of_the_gradient(device, name):
    arguments = HARD[name]().astype(F32), normal(COLUMNS, ROWS).T.astype(F32, order="C")
    check_error(device, normalised_gradient, arguments, in_float64(normalised_gradient, arguments))


def test_special_values(device):
    x = np.full((ROWS, 5), 7, F32)
    x[20, 1:4], x[::2, 4] = (np.nan, np.inf, 1e30), -1e25
    (found,) = run(compiled(variance, [x], device.target), device, [x])
    np.testing.assert_array_equal(found, [0, np.nan, np.nan, np.inf, np.inf])


def test_a_sum_that_overflows_only_around_the_pivot_is_taken_again(device):
    x = np.zeros((ROWS, 1), F32)
    x[21::43] = 1e18  # at every sample
    check_error(device, variance, [x], [x.astype(np.float64).var(0)])


def test_an_infinite_gradient_of_a_variance_gives_nan(device):
    def gradient(x, cotangent):
        found, pullback = jax.vjp(variance, x)
        return pullback(cotangent)[0], found

    arguments = normal(ROWS, 8).astype(F32), np.full(8, np.inf, F32)
    assert np.isnan(gradient(*arguments)[0]).all()
    assert np.isnan(run(compiled(gradient, arguments, device.target), device, arguments)[0]).all()
