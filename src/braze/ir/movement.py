"""Builds the operations that move data, all of them from indexing maps."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from braze.ir import build, ops
from braze.ir.expr import ZERO, Expr, const, delinearise, linearise, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import IndexMap, axes, identity_position, start_variables
from braze.ir.interning import memoised
from braze.ir.types import I32, I64, U64, Shape, TensorType, bit_width, kind

Coordinates = Callable[[list[Expr], list[Expr]], Sequence[Expr]]
"""Maps the coordinates of a point and the starts read there, to coordinates in the indexed tensor."""


def view(operand: Value, shape: Shape, coordinates: Sequence[Expr]) -> Value:
    """The view whose element at `axes(shape)` is at `coordinates`, which must stay inside `operand`."""
    return build.view_at(operand, shape, linearise(coordinates, operand.shape))


def reshape(operand: Value, shape: Shape) -> Value:
    return build.view_at(operand, shape, identity_position(shape))


def broadcast(operand: Value, shape: Shape, dimensions: Sequence[int]) -> Value:
    """Axis i of `operand` becomes axis `dimensions[i]`."""
    return build.view_at(operand, shape, _broadcast_position(operand.shape, shape, tuple(dimensions)))


@memoised
def _broadcast_position(source: Shape, shape: Shape, dimensions: tuple[int, ...]) -> Expr:
    point = axes(shape)
    return linearise([point[d] if n > 1 else ZERO for d, n in zip(dimensions, source, strict=True)], source)


def spread(operand: Value, shape: Shape) -> Value:
    """Repeat `operand` along the trailing axes that it lacks, and along those where it has one element."""
    return broadcast(operand, shape, range(len(operand.shape)))


def combine(fn: Fn, *operands: build.Operand) -> Value:
    """`build.apply` for scalars, and for operands of one rank that repeat along their axes of one element."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Value)))
    return build.apply(fn, *(spread(each, shape) if isinstance(each, Value) else each for each in operands))


def transpose(operand: Value, permutation: Sequence[int]) -> Value:
    shape = tuple(operand.shape[axis] for axis in permutation)
    return broadcast(operand, shape, [list(permutation).index(axis) for axis in range(len(shape))])


def transposed(matrices: Value) -> Value:
    return transpose(matrices, (0, 2, 1))


def strided_slice(operand: Value, ranges: Sequence[range]) -> Value:
    """A range of indices for each axis; a negative step reverses."""
    shape = tuple(map(len, ranges))
    return view(operand, shape, [axis * taken.step + taken.start for axis, taken in zip(axes(shape), ranges)])


def reverse(operand: Value, chosen: Collection[int]) -> Value:
    ranges = [range(extent)[:: -1 if axis in chosen else 1] for axis, extent in enumerate(operand.shape)]
    return strided_slice(operand, ranges)


def slice_axis(operand: Value, axis: int, taken: range) -> Value:
    return strided_slice(operand, [taken if a == axis else range(n) for a, n in enumerate(operand.shape)])


