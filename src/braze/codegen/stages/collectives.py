"""Reduces tiles across the threads of a block, and across the blocks of a cluster."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir.expr import ZERO, Expr, Var, const, linearise, minimum
from braze.ir.sizes import ceil_div
from braze.runtime.target import WARP

_FEW = 32  # values that every thread can afford to read from shared memory


@dataclass(frozen=True)
class Reducing:
    combiner: Combiner
    values: Sequence[Tile]


@dataclass(frozen=True)
class Owners:
    """Hands each result to one thread."""

    result: Expr
    """The number of the result that a register contributes to."""
    own: Expr
    """The number of the result that it ends with."""
    surplus: Expr
    """Positive for threads that only repeat the work of others."""


def _regrouped(reductions: Sequence[Reducing], tiles: Sequence[Tile]) -> list[Sequence[Tile]]:
    remaining = iter(tiles)
    return [[next(remaining) for _ in reduction.values] for reduction in reductions]


def _folded(builder: TileBuilder, reductions: Sequence[Reducing], tiles: Sequence[Tile], dim: Var) -> list[Tile]:
    parts = zip(reductions, _regrouped(reductions, tiles))
    return [tile for reduction, values in parts for tile in builder.fold(reduction.combiner, values, [dim])]


def _result_number(dims: Set[Var], thread: Expr, stride: int, count: int) -> Expr:
    """Which of the block's results a register contributes to."""
    ordered = sorted(dims, key=lambda dim: dim.key)
    unrolled, width = ([dim.expr for dim in ordered if ir.is_vector(dim) == wanted] for wanted in (False, True))
    digits = [*unrolled, thread // (stride * count), thread % stride, *width]
    return linearise(digits, [digit.high + 1 for digit in digits])


def reduce_across_blocks(
    builder: TileBuilder, rank: Expr, thread: Expr, reductions: Sequence[Reducing]
) -> list[Sequence[Tile]]:
    """Reduce over a cluster the scalars that each of its blocks holds. Each writes its own into the shared memory of
    all.
    """
    values = [tile for reduction in reductions for tile in reduction.values]
    peer, each = (builder.variable(ir.UNROLLED, rank.high + 1) for _ in range(2))
    met = builder.exchange(values, builder.mask([thread]), rank, each.expr, peer.expr)
    return _regrouped(reductions, _folded(builder, reductions, met, each))


def _halvable(result: Expr) -> Var | None:
    even = (dim for dim in result.variables if ir.is_register(dim) and dim.extent % 2 == 0)
    return max(even, key=lambda dim: dim.key, default=None)


def _halved(
    builder: TileBuilder, thread: Expr, mask: int, dim: Var, reductions: Sequence[Reducing], owners: Owners
) -> tuple[list[Reducing], Owners]:
    """Reduce over pairs of threads, each of which keeps half of the results along `dim` and so shuffles only half."""
    side, half = thread // mask % 2, builder.variable(ir.UNROLLED, dim.extent // 2)
    is_low = builder.mask([side])

    def chosen(tile: Tile, *starts: int) -> Tile:
        halves = ([builder.pick(tile, dim, start + index) for index in range(half.extent)] for start in starts)
        low, high = (builder.stack(picked, half) if half.extent > 1 else picked[0] for picked in halves)
        return builder.select(is_low, [low], [high])[0]

    halved = []
    for reduction in reductions:
        kept = [chosen(tile, 0, half.extent) for tile in reduction.values]
        received = [builder.shuffle(chosen(tile, half.extent, 0), mask) for tile in reduction.values]
        halved.append(Reducing(reduction.combiner, builder.combine(reduction.combiner, kept, received)))
    return halved, replace(owners, result=owners.result.substitute({dim: side * half.extent + half.expr}))


def reduce_across_threads(
    builder: TileBuilder,
    thread: Expr,
    stride: int,
    count: int,
    reductions: Sequence[Reducing],
    owners: Owners | None = None,
) -> list[Sequence[Tile]]:
    """Reduce over `count` threads that lie `stride` apart; each of them gets the results, unless there are `owners`.

    The reductions share their barriers. Warps first reduce on their own, and then meet in shared memory.
    """
    masks = [mask for mask in (stride << shift for shift in range(count.bit_length() - 1)) if mask < WARP]
    warps = count >> len(masks)
    while owners and warps > 1 and masks and (dim := _halvable(owners.result)):
        reductions, owners = _halved(builder, thread, masks.pop(), dim, reductions, owners)
    in_warp = [builder.fold(reduction.combiner, reduction.values, (), masks) for reduction in reductions]
    if warps == 1:
        return in_warp

    values = [tile for tiles in in_warp for tile in tiles]
    warp, follower = thread // max(stride, WARP) % warps, thread // stride % (1 << len(masks))

    def finished_by_owners(owners: Owners) -> list[Tile]:
        each, results = builder.variable(ir.UNROLLED, warps), owners.result.high + 1
        leader = builder.mask([follower, owners.surplus])
        met = builder.exchange(values, leader, warp * results + owners.result, each.expr * results + owners.own)
        return _folded(builder, reductions, met, each)

    if owners:
        return _regrouped(reductions, finished_by_owners(owners))
    dims = {dim for value in values for dim in value.dims}
    result = _result_number(dims, thread, stride, count)
    if math.prod(dim.extent for dim in dims) * warps <= _FEW:
        each = builder.variable(ir.UNROLLED if any(map(ir.is_vector, dims)) else ir.VECTOR, warps)
        met = builder.exchange(values, builder.mask([follower]), result * warps + warp, result * warps + each.expr)
        return _regrouped(reductions, _folded(builder, reductions, met, each))
    threads = thread.high + 1
    own = builder.variable(ir.UNROLLED, ceil_div(result.high + 1, threads)).expr * threads + thread
    bounded = minimum(own, const(result.high))
    finished = finished_by_owners(Owners(result, bounded, ZERO))
    return _regrouped(reductions, builder.exchange(finished, builder.mask([own - result.high]), bounded, result))
