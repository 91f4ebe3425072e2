"""Sums that a loop adds to a carry keep the program's order, or else come closer to the exact total than it does."""

import numpy as np
import pytest
from compiled_functions import compiled, error, imported, normal, run, shaped
from jax import lax
from rewritten_programs import check_error

from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.compiler.targets import resolve_target
from braze.ir import ops
from braze.ir.types import BF16, F16, F32, F64

FLOWS = np.random.default_rng(0).integers(500, 1500, (6000, 8)).astype(F32)
TWOS = np.full((2000, 16), 2, F16)
SIGNS = np.float32([1, -1] * 3000)[:, None]

EXACT_AS_WRITTEN = {
    "one sum is added and another subtracted": (lambda c, a, b: c + a.sum() - b.sum(), FLOWS, FLOWS[:, ::-1]),
    "each sum cancels": (lambda c, a: c + a.sum(), np.hstack([FLOWS, -FLOWS]) * 16),
    "every other sum cancels the last": (lambda c, a: c + a.sum(), np.repeat(FLOWS[:3000], 2, 0) * SIGNS * 16),
    "the totals would overflow": (lambda c, a, b: c + a @ a - b @ b, TWOS, TWOS.copy()),
}


def scanned(step, reverse=False):
    return lambda start, *inputs: lax.scan(lambda c, rows: (step(c, *rows), None), start, inputs, reverse=reverse)[0]


@pytest.mark.parametrize("name", EXACT_AS_WRITTEN)
def test_a_total_that_is_exact_on_every_iteration_stays_exact(name, device):
    step, *inputs = EXACT_AS_WRITTEN[name]
    arguments = [np.asarray(5.25, inputs[0].dtype), *inputs]
    assert run(compiled(scanned(step), arguments, device.target), device, arguments) == [5.25]


@pytest.mark.parametrize("reverse", [False, True])
def test_terms_are_added_in_the_order_of_the_iterations(reverse, device):
    terms = np.zeros((3, 8), F32)
    terms[:, 0] = 1, 2**30, -(2**30)
    arguments = [np.float32(0), terms]
    function = scanned(lambda c, a: c + a.sum(), reverse)
    assert run(compiled(function, arguments, device.target), device, arguments) == [reverse]


def outer_products(total, a, b):
    return total + a.T @ b


def factors(dtype, mean=0.0):
    return [normal(200, 3, width, dtype=dtype, mean=mean) for width in (104, 112)]


def exact_total(a, b):
    return np.tensordot(a.astype(F64), b.astype(F64), [(0, 1), (0, 1)])


@pytest.mark.parametrize(("dtype", "mean"), [(F32, 0), (F32, 30), (BF16, 0), (F16, 3)])
def test_joined_products_are_rounded_once(dtype, mean, device):
    arguments = [np.zeros((104, 112), dtype), *factors(dtype, mean)]
    exact = exact_total(*arguments[1:])
    (got,) = run(compiled(scanned(outer_products), arguments, device.target), device, arguments)
    assert error(got, exact) < 1.05 * error(exact.astype(dtype), exact)


def test_joined_products_that_cancel_are_taken_as_written(device):
    a, b = (np.repeat(each[:100], 2, 0) for each in factors(BF16))
    arguments = [np.zeros((104, 112), BF16), a * SIGNS[:200, None].astype(BF16), b]
    assert not run(compiled(scanned(outer_products), arguments, device.target), device, arguments)[0].any()


def test_a_total_that_stalls_as_written_does_not_overflow(device):
    """Each term is 16, which is too small to change a float16 total of 32,768."""
    a = np.full((4200, 1, 24), 4, F16)
    arguments = [np.zeros((24, 24), F16), a, a.copy()]
    check_error(device, scanned(outer_products), arguments, [exact_total(a, a)])


@pytest.mark.parametrize(
    ("architecture", "dtype", "rewrites", "is_joined"),
    [
        ("sm_90", F32, True, True),
        ("sm_90", F32, False, False),
        ("sm_89", F32, True, False),
        ("sm_89", BF16, True, True),
    ],
)
def test_products_are_joined_only_as_an_algorithm_rewrite_in_a_fast_type(architecture, dtype, rewrites, is_joined):
    shapes = [shaped(*shape, dtype=dtype) for shape in ((256, 256), (100, 8, 256), (100, 8, 256))]
    graph = imported(scanned(outer_products), shapes)
    graph = optimise(graph, resolve_target(architecture), Options(algorithm_rewrites=rewrites))
    assert any(isinstance(node.op, ops.Case) for node in graph.nodes) == is_joined
