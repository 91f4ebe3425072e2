"""The steps that a random program is made of. Each adds one or a few values to a pool."""

import math

import ml_dtypes

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import make, trace
from braze.ir.indexing import axes
from braze.ir.types import BOOL, F32, I8, I32, TensorType, dtype_named, is_float, is_narrow_float
from fuzz.pool import DTYPES, EXACT_UP_TO
from fuzz.stock_jax import moves

_ON_INTEGERS = [Fn.ADD, Fn.ADD, Fn.SUB, Fn.MUL, Fn.MAX, Fn.MIN, Fn.XOR, Fn.AND, Fn.OR, Fn.DIV, Fn.REM]
_SHIFTS = [Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC]
_NARROW = ["bfloat16", "float16", "int2", "uint2", "int4", "float4_e2m1fn"]
_NARROW += [f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3", "e3m4", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz")]


def combine(pool, x, y):
    """Add some function of two values of one type."""
    if x.dtype == BOOL:
        return pool.add(build.apply(pool.rng.choice([Fn.XOR, Fn.AND, Fn.OR, Fn.EQ]), x, y))
    if not is_float(x.dtype):
        return pool.add(build.apply(pool.rng.choice(_ON_INTEGERS * 3 + _SHIFTS), x, y))
    fn, exact = pool.rng.choice([Fn.ADD, Fn.ADD, Fn.SUB, Fn.MUL, Fn.MUL, Fn.MAX, Fn.MIN]), EXACT_UP_TO[x.dtype]
    x, y = (pool.limited(value, math.isqrt(exact) if fn is Fn.MUL else exact // 2) for value in (x, y))
    bound = pool.bound(x) * pool.bound(y) if fn is Fn.MUL else pool.bound(x) + pool.bound(y)
    return pool.add(build.apply(fn, x, y), bound)


def binary(pool):
    x = pool.pick()
    if pool.chance(0.25):
        fill = pool.rng.choice([0, 1, 1, 2, 3, 5])
        return combine(pool, x, pool.add(build.full(x.shape, fill, x.dtype), max(fill, 1)))
    return combine(pool, x, pool.like(x.shape, x.dtype, other_than=x))


def unary(pool):
    x = pool.number()
    others = [Fn.FLOOR, Fn.CEIL, Fn.ROUND_EVEN] if is_float(x.dtype) else [Fn.NOT, Fn.POPCOUNT, Fn.LEADING_ZEROS]
    pool.moved(build.apply(pool.rng.choice([Fn.NEG, Fn.NEG, Fn.ABS, Fn.SIGN, *others]), x), x)


def select(pool):
    x = pool.pick()
    y = pool.like(x.shape, x.dtype, other_than=x)
    test = build.apply(pool.rng.choice([Fn.LT, Fn.LE, Fn.EQ, Fn.NE]), x, pool.like(x.shape, x.dtype, other_than=x))
    pool.moved(build.select(pool.add(test), x, y), x, y)


def convert(pool):
    pool.converted(pool.pick(), pool.rng.choice([*DTYPES, BOOL]))


def quantise(pool):
    """Through a narrow type and back. An integer that it cannot hold rounds to another, or saturates."""
    x, narrow = pool.finite(pool.converted(pool.pick(), F32)), dtype_named(pool.rng.choice(_NARROW))
    largest = int(float(ml_dtypes.finfo(narrow).max)) if is_float(narrow) else 20
    factor = pool.rng.choice([n for n in (1, 3, 37, 531) if 4 * n <= largest])
    x = pool.limited(x, min(largest // factor, 1000))
    stored = build.convert(build.apply(Fn.MUL, x, factor), narrow)
    if pool.chance(0.5):
        (stored,) = make(ops.Barrier(), stored)
    pool.add(build.convert(stored, F32), 2 * factor * pool.bound(x))


def iota_or_constant(pool):
    x = pool.number(1)
    if pool.chance(0.6):
        ramp = sum(axis * pool.rng.randint(-2, 3) for axis in axes(x.shape)) + pool.rng.randint(-3, 3)
        y = pool.converted(pool.add(build.iota(x.shape, ramp)), x.dtype)
    else:
        y = pool.fitted(pool.add(build.constant(pool.array(x.shape[pool.rng.randint(0, 1) :], x.dtype)), 4), x.shape)
    combine(pool, x, y)


def reshape(pool):
    x = pool.pick(1)
    shape, axis = list(x.shape), pool.rng.randrange(len(x.shape))
    if pool.chance(0.5):
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    if len(shape) < 5 and (len(shape) == len(x.shape) or pool.chance(0.3)):
        factor = pool.rng.choice([n for n in range(1, 65) if shape[axis] % n == 0])
        shape[axis : axis + 1] = pool.rng.sample([factor, shape[axis] // factor], 2)
    pool.moved(moves.reshape(x, tuple(shape)), x)


def transpose(pool):
    x = pool.pick(2)
    pool.moved(moves.transpose(x, pool.rng.sample(range(len(x.shape)), len(x.shape))), x)


def slice_or_reverse(pool):
    x = pool.pick(1)

    def taken(n):
        start = pool.rng.randrange((n + 1) // 2)
        some = range(start, pool.rng.randint(max(start + 1, n // 2), n), pool.rng.choice([1, 1, 1, 2, 3]))
        return pool.rng.choice([range(n), range(n), range(n)[::-1], range(n // 2, n), some])

    pool.moved(moves.strided_slice(x, [taken(n) for n in x.shape]), x)


def pad(pool):
    x = pool.pick(1)
    choices = [(0, 0, 0), (0, 0, 0), (1, 1, 0), (0, 3, 0), (2, 0, 0), (-1, 2, 0), (1, 0, 1)]
    padded = moves.pad(x, build.constant(pool.rng.randint(0, 1), x.dtype), pool.rng.choices(choices, len(x.shape)))
    if padded.type.size <= 2 * pool.most_elements:
        pool.moved(padded, x)


def broadcast(pool):
    x = pool.pick()
    if len(x.shape) < 4:
        shape = list(x.shape)
        shape.insert(pool.rng.randint(0, len(shape)), pool.extent(pool.most_elements // x.type.size))
        combine(pool, pool.fitted(x, tuple(shape)), pool.like(tuple(shape), x.dtype))


def concatenate(pool):
    x = pool.pick(1)
    count = pool.rng.choice([2, 2, 3, 9, 10])  # a few small pieces become selects; many stay a concatenation
    while x.type.size > max(1, 2 * pool.most_elements // count):
        x = pool.moved(moves.strided_slice(x, [range((n + 1) // 2) for n in x.shape]), x)
    if pool.chance(0.2):
        x = pool.moved(moves.reshape(x, (*x.shape, 1)), x)
    axis = pool.rng.choice([len(x.shape) - 1, pool.rng.randrange(len(x.shape))])
    pieces = [x]
    for _ in range(count - 1):
        width = pool.rng.choice([x.shape[axis], pool.rng.randint(1, x.shape[axis])])
        pieces.append(pool.like((*x.shape[:axis], width, *x.shape[axis + 1 :]), x.dtype))
    pool.moved(moves.concatenate(pool.rng.sample(pieces, len(pieces)), axis), *pieces)


def _reduced(pool, x, over):
    if x.dtype == BOOL:
        return pool.add(build.reduce(pool.rng.choice([Fn.AND, Fn.OR, Fn.XOR]), x, over))
    if pool.chance(0.3):
        return pool.moved(build.reduce(pool.rng.choice([Fn.MAX, Fn.MIN]), x, over), x)
    count = math.prod(x.shape[axis] for axis in over)
    x = pool.summable(x, count)
    return pool.add(build.reduce(Fn.ADD, x, over), pool.bound(x) * count)


def spread(value, shape, over):
    return moves.broadcast(value, shape, [axis for axis in range(len(shape)) if axis not in over])


def reduce(pool):
    x = pool.pick(1)
    _reduced(pool, x, pool.axes(x))


def reduce_rows_and_columns(pool):
    x = pool.pick(2)
    _reduced(pool, x, [len(x.shape) - 1])
    _reduced(pool, x, list(range(len(x.shape) - 1)))


def normalise(pool):
    """Reductions broadcast back, once or twice over, as in softmax and layer norm."""
    x = pool.number(1)
    over = pool.axes(x)
    for _ in range(pool.rng.randint(1, 2)):
        total = _reduced(pool, x, over)
        x = combine(pool, pool.converted(x, total.dtype), pool.moved(spread(total, x.shape, over), total))


def _without_nan(pool, x):
    return pool.moved(build.select(build.apply(Fn.EQ, x, x), x, 0), x) if is_float(x.dtype) else x


def _scalars(*dtypes):
    return [TensorType((), dtype) for dtype in dtypes] * 2


def argmax(pool):
    x = _without_nan(pool, pool.number(1))
    axis = pool.rng.randrange(len(x.shape))

    def better(a, i, b, j):
        earlier = build.apply(Fn.AND, build.apply(Fn.EQ, a, b), build.apply(Fn.LT, i, j))
        first = build.apply(Fn.OR, build.apply(Fn.LT, b, a), earlier)
        return [build.select(first, a, b), build.select(first, i, j)]

    identities = build.constant(build.identity(Fn.MAX, x.dtype)), build.constant(2**31 - 1, I32)
    op = ops.Reduce((axis,), trace(_scalars(x.dtype, I32), better))
    for result in make(op, x, build.iota(x.shape, axes(x.shape)[axis]), *identities)[pool.rng.randint(0, 1) :]:
        pool.moved(result, x)


def scan(pool):
    x = pool.number(1)
    axis = pool.rng.randrange(len(x.shape))
    if pool.chance(0.6):
        x = pool.summable(x, x.shape[axis])
        pool.add(make(ops.Scan(axis, build.combiner(Fn.ADD, x.dtype)), x)[0], pool.bound(x) * x.shape[axis])
        return

    def compose(a, b, c, d):  # of affine maps, which does not commute
        return [build.apply(Fn.MUL, a, c), build.apply(Fn.ADD, build.apply(Fn.MUL, b, c), d)]

    slopes = build.apply(Fn.OR, pool.like(x.shape, I32), 1)
    pool.add(make(ops.Scan(axis, trace(_scalars(I32, I32), compose)), slopes, pool.converted(x, I32))[1])


def sorted_by(pool, key, payload, axis):
    key = _without_nan(pool, key)
    less = trace(_scalars(key.dtype, payload.dtype), lambda a, _, b, __: [build.apply(Fn.LT, a, b)])
    return [pool.moved(*pair) for pair in zip(make(ops.Sort(axis, less), key, payload), (key, payload))]


def sort(pool):
    x = pool.number(1)
    if x.type.size <= 2000:
        sorted_by(pool, x, pool.like(x.shape, pool.rng.choice(DTYPES)), pool.rng.randrange(len(x.shape)))


def _indexing(pool, x, most_indices):
    """An axis of `x`, a shape that differs along it, indices of that shape, and the coordinates that they give."""
    axis = pool.rng.randrange(len(x.shape))
    count = pool.extent(min(most_indices, pool.most_elements * x.shape[axis] // x.type.size))
    count = 1 if pool.chance(0.2) else count
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if pool.chance(0.6):
        indices = moves.broadcast(pool.index((count,), x.shape[axis]), shape, [axis])
    else:
        indices = pool.index(shape, x.shape[axis])
    return axis, shape, indices, lambda point, starts: [*point[:axis], *starts, *point[axis + 1 :]]


def gather(pool):
    x = pool.pick(1)
    axis, shape, indices, coordinates = _indexing(pool, x, 10_000)
    pool.moved(moves.gather(x, shape, [indices], (x.shape[axis],), coordinates), x)


def scatter(pool):
    base = pool.number(1)
    if pool.chance(0.4):
        base = pool.add(build.full(base.shape, 0, base.dtype), 1)
    axis, shape, indices, coordinates = _indexing(pool, base, 1100)
    count, extent = shape[axis], base.shape[axis]
    unique = count <= extent and pool.chance(0.5)
    if unique and count > 1:
        rotation = build.full(shape, build.apply(Fn.ABS, build.convert(pool.index((), extent), I32)))
        indices = build.apply(Fn.REM, build.apply(Fn.ADD, build.iota(shape, axes(shape)[axis]), rotation), extent)
    fn = pool.rng.choice([None, None, Fn.ADD] if unique else [Fn.ADD, Fn.ADD, Fn.MAX, Fn.MIN])
    terms = 2 if unique else count + 1
    base = pool.summable(base, terms)
    update = pool.summable(pool.like(shape, base.dtype), terms)
    mask = pool.rng.choice([None, build.apply(Fn.LE, 0, indices), pool.like(shape, BOOL)])
    options = {"mask": mask, "combiner": fn and build.combiner(fn, base.dtype), "unique": unique}
    (result,) = moves.scatter([base], [update], [indices], (extent,), coordinates, **options)
    pool.add(result, pool.bound(base, update) * terms)


def _window(pool, x):
    shape = tuple(pool.rng.choice([n, n, 1, max(n - 1, 1), pool.rng.randint(1, n)]) for n in x.shape)
    known = build.constant(pool.rng.randint(0, 2), I32)
    return shape, [known if m == n or pool.chance(0.2) else pool.index((), n - m + 1) for m, n in zip(shape, x.shape)]


def dynamic_slice(pool):
    x = pool.pick(1)
    shape, starts = _window(pool, x)
    pool.moved(moves.dynamic_slice(x, starts, shape), x)


def dynamic_update(pool):
    x = pool.pick(1)
    shape, starts = _window(pool, x)
    if pool.chance(0.4):  # from an overlapping part of itself
        update = pool.moved(moves.strided_slice(x, [range(n) for n in shape]), x)
    else:
        update = pool.like(shape, x.dtype)
    updated = pool.moved(moves.dynamic_update_slice(x, update, starts), x, update)
    if pool.chance(0.3):  # the old value outlives the update
        combine(pool, updated, x)


def dot(pool):
    x = pool.number(2)
    if not is_float(x.dtype) and x.dtype not in (I8, I32):
        x = pool.converted(x, F32)
    order = pool.rng.sample(range(len(x.shape)), len(x.shape)) if pool.chance(0.3) else list(range(len(x.shape)))
    batched = int(len(order) > 2 and pool.chance(0.5))
    x = pool.limited(x, 8)
    left = moves.group_axes(x, order[:batched], order[batched:-1], order[-1:])
    batch, m, k = left.shape
    n = pool.extent(min(pool.most_elements // (batch * max(m, k)), 256))
    flipped = pool.chance(0.3)
    y = pool.limited(pool.like((batch, n, k) if flipped else (batch, k, n), x.dtype), 8)
    bound = pool.bound(x) * pool.bound(y) * k
    dtype = I32 if x.dtype == I8 else x.dtype
    if is_narrow_float(dtype) and (bound > EXACT_UP_TO[dtype] or pool.chance(0.3)):
        dtype = F32
    (product,) = make(ops.Dot(dtype), left, moves.transpose(y, [0, 2, 1]) if flipped else y)
    pool.add(moves.reshape(product, (batch, m, n) if batched else (m, n)), bound)


def barrier(pool):
    sources = [pool.pick() for _ in range(pool.rng.randint(1, 2))]
    for result, source in zip(make(ops.Barrier(), *sources), sources):
        pool.moved(result, source)


WEIGHTS = {
    binary: 16,
    unary: 3,
    select: 4,
    convert: 3,
    quantise: 2,
    iota_or_constant: 3,
    reshape: 6,
    transpose: 5,
    slice_or_reverse: 4,
    pad: 2,
    broadcast: 4,
    concatenate: 5,
    reduce: 6,
    reduce_rows_and_columns: 2,
    normalise: 6,
    argmax: 2,
    scan: 1.5,
    sort: 1,
    gather: 3,
    scatter: 4,
    dynamic_slice: 2,
    dynamic_update: 4,
    dot: 3,
    barrier: 1,
}
