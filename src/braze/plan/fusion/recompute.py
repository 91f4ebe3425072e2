"""Estimates what it takes to compute a value again instead of reading it from memory."""

from collections.abc import Set
from typing import NamedTuple

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value
from braze.ir.types import BOOL

INLINABLE = (ops.Elementwise, ops.View, ops.Gather, ops.Iota)
_MOST_INPUTS = 8


def is_literal(value: Value) -> bool:
    """Whether kernels have it in their code."""
    return isinstance(value.op, ops.Undefined) or (isinstance(value.op, ops.Constant) and value.op.array.size == 1)


def is_transparent(value: Value) -> bool:
    """Whether reading its operand is always at least as good as reading a stored copy of it."""
    op = value.op
    if isinstance(op, ops.Elementwise):
        return op.fn is Fn.BITCAST or (op.fn is Fn.CONVERT and op.dtype.itemsize > value.operands[0].dtype.itemsize)
    return isinstance(op, ops.View | ops.Iota)


def cost_of(node: Node) -> int:
    return node.op.fn.cost if isinstance(node.op, ops.Elementwise) else int(not isinstance(node.op, ops.View))


class Recipe(NamedTuple):
    """The nodes that compute a value from memory, and the elements that they read of each input."""

    nodes: frozenset[Node]
    inputs: dict[Value, int]
    cost: int = 0
    data_cost: int = 0
    """The cost without index arithmetic and masks, such as those of padding."""

    def reads_no_more_than(self, stored: Value) -> bool:
        read = sum(count * value.dtype.itemsize for value, count in self.inputs.items())
        return read <= 1.25 * stored.type.nbytes + 256


class Recipes:
    def __init__(self, graph: Graph, in_memory: Set[Value], tuning: Tuning) -> None:
        self.costly: set[Value] = set()
        """Values with several uses that are better stored, unless those turn out to be one and the same."""
        self._recipes: dict[Value, Recipe | None] = {}
        self._costs: dict[Node, int] = {}
        self._data_costs: dict[Node, int] = {}
        self._in_memory, self._tuning = in_memory, tuning
        uses = _count_uses(graph)
        for node in graph.nodes:
            if isinstance(node.op, INLINABLE):
                value = node.results[0]
                cost = self._costs[node] = cost_of(node)
                self._data_costs[node] = cost if value.dtype != BOOL and node.operands else 0
                recipe = self._recipes[value] = self._combined(node)
                cheap = recipe is not None and recipe.reads_no_more_than(value)
                if uses[value] > 1 and not cheap and not is_transparent(value):
                    self.costly.add(value)

    def computing(self, value: Value) -> Recipe | None:
        """How an inlinable value is computed; None if that is long."""
        return self._recipes[value]

    def obtaining(self, value: Value) -> Recipe | None:
        """How a user gets any value: by computing it, or by reading it."""
        if is_literal(value):
            return Recipe(frozenset(), {})
        stored = value in self.costly or (value in self._in_memory and not is_transparent(value))
        if stored or value not in self._recipes:
            return Recipe(frozenset(), {value: value.type.size})
        return self._recipes[value]

    def _combined(self, node: Node) -> Recipe | None:
        nodes = frozenset([node])
        inputs: dict[Value, int] = {}
        reach = node.op.map.footprint if isinstance(node.op, ops.View | ops.Gather) else node.results[0].type.size
        for operand in node.operands:
            recipe = self.obtaining(operand)
            if recipe is None:
                return None
            nodes |= recipe.nodes
            for value, count in recipe.inputs.items():
                inputs[value] = max(inputs.get(value, 0), min(count, reach))
        cost = sum(map(self._costs.__getitem__, nodes))
        short = max(cost, len(nodes) // 2) <= self._tuning.recompute_cost and len(inputs) <= _MOST_INPUTS
        return Recipe(nodes, inputs, cost, sum(map(self._data_costs.__getitem__, nodes))) if short else None


def _count_uses(graph: Graph) -> dict[Value, int]:
    """The distinct users of each value, looking through transparent ones."""
    uses: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        for value in node.results:
            users = set(graph.users[value])
            uses[value] = sum(
                uses[user.results[0]]
                if user and isinstance(user.op, INLINABLE) and is_transparent(user.results[0])
                else 1
                for user in users
            )
    return uses
