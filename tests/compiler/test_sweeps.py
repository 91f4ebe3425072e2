"""Attention and its relatives, whose scores are never stored."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, in_float64, normal, run, shaped

from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.types import BF16, F16, F32
from braze.passes.contractions.ops import Sweep
from braze.runtime.executable.thunks import KernelThunk, leaves
from braze.runtime.target import H100

FORCED = Tuning(tiled_products=True)


def swept(gpu, function, arguments, sweeps):
    with jax.default_matmul_precision("tensorfloat32"):
        executable = compiled(function, arguments, gpu.target, tuning=FORCED)
    names = [thunk.spec.name for thunk in leaves(executable.thunks) if isinstance(thunk, KernelThunk)]
    assert sum("sweep" in name for name in names) == sweeps, names
    assert not any("tiled_dot" in name for name in names), names
    return run(executable, gpu, arguments)


def check(gpu, function, arguments, sweeps):
    """The error rule, with XLA's CPU backend for the program as written. TF32 adds an error that it does not have."""
    written = jax.tree.leaves(jax.jit(function)(*arguments))
    results = zip(swept(gpu, function, arguments, sweeps), written, in_float64(function, arguments), strict=True)
    for got, theirs, wanted in results:
        assert error(got, wanted) <= max(2 * error(np.asarray(theirs), wanted), 2e-3)


def attention(weigh):
    def attend(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(float) * q.shape[-1] ** -0.5
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(scores).astype(v.dtype), v)

    return attend


def with_gradients(function):
    def step(*arguments):
        out, back = jax.vjp(function, *arguments)
        return out, back(jnp.cos(out))

    return step


def inputs(queries, keys, width=16, value_width=24, dtype=BF16, heads=2, key_heads=2):
    shapes = (1, queries, heads, width), (1, keys, key_heads, width), (1, keys, key_heads, value_width)
    return [normal(*shape, dtype=dtype, mean=mean) for shape, mean in zip(shapes, (0.0, 0.5, 1.0))]


def causal(scores, fill=-1e30):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, fill)


def dropped(weights):
    kept = jax.random.bits(jax.random.key(0), weights.shape, jnp.uint32) > 1 << 29
    return jnp.where(kept, weights / 0.875, 0)


WEIGHTS = {
    "plain": jax.nn.softmax,
    "causal": lambda s: jax.nn.softmax(causal(s)),
    "a soft cap": lambda s: jax.nn.softmax(causal(3 * jnp.tanh(s / 3), -jnp.inf)),
    "an added mask": lambda s: jax.nn.softmax(s + causal(jnp.zeros(s.shape[2:]), -1e4)),
    "dropout": lambda s: dropped(jax.nn.softmax(s)),
    "where": lambda s: jax.nn.softmax(s, where=jnp.tri(*s.shape[2:], -3, dtype=bool)),
    "by logsumexp": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_any_weights(gpu, name):
    check(gpu, attention(WEIGHTS[name]), inputs(70, 150), 2 if name == "by logsumexp" else 1)


@pytest.mark.parametrize("name", ["plain", "a soft cap", "dropout"])
def test_gradients(gpu, name):
    check(gpu, with_gradients(attention(WEIGHTS[name])), inputs(72, 160), 4)


def test_weights_that_are_no_softmax(gpu):
    check(gpu, with_gradients(attention(lambda s: causal(jax.nn.sigmoid(s), 0))), inputs(72, 136), 3)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_other_types_and_odd_sizes(tensor_cores, dtype):
    check(tensor_cores, with_gradients(attention(WEIGHTS["causal"])), inputs(45, 77, 20, 9, dtype), 4)


@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (1, 1024)])
def test_grouped_heads(gpu, queries, keys):
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=queries > 1)

    arguments = inputs(queries, keys, 16, 16, heads=4)
    check(gpu, with_gradients(attend) if queries > 1 else attend, arguments, 4 if queries > 1 else 1)


@pytest.mark.parametrize("change", ["none", "a NaN among the hidden values", "scores below the fill", "empty rows"])
def test_hidden_tiles_are_skipped_only_if_they_add_nothing(tensor_cores, change):
    q, k, v = inputs(384, 384, heads=1, key_heads=1)
    if change == "a NaN among the hidden values":
        v[0, -1, 0, 3] = np.nan
    elif change == "scores below the fill":
        q[0, 5], k[0, :6] = 300, -300
    shift = -2 if change == "empty rows" else 0
    attend = attention(lambda s: jax.nn.softmax(jnp.where(jnp.tri(384, k=shift, dtype=bool), s, -1e4)))
    (got,), (wanted,) = swept(tensor_cores, attend, [q, k, v], 1), in_float64(attend, [q, k, v])
    np.testing.assert_allclose(got.astype(np.float64), wanted, atol=0.03)


def decode(keys, values, new, start):
    def step(carry, token):
        *caches, at = carry
        k, v = (cache.at[jnp.arange(len(at)), at].set(token[:, 0, :2]) for cache in caches)
        mask = (jnp.arange(k.shape[1]) <= at[:, None])[:, None, None]
        return (k, v, at + 1), jax.nn.dot_product_attention(token, k, v, mask=mask)

    return jax.lax.scan(step, (keys, values, start), new)[1]


