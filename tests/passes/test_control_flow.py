import numpy as np
import pytest
from graphs import Log, all_nodes, census, checked, counted_loop, numbers, only, traced, while_loop

from braze.ir import build, evaluate, movement, ops
from braze.ir.build import apply, constant
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.types import BF16, F32, I8, I32
from braze.ir.verify import verify
from braze.passes import expand, precision, simplify
from braze.passes.effects.checks import join_checks


def mixed(x):
    """Work that keeps a loop from being unrolled."""
    return apply(Fn.SUB, x, build.reduce(Fn.MAX, x, range(len(x.shape))))


def test_only_what_changes_and_is_needed_is_carried():
    def program(x, y, z):
        def body(_, x, invariant, dead, unused, scale):
            x = apply(Fn.MUL, apply(Fn.ADD, mixed(x), invariant), scale)
            return [x, invariant, apply(Fn.EXP, dead), unused, scale]

        return counted_loop(5, body, x, y, z, z, build.full((6,), 2, F32))[:2]

    graph = checked(simplify, program, numbers(6), numbers(6, seed=1), numbers(3))
    loop = only(graph, ops.While)
    assert (loop.op.trip_count, len(loop.results), len(loop.operands)) == (5, 2, 3)
    assert graph.results[1] is graph.parameters[1] and "exp" not in census(graph)


def test_rotated_carries_stay():
    graph = checked(simplify, lambda *x: counted_loop(4, lambda _, a, b, c: [b, c, mixed(a)], *x)[0], *numbers(3, 5))
    assert len(only(graph, ops.While).results) == 4


def test_a_broadcast_enters_a_loop_as_its_source():
    def program(x, row):
        wide = movement.broadcast(row, x.shape, [1])
        return counted_loop(3, lambda _, x, y: [apply(Fn.ADD, mixed(x), y), y], x, wide)[0]

    assert only(checked(simplify, program, numbers(4, 5), numbers(5)), ops.While).operands[-1].shape == (5,)


@pytest.mark.parametrize(
    ("start", "step", "limit", "fn", "trips"),
    [(0, 1, 7, Fn.LT, 7), (2, 3, 11, Fn.LT, 3), (2, 3, 11, Fn.LE, 4), (9, -2, 0, Fn.LT, 5), (0, 100, 120, Fn.LT, None)],
)
def test_trip_counts(start, step, limit, fn, trips):
    def program(x):
        def condition(i, _):
            return apply(fn, i, limit) if step > 0 else apply(fn, limit, i)

        return while_loop(condition, lambda i, x: [apply(Fn.ADD, i, step), mixed(x)], [constant(start, I8), x])

    assert only(checked(simplify, program, numbers(3)), ops.While).op.trip_count == trips


@pytest.mark.parametrize("trips", [0, 1])
def test_loops_of_no_trip_or_one_vanish(trips):
    assert "while" not in census(
        checked(simplify, lambda x: counted_loop(trips, lambda _, x: [mixed(x)], x), numbers(3))
    )


@pytest.mark.parametrize(("trips", "loops"), [(5, 0), (500, 1)])
def test_only_short_pointwise_loops_are_unrolled(trips, loops):
    def program(x):
        return counted_loop(trips, lambda i, x: [apply(Fn.XOR, apply(Fn.MUL, x, 3), i)], x)

    assert census(checked(simplify, program, numbers(2000, dtype=I32)))["while"] == loops


def test_a_counter_is_known_not_to_be_negative():
    def program(x, limit):
        def body(i, total, x, _):
            index = build.select(apply(Fn.LT, i, 0), apply(Fn.ADD, i, 8), i)
            return [apply(Fn.ADD, i, 1), apply(Fn.ADD, total, movement.dynamic_slice(x, [index], (1,)))]

        carries = [constant(0, I32), build.full((1,), 0, F32)]
        return while_loop(lambda i, *rest: apply(Fn.LT, i, rest[-1]), body, carries, [x, limit])

    assert "select" not in census(checked(simplify, program, numbers(8), np.int32(6)))


def test_invariant_work_is_hoisted_unless_it_grows():
    def program(x, weights, row):
        def body(_, x, weights, row):
            outer = apply(Fn.ADD, movement.broadcast(row, x.shape, [0]), movement.broadcast(row, x.shape, [1]))
            least = build.reduce(Fn.MIN, weights, [0, 1])
            terms = apply(Fn.SUB, apply(Fn.MAX, x, build.convert(weights, F32)), outer)
            return [apply(Fn.MUL, terms, build.convert(least, F32)), weights, row]

        return counted_loop(2, body, x, weights, row)[0]

    graph = checked(simplify, program, numbers(200, 200), numbers(200, 200, dtype=BF16), numbers(200))
    inside = census(only(graph, ops.While).op.body)
    assert "reduce" not in inside and inside["convert"] == 2 and inside["add"] == 2


