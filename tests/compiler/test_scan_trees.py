"""`associative_scan` becomes one Scan, and nothing else does."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, in_float64, run
from jax.lax import associative_scan
from rewritten_programs import check_error

from braze.ir import ops
from braze.ir.evaluate import evaluate
from braze.ir.types import BF16, F32, F64
from braze.ir.verify import verify
from braze.passes import simplify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.scan_trees import recognise_scans


def affine(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


def segmented(a, b):
    return a[0] | b[0], jnp.where(b[0][..., None], b[1], a[1] + b[1])


def running_best(a, b):
    return jnp.maximum(a[0], b[0]), jnp.where(b[0] > a[0], b[1], a[1])


def resetting(a, b):
    return a[0] | b[0], a[1] * (1 - b[0].astype(F32)) + b[1]


def shifted(join, a, b):
    return a[0] + b[0], join(a[1] + b[0], b[1])


def matrices(m, n):
    return tuple(n[row] * m[column] + n[row + 1] * m[column + 2] for row in (0, 2) for column in (0, 1))


def moments(a, b):
    return a[0] + b[0], a[1] + b[1] + a[0] * b[0], a[2] + b[2] + a[1] * b[0] + a[0] * b[1]


def inputs(*shape):
    random = np.random.default_rng(shape)
    return random.uniform(0.2, 1, shape).astype(F32), random.standard_normal(shape).astype(F32)


def complex_recurrence(a, x):
    found = associative_scan(affine, (a * jnp.exp(1j * x), x + 1j * a))[1]
    return found.real, found.imag


def scans_in(function, arguments):
    """The operand count of each Scan, once the results are seen to be those of the tree."""
    tree = imported(function, arguments)
    graph = recognise_scans(tree, MemoryBudget())
    verify(graph)
    for found, wanted in zip(evaluate(graph, arguments), evaluate(tree, arguments), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    return [len(node.operands) for node in graph.all_nodes() if isinstance(node.op, ops.Scan)]


PROGRAMS = {
    "sum": (lambda a, x: associative_scan(jnp.add, x), [1]),
    "booleans": (lambda a, x: associative_scan(jnp.logical_xor, x > 0), [1]),
    "constants inside": (lambda a, x: associative_scan(lambda p, q: jnp.where(q == 0, p, q), x * (x > 0)), [1]),
    "logaddexp": (lambda a, x: associative_scan(jnp.logaddexp, x), [1]),
    "both results": (lambda a, x: associative_scan(affine, (a, x)), [2]),
    "reversed": (lambda a, x: associative_scan(affine, (a, x), reverse=True)[1], [2]),
    "last axis": (lambda a, x: associative_scan(affine, (a.T, x.T), axis=1)[1], [2]),
    "slices": (lambda a, x: associative_scan(affine, (a[2:, 0], a[1:-1, 1]))[1], [2]),
    "one operand twice": (lambda a, x: associative_scan(affine, (a, a))[1], [2]),
    "a constant decay": (lambda a, x: associative_scan(affine, (jnp.full_like(a, 0.9), x))[1], [2]),
    "a decay for each column": (lambda a, x: associative_scan(affine, (jnp.broadcast_to(a[0], a.shape), x))[1], [2]),
    "a decay for each row": (lambda a, x: associative_scan(affine, (a[:, :1], x)), [1, 2]),
    "segments": (lambda a, x: associative_scan(segmented, (a[:, 0] > 0.8, x))[1], [2]),
    "indices": (lambda a, x: associative_scan(running_best, ((9 * x[:, 0]).astype(int), jnp.arange(len(x)))), [2]),
    "missing values": (lambda a, x: associative_scan(lambda p, q: jnp.where(q != q, p, q), jnp.log(x)), [1]),
    "logarithms": (lambda a, x: associative_scan(partial(shifted, jnp.logaddexp), (-a, x))[1], [2]),
    "best paths": (lambda a, x: associative_scan(partial(shifted, jnp.maximum), (-a, x))[1], [2]),
    "flags as numbers": (lambda a, x: associative_scan(resetting, (a > 0.8, x))[1], [2]),
    "complex": (complex_recurrence, [4]),
    "matrices": (lambda a, x: associative_scan(matrices, (a, x / 9, a / 7, 1 - a)), [4]),
    "three operands": (lambda a, x: associative_scan(moments, (a, x, a * x))[2], [3]),
    "one after another": (lambda a, x: associative_scan(affine, (a, associative_scan(affine, (a, x))[1]))[1], [2, 2]),
    "in a loop": (lambda a, x: jax.lax.fori_loop(0, 2, lambda _, y: associative_scan(affine, (a, y))[1], x), [2]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_spellings(name):
    function, operands = PROGRAMS[name]
    assert sorted(scans_in(function, inputs(53, 3))) == operands


@pytest.mark.parametrize("length", [12, 13, 15, 16, 31, 64, 100])
def test_lengths(length):
    assert scans_in(lambda a, x: associative_scan(affine, (a, x), axis=1)[1], inputs(2, length, 2)) == [2]


def different_on_the_way_down(a, x):
    calls = iter(range(100))
    return associative_scan(lambda p, q: p + q if next(calls) != 7 else p * q, x)


OTHERS = {
    "not associative": lambda a, x: associative_scan(lambda p, q: 0.5 * p + q, x),
    "saturating": lambda a, x: associative_scan(lambda p, q: jnp.minimum(p + q, 5000), (x * 4000).astype(int)),
    "saturating rarely": lambda a, x: associative_scan(lambda p, q: jnp.minimum(p + q, 1e6), x * 1e6),
    "nearly associative": lambda a, x: associative_scan(lambda p, q: p + 1.00001 * q, x),
    "one special value": lambda a, x: associative_scan(lambda p, q: jnp.where(q == 77, p - q, p + q), x),
    "not with NaN": lambda a, x: associative_scan(lambda p, q: jnp.where(q > p, q, p), jnp.log(x)),
    "not with overflow": lambda a, x: associative_scan(partial(shifted, jnp.maximum), ((x * 1e9).astype(int),) * 2)[1],
    "not elementwise": lambda a, x: associative_scan(lambda p, q: p[:, ::-1] + q, x),
    "matrix products": lambda a, x: associative_scan(jnp.matmul, a[:, :, None] * a[:, None] / 2),
    "a captured value": lambda a, x: associative_scan(lambda p, q: p * a[0, 0] + q, x),
    "not one combiner": different_on_the_way_down,
    "short": lambda a, x: associative_scan(affine, (a[:3], x[:3])),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_trees_stay(name):
    assert scans_in(OTHERS[name], inputs(37, 3)) == []


@pytest.mark.parametrize(
    ("dtype", "decay", "offset"), [(F32, 1, 0), (F32, 1e-3, 1e4), (F32, 0, 1), (BF16, 0.1, 1)], ids=str
)
def test_error(device, dtype, decay, offset):
    def recurrence(a, x):
        return associative_scan(affine, (a, x), axis=1)[1]

    a, x = inputs(2, 300, 8)
    arguments = (1 - decay * a).astype(dtype), (x + offset).astype(dtype)
    check_error(device, recurrence, arguments, in_float64(recurrence, arguments))


@pytest.mark.parametrize(("shape", "axis"), [((100_000,), 0), ((5000, 3), 0), ((40, 100), 1)])
def test_a_scan_is_rounded_once(device, shape, axis):
    """The tree of a constant has almost no error, since doubling is exact."""
    x = np.full(shape, 0.1, F32)
    (got,) = run(compiled(partial(associative_scan, jnp.add, axis=axis), [x], device.target), device, [x])
    exact = np.cumsum(x, axis, F64)
    assert error(got, exact) < 1.01 * error(exact.astype(F32), exact)


@pytest.mark.parametrize(("combiner", "scans"), [(jnp.add, []), (jnp.maximum, [1])])
def test_a_tree_of_float64_stays_if_it_rounds(combiner, scans):
    with jax.enable_x64():
        assert scans_in(partial(associative_scan, combiner), [inputs(37)[1].astype(F64)]) == scans


def states(a, x, combine=affine, **keywords):
    return associative_scan(combine, (a, x), **keywords)[1]


def gradient_of(function, loss=lambda h: jnp.sin(h).sum()):
    return jax.grad(lambda a, x: loss(function(a, x)), (0, 1))


def pads_left(function, arguments):
    """Whether any of a tree remains, once the results are seen to be right."""
    scans_in(function, arguments)
    graph = simplify(recognise_scans(imported(function, arguments), MemoryBudget()), MemoryBudget())
    return any(result.shape[:1] == (len(arguments[0]) // 2,) for node in graph.all_nodes() for result in node.results)


GRADIENTS = {
    "plain": gradient_of(states),
    "of a sum": jax.value_and_grad(lambda a, x: states(a, x).sum(), (0, 1)),
    "residual": gradient_of(lambda a, x: a * states(a, x) + x),
    "rematerialised": gradient_of(jax.checkpoint(lambda a, x: jnp.tanh(states(a, x)))),
    "of the last state": gradient_of(states, lambda h: jnp.sin(h[-1]).sum()),
    "reversed": gradient_of(partial(states, reverse=True)),
    "along rows": gradient_of(lambda a, x: states(a.T, x.T, axis=1)),
    "one decay": gradient_of(lambda a, x: states(jnp.broadcast_to(a[0], a.shape), x)),
    "gated": gradient_of(lambda a, x: states(jax.nn.sigmoid(a), (1 - a) * x)),
    "two layers": gradient_of(lambda a, x: states(a, jnp.tanh(states(a, x)))),
    "complex": gradient_of(lambda a, x: abs(states(a * jnp.exp(1j * x), x + 1j * a))),
    "real part": gradient_of(lambda a, x: states(a * jnp.exp(1j * x), x + 1j * a).real),
    "terms only": jax.grad(lambda a, x: jnp.sin(states(a, x)).sum(), 1),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_of_a_linear_recurrence_is_a_scan(name):
    assert not pads_left(GRADIENTS[name], inputs(37, 3))


@pytest.mark.parametrize("length", [12, 13, 16, 100])
def test_lengths_of_gradients(length):
    assert not pads_left(GRADIENTS["plain"], inputs(length, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: sum(associative_scan(affine, (a, x))),
        partial(states, combine=lambda p, q: (p[0] * jax.lax.stop_gradient(q[0]), p[1] * q[0] + q[1])),
    ],
)
def test_other_gradients_stay(function):
    assert pads_left(gradient_of(function), inputs(37, 3))


@pytest.mark.parametrize(("dtype", "decay"), [(F32, 1), (F32, 1e-3), (F32, -3)], ids=str)
def test_error_of_a_gradient(device, dtype, decay):
    """With a negative decay the states overflow, after the last that has a cotangent."""

    def pulled_back(a, x, cotangent):
        return jax.vjp(partial(states, axis=1), a, x)[1](cotangent)

    a, x = inputs(2, 300, 8)
    cotangent = x[::-1] * (np.arange(300)[:, None] < (20 if decay < 0 else 300))
    arguments = [each.astype(dtype) for each in (1 - decay * a, x, cotangent)]
    check_error(device, pulled_back, arguments, in_float64(pulled_back, arguments))


@pytest.mark.parametrize("length", [13, 16, 24])
def test_a_gradient_is_finite_just_where_the_tree_is(length):
    """Each lane has one special value, in another place."""

    def pulled_back(a, x, cotangent):
        return jax.vjp(states, a, x)[1](cotangent), states(a, x)

    arguments = np.stack([*inputs(length, 6 * length), inputs(length, 6 * length)[1][::-1]])
    for lane, (operand, special, place) in enumerate(product(range(3), (np.inf, np.nan), range(length))):
        arguments[operand, place, lane] = special
    tree = imported(pulled_back, arguments)
    with np.errstate(all="ignore"):
        found, wanted = (evaluate(graph, arguments) for graph in (recognise_scans(tree, MemoryBudget()), tree))
    for got, written in zip(found[:2], wanted):
        np.testing.assert_array_equal(np.isnan(got), ~np.isfinite(written))
