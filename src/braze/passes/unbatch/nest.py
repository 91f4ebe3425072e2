"""A loop and the graphs inside it, seen as one graph in which values flow across the boundaries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Parameter, Value, make, rebuild, trace
from braze.ir.types import TensorType
from braze.passes.rows.ops import RowOp

CONTROL = (ops.While, ops.Case)
_SOURCES = (Parameter, ops.Constant, ops.Undefined, ops.Iota)
_MOVES = (ops.View, ops.Gather, ops.Scatter, ops.Concatenate, ops.Barrier)
_SUPPORTED = frozenset((*CONTROL, *_SOURCES, *_MOVES, ops.Elementwise, ops.Reduce))


@dataclass(frozen=True)
class Slot:
    """A carry, or a result of a Case. It is sliced in one way throughout."""

    values: Sequence[Value]
    """The names that it goes by."""
    sources: Sequence[Value]
    """What is written to it."""


def arguments_of(node: Node) -> range:
    """The indices of the parameters that a While or a Case passes to its graphs unchanged."""
    if isinstance(node.op, ops.While):
        return range(len(node.results), len(node.operands))
    return range(len(node.operands) - 1)


def _walk(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if isinstance(node.op, CONTROL):
            for inner in node.op.graphs:
                yield from _walk(inner)


def _unshared(graph: Graph) -> Graph:
    """A copy without barriers, in which each use of an inner graph has nodes of its own."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return operands if isinstance(op, ops.Barrier) else build.remake(op.map_graphs(_unshared), operands)

    return rebuild(graph, rule)


def nest_of(op: ops.While, operands: Sequence[TensorType], unused: Set[int]) -> "Nest | None":
    """None if the loop holds anything that cannot be sliced."""
    graph = trace(operands, lambda *parameters: make(op, *parameters))
    nodes = list(_walk(graph))
    kinds = {type(node.op) for node in nodes if not (isinstance(node.op, RowOp) and node.op.is_nestable)}
    if not kinds <= _SUPPORTED or not all(node.results and 0 not in node.results[0].shape for node in nodes):
        return None
    is_shared = len(set(nodes)) < len(nodes)  # a graph that is used twice may be sliced in two ways
    return Nest(_unshared(graph) if is_shared or ops.Barrier in kinds else graph, unused)


class Nest:
    def __init__(self, graph: Graph, unused: Set[int]) -> None:
        self.graph = graph
        """Applies the loop to its parameters."""
        self.wanted = [result for index, result in enumerate(graph.results) if index not in unused]
        self.nodes = list(_walk(graph))
        self.readers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        """The operations other than control flow that read a value, and as which operand."""
        self.feeds: dict[Value, list[Value]] = defaultdict(list)
        """The slots and parameters that control flow hands a value to."""
        self.slots: dict[Value, Slot] = {}
        self.arguments: dict[Value, Value] = {}
        """What is passed for each parameter that is no carry."""
        self.stored: set[Value] = set(graph.parameters[len(graph.results) :])
        """The values that lie whole in memory, where a slice can read what it needs."""
        for node in self.nodes:
            if isinstance(node.op, CONTROL):
                self._connect(node)
            elif isinstance(node.op, ops.Constant):
                self.stored.add(node.results[0])
            else:
                for index, operand in enumerate(node.operands):
                    self.readers[operand].append((node, index))

    def _connect(self, node: Node) -> None:
        op = node.op
        for index, result in enumerate(node.results):
            if isinstance(op, ops.While):
                values = [result, op.condition.parameters[index], op.body.parameters[index]]
                slot = Slot(values, [node.operands[index], op.body.results[index]])
            else:
                slot = Slot([result], [branch.results[index] for branch in op.graphs])
            self.slots.update(dict.fromkeys(slot.values, slot))
            for source in slot.sources:
                self.feeds[source].append(result)
        for graph in op.graphs:
            for index in arguments_of(node):
                parameter, argument = graph.parameters[index], node.operands[index + isinstance(op, ops.Case)]
                self.arguments[parameter] = argument
                self.feeds[argument].append(parameter)
                if argument in self.stored:
                    self.stored.add(parameter)
