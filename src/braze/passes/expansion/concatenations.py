"""Concatenations that need not be stored: each element finds its piece, by its position or by a selection."""

import itertools
import math

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, clamp
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value
from braze.ir.indexing import axes, axis_variables
from braze.passes.contractions.ops import TiledDot
from braze.passes.patterns import as_view, is_broadcast, without_reshape

_SMALL, _MOST_SMALL_PIECES = 1 << 16, 8
_THIN_WIDTH, _FEW_PIECES = 2, 4
_MOST_FINISHING_STEPS, _MOST_PAIRING_STEPS = 6, 12
_LONGEST_PADDED = 1 << 20
"""The longest padded axis, since each index along it is checked."""
_CACHED_BYTES = 1 << 20
"""What is read again within this distance comes from a cache."""


def _axis(node: Node) -> int:
    assert isinstance(node.op, ops.Concatenate)
    return node.op.axis


def _widest(node: Node) -> int:
    return max(range(len(node.operands)), key=lambda index: node.operands[index].type.size)


def _mirrored(index: Expr, last: int, gap: int) -> Expr:
    """Reflects an index that lies outside 0 to `last`. With a gap of one, the elements at the ends repeat."""
    before, after = clamp(0 - index - gap, last), clamp(index - last - gap, last)
    return clamp(clamp(index, last) + before - after, last)


def padding_index(node: Node) -> Expr | None:
    """If the other pieces extend the widest by its own elements, as `jnp.pad` can: where each element lies in it."""
    axis, widest = _axis(node), _widest(node)
    source, origin = as_view(middle := node.operands[widest])
    along = axis_variables(middle.shape)[axis]
    if not (step := origin.stride(along)) or node.results[0].shape[axis] > _LONGEST_PADDED:
        return None
    distances = []
    for piece in node.operands:
        (base, position), own = as_view(piece), axis_variables(piece.shape)[axis]
        distance = position - (origin - along.expr * step)
        if base is not source or not distance.variables <= {own}:
            return None
        distances.append((distance, own))
    wanted = np.concatenate([np.broadcast_to(d.evaluate({v: np.arange(v.extent)}), v.extent) for d, v in distances])
    whole, last = axis_variables(node.results[0].shape)[axis], along.high
    index = whole.expr - sum(piece.shape[axis] for piece in node.operands[:widest])
    for found in (clamp(index, last), index % (last + 1), _mirrored(index, last, 0), _mirrored(index, last, 1)):
        if np.all(found.evaluate({whole: np.arange(whole.extent)}) * step == wanted):
            return found
    return None


def as_padding(node: Node, index: Expr) -> Value:
    coordinates = axes(shape := node.results[0].shape)
    coordinates[_axis(node)] = index
    return movement.view(node.operands[_widest(node)], shape, coordinates)


def _fuses_into_users(value: Value, graph: Graph) -> bool:
    """Whether only generated kernels read it, and those once an element."""
    reached = [value]
    for each in reached:
        for user in graph.users[each]:
            if user and isinstance(user.op, ops.View) and not is_broadcast(user.results[0]):
                reached += user.results
            elif not (user and isinstance(user.op, ops.Elementwise | ops.Reduce)):
                return False
    return True


def _is_made_of_broadcasts(value: Value) -> bool:
    """Whether a little elementwise work makes it from far smaller arrays, as in a cross product of all pairs."""
    cone = [value]
    for each in cone:
        if not isinstance(each.op, ops.Elementwise | ops.View) or len(cone) > _MOST_PAIRING_STEPS:
            return False
        cone += [operand for operand in each.operands if operand not in cone and not is_broadcast(operand)]
    return True


def _follows_a_product(value: Value, steps: int = _MOST_FINISHING_STEPS) -> bool:
    value = without_reshape(value)
    operands = value.operands if steps and isinstance(value.op, ops.Elementwise) else ()
    return isinstance(value.op, TiledDot) or any(_follows_a_product(each, steps - 1) for each in operands)


def joins_products(node: Node) -> bool:
    """Whether the kernels of products on tensor cores can write its pieces, as they finish them."""
    return len(node.operands) <= _FEW_PIECES and all(map(_follows_a_product, node.operands))


def is_cheap_to_select(node: Node, graph: Graph) -> bool:
    """A selection reads every piece for each element. Storing the whole would pass over it three times."""
    result, pieces, axis = node.results[0], node.operands, _axis(node)
    if joins_products(node):
        return False
    if result.type.size <= _SMALL:
        return len(pieces) <= _MOST_SMALL_PIECES
    if len(pieces) > _FEW_PIECES:
        return False
    if axis == len(result.shape) - 1 and all(piece.shape[-1] <= _THIN_WIDTH for piece in pieces):
        return True
    read = itertools.filterfalse(_is_made_of_broadcasts, pieces)
    uncached = sum(math.prod(piece.shape[axis:]) * piece.dtype.itemsize > _CACHED_BYTES for piece in read)
    return uncached <= 2 and _fuses_into_users(result, graph)


def select_piece(node: Node) -> Value:
    shape, axis = node.results[0].shape, _axis(node)
    along = axes(shape)[axis]

    def spread(piece: Value, offset: int) -> Value:
        coordinates = axes(shape)
        coordinates[axis] = (along - offset) % piece.shape[axis]
        return movement.view(piece, shape, coordinates)

    result = spread(node.operands[0], 0)
    offsets = itertools.accumulate(piece.shape[axis] for piece in node.operands)
    for piece, offset in zip(node.operands[1:], offsets):
        result = build.select(build.apply(Fn.LE, offset, build.iota(shape, along)), spread(piece, offset), result)
    return result
