"""The tile IR for a recipe, and its launch for one set of numbers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from braze.codegen.generic.recipe import INDEX_OPS, Recipe, Reduction, Separated
from braze.codegen.names import suggested_name
from braze.codegen.tile import ir
from braze.codegen.tile.barriers import insert_barriers
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Memory, Tile, TileKernel
from braze.ir.expr import ZERO, Expr, Var
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.ir.types import I64
from braze.runtime.executable.kernel import KernelSpec, WorkDimensions
from braze.runtime.target import WARP

_MAP_THREADS, _REDUCTION_THREADS = 256, WARP * WARP
_MOST_ITERATIONS = 16
"""A thread's loop over its share of a reduction has at most so many iterations. Each waits for memory."""
_ANY = 1 << 62
"""The extent of what only the launch knows."""


def launch_of(separated: Separated) -> tuple[TileKernel, KernelSpec] | None:
    """None if the reduction is too long for one block."""
    recipe, arguments, buffers, size, length = separated
    if length > _REDUCTION_THREADS * _MOST_ITERATIONS:
        return None
    (name, kernel), scalars = _kernel(recipe, len(arguments)), (*arguments, size - 1)
    sharing = kernel.threads if length > WARP * _MOST_ITERATIONS else min(WARP, ceil_power_of_two(ceil_div(length, 2)))
    if recipe.reduction:
        scalars += (sharing.bit_length() - 1, ceil_div(length, sharing), length - 1)
    work = WorkDimensions((ceil_div(size * sharing, kernel.threads), 1, 1), (kernel.threads, 1, 1))
    read = len(buffers) - len(recipe.results)
    return kernel, KernelSpec(name, work, buffers, frozenset(range(read)), scalars, kernel.shared_bytes)


@lru_cache(1024)
def _kernel(recipe: Recipe, argument_count: int) -> tuple[str, TileKernel]:
    kernel = _Emitter(recipe, argument_count).emit()
    return suggested_name(kernel, ["generic_reduce" if recipe.reduction else "generic"]), kernel


class _Emitter:
    def __init__(self, recipe: Recipe, argument_count: int) -> None:
        self._recipe, self._builder = recipe, TileBuilder()
        self._symbols: list[Var] = []
        self._given: dict[str, Sequence[Tile]] = {"argument": [self._argument() for _ in range(argument_count)]}
        self._tiles: dict[int, Tile] = {}

    def _symbol(self) -> Expr:
        self._symbols.append(self._builder.variable(ir.SYMBOL, _ANY))
        return self._symbols[-1].expr

    def _argument(self) -> Tile:
        return self._builder.index(self._symbol(), I64)

    def _apply(self, fn: Fn, *operands: Tile | int) -> Tile:
        tiles = [each if isinstance(each, Tile) else self._builder.literal(np.asarray(each, I64)) for each in operands]
        return self._builder.apply(INDEX_OPS[fn], *tiles)

    def emit(self) -> TileKernel:
        builder, reduction = self._builder, self._recipe.reduction
        threads = _REDUCTION_THREADS if reduction else _MAP_THREADS
        thread = Var(ir.THREAD, threads).expr
        wanted, last = builder.index(Var(ir.BLOCK, 1 << 31).expr * threads + thread, I64), self._argument()
        conditions = []
        if reduction:
            bits = self._argument()
            sharing = self._apply(Fn.SHIFT_LEFT, 1, bits)
            share = self._apply(Fn.AND, wanted, self._apply(Fn.SUB, sharing, 1))
            wanted = self._apply(Fn.SHIFT_RIGHT_LOGICAL, wanted, bits)
            conditions.append(self._apply(Fn.EQ, share, 0))
        point = self._apply(Fn.MIN, wanted, last)
        self._given["point"] = [point]
        if reduction:
            totals = self._partial(reduction, share, sharing)
            self._given["total"] = self._shared(reduction.combiner, totals, thread, sharing)
        values = [self._tile(step) for _, step in self._recipe.results]
        mask = builder.mask([], self._apply(Fn.LE, wanted, last), *conditions)
        for (memory, _), value in zip(self._recipe.results, values):
            builder.store(ir.Store((memory,), builder.lookup(point, _ANY)), [value], mask)
        written = (False,) * self._recipe.results[0][0].number + (True,) * len(values)
        return insert_barriers(TileKernel(builder.body, written, tuple(self._symbols), threads))

    def _partial(self, reduction: Reduction, share: Tile, sharing: Tile) -> list[Tile]:
        """What this thread makes of every `sharing`th element, from its `share` on."""
        builder, iterations, last = self._builder, self._symbol(), self._argument()
        identities = list(map(self._tile, reduction.identities))
        totals = [builder.declare(identity, ()) for identity in identities]
        with builder.loop(iterations) as iteration:
            wanted = self._apply(Fn.ADD, self._apply(Fn.MUL, builder.index(iteration, I64), sharing), share)
            self._given["turn"] = [self._apply(Fn.MIN, wanted, last)]
            elements = list(map(self._tile, reduction.elements))
            elements = builder.select(self._apply(Fn.LE, wanted, last), elements, identities)
            for pair in zip(totals, builder.combine(reduction.combiner, list(map(builder.read, totals)), elements)):
                builder.assign(*pair)
        return list(map(builder.read, totals))

    def _shared(self, combiner: Combiner, totals: list[Tile], thread: Expr, sharing: Tile) -> list[Tile]:
        """Combine the totals of `sharing` neighbours, who are either part of a warp or the whole block."""
        builder, masks = self._builder, [1 << bit for bit in range(WARP.bit_length() - 1)]
        for mask in masks:
            combined = builder.combine(combiner, totals, [builder.shuffle(total, mask) for total in totals])
            totals = builder.select(self._apply(Fn.LT, mask, sharing), combined, totals)
        of_warps = builder.exchange(totals, builder.mask([thread % WARP]), thread // WARP, thread % WARP)
        return builder.select(self._apply(Fn.LT, WARP, sharing), builder.fold(combiner, of_warps, (), masks), totals)

    def _tile(self, number: int) -> Tile:
        if number not in self._tiles:
            builder, (op, operands) = self._builder, self._recipe.steps[number]
            match op:
                case str():
                    tile = self._given[op][operands[0] if operands else 0]
                case Memory():
                    tile = builder.load(op, builder.lookup(self._tile(operands[0]), _ANY) if operands else ZERO)
                case ir.Literal():
                    tile = builder.literal(op.number)
                case _:
                    tile = builder.apply(op, *map(self._tile, operands))
            self._tiles[number] = tile
        return self._tiles[number]
