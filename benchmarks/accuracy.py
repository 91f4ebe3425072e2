#!/usr/bin/env python3
"""Print the worst error of each elementary function, in units in the last place, on JAX's default platform.

    JAX_PLATFORMS=braze accuracy.py
    JAX_PLATFORMS=cuda accuracy.py      XLA:GPU, for comparison

The reference is x86's 80-bit float. Correct rounding gives 0.5. Samples are seeded, and have all magnitudes.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TYPES = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64


def erf(x):
    """By a series whose terms all have one sign. SciPy has no extended precision."""
    x = np.clip(x, -6.5, 6.5)
    term = total = x
    for n in range(1, 130):
        term = term * (2 * x * x) / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


UNARY = {name: getattr(np, name) for name in ("sqrt", "cbrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan")}
UNARY |= {"rsqrt": lambda x: 1 / np.sqrt(x), "tanh": np.tanh, "erf": erf}
BINARY = {"div": np.divide, "pow": np.power, "atan2": np.arctan2}


def samples(dtype, count, random):
    """Random bits, and the ranges in which results are neither trivial nor out of range."""
    patterns = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    ranges = [random.uniform(-limit, limit, count // 4).astype(dtype) for limit in (0.02, 1, 6, 100)]
    return random.permutation(np.concatenate([patterns[np.isfinite(patterns)], *ranges]))[: 3 * count // 2]


def worst_ulps(found, exact):
    """Infinite if a special value is wrong. An overflow counts as the power of two after the largest number."""
    info, two = jnp.finfo(found.dtype), np.longdouble(2)
    wide = found.astype(np.float64).astype(np.longdouble)
    wide, exact = (np.clip(each, -(two**info.maxexp), two**info.maxexp) for each in (wide, exact))
    exponent = np.where(exact == 0, info.minexp, np.clip(np.frexp(exact)[1] - 1, info.minexp, info.maxexp - 1))
    errors = np.where(
        np.isnan(wide) & np.isnan(exact), 0, np.abs(wide - exact) / np.ldexp(two, exponent - info.nmant - 1)
    )
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def measure(dtype, count):
    """The worst error of each function."""
    random = np.random.default_rng(0)

    def apply_all(functions, x, y):
        return {name: function(*(x, y)[: 1 + (name in BINARY)]) for name, function in functions.items()}

    with jax.enable_x64(), np.errstate(all="ignore"):
        x, y = samples(dtype, count, random), samples(dtype, count, random)
        found = jax.jit(lambda *both: apply_all({name: getattr(lax, name) for name in UNARY | BINARY}, *both))(x, y)
        exact = apply_all(UNARY | BINARY, *(each.astype(np.float64).astype(np.longdouble) for each in (x, y)))
        return {name: worst_ulps(np.asarray(found[name]), exact[name]) for name in exact}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=300_000, help="for each type; default: %(default)s")
    count = max(parser.parse_args().samples * 2 // 3, 100)
    if np.finfo(np.longdouble).nmant <= 52:
        parser.error("this machine has no type wider than float64 for the reference")
    columns = {np.dtype(dtype).name: measure(dtype, count) for dtype in TYPES}
    print(f"{jax.export.default_export_platform():10}" + "".join(f"{name:>10}" for name in columns))
    for name in UNARY | BINARY:
        print(f"{name:10}" + "".join(f"{column[name]:10.3g}" for column in columns.values()))


if __name__ == "__main__":
    main()
