"""Rules for the operations that move data: views, gathers, scatters and concatenations."""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, Var, clamp, delinearise
from braze.ir.functions import Fn
from braze.ir.graph import Node, Value, make
from braze.ir.indexing import IndexMap, axes, axis_variables, start_variables
from braze.ir.types import fits
from braze.passes.patterns import Replacement, RuleTable, as_expression, as_view, number
from braze.passes.ranges import Ranges

_LONGEST_POSITION = 300  # characters
_SMALL_SHARE, _MOST_SLICED, _LEAST_SLICED = 4, 4, 1 << 16
_MOST_PIECES = 256  # flattening a longer chain link by link would take quadratic time


def _without_known_starts(index_map: IndexMap, starts: Sequence[Value]) -> tuple[IndexMap, list[Value]]:
    """Fold into the map each start that is unused, or is a function of the coordinates."""
    values: dict[Var, Expr] = {}
    extents: tuple[int, ...] = ()
    kept = []
    for variable, start in zip(start_variables(index_map.starts), starts):
        known = as_expression(start) if variable in index_map.position.variables else ZERO
        if known is None:
            extents += (variable.extent,)
            kept.append(start)
            values[variable] = start_variables(extents)[-1].expr
        else:
            values[variable] = clamp(known, variable.high)
    return IndexMap(index_map.shape, index_map.position.substitute(values), extents), kept


def known_gather_starts(node: Node, ranges: Ranges) -> Replacement:
    assert isinstance(node.op, ops.Gather)
    table, *starts = node.operands
    index_map, kept = _without_known_starts(node.op.map, starts)
    return movement.read_at(index_map, table, *kept) if not kept or len(kept) < len(starts) else None


def gather_from_view(node: Node, ranges: Ranges) -> Replacement:
    assert isinstance(node.op, ops.Gather)
    table, *starts = node.operands
    if isinstance(table.op, ops.View):
        position = table.op.map.at(node.op.map.position)
        if len(position.key) < _LONGEST_POSITION:
            return make(ops.Gather(replace(node.op.map, position=position)), table.operands[0], *starts)
    return None


def gather_from_iota(node: Node, ranges: Ranges) -> Replacement:
    """Evenly spaced numbers are computed, so that a scan over `arange` has a plain counter."""
    assert isinstance(node.op, ops.Gather)
    (table, *starts), index_map = node.operands, node.op.map
    if not isinstance(table.op, ops.Iota) or len(starts) > 1 or starts[0].dtype != table.dtype:
        return None
    value, (variable,) = table.op.map.at(index_map.position), start_variables(index_map.starts)
    step = value.stride(variable)
    if step is None or not fits((-abs(step) * variable.extent, abs(step) * variable.extent), table.dtype):
        return None
    start = build.clamp(starts[0], 0, variable.high)
    first = build.iota(index_map.shape, value.at({variable: 0}), table.dtype)
    return build.apply(Fn.ADD, build.apply(Fn.MUL, start, step), first)


def known_scatter_starts(node: Node, ranges: Ranges) -> Replacement:
    assert isinstance(node.op, ops.Scatter)
    bases, updates, (mask, *starts) = node.op.partition(node.operands)
    index_map, kept = _without_known_starts(node.op.map, starts)
    return make(replace(node.op, map=index_map), *bases, *updates, mask, *kept) if len(kept) < len(starts) else None


def scatter_of_nothing_or_everything(node: Node, ranges: Ranges) -> Replacement:
    op = node.op
    assert isinstance(op, ops.Scatter)
    bases, updates, (mask, *_) = op.partition(node.operands)
    if number(mask) == 0:
        return bases
    if not op.map.is_identity or mask.type.size != bases[0].type.size:
        return None
    mask, *news = [movement.reshape(value, bases[0].shape) for value in (mask, *updates)]
    if op.combiner:
        news = build.map_scalars(op.combiner, [*bases, *news])
    return [build.select(mask, new, base) for new, base in zip(news, bases)]


def _from_one_piece(view: Value) -> Value | None:
    found = movement.piece_at(*as_view(view)) if isinstance(view.op, ops.View) else None
    return build.view_at(found[0], view.shape, found[1]) if found else None


