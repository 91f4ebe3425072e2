import numpy as np
import pytest
from fuzz.programs import assert_matches
from graphs import Log, census, counted_loop, numbers, only, traced, while_loop

from braze.cost.machine import Machine
from braze.ir import build, movement, ops
from braze.ir import evaluate as evaluation
from braze.ir.build import apply
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.types import BF16, F32, I32
from braze.ir.verify import verify
from braze.passes import simplify
from braze.passes.counted_loops.optimise import optimise_counted_loops
from braze.passes.counted_loops.sums import wider_types
from braze.passes.library import LibraryOp
from braze.passes.memory_budget import MemoryBudget
from braze.passes.products.lower import lower_products
from braze.runtime.target import H100

TRIPS = 5
either_way = pytest.mark.parametrize("backwards", [False, True])


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    """Makes it show when an undefined element is read."""
    monkeypatch.setitem(
        evaluation._EVALUATORS, ops.Undefined, lambda op, _: [np.full(op.type.shape, 77, op.type.dtype)]
    )


def lightened(function, *examples):
    graph = optimise_counted_loops(simplify(traced(function, *examples)), MemoryBudget(), wider_types(H100))
    verify(graph)
    return graph


def checked(function, *arrays):
    graph = lightened(function, *arrays)
    assert_matches(evaluation.evaluate(graph, arrays), evaluation.evaluate(traced(function, *arrays), arrays))
    return graph


def body_of(graph):
    """The body of the first loop. Any other adds up terms that have left it."""
    return next(node for node in graph.nodes if isinstance(node.op, ops.While)).op.body


def shaped(*shape):
    """An example that takes no memory."""
    return np.broadcast_to(np.float32(0), shape)


def matmul(left, right):
    (product,) = make(ops.Dot(left.dtype), *[movement.reshape(side, (1, *side.shape)) for side in (left, right)])
    return movement.reshape(product, product.shape[1:])


def flipped(matrix):
    return movement.transpose(matrix, (1, 0))


def stepped(state, x):
    """Keeps numbers small, and cannot be unrolled."""
    return apply(Fn.REM, apply(Fn.ADD, movement.slice_axis(state, 0, range(state.shape[0])[::-1]), x), 5)


def scan(step, carries, inputs, invariants=(), outputs=(), backwards=False):
    """`step` takes the carries, a row of each input and the invariants, and gives carries, then rows of outputs."""
    trips, count = (*inputs, *outputs)[0].shape[0], len(carries)

    def body(counter, *values):
        index = apply(Fn.SUB, trips - 1, counter) if backwards else counter
        stacks, fixed = values[count : count + len(outputs)], values[count + len(outputs) :]

        def starts(whole):
            return [index] + [build.constant(0, I32)] * (len(whole.shape) - 1)

        rows = [movement.dynamic_slice(x, starts(x), (1, *x.shape[1:])) for x in fixed[: len(inputs)]]
        found = step(*values[:count], *[movement.reshape(x, x.shape[1:]) for x in rows], *fixed[len(inputs) :])
        rows = [movement.reshape(row, (1, *row.shape)) for row in found[count:]]
        stacks = [movement.dynamic_update_slice(s, row, starts(s)) for s, row in zip(stacks, rows, strict=True)]
        return [*found[:count], *stacks, *fixed]

    return counted_loop(trips, body, *carries, *outputs, *inputs, *invariants)[: count + len(outputs)]


def ones(*shape):
    return build.full(shape, 1, F32)


def sorted_rows(x):
    return make(ops.Sort(1, traced(lambda a, b: apply(Fn.LT, a, b), *[np.float32(0)] * 2)), x)[0]


COSTLY = {
    "rows times a matrix": lambda x, w: matmul(x, w),
    "a matrix times columns": lambda x, w: matmul(w, x),
    "rows times rows": lambda x, w: matmul(x, flipped(x)),
    "product and bias": lambda x, w: apply(Fn.ADD, matmul(apply(Fn.ABS, x), w), w),
    "sum": lambda x, w: movement.broadcast(build.reduce(Fn.ADD, movement.concatenate([x, w], 1), [1]), x.shape, [0]),
    "sort": lambda x, w: sorted_rows(x),
    "scan": lambda x, w: make(ops.Scan(0, build.combiner(Fn.ADD, F32)), x)[0],
}


def costly_ops(graph):
    return census(graph).keys() & {"dot", "reduce", "sort", "scan"}


