"""Products that are mapped and reduced on tensor cores, and never stored."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, in_float64, library_thunks, run

from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.compiler.targets import resolve_target
from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F16, F32
from braze.passes.contractions.ops import Sweep
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.target import H100

FORCED = Tuning(tiled_products=True)


@pytest.fixture(autouse=True)
def _tf32_at_any_size():
    with jax.default_matmul_precision("tensorfloat32"):
        yield


def whole_numbers(dtype, *shapes, seed=0):
    """Their products are exact in every type, so ties are many and results can be compared exactly."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def normal(dtype, *shapes):
    rng = np.random.default_rng(1)
    return [(rng.standard_normal(shape) * 0.5).astype(dtype) for shape in shapes]


def sweeps(function, arguments, target=H100, tuning=None):
    graph = optimise(imported(function, arguments), target, Options(tuning=tuning or Tuning()))
    return [node.op for node in graph.all_nodes() if isinstance(node.op, Sweep)]


def run_forced(gpu, function, arguments, count=1, cores=1):
    target = replace(gpu.target, cores=cores)
    assert len(sweeps(function, arguments, target, FORCED)) == count
    executable = compiled(function, arguments, target, tuning=FORCED)
    assert not library_thunks(executable.thunks, Matmul)
    return run(executable, gpu, arguments)


def assert_exact(results, function, arguments):
    for got, wanted in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.astype(np.float64), np.asarray(wanted).astype(np.float64))


def distances(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def nearest(x, y):
    found = distances(x, y)
    return found.min(1), found.argmin(1)


def causal(scores):
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - axis) for axis in (2, 1))
    return jnp.where(columns <= rows + 3, scores, -jnp.inf)


def capped_attention(q, k, v):
    scores = 5 * jnp.tanh(jnp.einsum("tgrd,sgd->grts", q, k) / 5)
    return jnp.einsum("grts,sgd->tgrd", jax.nn.softmax(causal(scores)), v)


EXACT = {
    "nearest": (nearest, F32, [(37, 20), (77, 20)], 1),
    "down columns": (lambda x, w: (x @ w).argmax(0), BF16, [(70, 33), (33, 19)], 1),
    "both ways": (lambda x, y: (distances(x, y).min(1).sum(), distances(x, y).min(0)), F32, [(64, 5), (65, 5)], 2),
    "everything": (lambda x, w: abs(x.T @ w).sum(), F32, [(16, 21), (16, 96)], 1),
    "batched and masked": (lambda x, y: causal(x @ y.mT).max(2), F16, [(2, 18, 8), (2, 64, 8)], 1),
    "segments": (lambda q, d: jnp.einsum("qk,ntk->qnt", q, d).max(2).sum(0), F32, [(9, 16), (3, 66, 16)], 1),
    "a full side": (lambda x, w, z: (x @ w > z).sum(1), F32, [(17, 7), (7, 67), (17, 67)], 1),
    "times a vector": (lambda x, y, v: jnp.maximum(x @ y.T, 0) @ v, F32, [(20, 6), (70, 6), (70,)], 1),
    "two layers": (lambda x, w, b, u: jax.nn.relu(x @ w + b) @ u, F16, [(19, 12), (12, 75), (75,), (75, 18)], 1),
    "on the right": (lambda x, w, u: u @ abs(x @ w), F32, [(80, 8), (8, 11), (5, 80)], 1),
}


@pytest.mark.parametrize("name", EXACT)
def test_whole_numbers_give_exact_results(gpu, name):
    function, dtype, shapes, count = EXACT[name]
    arguments = whole_numbers(dtype, *shapes)
    assert_exact(run_forced(gpu, function, arguments, count), function, arguments)


@pytest.mark.parametrize("cores", [1, 132])
def test_the_first_extreme_or_nan_wins(gpu, cores):
    def extremes(x, y, shift):
        values = x @ y.T + shift
        return values.argmin(1), values.argmax(1)

    x, y = whole_numbers(F32, (60, 8), (2048 if cores > 1 else 150, 8))
    shift = np.zeros((len(x), len(y)), F32)
    shift[0], shift[1], shift[2, [70, 71, 72, 140]], shift[3, -1], shift[4, 40:] = np.inf, -np.inf, *[np.nan] * 3
    x[5], x[6, 0] = 0, np.nan
    (op,) = sweeps(extremes, (x, y, shift), replace(H100, cores=cores), FORCED)
    assert all(total.in_order for total in op.body.totals)
    assert_exact(run_forced(gpu, extremes, (x, y, shift), cores=cores), extremes, (x, y, shift))


def test_an_initial_index_that_is_not_the_first_loses_ties(gpu):
    def lowest_label(x, y, far):
        def choose(a, b):
            less = (a[0] < b[0]) | (a[0] != a[0])
            return jnp.where(less, a[0], b[0]), jnp.where(less | ((a[0] == b[0]) & (a[1] < b[1])), a[1], b[1])

        labels = jax.lax.broadcasted_iota(jnp.int32, (len(x), len(y)), 1)
        return jax.lax.reduce((x @ y.T + far[:, None], labels), (np.float32(np.inf), np.int32(9)), choose, (1,))

    arguments = [*whole_numbers(F32, (16, 5), (90, 5)), np.array([0, np.inf] * 8, F32)]
    assert_exact(run_forced(gpu, lowest_label, arguments), lowest_label, arguments)


