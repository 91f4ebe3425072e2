"""Split-K: cuts a long product with few results into a batch of shorter ones, and a sum.

    dot a[1, m, k], b[1, k, n]     =>      reduce add, (dot a[parts, m, k / parts], b[parts, k / parts, n])

cuBLASLt gives each tile of such a result to one multiprocessor, or to a few, which leaves most of the GPU idle.
"""

from collections.abc import Callable
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.sizes import ceil_div
from braze.ir.types import BF16, F16, F32, F64
from braze.passes.replacement import find_nodes, replace_nodes
from braze.runtime.target import Target

_TILE, _SHORTEST, _LONG = 128, 256, 4096
_VERY_LONG = 1 << 15
"""From this length a cut pays for floats of 16 bits too, which the library cuts into a few parts itself."""


def _cut(node: Node, target: Target, goes_to_library: Callable[[Node], bool]) -> tuple[int, int] | None:
    """The number of parts, and the length of each, which is in whole vectors."""
    if not isinstance(node.op, ops.Dot) or not {node.operands[0].dtype, node.op.dtype} <= {F64, F32, BF16, F16}:
        return None
    (batch, m, k), n = node.operands[0].shape, node.operands[1].shape[2]
    dtype, tiles = node.operands[0].dtype, batch * ceil_div(m, _TILE) * ceil_div(n, _TILE)
    most, unit = min(target.cores // tiles, k // _SHORTEST), target.vector_bytes // dtype.itemsize
    is_small = batch * m * n * k <= 1 << (25 if k >= _LONG else 28) and not (dtype == F64 and k >= _LONG // 4)
    if most < 4 or is_small or not goes_to_library(node):
        return None
    if not ((dtype == node.op.dtype and dtype in (F32, F64)) or (k >= _VERY_LONG and tiles <= 4)):
        return None
    choices = range(most, most // 3, -1)
    if all(k % (unit * parts) for parts in choices):
        most = min(4 * most, k // _SHORTEST) if max(m, n) <= _TILE // 2 else most  # several fit on a multiprocessor
        choices = range(most, 3 * most // 4, -1)
    parts = min(choices, key=lambda parts: k % (unit * parts))
    return parts, k // (unit * parts) * unit


def _in_parts(node: Node, cut: tuple[int, int], new: Rebuilt) -> list[Value]:
    op, (left, right), (parts, length) = node.op, new.of(node.operands), cut
    assert isinstance(op, ops.Dot)
    (batch, m, k), n, wide = (
        left.shape,
        right.shape[2],
        replace(op, dtype=F64 if F64 in (op.dtype, left.dtype) else F32),
    )

    def between(start: int, stop: int) -> tuple[Value, Value]:
        return movement.slice_axis(left, 2, range(start, stop)), movement.slice_axis(right, 1, range(start, stop))

    rows, columns = between(0, parts * length)
    rows = movement.group_axes(movement.reshape(rows, (batch, m, parts, length)), [0, 2], [1], [3])
    (products,) = make(wide, rows, movement.reshape(columns, (batch * parts, length, n)))
    total = build.reduce(Fn.ADD, movement.reshape(products, (batch, parts, m, n)), [1])
    if parts * length < k:
        total = build.apply(Fn.ADD, total, make(wide, *between(parts * length, k))[0])
    return [build.convert(total, op.dtype)]


def split_long_products(graph: Graph, target: Target, goes_to_library: Callable[[Node], bool]) -> Graph:
    return replace_nodes(graph, find_nodes(graph, lambda node: _cut(node, target, goes_to_library)), _in_parts)
