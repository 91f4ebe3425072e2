"""Steps that build the larger patterns which have kernels of their own, and which chance alone would seldom make."""

import math

import numpy as np

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.indexing import axes, identity_position
from braze.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, U8, U32
from fuzz import idioms, steps
from fuzz.pool import DTYPES, E4M3, E5M2, EXACT_UP_TO, I4
from fuzz.steps import argmax, binary, combine, normalise, reduce, select, sorted_by, spread, transpose, unary
from fuzz.stock_jax import moves


def product(pool, left, right_shape, dtype):
    """Of `left` and some other matrices, which may be stored transposed."""
    batch, k, n = right_shape
    flipped = pool.chance(0.4)
    right = pool.operand((batch, n, k) if flipped else right_shape, left.dtype)
    right, bound = moves.transpose(right, [0, 2, 1]) if flipped else right, pool.bound(left) * pool.bound(right) * k
    dtype = F32 if bound > EXACT_UP_TO.get(dtype, math.inf) else dtype
    precision = "tf32" if left.dtype == F32 and pool.chance(0.7) else "default"
    return pool.add(make(ops.Dot(dtype, precision), left, right)[0], bound)


def shallow_product(pool):
    """A product that tensor cores map and then reduce, multiply again or store. On `host` it is a generated one."""
    rng, dtype = pool.rng, pool.rng.choice([BF16, BF16, F16, F32])
    batch, m, k = rng.choice([1, 1, 1, 2, 3]), rng.choice([16, 5, 17, 33, 70]), rng.choice([16, 3, 8, 20, 64, 67])
    n = rng.choice([64, 65, 72, 100, 131])
    x = product(pool, pool.operand((batch, m, k), dtype), (batch, k, n), rng.choice([F32, dtype]))
    for _ in range(rng.randint(0, 2)):
        side = rng.choice([(n,), (m,), (m, n), ()])
        x = combine(pool, x, pool.fitted(pool.operand(side, x.dtype), x.shape))
    for end in rng.choices(["sum", "maximum", "product", "product", "any"], rng.randint(1, 2)):
        if end == "product":
            product(pool, pool.limited(pool.converted(x, dtype), 12), (batch, n, rng.choice([16, 1, 7, 40])), F32)
        elif end == "any":
            pool.values.append(x)
            rng.choice([argmax, reduce, transpose, select])(pool)
        else:
            terms, fn = pool.summable(x, n), Fn.ADD if end == "sum" else Fn.MAX
            pool.add(build.reduce(fn, terms, [rng.choice([2, 2, 1])]), pool.bound(terms) * n)


