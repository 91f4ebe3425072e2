from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.loops import random_loop_program
from fuzz.programs import assert_matches, random_program
from graphs import Log, census, numbers, only, traced, while_loop
from imported_programs import lowered
from jax import lax
from sliced_loops import run_sliced

from braze.compiler.options import Options
from braze.compiler.pipeline import optimise
from braze.frontend import read_module
from braze.ir import build, movement, ops
from braze.ir.evaluate import evaluate, evaluate_op
from braze.ir.expr import minimum
from braze.ir.functions import Fn
from braze.ir.graph import Graph, make
from braze.ir.indexing import axes
from braze.ir.types import I32, I64
from braze.ir.verify import verify
from braze.passes.library import LibraryOp
from braze.passes.replacement import contains
from braze.passes.rows import lower
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch import EachSlice, slicings
from braze.runtime.target import H100

MOST_SLICES_RUN = 140
LIMITS = np.array([3, 0, 9, 1, 0, 4, 2], np.int32)


def checked_loops(graph, arrays):
    """The slicings of each outermost loop. Those with few enough slices are run, and must match the whole loop."""
    found = []
    for node in graph.nodes:
        if isinstance(node.op, ops.While):
            ways = slicings(node.op, [operand.type for operand in node.operands])
            for way in ways:
                verify(way.graph)
            if small := [way for way in ways if way.count <= MOST_SLICES_RUN]:
                operands = evaluate(Graph(graph.parameters, node.operands), arrays)
                wanted = evaluate_op(node.op, operands)
                for way in small:
                    assert_matches(run_sliced(way, operands), wanted)
            found.append(ways)
    return found


def optimised(graph):
    return optimise(graph, H100, Options(generate_products=True))


def ways_of(function, *arrays):
    (ways,) = checked_loops(optimised(read_module(lowered(function, *arrays)).graph), arrays)
    return ways


def counts(function, *arrays):
    return [way.count for way in ways_of(function, *arrays)]


def best(function, *arrays):
    way = ways_of(function, *arrays)[0]
    return SimpleNamespace(count=way.count, graph=way.graph, carries=way.carries, ops=census(way.graph))


def repeated(step, trips=3):
    """A loop that is never unrolled, since the number of its trips is not a constant."""
    return lambda state, *others: lax.fori_loop(
        0, lax.optimization_barrier(jnp.int32(trips)), lambda i, state: step(state, *others), state
    )


def counting(step):
    """Each member of a batch takes its own number of steps."""

    def member(x, limit):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, step(*s)), (jnp.int32(0), x))[1]

    return jax.vmap(member)


def mix(x):
    return x + x.sum(-1, keepdims=True)


@pytest.mark.parametrize("axis", range(3))
def test_the_batch_axis_may_be_anywhere(axis):
    x = np.moveaxis(numbers(7, 5, 6), 0, axis)
    others = tuple(a for a in range(3) if a != axis)
    way = best(repeated(lambda x: x + x.max(others, keepdims=True)), x)
    assert way.count == 7
    assert [place and place.shape for place in way.carries] == [None, (*(5, 6)[:axis], 1, *(5, 6)[axis:])]


def test_the_batch_axis_may_be_a_factor_of_a_flat_carry():
    assert counts(repeated(lambda x: mix(x.reshape(7, 6)).reshape(-1)), numbers(42)) == [7]
    assert counts(repeated(lambda x: mix(x.reshape(6, 7).T).T.reshape(-1)), numbers(42)) == [7]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + jnp.roll(x, 1),
        lambda x: x + x[::-1],
        lambda x: jnp.pad(x, 1)[2:] + x,
        lambda x: (x[None] - x[:, None]).max(1),
        lambda x: x[jnp.abs(x).astype(jnp.int32) % 7],
        lambda x: x.at[jnp.abs(x).astype(jnp.int32) % 7].add(1),
        lambda x: x + x[0],
        jnp.sort,
    ],
)
def test_coupled_elements_are_not_sliced(step):
    assert counts(repeated(step), numbers(7)) == []


