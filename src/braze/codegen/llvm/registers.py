"""The LLVM values of tiles: one for each unrolled register, which is a vector if the tile varies by element."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from operator import itemgetter

from braze.codegen import elementwise
from braze.codegen.llvm.indices import Point
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import ops
from braze.ir.expr import Var
from braze.ir.interning import memoised
from braze.ir.types import DType
from braze.native.builder import Function, Snippet, Value, constant, vector_width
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
    for dim in dims:
        if dim.name[0] == ir.VECTOR:
            return dim
    return None


def each_element_of(point: Point, element: Var | None) -> list[Point]:
    return [{**point, element: index} for index in range(element.extent)] if element else [point]


@memoised
def literal(op: ir.Literal) -> Value:
    return elementwise.literal(op.number)


def register(tile: Tile, point: Point) -> Hashable:
    return tile.number, _parted(tile.dims)[0](point)


@memoised
def _parted(dims: tuple[Var, ...]) -> tuple[Callable[[Point], Hashable], Var | None]:
    """A function that tells which register a point lies in, and the vector element."""
    unrolled = tuple(itertools.filterfalse(ir.is_vector, dims))
    return itemgetter(*unrolled) if unrolled else lambda point: (), vector_of(dims)


@cache
def _snippets_for(target: Target) -> dict[Hashable, Snippet | None]:
    """The code of each elementwise function, for the types of its operands. To paste it is far quicker than to emit."""
    return {}


class Registers:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target, self._snippets = function, target, _snippets_for(target)
        self._tiles: dict[int, tuple[dict[Hashable, Value], Callable[[Point], Hashable], Var | None]] = {}
        """For the number of each tile: its values, their key for a point, and its vector element."""

    def set(self, tile: Tile, point: Point, value: Value) -> None:
        values, key, _ = self._tiles.get(tile.number) or self._tiles.setdefault(tile.number, ({}, *_parted(tile.dims)))
        values[key(point)] = value

    def set_all(self, tile: Tile, points: Sequence[Point], values: Iterable[Value]) -> None:
        key, element = _parted(tile.dims)
        self._tiles[tile.number] = dict(zip(map(key, points), values)), key, element

    def get(self, tile: Tile, point: Point) -> Value:
        """One vector element if the point names it. A scalar stands for every vector element."""
        return self.numbered(tile.number, point)

    def get_all(self, tile: Tile, points: Sequence[Point]) -> Iterable[Value]:
        """For points that name no vector element."""
        values, key, _ = self._tiles[tile.number]
        return map(values.__getitem__, map(key, points))

    def numbered(self, number: int, point: Point) -> Value:
        values, key, element = self._tiles[number]
        value = values[key(point)]
        return self.function.extract(value, point[element]) if element and element in point else value

    def apply(self, op: ops.Elementwise, operands: Sequence[Value], dtype: DType) -> Value:
        """`dtype` is that of the last operand."""
        types, references = zip(*operands)
        snippet = self._snippets.get(key := (op, dtype, types))
        if snippet:
            return self.function.paste(snippet, references)

        def emit(function: Function, operands: Sequence[Value]) -> Value:
            count = max(map(vector_width, types))
            return elementwise.emit(function, self.target, op, [function.splat(x, count) for x in operands], dtype)

        if key not in self._snippets:
            self._snippets[key] = self.function.record(emit, types)
        return emit(self.function, operands)

    def combine(self, combiner: Combiner, dtypes: Sequence[DType], operands: Sequence[Value]) -> list[Value]:
        values, types = list(operands), [*dtypes, *dtypes]
        for op, arguments in combiner.steps:
            if isinstance(op, ir.Literal):
                values.append(literal(op))
            else:
                values.append(self.apply(op, [values[number] for number in arguments], types[arguments[-1]]))
            types.append(op.dtype)
        return [values[number] for number in combiner.results]
