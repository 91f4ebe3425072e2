"""The values of a random program so far, and ways to get one of a wanted shape or type from them.

Every finite float in a pool is an integer no larger than its `bound`, and its type holds all such integers.
So results are exact whatever the order of summation or the precision of intermediates.
"""

import math

import numpy as np

from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import Parameter, make
from braze.ir.indexing import identity_position
from braze.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U32, TensorType, dtype_named, is_float
from fuzz.stock_jax import moves

E4M3, E5M2, I4, U4 = map(dtype_named, ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
EXACT_UP_TO = {E5M2: 2**3, E4M3: 2**4, BF16: 2**8, F16: 2**11, F32: 2**24, F64: 2**53}
DTYPES = [F32] * 8 + [I32] * 4 + [BF16] * 3 + [F16, F64, I8, I16, I64, U8, U32, E4M3, I4, U4]
MOST_ELEMENTS = 120_000
_SHORT = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 11, 12, 13, 16, 24, 31, 32, 33, 64]
_SPECIAL = [np.nan, np.inf, -np.inf, -0.0]
_LONG = [96, 127, 128, 200, 256, 257, 768, 1000, 1024, 1031, 2048, 3000, 4099, 8192]


def inexact(result):
    """Such a result is never all integers, even if it is saturated, so it is compared with a tolerance."""
    return build.apply(Fn.ADD, build.apply(Fn.MUL, result, 0.37), 0.211)


