import numpy as np
import pytest
from graphs import Log, census, checked, counted_loop, numbers, traced

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.build import apply
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.types import I32
from braze.passes import simplify
from braze.passes.counted_loops.unroll import unroll_short_loops
from braze.passes.memory_budget import MemoryBudget
from braze.runtime.target import H100


def unrolled(graph, limit=np.inf):
    return unroll_short_loops(simplify(graph), H100, Tuning(), MemoryBudget(limit))


def stages(count, finish, choose=lambda counter, x: apply(Fn.REM, counter, 4)):
    formulas = [lambda x: apply(Fn.NEG, x), lambda x: apply(Fn.ADD, x, 1), lambda x: movement.transpose(x, (1, 0))]

    def step(counter, x):
        case = ops.Case(tuple(traced(formula, x) for formula in formulas))
        return [finish(make(case, choose(counter, x), x)[0])]

    return lambda x: counted_loop(count, step, x)


def logged(x):
    make(Log("stage"), x)
    return x


def squared(x):
    matrix = movement.reshape(x, (1, *x.shape))
    return apply(Fn.REM, movement.reshape(make(ops.Dot(x.dtype), matrix, matrix)[0], x.shape), 5)


def test_stages_around_a_library_product_lose_their_branches():
    counts = census(checked(unrolled, stages(6, squared), numbers(384, 384)))
    assert (counts["while"], counts["case"], counts["dot"]) == (0, 0, 6)


def test_each_effect_still_happens_once_an_iteration():
    counts = census(unrolled(traced(stages(5, logged), numbers(4, 4))))
    assert (counts["while"], counts["case"], counts["log"]) == (0, 0, 5)


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        pytest.param(stages(100, logged), np.inf, id="long"),
        pytest.param(stages(5, squared), np.inf, id="may be one kernel"),
        pytest.param(
            stages(5, logged, lambda _, x: build.convert(build.reduce(Fn.ADD, x, [0, 1]), I32)), np.inf, id="data"
        ),
        pytest.param(stages(5, logged), 0, id="no memory to spare"),
    ],
)
def test_other_loops_stay(program, limit):
    assert census(unrolled(traced(program, numbers(4, 4)), limit))["while"] == 1
