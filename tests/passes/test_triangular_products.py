import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import lowered, run, sample

from braze.frontend import read_module
from braze.ir import ops
from braze.ir.evaluate import evaluate
from braze.ir.verify import verify
from braze.passes import simplify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.products import triangular

PROGRAMS = {
    "left": (lambda a, b: jnp.tril(a) @ b, 0.6),
    "right": (lambda a, b: a @ jnp.triu(b, 1).mT, 0.6),
    "result": (lambda a, b: jnp.tril(2 * (a @ b).mT, -1), 0.6),
    "all three": (lambda a, b: jnp.tril(jnp.tril(a).mT @ jnp.tril(b)), 0.3),
    "band": (lambda a, b: (jnp.triu(jnp.tril(a, 2), -2) - jnp.eye(30)) @ b, 0.4),
    "result that is also used whole": (lambda a, b: jnp.tril(a @ b) + (a @ b).sum(), 1),
    "dense": (lambda a, b: (jnp.tril(a) + 1) @ b, 1),
}


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    for name, value in {"_ALIGNMENT": 2, "_LEAST_SIDE": 8, "_LEAST_SAVED": {True: 4, False: 4}}.items():
        monkeypatch.setattr(triangular, name, value)


def operands(batch):
    a, b = (np.round(3 * sample((*batch, 30, 30), np.float64, seed)) for seed in range(2))
    a[..., 20, 3], a[..., 4, 25], b[..., 27, 2], b[..., 1, 17] = np.inf, np.nan, -np.inf, np.nan
    return a, b


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_zeros_and_masked_results_are_left_out_but_no_nan_is_lost(name, batch):
    (function, share), arguments = PROGRAMS[name], operands(batch)
    graph = simplify(read_module(lowered(function, *arguments)).graph)
    cut = triangular.cut_triangular_products(graph, MemoryBudget())
    verify(cut)
    products = [node for node in cut.nodes if isinstance(node.op, ops.Dot)]
    work = sum(node.operands[0].type.size * node.operands[1].shape[2] for node in products)
    assert work <= share * 30 * arguments[0].size and (share < 1 or cut is graph)
    np.testing.assert_array_equal(evaluate(cut, arguments), evaluate(graph, arguments))


def test_panels_on_a_device(device):
    source = lowered(PROGRAMS["all three"][0], *operands(()))
    np.testing.assert_array_equal(run(source, *operands(()), device=device), run(source, *operands(())))
