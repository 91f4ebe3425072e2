"""Chooses the steps from one layout of an array to another. Those that shrink a shard come first."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import permutations, takewhile
from typing import Literal, NamedTuple

from braze.frontend.sharding.layouts import Axes, Axis, Layout, count
from braze.ir.collective import Kind
from braze.ir.sizes import round_up
from braze.ir.types import Shape


class Move(NamedTuple):
    kind: Kind | Literal["slice", "embed", "unreduce"]
    after: Layout


def _next_axes(have: Axes, want: Axes, may_take: Callable[[Axis], bool]) -> Axes:
    """The mesh axes that a dimension can be cut along next."""
    return tuple(takewhile(may_take, want[len(have) :])) if want[: len(have)] == have else ()


def _extended(now: Layout, goal: Layout, may_take: Callable[[Axis], bool]) -> tuple[Axes, ...]:
    return tuple(have + _next_axes(have, want, may_take) for have, want in zip(now.dimensions, goal.dimensions))


def _surplus(have: Axes, want: Axes) -> Axes:
    """The axes that a dimension must give up: all from the first that is out of place."""
    return have[sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(have, want))) :]


def _slice(now: Layout, goal: Layout) -> Move | None:
    dimensions = _extended(now, goal, lambda axis: all(map(axis.is_independent_of, now.axes)))
    return Move("slice", Layout(dimensions, now.unreduced)) if dimensions != now.dimensions else None


def _reduce(now: Layout, goal: Layout) -> Move | None:
    if not (summed := tuple(axis for axis in now.unreduced if axis not in goal.unreduced)):
        return None
    dimensions = _extended(now, goal, summed.__contains__)
    if dimensions == now.dimensions:
        return Move("all_reduce", now.without(summed))
    return Move("reduce_scatter", Layout(dimensions, now.without(sum(dimensions, ())).unreduced))


def _embed(now: Layout, goal: Layout) -> Move | None:
    """Shards are the terms of a sum once each stands among zeros."""
    ends = (takewhile(goal.unreduced.__contains__, reversed(axes)) for axes in now.dimensions)
    embedded = tuple(axis for end in ends for axis in end)
    return Move("embed", now.without(embedded).also_unreduced(embedded)) if embedded else None


def _exchange(now: Layout, goal: Layout) -> Move | None:
    for giver, taker in permutations(range(len(now.dimensions)), 2):
        have, surplus = now.dimensions[giver], _surplus(now.dimensions[giver], goal.dimensions[giver])
        moved = _next_axes(now.dimensions[taker], goal.dimensions[taker], surplus.__contains__)
        if moved and have[-len(moved) :] == moved and now.counts != goal.counts:
            after = now.with_dimension(giver, have[: -len(moved)])
            return Move("all_to_all", after.with_dimension(taker, now.dimensions[taker] + moved))
    return None


def _refined(coarse: Layout, fine: Layout) -> tuple[Axes, ...] | None:
    """`coarse`, cut further along axes of `fine` until it has as many shards in each dimension, if it can be."""
    spare = [axis for axis in sum(fine.dimensions, ()) if all(map(axis.is_independent_of, coarse.axes))]
    dimensions = []
    for axes, wanted in zip(coarse.dimensions, fine.counts):
        for axis in list(spare):
            if wanted % (count(axes) * axis.size) == 0:
                axes += (spare.pop(spare.index(axis)),)
        dimensions.append(axes)
    return tuple(dimensions) if tuple(map(count, dimensions)) == fine.counts else None


def _permute(now: Layout, goal: Layout) -> Move | None:
    """It takes a slice before, or leaves a gather for after, if the numbers of shards differ."""
    if all(have[: len(want)] == want for have, want in zip(now.dimensions, goal.dimensions)):
        return None
    if dimensions := _refined(goal, now):
        return Move("permute", Layout(dimensions, now.unreduced))
    return Move("slice", Layout(dimensions, now.unreduced)) if (dimensions := _refined(now, goal)) else None


def _gather(now: Layout, goal: Layout) -> Move | None:
    """First along the axes that the goal has no use for, since the others may yet be exchanged."""
    surpluses = list(map(_surplus, now.dimensions, goal.dimensions))
    useless = [axis for axes in surpluses for axis in takewhile(lambda axis: axis not in goal.axes, reversed(axes))]
    gathered = tuple(useless) or next(filter(None, surpluses), ())
    return Move("all_gather", now.without(gathered)) if gathered else None


def padded_shape(shape: Shape, source: Layout, goal: Layout) -> Shape:
    """The shape that the moves treat the array as having."""
    return tuple(
        round_up(extent, have if have > 1 else want) for extent, have, want in zip(shape, source.counts, goal.counts)
    )


def stopover(shape: Shape, source: Layout, goal: Layout) -> Layout | None:
    """A dimension that the two layouts pad differently is made whole in between."""
    between = source
    for dimension, (extent, have, want) in enumerate(zip(shape, source.counts, goal.counts)):
        if min(have, want) > 1 and round_up(extent, have) != round_up(extent, want):
            between = between.with_dimension(dimension, ())
    return None if between is source else between


@lru_cache(4096)
def route(source: Layout, goal: Layout) -> tuple[Move, ...]:
    moves, now = [], source
    while now != goal:
        found = (step(now, goal) for step in (_slice, _reduce, _embed, _exchange, _permute, _gather))
        moves.append(next(filter(None, found), Move("unreduce", goal)))
        now = moves[-1].after
    return tuple(moves)


@lru_cache(4096)
def elements_received(shape: Shape, source: Layout, goal: Layout) -> float:
    """The elements that each device receives on the whole route."""
    if between := stopover(shape, source, goal):
        return elements_received(shape, source, between) + elements_received(shape, between, goal)
    size, total, now = math.prod(padded_shape(shape, source, goal)), 0.0, source
    for kind, after in route(source, goal):
        had, has = (size / math.prod(layout.counts) for layout in (now, after))
        summed = count(now.unreduced) / count(after.unreduced)
        exchanged = max((new / old for old, new in zip(now.counts, after.counts)), default=1)
        costs = {"all_reduce": 2 * had * (1 - 1 / summed), "all_to_all": had * (1 - 1 / exchanged), "permute": had}
        total += 0 if kind in ("slice", "embed", "unreduce") else costs.get(kind, abs(has - had))
        now = after
    return total
