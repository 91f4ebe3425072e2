"""Random JAX programs of the kinds whose sums a compiler regroups, or whose temporaries it may enlarge.

Each family takes the decisions, a float type and `size`. That chooses from its first list for a program that will run,
and from its second for one that is only planned and may be huge. A function takes its types from its arguments, so
given float64 it computes the reference.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fuzz.real_data import DISTRIBUTIONS, Argument, floats, weights, with_special

BF16, F16, F32, FLOAT8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
ACTIVATIONS = [lambda x: x, jnp.tanh, jax.nn.relu, jax.nn.gelu, jax.nn.silu]


def _wide(x):
    return x.astype(jnp.promote_types(x.dtype, F32))


def _perhaps_with_gradient(rng, function, arguments, count, dtype):
    """Half of the time, the function also returns the gradients of its first `count` arguments."""
    if rng.random() >= 0.5:
        return function, arguments
    result = jax.eval_shape(function, *(argument.type for argument in arguments))
    cotangent = floats(rng, result.shape or (1,), dtype, sizes=[3], among=["normal", "offset", "sparse"])
    if len(result.shape) > 1 and rng.random() < 0.3:
        cotangent = cotangent.edited("few rows", lambda _, w: w * (np.arange(w.shape[-2]) < 4)[:, None])

    def both(w, *given):
        result, back = jax.vjp(lambda *first: function(*first, *given[count:]), *given[:count])
        return result, *back(w.reshape(result.shape).astype(result.dtype))

    return both, [cotangent, *arguments]


def statistics(rng, dtype, size):
    """Long reductions along either axis, of an array or of a table that is computed from two vectors."""
    length, others = size([300, 2500, 16_000, 70_000], [20_000, 70_000]), size([1, 3, 8], [4000, 20_000])
    axis = rng.choice([0, 1])
    shape = (length, others) if axis == 0 else (others, length)
    reduction = rng.choice(
        [
            *(jnp.sum, jnp.mean, jnp.var, jnp.std, jax.nn.logsumexp),
            lambda x, axis: jnp.linalg.norm(x, axis=axis),
            lambda x, axis: (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-3),
        ]
    )
    if rng.random() < size([0.15], [0.7]):
        arguments = [floats(rng, (extent,), dtype, sizes=[3]) for extent in shape]
        return lambda a, b: reduction(jnp.sin(a[:, None] * b), axis), arguments
    arguments = [with_special(rng, floats(rng, shape, dtype, sizes=[3, 30, 1000, 1e6] if dtype == F32 else [3, 30]))]
    return _perhaps_with_gradient(rng, lambda x: reduction(_wide(x), axis), arguments, 1, dtype)


def cumulative(rng, dtype, size):
    """Prefixes, asked for by name or as a tree."""
    length, others, axis = size([40, 300, 3000, 40_000], [100_000]), size([1, 3, 8], [1000]), rng.choice([0, 1])
    shape, reverse = (length, others) if axis == 0 else (others, length), rng.random() < 0.3
    tree = partial(lax.associative_scan, axis=axis, reverse=reverse)
    decay = rng.choice([0.3, 0.01])

    def recurrence(x):
        return tree(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1 - decay * jax.nn.sigmoid(x), x))[1]

    functions = [
        lambda x: lax.cumsum(x, axis, reverse),
        lambda x: lax.cumprod(1 + jnp.tanh(x) / length, axis, reverse),
        lambda x: lax.cumlogsumexp(x, axis, reverse),
        *(partial(tree, combiner) for combiner in (jnp.add, jnp.add, jnp.maximum, jnp.logaddexp)),
        recurrence,
    ]
    among = [*DISTRIBUTIONS, "constant", "constant"]  # a tree adds equal terms almost exactly
    chosen = rng.choice(functions), [with_special(rng, floats(rng, shape, dtype, sizes=[3, 30], among=among))]
    return _perhaps_with_gradient(rng, *chosen, 1, dtype) if chosen[0] is recurrence else chosen


def ledger(rng, dtype, size):
    """A long loop that adds terms to a balance and takes others away, which may be the same in another order."""
    iterations, accounts, width = size([50, 600, 4000], [200_000]), size([1, 5], [64]), size([8, 16, 40], [64])
    term = rng.choice(
        [lambda x: x.sum(-1), lambda x: (x * x).sum(-1), lambda x: jnp.einsum("aw,aw->a", x, x), lambda x: x[:, 0]]
    )
    balances, reverse, keeps_history = rng.random() < 0.6, rng.random() < 0.3, rng.random() < 0.3

    def function(start, inflow, outflow):
        def step(balance, flows):
            balance = balance + term(flows[0]) - term(flows[1])
            return balance, balance if keeps_history else None

        return lax.scan(step, start, (inflow, inflow[..., ::-1] if balances else outflow), reverse=reverse)

    flows = floats(rng, (iterations, accounts, width), dtype, sizes=[3, 30, 500] if dtype == F32 else [3])
    return function, [floats(rng, (accounts,), dtype, sizes=[3]), flows, flows]


def recurrent(rng, dtype, size):
    """A recurrent layer, whose weights' gradients are sums over its steps."""
    steps, batch, width = size([12, 150, 300], [4000, 50_000]), size([1, 4], [64]), size([16, 64], [256, 1024])
    remat = jax.checkpoint if rng.random() < 0.3 else lambda step: step

    def function(recurrent, incoming, xs):
        def step(h, x):
            return (h := jnp.tanh(h @ (0.5 * recurrent) + x @ incoming)), h

        return lax.scan(remat(step), jnp.zeros_like(xs[0]), xs)[1]

    matrix, xs = weights((width, width), dtype), floats(rng, (steps, batch, width), dtype, sizes=[2], scale=0.3)
    return _perhaps_with_gradient(rng, function, [matrix, matrix, xs], 2, dtype)


