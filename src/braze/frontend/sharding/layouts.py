"""How an array is spread over the ranks.

A mesh numbers its devices, and its axes are digits of that number. Here each is cut into digits of prime size. Then
the parts of axes that reshapes leave need no special case, and two meshes over the same devices can share axes.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from braze.ir.collective import Groups
from braze.ir.sizes import ceil_div
from braze.ir.types import Shape


class Axis(NamedTuple):
    stride: int
    size: int
    ranks: range | tuple[int, ...]
    """The ranks of the mesh's devices, in its order."""

    def is_independent_of(self, other: "Axis") -> bool:
        """Whether a device can move along one and keep its place along the other."""
        minor, major = (self, other) if self.stride < other.stride else (other, self)
        return self.ranks == other.ranks and major.stride % (minor.stride * minor.size) == 0


Axes = tuple[Axis, ...]
"""The major one first."""


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def digits(stride: int, size: int, ranks: range | tuple[int, ...]) -> Axes:
    if size == 1:
        return ()
    prime = next(factor for factor in range(2, size + 1) if size % factor == 0)
    return (Axis(stride * size // prime, prime, ranks), *digits(stride, size // prime, ranks))


def mesh_axes(sizes: Sequence[int], ranks: Sequence[int] = ()) -> list[Axes]:
    """If the mesh only transposes the order of the ranks, its axes are digits of the rank itself."""
    plain = range(math.prod(sizes))
    axes = [digits(math.prod(sizes[i + 1 :]), size, tuple(ranks) or plain) for i, size in enumerate(sizes)]
    simple = {axis: Axis(int(places((axis,)).argmax()) // (axis.size - 1), axis.size, plain) for axis in sum(axes, ())}
    if all(new.stride and (places((old,)) == places((new,))).all() for old, new in simple.items()):
        return [tuple(map(simple.__getitem__, each)) for each in axes]
    return axes


@lru_cache(1024)
def places(axes: Axes) -> np.ndarray:
    """The place of each rank along the axes, of which there must be some."""
    numbers, place = np.argsort(axes[0].ranks), np.zeros((), np.int64)
    for axis in axes:
        place = place * axis.size + numbers // axis.stride % axis.size
    return place


def moved_to(axes: Axes, place: np.ndarray | int) -> np.ndarray:
    """For each rank, the one that is at `place` along the axes and otherwise where it is."""
    numbers = np.argsort(axes[0].ranks)
    for axis in reversed(axes):
        numbers = numbers + (place % axis.size - numbers // axis.stride % axis.size) * axis.stride
        place = place // axis.size
    return np.asarray(axes[0].ranks)[numbers]


@lru_cache(1024)
def groups_along(axes: Axes) -> Groups:
    members = np.lexsort((places(axes), moved_to(axes, 0))).reshape(-1, count(axes))
    return tuple(map(tuple, members.tolist()))


def dividing(axes: Axes, extent: int) -> Axes:
    """The major axes, as many as divide the extent."""
    while extent % count(axes):
        axes = axes[:-1]
    return axes


class Layout(NamedTuple):
    """If its axes do not divide a dimension, the last shards end in *padding*, which may hold anything."""

    dimensions: tuple[Axes, ...]
    unreduced: Axes = ()
    """The array is the sum of the shards along these. They are in the order of the mesh."""

    @staticmethod
    def whole(rank: int) -> "Layout":
        return Layout(((),) * rank)

    @property
    def axes(self) -> Axes:
        return sum(self.dimensions, ()) + self.unreduced

    @property
    def counts(self) -> Shape:
        return tuple(map(count, self.dimensions))

    def shard(self, shape: Shape) -> Shape:
        return tuple(map(ceil_div, shape, self.counts))

    def with_dimension(self, dimension: int, axes: Axes) -> "Layout":
        return Layout((*self.dimensions[:dimension], axes, *self.dimensions[dimension + 1 :]), self.unreduced)

    def without(self, dropped: Axes) -> "Layout":
        *dimensions, unreduced = (
            tuple(a for a in axes if a not in dropped) for axes in (*self.dimensions, self.unreduced)
        )
        return Layout(tuple(dimensions), unreduced)

    def also_unreduced(self, axes: Axes) -> "Layout":
        return Layout(self.dimensions, tuple(sorted(self.unreduced + axes, key=lambda axis: -axis.stride)))

    def unpadded(self, shape: Shape) -> "Layout":
        return Layout(tuple(map(dividing, self.dimensions, shape)), self.unreduced)
