"""Products of which only a part is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, run, shaped
from graphs import numbers

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.passes import simplify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.products.sampled import narrow_sampled_products
from braze.runtime.target import SIMULATED_H100

AT_ANY_SIZE = Tuning(smallest_sampled_product=0)
ORDER = 130
ARGUMENTS = numbers(2, ORDER, 7), numbers(7, ORDER), np.random.default_rng(0).integers(0, ORDER, (2, ORDER), np.int32)

CASES = {
    "last row": (lambda x, w, i: (x @ w + w[0])[:, -1], 2 * ORDER),
    "some columns": (lambda x, w, i: abs(x @ w).mT[:, 5:50:3], 2 * ORDER * 15),
    "chosen rows": (lambda x, w, i: (x @ w)[jnp.arange(2), i[:, 0]], 2 * ORDER),
    "window": (lambda x, w, i: jax.lax.dynamic_slice(x[0] @ w, i[0, :2], (20, 30)), 600),
    "labels": (lambda x, w, i: jnp.take_along_axis(x @ w, i[..., None], 2), 2 * ORDER),
    "diagonal": (lambda x, w, i: jnp.diag(x[0] @ w), ORDER),
    "trace": (lambda x, w, i: jnp.trace(x @ w, axis1=1, axis2=2), 2 * ORDER),
    "two products": (lambda x, w, i: ((x @ w) @ w.T)[:, 3], 2 * ORDER),
    "read whole too": (lambda x, w, i: ((y := x @ w)[:, 0], y.sum()), 2 * ORDER**2),
    "most of it": (lambda x, w, i: (x @ w)[:, 1:], 2 * ORDER**2),
    "broadcast first": (lambda x, w, i: (x[0] @ w + w[:2, None])[:, 0], ORDER**2),
}


@pytest.mark.parametrize("name", CASES)
def test_the_largest_product_that_remains(name):
    function, size = CASES[name]
    graph = narrow_sampled_products(simplify(imported(function, ARGUMENTS)), AT_ANY_SIZE, MemoryBudget())
    assert max(node.results[0].type.size for node in graph.nodes if isinstance(node.op, ops.Dot)) <= size


@pytest.mark.parametrize("name", CASES)
def test_results(device, name):
    function, _ = CASES[name]
    results = run(compiled(function, ARGUMENTS, device.target, tuning=AT_ANY_SIZE), device, ARGUMENTS)
    for got, wanted in zip(results, jax.tree.leaves(function(*ARGUMENTS)), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_product_stays_whole_if_the_positions_that_are_read_are_too_tangled():
    def function(x, w):
        y = jnp.tanh(x @ w)
        for rows, columns in (7, 30), (6, 35), (10, 21):
            y = y.reshape(rows, columns, -1).T
        return y.ravel()[:100]

    graph = simplify(imported(function, [numbers(300, 8), numbers(8, 770)]))
    assert narrow_sampled_products(graph, AT_ANY_SIZE, MemoryBudget()) is graph


def test_gathered_operands_keep_the_memory_rule():
    def blocks(x, w, rows, columns):
        return (x @ w)[rows[:, :, None], columns[:, None, :]]

    arguments = [shaped(4096, 4096)] * 2 + [shaped(8000, 32, dtype=np.int32)] * 2
    assert compiled(blocks, arguments, SIMULATED_H100).arena_bytes < 256 << 20
