"""The index algebra of slicing: a slice is the elements whose flat position has given digits."""

import math
from typing import NamedTuple

from braze.ir.expr import ZERO, Expr, Quotient, Var
from braze.ir.indexing import IndexMap, identity_position, start_variables
from braze.ir.interning import memoised
from braze.ir.types import Shape, row_major_strides


class Digit(NamedTuple):
    """`position // stride % extent` is an element's coordinate along one of a loop's independent axes."""

    stride: int
    extent: int
    axis: int
    """Tells the loop's axes apart."""

    @property
    def variable(self) -> Var:
        return Var(f"k{self.axis}", self.extent)

    @property
    def span(self) -> int:
        return self.stride * self.extent

    def at(self, stride: int) -> "Digit":
        return Digit(stride, self.extent, self.axis)


Cut = tuple[Digit, ...]
"""The digits that are fixed in a slice of a tensor, most significant first."""
WHOLE: Cut = ()


def slice_size(size: int, cut: Cut) -> int:
    return size // math.prod(digit.extent for digit in cut)


@memoised
def slice_shape(shape: Shape, cut: Cut) -> Shape | None:
    """The slice keeps the rank. None if the digits overlap, or are not made of factors of the axes."""
    above = math.prod(shape)
    extents = list(shape)
    for digit in cut:
        if above % digit.span:
            return None
        above = digit.stride
        for axis, stride in enumerate(row_major_strides(shape)):
            span = stride * shape[axis]
            low, high = max(stride, digit.stride), min(span, digit.span)
            if low < high:
                if low % stride or low % digit.stride or high % low or span % high or digit.span % high:
                    return None
                extents[axis] //= high // low
    return tuple(extents)


@memoised
def restrict(index_map: IndexMap, cut: Cut) -> IndexMap:
    """The map on one slice of its points. Its position also holds the variables of the digits."""
    if not cut:
        return index_map
    shape = slice_shape(index_map.shape, cut)
    assert shape is not None
    point = identity_position(shape)
    for digit in reversed(cut):
        point = point // digit.stride * digit.span + digit.variable.expr * digit.stride + point % digit.stride
    starts = [variable.expr for variable in start_variables(index_map.starts)]
    return IndexMap(shape, index_map.at(point, starts), index_map.starts)


def placement(shape: Shape, cut: Cut) -> IndexMap:
    """Where the elements of a slice lie in the whole."""
    return restrict(IndexMap(shape, identity_position(shape)), cut)


@memoised
def within(index_map: IndexMap, cut: Cut) -> IndexMap:
    """The map into one slice of its target, for a restricted map that stays inside that slice."""
    position = index_map.position.substitute({digit.variable: ZERO for digit in cut})
    for digit in cut:
        position = position // digit.span * digit.stride + position % digit.stride
    return IndexMap(index_map.shape, position, index_map.starts)


@memoised
def target_cut(index_map: IndexMap, digit: Digit, target: Shape) -> Cut | None:
    """The slice of the target that a slice of the points reaches: `WHOLE` if all reach the same elements,
    and None if they differ in any other way than by one digit.
    """
    position = restrict(index_map, (digit,)).position
    stride = position.stride(digit.variable)
    if stride == 0:
        return WHOLE
    if stride is None or stride < 0 or slice_shape(target, (digit.at(stride),)) is None:
        return None
    rest = position - digit.variable.expr * stride
    return (digit.at(stride),) if rest // stride % digit.extent == ZERO else None


@memoised
def point_digit(index_map: IndexMap, digit: Digit, target: Shape) -> Digit | None:
    """The digit of the points that equals `digit` of the positions which they reach, if there is one."""
    stride = _stride_of_unit(index_map.position // digit.stride % digit.extent, identity_position(index_map.shape))
    found = digit.at(stride)
    fits = stride and slice_shape(index_map.shape, (found,)) is not None
    return found if fits and target_cut(index_map, found, target) == (digit,) else None


def _stride_of_unit(coordinate: Expr, point: Expr) -> int:
    """How far `point` moves when `coordinate` moves by one, supposing that it is a digit of it."""
    if not coordinate.terms:
        return 0
    atom = coordinate.terms[-1][0]
    if isinstance(atom, Var):
        return point.coefficient(atom)
    return _stride_of_unit(atom.operands[0], point) * (atom.divisor if isinstance(atom, Quotient) else 1)
