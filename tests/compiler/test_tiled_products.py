"""Products on tensor cores, with the work that their kernels take in."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, normal, run, shaped
from jax import lax

from braze.cost.tensor_cores import Tiling
from braze.cost.tuning import Tuning
from braze.ir.types import BF16, F16, F32, I8, I32, U8
from braze.passes.contractions import direct
from braze.plan.contractions import finishers
from braze.runtime.executable.thunks import KernelThunk, leaves
from braze.runtime.libraries.matmul import E4M3, E5M2
from braze.runtime.target import H100

FORCED = Tuning(tiled_products=True)


def launches(executable):
    thunks = list(leaves(executable.thunks))
    assert all(isinstance(thunk, KernelThunk) for thunk in thunks), thunks
    return len(thunks), sum("tiled_dot" in thunk.spec.name or "sweep" in thunk.spec.name for thunk in thunks)


def check(tensor_cores, function, arguments, kernels=None, tolerance=6e-3, cores=None, **tuning):
    with jax.default_matmul_precision("tensorfloat32"):
        executable = compiled(
            function,
            arguments,
            replace(tensor_cores.target, cores=cores or tensor_cores.target.cores),
            tuning=replace(FORCED, **tuning),
        )
    for got, wanted in zip(run(executable, tensor_cores, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < tolerance
    assert launches(executable)[1]
    assert kernels is None or launches(executable)[0] == kernels


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("spelling", ["mk,kn->mn", "km,kn->mn", "mk,nk->mn", "km,nk->nm"])
def test_every_layout(tensor_cores, spelling, dtype):
    sizes, (left, right) = {"m": 136, "n": 88, "k": 200}, spelling[:5].split(",")
    arguments = [normal(*map(sizes.get, axes), dtype=dtype) for axes in (left, right)]
    check(tensor_cores, lambda a, b: jnp.einsum(spelling, a, b), arguments, None if dtype == F32 else 1)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(1, 1, 9, 3), (3, 65, 257, 17), (1, 300, 24, 64), (2, 7, 130, 129), (150, 16, 8, 16), (1, 40, 40, 4100)],
)
def test_odd_sizes(tensor_cores, batch, m, n, k):
    check(tensor_cores, jnp.matmul, [normal(batch, m, k, dtype=BF16), normal(batch, k, n, dtype=BF16)])


@pytest.mark.parametrize("cores", [2, None])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [(1, 520, 24, 1000), (3, 36, 260, 900), (2, 332, 40, 20), (1, 257, 8, 2100)]
)
def test_the_larger_float32_operand_of_a_weight_gradient_is_not_transposed(
    tensor_cores, batch, m, n, k, cores, works, monkeypatch
):
    monkeypatch.setattr(direct, "pass_clocks", lambda moved, _: 100 * moved)  # as if they were large
    monkeypatch.setattr(direct, "worker_clocks", lambda _: 1e6)
    monkeypatch.setattr(direct, "direct_clocks", direct.direct_clocks.__wrapped__)
    check(tensor_cores, lambda x, g: x.mT @ g, [normal(batch, k, m), normal(batch, k, n)], tolerance=1e-3, cores=cores)
    assert works[-1].turns_left
    assert works[-1].rows == max(m, n)


def _gated(x, gate, up):
    return jax.nn.silu(x @ gate) * (x @ up)


def _lstm_cell(x, w, b, c):
    i, f, g, o = jnp.split(x @ w + b, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return c, jax.nn.sigmoid(o) * jnp.tanh(c)


def _rotated(x, w, cos, sin):
    a, b = jnp.split((x @ w).reshape(len(x), -1, 128).astype(float), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _statistics(x, w):
    y = x @ w
    return y, y.astype(float).sum(0), jnp.square(y.astype(float)).mean(0)


def _written_into_a_stack(x, w, stack):
    return lax.dynamic_update_slice(stack + 1, (x @ w)[None], (jnp.argmax(stack[:, 0, 0]), 0, 0))


X, W = (200, 72), (72, 328)
FUSED = {
    "bias, gelu and residual": (lambda x, w, b, r: jax.nn.gelu(x @ w + b) + r, [X, W, (328,), (200, 328)], 1),
    "two results": (lambda x, w: (y := x @ w, jnp.tanh(y).astype(float)), [X, W], 1),
    "a gate": (_gated, [X, W, W], 1),
    "a gate in one matrix": (lambda x, w, b: jax.nn.glu(x @ w + b), [X, (72, 272), (272,)], 1),
    "the gates of an LSTM": (_lstm_cell, [X, (72, 256), (256,), (200, 64)], 1),
    "a rotary embedding": (_rotated, [X, (72, 256), (200, 1, 64), (200, 1, 64)], 1),
    "heads moved outwards": (lambda x, w: (x @ w).reshape(200, 3, 64).swapaxes(0, 1) * 2, [X, (72, 192)], 1),
    "sums down columns": (_statistics, [X, W], 3),
    "maxima along rows": (lambda x, w: (x @ w).max(1), [(200, 264), (264, 328)], 2),
    "a norm for each head": (lambda x, w: jnp.square(x @ w).reshape(200, 3, 64).sum(2), [(200, 264), (264, 192)], 2),
    "a loss": (lambda x, w, y: jnp.square(x @ w - y).astype(float).mean(), [X, W, (200, 328)], 2),
    "a concatenation": (lambda x, w, r: jnp.concatenate([x @ w, r], 1), [X, W, (200, 8)], 2),
    "an update of a stack": (_written_into_a_stack, [X, W, (3, 200, 328)], None),
    "an update of the result": (lambda x, w, r: (x @ w).at[jnp.argmax(r[:3])].add(r), [X, W, (328,)], None),
    "a slice of a stack": (lambda x, w: x @ w[jnp.argmax(x[0, :3])], [X, (3, *W)], 1),
    "a broadcast batch": (lambda x, w: jnp.broadcast_to(x, (3, *X)) @ w, [X, (3, *W)], 1),
    "heads as the depth": (lambda x, w: jnp.einsum("htd,hdn->tn", x, w), [(3, 200, 64), (3, 64, 40)], 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_the_work_around_a_product_is_in_its_kernel(tensor_cores, name):
    function, shapes, kernels = FUSED[name]
    arguments = [normal(*shape, dtype=BF16, mean=index / 16, spread=0.5) for index, shape in enumerate(shapes)]
    check(tensor_cores, function, arguments, kernels, 1e-2)


@pytest.mark.parametrize("name", ["bias, gelu and residual", "a gate", "sums down columns"])
@pytest.mark.parametrize("cores", [1, 3])
def test_every_tiling(tensor_cores, name, cores, monkeypatch):
    function, shapes, _ = FUSED[name]
    arguments = [normal(*shape, dtype=BF16, spread=0.5) for shape in shapes]
    tilings = [Tiling(2, 128, 64, 0, 1, alternates=True), Tiling(2, 64, 64, 0, 1), Tiling(1, 64, 64, 0, 2)]
    for tiling in tilings:
        tiling = tiling._replace(on_hopper=tensor_cores.target.has_warpgroup_products)
        monkeypatch.setattr(finishers, "best_tiling", lambda *_, tiling=tiling: (0, tiling))
        check(tensor_cores, function, arguments, tolerance=1e-2, cores=cores)


@pytest.fixture
def works(monkeypatch):
    """What each kernel on tensor cores is planned for."""
    found, best = [], finishers.best_tiling
    monkeypatch.setattr(finishers, "best_tiling", lambda work, target: found.append(work) or best(work, target))
    return found


@pytest.mark.parametrize(
    ("dtype", "shape", "tiling"),
    [
        (BF16, (1, 650, 72), Tiling(2, 256, 64, 0, 1)),
        (F32, (2, 333, 40), Tiling(2, 128, 32, 0, 1)),
        (F16, (1, 456, 64), Tiling(1, 192, 64, 0, 1)),
        (F32, (1, 384, 64), Tiling(2, 64, 32, 0, 1, alternates=True)),
    ],
)
def test_a_symmetric_result_is_mirrored(tensor_cores, works, dtype, shape, tiling, monkeypatch):
    def steps(x, other):
        gram = x @ x.mT
        return gram + other, (0.5 * gram + gram @ gram) @ x

    arguments = [normal(*each, dtype=dtype, spread=0.2) for each in (shape, (shape[1], shape[1]))]
    monkeypatch.setattr(
        direct, "direct_clocks", lambda work, _: (1e6 * (sum(work.computed) + work.turns_left - work.is_symmetric), 1)
    )
    tiling = tiling._replace(on_hopper=tensor_cores.target.has_warpgroup_products)
    monkeypatch.setattr(finishers, "best_tiling", lambda work, _: works.append(work) or (0, tiling))
    check(tensor_cores, steps, arguments, cores=2)
    assert sum(work.is_symmetric for work in works) == 2


def test_a_symmetric_product_is_cut_along_a_long_sum(tensor_cores, works, monkeypatch):
    monkeypatch.setattr(direct, "direct_clocks", lambda work, _: (1e6 - 1e5 * work.is_symmetric, 3))
    check(tensor_cores, lambda x: x.T @ x, [normal(700, 264, dtype=BF16)], 2)
    assert works[0].is_symmetric and works[0].bounded


@pytest.mark.parametrize(
    ("left", "right", "result", "shape"),
    [
        (I8, I8, I32, (130, 264, 300)),
        (U8, U8, I32, (9, 40, 4100)),
        (E4M3, E4M3, BF16, (130, 264, 300)),
        (E5M2, E4M3, F32, (70, 192, 1030)),
        (E4M3, E5M2, F16, (200, 24, 16)),
    ],
    ids=str,
)
@pytest.mark.parametrize("cores", [1, 132])
def test_bytes_are_multiplied_as_they_are(gpu, works, left, right, result, shape, cores):
    def scaled(x, w, rows):
        return lax.dot(x, w, preferred_element_type=result) * rows

    if not gpu.target.has_warpgroup_products:
        pytest.skip("needs Hopper")
    (m, n, k), rng, most = shape, np.random.default_rng(0), 128 if result == I32 else 3
    x, w = (rng.integers(-most, most, size).astype(dtype) for size, dtype in (((m, k), left), ((k, n), right)))
    arguments = x, w, 2 ** rng.integers(0, 3, (m, 1)).astype(result)
    (got,) = run(compiled(scaled, arguments, replace(gpu.target, cores=cores), tuning=FORCED), gpu, arguments)
    np.testing.assert_array_equal(got, (x.astype(float) @ w.astype(float)).astype(result) * arguments[2])
    assert [work.itemsize for work in works] == [1]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_odd_rows_are_widened_for_all_that_follows(gpu, works, dtype):
    def loss(w, bias, x, labels):
        logits = (x @ w + bias).astype(float).reshape(3, -1, len(bias))
        picked = jnp.take_along_axis(logits, labels, 2)[..., 0]
        return (jax.nn.logsumexp(logits, 2) - picked).sum(), (logits.min(2), logits.max(0))

    arguments = [normal(*shape, dtype=dtype, spread=0.2) for shape in ((264, 131), (131,), (300, 264))]
    labels, step = np.arange(300, dtype=np.int32).reshape(3, -1, 1) % 131, jax.value_and_grad(loss, (0, 1), True)
    check(gpu, step, [*arguments, labels], tolerance=1e-2, smallest_widened_bytes=0)
    assert {work.widths[0] for work in works if work.depth == 264} == {144 if dtype == BF16 else 136}


@pytest.mark.parametrize("order", [1, -1])
def test_products_that_are_widened_differently_can_meet(gpu, order):
    def function(x, y, w):
        first, second = (x @ w, jnp.matmul(y, w, preferred_element_type=float))[::order]
        return first + second

    arguments = [normal(*shape, dtype=BF16) for shape in ((64, 32), (64, 32), (32, 1041))]
    check(gpu, function, arguments, smallest_widened_bytes=0)


def test_a_huge_result_is_not_stored_at_two_widths():
    assert compiled(jnp.matmul, [shaped(8192, 768), shaped(768, 50257)], H100).arena_bytes < 256 << 20


def test_a_product_does_not_share_a_kernel_with_one_that_it_reads(tensor_cores):
    def series(a, x, y):
        return a @ y + (once := a @ x) + a @ once

    x = normal(2, 128, 64, dtype=BF16)
    check(tensor_cores, series, [normal(128, 128, dtype=BF16), *x])


def test_products_share_a_kernel_only_if_some_tiling_holds_them_all(tensor_cores):
    def gates(x, *weights):
        a, b, c, d = (x.astype(BF16) @ each.astype(BF16) for each in weights)
        return a * b + c * d

    check(tensor_cores, gates, list(normal(5, 64, 64, spread=9).astype(I8)))


def test_the_gradient_of_a_relu_keeps_only_its_result(gpu):
    def loss(w, bias, u, x):
        return jnp.square(jax.nn.relu(x @ w + bias) @ u).astype(float).sum()

    step, shapes = jax.grad(loss, (0, 1, 2)), [(264, 272), (272,), (272, 264), (256, 264)]
    check(gpu, step, [np.round(normal(*shape, dtype=BF16)) for shape in shapes])
    large = [shaped(*({264: 512, 272: 8192, 256: 8192}[n] for n in shape), dtype=BF16) for shape in shapes]
    assert compiled(step, large, H100).arena_bytes < 2.3 * 2 * 8192**2


@pytest.mark.parametrize(("rows", "tiled"), [(1, 0), (2, 1), (4, 1)])
def test_from_two_rows_a_large_matrix_goes_to_tensor_cores(rows, tiled):
    arguments = shaped(rows, 4096, dtype=BF16), shaped(4096, 16384, dtype=BF16)
    assert launches(compiled(jnp.matmul, arguments, H100))[1] == tiled


def test_a_paged_operand_is_read_in_place(tensor_cores):
    pages, table = normal(40, 16, 64, dtype=BF16), np.random.default_rng(0).integers(0, 40, (2, 11), np.int32)

    def scores(x, pages, table):
        return jnp.einsum("bmd,bnd->bmn", x, pages.at[table].get(mode="clip").reshape(2, -1, 64))

    check(tensor_cores, scores, [normal(2, 24, 64, dtype=BF16), pages, table], 1)


@pytest.fixture
def without_copies(monkeypatch):
    """At these sizes a copy of an operand would be quicker than the kernel's workers are."""
    monkeypatch.setattr(direct, "pass_clocks", lambda *_: 1e9)


