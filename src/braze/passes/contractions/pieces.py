"""Makes several products of one that is cut into pieces which meet again, so that one kernel can hold and combine them.

    a, b = split(x @ w + bias, 2, axis=-1)     =>     a = x @ w[:, :n] + bias[:n];  b = x @ w[:, n:] + bias[n:]
    y = a * sigmoid(b)

That is how a gated unit with one matrix of weights, the gates of an LSTM, and the halves of each head under a rotary
embedding are finished in their product's kernel.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import Expr
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make
from braze.ir.indexing import axes, identity_position
from braze.passes.contractions.direct import leaves_ordinary_kernels, wants_tiling
from braze.passes.contractions.ops import MOST_SIBLINGS
from braze.passes.expansion.slices import read_through
from braze.passes.patterns import only_user, without_reshape
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import Target

_NARROWEST_PIECE = 64
_MOST_FOLLOWED = 64
"""The elementwise nodes that are searched for one in which two pieces meet."""


class _Piece(NamedTuple):
    """A piece of a product has `width` columns in every `period`, from the column `first` on."""

    first: int
    width: int
    period: int

    def columns_of(self, right: Value) -> Value:
        batch, term, column = axes(shape := (*right.shape[:2], right.shape[2] // self.period * self.width))
        return movement.view(right, shape, [batch, term, self.position(column)])

    def position(self, own: Expr) -> Expr:
        return own // self.width * self.period + own % self.width + self.first


def _as_piece(user: Node | None, product: Value) -> _Piece | None:
    """The columns that a view takes from every row of the product, if that is all it does."""
    if not user or not isinstance(user.op, ops.View) or not (shape := user.op.map.shape):
        return None
    position, flat, count = (
        user.op.map.position,
        identity_position(shape),
        product.type.size // user.results[0].type.size,
    )
    pieces = (_Piece(position.low, width, width * count) for width in (product.shape[2] // max(count, 1), shape[-1]))
    wide = (
        each for each in pieces if each.width >= _NARROWEST_PIECE and each.period and not product.shape[2] % each.period
    )
    return next((each for each in wide if each.position(flat) == position), None)


def _meet(views: Sequence[Node], graph: Graph) -> bool:
    """Whether elementwise work combines two of them."""
    origins = {view: view for view in views}
    reached = list(views)
    for node in reached:
        for user in graph.users.get(node.results[0], ()) if len(reached) < _MOST_FOLLOWED else ():
            if user and isinstance(user.op, ops.Elementwise):
                if user not in origins:
                    reached.append(user)
                if origins.setdefault(user, origins[node]) is not origins[node]:
                    return True
    return False


def _pieces(product: Value, graph: Graph, is_tiled: bool) -> dict[Node, tuple[_Piece, list[Value]]]:
    """The views that take its pieces, each with the values that lead there from the product."""
    chain = [product]
    while (
        (user := only_user(chain[-1], graph))
        and user.results
        and (isinstance(user.op, ops.Elementwise) or without_reshape(user.results[0]) is chain[-1])
    ):
        chain += user.results
    users = graph.users[chain[-1]]
    found = {user: piece for user in users if user and (piece := _as_piece(user, product))}
    if len(found) < max(len(set(users)), 2):
        return {}
    _, width, period = min(found.values())
    whole = {_Piece(start, width, period) for start in range(0, period, width)}
    needs_copy = is_tiled and period < product.shape[2] and width * product.operands[1].dtype.itemsize % LINE_BYTES
    suits = set(found.values()) == whole and len(whole) <= MOST_SIBLINGS and width % 8 == 0 and not needs_copy
    return {view: (piece, chain) for view, piece in found.items()} if suits and _meet(list(found), graph) else {}


def _own_product(view: ops.View, piece: _Piece, chain: Sequence[Value]) -> Value:
    product, shape = chain[0], view.map.shape

    def read(value: Value, position: Expr) -> Value:
        if value is not product:
            return build.view_at(value, shape, position)
        left, right = product.operands
        return movement.reshape(make(product.op, left, piece.columns_of(right))[0], shape)

    return read_through(chain[-1], view.map.position, chain[1:], read)


def split_into_pieces(graph: Graph, target: Target, tuning: Tuning, in_loop: bool = False) -> Graph:
    """Products that are likely to go to the library stay whole."""
    if not (target.is_gpu and tuning.fuse and contains(graph, ops.Dot)):
        return graph
    views: dict[Node, tuple[_Piece, list[Value]]] = {}
    for node in (node for node in graph.nodes if isinstance(node.op, ops.Dot)):
        is_tiled = target.has_warpgroup_products and wants_tiling(node, target, tuning, in_loop)
        if is_tiled or tuning.tiled_products or not leaves_ordinary_kernels(node, target, in_loop):
            views |= _pieces(node.results[0], graph, is_tiled)
    new = Rebuilt()

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in views and isinstance(op, ops.View):
            piece, chain = views[node]
            return [_own_product(op, piece, new.of(chain))]
        return make(op, *operands)

    again = partial(split_into_pieces, target=target, tuning=tuning)
    return rebuild_with_inner(graph, rule if views else None, again, in_loop, new)
