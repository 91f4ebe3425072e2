"""Pads a large product with zeros until the rows of its matrices are whole vectors.

    dot a[m, 50], b[50, n]     =>      dot (pad a)[m, 56], (pad b)[56, n]

cuBLASLt's fast kernels need that, and the others are several times slower than the copies that it takes.
"""

from braze.cost.machine import Machine, Work
from braze.ir import movement, ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.types import BF16, F16
from braze.passes.patterns import as_view
from braze.passes.products.library_calls import allows_tf32, dimensions
from braze.passes.products.matrix_layouts import strided_layout
from braze.passes.replacement import find_nodes, replace_nodes
from braze.runtime.target import Target

_GAIN_US_PER_BYTE = 5e-9
"""What padding saves for each multiplication, by the size of an operand's element."""
_NARROW_GAIN_US_PER_BYTE = 0.75e-6
"""What it saves for each byte of matrices with elements of 16 bits, which the slow kernels load one by one."""
_TILE = 64 * 64  # the slow kernels give each to one multiprocessor, however long the sum
_SHORTEST = 16


def _minor_axis(operand: Value) -> int:
    layout = strided_layout(operand.shape, as_view(operand)[1], operand.dtype)
    return 1 if layout and layout.order == "column" else 2


def _padding(node: Node, target: Target) -> tuple[int, int, int] | None:
    """What to add to m, n and k."""
    if not isinstance(node.op, ops.Dot) or not (node.operands[0].dtype in (BF16, F16) or allows_tf32(node, target)):
        return None
    (left, right), (batch, m, n, k) = node.operands, dimensions(node)
    size = left.dtype.itemsize
    unit, by_columns = target.vector_bytes // size, (_minor_axis(left) == 1, _minor_axis(right) == 1)
    more_m, more_n, more_k = -m % unit * by_columns[0], -n % unit, -k % unit * (by_columns != (True, False))
    copied = {left: more_m or more_k, right: more_k or more_n, node.results[0]: more_m or more_n}
    cost = Machine().price(*(Work(launches=1, bytes=2 * value.type.nbytes) for value, more in copied.items() if more))
    gain = batch * m * n * k * size * _GAIN_US_PER_BYTE
    if size == 2:
        moving = sum(value.type.nbytes for value in copied) * _NARROW_GAIN_US_PER_BYTE
        gain = max(gain, moving, target.cores * _TILE * k * size * _GAIN_US_PER_BYTE)
    pays = 0 < cost < gain and min(m, n, k) >= _SHORTEST
    return (more_m, more_n, more_k) if pays else None


def _padded(operand: Value, rows: int, columns: int) -> Value:
    """The copy keeps the order that the operand has in memory."""
    if not rows and not columns:
        return operand
    order = (0, 2, 1) if _minor_axis(operand) == 1 else (0, 1, 2)
    padding = [(0, (0, rows, columns)[axis], 0) for axis in order]
    stored = movement.pad(movement.transpose(operand, order), 0, padding)
    return movement.transpose(stored, order)


def _padded_product(node: Node, padding: tuple[int, int, int], new: Rebuilt) -> list[Value]:
    (left, right), (more_m, more_n, more_k), (_, m, n) = new.of(node.operands), padding, node.results[0].shape
    (product,) = make(node.op, _padded(left, more_m, more_k), _padded(right, more_k, more_n))
    return [movement.slice_axis(movement.slice_axis(product, 1, range(m)), 2, range(n))]


def pad_products(graph: Graph, target: Target) -> Graph:
    return replace_nodes(graph, find_nodes(graph, lambda node: _padding(node, target)), _padded_product)
