"""A stage added as docs/extending.md says: it gets producers, consumers and a place in loops from the rest."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from fuzz.forced_plans import module_of
from graphs import numbers, traced

import braze
from braze.codegen.stages import tiled
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.compiler import Options, compile_module, graph_passes, plain_passes
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.indexing import axes, axis_variables
from braze.passes.replacement import find_nodes, replace_nodes
from braze.passes.rows.ops import RowOp
from braze.runtime.call import call
from braze.runtime.executable.thunks import KernelThunk, leaves

SHAPE = 5, 64


@dataclass(frozen=True)
class ReverseRows(RowOp):
    """Reverses the rows of a matrix, with a block for each row and a thread for each element."""

    takes_consumers = is_nestable = True

    def result_types(self, operands):
        return tuple(operands)

    def launch(self, operands):
        return operands[0]


class ReverseKernel(RowKernel):
    def __init__(self, step, site, op):
        super().__init__(step, site)
        layout = Layout(dict(zip(axis_variables(step.node.operands[0].shape), (self.block, self.thread))))
        own, everyone = self.elements(step.node.operands, layout), self.builder.mask([])
        self.store_results(self.builder.exchange(own, everyone, self.thread, self.threads - 1 - self.thread), layout)


def reverses_rows(node):
    if not isinstance(node.op, ops.View) or node.operands[0].shape != SHAPE or node.results[0].shape != SHAPE:
        return False
    row, column = axes(SHAPE)
    return node.op.map.position == (row + 1) * SHAPE[1] - 1 - column


def lower_reversals(graph, setting):
    found = find_nodes(graph, reverses_rows) if setting.target.is_gpu else {}
    return replace_nodes(graph, found, lambda node, _, new: make(ReverseRows(), *new.of(node.operands)))


@pytest.fixture(autouse=True)
def new_stage(monkeypatch):
    for module, table in ((graph_passes, "PASSES"), (plain_passes, "PLAIN_PASSES")):
        passes = list(getattr(module, table))
        passes.insert(passes.index(plain_passes.EXPAND), plain_passes.Pass("reversals", lower_reversals))
        monkeypatch.setattr(module, table, passes)
    monkeypatch.setitem(tiled.EMITTERS, ReverseRows, ReverseKernel)


def step(x):
    return build.apply(Fn.ADD, movement.reverse(build.apply(Fn.NEG, x), [1]), 3)


@pytest.mark.parametrize("iterations", [1, 1001])
def test_a_new_stage_shares_one_kernel_with_its_neighbours(gpu, iterations):
    x = numbers(*SHAPE)
    graph = traced(lambda x: build.counted_loop(iterations, lambda _, x: [step(x)], x), x)
    executable = compile_module(module_of(graph), gpu.target, Options())
    (kernel,) = [thunk.spec.name for thunk in leaves(executable.thunks) if isinstance(thunk, KernelThunk)]
    assert ("loop_block" if iterations > 1 else "reverse_rows") in kernel
    (got,) = call(gpu.load(executable), gpu, [x])
    np.testing.assert_array_equal(got, 3 - x[:, ::-1])


def test_explain_does_not_take_a_new_stage_for_a_kernel_of_the_users():
    x = jax.ShapeDtypeStruct(SHAPE, np.float32)
    first, _ = braze.explain(lambda x: x[:, ::-1].sum(0), x, target="sim").steps
    assert [stop.reason for stop in first.stops] == ["a stage with its own tiling leaves its results in memory"]
