"""Estimates how much arithmetic a graph does, counted much as XLA counts it."""

import math
from collections.abc import Callable
from typing import Any

from braze.ir import ops
from braze.ir.attention import Attention, AttentionGradient
from braze.ir.convolution import Convolution
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node
from braze.ir.linalg import Fft

_TRANSCENDENTAL = frozenset(
    Fn[name]
    for name in "ATAN2 CBRT COS ERF EXP EXPM1 LOG LOG1P LOGISTIC POW RSQRT SIN SQRT TAN TANH".split()  # noqa: SIM905
)


def _scores(node: Node) -> int:
    """The flops of one product of queries and keys."""
    query, key = node.operands[:2]
    return 2 * query.type.size * key.shape[2]


def _comparisons(node: Node, length: int) -> int:
    return node.operands[0].type.size * (length - 1).bit_length()


_FLOPS: dict[type, Callable[[Node, Any], int]] = {
    Attention: lambda node, _: 2 * _scores(node),
    AttentionGradient: lambda node, _: 5 * _scores(node),
    Convolution: lambda node, _: 2 * node.results[0].type.size * math.prod(node.operands[1].shape[2:]),
    Fft: lambda node, op: 4 * _comparisons(node, math.prod(op.lengths)),
    ops.Dot: lambda node, _: 2 * node.results[0].type.size * node.operands[0].shape[2],
    ops.Elementwise: lambda node, _: node.results[0].type.size,
    ops.Reduce: lambda node, _: node.operands[0].type.size - node.results[0].type.size,
    ops.Scan: lambda node, _: node.operands[0].type.size,
    ops.Scatter: lambda _, op: math.prod(op.map.shape) if op.combiner else 0,
    ops.Sort: lambda node, op: _comparisons(node, node.operands[0].shape[op.axis]),
}


def count_arithmetic(graph: Graph) -> tuple[int, int]:
    """Flops and transcendental functions, with one iteration of each loop. Factorisations and solves are left out."""
    flops = transcendentals = 0
    for node in graph.nodes:
        op = node.op
        if type(op) is ops.Elementwise and op.fn in _TRANSCENDENTAL:
            transcendentals += node.results[0].type.size
        elif count := _FLOPS.get(type(op)):
            flops += count(node, op)
        elif isinstance(op, ops.While | ops.Case):
            inner = map(max if isinstance(op, ops.Case) else sum, zip(*map(count_arithmetic, op.graphs)))
            flops, transcendentals = flops + next(inner), transcendentals + next(inner)
    return flops, transcendentals


def count_bytes(graph: Graph) -> int:
    """What its operations would read and write if only views were fused, with one iteration of each loop."""
    total = 0
    for node in graph.nodes:
        if isinstance(node.op, ops.While | ops.Case):
            total += (max if isinstance(node.op, ops.Case) else sum)(map(count_bytes, node.op.graphs))
        elif node.operands and not isinstance(node.op, ops.View | ops.Barrier):
            read = node.results if isinstance(node.op, ops.Gather) else node.operands
            total += sum(value.type.nbytes for value in (*read, *node.results))
    return total
