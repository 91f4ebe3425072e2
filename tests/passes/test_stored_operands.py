"""Copies of invariant operands are made once, before a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, normal, run, shaped
from graphs import checked, counted_loop, numbers, traced

from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.passes import simplify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.stored_operands import hoist_stored_operands
from braze.runtime.target import H100


def barriers_in_loops(graph):
    bodies = [node.op.body for node in graph.all_nodes() if isinstance(node.op, ops.While)]
    return sum(isinstance(node.op, ops.Barrier) for body in bodies for node in body.nodes)


def nested(varies):
    def inner(_, x, weights):
        (copy,) = make(ops.Barrier(), movement.transpose(x if varies else weights, (1, 0)))
        return [build.apply(Fn.SUB, x, copy), weights]

    return lambda *operands: counted_loop(3, lambda _, *inside: counted_loop(4, inner, *inside), *operands)[0]


@pytest.mark.parametrize(("varies", "limit", "left"), [(False, np.inf, 0), (True, np.inf, 1), (False, 0, 1)])
def test_an_invariant_copy_leaves_every_loop_around_it(varies, limit, left):
    def hoisted(graph):
        return hoist_stored_operands(simplify(graph), MemoryBudget(limit))

    assert barriers_in_loops(checked(hoisted, nested(varies), numbers(5, 5), numbers(5, 5, seed=1))) == left


def test_a_huge_copy_stays():
    graph = simplify(traced(nested(False), *[shaped(10_000, 10_000)] * 2))
    assert hoist_stored_operands(graph, MemoryBudget()) is graph


def recurrent(x, weights):
    return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ weights), x)


def test_weights_are_transposed_for_tensor_cores_once():
    graph = optimise(imported(recurrent, [shaped(2048, 512), shaped(512, 512)]), H100, Options())
    assert any(isinstance(node.op, ops.Barrier) for node in graph.nodes) and not barriers_in_loops(graph)


def test_a_product_reads_the_hoisted_copy(gpu):
    arguments = normal(256, 130), normal(130, 130, spread=0.1)
    executable = compiled(recurrent, arguments, gpu.target, tuning=Tuning(tiled_products=True))
    np.testing.assert_allclose(run(executable, gpu, arguments)[0], jax.jit(recurrent)(*arguments), atol=2e-2)
