"""Applies the rules of simplification to a graph, in one sweep from its parameters to its results.

view (view x)     =>      view x
lt iota, 1000     =>      true, if the iota stays below 1000
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import Rewrite
from braze.passes.ranges import Ranges
from braze.passes.simplification import algebra, constants, movement, reductions
from braze.passes.simplification.branches import simplify_case
from braze.passes.simplification.loops import simplify_while

RULES: dict[type[Op] | Fn, list[Rewrite]] = defaultdict(list)
for _rule, _keys in algebra.MOVES + constants.RULES + algebra.RULES + movement.RULES + reductions.RULES:
    for _key in _keys:
        RULES[_key].append(_rule)


def simplify(graph: Graph, budget: MemoryBudget | None = None) -> Graph:
    """Invariants that are moved out of loops draw on `budget`, which by default has no limit."""
    simplifier = Simplifier(budget)
    graph = simplifier.simplified(graph)
    # A sweep runs forwards, so it learns only afterwards that a result which it kept has lost its users.
    if any(value not in graph.users and _is_live(value.node, graph) for value in simplifier.kept_results):
        graph = Simplifier(budget).simplified(graph)
    return graph


def _is_live(node: Node, graph: Graph) -> bool:
    return any(result in graph.users for result in node.results)


class Simplifier:
    """Rules build plain nodes, and `settle` then simplifies whatever they made."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()
        self.ranges = Ranges()
        self.settled: dict[Value, Value] = {}
        self.kept_results: list[Value] = []
        self._functions: dict[Graph, Graph] = {}

    def simplified(self, graph: Graph) -> Graph:
        return trace(graph.parameters, lambda *inside: self.inline(graph, inside))

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            if not op.graphs:
                return [self.settle(value) for value in build.remake(op, operands)]
            used = [result.index for result in node.results if len(node.results) == 1 or result in graph.users]
            found = {index: self.settle(value) for index, value in self._structured(op, operands, used).items()}
            self.kept_results += [found[index] for index in used if len(found[index].node.results) > 1]
            return [found.get(result.index) or build.undefined(result.type) for result in node.results]

        return inline(graph, [self.settle(argument) for argument in arguments], rule)

    def _structured(self, op: Op, operands: tuple[Value, ...], used: Sequence[int]) -> dict[int, Value]:
        """At least the `used` results of an op that holds graphs, by index."""
        if isinstance(op, ops.While):
            return simplify_while(op, operands, used, self)
        if isinstance(op, ops.Case):
            return simplify_case(op, operands, used, self)
        if isinstance(op, ops.Reduce) and build.combiner_function(op.combiner):  # nothing to simplify or to prune
            return dict(enumerate(make(op, *operands)))
        op = op.map_graphs(self._function)
        if isinstance(op, ops.Reduce | ops.Scan | ops.Sort):
            count = len(op.graphs[0].parameters) // 2
            if len(used) < count:
                pruned, kept = reductions.without_unused(op, used)
                return dict(zip(kept, make(pruned, *[o for i, o in enumerate(operands) if i % count in kept])))
        return dict(enumerate(make(op, *operands)))

    def _function(self, graph: Graph) -> Graph:
        if graph not in self._functions:
            self._functions[graph] = graph if build.combiner_function(graph) else self.simplified(graph)
        return self._functions[graph]

    def settle(self, value: Value) -> Value:
        """The simplest form of `value`. This recurses only from a node to what a rule makes of it."""
        settled, pending = self.settled, [value]
        while value not in settled:
            node = pending[-1].node
            operands: tuple[Any, ...] = tuple(map(settled.get, node.operands))
            if pending[-1] in settled:
                pending.pop()
            elif None in operands:
                pending += [operand for operand in reversed(node.operands) if operand not in settled]
            else:
                results = self._rewritten(node) if operands == node.operands else build.remake(node.op, operands)
                for old, new in zip(node.results, results if results is node.results else [*map(self.settle, results)]):
                    settled[old] = new
        return settled[value]

    def unchanged(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """Applies `op`, and takes its results to be as simple as they can be."""
        results = build.remake(op, operands)
        for value in results:
            self.settled[value] = value
            self.ranges.learn(value.node)
        return results

    def _rewritten(self, node: Node) -> Sequence[Value]:
        op = node.op
        rules = RULES.get(op.fn if type(op) is ops.Elementwise else type(op), ())
        if rules and 0 in node.results[0].shape and all(0 in result.shape for result in node.results):
            return [build.undefined(result.type) for result in node.results]
        self.ranges.learn(node)
        for rule in rules:
            if (found := rule(node, self.ranges)) is not None:
                return [found] if isinstance(found, Value) else list(found)
        return node.results
