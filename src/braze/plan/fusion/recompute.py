"""Estimates what it takes to compute a value again instead of reading it from memory."""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.functions import CASTS, Fn
from braze.ir.graph import Graph, Node, Value
from braze.ir.types import BOOL

INLINABLE = (ops.Elementwise, ops.View, ops.Gather, ops.Iota)
_MOST_INPUTS = 8


def is_literal(value: Value) -> bool:
    """Whether kernels have it in their code."""
    op = value.op
    return type(op) is ops.Undefined or (type(op) is ops.Constant and op.array.size == 1)


def is_transparent(value: Value) -> bool:
    """Whether reading its operand is always at least as good as reading a stored copy of it."""
    op = value.op
    if type(op) is ops.Elementwise:
        return op.fn in CASTS and (op.fn is Fn.BITCAST or op.dtype.itemsize > value.operands[0].dtype.itemsize)
    return type(op) is ops.View or type(op) is ops.Iota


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

    def is_trivial(self, tuning: Tuning) -> bool:
        """Whether it may be computed again for each element of a large broadcast."""
        return self.cost <= tuning.repeat_cost and len(self.inputs) <= 3


def _reading(value: Value) -> Recipe:
    return Recipe(frozenset(), {} if is_literal(value) else {value: value.type.size})


class Recipes:
    def __init__(self, graph: Graph, in_memory: Set[Value], tuning: Tuning) -> None:
        self.costly: set[Value] = set()
        """Values with several uses that are better stored, unless those turn out to be one and the same."""
        self._recipes: dict[Value, Recipe | None] = {}
        self._obtained: dict[Value, Recipe | None] = {}
        self._costs: dict[Node, int] = {}
        self._data_costs: dict[Node, int] = {}
        self._tuning = tuning
        uses = _count_uses(graph)
        for node in graph.nodes:
            if not isinstance(node.op, INLINABLE):
                continue
            value = node.results[0]
            cost = self._costs[node] = cost_of(node)
            self._data_costs[node] = cost if value.dtype != BOOL and node.operands else 0
            recipe = self._recipes[value] = self._combined(node)
            is_costly = uses[value] > 1 and not (recipe and recipe.reads_no_more_than(value))
            if not (is_costly or value in in_memory) or is_transparent(value):
                self._obtained[value] = recipe
            elif is_costly:
                self.costly.add(value)

    def computing(self, value: Value) -> Recipe | None:
        """How an inlinable value is computed; None if that is long."""
        return self._recipes[value]

    def obtaining(self, value: Value) -> Recipe | None:
        """How a user gets any value: by computing it, or by reading it."""
        if value not in self._obtained:
            self._obtained[value] = _reading(value)
        return self._obtained[value]

    def _combined(self, node: Node) -> Recipe | None:
        nodes = frozenset([node])
        inputs: dict[Value, int] = {}
        op = node.op
        reach = op.map.footprint if isinstance(op, (ops.View, ops.Gather)) else node.results[0].type.size
        is_spread = node.results[0].type.size > max(1.5 * reach, self._tuning.small_domain)
        for operand in node.operands:
            recipe = self.obtaining(operand)
            if is_spread and not (recipe and recipe.is_trivial(self._tuning)):  # It will be stored.
                recipe = _reading(operand)
            if recipe is None:
                return None
            nodes |= recipe.nodes
            for value, count in recipe.inputs.items():
                if inputs.get(value, -1) < (reached := count if count < reach else reach):
                    inputs[value] = reached
        cost = sum(map(self._costs.__getitem__, nodes))
        if max(cost, len(nodes) // 2) > self._tuning.recompute_cost or len(inputs) > _MOST_INPUTS:
            return None
        return Recipe(nodes, inputs, cost, sum(map(self._data_costs.__getitem__, nodes)))


def _count_uses(graph: Graph) -> dict[Value, int]:
    """The distinct users of each value, looking through transparent ones."""
    uses: dict[Value, int] = defaultdict(int, dict.fromkeys(graph.results, 1))
    for node in reversed(graph.nodes):
        if node.operands:
            weight = uses[node.results[0]] if node.results and is_transparent(node.results[0]) else 1
            for operand in set(node.operands):
                uses[operand] += weight
    return uses
