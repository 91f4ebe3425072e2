"""A stage added as docs/extending.md says: it gets producers, consumers and a place in loops from the rest."""

from dataclasses import dataclass

import numpy as np
import pytest
from fuzz.forced_plans import module_of
from graphs import numbers, traced

from braze.codegen.stages import tiled
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.compiler import Options, compile_module
from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.indexing import axis_variables
from braze.passes.rows.ops import RowOp
from braze.runtime.call import call
from braze.runtime.executable.thunks import KernelThunk, leaves


@dataclass(frozen=True)
class SwapPairs(RowOp):
    """Exchanges neighbouring elements in rows of 32, with a block for each row."""

    takes_consumers = is_nestable = True

    def result_types(self, operands):
        return tuple(operands)

    def launch(self, operands):
        return operands[0][0], 32


class SwapKernel(RowKernel):
    def __init__(self, step, site, op):
        super().__init__(step, site)
        layout = Layout(dict(zip(axis_variables(step.node.operands[0].shape), (self.block, self.thread))))
        (own,) = self.elements(step.node.operands, layout)
        self.store_results([self.builder.shuffle(own, 1)], layout)


def step(x):
    return build.apply(Fn.ADD, *make(SwapPairs(), build.apply(Fn.NEG, x)), 3)


@pytest.mark.parametrize("iterations", [1, 21])
def test_a_new_stage_shares_one_kernel_with_its_neighbours(gpu, monkeypatch, iterations):
    monkeypatch.setitem(tiled.EMITTERS, SwapPairs, SwapKernel)
    x = numbers(5, 32)
    graph = traced(lambda x: build.counted_loop(iterations, lambda _, x: [step(x)], x), x)
    executable = compile_module(module_of(graph), gpu.target, Options())
    assert sum(isinstance(thunk, KernelThunk) for thunk in leaves(executable.thunks)) == 1
    (got,) = call(gpu.load(executable), gpu, [x])
    np.testing.assert_array_equal(got, 3 - x.reshape(5, 16, 2)[..., ::-1].reshape(5, 32))