def test_a_product_is_not_computed_both_inside_and_outside():
    """Its copy inside would become part of a fused multiply-add, and exceed the maximum taken outside."""

    def program(x, row):
        def body(_, x, row):
            outer = apply(Fn.MUL, movement.broadcast(row, x.shape, [0]), movement.broadcast(row, x.shape, [1]))
            return [apply(Fn.MAX, x, apply(Fn.SUB, outer, build.reduce(Fn.MAX, outer, [0, 1]))), row]

        return counted_loop(2, body, x, row)[0]

    row = np.linspace(1, 1e9, 200, dtype=F32)
    assert "fma" not in census(checked(lambda g: precision(simplify(g)), program, numbers(200, 200), row))


def test_a_result_that_only_fed_a_dead_carry_goes():
    def program(x):
        a, b = counted_loop(3, lambda _, a, b: [mixed(a), apply(Fn.EXP, b)], x, x)
        return counted_loop(3, lambda _, a, b: [mixed(a), mixed(b)], a, b)[0]

    assert "exp" not in census(checked(simplify, program, numbers(4)))


def case(index, x, y):
    branches = [lambda x, y: [apply(Fn.NEG, x), x, apply(Fn.EXP, y)], lambda x, y: [apply(Fn.ABS, x), x, y]]
    return make(ops.Case(tuple(traced(branch, x, y) for branch in branches)), index, x, y)[:2]


@pytest.mark.parametrize("index", [-1, 0, 1, 2])
def test_a_known_branch_is_inlined(index):
    assert "case" not in census(checked(simplify, lambda x: case(constant(index, I32), x, x), numbers(3)))


def test_a_case_takes_and_returns_only_what_it_must():
    node = only(checked(simplify, case, np.int32(0), numbers(3), numbers(2)), ops.Case)
    assert (len(node.operands), len(node.results)) == (2, 1)


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_effects_are_kept_once_each_and_in_order(trips):
    def logging(label):
        return lambda x: make(Log(label), apply(Fn.MUL, apply(Fn.MUL, x, x), 1))

    def program(index, x):
        logging("first")(x)
        counted_loop(trips, lambda _, x, y: [mixed(x), y, *logging("body")(x), *logging("invariant")(y)], x, x)
        make(ops.Case((traced(logging("taken"), x), traced(logging("not taken"), x))), constant(0, I32), x)
        make(ops.Case((traced(logging("maybe"), x), traced(lambda _: [], x))), index, x)
        return logging("first")(x)

    graph = precision(expand(simplify(traced(program, np.int32(0), numbers(3)))))
    verify(graph)
    looped = ["body", "invariant"] if trips else []
    labels = [node.op.label for node in all_nodes(graph) if isinstance(node.op, Log)]
    assert labels == ["first", *looped, "taken", "maybe", "first"]


@pytest.mark.parametrize("indices", [(0, 1, 0), (0, 0, 0), (-1, 1, 7), (0, 1, 1)], ids=str)
def test_checks_in_a_row_share_one_test(indices, monkeypatch):
    def program(x, *indices):
        for number, index in enumerate(indices):
            ways = [traced(lambda _: [], x), traced(lambda x, label=str(number): make(Log(label), x), x)]
            make(ops.Case(tuple(ways[:: -1 if number == 1 else 1])), index, x)
        return [x]

    def logged(graph):
        labels = []
        monkeypatch.setitem(evaluate._EVALUATORS, Log, lambda op, _: labels.append(op.label) or [])
        evaluate.evaluate(graph, arguments)
        return labels

    arguments = [numbers(3), *map(np.int32, indices)]
    joined = join_checks(graph := traced(program, *arguments))
    verify(joined)
    assert len(joined.effects) == 1 and logged(joined) == logged(graph)


def test_a_condition_with_an_effect_keeps_its_loop():
    def program(x):
        return while_loop(lambda x: [*make(Log("asked"), x), constant(False)], lambda x: mixed(x), [x])

    loop = only(simplify(traced(program, numbers(3))), ops.While)
    assert loop.op.trip_count is None and loop.op.condition.effects
