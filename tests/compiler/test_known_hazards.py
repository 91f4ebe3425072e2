"""Kinds of program that fusing compilers are known to get wrong, or to compile slowly, with answers from NumPy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import assert_close, lowered, run, sample
from jax import lax

from braze.codegen.llvm.indices import Indices
from braze.compiler import Options, compile_source
from braze.compiler.pipeline import optimise
from braze.cost.tuning import Tuning
from braze.frontend import read_module
from braze.ir import ops
from braze.runtime.call import call
from braze.runtime.target import H100


@pytest.fixture
def compiled(device):
    return lambda function, *arguments: run(lowered(function, *arguments), *arguments, device=device)


@pytest.mark.parametrize(("shape", "axis"), [((5, 33), 1), ((700, 6), 0), ((2, 5000), 1)])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_product_has_the_same_bits_in_a_maximum_and_in_its_difference_from_it(compiled, shape, axis, dtype):
    def function(x, temperature):
        return jax.nn.softmax(x * temperature, axis), jax.nn.log_softmax(x / 1.7 + x, axis).max(axis)

    weights, best = compiled(function, (sample(shape) * 1e17).astype(dtype), np.asarray(0.83, dtype))
    np.testing.assert_allclose(np.float32(weights).sum(axis), 1, rtol=1e-2)
    assert np.all((np.float32(best) <= 0) & (np.float32(best) > -2))


@pytest.mark.parametrize("narrow", [jnp.bfloat16, np.float16, jnp.float8_e4m3fn, np.int8])
def test_a_conversion_rounds_even_if_it_is_undone_at_once(compiled, narrow):
    def function(x):
        rounded = x.astype(narrow).astype(np.float32)
        return rounded, x - rounded, (x * 2).astype(narrow).astype(np.float32).max()

    x = sample((130,)) * 9
    for pair in zip(compiled(function, x), function(x), strict=True):
        assert_close(*pair, exact=True)


@pytest.mark.parametrize(("shape", "axis"), [((8, 3), 1), ((8, 900), 1), ((900, 40), 0), ((1, 70_000), 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_extremes_report_the_first_of_several_nans(compiled, shape, axis, dtype):
    def function(x):
        return x.max(axis), x.min(axis), x.argmax(axis), x.argmin(axis)

    x = sample(shape).round().astype(dtype)
    x.flat[np.random.default_rng(1).integers(0, x.size, 3 * shape[1 - axis] + 4)] = np.nan
    for pair in zip(compiled(function, x), function(x), strict=True):
        assert_close(*pair, exact=True)


def test_a_function_and_its_inverse_do_not_cancel(compiled):
    def function(x, on=jnp):
        return [
            *(on.log(on.exp(x)), on.exp(on.log(x)), on.log1p(on.expm1(x)), on.sqrt(x * x), on.sqrt(x) ** 2),
            *(x * x / x, x - x, x / x, x * 0, x * 1e30 * 1e-30, 1 / (1 / x), on.exp(x) * on.exp(-x)),
        ]

    x = np.float32([0, 1.5, -3, 120, -120, 1e25, -1e25, np.inf, np.nan])
    with np.errstate(all="ignore"):
        wanted = function(x, np)
    for pair in zip(compiled(function, x), wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_an_unsigned_index_with_its_top_bit_set_is_large(compiled, dtype):
    def function(x, at):
        return (
            lax.dynamic_slice(x, [at], [2]),
            lax.dynamic_update_slice(x, -x[1:2], [at]).argmin(),
            lax.gather(x, at[None], lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="clip"),
        )

    x, at = np.arange(33_000, dtype=np.int32), np.iinfo(dtype).max // 2 + 4
    window, written, element = compiled(function, x, dtype(at))
    assert window.tolist() == x[min(at, x.size - 2) :][:2].tolist()
    assert written == element == min(at, x.size - 1)


@pytest.mark.parametrize("rows", [9, 3000], ids=["rewritten", "in place"])
@pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 0)])
def test_an_update_reads_its_own_array_before_any_of_it_is_written(compiled, rows, source, target):
    def function(x, source, target):
        def shift(_, y):
            return lax.dynamic_update_slice_in_dim(y, lax.dynamic_slice_in_dim(y, source, rows - 1), target, 0)

        return lax.fori_loop(0, 3, shift, x + 1), (x * 2).at[1:].set((x * 2)[-2::-1])

    x = np.arange(rows * 100, dtype=np.int32).reshape(rows, 100)
    shifted, mirrored = x + 1, x * 2
    for _ in range(3):
        shifted[target : target + rows - 1] = shifted[source : source + rows - 1].copy()
    mirrored[1:] = mirrored[-2::-1].copy()
    for pair in zip(compiled(function, x, np.int32(source), np.int32(target)), (shifted, mirrored), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(), (5000,)])
def test_a_donated_argument_is_returned_intact_though_another_result_takes_its_memory(device, shape):
    def function(a, b, c):
        return c * 2, c * 2, b[..., None][..., 0], a, c, a + b

    arguments = [sample(shape, seed=seed) for seed in range(3)]
    text = jax.jit(function, donate_argnums=(0, 1, 2)).lower(*arguments).as_text()
    assert len(read_module(text).aliases) == 3
    for pair in zip(run(text, *arguments, device=device), function(*arguments), strict=True):
        assert_close(*pair)


def test_a_large_window_over_constants_is_computed_and_not_folded(device, compiled):
    def counts(size):
        return lax.reduce_window(jnp.ones((size, size), np.float32), 0.0, lax.add, (7, 7), (1, 1), "SAME")

    graph = optimise(read_module(lowered(partial(counts, 4096))).graph, device.target, Options())
    assert sum(node.op.array.size for node in graph.nodes if isinstance(node.op, ops.Constant)) < 10_000
    along = np.convolve(np.ones(50, np.float32), np.ones(7, np.float32), "same")
    assert_close(compiled(partial(counts, 50))[0], np.outer(along, along))


def test_a_chain_of_updates_that_read_each_other_does_not_multiply_its_code(compiled):
    """If each update were recomputed for each of its three uses, this would never finish compiling."""

    def function(x, first):
        for step in range(40):
            x = x.at[(first + step) % 16].add(x[step % 3] - x[15 - step % 5])
        return x.sum(1)

    x = sample((16, 24), np.int32)
    wanted = x.copy()
    for step in range(40):
        wanted[(2 + step) % 16] += wanted[step % 3] - wanted[15 - step % 5]
    assert compiled(function, x, np.int32(2))[0].tolist() == wanted.sum(1).tolist()


def test_a_chain_of_shuffles_does_not_multiply_its_index_arithmetic(compiled):
    def function(x):
        for _ in range(20):
            x = x.reshape(6, 35).T.reshape(10, 21)[::-1].T.reshape(-1) + 1
        return x

    x = np.arange(210, dtype=np.int32)
    assert_close(compiled(function, x)[0], function(x))


def test_a_short_loop_whose_values_are_each_used_twice_compiles(compiled):
    (got,) = compiled(lambda x: [lax.cumlogsumexp(x)], np.zeros(50_000, np.float32))
    np.testing.assert_allclose(got, np.log(np.arange(1, 50_001)), rtol=1e-5)


def test_records_of_two_widths_share_scratch(device, monkeypatch):
    """An item's rows there have 3 and 19 floats and 24 halves. Without `Indices._unmixed`, `ptxas` 13.0 scales all
    three by 4, so that on a GPU the halves land in the wrong place.
    """

    def function(x, y, z):
        return ((x.sum(1) + y.sum(1))[:, None] * z).astype(jnp.bfloat16)

    arguments = [sample(shape, np.int32).astype(np.float32) for shape in ((33, 3), (33, 19), (24,))]
    options = Options(tuning=Tuning(fewest_records=0, record_threads=32))
    compile_for = partial(compile_source, lowered(function, *arguments), options=options)
    (got,) = call(device.load(compile_for(device.target)), device, arguments)
    assert_close(got, function(*arguments), exact=True)

    def ptx():
        return b"".join(kernel.ptx for kernel in compile_for(replace(H100, keeps_ptx=True)).kernels)

    unmixed = ptx()
    monkeypatch.setattr(Indices, "_unmixed", lambda self, base, terms, element: (terms, element))
    assert ptx() != unmixed, "this program no longer has the hazard"
