"""What a library call takes in beside the product, and that each rewrite at most doubles the error."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, library_thunks, normal, run
from rewritten_programs import check_error

from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F16, F32, I8
from braze.passes import polynomials
from braze.passes.products import epilogues, padding
from braze.runtime.libraries.matmul import E4M3, E5M2, FLOAT8, Matmul
from braze.runtime.target import SIMULATED_H100, Target

M, K, N = 24, 512, 32


def calls(executable):
    return [thunk.call for thunk in library_thunks(executable.thunks, Matmul)]


def the_call(function, arguments, target=SIMULATED_H100, **options):
    (call,) = calls(compiled(function, arguments, target, generate_products=False, **options))
    return call


def exact(array):
    return array.astype(np.float64)


def scaled_first(a, b, s, t):
    return (a.astype(BF16) * s.astype(BF16)) @ (b.astype(BF16) * t.astype(BF16)).T


def scaled_last(a, b, s, t):
    return (jax.lax.dot(a, b.T, preferred_element_type=F32) * s * t).astype(BF16)


def float8_arguments(types=(E4M3, E4M3), scales=(0.3, 0.7), k=K, **options):
    return normal(48, k, dtype=types[0], **options), normal(N, k, dtype=types[1], **options), *map(np.float32, scales)


def check_float8(device, function, arguments):
    a, b, s, t = map(exact, arguments)
    executable, _ = check_error(device, function, arguments, [a @ b.T * s * t], generate_products=False)
    (call,) = calls(executable)
    assert call.a.dtype in FLOAT8 and call.scaled


def test_float8_products(gpu):
    check_float8(gpu, scaled_last, float8_arguments())


HARD_FLOAT8 = {
    "a long sum of one sign, with exact scales": float8_arguments(scales=(0.5, 4), k=4096, mean=3.0),
    "the whole range": float8_arguments(scales=(2.0**-40, 2.0**30), spread=90.0),
    "zeros, with scales whose product overflows": float8_arguments(scales=(1e25, 1e25), spread=0.0),
}


@pytest.mark.parametrize("name", HARD_FLOAT8)
def test_float8_products_on_hard_inputs(gpu, name):
    check_float8(gpu, scaled_last, HARD_FLOAT8[name])


def test_dequantised_float8_keeps_the_error_rule_when_a_sum_cancels(gpu):
    a, b = normal(48, 4096, dtype=E4M3, mean=30), normal(N, 4096, dtype=E4M3, mean=30)
    b[:, 2048:] = -b[:, 2048:]
    arguments = a, b, np.float32(1), np.float32(1)
    executable, _ = check_error(gpu, scaled_first, arguments, [exact(a) @ exact(b).T], generate_products=False)
    assert [call.a.dtype for call in calls(executable)] == [BF16]


def test_two_products_of_one_row_do_not_take_each_other_as_a_bias(gpu):
    arguments = normal(N), normal(N, N), normal(N), normal(N, N)
    x, a, y, b = map(exact, arguments)
    executable, _ = check_error(
        gpu, lambda x, a, y, b: x @ a + y @ b, arguments, [x @ a + y @ b], generate_products=False
    )
    assert [call.bias for call in calls(executable)] == [False, False]


def test_float8_operands_in_other_layouts_are_copied(gpu):
    def layer(a, b, bias):
        return jax.nn.relu(jnp.dot(a[:, 3 : K + 3], b, preferred_element_type=BF16) + bias)

    a, b, bias = arguments = normal(21, K + 5, dtype=E4M3), normal(K, N, dtype=E4M3), normal(N, dtype=BF16)
    wanted = np.maximum(exact(a[:, 3 : K + 3]) @ exact(b) + exact(bias), 0)
    (call,) = calls(check_error(gpu, layer, arguments, [wanted], generate_products=False)[0])
    assert (call.a.dtype, call.bias, call.activation) == (E4M3, True, "relu")


def test_float8_is_used_only_where_it_may_be():
    arguments = float8_arguments()
    refused = [
        the_call(scaled_first, arguments),
        the_call(scaled_last, arguments, Target("sim", "sm_86", cores=80)),
        the_call(scaled_last, float8_arguments((E5M2, E5M2))),
        the_call(scaled_last, float8_arguments(k=40)),
        the_call(lambda a, b, s, t: jax.lax.dot(a, b.T, preferred_element_type=F32) * s, arguments),
    ]
    assert [call.a.dtype for call in refused] == [BF16] * len(refused)


@pytest.mark.parametrize("shapes", [((M, 64), (64, N)), ((19, 45), (45, 23)), ((3, 7, 32), (3, 32, 16))], ids=str)
def test_int8_products_are_exact(gpu, shapes):
    a, b = arguments = [normal(*shape, spread=40).clip(-128, 127).astype(I8) for shape in shapes]
    function = lambda a, b: jnp.matmul(a, b, preferred_element_type=np.int32)  # noqa: E731
    executable = compiled(function, arguments, gpu.target, generate_products=False)
    assert [call.compute for call in calls(executable)] == ["i32"]
    np.testing.assert_array_equal(run(executable, gpu, arguments)[0], a.astype(int) @ b.astype(int))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (0, 1e-3), (0, 30), (-3, 0.3)])
def test_the_gelu_of_the_library(gpu, dtype, mean, spread):
    x, w = normal(M, 64, dtype=dtype, spread=spread), normal(64, N, dtype=dtype, spread=1 / 8)
    bias = normal(N, dtype=dtype, mean=mean, spread=spread)
    z = exact(x) @ exact(w) + exact(bias)
    wanted = z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2
    layer = lambda x, w, bias: jax.nn.gelu(jnp.matmul(x, w, precision="high") + bias)  # noqa: E731
    executable, plain = check_error(gpu, layer, (x, w, bias), [wanted], generate_products=False)
    assert [call.activation for call in calls(executable) + calls(plain)] == ["gelu", "none"]


def test_the_search_for_a_gelu_does_not_expand_a_high_power(monkeypatch):
    def short_times(left, right):
        assert len(left) * len(right) < 100
        return polynomials.times(left, right)

    monkeypatch.setattr(epilogues, "times", short_times)
    assert the_call(lambda x: (1 + x @ x) ** 4096, [normal(N, N, dtype=BF16)]).activation == "none"


def test_a_product_in_full_float32_keeps_its_own_gelu():
    assert the_call(lambda x: jax.nn.gelu(x @ x), [normal(N, N)]).activation == "none"


RESIDUALS = {
    "after the bias": (lambda x, w, bias: x + (x @ w + bias), [1.0]),
    "before the bias": (lambda x, w, bias: (x @ w + x) + bias, [1.0]),
    "of two products": (lambda x, w, bias: x @ w + x @ w.T, [0.0, 1.0]),
    "in a chain": (lambda x, w, bias: (y := x + x @ w) @ w + y, [0.0, 1.0]),
    "that fuses with its use": (lambda x, w, bias: (x + x @ w).sum(1), [0.0]),
    "that is not stored": (lambda x, w, bias: x * x + x @ w, [0.0]),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_residuals(gpu, name):
    function, betas = RESIDUALS[name]
    arguments = normal(M, N, dtype=BF16), normal(N, N, dtype=BF16), normal(N, dtype=BF16)
    executable, _ = check_error(gpu, function, arguments, [function(*map(exact, arguments))], generate_products=False)
    assert [call.beta for call in calls(executable)] == betas


@pytest.mark.parametrize(("factor", "alpha"), [(2, 2), (-4, -4), (3, 1), (0.5, 1)])
def test_a_power_of_two_moves_into_alpha(gpu, factor, alpha):
    x, c = arguments = normal(M, N), normal(40, N)
    wanted = factor * exact(x) @ exact(c).T
    executable, _ = check_error(gpu, lambda x, c: factor * x @ c.T, arguments, [wanted], generate_products=False)
    assert [call.alpha for call in calls(executable)] == [alpha]


@pytest.mark.parametrize("formula", ["bmk,bkn->bmn", "bkm,bkn->bmn", "bmk,bnk->bmn", "bkm,bnk->bnm"])
def test_odd_products_are_padded_to_whole_vectors(gpu, formula, monkeypatch):
    extents = {"b": 2, "m": 21, "k": 35, "n": 19}
    arguments = [normal(*map(extents.get, term), spread=2).round().astype(F16) for term in formula[:7].split(",")]
    function = partial(jnp.einsum, formula)
    assert the_call(function, arguments).a.leading_stride % 8  # it is too small to pay
    monkeypatch.setattr(padding, "_GAIN_US_PER_BYTE", 1)
    executable = compiled(function, arguments, gpu.target, generate_products=False)
    (call,) = calls(executable)
    assert [layout.leading_stride % 8 for layout in (call.a, call.b, call.d)] == [0, 0, 0]
    np.testing.assert_array_equal(run(executable, gpu, arguments)[0], np.einsum(formula, *map(exact, arguments)))


@pytest.mark.parametrize(
    ("dtype", "length", "widths"), [(F32, 36_864, (8, 128)), (F32, 36_877, (8, 128)), (BF16, 40_009, (29, 31))], ids=str
)
def test_a_long_product_with_few_results_is_cut_into_a_batch(gpu, dtype, length, widths):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-2, 3, (length, width)).astype(dtype) for width in widths)
    executable = compiled(
        lambda x, y: jnp.matmul(x.T, y, preferred_element_type=F32),
        (x, y),
        gpu.target,
        tuning=Tuning(tiled_products=False),
    )
    assert [call.batch > 32 for call in calls(executable)] == [True]
    np.testing.assert_array_equal(run(executable, gpu, (x, y))[0], exact(x).T @ exact(y))


@pytest.mark.parametrize("batch", [1, 3])
def test_long_float64_products_are_cut_too(gpu, batch):
    x, y = (np.random.default_rng(width).integers(-2, 3, (batch, 8192, width)).astype(float) for width in (24, 20))
    with jax.enable_x64():
        executable = compiled(lambda x, y: x.mT @ y, (x, y), gpu.target)
    assert [call.batch >= 32 for call in calls(executable)] == [True]
    np.testing.assert_array_equal(run(executable, gpu, (x, y))[0], x.mT @ y)
