"""Real-valued arguments, drawn from the distributions on which rounding errors show."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import ml_dtypes
import numpy as np

# Each takes NumPy's generator, a shape, and a number that says how far the data strays from the standard normal.
DISTRIBUTIONS = {
    "normal": lambda rng, shape, _: rng.standard_normal(shape),
    "offset": lambda rng, shape, size: rng.standard_normal(shape) + size * rng.uniform(0.5, 1),
    "offset columns": lambda rng, shape, size: rng.standard_normal(shape) + size * rng.standard_normal(shape[-1:]),
    "constant": lambda rng, shape, _: np.full(shape, rng.uniform(0.05, 1)),
    "alike": lambda rng, shape, size: rng.uniform(0.05, 1) + rng.standard_normal(shape) / size**4,
    "drifting": lambda rng, shape, size: rng.standard_normal(shape) + size * _ramp(shape, rng.integers(len(shape))),
    "cancelling": lambda rng, shape, size: rng.standard_normal(shape) + size * np.sign(_ramp(shape, len(shape) - 1)),
    "wide range": lambda rng, shape, size: rng.standard_normal(shape) * size ** rng.uniform(-2, 1, shape),
    "outliers": lambda rng, shape, size: rng.standard_normal(shape) * np.where(rng.random(shape) < 0.003, size, 1),
    "sparse": lambda rng, shape, _: rng.standard_normal(shape) * (rng.random(shape) < 0.1),
    "whole numbers": lambda rng, shape, size: np.rint(size * rng.uniform(1, 3, shape)),
}


def _ramp(shape, axis):
    """Rises from -1 to 1 along one axis."""
    return np.linspace(-1, 1, shape[axis]).reshape([-1 if each == axis else 1 for each in range(len(shape))])


@dataclass(frozen=True)
class Argument:
    """Knows its distribution, so that a program can be run on several samples, or only compiled."""

    name: str
    shape: tuple[int, ...]
    dtype: type
    values: Callable[[np.random.Generator], np.ndarray]

    @property
    def type(self):
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def sample(self, rng):
        values = np.broadcast_to(self.values(rng), self.shape)
        if jax.numpy.issubdtype(self.dtype, jax.numpy.floating):
            largest = float(ml_dtypes.finfo(self.dtype).max)
            values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
        return values.astype(self.dtype)

    def edited(self, name, edit):
        """Returns the argument whose values are `edit(rng, values)`."""
        return Argument(f"{self.name}, {name}", self.shape, self.dtype, lambda rng: edit(rng, self.values(rng)))

    def __repr__(self):
        return f"{np.dtype(self.dtype).name}{list(self.shape)} {self.name}"


def floats(rng, shape, dtype, sizes=(3, 30, 1000), scale=1.0, among=tuple(DISTRIBUTIONS)):
    """Draws a distribution for an array of floats."""
    name, size = rng.choice(among), float(rng.choice(sizes))
    return Argument(f"{name} {size:g}", shape, dtype, lambda rng: scale * DISTRIBUTIONS[name](rng, shape, size))


def weights(shape, dtype):
    """Returns the matrices of a freshly initialised layer."""
    return Argument("weights", shape, dtype, lambda rng: rng.standard_normal(shape) * shape[-2] ** -0.5)


def with_special(rng, argument, chance=0.1):
    """Sometimes makes one element of each sample infinite or NaN."""
    if rng.random() >= chance:
        return argument
    special = rng.choice([-np.inf, np.inf, np.nan])

    def edit(rng, values):
        values.flat[rng.integers(values.size)] = special
        return values

    return argument.edited(f"one {special}", edit)