def test_a_stencil_is_sliced_only_across_its_rows():
    assert counts(repeated(lambda x: x + jnp.pad(x, ((0, 0), (1, 1)))[:, 2:]), numbers(5, 7)) == [5]


def test_a_square_carry_that_meets_its_transpose_is_not_sliced():
    assert counts(repeated(lambda x: x + x.T), numbers(7, 7)) == []


def test_independent_axes_are_offered_together_too():
    assert counts(repeated(lambda x: x + x.max(1, keepdims=True)), numbers(5, 6, 7)) == [35, 7, 5]
    limits = np.abs(numbers(5, 7, dtype=I32))
    ways = ways_of(jax.vmap(counting(lambda i, x: x + i)), numbers(5, 7, dtype=I32), limits)
    assert [(way.count, census(way.graph)["eachslice"]) for way in ways] == [(35, 1), (7, 1), (5, 1)]
    assert ways[0].carries[1].positions([np.asarray(8)]).item() == 8


def test_a_sum_along_one_axis_keeps_the_other_from_joining_it():
    assert counts(repeated(lambda x: x + x.sum(0)), numbers(7, 3)) == [7, 3]


def test_unrelated_carries_are_sliced_side_by_side():
    way = best(lambda *state: repeated(lambda s: (mix(s[0]), mix(s[1].T).T))(state), numbers(7, 5), numbers(6, 7))
    assert [place and place.shape for place in way.carries] == [None, (1, 5), (6, 1)]


@pytest.mark.parametrize(
    "value",
    [
        lambda row, column: row,
        lambda row, column: column * 7 - row + 2,
        lambda row, column: (row * 6 + column) // 4 + (row + 2) % 7,
        lambda row, column: minimum(row, column) * 2**31,
    ],
)
def test_an_iota_becomes_arithmetic_on_the_number_of_the_slice(value):
    def body(x):
        return build.apply(Fn.ADD, x, build.iota(x.shape, value(*axes(x.shape)), I64))

    x = numbers(7, 6, dtype=I64)
    (ways,) = checked_loops(traced(lambda x: counted(body, x), x), [x])
    assert [(way.count, census(way.graph)["gather"]) for way in ways] == [(42, 0), (7, 0), (6, 0)]


def test_a_slice_may_read_any_part_of_an_invariant():
    assert counts(repeated(lambda x, y: x * y[1:-1] + y[::-1][:7] + y[2:]), numbers(7), numbers(9)) == [7]


def test_small_reductions_across_slices_are_collectives():
    way = best(repeated(lambda x: mix(x) - x.max() + x[:, 0].argmax()), numbers(7, 5))
    assert (way.count, way.ops["allreduce"]) == (7, 2)
    assert counts(repeated(lambda x: mix(x) - x.max(0)), numbers(7, 4)) == [7]
    assert counts(repeated(lambda x: mix(x) - x.max(0)), numbers(7, 5)) == []


def test_inputs_of_one_reduction_must_be_sliced_alike():
    def step(x):
        def combine(left, right):
            first = (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] > right[1]))
            return jnp.where(first, left[0], right[0]), jnp.where(first, left[1], right[1])

        return x + sum(lax.reduce((x, x.T), (np.float32(-np.inf),) * 2, combine, (0, 1)))

    assert counts(repeated(step), numbers(7, 7)) == []


def test_slices_that_would_repeat_much_work_are_not_offered():
    def program(size):
        return lambda x, y: repeated(lambda s: (s[0] + s[1].max(), jnp.roll(s[1], 1)))((x, y[:size]))

    assert counts(program(50), numbers(7), numbers(5003)) == [7]
    assert 7 not in counts(program(5003), numbers(7), numbers(5003))


def test_a_vmapped_while_loop_runs_each_slice_alone():
    way = best(counting(lambda i, x: mix(x) % 7), numbers(7, 5), LIMITS)
    assert (way.count, way.ops["eachslice"], way.ops["allreduce"]) == (7, 1, 0)


