"""Accesses and schedules that only `host` has, at each width of vector. Whole numbers make every result exact."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import imported
from row_programs import check_exactly

from braze.codegen.llvm.host_accesses import _steps
from braze.codegen.machines.host import HostMachine
from braze.devices import open_device
from braze.ir.expr import Var, const, minimum, var
from braze.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, dtype_named

I16 = dtype_named("int16")


def pairwise(x):
    offset = x[None] - x[:, None]
    return (offset * (offset * offset).sum(-1, keepdims=True)).sum(1)


CASES = {
    "strided": (lambda x: x[1::3], (700,)),
    "far apart": (lambda x: x[1::19], (700,)),
    "reversed": (lambda x: x[:, ::-1], (5, 37)),
    "repeated": (lambda x: jnp.repeat(x, 4), (64,)),
    "repeated unevenly": (lambda x: jnp.repeat(x, 3)[1:], (67,)),
    "padded": (lambda x: jnp.pad(x, ((1, 1), (3, 20))), (4, 21)),
    "padded short rows": (lambda x: jnp.pad(x, ((0, 0), (9, 9))), (4, 3)),
    "looked up": (lambda x: x[(jnp.arange(90) * 7 + x[:90].astype(I32)) % 101], (101,)),
    "interleaved": (lambda x: jnp.stack([x[1:], x[:-1], x[1:]], -1), (302,)),
    "stored far apart": (lambda x: jnp.stack([jnp.maximum(x[k : k + 37], x[:37]) for k in range(19)], -1), (56,)),
    "short rows": (lambda x: jnp.maximum(x, x[:, :1]), (320, 5)),
    "short sums": (lambda x: x.max(1), (301, 6)),
    "thin columns": (lambda x: x.max(0), (301, 3)),
    "scanned": (lambda x: jax.lax.associative_scan(jnp.maximum, x, axis=1), (3, 75)),
}


def check(function, arrays, vector_bytes, **tuning):
    host = open_device("host")
    narrower = SimpleNamespace(
        target=replace(host.target, vector_bytes=vector_bytes),
        **{name: getattr(host, name) for name in ("load", "pool_for", "upload", "download", "copy", "fence")},
    )
    with jax.enable_x64():
        return check_exactly(narrower, imported(function, arrays), arrays, **tuning)


def whole_numbers(shape, dtype=F32):
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "vector_bytes"), [(F32, 64), (BF16, 64), (BOOL, 64), (F64, 32), (I8, 16)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_lanes_that_are_not_neighbours(name, dtype, vector_bytes):
    function, shape = CASES[name]
    check(function, [whole_numbers(shape, dtype)], vector_bytes, task_cost=1 << 10)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (pairwise, [(43, 3)]),
        (lambda a, x: (a * x).sum(1), [(131, 150), (150,)]),
        (lambda a, b: a @ b, [(90, 6, 6), (90, 6, 6)]),
        (lambda x, ids: jax.ops.segment_sum(x, ids.astype(I32), 7), [(50, 77), (50,)]),
        (lambda x: (x.sum((0, 2)), x * 2), [(21, 23, 37)]),
        (lambda x: x - x.max(1, keepdims=True), [(60, 11)]),
        (lambda x: jnp.zeros(9, I32).at[(x * x + 1) % 11].add(x), [(1003,)]),
        (lambda x: jnp.zeros(9, I32).at[(x * x + 1) % 11].set(jnp.arange(x.size, dtype=I32)), [(1003,)]),
    ],
)
def test_the_schedules_of_large_regions(function, shapes):
    check(function, [whole_numbers(shape, I32) for shape in shapes], 64, small_domain=0)


@pytest.mark.parametrize(("wide", "narrow"), [(I32, I16), (I32, I8), (I64, I32), (F32, F16)], ids=str)
def test_a_last_vector_of_one_lane_stores_no_more(wide, narrow):
    def function(whole, x):
        return whole.at[1:34].set(x.astype(narrow))

    arrays = [np.full(5000, 7, narrow), whole_numbers(33, wide)]
    check(function, arrays, 64, small_domain=0)


def test_a_strided_store_does_not_branch_for_each_lane(monkeypatch):
    texts, compile = [], HostMachine.compile
    monkeypatch.setattr(HostMachine, "compile", lambda *given: texts.append(str(given[1])) or compile(*given))
    pieces = 19
    check(lambda x: jnp.stack([x[k : k + 100] * k for k in range(pieces)], -1), [whole_numbers(120)], 64)
    assert 0 < "".join(texts).count("br i1") < 8 * pieces


def test_costly_work_for_each_short_row_gets_a_kernel_of_its_own():
    def function(x):
        total = x.sum(1)
        for shift in range(1, 20):
            total = total * total ^ (total >> shift)
        return total

    assert len(check(function, [whole_numbers((64, 20), I32)], 64)) == 2


def test_the_bounds_on_steps_between_lanes_hold():
    lane, start = Var("v", 16), var("c", 40)
    index = start + lane.expr
    clamped = minimum(index, const(20))
    for expr in (index - clamped, clamped % 7, index % 9 * -1, (index * -1 + 60) % 7, minimum(index * 2, 30 - index)):
        steps = np.diff(expr.evaluate({lane: np.arange(16), Var("c", 40): np.arange(40)[:, None]}))
        low, high = _steps(expr, lane)
        assert low <= steps.min() and steps.max() <= high
