"""Random programs for differential tests, and the comparison that goes with them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, make, trace
from braze.ir.types import BF16, F16, F32, F64, I32, TensorType, is_float
from fuzz import motifs
from fuzz.decisions import Decisions
from fuzz.pool import DTYPES, MOST_ELEMENTS, Pool, inexact
from fuzz.steps import WEIGHTS, combine, spread
from fuzz.stock_jax import as_function, moves, without_calls

_CARRIED_BOUND = 12
_SIZES = {60: 5, 500: 8, 4000: 4, 20_000: 2, MOST_ELEMENTS: 1}
_TOLERANCES = {BF16: 2e-2, F16: 3e-3, F32: 1e-4, F64: 1e-10}


class Program(NamedTuple):
    graph: Graph
    arrays: list
    function: Callable
    """The same in JAX, for `jax.enable_x64`."""


def random_program(source, most_elements=MOST_ELEMENTS):
    """A graph and its arguments, from a seed or from `Decisions`."""
    return draw_program(Decisions.of(source), most_elements)[:2]


def draw_program(rng, most_elements=MOST_ELEMENTS, *, motif=None, signed_zeros=True):
    """Most are small; a few have tensors near `most_elements`. A `motif` is a step that it is sure to take."""
    pool = Pool(rng, min(most_elements, rng.weighted(_SIZES)))
    pool.special_values, moves.origins = pool.chance(0.2), {}

    def program():
        pool.parameter(max((pool.shape() for _ in range(3)), key=np.prod), rng.choice(DTYPES))
        if motif:
            _grow(pool, rng.choice([0, 0, 1]))
            motif(pool)
        _grow(pool, rng.choice([0, 0, 1, 2] if motif else [1, 1, 2, 2, 3, 4, 6, 10]))
        return _results(pool, signed_zeros)

    results = trace([], program).results
    made_on_demand = Graph(pool.parameters, results)
    return Program(without_calls(made_on_demand), pool.arrays, as_function(made_on_demand, moves.origins))


def assert_matches(got, wanted, subject="the compiled program"):
    """Results must be equal, except that floats with fractions, which are the inexact ones, have a tolerance.

    Sums leave the sign of a zero open, so it is not compared; programs expose it by dividing by it.
    """
    assert len(got) == len(wanted), f"{len(got)} results, not {len(wanted)}"
    for index, (actual, expected) in enumerate(zip(map(np.asarray, got), wanted)):
        label = f"result {index} of {subject}"
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
        if is_float(expected.dtype):
            tolerance = _TOLERANCES.get(expected.dtype, 0)
            actual, expected = actual.astype(F64), expected.astype(F64)
            if not np.array_equal(expected, np.rint(expected), equal_nan=True):
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=label)
                continue
        np.testing.assert_array_equal(actual, expected, label)


def _grow(pool, count):
    """About `count` steps. Each is drawn with the decision to take it, so that it can be deleted alone."""
    weights = WEIGHTS | ({_loop: 5, _scan: 3, _branch: 2} if pool.depth < 2 else {})
    weights |= {motif: weight / (3 + 4 * pool.depth) for motif, weight in motifs.WEIGHTS.items()}

    def step(taken):
        going = pool.chance(0.999 if taken < count else 0.2)
        if going:
            pool.rng.weighted(weights)(pool)
        return going

    for taken in range(2 * count):
        if not pool.rng.group(partial(step, taken)):
            break


def _loose_ends(pool):
    """The values that nothing uses yet, latest first."""
    users = Graph([], pool.values).users
    return [value for value in dict.fromkeys(reversed(pool.values)) if not any(users[value])]


def _results(pool, signed_zeros):
    rounding = [_inexact(pool, signed_zeros) for _ in range(pool.rng.choice([0, 0, 0, 0, 0, 1, 1, 2]))]
    results = _loose_ends(pool)[:6] + pool.kept + rounding
    results += [pool.rng.choice(pool.values) for _ in range(pool.rng.choice([0, 0, 0, 1, 2]))]
    for odd in pool.parameters[0], results[0], build.constant(pool.array((3,), I32)), build.full((2, 5), 1, F32):
        if pool.chance(0.06):
            results.append(odd)
    return pool.rng.sample(results, len(results))


def _inexact(pool, signed_zeros):
    """A result that rounds. Nothing is computed from it, so it cannot flip a comparison or an index."""
    kind = pool.rng.choice(["softmax", "layer norm", "function", "attention"] + ["sign of zero"] * signed_zeros)
    dtype = pool.rng.choice([F32, F32, BF16, F16, F64])
    wide = dtype if dtype == F64 else F32
    if kind == "sign of zero":
        x = pool.parameter(pool.shape(), dtype)
        for fn in pool.rng.choices([Fn.ADD, Fn.SUB, Fn.MUL, Fn.MAX, Fn.MIN], 2):
            x = build.apply(fn, build.apply(Fn.NEG, x), pool.rng.choice([0.0, -0.0]))
        result = build.apply(Fn.DIV, 1, x)
    elif kind == "attention":
        result = _attention(pool, BF16 if dtype == F64 else dtype)
    elif kind == "function":
        fn = pool.rng.choice([Fn.TANH, Fn.LOGISTIC, Fn.SIN, Fn.ERF])
        result = build.apply(fn, build.apply(Fn.DIV, pool.limited(pool.converted(pool.pick(), dtype), 12), 3))
    else:
        x = pool.limited(pool.converted(pool.pick(1), wide), 12)
        result = build.convert((_softmax if kind == "softmax" else _layer_norm)(x, pool.axes(x)), dtype)
    return inexact(result)


def _softmax(x, over):
    x = build.apply(Fn.MUL, x, 0.37)
    weights = build.apply(Fn.EXP, build.apply(Fn.SUB, x, spread(build.reduce(Fn.MAX, x, over), x.shape, over)))
    return build.apply(Fn.DIV, weights, spread(build.reduce(Fn.ADD, weights, over), x.shape, over))


def _attention(pool, dtype):
    """On finite numbers: an online softmax need not turn an infinity into the same non-finite result."""
    rng, special, pool.special_values = pool.rng, pool.special_values, False
    batch, rows, columns, depth = (
        rng.choice([1, 2]),
        rng.choice([16, 3, 40]),
        rng.choice([64, 9, 77]),
        rng.choice([8, 16]),
    )
    query, key, value = (
        pool.add(build.constant(pool.array(shape, dtype)), 4) if special else pool.parameter(shape, dtype)
        for shape in ((batch, rows, depth), (batch, depth, columns), (batch, columns, depth))
    )
    pool.special_values = special
    weights = _softmax(build.apply(Fn.MUL, make(ops.Dot(F32), query, key)[0], 0.125), [2])
    return build.convert(make(ops.Dot(F32, "full"), build.convert(weights, dtype), value)[0], dtype)


def _layer_norm(x, over):
    def mean(value):
        total = build.reduce(Fn.ADD, value, over)
        return spread(build.apply(Fn.DIV, total, x.type.size // total.type.size), x.shape, over)

    centred = build.apply(Fn.SUB, x, mean(x))
    variance = mean(build.apply(Fn.MUL, centred, centred))
    return build.apply(Fn.MUL, centred, build.apply(Fn.RSQRT, build.apply(Fn.ADD, variance, 1)))


def _inner_pool(pool, parameters):
    inner = Pool(pool.rng, pool.most_elements, pool.depth + 1)
    inner.special_values = pool.special_values
    for parameter in pool.rng.sample(parameters, len(parameters)):
        inner.add(parameter, _CARRIED_BOUND)
    return inner


def _outcome(inner, like):
    """A value of the type of `like` that uses the latest work of a nested graph."""
    value = inner.converted(inner.rng.choice(_loose_ends(inner)[:2]), like.dtype)
    return inner.limited(inner.fitted(value, like.shape), _CARRIED_BOUND)


def _arguments(pool, least, most):
    return [pool.limited(pool.pick(), _CARRIED_BOUND) for _ in range(pool.rng.randint(least, most))]


def _loop(pool):
    rng = pool.rng
    carries = _arguments(pool, 1, 2)
    carries += [pool.limited(pool.like(carries[0].shape, carries[0].dtype), _CARRIED_BOUND)] * rng.randint(0, 2)
    trips = rng.choice([0, 1, 2, 3, 3, 4, 5])
    counted = pool.chance(0.65)
    limit = build.constant(trips, I32) if counted else build.convert(pool.index((), 4), I32)
    stacks = trips > 0 and carries[0].type.size * trips <= pool.most_elements and pool.chance(0.5)
    if stacks:
        carries.append(pool.add(build.full((trips, *carries[0].shape), 0, carries[0].dtype), 1))
    operands = [build.constant(0, I32), *carries, *_arguments(pool, 0, 2), limit]

    def condition(counter, first, *others):
        going = build.apply(Fn.LT, counter, others[-1])
        if not counted and first.shape and pool.chance(0.5):
            some = build.reduce(Fn.OR, build.apply(Fn.NE, first, 1), range(len(first.shape)))
            going = build.apply(Fn.AND, going, some)
        return [going]

    def body(counter, *parameters):
        inner = _inner_pool(pool, [counter, *parameters[:-1]])
        old = parameters[: len(carries)]
        at_counter = [counter] + [build.constant(0, I32)] * len(old[0].shape)
        if stacks and pool.chance(0.3):  # reads the row that an earlier trip wrote
            previous = [build.apply(Fn.SUB, counter, 1), *at_counter[1:]]
            inner.moved(moves.dynamic_slice(old[-1], previous, (1, *old[0].shape)), old[-1])
        _grow(inner, rng.randint(1, 4))
        new = [_next_carry(inner, carry, old) for carry in old[: len(old) - stacks]]
        if stacks:
            row = moves.reshape(rng.choice([old[0], new[0]]), (1, *old[0].shape))
            new.append(moves.dynamic_update_slice(old[-1], row, at_counter))
        return [build.apply(Fn.ADD, counter, 1), *new]

    types = [operand.type for operand in operands]
    counter, *finals = make(ops.While(trace(types, condition), trace(types, body)), *operands)
    for final in [counter] * pool.chance(0.2) + [final for final in finals[:-1] if pool.chance(0.8)] + finals[-1:]:
        pool.add(final, _CARRIED_BOUND)


def _scan(pool):
    """A loop as `lax.scan` and its gradient make them: it reads rows, stacks rows and accumulates."""
    rng, trips = pool.rng, pool.rng.randint(2, 5)
    carries = _arguments(pool, 1, 2)
    if trips * max(carry.type.size for carry in carries) > pool.most_elements:
        return
    scanned = [pool.like((trips, *carry.shape), carry.dtype) for carry in rng.choices(carries, rng.randint(1, 2))]
    invariants = [pool.limited(value, _CARRIED_BOUND) for value in scanned] + _arguments(pool, 0, 1)
    stacks = [pool.like((trips, *carry.shape), carry.dtype) for carry in rng.choices(carries, rng.randint(0, 3))]
    total = pool.limited(pool.like((rng.randint(1, 7), rng.randint(1, 7)), F32), _CARRIED_BOUND)
    first, step, backwards = rng.choice([0, 0, 7]), rng.choice([1, 1, 1, -1, 3]), pool.chance(0.5)
    operands = [build.constant(first, I32), total, *carries, *stacks, *invariants]

    def body(counter, running, *parameters):
        old, buffers = parameters[: len(carries)], parameters[len(carries) : -len(invariants)]
        given = parameters[-len(invariants) :]
        done = build.apply(Fn.SUB, *((counter, first) if step > 0 else (first, counter)))
        trip = build.apply(Fn.DIV, done, abs(step))

        def row_of(whole):
            row = build.apply(Fn.SUB, trips - 1, trip) if backwards != pool.chance(0.1) else trip
            return [row] + [build.constant(0, I32)] * (len(whole.shape) - 1)

        rows = [moves.dynamic_slice(x, row_of(x), (1, *x.shape[1:])) for x in given[: len(scanned)]]
        inner = _inner_pool(pool, [trip, *[moves.reshape(x, x.shape[1:]) for x in rows], *given[len(scanned) :]])
        _grow(inner, rng.randint(0, 3))
        for carry in old:
            inner.add(carry, _CARRIED_BOUND)
        _grow(inner, rng.randint(0, 2))
        new = [_next_carry(inner, carry, old) for carry in old]
        _grow(inner, rng.randint(0, 2))
        for buffer in buffers:
            like = build.undefined(TensorType(buffer.shape[1:], buffer.dtype))
            row = rng.choice([x for x in [*old, *new] if x.type == like.type] + [_outcome(inner, like)] * 2)
            new.append(moves.dynamic_update_slice(buffer, moves.reshape(row, (1, *row.shape)), row_of(buffer)))
        for _ in range(rng.randint(1, 2)):
            running = build.apply(rng.choice([Fn.ADD, Fn.ADD, Fn.SUB]), running, _term(inner, running.shape))
        return [build.apply(Fn.ADD, counter, step), running, *new]

    def condition(counter, *_):
        return [build.apply(Fn.LT, *(counter, first + trips * step)[:: 1 if step > 0 else -1])]

    types = [operand.type for operand in operands]
    _, total, *finals = make(ops.While(trace(types, condition), trace(types, body)), *operands)
    pool.add(total, _CARRIED_BOUND + 4 * trips * _CARRIED_BOUND**2)
    for final in finals:
        pool.add(final, _CARRIED_BOUND)


def _term(inner, shape):
    """A product or a sum of the given shape, over two elements."""

    def factor(*shape):
        return inner.fitted(inner.limited(inner.converted(inner.pick(), F32), _CARRIED_BOUND), shape)

    if inner.chance(0.3):
        return build.reduce(Fn.ADD, factor(2, *shape), [0])
    (product,) = make(ops.Dot(F32), factor(1, shape[1], 2), factor(1, 2, shape[0]))
    return moves.transpose(moves.reshape(product, shape[::-1]), (1, 0))


def _next_carry(inner, carry, carries):
    if inner.chance(0.35):  # unchanged, swapped or rotated
        return inner.rng.choice([other for other in carries if other.type == carry.type])
    outcome = _outcome(inner, carry)
    return inner.limited(combine(inner, outcome, carry), _CARRIED_BOUND) if inner.chance(0.6) else outcome


def _branch(pool):
    arguments = _arguments(pool, 1, 3)
    count = pool.rng.randint(1, len(arguments))

    def branch(*parameters):
        inner = _inner_pool(pool, parameters)
        _grow(inner, pool.rng.randint(0, 3))
        return [_next_carry(inner, parameter, parameters) for parameter in parameters[:count]]

    branches = tuple(trace([argument.type for argument in arguments], branch) for _ in range(pool.rng.randint(2, 3)))
    known = pool.chance(0.15)
    index = build.constant(pool.rng.randint(-1, 3), I32) if known else build.convert(pool.index((), 2), I32)
    for result in make(ops.Case(branches), index, *arguments):
        pool.add(result, _CARRIED_BOUND)