@either_way
@pytest.mark.parametrize("width", [6, 32])
@pytest.mark.parametrize("work", COSTLY)
def test_costly_work_on_scanned_inputs_moves_before_the_loop(work, width, backwards):
    def program(h, xs, w):
        return scan(lambda h, x, w: [stepped(h, COSTLY[work](x, w))], [h], [xs], [w], backwards=backwards)

    graph = checked(program, numbers(width, width), numbers(TRIPS, width, width, seed=1), numbers(width, width, seed=2))
    assert costly_ops(graph) and not costly_ops(body_of(graph))


@either_way
@pytest.mark.parametrize("work", COSTLY)
def test_costly_work_that_is_only_stacked_moves_below_the_loop(work, backwards):
    def step(h, x, w):
        return [stepped(h, x), COSTLY[work](h, w)]

    def program(h, xs, w):
        return scan(step, [h], [xs], [w], [ones(TRIPS, 6, 6)], backwards)

    graph = checked(program, numbers(6, 6), numbers(TRIPS, 6, 6, seed=1), numbers(6, 6, seed=2))
    assert costly_ops(graph) and not costly_ops(body_of(graph))


def test_a_reduction_moves_although_its_identity_is_stacked_too():
    def step(h, x):
        return [stepped(h, x), build.constant(0, F32), build.reduce(Fn.ADD, h, [0])]

    graph = checked(lambda h, xs: scan(step, [h], [xs], [], [ones(TRIPS)] * 2), numbers(6), numbers(TRIPS, 6))
    assert not costly_ops(body_of(graph))


def test_a_loop_without_a_carry_disappears():
    def program(xs, w):
        return scan(lambda x, w: [matmul(x, w)], [], [xs], [w], [ones(TRIPS, 3, 7)])

    assert "while" not in census(checked(program, numbers(TRIPS, 3, 6), numbers(6, 7)))


@pytest.mark.parametrize(("trips", "stays"), [(100, False), (100_000, True)])
def test_hoisting_keeps_to_its_budget(trips, stays):
    def program(h, xs, w):
        return scan(lambda h, x, w: [stepped(h, matmul(x, w))], [h], [xs], [w])

    assert census(body_of(lightened(program, shaped(8, 512), shaped(trips, 8, 8), shaped(8, 512))))["dot"] == stays


def test_small_products_keep_their_precision_when_joined():
    def program(h, xs, w):
        return scan(lambda h, x, w: [stepped(h, matmul(x, w))], [h], [xs], [w])

    graph = lower_products(lightened(program, shaped(16, 64), shaped(1000, 16, 64), shaped(64, 64)), H100)
    assert only(graph, LibraryOp).op.call.compute == "f32"


@pytest.mark.parametrize(("width", "fn", "stays"), [(3, Fn.COS, False), (3, Fn.ABS, True), (3000, Fn.COS, True)])
def test_only_long_and_tiny_chains_are_hoisted(width, fn, stays):
    def body(counter, h):
        schedule = apply(fn, build.convert(apply(Fn.ADD, build.constant(numbers(width, dtype=I32)), counter), F32))
        return [apply(Fn.ADD, apply(Fn.MUL, h, 0.5), schedule)]

    graph = checked(lambda h: counted_loop(100, body, h), numbers(width))
    assert census(body_of(graph))[fn.label] == stays


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_value_that_rounds_by_context_is_computed_once(dtype):
    def step(h, x, w):
        square = apply(Fn.MUL, x, x)
        return [stepped(apply(Fn.ADD, h, square), matmul(square, w))]

    arrays = numbers(3, 2, dtype=dtype), numbers(TRIPS, 3, 2, dtype=dtype), numbers(2, 2, dtype=dtype)
    graph = checked(lambda h, xs, w: scan(step, [h], [xs], [w]), *arrays)
    assert census(graph)["mul"] == 1 and not costly_ops(body_of(graph))


def accumulating(term, fn=Fn.ADD, backwards=False, feeds_back=False):
    def step(h, total, x):
        seen = movement.strided_slice(total, [range(n) for n in h.shape]) if feeds_back else x
        return [stepped(h, seen), apply(fn, total, term(h, x))]

    return lambda h, total, xs: scan(step, [h, total], [xs], backwards=backwards)


def outer(h, x):
    return flipped(matmul(flipped(h), x))


@either_way
@pytest.mark.parametrize("fn", [Fn.ADD, Fn.SUB])
@pytest.mark.parametrize(("width", "left"), [(6, (TRIPS, 6, 2)), (512, (1, 512, 2 * TRIPS))])
def test_accumulated_products_become_one_that_reads_the_scanned_input(width, left, fn, backwards):
    arrays = numbers(2, width), numbers(width, width), numbers(TRIPS, 2, width, seed=1)
    graph = checked(accumulating(outer, fn, backwards), *arrays)
    assert [node.operands[0].shape for node in graph.nodes if isinstance(node.op, ops.Dot)] == [left]
    assert census(body_of(graph))["scatter"] == 1


