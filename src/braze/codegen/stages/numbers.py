"""Arithmetic on positions that depend on data or on a loop's iteration, which index expressions cannot state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Tile
from braze.ir.functions import Fn
from braze.ir.types import I32


def _operator(fn: Fn) -> Callable[[Number, Number | int], Number]:
    return lambda left, right: left._apply(fn, right)


@dataclass(frozen=True)
class Number:
    """An int32 tile, or the boolean one that a comparison gives."""

    builder: TileBuilder
    tile: Tile

    def _tile_of(self, other: Number | int) -> Tile:
        return other.tile if isinstance(other, Number) else self.builder.literal(np.asarray(other, I32))

    def _apply(self, fn: Fn, *others: Number | int) -> Number:
        return Number(self.builder, self.builder.call(fn, self.tile, *map(self._tile_of, others)))

    __add__, __sub__, __mul__ = _operator(Fn.ADD), _operator(Fn.SUB), _operator(Fn.MUL)
    __lshift__, __rshift__ = _operator(Fn.SHIFT_LEFT), _operator(Fn.SHIFT_RIGHT_ARITHMETIC)
    __and__, __or__ = _operator(Fn.AND), _operator(Fn.OR)
    __lt__, __le__ = _operator(Fn.LT), _operator(Fn.LE)
    at_most, at_least = _operator(Fn.MIN), _operator(Fn.MAX)

    def __invert__(self) -> Number:
        return self._apply(Fn.NOT)

    def is_zero(self) -> Number:
        return self._apply(Fn.EQ, 0)

    def bit_count(self) -> Number:
        return self._apply(Fn.POPCOUNT)

    def choose(self, if_true: Number | int, if_false: Number | int) -> Number:
        return self._apply(Fn.SELECT, if_true, if_false)
