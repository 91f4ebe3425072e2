import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from compiled_functions import compiled, imported, run
from fuzz.forced_plans import module_of
from row_programs import check_exactly, traced

from braze.compiler import Options, compile_module
from braze.devices import open_device
from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import make, trace
from braze.ir.types import U32, TensorType
from braze.runtime.target import H100

ONE_PASS, BY_TOTALS = ["scantiles"], ["tiletotals", "scantiles", "scantiles"]


def compose(scale, shift, next_scale, next_shift):
    """Affine maps of integers: exact, and not commutative."""
    shifted = build.apply(Fn.ADD, build.apply(Fn.MUL, shift, next_scale), next_shift)
    return [build.apply(Fn.MUL, scale, next_scale), shifted]


@pytest.mark.parametrize(
    ("shape", "axis", "items", "kernels"),
    [
        ((37, 9), 1, 256, ONE_PASS),
        ((3, 100), 1, 256, ONE_PASS),
        ((1, 1021), 1, 256, ONE_PASS),
        ((5, 1302), 1, 64, ONE_PASS),
        ((2, 2604), 1, 64, BY_TOTALS),
        ((1301,), 0, 32, BY_TOTALS),
        ((3, 43, 5), 1, 64, ONE_PASS),
        ((19, 540), 0, 256, ONE_PASS),
        ((11, 4100), 0, 256, ONE_PASS),
        ((701, 3), 0, 64, BY_TOTALS),
    ],
)
def test_scans_combine_in_order(gpu, shape, axis, items, kernels):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(2**32, size=shape, dtype=U32) | 1 for _ in range(2)]
    scan = ops.Scan(axis, trace([TensorType((), U32)] * 4, compose))
    assert check_exactly(gpu, traced(lambda *both: make(scan, *both), arrays), arrays, row_threads=items) == kernels


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: jnp.cumsum(x * 2 + 1, axis=1), np.float32),
        (lambda x: jnp.cumsum(x.T, axis=0), np.int64),
        (lambda x: jnp.cumsum(x[:, x[0].astype(np.int32)], axis=1), np.int8),
        (lambda x: jax.lax.cummax(x + jnp.arange(200, dtype=x.dtype), axis=1), np.float64),
        (lambda x: jax.lax.cummin(x, axis=1), ml_dtypes.bfloat16),
        (lambda x: jnp.cumsum(jnp.broadcast_to(x[:, :1], x.shape), axis=1), np.float16),
    ],
)
def test_a_scan_computes_its_operands_in_any_type(gpu, function, dtype):
    arrays = [np.random.default_rng(1).integers(-9, 9, (3, 200)).astype(dtype)]
    with jax.enable_x64():
        assert check_exactly(gpu, imported(function, arrays), arrays) == ONE_PASS


def test_a_long_float_sum_is_accurate_and_repeats(gpu):
    x = np.random.default_rng(2).random(20_004, np.float32)
    executable = compiled(jnp.cumsum, [x], gpu.target)
    (first,), (second,) = run(executable, gpu, [x]), run(executable, gpu, [x])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, np.cumsum(x, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("longest", [64, 128])
def test_a_scan_stands_in_its_loop_as_a_stage_or_decomposed(gpu, longest):
    arrays = [np.arange(70, dtype=np.int32)]
    graph = imported(lambda x: jax.lax.fori_loop(0, 20, lambda _, row: jnp.cumsum(row), x), arrays)
    assert "loop" in check_exactly(gpu, graph, arrays, longest_looped_row=longest)


def test_only_the_results_that_are_used_are_stored(gpu):
    arrays = [np.arange(start, start + 2604, dtype=U32) | 1 for start in (3, 8)]
    scan = ops.Scan(0, trace([TensorType((), U32)] * 4, compose))
    graph = traced(lambda *both: make(scan, *both)[1:], arrays)
    assert check_exactly(gpu, graph, arrays, row_threads=64) == BY_TOTALS
    assert compile_module(module_of(graph), gpu.target, Options()).arena_bytes == 0


@pytest.mark.parametrize(("shape", "walks"), [((5, 24), 1), ((3, 2, 1001), 1), ((2, 4100), 2), ((2, 40, 3), 0)])
def test_host_walks_along_rows(shape, walks):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(2**32, size=shape, dtype=U32) | 1 for _ in range(2)]
    scan = ops.Scan(int(np.argmax(shape)), trace([TensorType((), U32)] * 4, compose))
    kernels = check_exactly(
        open_device("host"), traced(lambda *both: make(scan, *both), arrays), arrays, small_domain=0
    )
    assert kernels.count("scantiles") == walks


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (ml_dtypes.bfloat16, 2**-8)])
def test_a_long_float_sum_on_host_is_accurate(dtype, rtol):
    device, x = open_device("host"), np.random.default_rng(2).random(1_000_003, np.float32).astype(dtype)
    (found,) = run(compiled(jnp.cumsum, [x], device.target), device, [x])
    np.testing.assert_allclose(found.astype(np.float64), np.cumsum(x.astype(np.float64)), rtol=rtol)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_narrow_floats_down_an_odd_number_of_rows(gpu, dtype):
    """An item holds the column as one vector, and these types are converted two lanes at a time."""
    x = np.random.default_rng(0).integers(-1, 2, (11, 3)).astype(dtype)
    (got,) = run(compiled(lambda x: jax.lax.cumsum(x, 0), [x], gpu.target), gpu, [x])
    np.testing.assert_array_equal(got.astype(np.float32), x.astype(np.float32).cumsum(0))
    assert compiled(lambda x: jax.lax.cumsum(x, 0), [x], H100).kernels
