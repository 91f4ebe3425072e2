"""The rules of docs/numerics.md, on whole programs. Each rewrite's error is tested beside that rewrite."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, library_thunks, normal, run
from jax import lax

from braze.compiler.pipeline import Options, optimise
from braze.cost.tuning import Tuning
from braze.devices.cuda.libraries.cublaslt.thunks import _problem_of
from braze.ir import ops
from braze.ir.types import BF16, F16, F32, F64
from braze.passes.library import LibraryOp
from braze.passes.rows.ops import ScanOp
from braze.runtime.libraries.matmul import E4M3, Matmul
from braze.runtime.target import H100


def results(device, function, *arguments, **options):
    return run(compiled(function, arguments, device.target, **options), device, arguments)


def test_special_values_survive_tempting_identities(device):
    def identities(x):
        return x + 0, 0 - x, x * 0, x - x, x / x, x * 4 / 4, -(1 - x), (x + 3e38) - 3e38, abs(x) >= 0, x == x

    x = np.float32([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 3e38, -3e38])
    with np.errstate(all="ignore"):
        for index, (found, wanted) in enumerate(zip(results(device, identities, x), identities(x), strict=True)):
            np.testing.assert_array_equal(found, wanted, f"result {index}")
            assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all(), f"result {index}"


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_denormals_are_kept(device, dtype):
    def uses(xp, x):
        return x + x[::-1], x * 3, x / 2, xp.maximum(x, 0), x > 0, x.sum(), x.max(), xp.cumsum(x), xp.sort(x)

    unit = float(jnp.finfo(dtype).smallest_subnormal)
    x = np.random.default_rng(0).integers(-1, 2, 40) * 2 * unit
    with jax.enable_x64():
        found = results(device, partial(uses, jnp), x.astype(dtype))
    for index, (got, wanted) in enumerate(zip(found, uses(np, x), strict=True)):
        np.testing.assert_array_equal(got.astype(F64), wanted, f"result {index}")


ROUNDINGS = {
    "reduce_precision": lambda x: lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant),
    "bitcasts": lambda x: x.view(f"uint{8 * x.dtype.itemsize}").view(x.dtype),
    "conversions": lambda x: x.astype(F64).astype(x.dtype),
}


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_round_trip_to_the_same_type_rounds(device, name, dtype):
    def errors(x, y, product, terms, total):
        found = x * y, lax.reduce(terms, dtype.type(0), lax.add, [1])
        return [ROUNDINGS[name](each) - wanted for each, wanted in zip(found, (product, total))]

    x, y, terms = normal(50, dtype=dtype), normal(50, dtype=dtype)[::-1], (99 * normal(50, 9)).round().astype(dtype)
    with jax.enable_x64():
        found = results(device, errors, x, y, x * y, terms, terms.astype(F64).sum(1).astype(dtype))
    assert not any(each.any() for each in found)


def test_a_rounding_holds_wherever_its_operand_comes_to_be_computed(device):
    def rounded(x):
        return ROUNDINGS["reduce_precision"](x).astype(F32)

    def function(x, y):
        return rounded(jnp.concatenate([x * y, x + y])), lax.map(rounded, x * x)

    x, y = normal(9, 32, dtype=BF16), normal(9, 32, dtype=BF16)[::-1]
    assert all((each.astype(BF16) == each).all() for each in results(device, function, x, y))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_rounding_a_stored_value_to_its_own_type_costs_nothing(dtype):
    graph = optimise(imported(ROUNDINGS["reduce_precision"], [normal(9, dtype=dtype)]), H100, Options())
    assert graph.results == graph.parameters


@pytest.mark.parametrize(("shape", "axis"), [((2, 1_000_003), 1), ((60_001, 16), 0)])
@pytest.mark.parametrize("squares", [False, True])
def test_a_long_sum_does_not_drift(device, shape, axis, squares):
    """Each addition of a constant to a large total errs the same way. The tuning leaves it all to a few items."""

    def total(x):
        return (x * x if squares else x).sum(axis)

    x, target = np.full(shape, 0.1, F32), replace(device.target, cores=1)
    executable = compiled(total, [x], target, tuning=Tuning(busy_threads=1, code_budget=1))
    (got,) = run(replace(executable, target=device.target), device, [x])
    np.testing.assert_allclose(got, total(x.astype(F64)), rtol=1e-5)


def test_a_value_has_the_same_bits_whether_it_is_stored_or_computed_again(device):
    def twice(x, y):
        value = jnp.tanh(x * y + x) * y
        return value, (value + 1).T, value.max(1)

    value, shifted, largest = results(device, twice, normal(50, 70), normal(70), tuning=Tuning(recompute_cost=999))
    assert (shifted == (value + 1).T).all() and (value.max(1) == largest).all()


@pytest.mark.parametrize(
    ("side", "precision"), [(48, None), (512, "highest"), (512, "F32_F32_F32"), (512, "BF16_BF16_F32_X6")]
)
def test_small_or_precise_products_keep_float32(device, side, precision):
    x, y = normal(side, side), normal(side, side + 4)
    (found,) = results(device, partial(jnp.dot, precision=precision), x, y)
    assert error(found, x.astype(F64) @ y) < 2e-6  # TF32 gives 3e-4


REWRITTEN = {
    "GELU": (
        lambda x: jax.nn.gelu(x @ x),
        [normal(32, 32, dtype=BF16)],
        lambda op: isinstance(op, LibraryOp) and op.call.activation == "gelu",
    ),
    "scales": (
        lambda x, s: jnp.dot(x, x.T, preferred_element_type=BF16) * s,
        [normal(32, 32, dtype=E4M3), normal(dtype=BF16)],
        lambda op: isinstance(op, LibraryOp) and op.call.scaled,
    ),
    "variance": (jnp.var, [normal(1 << 16)], lambda op: isinstance(op, ops.Case)),
    "scan": (partial(lax.associative_scan, jnp.add), [normal(100)], lambda op: isinstance(op, ScanOp)),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_one_variable_turns_every_rewrite_off(name, monkeypatch):
    function, arguments, is_rewritten = REWRITTEN[name]
    for setting in "10":
        monkeypatch.setenv("BRAZE_ALGORITHM_REWRITES", setting)
        options = Options(Options.from_environment().algorithm_rewrites, generate_products=False)
        graph = optimise(imported(function, arguments), H100, options)
        assert any(is_rewritten(node.op) for node in graph.nodes) == (setting == "1")


def test_random_bits_are_those_of_stock_jax(device):
    def draw(seed):
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), 3))
        bits = [jax.random.bits(first, (7, 33), dtype) for dtype in (np.uint8, np.uint16, np.uint32)]
        return *bits, jax.random.uniform(second, (99,)), jax.random.permutation(second, 50)

    for found, wanted in zip(results(device, draw, np.uint32(11)), draw(np.uint32(11)), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("deterministic", [False, True])
def test_results_repeat(device, deterministic):
    def sums(x, places):
        colliding = [jnp.zeros(5).at[places].add(x[0]), jnp.zeros(5).at[places].set(x[0])] * deterministic
        return x.sum(), x.sum(0), x.cumsum(), x @ x.T, jnp.zeros(5, int).at[places].add(1), *colliding

    arguments = normal(24, 3001), np.arange(3001, dtype=np.int32) % 5
    executable = compiled(sums, arguments, device.target, tuning=Tuning(deterministic=deterministic))
    assert len({b"".join(each.tobytes() for each in run(executable, device, arguments)) for _ in range(3)}) == 1


def test_float8_products_do_not_accumulate_fast():
    function, arguments, _ = REWRITTEN["scales"]
    (thunk,) = library_thunks(compiled(function, arguments, H100, generate_products=False).thunks, Matmul)
    assert thunk.call.a.dtype == E4M3 and not _problem_of(thunk.call).descriptor.fast_accumulation
