"""Values, nodes and graphs.

Nodes are immutable and belong to no graph: a graph is whatever its results and effects depend on.
While a graph is traced, making a node that exists already returns the first one.
"""

from __future__ import annotations

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

from braze.ir.interning import memoised
from braze.ir.partitioning import Partitioning
from braze.ir.source import NOWHERE, Source
from braze.ir.types import DType, Shape, TensorType

T = TypeVar("T")

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Op:
    """What a node does, with its attributes."""

    has_effect: ClassVar[bool] = False
    """Such a node is never merged with another, dropped, or moved past another with an effect."""
    graphs: ClassVar[tuple[Graph, ...]] = ()
    """The graphs that its fields hold."""
    recurs: ClassVar[bool] = False
    """Whether programs have many that are equal, so that it pays to remember the types of its results."""

    def __init_subclass__(cls) -> None:
        # Every pass asks every node, so ops that hold no graph answer without a call.
        if any("Graph" in str(annotation) for annotation in inspect.get_annotations(cls).values()):
            cls.graphs = held = cached_property(_held_graphs)  # type: ignore[assignment]
            held.__set_name__(cls, "graphs")

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """Raises `InvalidProgramError` if the operands do not suit."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def map_graphs(self, function: Callable[[Graph], Graph]) -> Self:
        changes = {}
        for name in _graph_fields(type(self)):
            if held := getattr(self, name):
                changes[name] = function(held) if isinstance(held, Graph) else tuple(map(function, held))
        return replace(self, **changes) if changes else self

    @property
    def is_effectful(self) -> bool:
        return self.has_effect or any(graph.effects for graph in self.graphs)


_graph_fields: Callable[[Any], tuple[str, ...]] = cache(
    lambda op: tuple(attribute.name for attribute in fields(op) if "Graph" in str(attribute.type))
)


def _held_graphs(op: Op) -> tuple[Graph, ...]:
    found: list[Graph] = []
    for name in _graph_fields(type(op)):
        held = getattr(op, name)
        found += [held] if isinstance(held, Graph) else held or ()
    return tuple(found)


@dataclass(frozen=True)
class Parameter(Op):
    index: int
    type: TensorType

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return (self.type,)


class Value:
    __slots__ = ("dtype", "index", "node", "op", "operands", "shape", "type")

    def __init__(self, node: Node, index: int, type: TensorType) -> None:
        self.node, self.index, self.type = node, index, type
        self.shape: Shape = type.shape
        self.dtype: DType = type.dtype
        self.op: Op = node.op
        self.operands: tuple[Value, ...] = node.operands

    def __repr__(self) -> str:
        return f"%{self.node.serial}.{self.index}"


@memoised
def _result_types(op: Op, *operands: TensorType) -> tuple[TensorType, ...]:
    return op.result_types(operands)


class Node:
    __slots__ = ("op", "operands", "results", "serial", "source")

    def __init__(self, op: Op, operands: tuple[Value, ...], source: Source = NOWHERE) -> None:
        self.op, self.operands = op, operands
        self.source = source
        self.serial = next(_serials)
        """Creation order, which is both the program's order and a topological one."""
        given = [operand.type for operand in operands]
        types = _result_types(op, *given) if op.recurs else op.result_types(given)
        if len(types) == 1:  # nearly always, and much quicker
            self.results: tuple[Value, ...] = (Value(self, 0, types[0]),)
        else:
            self.results = tuple([Value(self, index, type) for index, type in enumerate(types)])


class Graph:
    """A function. It sees nothing but its parameters, and equals any graph of the same structure."""

    def __init__(self, parameters: Sequence[Value], results: Sequence[Value], effects: Sequence[Node] = ()) -> None:
        self.parameters, self.results, self.effects = tuple(parameters), tuple(results), tuple(effects)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every live node and every parameter, in program order."""
        pending = [value.node for value in self.parameters + self.results] + list(self.effects)
        seen = set(pending)
        while pending:
            for operand in pending.pop().operands:
                if operand.node not in seen:
                    seen.add(operand.node)
                    pending.append(operand.node)
        return sorted(seen, key=attrgetter("serial"))

    def in_order(self, nodes: list[Node]) -> Graph:
        """The same function, to be rebuilt in another order in which each node still follows its operands."""
        reordered = Graph(self.parameters, self.results, self.effects)
        reordered.nodes = nodes
        return reordered

    def all_nodes(self) -> Sequence[Node]:
        """Its own nodes, each followed by those of every graph inside it."""
        return self._all_nodes

    @cached_property
    def _all_nodes(self) -> list[Node]:
        found = []
        for node in self.nodes:
            found.append(node)
            for inner in node.op.graphs:
                found += inner._all_nodes
        return found

    def all_graphs(self) -> list[Graph]:
        """Itself, and every graph inside it."""
        return [self, *(inner for node in self.all_nodes() for inner in node.op.graphs)]

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """A node for each use of a value, and None for each time that the graph returns it."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        for result in self.results:
            users[result].append(None)
        return users

    @cached_property
    def _structure(self) -> tuple[object, ...]:
        numbers = {value: number for number, value in enumerate(v for node in self.nodes for v in node.results)}
        nodes = tuple((node.op, *map(numbers.get, node.operands)) for node in self.nodes)
        return nodes, tuple(map(numbers.get, self.results))

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._structure == other._structure)


