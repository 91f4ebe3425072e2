import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from compiled_functions import compiled, imported, library_thunks, run
from row_programs import check_exactly, traced

from braze.devices import open_device
from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import make, trace
from braze.ir.types import I32, TensorType
from braze.runtime.libraries.row_sort import RowSort

SELECTING = {"longest_sorted_row": 64, "row_threads": 32}


def tied(shape, dtype=np.float32, seed=0):
    """Few distinct numbers, with every kind of float among them."""
    rng = np.random.default_rng(seed)
    numbers = rng.integers(-40, 40, shape)
    if dtype == np.bool_ or np.issubdtype(dtype, np.integer):
        return (numbers > 30 if dtype == np.bool_ else numbers).astype(dtype)
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0], shape)
    return np.where(rng.random(shape) < 0.03, special, numbers).astype(dtype)


def check(device, function, *arrays, **tuning):
    with jax.enable_x64():
        return check_exactly(device, imported(function, arrays), arrays, **tuning)


@pytest.mark.parametrize(
    ("shape", "axis", "items", "merges"),
    [
        ((70, 2), 1, 256, False),
        ((301, 37), 1, 256, False),
        ((3, 700), 1, 256, False),
        ((4, 3000), 1, 256, False),
        ((2, 45, 3), 1, 256, False),
        ((2, 1089), 1, 32, True),
        ((4801,), 0, 32, True),
    ],
)
def test_argsort_is_stable(gpu, shape, axis, items, merges):
    kernels = check(gpu, lambda x: jnp.argsort(x, axis), tied(shape), row_threads=items)
    assert kernels[0] == "sorttiles"
    assert ("mergeruns" in kernels) == merges


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, ml_dtypes.bfloat16, np.float64])
def test_sorts_every_type(gpu, dtype):
    assert "mergeruns" in check(gpu, jnp.sort, tied((2, 1200), dtype), row_threads=32)


def test_several_keys_and_several_values(gpu):
    arrays = [tied((2, 900), dtype, seed) for seed, dtype in enumerate([np.int8, np.float32, np.int16, np.float64])]
    assert "mergeruns" in check(gpu, lambda *all: jax.lax.sort(all, num_keys=2), *arrays, row_threads=32)


def by(less, arrays):
    sort = ops.Sort(0, trace([TensorType((), I32)] * 2, lambda left, right: [less(left, right)]))
    return traced(lambda x: make(sort, x), arrays)


def test_a_comparator_that_has_no_key(gpu):
    arrays = [tied((1500,), np.int32)]
    graph = by(lambda left, right: build.apply(Fn.LT, build.apply(Fn.SUB, right, left), 0), arrays)
    assert "mergeruns" in check_exactly(gpu, graph, arrays, row_threads=32)


def test_a_costly_operand_is_computed_as_it_is_read(gpu):
    def scrambled(x):
        for shift in range(1, 20):
            x = x * 77 ^ x >> shift
        return jnp.sort(x)

    assert check(gpu, scrambled, tied((3, 99), np.int32)) == ["sorttiles"]


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((3, 1003), 7, np.float32),
        ((1, 9001), 2, np.float32),
        ((2, 512), 6, ml_dtypes.bfloat16),
        ((2, 300), 5, np.uint32),
        ((5, 40), 1, np.int8),
    ],
)
def test_top_k_selects(gpu, shape, count, dtype):
    assert check(gpu, lambda x: jax.lax.top_k(x, count), tied(shape, dtype), **SELECTING)[0] != "sorttiles"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.argsort(x, 0)[:4],
        lambda x: jnp.argsort(x, 0)[-4:],
        lambda x: jnp.sort(x, 0)[::-1][1:5],
        lambda x: jnp.argsort(x, 0)[-1],
    ],
)
def test_one_end_of_a_sort_is_selected(gpu, function):
    assert check(gpu, function, tied((403, 3)), **SELECTING)[0] != "sorttiles"


def test_a_bare_comparison_of_floats_loses_no_element_to_nan(gpu):
    x = tied((500,))
    values, places = run(compiled(lambda x: jax.lax.approx_min_k(x, 500), [x], gpu.target), gpu, [x])
    np.testing.assert_array_equal(places, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(values, np.sort(x))


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "passes"),
    [
        (jnp.argsort, (4500,), np.float32, 4),
        (lambda x: jnp.sort(x, 0), (300, 2), ml_dtypes.bfloat16, 2),
        (lambda x: jax.lax.top_k(x, 100), (2, 1100), np.int8, 1),
        (lambda x: jax.lax.sort((x, ~x, x[::-1]), num_keys=1), (777,), np.bool_, 1),
        (jnp.sort, (600,), np.int64, 8),
    ],
)
def test_long_rows_go_by_digits(gpu, function, shape, dtype, passes):
    kernels = check(gpu, function, tied(shape, dtype), longest_merged_row=0, largest_merged_rows=0)
    assert kernels.count("distribute") == passes


@pytest.mark.parametrize("count", [1, 7, 50])
def test_top_k_of_long_rows_on_every_device(device, count):
    x = tied((3, 40_001))
    found = run(compiled(lambda x: jax.lax.top_k(x, count), [x], device.target), device, [x])
    for got, wanted in zip(found, jax.lax.top_k(x, count), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.argsort(x, 0),
        lambda x: jnp.sort(x)[:, 250:290],
        lambda x: jnp.sort(x)[:, -100:],
        lambda x: jax.lax.sort_key_val(x.ravel(), x[::-1].ravel()),
    ],
)
def test_host_sorts_in_its_library(function, dtype):
    device, x = open_device("host"), tied((9, 301), dtype)
    assert library_thunks(compiled(function, [x], device.target).thunks, RowSort)
    check(device, function, x)


@pytest.mark.parametrize("feeds_carry", [False, True])
def test_top_k_in_a_loop_keeps_no_whole_row(feeds_carry, device):
    def step(total, row):
        values, places = jax.lax.top_k(row, 5)
        return (2 * total + values * places, None) if feeds_carry else (total, (values, places))

    def function(rows):
        return jax.lax.scan(step, np.zeros(5, np.float32), rows)

    rows = np.random.default_rng(0).permutation(4 * 50_000).reshape(4, -1).astype(np.float32)
    executable = compiled(function, [rows], device.target)
    for found, wanted in zip(run(executable, device, [rows]), jax.tree.leaves(function(rows)), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-6)
    assert executable.arena_bytes < rows.nbytes / 2
