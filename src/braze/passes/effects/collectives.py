"""Combines small collectives, and rewrites the sums that the devices cannot make as they communicate.

a = all_reduce x; b = all_reduce y     =>      a, b = all_reduce x, y
"""

from collections.abc import Sequence

from braze.ir.collective import Collective, Groups, Kind
from braze.ir.communication import add_up, all_reduce_by, communicate, reduce_scatter_by
from braze.ir.graph import Graph, Node, Op, Parameter, Value, make, once_for_each, rewrite, set_source, trace
from braze.ir.types import dtype_name
from braze.passes.replacement import contains
from braze.runtime.distributed.nccl_types import SUMMED_TYPES
from braze.runtime.target import Target

SMALL_BYTES = 1 << 20
"""A collective of less than this spends more time on its latency than on its data."""
COMBINED_BYTES = 32 << 20


def lower_collectives(graph: Graph, target: Target) -> Graph:
    if not graph.effects or not contains(graph, Collective):
        return graph

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if not isinstance(op, Collective) or op.kind not in ("all_reduce", "reduce_scatter"):
            return make(op, *operands)
        if target.has_nccl and all(dtype_name(each.dtype) in SUMMED_TYPES for each in operands):
            return make(op, *operands)
        return (all_reduce_by if op.kind == "all_reduce" else reduce_scatter_by)(add_up, op.groups, operands)

    return rewrite(_combined(graph), lambda _: rule)


def _combined(graph: Graph) -> Graph:
    return trace(graph.parameters, _Combiner(graph).build)


class _Combiner:
    """Small collectives wait for others like them, and so does the work that needs their results.

    They stop waiting when another effect needs one, and before anything that may take much memory overtakes that work.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._inner = graph, once_for_each(_combined)
        self._new: dict[Value, Value] = {}
        self._waiting: dict[tuple[Kind, Groups], list[Node]] = {}
        self._held: list[Node] = []
        self._bytes = 0

    def build(self, *parameters: Value) -> list[Value]:
        self._new.update(zip(self._graph.parameters, parameters))
        for node in self._graph.nodes:
            if not isinstance(node.op, Parameter):
                self._visit(node)
        self._release()
        return [self._new[result] for result in self._graph.results]

    def _visit(self, node: Node) -> None:
        op, is_ready = node.op, all(operand in self._new for operand in node.operands)
        if not op.is_effectful:
            return self._make(node) if is_ready else self._held.append(node)
        size = sum(result.type.nbytes for result in node.results)
        is_small = isinstance(op, Collective) and size <= SMALL_BYTES
        may_overtake = is_small or (isinstance(op, Collective) and not self._held)
        if not (is_ready and may_overtake) or self._bytes > COMBINED_BYTES:
            self._release()
        if is_small and isinstance(op, Collective):
            self._waiting.setdefault((op.kind, op.groups), []).append(node)
            self._bytes += size
        else:
            self._make(node)

    def _make(self, node: Node) -> None:
        set_source(node.source)
        op = node.op.map_graphs(self._inner)
        self._new.update(zip(node.results, make(op, *(self._new[operand] for operand in node.operands))))

    def _release(self) -> None:
        for (kind, groups), nodes in self._waiting.items():
            set_source(nodes[0].source)
            results = communicate(kind, groups, [self._new[operand] for node in nodes for operand in node.operands])
            self._new.update(zip((result for node in nodes for result in node.results), results, strict=True))
        for node in self._held:
            self._make(node)
        self._waiting, self._held, self._bytes = {}, [], 0
