"""Random programs with random shardings, against the NumPy evaluator on the whole arrays.

    python tests/fuzz/sharded.py host 0 5000 --jobs 8

Floats are small whole numbers, so that results are compared exactly in whatever order the devices add them.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DEVICES = 8
MESHES = (2,), (3,), (4,), (8,), (2, 2), (2, 3), (3, 2), (2, 4), (4, 2), (2, 2, 2), (1, 4), (6,)
EXTENTS = 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16
MOST_ELEMENTS = 4096


def _dimension(draw, x):
    return draw.randrange(x.ndim)


def _like(draw, x, shape):
    """An array of any shape that depends on x, and so has a sharding of its own."""
    return draw.constrained(jnp.resize(x, tuple(shape)))


def _indices(draw, x, shape, extent):
    """Some are out of range."""
    return (_like(draw, x, shape).real.astype(int) * 3 + jnp.arange(math.prod(shape)).reshape(shape)) % (extent + 2) - 1


def _reshape(draw, x):
    size, shape = x.size, []
    for _ in range(draw.randrange(3)):
        shape.append(draw.choice([factor for factor in range(1, size + 1) if size % factor == 0]))
        size //= shape[-1]
    return x.reshape(draw.sample([*shape, size], len(shape) + 1))


def _slice(draw, x):
    starts = [draw.choice([0, 0, 1, draw.randrange(extent)]) % extent for extent in x.shape]
    ends = [draw.choice([extent, draw.randint(start + 1, extent)]) for start, extent in zip(starts, x.shape)]
    return lax.slice(x, starts, ends, [draw.choice([1, 1, 2, 3]) for _ in starts])


def _pad(draw, x):
    edges = [(draw.randint(-(n > 2), 3), draw.randint(-(n > 2), 3), draw.choice([0, 0, 1, 2])) for n in x.shape]
    return lax.pad(x, x.ravel()[0], [edge if draw.random() < 0.6 else (0, 0, 0) for edge in edges])


def _concatenate(draw, x):
    d = _dimension(draw, x)
    shapes = [(*x.shape[:d], draw.choice(EXTENTS), *x.shape[d + 1 :]) for _ in range(draw.randint(1, 2))]
    return jnp.concatenate([x, *(_like(draw, x, shape) for shape in shapes)][:: draw.choice([1, -1])], d)


def _reduce(draw, x):
    dimensions = tuple(draw.sample(range(x.ndim), draw.randint(1, x.ndim)))
    choices = (
        lambda: x.sum(dimensions),
        lambda: lax.reduce(x, np.ones((), x.dtype), lax.add, dimensions),
        lambda: x.real.max(dimensions),
        lambda: jnp.where(x == 0, -1, 1).prod(dimensions),
        lambda: (x != 1).all(dimensions),
        lambda: x.real.argmin(dimensions[0]),
    )
    return draw.choice(choices)().astype(x.dtype)


def _product(draw, x):
    letters = "abcdefg"[: x.ndim]
    shared = draw.sample(letters, draw.randint(1, min(2, x.ndim)))
    other = draw.sample([*shared, "z"], len(shared) + 1)
    y = _like(draw, x, [x.shape[letters.index(each)] if each != "z" else draw.choice(EXTENTS) for each in other])
    result = [each for each in letters + "z" if each != shared[0]]
    return jnp.einsum(f"{letters},{''.join(other)}->{''.join(draw.sample(result, len(result)))}", x, y)


def _gather(draw, x):
    d = _dimension(draw, x)
    if draw.random() < 0.4:
        shape = (*x.shape[:d], draw.choice(EXTENTS), *x.shape[d + 1 :])
        return jnp.take_along_axis(x, _indices(draw, x, shape, x.shape[d]), d, mode="clip")
    shape = draw.choices(EXTENTS[:7], k=draw.randint(1, 2))
    picked = [
        _indices(draw, x, shape, n) if at == d or draw.random() < 0.3 else slice(None) for at, n in enumerate(x.shape)
    ]
    return x.at[tuple(picked)].get(mode=draw.choice(["clip", "fill"]), fill_value=2)


def _scatter(draw, x):
    d, kind = _dimension(draw, x), draw.choice(["add", "add", "max", "set"])
    index = (
        jnp.arange(x.shape[d] + 1)[::-2] if kind == "set" else _indices(draw, x, (draw.choice(EXTENTS),), x.shape[d])
    )
    x, at = x.real, (*[slice(None)] * d, index)
    return getattr(x.at[at], kind)(_like(draw, x, x[at].shape) + 1, mode="drop")


def _dynamic(draw, x):
    sizes = [draw.choice([extent, draw.randint(1, extent)]) for extent in x.shape]
    starts = [_indices(draw, x, (), extent) + draw.randrange(extent) for extent in x.shape]
    if draw.random() < 0.5:
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, _like(draw, x, sizes) + 1, starts)


def _pool(draw, x):
    sizes = [draw.randint(1, min(3, extent)) for extent in x.shape]
    strides, x = [draw.choice([1, 2, size]) for size in sizes], x.real.astype(np.float32)
    first, combine = draw.choice([(0.0, lax.add), (-np.inf, lax.max)])
    pool = lambda x: lax.reduce_window(x, first, combine, sizes, strides, padding)  # noqa: E731
    padding = draw.choice(["SAME", "VALID"])
    return pool(x) if draw.random() < 0.6 else jax.grad(lambda x: (pool(x) ** 2).sum())(x)


def _convolve(draw, x):
    groups, spaces = draw.choice([1, 1, 2, 4]), draw.randint(1, 2)
    inputs, outputs = draw.choice([1, 2, 3]), groups * draw.choice([1, 2])
    x = x.real.astype(np.float32)
    image = _like(draw, x, (draw.choice(EXTENTS[:5]), groups * inputs, *draw.choices(EXTENTS[5:], k=spaces)))
    kernel = _like(draw, x, (outputs, inputs, *draw.choices([1, 2, 3], k=spaces)))
    strides, spread, dilation = (draw.choices([1, 1, 2], k=spaces) for _ in range(3))
    padding = [(draw.randint(0, 2), draw.randint(0, 2)) for _ in range(spaces)]

    def convolve(*pair):
        return lax.conv_general_dilated(*pair, strides, padding, spread, dilation, feature_group_count=groups)

    result, backward = jax.vjp(convolve, image, kernel)
    return draw.choice([result, *backward(draw.constrained(result % 3))])


def _loop(draw, x):
    d = _dimension(draw, x)

    def trip(_, y):
        return draw.constrained(
            lax.cond(y.real.sum() % 2 == 0, lambda: jnp.roll(y, 1, d) + x, lambda: y - y.sum(d, keepdims=True))
        )

    return lax.fori_loop(0, 2, trip, x)


def _scan(draw, x):
    return lax.scan(lambda total, row: (total + row, draw.constrained(total - row)), x[0], x)[1]


STEPS = (
    *(_reshape, _slice, _pad, _concatenate, _reduce, _product, _gather, _scatter, _dynamic, _pool, _convolve),
    *(_loop, _scan),
    lambda draw, x: x.transpose(draw.sample(range(x.ndim), x.ndim)),
    lambda draw, x: jnp.flip(x, _dimension(draw, x)),
    lambda draw, x: jnp.roll(x, draw.randint(-3, 3), _dimension(draw, x)),
    lambda draw, x: jnp.sort(x.real, _dimension(draw, x)),
    lambda draw, x: sum(lax.top_k(x.real, draw.randint(1, x.shape[-1]))),
    lambda draw, x: x.cumsum(_dimension(draw, x)),
    lambda draw, x: jnp.repeat(x, 2, _dimension(draw, x)) + np.arange(2.0).reshape(2, *[1] * x.ndim),
    lambda draw, x: x * draw.constrained(x) + lax.broadcasted_iota(x.dtype, x.shape, _dimension(draw, x)),
    lambda draw, x: x + jax.random.randint(jax.random.key(1), x.shape, 0, 3),
    lambda draw, x: x.real.astype(draw.choice([np.int32, np.float32, np.complex64])),
)


class Draw(random.Random):
    """Shardings have a generator of their own, so that a seed gives one program with them and without."""

    def __init__(self, seed, devices=None):
        super().__init__(seed)
        self._shardings, self._meshes = random.Random(~seed), []
        first = self._shardings.choice(MESHES)
        second = self._shardings.choice([each for each in MESHES if math.prod(each) == math.prod(first)] + [first] * 3)
        for shape in first, second:
            if devices:
                grid = np.reshape(devices[: math.prod(shape)], shape)
                self._meshes.append(Mesh(grid, tuple("xyz"[: len(shape)]), axis_types=(AxisType.Auto,) * len(shape)))

    def sharding(self, shape, must_divide):
        mesh, draw = self._meshes[self._shardings.random() < 0.3], self._shardings
        spec = [[] for _ in shape]
        for name in draw.sample(mesh.axis_names, len(mesh.axis_names)) if shape else ():
            d = draw.randrange(len(shape))
            divides = shape[d] % math.prod(mesh.shape[each] for each in [*spec[d], name]) == 0
            if draw.random() < 0.85 and (divides or not must_divide):
                spec[d].append(name)
        return NamedSharding(mesh, P(*(tuple(names) or None for names in spec)))

    def constrained(self, x):
        if not self._meshes or self._shardings.random() < 0.4:
            return x
        return lax.with_sharding_constraint(x, self.sharding(x.shape, must_divide=False))

    def returned(self, x):
        """JAX may be unable to name on one mesh what has propagated from another, so such results get a sharding."""
        if not self._meshes or self._meshes[0] == self._meshes[1]:
            return x
        return lax.with_sharding_constraint(x, self.sharding(x.shape, must_divide=True))


def _small(x):
    wrapped = jnp.atleast_1d(x.real % 7 - 3 + (1j * (x.imag % 3) if jnp.iscomplexobj(x) else 0))
    return wrapped if wrapped.size <= MOST_ELEMENTS and wrapped.ndim < 5 else wrapped.ravel()[:96]


def _program(draw, x):
    results = []
    for _ in range(draw.randint(1, 3)):
        results.append(draw.choice(STEPS)(draw, x))
        x = draw.constrained(_small(results[-1]))
    return [draw.returned(each) for each in (*results, x)]


def check(seed):
    from braze.frontend import read_module
    from braze.ir.evaluate import evaluate

    generator = np.random.default_rng(seed)
    x = generator.integers(-3, 4, generator.choice(EXTENTS, generator.integers(1, 4))).astype(np.float32)
    whole = read_module(jax.jit(lambda x: _program(Draw(seed), x), keep_unused=True).lower(x).as_text())
    draw = Draw(seed, jax.devices())
    found = jax.jit(lambda x: _program(draw, x))(jax.device_put(x, draw.sharding(x.shape, must_divide=True)))
    for result, wanted, type in zip(found, evaluate(whole.graph, [x]), whole.results, strict=True):
        wanted = np.array(wanted, order="C").view(type.dtype).reshape(type.shape)
        for shard in result.addressable_shards:
            np.testing.assert_array_equal(shard.data, wanted[shard.index])


def _work(seeds, seconds):
    from braze.codegen.machines.host import HostMachine

    HostMachine.optimisation_level = 0
    deadline, checked, failed = time.monotonic() + seconds, 0, 0
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        checked += 1
        try:
            check(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[-400:]}", flush=True)
    print(f"{checked} programs, of which {failed} failed")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["host", "sim", "cuda"])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this long")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job is not None:
        return _work(range(given.first + given.job, given.end, given.jobs), given.seconds)
    settings = {"JAX_PLATFORMS": "braze", "BRAZE_DEVICE": given.device, "BRAZE_DEVICE_COUNT": str(DEVICES)}
    settings |= {"BRAZE_CACHE_MB": "0", "JAX_EMBEDDED_CONSTANTS_MAX_BYTES": str(1 << 30)}
    commands = ([sys.executable, "-P", *sys.argv, f"--job={job}"] for job in range(given.jobs))
    workers = [subprocess.Popen(command, env=os.environ | settings) for command in commands]
    return any([worker.wait() for worker in workers])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
