"""Lets a pass that sees whole rows finish a second product, so that no kernel need follow it."""

from braze.ir import ops
from braze.ir.expr import ZERO, Expr, linearise
from braze.ir.factors import invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import IndexMap, axes
from braze.ir.types import F32
from braze.passes.patterns import function_of
from braze.plan.chains.chain import End
from braze.plan.chains.ops import Stored


def find_landing(end: End, graph: Graph) -> tuple[Value, Stored]:
    """What the product becomes by views and one conversion that are its only uses, and where its elements lie."""
    batch, row, width = axes((*end.shape[:2], end.width))
    value, point = end.node.results[0], end.coordinates(batch, row, ZERO)
    point[2 - end.node.operands.index(end.member)] = width
    position = linearise(point, value.shape)
    while len(users := graph.users[value]) == 1 and (user := users[0]):
        if isinstance(user.op, ops.View) and (inverse := invert(user.op.map, value.shape)):
            position = IndexMap(value.shape, inverse).at(position)
        elif not (user.results and function_of(user.results[0]) is Fn.CONVERT and value.dtype == F32):
            break
        value = user.results[0]
    return value, Stored(value.type, position)


def is_own_total(divisor: Value, position: Expr, total: End) -> bool:
    """Whether the element at `position`, for the axes of a pass, is what `total` gives for the same row."""
    assert isinstance(total.node.op, ops.Reduce)
    while isinstance(divisor.op, ops.View) or function_of(divisor) is Fn.CONVERT:
        position = divisor.op.map.at(position) if isinstance(divisor.op, ops.View) else position
        divisor = divisor.operands[0]
    kept = [at for axis, at in enumerate(total.coordinates(*axes(total.shape))) if axis not in total.node.op.axes]
    return divisor is total.node.results[0] and position == linearise(kept, divisor.shape)