@pytest.mark.usefixtures("without_copies")
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_workers_transpose_and_align_operands(tensor_cores, dtype):
    check(tensor_cores, lambda a, b: a.T @ b, [normal(203, 135, dtype=dtype), normal(203, 77, dtype=dtype)], 1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("without_copies")
def test_quantised_weights_are_converted_as_they_are_loaded(tensor_cores, transposed):
    weights = np.random.default_rng(0).integers(-128, 128, (384, 264), np.int8)

    def product(x, w, scales):
        w = (w.astype(x.dtype).reshape(3, 128, -1) * scales).reshape(w.shape)
        return x[:, :264] @ w.T if transposed else x @ w

    check(tensor_cores, product, [normal(20, 384, dtype=BF16), weights, normal(3, 1, 264, dtype=BF16)], 1)


def test_a_carry_is_replaced_in_place(tensor_cores):
    def layers(x, h, w):
        return lax.scan(lambda h, w: (h + jnp.tanh(x @ w), None), h, w)[0]

    check(tensor_cores, layers, [normal(*shape, dtype=BF16) for shape in (X, (200, 328), (5, *W))], tolerance=1e-2)


@pytest.mark.parametrize("name", ["bias, gelu and residual", "a gate", "sums down columns"])
def test_large_kernels_keep_to_their_registers(name):
    function, shapes, _ = FUSED[name]
    arguments = [shaped(*({200: 8192, 72: 2048, 328: 4096}[n] for n in shape), dtype=BF16) for shape in shapes]
    executable = compiled(function, arguments, H100)
    assert launches(executable)[1] == 1
    assert not any(kernel.spill_bytes for kernel in executable.kernels)