def mapped(rng, dtype, size):
    """`lax.map` over a network or its gradient, which is how a program bounds its memory."""
    rows, width, layers = size([30, 200], [50_000, 200_000]), size([16, 48], [256, 512]), size([2, 3], [6, 20])
    activation, batch, differentiates = rng.choice(ACTIVATIONS), rng.choice([None, 10]), rng.random() < 0.7

    def function(x, w):
        def network(row):
            for layer in w:
                row = activation(row @ layer)
            return row.sum()

        saliency = (lambda row: jnp.square(jax.grad(network)(row)).sum()) if differentiates else network
        return lax.map(saliency, x, batch_size=batch)

    return function, [floats(rng, (rows, width), dtype, sizes=[3]), weights((layers, width, width), dtype)]


def attention(rng, dtype, size):
    """Masks that leave rows empty, diffuse and sharp rows, keys and values with a mean, and extreme numbers."""
    (heads, length), width = size([(1, 64), (1, 64), (2, 150), (4, 512)], [(32, 4096)]), size([16, 32, 64], [64, 128])
    shape, lowest = (heads, length, width), float(np.finfo(F32).min)
    fill, sharpness = rng.choice([-np.inf, -1e9, lowest, -1e4]), rng.choice([1, 1, 4])
    masking, is_causal = rng.choice([None, "random", "padding", "added padding"]), rng.random() < 0.5
    zeroes_empty_rows, looks_up = rng.random() < 0.3, rng.random() < 0.3

    def function(q, k, v, shown):
        q = jnp.where(jnp.arange(length)[:, None] < 4, 2.5 * lax.stop_gradient(k) + q / 64, q) if looks_up else q
        scores = _wide(jnp.einsum("hqd,hkd->hqk", q, k)) * (sharpness * width**-0.5)
        if is_causal:
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, fill)
        if masking == "added padding":
            scores += jnp.where(shown, 0, lowest).astype(scores.dtype)
        elif masking:
            scores = jnp.where(shown, scores, fill)
        result = jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v)
        return jnp.where(jnp.isnan(result), 0, result) if zeroes_empty_rows else result

    among = ["normal", "offset", "offset columns", "outliers"]
    q, k, v = (floats(rng, shape, dtype, sizes=[2, 4], among=among[:count]) for count in (1, 4, 4))
    if dtype != F16 and rng.random() < 0.1:
        v = v.edited("huge", lambda _, v: 1e37 + 1e35 * v)
    if masking == "random":
        shown = Argument("random", (length, length), bool, lambda rng: rng.random((length, length)) < 0.5)
    else:
        shown = Argument("left padding", (length,), bool, lambda rng: np.arange(length) >= rng.integers(1, 30))
    return _perhaps_with_gradient(rng, function, [q, with_special(rng, k), v, shown], 3, dtype)


def dense(rng, dtype, size):
    """A product with a factor before it, and a bias, an activation and a residual after it."""
    m, k, n = size([1, 24, 96], [16_384]), size([32, 256, 3000], [4096]), size([16, 80], [16_384])
    activation, factor, adds = rng.choice(ACTIVATIONS), rng.choice([1, 1, 4, 0.3]), rng.random() < 0.4

    def function(x, w, bias, residual):
        y = activation((x * factor) @ w + bias)
        return y + residual if adds else y

    x, bias, residual = (floats(rng, shape, dtype, sizes=[3, 30]) for shape in ((m, k), (n,), (m, n)))
    w = floats(rng, (k, n), dtype, sizes=[3], scale=k**-0.5)
    return _perhaps_with_gradient(rng, function, [with_special(rng, x), w, bias, residual], 3, dtype)