@pytest.mark.parametrize(
    ("function", "dtype", "shapes", "count", "bound"),
    [
        (lambda x, y: jnp.exp(-distances(x, y) / 8).sum(1), F32, [(30, 16), (100, 16)], 1, 2e-4),
        (lambda x, w: jax.nn.logsumexp(x @ w, 1), BF16, [(20, 40), (40, 70)], 1, 8e-3),
        (capped_attention, F32, [(10, 2, 2, 12), (66, 2, 12), (66, 2, 12)], 1, 1e-3),
    ],
)
def test_errors_are_those_of_the_type(gpu, function, dtype, shapes, count, bound):
    arguments = normal(dtype, *shapes)
    (got,) = run_forced(gpu, function, arguments, count)
    assert error(got, in_float64(function, arguments)[0]) < bound


def test_float32_is_rounded_to_tf32_not_cut(tensor_cores):
    x, y = np.full((16, 8), 1 + 2**-10 - 2**-20, F32), np.ones((64, 8), F32)
    x[1, 0], x[2, 0] = np.inf, np.array(2**31 - 1, np.int32).view(F32)
    (got,) = run_forced(tensor_cores, lambda x, y: (x @ y.T).max(1), (x, y))
    np.testing.assert_array_equal(got[:3], [8 + 2**-7, np.inf, np.nan])


def test_every_pass_computes_the_same_bits(gpu):
    def ties(x, y):
        scores = x @ y.T * 1234.567
        return (scores - scores.max(1, keepdims=True)).max(1)

    assert not run_forced(gpu, ties, normal(F32, (16, 8), (64, 8)), 2)[0].any()


@pytest.mark.parametrize(
    ("consume", "dtype", "cores"),
    [
        (lambda scores, kept, v: jax.nn.logsumexp(scores, 1), F32, 9),
        (lambda scores, kept, v: jax.nn.softmax(scores) @ v, F16, 9),
        (lambda scores, kept, v: jax.nn.softmax(scores) @ v, F32, 1),
        (lambda scores, kept, v: jnp.where(kept, jax.nn.softmax(scores) / 0.9, 0) @ v, F32, 1),
        (lambda scores, kept, v: jax.nn.softmax(scores, where=kept) @ v, BF16, 1),
    ],
)
def test_online_softmax_keeps_the_error_rule(gpu, consume, dtype, cores):
    def function(x, w, bias, kept, v):
        return consume(x @ w + bias, kept, v)

    x, w, v = normal(dtype, (16, 8), (8, 200), (200, 5))
    bias, kept = np.zeros((16, 200), dtype), np.random.default_rng(2).random((16, 200)) < 0.9
    x[0] *= 100
    bias[1], bias[2], bias[3] = np.arange(200) * 3, -np.arange(200), 6e4
    bias[4, :150], bias[5], bias[6, 70], bias[7, 199], bias[8, :90] = -np.inf, -np.inf, np.inf, np.nan, -6e4
    kept[[5, 9]] = False
    arguments = x, w, bias, kept, v
    online = run_forced(gpu, function, arguments, cores=cores)
    written = run(
        compiled(function, arguments, gpu.target, algorithm_rewrites=False, generate_products=False), gpu, arguments
    )
    for got, plain, wanted in zip(online, written, in_float64(function, arguments), strict=True):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~finite].astype(np.float64), wanted[~finite])
        assert error(got[finite], wanted[finite]) <= 2 * error(plain[finite], wanted[finite])


@pytest.mark.parametrize(
    ("consume", "dtype", "cores"),
    [(jnp.matmul, F32, 1), (jnp.matmul, BF16, 9), (lambda weights, v: (weights * v[:, 0]).sum(1), F32, 1)],
)
def test_online_softmax_averages_the_largest_values(gpu, consume, dtype, cores):
    def function(x, w, bias, v):
        return consume(jax.nn.softmax(x @ w + bias), v)

    bias = np.zeros((16, 200), dtype)
    bias[1, 100:], bias[2] = 3, -6e4
    v = (np.random.default_rng(2).uniform(0.5, 0.9, (200, 5)) * float(jnp.finfo(dtype).max)).astype(dtype)
    arguments = *normal(dtype, (16, 8), (8, 200)), bias, v
    (got,) = run_forced(gpu, function, arguments, cores=cores)
    assert error(got, in_float64(function, arguments)[0]) < (1e-3 if dtype == F32 else 8e-3)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_gated_softmax_in_float16_does_not_overflow(gpu, dtype):
    def function(x, w, bias, gate, v):
        return (jax.nn.softmax((x @ w + bias).astype(dtype)) * gate).astype(v.dtype) @ v

    x, w, v = normal(F16, (16, 8), (8, 200), (200, 5))
    arguments = x, w, F16.type(3) * (np.arange(200) >= 100), np.linspace(3e4, 6e4, 200).astype(F16), v
    (got,) = run_forced(gpu, function, arguments, 2)
    assert error(got, in_float64(function, arguments)[0]) < 4e-3


