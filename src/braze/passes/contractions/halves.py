"""Makes two products of one whose halves are used apart, so that one kernel can hold both and combine them.

    a, b = split(x @ w + bias, 2, axis=-1)     =>     a = x @ w[:, :n] + bias[:n];  b = x @ w[:, n:] + bias[n:]

That is how a gated unit with one matrix of weights is finished in its product's kernel.
"""

from collections.abc import Callable, Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import Expr
from braze.ir.graph import Graph, Node, Op, Value, make, rebuild
from braze.ir.indexing import identity_position
from braze.passes.expansion.slices import read_through
from braze.passes.patterns import only_user, without_reshape

_NARROWEST = 128


def _halves(product: Value, graph: Graph) -> dict[Node, list[Value]]:
    """The views that take its halves, each with the values that lead there from the product."""
    chain, width = [product], product.shape[2] // 2
    while (
        (user := only_user(chain[-1], graph))
        and user.results
        and (isinstance(user.op, ops.Elementwise) or without_reshape(user.results[0]) is chain[-1])
    ):
        chain += user.results

    def start(user: Node | None) -> Expr | None:
        if not user or not isinstance(user.op, ops.View) or 2 * user.results[0].type.size != product.type.size:
            return None
        flat = identity_position(user.op.map.shape)
        return user.op.map.position - flat // width * 2 * width - flat % width

    users = graph.users[chain[-1]]
    starts = [start(user) for user in users] if width >= _NARROWEST and product.shape[2] % 16 == 0 else [None]
    is_split = all(each and not each.terms for each in starts) and {each and each.constant for each in starts} == {
        0,
        width,
    }
    return {user: chain for user in users if user and is_split}


def _half(view: ops.View, chain: Sequence[Value]) -> Value:
    product, shape = chain[0], view.map.shape
    (left, right), first, width = product.operands, view.map.position.low, product.shape[2] // 2

    def read(value: Value, position: Expr) -> Value:
        if value is not product:
            return build.view_at(value, shape, position)
        return movement.reshape(
            make(product.op, left, movement.slice_axis(right, 2, range(first, first + width)))[0], shape
        )

    return read_through(chain[-1], view.map.position, chain[1:], read)


def split_halves(graph: Graph, is_wanted: Callable[[Node], bool]) -> Graph:
    """Splits only the products that are wanted, and does not enter inner graphs."""
    views = {
        view: chain
        for node in graph.nodes
        if is_wanted(node)
        for view, chain in _halves(node.results[0], graph).items()
    }
    new: dict[Value, Value] = {}

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in views and isinstance(op, ops.View):
            results: Sequence[Value] = [_half(op, [new[value] for value in views[node]])]
        else:
            results = make(op, *operands)
        new.update(zip(node.results, results))
        return results

    return rebuild(graph, rule) if views else graph
