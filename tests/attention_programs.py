"""Attention as programs write it. Arrays are [batch, length, head, feature] unless a program says otherwise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from imported_programs import sample
from workloads.layers import attention

from braze.ir.types import BF16, F16, F32

BATCH, LENGTH, HEADS, FEATURES = SHAPE = (2, 24, 4, 16)


def wide(array):
    """Float32, or float64 in the reference."""
    return jnp.promote_types(array.dtype, F32)


def plain(q, k, v, adjust=lambda scores: scores, softmax=jax.nn.softmax):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=wide(q)) * 0.3
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(adjust(scores)).astype(v.dtype), v)


def causal(scores, fill=-1e30):
    return jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, fill)


def like_flax(q, k, v, keep=None):
    """The scale is on the query, masks are floats, and everything is in the narrow type."""
    scores = jnp.einsum("...qhd,...khd->...hqk", q / jnp.sqrt(12).astype(BF16).astype(q.dtype), k)
    index = jnp.broadcast_to(jnp.arange(q.shape[-3]), q.shape[:-2])
    mask = (index[..., None] >= index[..., None, :])[..., None, :, :].astype(F32)
    if keep is not None:
        mask = jnp.logical_and(mask, keep[:, None, None, :]).astype(F32)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(BF16).min)), v)


def heads_first(q, k, v):
    """With the keys along the rows of the scores, and a mask that says what to hide."""
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    scores = k @ q.mT / 4
    hidden = jnp.arange(k.shape[2])[:, None] > jnp.arange(q.shape[2])
    weights = jnp.exp(
        (scores := jnp.where(hidden, -jnp.inf, scores)) - jax.lax.stop_gradient(scores.max(2)[:, :, None])
    )
    return (weights * (1 / weights.sum(2, keepdims=True))).mT @ v


def with_mask_as_argument(q, k, v):
    def layer(q, k, v, mask):
        return plain(q, k, v, lambda scores: jnp.where(mask, scores, -1e30))

    return jax.checkpoint(layer)(q, k, v, jnp.tri(LENGTH))


def from_one_projection(qkv):
    q, k, v = (part.reshape(SHAPE) for part in jnp.split(qkv, 3, -1))
    return plain(q, k, v, causal).reshape(BATCH, LENGTH, -1)


def with_gradients(function, differentiated):
    """Takes a gradient for the result, and then the function's arguments."""

    def both(cotangent, *arguments):
        result, pullback = jax.vjp(
            lambda *given: function(*given, *arguments[differentiated:]), *arguments[:differentiated]
        )
        return result, pullback(cotangent)

    return both


def inputs(dtype=BF16, keys=LENGTH, key_heads=HEADS, shape=SHAPE, size=1.0):
    other = (*shape[:-3], keys, key_heads, shape[-1])
    q, k = ((size * sample(each, F32, seed)).astype(dtype) for seed, each in enumerate((shape, other)))
    return q, k, sample(other, dtype, 2)


KEPT = np.arange(LENGTH) >= np.array([[0], [5]])
"""Padding on the left, so that under a causal mask the first queries see nothing."""
TRIANGLE = np.tril(np.ones((LENGTH, LENGTH), bool))
nn = jax.nn.dot_product_attention


def added(q, k, v, bias):
    return plain(q, k, v, lambda scores: scores + bias)


def rows_hidden_by(fill, dtype=F32):
    return np.where(KEPT[:, None, None, :] & TRIANGLE, sample((BATCH, 1, LENGTH, LENGTH)), fill).astype(dtype)


# Each has its function and its arguments.
SPELLINGS = {
    "no mask": (plain, inputs(keys=37)),
    "tril": (partial(attention, causal=True), inputs()),
    "remat": (jax.checkpoint(partial(plain, adjust=causal)), inputs()),
    "flax": (like_flax, inputs()),
    "flax, mapped": (jax.vmap(like_flax), inputs(shape=(3, *SHAPE))),
    "flax, padded": (like_flax, (*inputs(), KEPT)),
    "mask through remat": (with_mask_as_argument, inputs()),
    "heads first": (heads_first, inputs(F16)),
    "one projection": (from_one_projection, (sample((BATCH, LENGTH, 3 * HEADS * FEATURES), BF16),)),
    "constant mask": (partial(plain, adjust=lambda s: jnp.where(TRIANGLE, s, -1e9)), inputs()),
    "added mask": (partial(plain, adjust=lambda s: s + (1 - jnp.tri(LENGTH)) * -1e9), inputs()),
    "log softmax": (partial(plain, softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))), inputs()),
    "cached keys": (
        partial(plain, adjust=lambda s: jnp.where(jnp.tri(LENGTH, 40, 16, bool), s, -jnp.inf)),
        inputs(keys=40),
    ),
    "nn, grouped": (partial(nn, is_causal=True), inputs(key_heads=2)),
    "nn, one key head": (nn, inputs(key_heads=1)),
    "nn, window": (partial(nn, local_window_size=(5, 2)), inputs()),
    "nn, mask": (lambda q, k, v, m: nn(q, k, v, mask=m), (*inputs(F16, key_heads=2), rows_hidden_by(0) != 0)),
    "nn, bias": (partial(nn, is_causal=True), (*inputs(key_heads=2), sample((1, HEADS, LENGTH, LENGTH), BF16))),
    "bias of keys": (added, (*inputs(), sample((BATCH, 1, 1, LENGTH)))),
    "rows under -1e9": (added, (*inputs(), rows_hidden_by(-1e9))),
    "rows under the least number": (added, (*inputs(), rows_hidden_by(np.finfo(F32).min))),
    "keys favoured by 1e20": (added, (*inputs(), F32.type(1e20) * ~KEPT[:, None, None])),
    "odd lengths": (added, (*inputs(keys=37, shape=(2, 19, 4, 16)), sample((2, 4, 19, 37), BF16))),
}


def training(name):
    """The program with its gradients, and its arguments."""
    function, arguments = SPELLINGS[name]
    result = jax.eval_shape(function, *arguments)
    differentiated = sum(array.dtype != bool for array in arguments)
    return with_gradients(function, differentiated), (sample(result.shape, result.dtype, 3), *arguments)