def test_online_softmax_of_exact_scores_keeps_the_accuracy_of_float32(gpu):
    def function(x, w, bias):
        return jax.nn.logsumexp(x @ w + bias, 1)

    arguments = [*whole_numbers(F32, (64, 3), (3, 300)), *normal(F32, 300)]
    (plain,) = run(compiled(function, arguments, gpu.target), gpu, arguments)
    (online,), (wanted,) = run_forced(gpu, function, arguments), in_float64(function, arguments)
    assert error(online, wanted) <= 2 * error(plain, wanted)


@pytest.mark.parametrize("hidden", [1000, np.nan])
def test_a_masked_last_key_does_not_move_the_pivot(gpu, hidden):
    def attention(q, k, v, mask):
        scores = jnp.where(mask, jnp.dot(q, k.T, preferred_element_type=F32), -jnp.inf)
        return jnp.dot(jax.nn.softmax(scores).astype(BF16), v, preferred_element_type=F32)

    q, k, v = normal(BF16, (32, 16), (104, 16), (104, 16))  # whole vectors of keys, but not whole turns
    k[-2:] = hidden
    arguments = q, k, v, np.arange(104) < 102
    assert error(run_forced(gpu, attention, arguments)[0], in_float64(attention, arguments)[0]) < 5e-3


def test_sweeps_run_inside_loops(gpu):
    def twice(x, y):
        def walk(x):
            return jax.lax.fori_loop(0, 2, lambda _, x: y[distances(x + 1, y).argmin(1)], x)

        return walk(walk(x)[::-1])

    arguments = whole_numbers(F32, (20, 6), (70, 6))
    assert_exact(run_forced(gpu, twice, arguments, 2), twice, arguments)


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (lambda x, w, b: jax.nn.logsumexp(x @ w + b, 1).sum(), [(64, 8), (8, 70), (70,)]),
        (lambda q, k, v: ((jax.nn.softmax(q @ k.T) @ v) ** 2).sum(), [(65, 8), (64, 8), (64, 6)]),
    ],
)
def test_gradients_compute_the_product_again(gpu, loss, shapes):
    gradients, arguments = jax.grad(loss, (0, 1, 2)), normal(F32, *shapes)
    executable = compiled(gradients, arguments, gpu.target, tuning=FORCED)
    assert sum("sweep" in kernel.entry for kernel in executable.kernels) > 1
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(gradients, arguments), strict=True):
        assert error(got, wanted) < 2e-3


def test_without_rewrites_a_softmax_takes_three_passes(gpu):
    arguments = normal(F32, (4, 1, 2, 8), (64, 1, 8), (64, 1, 8))
    executable = compiled(capped_attention, arguments, gpu.target, algorithm_rewrites=False, tuning=FORCED)
    assert sum("sweep" in kernel.entry for kernel in executable.kernels) == 3
    assert error(run(executable, gpu, arguments)[0], in_float64(capped_attention, arguments)[0]) < 1e-3


def shaped(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "arguments", "count"),
    [
        (nearest, shaped(F32, (100_000, 32), (1000, 32)), 1),
        (nearest, shaped(F32, (100, 64), (1_000_000, 64)), 1),
        (lambda x, w: jax.nn.logsumexp(x @ w, 1), shaped(F32, (8192, 32), (32, 8192)), 1),
        (nearest, shaped(F32, (8192, 1024), (8192, 1024)), 0),
        (nearest, shaped(F32, (100, 8), (100, 8)), 0),
        (lambda x, y: jax.nn.relu(x @ y.T), shaped(F32, (8192, 32), (8192, 32)), 0),
        (lambda x, y: jax.lax.top_k(-distances(x, y), 5), shaped(F32, (8192, 32), (8192, 32)), 0),
        (lambda x, y: (x @ y.T)[::2].max(1), shaped(F32, (8192, 32), (8192, 32)), 1),
        (lambda x, y: (x @ y.T + y @ x.T).max(1), shaped(F32, (8192, 32), (8192, 32)), 1),
        (lambda x, y: jnp.dot(x, y.T, precision="highest").max(1), shaped(F32, (8192, 32), (8192, 32)), 0),
    ],
)
def test_a_product_is_stored_only_where_that_pays(function, arguments, count):
    assert len(sweeps(function, arguments)) == count


def test_older_gpus_use_the_library():
    assert not sweeps(nearest, shaped(F16, (8192, 32), (8192, 32)), replace(H100, architecture="sm_75"))


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", F32), ("sm_80", F16), ("sm_86", BF16), ("sm_120", F32)])
def test_a_wide_sweep_assembles_and_fits_on_other_gpus(architecture, dtype):
    """Compiling checks each launch against the limits of the target."""
    target, depth = resolve_target(architecture), 256 // dtype.itemsize
    arguments = shaped(dtype, (8192, depth), (depth, 2048), (2048, 128))
    executable = compiled(lambda x, w, u: abs(x @ w) @ u, arguments, target, tuning=FORCED)
    assert any("sweep" in kernel.entry for kernel in executable.kernels)
