"""Steps that are written in JAX: the passes that recognise them look for what JAX traces, gradients included.

Each takes its decisions first, so that its function may be traced again for stock JAX.
"""

import math
from functools import cache, partial, reduce
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from braze.ir.types import BF16, F16, F32, F64, I8, I32, U32, is_float
from braze.jax_compat import attention as fused_attention
from braze.jax_compat.linalg import register_linalg
from fuzz.pool import EXACT_UP_TO, inexact
from fuzz.stock_jax import call

_MAGNIFIED = 64
"""Work that rounds on its way to whole numbers is multiplied by this, and rounded to them."""


def _add(pool, bound, function, *operands):
    for result in call(function, *operands):
        pool.add(result, bound)


def _add_rounded(pool, bound, function, *operands):
    def rounded(*arrays):
        result = function(*arrays) * _MAGNIFIED
        return [jnp.round(part) for part in ([result.real, result.imag] if jnp.iscomplexobj(result) else [result])]

    _add(pool, bound * _MAGNIFIED, rounded, *operands)


def _with_gradients(pool, function, operands, cotangent_of, scale=1):
    """Some of its result and its gradients, as a function and the operands of that."""
    count = len(operands) if is_float(operands[0].dtype) else 0
    wanted = pool.rng.choice([[0], range(count + 1), range(count + 1), [pool.rng.randint(0, count)]])
    if max(wanted) == 0:
        return lambda *arrays: [function(*arrays)], *operands

    def both(cotangent, *arrays):
        result, pullback = jax.vjp(function, *arrays)
        results = result, *pullback(cotangent * scale)
        return [results[index] for index in wanted]

    return both, cotangent_of(), *operands


