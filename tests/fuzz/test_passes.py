import numpy as np
import pytest
from graphs import census

from braze.ir.evaluate import evaluate
from braze.ir.types import BF16, F32
from braze.ir.verify import verify
from braze.passes import expand, precision, simplify
from braze.passes.counted_loops.optimise import optimise_counted_loops
from braze.passes.memory_budget import MemoryBudget
from fuzz.programs import assert_matches, random_program

SEEDS_A_TEST = 40


def lighten(graph):
    return optimise_counted_loops(graph, MemoryBudget(), {})


@pytest.mark.parametrize("first", range(0, 10 * SEEDS_A_TEST, SEEDS_A_TEST))
def test_each_pass_keeps_the_results(first):
    for seed in range(first, first + SEEDS_A_TEST):
        graph, arrays = random_program(seed)
        wanted = evaluate(graph, arrays)
        for transform in simplify, lighten, expand, precision:
            print("seed", seed, transform.__name__)
            graph = transform(graph)
            verify(graph)
            assert_matches(evaluate(graph, arrays), wanted)
        assert not census(graph).keys() & {"scan", "sort"}


def test_a_seed_gives_one_program():
    (graph, arrays), (again, same_arrays) = random_program(7), random_program(7)
    assert graph == again and [array.tobytes() for array in arrays] == [array.tobytes() for array in same_arrays]


def test_programs_hold_every_operation_even_when_simplified():
    found = {name for seed in range(150) for name in census(simplify(random_program(seed)[0]))}
    assert found >= {"iota", "view", "gather", "scatter", "concatenate", "reduce", "scan", "sort", "dot"}
    assert found >= {"while", "case", "barrier"}


@pytest.mark.parametrize(
    ("got", "wanted"),
    [
        (np.float32(2**20 + 1), np.float32(2**20)),
        (np.float32(0.501), np.float32(0.5)),
        (np.ones(2, F32), np.ones(2, BF16)),
    ],
)
def test_the_comparison_is_sharp(got, wanted):
    with pytest.raises(AssertionError):
        assert_matches([got], [np.asarray(wanted)])
