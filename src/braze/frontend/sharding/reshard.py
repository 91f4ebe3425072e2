"""Builds the collectives that bring a shard into another layout."""

import operator

import numpy as np

from braze.frontend.sharding.layouts import Axes, Layout, count, groups_along, moved_to, places
from braze.frontend.sharding.routes import Move, padded_shape, route, stopover
from braze.ir import build, movement
from braze.ir.collective import Groups
from braze.ir.communication import by_rank, communicate, cut, join, no_term
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axes as point_of
from braze.ir.types import Shape, TensorType


def offset(axes: Axes, extent: int) -> Value:
    """Where this rank's shard of that extent starts."""
    return by_rank(places(axes) * extent if axes else [0])


def counted_from(first: Value, shape: Shape, dimension: int) -> Value:
    """Each element is `first` plus its index along one dimension."""
    return build.apply(Fn.ADD, build.iota(shape, point_of(shape)[dimension], first.dtype), first)


def is_within(index: Value, extent: int) -> Value:
    return build.apply(Fn.AND, build.apply(Fn.LE, 0, index), build.apply(Fn.LT, index, extent))


def filled(shard: Value, shape: Shape, layout: Layout, dimensions: list[int], fill: Value) -> Value:
    """The shard, with `fill` in the padding of those dimensions."""
    for dimension in dimensions:
        if shape[dimension] % count(axes := layout.dimensions[dimension]):
            index = counted_from(offset(axes, shard.shape[dimension]), shard.shape, dimension)
            shard = build.select(build.apply(Fn.LT, index, shape[dimension]), shard, fill)
    return shard


def only_in_first(value: Value, axes: Axes) -> Value:
    """Terms along the axes whose sum is the value."""
    return build.select(by_rank(places(axes) == 0), value, no_term(value.dtype)) if axes else value


def pairs_from(sources: np.ndarray, wanted: np.ndarray | bool = True) -> Groups:
    """The pairs of a permutation, given each rank's source and whether it wants anything."""
    pairs = np.stack([sources, np.arange(len(sources))], 1)[np.broadcast_to(wanted, sources.shape)]
    return tuple(map(tuple, pairs.tolist()))


def _added(fewer: Layout, more: Layout) -> list[Axes]:
    return [long[len(short) :] for short, long in zip(fewer.dimensions, more.dimensions)]


def _moved(shard: Value, before: Layout, move: Move) -> Value:
    kind, after = move
    cuts, joins = _added(before, after), _added(after, before)
    pieces, parts = (tuple(map(count, each)) for each in (cuts, joins))
    match kind:
        case "slice":
            shape = tuple(extent // number for extent, number in zip(shard.shape, pieces))
            return movement.dynamic_slice(shard, list(map(offset, cuts, shape)), shape)
        case "embed":
            zeros = build.full(tuple(map(operator.mul, shard.shape, parts)), no_term(shard.dtype))
            return movement.dynamic_update_slice(zeros, shard, list(map(offset, joins, shard.shape)))
        case "unreduce":
            return only_in_first(shard, after.without(before.unreduced).unreduced)
        case "all_reduce":
            return communicate(kind, groups_along(before.without(after.unreduced).unreduced), [shard])[0]
        case "reduce_scatter":
            return communicate(kind, groups_along(sum(cuts, ())), [cut(shard, pieces)])[0]
        case "permute":
            sources = moved_to(sum(before.dimensions, ()), places(sum(after.dimensions, ())))
            return communicate(kind, pairs_from(sources), [shard])[0]
    sent = cut(shard, pieces) if kind == "all_to_all" else shard
    return join(communicate(kind, groups_along(sum(joins, ())), [sent])[0], parts)


def reshard(shard: Value, shape: Shape, source: Layout, goal: Layout) -> Value:
    """`shape` is that of the whole array."""
    if 0 in shape:
        return build.undefined(TensorType(goal.shard(shape), shard.dtype))
    if (uniform := build.uniform_value(shard)) is not None and source.unreduced == goal.unreduced:
        return build.full(goal.shard(shape), uniform)
    if between := stopover(shape, source, goal):
        return reshard(reshard(shard, shape, source, between), shape, between, goal)
    padding = [(0, new - old, 0) for old, new in zip(shard.shape, source.shard(padded_shape(shape, source, goal)))]
    shard = movement.pad(shard, no_term(shard.dtype), padding)
    for move in route(source, goal):
        shard, source = _moved(shard, source, move), move.after
    return movement.strided_slice(shard, list(map(range, goal.shard(shape))))