class Pool:
    def __init__(self, rng, most_elements, depth=0):
        self.rng, self.most_elements, self.depth = rng, most_elements, depth
        self.values, self.bounds = [], {}
        self.parameters, self.arrays = [], []
        self.special_values = False
        self.kept = []
        """Values that must be results."""

    def chance(self, probability):
        return self.rng.random() < probability

    def add(self, value, bound=None):
        if is_float(value.dtype):
            assert bound <= EXACT_UP_TO[value.dtype]
            self.bounds[value] = bound
        self.values.append(value)
        return value

    def bound(self, *values):
        return max(self.bounds.get(value, 1) for value in values)

    def moved(self, value, *sources):
        """Add a value whose elements all come from `sources`."""
        return self.add(value, self.bound(*sources))

    def extent(self, most):
        fitting = [n for n in (_LONG if self.chance(0.4) else _SHORT) if n <= most]
        return self.rng.choice(fitting or [n for n in _SHORT if n <= max(most, 1)])

    def shape(self):
        shape = []
        for _ in range(self.rng.choice([1, 2, 2, 2, 2, 3, 3, 4])):
            shape.append(self.extent(self.most_elements // math.prod(shape)))
        self.rng.shuffle(shape)
        return tuple(shape)

    def array(self, shape, dtype):
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        array = np.asarray(numbers.integers(0, 2, shape) if dtype == BOOL else numbers.integers(-4, 5, shape))
        array = array.astype(dtype)
        if is_float(dtype) and self.special_values:
            count = min(4, (array.size + 1) // 2)
            array.flat[numbers.integers(array.size, size=count)] = numbers.permutation(_SPECIAL)[:count]
        return array

    def parameter(self, shape, dtype):
        """Its argument may be the very array that an earlier one has."""
        alike = [array for array in self.arrays if (array.shape, array.dtype) == (shape, dtype)]
        self.arrays.append(self.rng.choice(alike) if alike and self.chance(0.15) else self.array(shape, dtype))
        self.parameters += make(Parameter(len(self.parameters), TensorType(shape, dtype)))
        return self.add(self.parameters[-1], 4)

    def pick(self, least_rank=0):
        """Mostly a recent value, which makes chains; sometimes any, which makes diamonds."""
        fitting = [value for value in self.values if len(value.shape) >= least_rank]
        if not fitting:
            return self.fitted(self.values[-1], (*self.shape(), *[2] * least_rank)[: max(least_rank, 2)])
        large = [value for value in fitting if value.type.size * 16 >= self.most_elements]
        if self.chance(0.55):
            return fitting[-1]
        return self.rng.choice(large if large and self.chance(0.5) else fitting[-6:] if self.chance(0.5) else fitting)

    def number(self, least_rank=0):
        value = self.pick(least_rank)
        return self.converted(value, self.rng.choice(DTYPES)) if value.dtype == BOOL else value

    def limited(self, value, bound):
        """A float within `bound`, by a means that keeps elements distinct more often than not."""
        if not is_float(value.dtype) or self.bound(value) <= bound:
            return value
        if self.chance(0.5) and self.bound(value) <= 8 * bound:
            return self.add(build.apply(Fn.MIN, build.apply(Fn.MAX, value, -bound), bound), bound)
        modulus = max(prime for prime in (2, 3, 5, 7, 13) if prime <= bound + 1)
        return self.add(build.apply(Fn.REM, value, modulus), modulus - 1)

    def finite(self, value):
        if not (is_float(value.dtype) and self.special_values):
            return value
        is_finite = build.apply(Fn.LE, build.apply(Fn.ABS, value), self.bound(value))
        return self.moved(build.select(is_finite, value, 0), value)

    def summable(self, value, count):
        """A value of which any `count` elements have an exact sum."""
        if not is_float(value.dtype):
            return value
        if EXACT_UP_TO[value.dtype] < 4 * count:
            value = self.converted(value, F32)
        return self.limited(value, EXACT_UP_TO[value.dtype] // count)

    def converted(self, value, dtype):
        if value.dtype == dtype:
            return value
        if dtype == BOOL:
            return self.add(build.apply(Fn.LT, 0, value))
        if is_float(dtype) and not is_float(value.dtype) and value.dtype != BOOL:
            return self.add(build.convert(build.apply(Fn.REM, value, 7), dtype), 6)
        value = self.limited(value, EXACT_UP_TO.get(dtype, math.inf))
        return self.moved(build.convert(value, dtype), value)

    def fitted(self, value, shape):
        """A view of `value` with the given shape: as natural a one as there is."""
        if value.shape == shape:
            return value
        free, places = list(range(len(shape))), []
        self.rng.shuffle(free)
        for extent in value.shape:
            places.append(next((axis for axis in free if shape[axis] == extent), None))
            free = [axis for axis in free if axis != places[-1]]
        if None not in places:
            return self.moved(moves.broadcast(value, shape, places), value)
        if value.type.size >= math.prod(shape) or self.chance(0.3):
            return self.moved(build.view_at(value, shape, identity_position(shape) % value.type.size), value)
        axis = self.rng.randrange(len(shape))
        vector = build.view_at(
            value, shape[axis : axis + 1], identity_position(shape[axis : axis + 1]) % value.type.size
        )
        return self.moved(moves.broadcast(vector, shape, [axis]), value)

    def like(self, shape, dtype, other_than=None):
        alike = [value for value in self.values if value.shape == shape and value is not other_than]
        if alike and self.chance(0.65):
            return self.converted(self.rng.choice(alike[-4:] if self.chance(0.6) else alike), dtype)
        if self.depth == 0 and self.chance(0.5):
            own = tuple(extent for extent in shape if self.chance(0.7))
            return self.fitted(self.parameter(own, dtype), shape)
        return self.fitted(self.converted(self.pick(), dtype), shape)

    def operand(self, shape, dtype, bound=4):
        fresh = self.depth == 0 and self.chance(0.6)
        return self.limited(self.parameter(shape, dtype) if fresh else self.like(shape, dtype), bound)

    def index(self, shape, extent):
        """Integers that depend on data, and stray a little outside `extent`."""
        seed = self.like(shape, self.rng.choice([I32, I32, I32, I64]))
        spread = build.apply(
            Fn.ADD, build.apply(Fn.MUL, seed, 37), build.iota(shape, identity_position(shape), seed.dtype)
        )
        return build.apply(Fn.SUB, build.apply(Fn.REM, build.apply(Fn.AND, spread, 2**20 - 1), extent + 2), 1)

    def axes(self, value):
        rank = len(value.shape)
        usual = [[rank - 1], [rank - 1], [0], list(range(rank)), list(range(max(rank - 1, 1)))]
        return self.rng.choice([*usual, sorted(self.rng.sample(range(rank), self.rng.randint(1, rank)))])