@pytest.mark.parametrize("change", ["none", "a NaN in the cache", "an infinity in a new row"])
def test_decoding_in_a_loop_skips_only_what_adds_nothing(gpu, change):
    keys, values = (normal(2, 1024, 2, 16, dtype=BF16, mean=mean) for mean in (0.0, 1.0))
    arguments = keys, values, normal(3, 2, 1, 4, 16, dtype=BF16), np.array([126, 700], np.int32)
    if change == "a NaN in the cache":
        values[0, -1, 0, 3] = np.nan
    elif change == "an infinity in a new row":
        arguments[2][1, 1, 0, 0, 5] = np.inf
    (got,), (wanted,) = swept(gpu, decode, arguments, 1), in_float64(decode, arguments)
    np.testing.assert_allclose(got.astype(np.float64), wanted, atol=0.03)


def test_a_decoding_loop_reads_its_cache_only_in_bounded_sweeps():
    cache = shaped(32, 4096, 2, 128, dtype=BF16)
    arguments = cache, cache, shaped(64, 32, 1, 4, 128, dtype=BF16), shaped(32, dtype=np.int32)
    graph = optimise(imported(decode, arguments), H100, Options())
    (body,) = (node.op.body for node in graph.nodes if isinstance(node.op, ops.While))
    assert [node.op.bounded for node in body.nodes if isinstance(node.op, Sweep)] == [True]
    assert all(node.operands[0].type.size < 1 << 20 for node in body.nodes if isinstance(node.op, ops.Reduce))


def test_a_row_that_is_hidden_by_infinities_is_nan(gpu):
    attend = attention(lambda s: jax.nn.softmax(jnp.where(jnp.tri(40, 64, -1, dtype=bool), s, -jnp.inf)))
    (got,) = swept(gpu, attend, inputs(40, 64), 1)
    assert np.isnan(got[0, 0]).all() and np.isfinite(got[0, 1:]).all()


def test_a_bias_and_a_mask_from_memory(tensor_cores):
    def attend(q, k, v, bias, is_real):
        return attention(lambda s: jax.nn.softmax(jnp.where(is_real, s + bias, -1e9)))(q, k, v)

    check(tensor_cores, attend, [*inputs(70, 150), normal(2, 70, 150, dtype=BF16), normal(150) > -1], 1)


def test_the_nearest_centre(tensor_cores):
    def nearest(points, centres):
        return (jnp.square(centres).sum(1) - 2 * points @ centres.T).argmin(1)

    arguments = [np.round(normal(*shape, spread=4)) for shape in ((100, 40), (600, 40))]
    (got,) = swept(tensor_cores, nearest, arguments, 1)
    np.testing.assert_array_equal(got, nearest(*arguments))


@pytest.mark.parametrize("outputs", [1, 10])
def test_two_narrow_layers(tensor_cores, outputs):
    arguments = [normal(*shape, dtype=BF16, spread=0.3) for shape in ((200, 48), (48, 96), (96,), (96, outputs))]
    check(tensor_cores, lambda x, w, b, out: jnp.tanh(x @ w + b) @ out, arguments, 1)


def test_attention_with_a_sink(tensor_cores):
    def attend(q, k, v, sink):
        def weigh(scores):
            column = jnp.broadcast_to(sink, (*scores.shape[:3], 1))
            return jax.nn.softmax(jnp.concatenate([causal(scores), column], -1))[..., :-1]

        return attention(weigh)(q, k, v)

    check(tensor_cores, with_gradients(attend), [*inputs(72, 136), normal(2, 1, 1)], 4)


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_cross_entropy_stores_no_logits(gpu, in_batch):
    def loss(x, w, labels):
        logits, labels = x @ w.T, jnp.arange(len(x)) if in_batch else labels
        return (jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]).mean()

    arguments = normal(100, 24), normal(150, 24, spread=0.3), np.arange(100, dtype=np.int32) * 7 % 150
    check(gpu, jax.value_and_grad(loss, (0, 1)), arguments, 3)


def test_the_gradient_of_a_learned_scale(gpu):
    def attend(q, k, v, scale):
        return attention(lambda scores: jax.nn.softmax(causal(scores * scale)))(q, k, v)

    check(gpu, with_gradients(attend), [*inputs(72, 136), normal(2, 1, 1)], 4)


@pytest.mark.parametrize("widened", [False, True])
def test_float32_scores_of_bfloat16_inputs(gpu, widened):
    def attend(q, k, v):
        q, k = (q.astype(float), k.astype(float)) if widened else (q, k)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=float) / 4
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(causal(scores)).astype(v.dtype), v)

    check(gpu, with_gradients(attend), inputs(256, 256, heads=1, key_heads=1), 4)


def test_tiles_whose_columns_are_all_hidden(tensor_cores):
    def shown(x, w):
        return jnp.where(jnp.tri(1024, 256, -900, dtype=bool), x @ w, 0).astype(float).sum(1)

    arguments = [np.round(normal(*shape, dtype=BF16)) for shape in ((1024, 8), (8, 256))]
    executable = compiled(shown, arguments, replace(tensor_cores.target, cores=1), tuning=FORCED)
    np.testing.assert_array_equal(run(executable, tensor_cores, arguments)[0], shown(*arguments))


def test_scores_may_be_too_many_for_any_memory():
    arguments = [shaped(1, 1 << 16, 8, 64, dtype=BF16)] * 3
    assert compiled(with_gradients(attention(WEIGHTS["causal"])), arguments, H100).arena_bytes < 1 << 30