def tiled_product(pool):
    """A product of several tiles or with a long sum, and any work on its result. Its left operand may have two uses."""
    rng, dtype = pool.rng, pool.rng.choice([BF16, BF16, F16, F32])
    batch, m, n = rng.choice([1, 1, 2, 5]), rng.choice([64, 1, 9, 130, 384]), rng.choice([64, 1, 7, 72, 192, 264])
    k = rng.choice([264, 8, 67, 1100, 2048] if batch * m < 200 else [264, 8, 67]) if pool.depth == 0 else 8
    left = pool.converted(pool.operand((batch, m, k), rng.choice([dtype, dtype, I8])), dtype)
    x, *others = (product(pool, left, (batch, k, n), F32) for _ in range(rng.choice([1, 1, 2])))
    if m > 128 and pool.depth == 0 and pool.chance(0.5):  # Only many tiles or a long sum pay for mirroring.
        batch, m, k = rng.choice([(40, 130, 67), (5, 384, 264), (1, 384, 2048)])
        left = pool.limited(pool.operand((batch, m, k), dtype), 12)
        (gram,) = make(ops.Dot(F32), left, moves.transpose(left, (0, 2, 1)))
        x, others, n = pool.add(gram, 144 * k), [], m
    elif pool.chance(0.25):
        operands = (pool.limited(each, 2) for each in (left, pool.operand((batch, k, n), dtype)))
        (x,) = make(ops.Dot(F32), *(build.convert(each, rng.choice([E4M3, E5M2])) for each in operands))
        pool.add(x, 4 * k)
    x = combine(pool, x, others[0] if others else pool.like(x.shape, x.dtype))
    if pool.chance(0.4):  # Steps then see groups of rows and of columns.
        rows, columns = (math.gcd(extent, rng.choice([1, 2, 3, 16, 64])) for extent in (m, n))
        pool.moved(moves.reshape(x, (batch * m // rows, rows, n // columns, columns)), x)
    for _ in range(rng.randint(0, 3)):
        rng.weighted(steps.WEIGHTS)(pool)


def masked_scores(pool):
    """Like attention in integers: a shallow product under a mask that closes whole tiles, and its sums or maxima."""
    rng, dtype = pool.rng, pool.rng.choice([BF16, BF16, F16, F32])
    batch, k = rng.choice([1, 1, 2]), rng.choice([8, 3, 16])
    m, n = rng.choices([256, 260, 391, 512] if pool.depth == 0 else [40], 2)
    x = product(pool, pool.operand((batch, m, k), dtype), (batch, k, n), F32)
    if pool.chance(0.4):  # Workers load such a bias for a sweep.
        bias = pool.operand((n,), F32)
        x = combine(pool, x, pool.moved(spread(bias, x.shape, [0, 1]), bias))
    _, row, column = axes(x.shape)
    distance = build.iota(x.shape, rng.choice([row - column, column - row, column, row + column]), I32)
    limit = rng.choice([1, -150, 130]) if pool.chance(0.6) else pool.converted(pool.index((batch,), n), I32)
    limit = limit if isinstance(limit, int) else spread(limit, x.shape, [1, 2])
    is_open = build.apply(Fn.LT, distance, limit)
    if pool.chance(0.3):
        is_open = build.apply(Fn.AND, is_open, build.apply(Fn.LT, -100, distance))
    for end in rng.choices(["product", "product", "sum", "maximum"], rng.randint(1, 2)):
        fill = rng.choice([-100, -1000]) if end == "maximum" else 0
        shown = pool.add(build.select(is_open, x, fill), max(pool.bound(x), -fill))
        if end == "product":
            shown = pool.moved(moves.transpose(shown, [0, 2, 1]), shown) if pool.chance(0.3) else shown
            product(pool, pool.converted(shown, dtype), (batch, shown.shape[2], rng.choice([16, 1, 40])), F32)
        else:
            total = build.reduce(Fn.ADD if end == "sum" else Fn.MAX, shown, [rng.choice([2, 2, 1])])
            pool.add(total, pool.bound(shown) * max(m, n))


def layer(pool):
    """A product with what a library takes in: narrow operands, scales, a bias, a residual, an activation, a layout."""
    rng, dtype = pool.rng, pool.rng.choice([BF16, BF16, F16, F32, F32])
    sources = rng.choice(
        [[dtype] * 2] * 4 + [[E4M3] * 2] * 3 + [[E4M3, E5M2], [E5M2, E4M3], [dtype, I8], [dtype, I4], [I8] * 2]
    )
    batch, m, n, k = rng.choice([1, 1, 1, 2]), rng.choice([16, 5, 33]), *rng.choices([16, 16, 16, 16, 32, 7], 2)
    dtype = BF16 if E4M3 in sources and pool.chance(0.7) else dtype
    k = 1031 if dtype == F16 and pool.chance(0.2) else k  # long enough to be padded
    dtype = I8 if sources[0] == I8 else E4M3 if sources == [E4M3] * 2 and pool.chance(0.7) else dtype

    def applied(fn, x, y, bound):
        return pool.add(build.apply(fn, x, y), bound) if bound <= EXACT_UP_TO.get(x.dtype, math.inf) else x

    def scaled(x):
        factor = rng.choice([2, -2, 3]) if pool.chance(0.5) else pool.finite(pool.operand((), x.dtype, 2))
        return applied(Fn.MUL, x, factor, pool.bound(x) * (abs(factor) if isinstance(factor, int) else 2))

    def shifted(x, shape):
        term = pool.fitted(pool.operand(shape, x.dtype), x.shape)
        return applied(Fn.ADD, x, term, pool.bound(x) + 4)

    def matrix(source, *shape):
        flipped, bound = pool.chance(0.4), rng.choice([1, 2, 4])
        x = pool.operand((batch, *shape[:: -1 if flipped else 1]), source, bound)
        x = pool.moved(moves.transpose(x, [0, 2, 1]), x) if flipped else x
        x = pool.add(build.convert(x, dtype), {I8: 128, I4: 8}.get(source, bound))
        return scaled(x) if pool.chance(0.3) else x

    sums = BF16 if dtype == E4M3 else dtype
    residual, left, right = pool.operand((batch, m, n), sums), matrix(sources[0], m, k), matrix(sources[1], k, n)
    pool.values = [value for value in pool.values if value.dtype != E5M2]  # it holds too few integers for other steps
    largest = pool.bound(left) * pool.bound(right) * k
    result = I32 if dtype == I8 else sums if largest <= EXACT_UP_TO[sums] and pool.chance(0.8) else F32
    x = pool.add(make(ops.Dot(result, rng.choice(["default", "tf32"])), left, right)[0], largest)
    epilogue = {
        lambda x: pool.moved(moves.transpose(x, rng.choice([[0, 2, 1], [1, 0, 2]])), x): 0.15,
        scaled: 0.2,
        lambda x: pool.converted(x, BF16): 0.2,
        lambda x: shifted(x, x.shape[-1:]): 0.5,
        lambda x: applied(Fn.ADD, x, residual, pool.bound(x) + 4) if x.type == residual.type else x: 0.4,
        lambda x: applied(Fn.MAX, x, 0, pool.bound(x)): 0.4,
    }
    for step, probability in epilogue.items():
        x = step(x) if pool.chance(probability) else x


def random_bits(pool):
    """Threefry with one key, or one for each row. Its words are numbers, or decide a dropout."""
    x = pool.pick(1)
    keys = (pool.fitted(pool.like(x.shape[: pool.rng.randint(0, 1)], U32), x.shape) for _ in range(2))
    counters = build.full(x.shape, 0, U32), build.iota(x.shape, identity_position(x.shape), U32)
    both = build.apply(Fn.THREEFRY, *keys, *counters)
    words = [pool.add(build.convert(word, U32)) for word in (both, build.apply(Fn.SHIFT_RIGHT_LOGICAL, both, 32))]
    if pool.chance(0.6):
        pool.moved(build.select(build.apply(Fn.LT, build.apply(Fn.XOR, *words), 3 << 30), x, 0), x)


def _record_product(pool, x):
    return product(pool, pool.limited(x, 12), (x.shape[0], x.shape[2], pool.rng.choice([2, 3, 4, 1])), x.dtype)


def _record_pieces(pool, x):
    """A concatenation along an axis of the record, or of planes, in which the batch is not the first axis."""
    axis = pool.rng.choice([1, 2, 2])
    pieces = [
        x,
        *(pool.operand((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype) for _ in range(pool.rng.choice([1, 2, 8]))),
    ]
    pieces = pool.rng.sample(pieces, len(pieces))
    if pool.chance(0.7):
        return pool.moved(moves.concatenate(pieces, axis), *pieces)
    order = [axis, 0, 3 - axis]
    planes = pool.moved(moves.concatenate([moves.transpose(piece, order) for piece in pieces], 0), *pieces)
    return pool.moved(moves.transpose(planes, [order.index(each) for each in range(3)]), planes)


def _record_indexing(pool, x, count):
    """Indices along the last axis, from a constant table or from data, with the coordinates that they give."""
    shape, extent = (*x.shape[:2], count), x.shape[2]
    table = build.constant(np.reshape(pool.rng.choices(range(-1, extent + 1), x.shape[1] * count), shape[1:]), I32)
    indices = moves.broadcast(table, shape, [1, 2]) if pool.chance(0.6) else pool.index(shape, extent)
    return shape, [indices], (extent,), lambda point, starts: [*point[:2], *starts]


def _record_gather(pool, x):
    if pool.chance(0.7):
        return pool.moved(moves.gather(x, *_record_indexing(pool, x, pool.rng.randint(1, 4))), x)
    table = pool.operand((pool.rng.choice([7, x.shape[0]]), *x.shape[1:]), x.dtype)
    rows = moves.broadcast(pool.index(x.shape[:1], table.shape[0]), x.shape, [0])
    found = moves.gather(table, x.shape, [rows], table.shape[:1], lambda point, starts: [*starts, *point[1:]])
    return combine(pool, x, pool.moved(found, table))


def _record_scatter(pool, x):
    update = pool.summable(x, x.shape[2] + 1)
    base = (
        pool.operand(x.shape, update.dtype) if pool.chance(0.5) else pool.add(build.full(x.shape, 0, update.dtype), 1)
    )
    base = update if pool.chance(0.3) else base
    shape, *indexing = _record_indexing(pool, base, x.shape[2])
    combiner = build.combiner(pool.rng.choice([Fn.ADD, Fn.MAX]), base.dtype)
    mask = pool.like(shape, BOOL) if pool.chance(0.3) else None
    (result,) = moves.scatter([base], [update], *indexing, mask=mask, combiner=combiner, unique=False)
    return pool.add(result, pool.bound(base, update) * (x.shape[2] + 1))


def records(pool):
    """A long batch of tiny products, concatenations, gathers and scatters."""
    rng, dtype = pool.rng, pool.rng.choice([F32, F32, I32, BF16, F64])
    x = pool.operand((rng.choice([33, 64, 130, 257]), *rng.choices([2, 3, 3, 4, 1], 2)), dtype)
    for step in rng.choices([_record_product, _record_pieces, _record_gather, _record_scatter], rng.randint(1, 5)):
        x = step(pool, x) if max(x.shape[1:]) <= 4 else _record_product(pool, x)
        if pool.chance(0.5):
            x = combine(pool, x, pool.operand(x.shape, x.dtype))
        if pool.chance(0.15):
            rng.choice([reduce, steps.scatter])(pool)


def twins(pool):
    """The same work on several arrays, as an optimiser does."""
    shape, dtype, first = pool.shape(), pool.rng.choice(DTYPES), len(pool.values)
    rng, again, results = pool.rng, pool.rng.repeatable(), []
    for _ in range(rng.choice([4, 2, 5]) if pool.depth == 0 and math.prod(shape) <= 5000 else 0):
        earlier, pool.values = pool.values, []
        pool.parameter(shape, dtype)
        pool.rng = again()
        for step in pool.rng.choices([binary, unary, transpose, reduce, normalise], pool.rng.randint(1, 2)):
            step(pool)
        pool.rng, pool.values, results = rng, earlier + pool.values, [*results, pool.values[-1]]
    pool.kept += results if len(pool.values) > first else []


def prologue(pool):
    """A tiny reduction that a larger kernel needs."""
    width, dtype = pool.rng.choice([32, 7, 100, 256]), pool.rng.choice([F32, I32, BF16])
    row = pool.summable(pool.operand((width,), dtype), width)
    total = pool.add(build.reduce(Fn.ADD, row, [0]), pool.bound(row) * width)
    scaled = combine(pool, row, pool.moved(spread(total, row.shape, [0]), total))
    shape = (pool.rng.choice([8, 33, 70]), width)
    combine(pool, pool.moved(spread(scaled, shape, [0]), scaled), pool.operand(shape, scaled.dtype))
    if pool.chance(0.6):
        reduce(pool)


def long_rows(pool):
    """Few rows and long, which are shared among groups: by clusters, partial results, merges or digits."""
    rng, dtype = pool.rng, pool.rng.choice([F32, I32, BF16, U8])
    shape = rng.choice([1, 2, 3]), rng.choice([1000, 2051, 4099, 9001])
    x = pool.operand(shape, dtype)
    kind = rng.choice(["normalise", "reduce", "scan", "sort", "top"])
    if kind in ("sort", "top"):
        payload = pool.add(build.iota(shape, axes(shape)[1])) if pool.chance(0.7) else pool.like(shape, F32)
        count = len(pool.values)
        results = sorted_by(pool, x, payload, 1)
        if kind == "top":
            del pool.values[count:]
            taken = range(rng.choice([1, 3, 8, 40]))
            taken = range(shape[1] - len(taken), shape[1]) if pool.chance(0.5) else taken
            for result in results:
                pool.moved(moves.strided_slice(result, [range(shape[0]), taken]), result)
    elif kind == "scan":
        x = pool.summable(x, shape[1])
        pool.add(make(ops.Scan(1, build.combiner(Fn.ADD, x.dtype)), x)[0], pool.bound(x) * shape[1])
    else:
        (normalise if kind == "normalise" else reduce)(pool)


def histogram(pool):
    """Many updates of few elements."""
    bins, count = pool.rng.choice([(5, 300), (31, 3000), (64, 5000)])
    dtype, fn = pool.rng.choice([F32, I32]), pool.rng.choice([Fn.ADD, Fn.ADD, Fn.MAX])
    shape = (count, *pool.rng.choice([(), (), (4,)]))
    base, update = pool.operand((bins, *shape[1:]), dtype), pool.operand(shape, dtype)
    indices = spread(pool.index((count,), bins), shape, range(1, len(shape)))
    options = {"combiner": build.combiner(fn, dtype), "unique": False}
    (result,) = moves.scatter([base], [update], [indices], (bins,), lambda at, starts: [*starts, *at[1:]], **options)
    pool.add(result, 4 * (count + 1))


def window(pool):
    """A pooling or a stencil: a view that reads elements more than once."""
    x = pool.number(1)
    axis = pool.rng.randrange(len(x.shape))
    taps, stride = min(pool.rng.choice([2, 3, 5]), x.shape[axis]), pool.rng.choice([1, 1, 2])
    shape = (*x.shape[:axis], (x.shape[axis] - taps) // stride + 1, *x.shape[axis + 1 :], taps)
    x, (*point, tap) = pool.summable(x, taps), axes(shape)
    point[axis] = point[axis] * stride + tap
    total = build.reduce(pool.rng.choice([Fn.ADD, Fn.MAX]), moves.view(x, shape, point), [len(x.shape)])
    pool.add(total, pool.bound(x) * taps)


def rows_and_columns(pool):
    """As the gradient of a normalisation has: work along each row, and a total down each column."""
    x = pool.operand((pool.rng.choice([40, 67, 130]), pool.rng.choice([64, 24, 100, 256])), pool.rng.choice([F32, I32]))
    total = pool.add(build.reduce(Fn.ADD, x, [1]), 4 * x.shape[1])
    y = pool.summable(combine(pool, x, pool.moved(spread(total, x.shape, [1]), total)), x.shape[0])
    pool.add(build.reduce(Fn.ADD, y, [0]), pool.bound(y) * x.shape[0])
    pool.kept += [y] * pool.chance(0.6)


WEIGHTS = {window: 1, prologue: 1, records: 1, twins: 1.5, rows_and_columns: 1, histogram: 1, long_rows: 2}
WEIGHTS |= {shallow_product: 3, layer: 2, random_bits: 0.7, tiled_product: 2, masked_scores: 1} | idioms.WEIGHTS
OUTERMOST_WEIGHTS = WEIGHTS | idioms.INEXACT_WEIGHTS | {layer: 6, tiled_product: 4, masked_scores: 4, long_rows: 4}
"""The motifs that have many variants are drawn more often, so that a few thousand programs reach every one."""
FAVOURED_BY = {
    records: {"fewest_records": [0], "generate_products": [True]},
    twins: {"fewest_joined": [2]},
    rows_and_columns: {"smallest_column_reduced_domain": [0], "longest_column_reduced_row": [8192], "max_stages": [48]},
    histogram: {"most_ordered_updates": [0], "deterministic": [False, True]},
    shallow_product: {"tiled_products": [True], "generate_products": [None]},
    tiled_product: {"tiled_products": [True], "generate_products": [None]},
    masked_scores: {"tiled_products": [True], "generate_products": [None]},
    layer: {"generate_products": [False]},
} | idioms.FAVOURED_BY
"""The options without which a program this small would seldom get the kernel that a motif is for."""
