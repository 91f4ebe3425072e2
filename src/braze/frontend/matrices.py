"""Batches of real or complex matrices with operators, so that linear algebra reads as such."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from braze.frontend.items import Complex, Tensor, convert, deinterleaved, interleaved, parts, partwise
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.indexing import axes
from braze.ir.linalg import Linalg
from braze.ir.types import I32, DType, Shape, TensorType


def _parts(operand: Operand) -> tuple[Any, ...]:
    if isinstance(operand, Matrices):
        return operand.parts
    return (operand.real, operand.imag) if isinstance(operand, complex) else (operand,)


def _by_part(fn: Fn) -> Callable[[Matrices, Operand], Matrices]:
    def operator(left: Matrices, right: Operand) -> Matrices:
        return Matrices(*(movement.combine(fn, *pair) for pair in zip_longest(left.parts, _parts(right), fillvalue=0)))

    return operator


def _reflected(fn: Fn) -> Callable[[Matrices, Operand], Matrices]:
    return lambda right, left: Matrices(movement.combine(fn, *_parts(left), *right.parts))


class Matrices:
    """The axes are (*batch, rows, columns). Scalars and axes of one element broadcast, and a vector is a column."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Value) -> None:
        self.parts = parts

    @staticmethod
    def of(tensor: Tensor) -> Matrices:
        return Matrices(*parts(tensor))

    @staticmethod
    def vector(tensor: Tensor) -> Matrices:
        return Matrices(*(movement.reshape(part, (*part.shape, 1)) for part in parts(tensor)))

    @staticmethod
    def full(shape: Shape, fill: int, dtype: DType) -> Matrices:
        return Matrices.of(convert(build.full(shape, fill, I32), dtype))

    @staticmethod
    def identity(shape: Shape, dtype: DType) -> Matrices:
        ones = Matrices.full(shape, 1, dtype)
        return where(ones.row_index.equals(ones.column_index), ones, 0)

    @staticmethod
    def loaded(value: Value, dtype: DType) -> Matrices:
        """The matrices in an operand or a result of a `Linalg`."""
        return Matrices.of(deinterleaved(value, dtype)).transposed

    def stored(self) -> Value:
        return interleaved(self.transposed.tensor)

    @property
    def tensor(self) -> Tensor:
        return Complex(*self.parts) if self.is_complex else self.parts[0]

    def as_type(self, type: TensorType) -> Tensor:
        return convert(partwise(movement.reshape)(self.tensor, type.shape), type.dtype)

    def converted(self, dtype: DType) -> Matrices:
        return Matrices.of(convert(self.tensor, dtype))

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def row_index(self) -> Matrices:
        return Matrices(build.iota(self.shape, axes(self.shape)[-2], I32))

    @property
    def column_index(self) -> Matrices:
        return Matrices(build.iota(self.shape, axes(self.shape)[-1], I32))

    @property
    def transposed(self) -> Matrices:
        *batch, row, column = range(len(self.shape))
        return Matrices(*(movement.transpose(part, [*batch, column, row]) for part in self.parts))

    @property
    def conjugate(self) -> Matrices:
        return Matrices(self.parts[0], *(movement.combine(Fn.NEG, part) for part in self.parts[1:]))

    @property
    def adjoint(self) -> Matrices:
        return self.transposed.conjugate

    @property
    def real(self) -> Matrices:
        return Matrices(self.parts[0])

    @property
    def diagonal(self) -> Matrices:
        shape = (*self.shape[:-2], min(self.shape[-2:]), 1)
        *batch, row, _ = axes(shape)
        return Matrices(*(movement.view(part, shape, [*batch, row, row]) for part in self.parts))

    def __getitem__(self, taken: tuple[slice | int, slice | int]) -> Matrices:
        """An integer leaves an axis of one element."""
        slices = [each if isinstance(each, slice) else slice(each, each + 1) for each in taken]
        ranges = [*map(range, self.shape[:-2]), *(range(n)[each] for n, each in zip(self.shape[-2:], slices))]
        return Matrices(*(movement.strided_slice(part, ranges) for part in self.parts))

    def at(self, row: Matrices | None = None, column: Matrices | None = None) -> Matrices:
        """Indexes with integers that the program computes. None keeps an axis whole."""
        given = {axis: index.parts[0] for axis, index in ((-2, row), (-1, column)) if index}
        kept = (*self.shape[:-2], *(1 if axis in given else self.shape[axis] for axis in (-2, -1)))
        shape = np.broadcast_shapes(kept, *(index.shape for index in given.values()))
        starts, extents = (
            [movement.spread(index, shape) for index in given.values()],
            tuple(self.shape[axis] for axis in given),
        )

        def coordinates(point: list[Any], found: list[Any]) -> list[Any]:
            chosen = dict(zip(given, found))
            return [*point[:-2], *(chosen.get(axis, point[axis]) for axis in (-2, -1))]

        return Matrices(*(movement.gather(part, shape, starts, extents, coordinates) for part in self.parts))

    def with_row(self, index: Matrices, row: Matrices) -> Matrices:
        """`index` is a scalar."""
        zero = build.constant(0, I32)
        starts = [*[zero] * len(self.shape[2:]), *index.parts, zero]
        return Matrices(*(movement.dynamic_update_slice(*pair, starts) for pair in zip(self.parts, row.parts)))

    def each_part(self, fn: Fn) -> Matrices:
        return Matrices(*(movement.combine(fn, part) for part in self.parts))

    def join_parts(self, fn: Fn) -> Matrices:
        return Matrices(reduce(lambda left, right: movement.combine(fn, left, right), self.parts))

    def down_columns(self, fn: Fn) -> Matrices:
        """Reduces each part to one row."""
        *batch, _, columns = self.shape
        reduced = (build.reduce(fn, part, [len(batch)]) for part in self.parts)
        return Matrices(*(movement.reshape(part, (*batch, 1, columns)) for part in reduced))

    def along_rows(self, fn: Fn) -> Matrices:
        """Reduces each part to one column."""
        reduced = (build.reduce(fn, part, [len(self.shape) - 1]) for part in self.parts)
        return Matrices(*(movement.reshape(part, (*part.shape, 1)) for part in reduced))

    def over_all(self, fn: Fn) -> Matrices:
        """Reduces each part to one element."""
        *batch, _, _ = self.shape
        reduced = (build.reduce(fn, part, [len(batch), len(batch) + 1]) for part in self.parts)
        return Matrices(*(movement.reshape(part, (*batch, 1, 1)) for part in reduced))

    def filled(self, fill: int) -> Matrices:
        return Matrices.full(self.shape, fill, self.dtype)

    def __neg__(self) -> Matrices:
        return self.each_part(Fn.NEG)

    def __invert__(self) -> Matrices:
        return self.each_part(Fn.NOT)

    __add__, __sub__, __and__, __or__ = map(_by_part, (Fn.ADD, Fn.SUB, Fn.AND, Fn.OR))
    __lt__, __le__, maximum = map(_by_part, (Fn.LT, Fn.LE, Fn.MAX))
    __gt__, __ge__, __rsub__ = map(_reflected, (Fn.LT, Fn.LE, Fn.SUB))

    def equals(self, other: Operand) -> Matrices:
        return _by_part(Fn.EQ)(self, other).join_parts(Fn.AND)

    def __mul__(self, other: Operand) -> Matrices:
        return self._product(other, lambda left, right: movement.combine(Fn.MUL, left, right))

    def __matmul__(self, other: Matrices) -> Matrices:
        """The matrix product, at full precision."""

        def product(*pair: Value) -> Value:
            flat = (movement.reshape(each, (math.prod(each.shape[:-2]), *each.shape[-2:])) for each in pair)
            return movement.reshape(make(ops.Dot(pair[0].dtype, "full"), *flat)[0], (*self.shape[:-1], other.shape[-1]))

        return self._product(other, product)

    def _product(self, other: Operand, multiply: Callable[..., Value]) -> Matrices:
        products = [multiply(left, right) for left in self.parts for right in _parts(other)]
        if len(products) < 4:
            return Matrices(*products)
        ac, ad, bc, bd = products
        return Matrices(movement.combine(Fn.SUB, ac, bd), movement.combine(Fn.ADD, ad, bc))

    def __truediv__(self, other: Matrices) -> Matrices:
        if not other.is_complex:
            return Matrices(*(movement.combine(Fn.DIV, part, *other.parts) for part in self.parts))
        scale = other.largest_part  # squaring the divisor itself could overflow
        unit = other / scale
        return self * (unit.conjugate / unit.squared_magnitude) / scale

    @property
    def reciprocal(self) -> Matrices:
        return self.filled(1) / self

    @property
    def largest_part(self) -> Matrices:
        """The magnitude, to within a factor of √2."""
        return self.each_part(Fn.ABS).join_parts(Fn.MAX)

    @property
    def squared_magnitude(self) -> Matrices:
        return _by_part(Fn.MUL)(self, self).join_parts(Fn.ADD)


Operand = Matrices | complex


def where(condition: Matrices, if_true: Operand, if_false: Operand) -> Matrices:
    """At least one choice must be matrices, to give the type."""
    pairs = zip_longest(_parts(if_true), _parts(if_false), fillvalue=0)
    return Matrices(*(movement.combine(Fn.SELECT, *condition.parts, *pair) for pair in pairs))


def load_all(types: dict[str, TensorType], values: Sequence[Value]) -> dict[str, Matrices]:
    return {name: Matrices.loaded(value, type.dtype) for (name, type), value in zip(types.items(), values)}


def run(op: Linalg, **operands: Matrices) -> dict[str, Matrices]:
    if 0 in (op.count, op.rows, op.columns):
        zeros = {name: Matrices.full(type.shape, 0, type.dtype) for name, type in op.results.items()}
        return {name: matrices.transposed for name, matrices in zeros.items()}
    return load_all(op.results, make(op, *(operands[name].stored() for name in op.operands)))