def pad(operand: Value, fill: Value | float | np.ndarray, padding: Sequence[tuple[int, int, int]]) -> Value:
    """Add (low, high, interior) copies of the scalar `fill` along each axis. Negative amounts cut."""
    fill = fill if isinstance(fill, Value) else build.constant(fill, operand.dtype)
    shape = tuple(low + high + n + max(n - 1, 0) * gap for n, (low, high, gap) in zip(operand.shape, padding))
    if 0 in operand.shape or 0 in shape:
        return build.full(shape, fill)
    coordinates, tests = [], []
    for axis, extent, (low, high, gap) in zip(axes(shape), operand.shape, padding):
        shifted = axis - low
        # Wrapping keeps the read in bounds and, unlike clamping, keeps aligned neighbours adjacent.
        coordinates.append(shifted // (gap + 1) % extent)
        if low > 0:
            tests.append(build.apply(Fn.LE, 0, build.iota(shape, shifted)))
        if high > 0:
            tests.append(build.apply(Fn.LE, build.iota(shape, shifted), (extent - 1) * (gap + 1)))
        if gap:
            tests.append(build.apply(Fn.EQ, build.iota(shape, shifted % (gap + 1)), 0))
    padded = view(operand, shape, coordinates)
    while len(tests) > 1:
        tests.append(build.apply(Fn.AND, tests.pop(), tests.pop()))
    return build.select(tests[0], padded, fill) if tests else padded


def pad_axis(
    operand: Value, axis: int, low: int, high: int, interior: int = 0, *, fill: Value | float | np.ndarray = 0
) -> Value:
    return pad(
        operand, fill, [(low, high, interior) if each == axis else (0, 0, 0) for each in range(len(operand.shape))]
    )


def repeat_last_column(operand: Value, width: int) -> Value:
    """Extends the last axis to `width`."""
    *outer, column = axes(shape := (*operand.shape[:-1], width))
    return view(operand, shape, [*outer, minimum(column, const(operand.shape[-1] - 1))])


def concatenate(operands: Sequence[Value], axis: int) -> Value:
    op = ops.Concatenate(axis)
    kept = [operand for operand in operands if operand.type.size]
    if not kept:
        return build.undefined(op.result_types([operand.type for operand in operands])[0])
    return make(op, *kept)[0] if len(kept) > 1 else kept[0]


def piece_at(joined: Value, position: Expr) -> tuple[Value, Expr] | None:
    """If `joined` is a concatenation and `position` stays in one of its pieces: that piece, and the position there."""
    if isinstance(joined.op, ops.Concatenate):
        coordinates, axis = delinearise(position, joined.shape), joined.op.axis
        along, offset = coordinates[axis], 0
        for piece in joined.operands:
            if offset <= along.low and along.high < offset + piece.shape[axis]:
                coordinates[axis] -= offset
                return piece, linearise(coordinates, piece.shape)
            offset += piece.shape[axis]
    return None


def as_start(index: Value) -> Value:
    """Any integer as an int32 or int64 that is in range wherever `index` is, and out of it likewise."""
    if index.dtype == U64:
        index = build.apply(Fn.MIN, index, 2**63 - 1)
    fits = bit_width(index.dtype) + (kind(index.dtype) == "unsigned") <= 32
    return build.convert(index, I32 if fits else I64)


def _indexed(target: Shape, shape: Shape, extents: Shape, coordinates: Coordinates) -> IndexMap:
    starts = [variable.expr for variable in start_variables(extents)]
    return IndexMap(shape, linearise(coordinates(axes(shape), starts), target), extents)


def _repeated(shape: Shape, values: Sequence[Value]) -> list[Value]:
    return [value if value.shape else build.full(shape, value) for value in values]


def read_at(index_map: IndexMap, table: Value, *starts: Value) -> Value:
    """A gather, or a view if there are no starts. Each start is a scalar or has the map's shape."""
    if not starts:
        return build.view_at(table, index_map.shape, index_map.position)
    return make(ops.Gather(index_map), table, *_repeated(index_map.shape, starts))[0]


def gather(table: Value, shape: Shape, starts: Sequence[Value], extents: Shape, coordinates: Coordinates) -> Value:
    """Each start is a scalar or has `shape`, and is clamped into its extent."""
    if 0 in shape or 0 in table.shape:
        return build.undefined(TensorType(shape, table.dtype))
    index_map = _indexed(table.shape, shape, extents, coordinates)
    return make(ops.Gather(index_map), table, *_repeated(shape, [as_start(start) for start in starts]))[0]


def scatter(
    bases: Sequence[Value],
    updates: Sequence[Value],
    starts: Sequence[Value],
    extents: Shape,
    coordinates: Coordinates,
    *,
    mask: Value | None = None,
    combiner: Graph | None = None,
    unique: bool = False,
) -> Sequence[Value]:
    """The starts are clamped as in `gather`; `mask` says which updates take effect."""
    shape = updates[0].shape
    if 0 in shape or 0 in bases[0].shape:
        return bases
    op = ops.Scatter(_indexed(bases[0].shape, shape, extents, coordinates), combiner, unique)
    indices = _repeated(shape, [mask or build.constant(True), *map(as_start, starts)])
    return make(op, *bases, *updates, *indices)


def _window_extents(whole: Shape, window: Shape) -> Shape:
    return tuple(extent - size + 1 for extent, size in zip(whole, window, strict=True))


def _shifted(point: list[Expr], starts: list[Expr]) -> list[Expr]:
    return [coordinate + start for coordinate, start in zip(point, starts, strict=True)]


def dynamic_slice(operand: Value, starts: Sequence[Value], shape: Shape) -> Value:
    return gather(operand, shape, starts, _window_extents(operand.shape, shape), _shifted)


def dynamic_update_slice(base: Value, update: Value, starts: Sequence[Value]) -> Value:
    return scatter([base], [update], starts, _window_extents(base.shape, update.shape), _shifted, unique=True)[0]


def group_axes(operand: Value, *groups: Sequence[int]) -> Value:
    """A tensor with one axis for each group of the axes of `operand`, as a product's operands have."""
    shape = tuple(math.prod(operand.shape[axis] for axis in group) for group in groups)
    return reshape(transpose(operand, [axis for group in groups for axis in group]), shape)