def view_of_one_piece(node: Node, ranges: Ranges) -> Replacement:
    found = None
    while deeper := _from_one_piece(found or node.results[0]):
        found = deeper
    return found


def slice_of_every_piece(node: Node, ranges: Ranges) -> Replacement:
    """A small slice of a concatenation, which keeps the joined axis whole, is a concatenation of slices."""
    (joined,), result = node.operands, node.results[0]
    if not isinstance(joined.op, ops.Concatenate) or joined.type.size < max(
        _SMALL_SHARE * result.type.size, _LEAST_SLICED
    ):
        return None
    axis, point = joined.op.axis, axes(result.shape)
    coordinates = delinearise(as_view(result)[1], joined.shape)
    if (
        len(point) != len(coordinates)
        or len(joined.operands) > _MOST_SLICED
        or result.shape[axis] != joined.shape[axis]
    ):
        return None
    if coordinates[axis] != point[axis] or any((at - own).terms for at, own in zip(coordinates, point)):
        return None
    pieces = joined.operands
    taken = [range(at.constant, at.constant + extent) for at, extent in zip(coordinates, result.shape)]
    parts = [movement.strided_slice(p, [*taken[:axis], range(p.shape[axis]), *taken[axis + 1 :]]) for p in pieces]
    return movement.concatenate(parts, axis)


def flatten_concatenation(node: Node, ranges: Ranges) -> Replacement:
    assert isinstance(node.op, ops.Concatenate)
    pieces = [part for piece in node.operands for part in (piece.operands if piece.op == node.op else [piece])]
    if len(pieces) > _MOST_PIECES:
        pieces = list(node.operands)
    if len(pieces) > 1 and tuple(pieces) == node.operands and all(piece.type.size for piece in pieces):
        return None
    return movement.concatenate(pieces, node.op.axis)


def rejoined_pieces(node: Node, ranges: Ranges) -> Replacement:
    """Equal, evenly spaced views of one tensor are a single view of it."""
    assert isinstance(node.op, ops.Concatenate)
    first, axis, shape = node.operands[0], node.op.axis, node.results[0].shape
    source, position = as_view(first)
    step = as_view(node.operands[1])[1].constant - position.constant
    for index, piece in enumerate(node.operands):
        if piece.shape != first.shape or as_view(piece) != (source, position + index * step):
            return None
    along, width = axes(shape)[axis], first.shape[axis]
    within = position.substitute({axis_variables(first.shape)[axis]: along % width})
    return build.view_at(source, shape, within + along // width * step)


def rotated_halves(node: Node, ranges: Ranges) -> Replacement:
    """The end of a view followed by its start, as `roll` makes, is a single view that wraps round."""
    assert isinstance(node.op, ops.Concatenate)
    if len(node.operands) != 2:
        return None
    (tail, head), axis, shape = node.operands, node.op.axis, node.results[0].shape
    (source, tail_position), (other, head_position) = as_view(tail), as_view(head)
    step, spare = divmod(tail_position.constant - head_position.constant, head.shape[axis])
    starts = []
    for piece, position in ((tail, tail_position - step * head.shape[axis]), (head, head_position)):
        starts.append(position - axes(piece.shape)[axis] * step)
    if (
        source is not other
        or spare
        or starts[0] != starts[1]
        or axis_variables(head.shape)[axis] in starts[1].variables
    ):
        return None
    return build.view_at(source, shape, starts[1] + (axes(shape)[axis] + head.shape[axis]) % shape[axis] * step)


RULES: RuleTable = [
    (known_gather_starts, [ops.Gather]),
    (gather_from_view, [ops.Gather]),
    (gather_from_iota, [ops.Gather]),
    (known_scatter_starts, [ops.Scatter]),
    (scatter_of_nothing_or_everything, [ops.Scatter]),
    (view_of_one_piece, [ops.View]),
    (slice_of_every_piece, [ops.View]),
    (flatten_concatenation, [ops.Concatenate]),
    (rejoined_pieces, [ops.Concatenate]),
    (rotated_halves, [ops.Concatenate]),
]