def _windows(rng, extents):
    """For each axis: the taps, the stride, the padding, both dilations, and the number of positions."""

    def window(extent):
        taps, stride = rng.choice([3, 3, 1, 2, 4, extent]), rng.choice([1, 1, 2, 3])
        spacing, dilation = rng.choice([1, 1, 1, 1, 2, 3]), rng.choice([1, 1, 1, 2, 3])
        low, high = rng.choice([(0, 0), (0, 0), (taps // 2, taps // 2), (taps - 1, 0), (0, 1), (-1, 2), (4, -1)])
        room = low + (extent - 1) * spacing - (taps - 1) * dilation
        high = max(high, -room)
        return taps, stride, (low, high), spacing, dilation, (room + high) // stride + 1

    return zip(*map(window, extents))


def convolution(pool):
    rng, rank = pool.rng, pool.rng.choice([2, 2, 2, 1, 1, 3])
    space = rng.choices([[5, 1, 8, 33], [4, 1, 3, 7, 8], [2, 3, 4]][rank - 1], rank)
    taps, strides, padding, spacing, dilation, positions = _windows(rng, space)
    groups, by_batch = rng.choice([1, 1, 1, 2, 3]), pool.chance(0.15)
    batch, features, outputs = rng.choice([1, 2, 3]), *rng.choices([1, 1, 2, 3, 4, 8, 9], 2)
    shapes = [
        (batch * groups, features, *space) if by_batch else (batch, features * groups, *space),
        (outputs * groups, features, *taps),
        (batch, outputs * groups, *positions),
    ]
    usual = [(0, rank + 1, *range(1, rank + 1)), tuple(range(rank + 2)), (rank + 1, rank, *range(rank))]
    orders = [rng.choice([*usual, tuple(rng.sample(range(rank + 2), rank + 2))]) for _ in shapes]
    shapes = [tuple(shape[axis] for axis in np.argsort(order)) for shape, order in zip(shapes, orders)]

    terms = max(math.prod(taps) * max(features, outputs), batch * math.prod(positions))
    dtype = rng.choice([F32, F32, F32, BF16, BF16, F16, F64, I32, I8])
    dtype = F32 if terms > EXACT_UP_TO.get(dtype, terms) else dtype
    bound = min(4, math.isqrt(EXACT_UP_TO.get(dtype, 16 * terms) // terms))
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        lhs_dilation=spacing,
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        feature_group_count=1 if by_batch else groups,
        batch_group_count=groups if by_batch else 1,
        precision=rng.choice([None, "high", "highest"]),
        preferred_element_type=I32 if dtype == I8 else None,
    )

    def weights(shape):  # it is left open whether they meet the padding
        return pool.finite(pool.operand(shape, dtype, bound))

    operands = pool.operand(shapes[0], dtype, bound), weights(shapes[1])
    _add(pool, terms * bound**2, *_with_gradients(pool, convolve, operands, lambda: weights(shapes[2])))


def pooling(pool):
    rng, dtype = pool.rng, pool.rng.choice([F32, F32, BF16, I32])
    shape = (rng.choice([1, 2]), *rng.choices([4, 1, 3, 7, 8], 2), rng.choice([1, 3, 8]))
    taps, strides, padding, spacing, dilation, _ = _windows(rng, shape[1:3])
    fn, extreme = rng.choice([lax.max, lax.max, lax.min, lax.add]), np.inf if is_float(dtype) else 2**31 - 1
    identity = np.asarray({lax.max: -extreme - 1, lax.min: extreme, lax.add: 0}[fn], dtype)
    padding = [(0, 0), *((max(low, 0), max(high, 0) + max(-low, 0)) for low, high in padding), (0, 0)]
    taps, strides, spacing, dilation = ((1, *each, 1) for each in (taps, strides, spacing, dilation))
    x, is_dilated = pool.operand(shape, dtype), max(*spacing, *dilation) > 1

    def pooled(x):
        return lax.reduce_window(x, identity, fn, taps, strides, padding, spacing, dilation)

    def cotangent():
        return pool.operand(lax.reduce_window_shape_tuple(shape, taps, strides, padding), dtype)

    if is_dilated:  # which JAX cannot differentiate
        _add(pool, 4 * math.prod(taps), lambda x: [pooled(x)], x)
    else:
        _add(pool, 4 * math.prod(taps), *_with_gradients(pool, pooled, [pool.finite(x)], cotangent))


_ON_FLOATS = [lax.add, lax.add, lax.max, lax.min, lambda a, b: b, lambda a, b: a, lax.sub]
_ON_INTEGERS = [*_ON_FLOATS, lax.mul, lax.mul, lax.bitwise_xor, lax.bitwise_and, lax.bitwise_or]
_COMBINERS = [
    lambda f, g, h, a, b, c, d: (f(a, c), g(h(b, c), d)),
    lambda f, g, h, a, b, c, d: (f(a, c), lax.add(f(b, c), d)),
    lambda f, g, h, a, b, c, d: (f(a, c), g(b, d)),
    lambda f, g, h, a, b, c, d: (lax.max(a, c), lax.select(c > 2, d, f(b, d))),
    lambda f, g, h, a, b, c, d: (lax.max(a, c), lax.select(a < c, d, b)),
    lambda f, g, h, a, b, c, d: (lax.min(a, c), lax.select(a == c, f(b, d), lax.select(a < c, b, d))),
]


def scan_tree(pool):
    """Some of these combiners are associative. A tree of any other must be left as it is."""
    rng, dtype = pool.rng, pool.rng.choice([I32, I32, F32, U32])
    length, axis, reverse = rng.choice([5, 3, 4, 9, 12, 17]), rng.randint(0, 1), pool.chance(0.3)
    shape = (length, rng.choice([1, 3, 33]))[:: -1 if axis else 1]
    combine = partial(rng.choice(_COMBINERS), *rng.choices(_ON_FLOATS if dtype == F32 else _ON_INTEGERS, 3))

    def tree(*elements):
        return lax.associative_scan(lambda left, right: combine(*left, *right), elements, reverse, axis)

    _add(pool, 4 * length**2, tree, *(pool.finite(pool.operand(shape, dtype)) for _ in range(2)))


def linear_recurrence(pool):
    rng = pool.rng
    length, axis, reverse = rng.choice([9, 6, 12, 17]), rng.randint(0, 1), pool.chance(0.3)
    shape = (length, rng.choice([1, 3, 33]))[:: -1 if axis else 1]

    def states(*elements):
        return lax.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), elements, reverse, axis)[1]

    def operand():
        return pool.finite(pool.operand(shape, F32, 1))

    _add(pool, length**2, *_with_gradients(pool, states, [operand(), operand()], operand))


def ranking(pool):
    """Sorts with JAX's comparators, and its cumulative extremes."""
    rng, dtype = pool.rng, pool.rng.choice([F32, F32, BF16, I32, I8, F64])
    shape, flag = (rng.choice([1, 3, 9]), pool.extent(min(pool.most_elements, 257))), pool.chance(0.5)
    axis, count = rng.choice([1, 1, 0]), rng.randint(1, min(shape[1], 5))
    functions = [
        lambda x, y: [jnp.argsort(x, axis, descending=flag)],
        lambda x, y: lax.sort((x, y), axis, num_keys=1 + flag),
        lambda x, y: lax.top_k(jnp.where(abs(x) > 0, x, 0), count),  # it would tell the signs of zeros and NaNs
        lambda x, y: [lax.cummax(x, axis, flag), lax.cummin(y, axis)],
    ]
    _add(pool, 4, rng.choice(functions), pool.operand(shape, dtype), pool.operand(shape, dtype))


def recurrence(pool):
    """A recurrent network. Its gradient scans what the first loop stacked, and sums products over the trips."""
    rng = pool.rng
    trips, batch, width, reverse = rng.randint(2, 5), rng.choice([1, 3, 8]), rng.choice([2, 5, 6]), pool.chance(0.3)
    wrap, unroll = rng.choice([lambda step: step, jax.checkpoint]), rng.choice([1, 1, 2])
    prepare = rng.choice([lambda xs: xs, lambda xs: 2 * xs - 1, lambda xs: xs[::-1], lambda xs: xs * xs[0]])

    def network(xs, hidden, given, bias):
        def step(state, x):
            total = state @ hidden + x @ given + bias
            return (state := jnp.where(abs(total) < 5, total, 1)), state

        return lax.scan(wrap(step), xs[0], prepare(xs), reverse=reverse, unroll=unroll)[1]

    def operand(*shape):
        return pool.finite(pool.operand(shape, F32, 1))

    operands = operand(trips, batch, width), operand(width, width), operand(width, width), operand(width)
    bound = 8 * trips * batch * width**trips
    _add(pool, bound, *_with_gradients(pool, network, operands, lambda: operand(trips, batch, width)))


def iteration(pool):
    """A solver's loop: each trip needs all of the last one's vector, and the data says when to stop."""
    rng = pool.rng
    shape, shift, goal = rng.choice([(300,), (1031,), (40, 9), (600, 2)]), rng.choice([1, 33]), rng.randint(0, 6)

    def solved(x, b):
        def step(state):
            return state[0] + 1, lax.rem(jnp.roll(state[1], shift) + b + state[1].sum(), np.float32(7))

        return lax.while_loop(lambda state: (state[0] < 3) & (abs(state[1].sum()) % 7 != goal), step, (0, x))[1:]

    _add(pool, 6, solved, pool.operand(shape, F32), pool.operand(shape, F32))


def updated_rows(pool):
    """A loop that changes a few rows of its carry, in the ways that pass over all of it as written."""
    rng = pool.rng
    shape, start = rng.choice([(9, 70), (33, 5), (3, 66, 64)]), rng.choice([0, 1])

    def written(rows, i):
        return rows.at[i].set(rows[i - 1] + 1)

    ways = [
        lambda rows, i: jnp.where(rows[i].ravel()[0] > 0, written(rows, i), rows),
        lambda rows, i: jnp.where(rows[0] > 0, rows.at[i // 2].add(3), written(rows, i)),
        lambda rows, i: jnp.where(rows > 1, rows, rows.at[rows[i].ravel()[:3]].add(1)),
        lambda rows, i: rows + jnp.zeros_like(rows).at[i].set(rows[i // 2]),
        lambda rows, i: rows.at[i].set(rows[i].at[rows[0].ravel()[0]].add(2)),
        lambda rows, i: lax.scan(lambda x, row: ((new := row.at[x].set(x)).sum() % 5, new), i, rows)[1],
    ]
    steps = rng.choices(ways, rng.randint(1, 3))

    def looped(rows):
        return [lax.fori_loop(start, 3, lambda i, rows: reduce(lambda x, step: step(x, i), steps, rows), rows)]

    _add(pool, None, looped, pool.operand(shape, I32))


def running_totals(pool):
    """A long loop over integers, which becomes a scan if its step is associative."""
    rng = pool.rng
    shape, reverse = rng.choice([(130,), (200, 3), (1031,)]), pool.chance(0.3)
    operations = rng.choice([[lax.add, lax.sub, lax.mul], [lax.bitwise_xor], [lax.max], [lax.min, lax.bitwise_or]])
    chosen, restarts = rng.choices(operations, rng.randint(1, 3)), pool.chance(0.5)

    def step(total, x):
        new = reduce(lambda total, operation: operation(total, x), chosen, total)
        return jnp.where(x > 2, x, new) if restarts else new, total

    _add(pool, None, lambda xs: list(lax.scan(step, xs[0], xs, reverse=reverse)), pool.operand(shape, I32))


def compaction(pool):
    """A scatter at the indices that a scan has counted, of whose result only the start may be kept."""
    rng = pool.rng
    shape, kept, least = rng.choice([(300,), (5000,), (7, 700)]), rng.choice([9, 200, None]), rng.choice([-9, 0, 3])
    counts = pool.chance(0.5)

    def compacted(row):
        index, zeros = jnp.cumsum(row > least), jnp.zeros_like(row)
        return (zeros.at[index].add(1) if counts else zeros.at[jnp.where(row > least, index, len(row))].set(row))[:kept]

    _add(pool, None, lambda x: [jnp.apply_along_axis(compacted, -1, x)], pool.operand(shape, I32))


def one_hot_product(pool):
    """Some indices are out of range, and the other operand may have infinities and NaN."""
    rng, dtype = pool.rng, pool.rng.choice([F32, F32, F64, BF16])
    batch, rows, classes, columns = map(rng.choice, ([1, 1, 3], [2, 7, 40], [3, 9], [1, 8]))
    spelling = rng.choice(["brk,bkc->brc", "brk,bck->bcr", "brk,brc->bkc", "brk,bcr->bck"])
    extents = {"b": batch, "r": rows, "k": classes, "c": columns}

    def product(indices, table):
        return [jnp.einsum(spelling, jax.nn.one_hot(indices, classes, dtype=dtype), table)]

    table = pool.operand(tuple(map(extents.get, spelling[4:7])), dtype)
    _add(pool, 4 * rows, product, pool.operand((batch, rows), I32), table)


def sampled_product(pool):
    rng = pool.rng
    batch, order, depth = rng.choice([1, 3]), rng.choice([4, 130]), rng.choice([1, 5])
    sample = rng.choice(
        [
            lambda y, i: y[:, -1],
            lambda y, i: (y.mT + 1)[:, ::3, 1:3],
            lambda y, i: y[jnp.arange(batch), i[:, 0]],
            lambda y, i: jnp.take_along_axis(y, abs(i[..., None]) % order, 2),
            lambda y, i: jnp.trace(y, axis1=1, axis2=2),
            lambda y, i: jax.vmap(jnp.diag)(2 * y),
        ]
    )
    operands = [pool.operand(shape, F32) for shape in ((batch, order, depth), (batch, depth, order))]
    _add(pool, 32 * depth * order, lambda a, b, i: [sample(a @ b, i)], *operands, pool.operand((batch, order), I32))


def large_windows(pool):
    rng, dtype = pool.rng, pool.rng.choice([F32, I32])
    sizes, (fn, identity) = rng.choice([(1, 61), (64, 1), (9, 11)]), rng.choice([(lax.add, 0), (lax.max, -4)])
    settings = rng.choices([1, 1, 2], 2), [(rng.choice([size, size // 2]), 2 * size) for size in sizes]
    dilations, shape = [rng.choices([1, 1, 1, 2], 2) for _ in range(2)], rng.choices([3, 40], 2)

    def pooled(x):
        return [lax.reduce_window(x, np.asarray(identity, dtype), fn, sizes, *settings, *dilations)]

    _add(pool, 4 * math.prod(sizes), pooled, pool.operand(tuple(shape), dtype))


def search(pool):
    table, wanted = pool.operand((pool.rng.choice([1, 9, 70]),), I32), pool.operand((pool.extent(300),), I32)
    _add(pool, 70, lambda table, wanted: [jnp.searchsorted(jnp.sort(table), wanted)], table, wanted)


def mapped_scan(pool):
    """It returns its stacked outputs with the batch in front, and draws on the counter alone for part of each step."""
    rng = pool.rng
    shape, reverse = (rng.choice([2, 5]), rng.choice([3, 9, 16]), rng.choice([3, 16, 20])), pool.chance(0.3)

    def step(state, given):
        noise = jax.random.bits(jax.random.fold_in(jax.random.key(1), given[1]), dtype=U32) % 5
        return (state := (jnp.roll(state, 1) + given[0] + noise.astype(I32)) % 7), state

    def scanned(xs):
        return lax.scan(step, xs[0], (xs, jnp.arange(len(xs), dtype=I32)), reverse=reverse)[1]

    _add(pool, 7, lambda xs: [jax.vmap(scanned)(xs)], pool.operand(shape, I32))


def _joined(parts):
    """An array with a leading axis of two holds complex numbers."""
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


@cache
def _register_lowerings():
    jax.devices()  # finds the plugins, which makes the platform known
    register_linalg("braze")
    fused_attention.register_attention("braze")


def _by_cholesky(a, x):
    a = a + a.mT.conj()
    return cho_solve((jnp.linalg.cholesky(a), True), a @ x)


def _by_qr(a, x):
    q, r = jnp.linalg.qr(a)
    return solve_triangular(r, q.mT.conj() @ (a @ x))


_SOLVERS = [
    lambda a, x: solve_triangular(a, jnp.tril(a) @ x, lower=True),
    lambda a, x: solve_triangular(a, jnp.triu(a).mT.conj() @ x, trans="C"),
    lambda a, x: lax.linalg.triangular_solve(a, x.mT @ jnp.triu(a)).mT,
    lambda a, x: jnp.linalg.solve(rolled := jnp.roll(a, 1, -2), rolled @ x),
    _by_cholesky,
    _by_qr,
]
"""Each multiplies x by a matrix with a dominant diagonal, and finds x again."""


def linear_system(pool):
    _register_lowerings()
    rng, dtype, parts = pool.rng, pool.rng.choice([F32, F32, F64]), 1 + pool.chance(0.2)
    small = [((), 2), ((), 3), ((), 6), ((), 17), ((3,), 1), ((3,), 3), ((33,), 2), ((2, 3), 5)]
    batch, order = ((), 130) if pool.chance(0.2) else rng.choice(small)  # A GPU generates all but large solves.
    solve, widths = rng.choice(_SOLVERS), (order, rng.choice([1, 3]))
    a, x = (pool.finite(pool.operand((parts, *batch, order, width), dtype)) for width in widths)
    _add_rounded(pool, 4, lambda a, x: solve(_joined(a) + 12 * order * np.eye(order, dtype=dtype), _joined(x)), a, x)


def spectrum(pool):
    """A circular correlation by Fourier transforms, with the complex arithmetic between them."""
    rng, dtype, parts = pool.rng, pool.rng.choice([F32, F32, F64]), pool.rng.randint(1, 2)
    shape = (rng.choice([4, 1, 3, 12, 17]), *rng.choices([4, 1, 2, 3, 5, 8], rng.randint(0, 2)))
    over = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    lengths = [shape[axis] for axis in over]
    there, back = (jnp.fft.fftn, jnp.fft.ifftn) if parts == 2 else (jnp.fft.rfftn, jnp.fft.irfftn)

    def correlation(x, y):
        return back(there(_joined(x), lengths, over) * there(_joined(y), lengths, over).conj(), lengths, over)

    operands = (pool.finite(pool.operand((parts, *shape), dtype, 2)) for _ in range(2))
    _add_rounded(pool, 8 * math.prod(lengths), correlation, *operands)


def _keep(pool, function, *operands):
    pool.kept += map(inexact, call(function, *operands))


def attention(pool):
    rng, dtype = pool.rng, pool.rng.choice([F16, F16, BF16, BF16, F32])
    batch, (heads, shared), depth = rng.choice([1, 2]), rng.choice([(1, 1), (2, 1), (1, 2)]), rng.choice([8, 16])
    queries, keys = rng.choice([(16, 16), (9, 9), (5, 24), (12, 7), (17, 64), (16, 72)])
    before, after = rng.choice([(None, None), (None, 0), (None, 0), (None, 3), (4, 0), (2, 1), (None, -1)])
    fill, softmax = rng.choice([-1e30, -1e9, np.finfo(F32).min]), rng.choice([jax.nn.softmax] * 3 + [_by_logarithms])
    hidden = rng.choice([None, None, (batch, 1, 1, 1, keys), (queries, keys)])
    hidden = hidden and pool.array(hidden, I32) > 2
    biases = rng.choice([[], [], [(heads, shared, queries, keys)], [(batch, 1, 1, 1, keys)]])
    output = (batch, queries, heads, shared, depth)

    def attend(query, key, value, *bias):
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, key, preferred_element_type=F32) * 0.05
        scores = sum((each.astype(F32) for each in bias), scores)
        row, column = jnp.indices((queries, keys), I32)
        masks = [] if hidden is None else [~hidden]
        masks += [] if after is None else [column <= row + after]
        masks += [] if before is None else [column >= row - before]
        for mask in masks:
            scores = jnp.where(mask, scores, fill)
        return jnp.einsum("bhgqk,bkhd->bqhgd", softmax(scores).astype(dtype), value)

    def operand(shape, bound=4):
        return pool.finite(pool.operand(shape, dtype, bound))

    operands = [operand(output), operand((batch, keys, heads, depth)), operand((batch, keys, heads, depth), 2)]
    operands += [operand(shape, 2) for shape in biases]
    _keep(pool, *_with_gradients(pool, attend, operands, lambda: operand(output, 2), 0.25))


def _by_logarithms(scores):
    return jnp.exp(jax.nn.log_softmax(scores))


def named_attention(pool):
    """Only attention that asks for cuDNN goes to the library. Stock JAX runs its own implementation instead."""
    _register_lowerings()
    rng, dtype, batch = pool.rng, pool.rng.choice([F16, BF16]), pool.rng.choice([1, 2])
    (heads, key_heads), depth = rng.choice([(1, 1), (2, 2), (2, 1)]), rng.choice([8, 16])
    queries, keys = rng.choice([(16, 16), (10, 10), (6, 24), (16, 72)])
    bands = [{}, {"is_causal": True}, {"is_causal": True, "local_window_size": (4, 0)}]
    settings = rng.choice(bands) | {"scale": 0.05}
    if pool.chance(0.3):
        settings["mask"] = pool.array((batch, 1, queries, keys), I32) < 3
    shapes = [(batch, queries, heads, depth), *[(batch, keys, key_heads, depth)] * 2]
    shapes += [(1, heads, queries, keys)] * pool.chance(0.3)

    def operand(shape):
        return pool.finite(pool.operand(shape, dtype, 2))

    def attend(*arrays):
        if fused_attention.is_default():
            return jax.nn.dot_product_attention(*arrays, implementation="cudnn", **settings)
        return jax.nn.dot_product_attention(*(array.astype(F32) for array in arrays), **settings).astype(dtype)

    with mock.patch.object(fused_attention, "is_default", lambda: True):
        _keep(pool, *_with_gradients(pool, attend, [*map(operand, shapes)], lambda: operand(shapes[0]), 0.25))


def long_variance(pool):
    """Too long to stay on the chip. A stripe that the samples miss or hit makes the pivot a bad one."""
    rng = pool.rng
    shape, over = rng.choice([((2100, 2), (0,)), ((3, 701, 3), (0, 1)), ((1, 16_500), (1,))])
    offset, stripe = rng.choice([0, 50]), rng.choice([1, 1, 22, 177])

    def normalised(x):
        x = x.astype(F32) + offset * (lax.iota(I32, x.size).reshape(shape) % stripe == stripe // 2).astype(F32)
        return (x - x.mean(over, keepdims=True)) * lax.rsqrt(x.var(over, keepdims=True) + 1)

    x = pool.finite(pool.operand(shape, F32))
    _keep(pool, *_with_gradients(pool, normalised, [x], lambda: pool.operand(shape, F32)))


def gelu(pool):
    rng, dtype = pool.rng, pool.rng.choice([BF16, F16])
    (m, n), k, is_biased = rng.choices([16, 7, 40], 2), rng.choice([8, 5]), pool.chance(0.5)

    def layer(x, weights, bias):
        total = x @ (weights * 0.125)
        return [jax.nn.gelu(total + bias if is_biased else total)]

    _keep(pool, layer, *(pool.finite(pool.operand(shape, dtype, 2)) for shape in ((m, k), (k, n), (n,))))


WEIGHTS = {
    convolution: 2.5,
    pooling: 0.7,
    scan_tree: 0.7,
    linear_recurrence: 0.3,
    linear_system: 0.5,
    ranking: 0.5,
    recurrence: 0.4,
    iteration: 0.4,
    spectrum: 0.3,
    updated_rows: 0.6,
    running_totals: 0.3,
    compaction: 0.3,
    one_hot_product: 0.3,
    mapped_scan: 0.3,
    sampled_product: 0.3,
    large_windows: 0.2,
    search: 0.2,
}
INEXACT_WEIGHTS = {attention: 1, named_attention: 1, long_variance: 0.3, gelu: 0.2}
"""These add only results."""
FAVOURED_BY = {
    convolution: {"generate_products": [False, False, None]},
    attention: {"generate_products": [False, None, None], "tiled_products": [None, True]},
    named_attention: {"generate_products": [False, False, None]},
    iteration: {"loop_scope": ["grid", "grid", "cluster", None], "fuse": [True]},
    gelu: {"generate_products": [False]},
}