@dataclass
class _Trace:
    source: Source = NOWHERE
    nodes: dict[tuple[object, ...], Node] = field(default_factory=dict)
    """The first on some operands is known by them alone, which saves hashing most ops. Others have their op too."""
    effects: list[Node] = field(default_factory=list)


_current: ContextVar[_Trace] = ContextVar("trace")


def make(op: Op, *operands: Value) -> tuple[Value, ...]:
    """Apply `op` in the graph that is being traced."""
    current = _current.get()
    key: tuple[object, ...] = operands
    node = current.nodes.get(key)
    if node is not None and node.op is not op and (type(node.op) is not type(op) or node.op != op):
        node = current.nodes.get(key := (op, operands))
    if node is None:
        node = Node(op, operands, current.source)
        if (op.has_effect or op.graphs) and op.is_effectful:
            current.effects.append(node)
        else:
            current.nodes[key] = node
    return node.results


def set_source(source: Source) -> None:
    """Attribute the nodes that are made from now on."""
    _current.get().source = source


@contextmanager
def _tracing() -> Iterator[_Trace]:
    outer = _current.get(None)
    current = _Trace(outer.source if outer else NOWHERE)
    token = _current.set(current)
    try:
        yield current
    finally:
        _current.reset(token)


def trace(like: Iterable[TensorType | Value], function: Callable[..., Sequence[Value]]) -> Graph:
    """The graph that `function` builds from parameters that have these types, or the types of these values."""
    types = [each.type if isinstance(each, Value) else each for each in like]
    with _tracing() as current:
        parameters = [make(Parameter(index, type))[0] for index, type in enumerate(types)]
        return Graph(parameters, function(*parameters), current.effects)


Rule = Callable[[Node, Op, tuple[Value, ...]], Sequence[Value]]
"""Given an old node, its op and its new operands, builds the new results."""


class Rebuilt(dict[Value, Value]):
    """What each value of a graph has become so far, while that graph is rebuilt."""

    def of(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self[value] for value in values])


def inline(
    graph: Graph, arguments: Sequence[Value], rule: Rule | None = None, new: Rebuilt | None = None
) -> list[Value]:
    """Rebuild `graph` on `arguments` in the graph that is being traced, each node by `rule` if given.

    `new` is kept up to date, for a rule that needs more values than its node's operands.
    """
    current = _current.get()
    outer_source = current.source
    values: dict[Value, Value] = {} if new is None else new
    values.update(zip(graph.parameters, arguments, strict=True))
    new_value = values.__getitem__
    for node in graph.nodes:
        if type(node.op) is not Parameter:
            current.source = outer_source if node.source == NOWHERE else node.source
            operands = tuple(map(new_value, node.operands))
            results = rule(node, node.op, operands) if rule else make(node.op, *operands)
            if len(node.results) == 1:  # nearly always, and much quicker
                (values[node.results[0]],) = results
            else:
                values.update(zip(node.results, results, strict=True))
    current.source = outer_source
    return [values[result] for result in graph.results]


def rebuild(graph: Graph, rule: Rule, new: Rebuilt | None = None) -> Graph:
    """A new graph with the same parameters, in which `rule` has made each node. It does not enter inner graphs."""
    return trace(graph.parameters, lambda *inside: inline(graph, inside, rule, new))


def once_for_each(function: Callable[..., T]) -> Callable[..., T]:
    """Remembers the result for a graph, and any further arguments. So nodes that share a graph go on sharing one.

    An equal graph counts as another, since its nodes may come from other lines of the program.
    """
    known: dict[tuple[object, ...], tuple[Graph, T]] = {}

    def remembering(graph: Graph, *arguments: Hashable) -> T:
        if (key := (id(graph), *arguments)) not in known:
            known[key] = graph, function(graph, *arguments)
        return known[key][1]

    return remembering


def rewrite(graph: Graph, rule_for: Callable[[Graph], Rule]) -> Graph:
    """Rebuild `graph` and every graph inside it, inner ones first, each with the rule made for it."""
    rule, rewritten = rule_for(graph), once_for_each(lambda inner: rewrite(inner, rule_for))

    def inner_first(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return rule(node, op.map_graphs(rewritten) if op.graphs else op, operands)

    return rebuild(graph, inner_first)


@dataclass(frozen=True)
class Module:
    """A whole program. In `graph`, a complex array is a real one with a last axis of two parts."""

    name: str
    graph: Graph
    parameters: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the donated parameter whose memory it is to take."""
    donated: frozenset[int] = frozenset()
    partitioning: Partitioning | None = None
    host_arrays: frozenset[int] = frozenset()
    """The positions, among the parameters and then the results, of those in host memory."""
    layouts: tuple[tuple[int, Shape], ...] = ()
    """For each array that is not row-major, its position likewise and its axes from major to minor.

    The graph has it transposed into that order.
    """