TALL = int(Machine().launch_bytes / (2 * 6 * F32.itemsize)) + 1
"""Writing and reading a state of this many rows takes longer than the launch that moving its product would save."""


@pytest.mark.parametrize(("rows", "fn", "feeds_back"), [(TALL, Fn.ADD, False), (2, Fn.MAX, False), (2, Fn.ADD, True)])
def test_other_accumulations_stay(rows, fn, feeds_back):
    program = accumulating(outer, fn, feeds_back=feeds_back)
    graph = checked(program, numbers(rows, 6), numbers(6, 6), numbers(TRIPS, rows, 6, seed=1))
    assert census(body_of(graph))["dot"] == 1


@pytest.mark.parametrize("stacked", [False, True])
def test_a_sum_moves_only_if_its_operand_is_stored_anyway(stacked):
    def step(h, total, x):
        return [stepped(h, x), apply(Fn.ADD, total, build.reduce(Fn.ADD, h, [0])), *[h] * stacked]

    def program(h, total, xs):
        return scan(step, [h, total], [xs], outputs=[ones(TRIPS, 6, 3)] * stacked)

    graph = checked(program, numbers(6, 3), numbers(3), numbers(TRIPS, 6, 3, seed=1))
    assert census(body_of(graph))["reduce"] == (not stacked)


@either_way
def test_residuals_are_stored_once_and_cheap_ones_computed_at_their_use(backwards):
    def forward(h, x):
        new = stepped(h, x)
        return [new, new, new, h, apply(Fn.MUL, new, apply(Fn.SUB, 1, new))]

    def backward(g, a, b, c, d):
        return [stepped(stepped(stepped(stepped(g, a), b), c), d)]

    def program(h, xs):
        _, *residuals = scan(forward, [h], [xs], outputs=[ones(TRIPS, 3, 8)] * 4, backwards=backwards)
        return scan(backward, [ones(3, 8)], residuals, backwards=not backwards)

    graph = checked(program, numbers(3, 8), numbers(TRIPS, 3, 8, seed=1))
    first, second = [node for node in graph.nodes if isinstance(node.op, ops.While)]
    assert census(first.op.body)["scatter"] == 1 and census(second.op.body)["mul"] == census(graph)["mul"] == 1
    assert [value.shape for value in second.operands[2:]] == [(TRIPS + 1, 3, 8)]


@pytest.mark.parametrize(
    ("trips", "row", "reads", "undefined"),
    [
        (6, lambda i: i, False, True),
        (6, lambda i: apply(Fn.SUB, 5, i), False, True),
        (5, lambda i: i, False, False),
        (6, lambda i: apply(Fn.ADD, i, 1), False, False),
        (6, lambda i: apply(Fn.DIV, i, 2), False, False),
        (6, lambda i: i, True, False),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_an_output_that_is_filled_unread_needs_no_initial_value(trips, row, reads, undefined, axis):
    def body(counter, h, stack):
        starts = [row(counter), build.constant(0, I32)][:: 1 - 2 * axis]
        h = stepped(h, movement.slice_axis(stack, axis, range(5, 6)) if reads else h)
        return [h, movement.dynamic_update_slice(stack, h, starts)]

    graph = checked(lambda *x: counted_loop(trips, body, *x), numbers(*(1, 6)[:: 1 - 2 * axis]), numbers(6, 6, seed=1))
    assert census(graph)["undefined"] == undefined


def test_effects_stay_in_the_loop_once_and_in_order():
    def step(h, x, w):
        make(Log("before"), h)
        product = matmul(x, w)
        make(Log("after"), product)
        return [stepped(h, product), matmul(h, w)]

    def program(h, xs, w):
        make(Log("first"), h)
        results = scan(step, [h], [xs], [w], [ones(6, 100, 100)])
        make(Log("last"), h)
        return results

    graph = lightened(program, shaped(100, 100), shaped(6, 100, 100), shaped(100, 100))
    first, loop, last = graph.effects
    assert (first.op.label, last.op.label, loop.op.trip_count) == ("first", "last", 6)
    assert [node.op.label for node in loop.op.body.effects] == ["before", "after"] and not costly_ops(loop.op.body)


def test_a_loop_of_unknown_length_is_left_alone():
    def step(counter, h, limit):
        return [apply(Fn.ADD, counter, 1), stepped(h, h)]

    def program(h, limit):
        return while_loop(lambda i, _, limit: apply(Fn.LT, i, limit), step, [build.constant(0, I32), h], [limit])

    graph = simplify(traced(program, shaped(100, 100), np.int32(0)))
    assert optimise_counted_loops(graph, MemoryBudget(), {}) is graph