def float8(rng, dtype, size):
    """A product of float8 that the program converts first, with scales before or after it."""
    m, k, n = size([16, 48], [8192]), size([256, 4096], [8192]), size([32, 64], [8192])
    scales_first, (s, t) = rng.random() < 0.6, rng.choice([(1, 1), (0.5, 4), (0.3, 0.7)])

    def function(a, b, s, t):
        a, b = a.astype(s.dtype), b.astype(s.dtype)
        return (a * s) @ (b * t).T if scales_first else (a @ b.T) * s * t

    a = floats(rng, (m, k), FLOAT8, sizes=[9, 30], among=["normal", "offset", "wide range"])
    b = floats(rng, (n, k), FLOAT8, sizes=[9, 30], among=["normal", "offset", "cancelling", "cancelling"])
    return function, [a, b, Argument("scale", (), BF16, lambda _: s), Argument("scale", (), BF16, lambda _: t)]


def pairwise(rng, dtype, size):
    """A reduction over the distances between two sets of points."""
    m, n, width = size([70, 128], [50_000]), size([64, 500, 1100], [20_000]), size([3, 16, 32], [16, 64])
    reduction = rng.choice([jax.nn.logsumexp, jnp.max, jnp.mean, lambda x, axis: jnp.exp(x / 8).sum(axis)])
    axis, by_differences = rng.choice([0, 1]), width == 3 and rng.random() < 0.7

    def function(x, y):
        if by_differences:
            return reduction(-0.5 * jnp.square(_wide(x)[:, None] - _wide(y)).sum(2), axis)
        return reduction(_wide(x @ y.T) - 0.5 * _wide(y * y).sum(1), axis)

    points = [floats(rng, (count, width), dtype, sizes=[2], scale=0.5) for count in (m, n)]
    return _perhaps_with_gradient(rng, function, points, 2 * (reduction is not jnp.max), dtype)


def shuffled(rng, dtype, size):
    """A sum of what a long chain of reshapes and transposes has permuted. XLA can compile only short chains."""
    length, ways = rng.choice([52, 96, 1000]), rng.choices([2, 4], size([2, 4], [60]))

    def function(x):
        for way in ways:
            x = x.reshape(way, -1).T.reshape(-1)
        return x.cumsum()

    return function, [floats(rng, (length,), dtype, sizes=[3, 30])]


def filtered(rng, dtype, size):
    """A signal under a wide filter, taken directly or by Fourier transforms."""
    rows, length, taps = size([1, 6], [2000]), size([64, 500, 2048], [65_536]), size([5, 31], [255])

    def by_transforms(x, kernel):
        return jnp.fft.irfft(jnp.fft.rfft(_wide(x)) * jnp.fft.rfft(_wide(kernel), length), length)

    function = rng.choice([by_transforms, jax.vmap(partial(jnp.convolve, mode="same"), (0, None))])
    arguments = [floats(rng, (rows, length), dtype, sizes=[3, 30]), floats(rng, (taps,), dtype, sizes=[3], scale=0.1)]
    return _perhaps_with_gradient(rng, function, arguments, 2, dtype)


def segments(rng, dtype, size):
    """Sums by segment in several channels, with sorted indices or not. One segment may be far the fullest."""
    channels, count, bins = size([1, 5], [100]), size([700, 20_000], [2_000_000]), size([3, 200], [20_000])
    order, skew = rng.choice([np.sort, np.asarray]), rng.choice([1, 6])
    ids = Argument("indices", (count,), np.int32, lambda rng: order(bins * rng.random(count) ** skew))

    def function(x, ids):
        return jax.vmap(lambda channel: jax.ops.segment_sum(channel, ids, bins))(_wide(x))

    return function, [with_special(rng, floats(rng, (channels, count), dtype, sizes=[3, 30])), ids]


FAMILIES = {
    statistics: 18,
    cumulative: 14,
    ledger: 12,
    recurrent: 7,
    mapped: 5,
    attention: 18,
    dense: 12,
    float8: 5,
    pairwise: 8,
    shuffled: 2,
    filtered: 5,
    segments: 4,
}
TYPES = {F32: 5, BF16: 4, F16: 1}
