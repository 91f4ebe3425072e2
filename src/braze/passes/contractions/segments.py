"""A segment sum of a batch of products is a grouped product: each segment is one long sum, over its members in turn.

    %2 = dot %0: [tiles, m, k], %1: [tiles, k, n]
    %4 = scatter add zeros: [groups, m, n], %2, %owners

The members are sorted by their owners, and a bounded product reads them through that order.
"""

from braze.cost.tensor_cores import GRANULE
from braze.ir import build, movement, ops
from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value, make, trace
from braze.ir.indexing import axes, start_variables
from braze.ir.sizes import ceil_div
from braze.ir.types import I32, TensorType
from braze.passes.contractions.operands import for_tma
from braze.passes.contractions.ops import TiledDot
from braze.passes.patterns import keep_axes, number, only_user, varying_axes


def summed_product(node: Node, graph: Graph) -> Node | None:
    """The product whose segment sum `node` is, if it is one."""
    if not isinstance(op := node.op, ops.Scatter) or len(node.operands) != 4:
        return None
    base, updates, *indices = node.operands
    if (
        not isinstance(updates.op, ops.Dot)
        or only_user(updates, graph) is not node
        or updates.operands[0].shape[2] % GRANULE
    ):
        return None
    (_, rows, columns), (_, row, column) = updates.shape, axes(updates.shape)
    whole_matrices = op.map.position == (start_variables(op.map.starts)[0].expr * rows + row) * columns + column
    adds = build.combiner_function(op.combiner) is Fn.ADD and number(base) == 0 and base.shape[1:] == (rows, columns)
    return updates.node if adds and whole_matrices and all(varying_axes(each) <= {0} for each in indices) else None


def grouped_product(base: Value, left: Value, right: Value, mask: Value, start: Value) -> Value:
    """Takes the operands of the scatter, with those of the product in place of its updates."""
    (groups, rows, columns), (members, _, depth) = base.shape, left.shape
    clamped = build.convert(build.clamp(keep_axes(start, [0]), 0, groups - 1), I32)
    owners = build.select(keep_axes(mask, [0]), clamped, groups)
    less = trace([TensorType((), I32)] * 4, lambda ours, _, theirs, __: [build.apply(Fn.LT, ours, theirs)])
    _, order = make(ops.Sort(0, less), owners, build.iota((members,), axes((members,))[0], I32))

    def in_order(operand: Value, axis: int, shape: tuple[int, int, int]) -> Value:
        def coordinates(point: list[Expr], starts: list[Expr]) -> list[Expr]:
            return [starts[0], *(point[each] % depth if each == axis else point[each] for each in (1, 2))]

        member = movement.view(order, shape, [axes(shape)[axis] // depth])
        return movement.gather(for_tma(operand, axis), shape, [member], (members,), coordinates)

    def bound(fn: Fn) -> Value:
        shape = groups, members
        counted = build.apply(fn, movement.broadcast(owners, shape, [1]), build.iota(shape, axes(shape)[0], I32))
        terms = build.apply(Fn.MUL, build.reduce(Fn.ADD, build.convert(counted, I32), [1]), depth)
        return movement.spread(terms, (groups, ceil_div(rows, GRANULE)))

    operands = (
        in_order(left, 2, (groups, rows, members * depth)),
        in_order(right, 1, (groups, members * depth, columns)),
    )
    return make(TiledDot(True, base.dtype, groups), *operands, bound(Fn.LT), bound(Fn.LE))[0]
