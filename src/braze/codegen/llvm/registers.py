"""The LLVM values of tiles: one for each unrolled register, which is a vector if the tile varies by element."""

import itertools
from collections.abc import Iterable, Sequence

from braze.codegen import elementwise
from braze.codegen.llvm.indices import Point
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import ops
from braze.ir.expr import Var
from braze.ir.interning import memoised
from braze.ir.types import DType
from braze.native.builder import Function, Value, constant, vector_width
from braze.runtime.target import Target

TRUE, FALSE = constant("i1", 1), constant("i1", 0)


def points(dims: Iterable[Var], within: Point | None = None) -> Sequence[Point]:
    """Each setting of the unrolled variables among `dims`."""
    settings = _settings(tuple(dims))
    return [{**within, **setting} for setting in settings] if within else settings


@memoised
def _settings(dims: tuple[Var, ...]) -> list[Point]:
    unrolled = sorted({dim for dim in dims if dim.name[0] == ir.UNROLLED}, key=lambda dim: dim.key)
    return [dict(zip(unrolled, numbers)) for numbers in itertools.product(*(range(dim.extent) for dim in unrolled))]


def vector_of(dims: Iterable[Var]) -> Var | None:
    return next(filter(ir.is_vector, dims), None)


def each_element_of(point: Point, element: Var | None) -> list[Point]:
    return [{**point, element: index} for index in range(element.extent)] if element else [point]


def register(tile: Tile, point: Point) -> tuple[int, ...]:
    return tile.number, *map(point.__getitem__, _parted(tile.dims)[0])


@memoised
def _parted(dims: tuple[Var, ...]) -> tuple[tuple[Var, ...], Var | None]:
    return tuple(itertools.filterfalse(ir.is_vector, dims)), vector_of(dims)


class Registers:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self._tiles: dict[int, Tile] = {}
        self._values: dict[tuple[int, ...], Value] = {}

    def set(self, tile: Tile, point: Point, value: Value) -> None:
        self._tiles[tile.number], self._values[register(tile, point)] = tile, value

    def get(self, tile: Tile, point: Point) -> Value:
        """One vector element if the point names it. A scalar stands for every vector element."""
        value, element = self._values[register(tile, point)], _parted(tile.dims)[1]
        return self.function.extract(value, point[element]) if element and element in point else value

    def numbered(self, number: int, point: Point) -> Value:
        return self.get(self._tiles[number], point)

    def apply(self, op: ops.Elementwise, operands: Sequence[Value], dtype: DType) -> Value:
        """`dtype` is that of the last operand."""
        count = max([vector_width(operand.type) for operand in operands])
        alike = [self.function.splat(operand, count) for operand in operands] if count > 1 else operands
        return elementwise.emit(self.function, self.target, op, alike, dtype)

    def combine(self, combiner: Combiner, dtypes: Sequence[DType], operands: Sequence[Value]) -> list[Value]:
        values, types = list(operands), [*dtypes, *dtypes]
        for op, arguments in combiner.steps:
            if isinstance(op, ir.Literal):
                values.append(elementwise.literal(op.number))
            else:
                values.append(self.apply(op, [values[number] for number in arguments], types[arguments[-1]]))
            types.append(op.dtype)
        return [values[number] for number in combiner.results]