def test_a_slice_alone_needs_no_selects():
    assert not best(counting(lambda i, x: mix(x)), numbers(7, 5), LIMITS // 2).ops["select"]


def test_a_limit_that_is_computed_before_the_loop_is_recognised():
    def member(x, n):
        return lax.while_loop(lambda x: x < n * n + 1, lambda x: x + 2, x)

    assert best(jax.vmap(member), numbers(7, dtype=I32), LIMITS).ops["eachslice"] == 1


def test_nested_loops_run_alone():
    def outer(i, x):
        return lax.while_loop(lambda x: x.sum() < 4 * i, lambda x: x + 1, x) - 2

    way = best(counting(outer), numbers(7, 5), LIMITS)
    assert (way.ops["eachslice"], way.ops["while"]) == (2, 0)


@pytest.mark.parametrize(
    ("step", "alone"),
    [
        (lambda going, x: jnp.where(going, x + 1, x), True),
        (lambda going, x: x + going, True),
        (lambda going, x: jnp.where(~going, x, x + 2), True),
        (lambda going, x: x + 1, False),
        (lambda going, x: jnp.where(x < 6, x + 1, x), False),
        (lambda going, x: jnp.where(going | (x == 4), x + 1, x), False),
        (lambda going, x: jnp.where(going, x + 1 + (x.max() > 3), x), False),
    ],
)
@pytest.mark.parametrize("condition", [lambda going: going.any(), lambda going: ~(~going).all()])
def test_slices_run_alone_only_if_finished_ones_stand_still(condition, step, alone):
    def program(x):
        return lax.while_loop(lambda x: condition(x < 3), lambda x: step(x < 3, x), x)

    way = best(program, np.arange(-2, 5, dtype=np.int32))
    assert (way.ops["eachslice"], bool(way.ops["allreduce"])) == (alone, not alone)


def test_a_loop_that_ends_with_its_first_slice_stays_in_lockstep():
    def program(x):
        return lax.while_loop(lambda x: (x < 9).all(), lambda x: jnp.where(x < 9, x + 1, x), x)

    assert best(program, numbers(7)).ops["allreduce"] == 1


def test_a_shared_counter_keeps_the_slices_in_lockstep():
    def program(x):
        return lax.while_loop(lambda s: (s[1] < 3).any(), lambda s: (s[0] + 1, s[1] + (s[1] < 3)), (0, x))

    way = best(program, numbers(7, dtype=I32))
    assert way.ops["allreduce"] == 1 and way.carries[0] is None


@pytest.mark.parametrize(
    "write",
    [
        lambda log, rows, at, going: log.at[rows, jnp.where(going, at, 99)].set(at, mode="drop"),
        lambda log, rows, at, going: log.at[rows, at].set(jnp.where(going, at, log[rows, at])),
    ],
)
def test_writes_that_finished_slices_skip_let_them_run_alone(write):
    def program(log, limits):
        def step(state):
            at, log = state
            return at + (at < limits), write(log, jnp.arange(7, dtype=jnp.int32), at, at < limits)

        return lax.while_loop(lambda s: (s[0] < limits).any(), step, (jnp.zeros(7, jnp.int32), log))

    assert best(program, numbers(7, 12, dtype=I32), LIMITS).ops["eachslice"] == 1


def test_a_vmapped_branch_updates_a_large_carry_in_place():
    def member(x, log):
        def step(i, log):
            return lax.cond(x > i, lambda log: log.at[i].set(x), lambda log: log, log)

        return lax.fori_loop(0, 4, step, log)

    way = best(jax.vmap(member), numbers(7), numbers(7, 300))
    body = only(way.graph, ops.While).op.body
    assert [node.op.name for node in body.nodes if node.results[0].type.size == 300] == ["parameter", "scatter"]


def test_scanned_inputs_and_stacked_outputs_stay_where_they_lie():
    way = best(lambda x, xs: lax.scan(lambda x, row: (mix(x * row) % 5, x), x, xs), numbers(7, 5), numbers(9, 7, 5))
    assert [place and place.shape for place in way.carries] == [None, (1, 5), (9, 1, 5)]
    assert only(way.graph, ops.Gather).operands[0].shape == (9, 7, 5)
    assert only(way.graph, ops.Scatter).operands[1].type.size == 5


def test_a_small_piece_of_an_invariant_is_taken_before_the_loop():
    way = best(repeated(lambda x, y: mix(x * y)), numbers(7, 5), numbers(7, 5, seed=1))
    assert only(way.graph, ops.Gather) in way.graph.nodes
    way = best(repeated(lambda x, y: x + (x[:, :1] * y).max(1, keepdims=True)), numbers(7, 5), numbers(7, 500))
    assert only(way.graph, ops.Gather) not in way.graph.nodes


def test_an_inner_loop_reads_a_large_input_without_a_copy():
    def member(x, blocks):
        def outer(x, block):
            return lax.scan(lambda x, row: (mix(x + row) % 5, None), x, block)[0], None

        return lax.scan(outer, x, blocks)[0]

    way = best(jax.vmap(member), numbers(5, 30), numbers(5, 2, 9, 30))
    assert way.count == 5 and way.ops["while"] == 2
    assert only(way.graph, ops.Gather).results[0].type.size == 30


def test_a_branch_on_a_shared_index_is_sliced():
    def program(x, y):
        branches = [lambda x, y: (mix(x), y), lambda x, y: (y, x), lambda x, y: (jnp.ones_like(x), y)]
        return lax.fori_loop(0, 5, lambda i, state: lax.switch((i + 2) % 3, branches, *state), (x, y))

    way = best(program, numbers(7, 5), numbers(7, 5, seed=1))
    assert (way.count, way.ops["case"]) == (7, 1)


def test_barriers_do_not_hide_an_axis():
    assert counts(repeated(lambda x: mix(lax.optimization_barrier(x))), numbers(7, 5)) == [7]


def test_random_numbers_and_products_are_sliced_by_chain():
    def chain(w, seed, data):
        def step(w, key):
            w = w + 0.1 * jnp.tanh(data @ w) @ data + jax.random.uniform(key, w.shape, w.dtype)
            return w, w

        return lax.scan(step, w, jax.random.split(jax.random.key(seed), 3))[1]

    arrays = numbers(5, 6), np.arange(5, dtype=np.uint32), numbers(11, 6) / 8
    assert counts(jax.vmap(chain, (0, 0, None)), *arrays) == [5]


def counted(body, x):
    def condition(i, x):
        return build.apply(Fn.LT, i, 2)

    return while_loop(condition, lambda i, x: [build.apply(Fn.ADD, i, 1), body(x)], [build.constant(0, I32), x])[1]


def test_one_graph_may_be_sliced_in_two_ways():
    x = numbers(5, 5)
    double = ops.Case((traced(lambda x: build.apply(Fn.ADD, x, x), x),))

    def body(x):
        for _ in range(2):
            x = movement.transpose(make(double, build.constant(0, I32), x)[0], (1, 0))
        return x

    (ways,) = checked_loops(traced(lambda x: counted(body, x), x), [x])
    assert [way.count for way in ways] == [25, 5, 5]


def test_a_loop_with_an_effect_is_not_sliced():
    def body(x):
        make(Log("step"), x)
        return x

    assert checked_loops(traced(lambda x: counted(body, x), numbers(5)), []) == [[]]


def test_a_long_body_needs_no_recursion():
    def body(x):
        for _ in range(3000):
            x = build.apply(Fn.NEG, x)
        return x

    (ways,) = checked_loops(traced(lambda x: counted(body, x), numbers(999)), [])
    assert [way.count for way in ways] == [999]


def test_random_programs(monkeypatch):
    monkeypatch.setattr(lower, "_deserves_kernel", lambda *_: False)  # NumPy cannot evaluate a tiled scan or sort
    programs = ((optimised(graph), arrays) for graph, arrays in (random_program(seed, 200) for seed in range(250)))
    evaluable = (each for each in programs if not contains(each[0], LibraryOp | RowOp))
    loops = [ways for graph, arrays in evaluable for ways in checked_loops(graph, arrays)]
    assert sum(map(bool, loops)) >= 15


def test_random_batched_loops():
    programs = map(random_loop_program, range(26))
    loops = [ways for graph, arrays in programs for ways in checked_loops(optimised(graph), arrays)]
    assert sum(map(bool, loops)) >= 15
    assert any(isinstance(node.op, EachSlice) for ways in loops for way in ways for node in way.graph.nodes)
