"""Splits the products of a cell that joins its input to its state, so that the input's share can leave the loop.

y = dot (concatenate x, h), w     =>     y = add (dot x, w[:n]), (dot h, w[n:])
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.expr import delinearise, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make
from braze.ir.types import F32, is_float, is_narrow_float
from braze.passes.counted_loops.all_iterations import is_movable
from braze.passes.counted_loops.loop import CountedLoop, extended_loop
from braze.passes.patterns import computable_from, without_reshape

_LEAST_SHARE = 1 / 8
"""A smaller share of a product is not worth taking out."""
_ALIGNMENT = 16


def _has_early_piece(node: Node, loop: CountedLoop, known: set[Value]) -> bool:
    """Whether its left operand is two pieces along the sum, one of which depends on no carry."""
    (left, right), result = node.operands, node.results[0]
    joined, depth = without_reshape(left), left.shape[2]
    if joined.op != ops.Concatenate(len(joined.shape) - 1) or joined.shape[-1] != depth or right in loop.varying:
        return False
    early = [piece for piece in joined.operands if piece in known]
    fits = (
        is_movable(node) and loop.iterations * result.type.size * max(result.dtype.itemsize, 4) <= loop.most_bytes // 2
    )
    is_split = len(joined.operands) == 2 and len(early) == 1 and early[0].shape[-1] >= _LEAST_SHARE * depth
    return is_split and fits and is_float(left.dtype) and is_float(result.dtype)


def _in_two(op: ops.Dot, left: Value, right: Value) -> Value:
    wide, start = replace(op, dtype=F32) if is_narrow_float(op.dtype) else op, 0
    parts: list[Value] = []
    for piece in without_reshape(left).operands:
        taken = range(start, start + piece.shape[-1])
        parts += make(
            wide, movement.reshape(piece, (*left.shape[:2], len(taken))), movement.slice_axis(right, 1, taken)
        )
        start = taken.stop
    return build.convert(build.apply(Fn.ADD, *parts), op.dtype)


def _columns_read(node: Node, body: Graph) -> range | None:
    """Returns the columns of a product that are used, if clearly fewer than all, as in a cell's gradient."""
    result, columns = node.results[0], []
    for user in body.users[result]:
        if not (user and isinstance(user.op, ops.View)):
            return None
        columns.append(delinearise(user.op.map.position, result.shape)[2])
    first, last = min(column.low for column in columns), max(column.high for column in columns)
    read = range(max(first - first % _ALIGNMENT, 0), min(last - last % _ALIGNMENT + _ALIGNMENT, result.shape[2]))
    return read if len(read) <= (1 - _LEAST_SHARE) * result.shape[2] else None


def split_products(loop: CountedLoop) -> Sequence[Value] | None:
    body = loop.op.body
    products = [node for node in body.nodes if isinstance(node.op, ops.Dot)]
    known = computable_from(loop.given, body, is_movable) if products else set()
    narrowed = {node: read for node in products if (read := _columns_read(node, body))}
    split = {node for node in products if node not in narrowed and _has_early_piece(node, loop, known)}
    if not (split or narrowed):
        return None

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.Dot) and node in split:
            return [_in_two(op, *operands)]
        if node in narrowed:
            return make(op, operands[0], movement.slice_axis(operands[1], 2, narrowed[node]))
        if isinstance(op, ops.View) and (read := narrowed.get(node.operands[0].node)):
            *rows, column = delinearise(op.map.position, node.operands[0].shape)
            return [
                build.view_at(operands[0], op.map.shape, linearise([*rows, column - read.start], operands[0].shape))
            ]
        return make(op, *operands)

    return extended_loop(loop.op, loop.operands, [], [], lambda parameters, *_: inline(body, parameters, rule))
