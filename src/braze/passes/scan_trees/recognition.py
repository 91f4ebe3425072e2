"""Finds the trees in a graph, proves each guess, and puts a Scan in their place."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, inline, make, trace
from braze.ir.movement import spread
from braze.ir.types import F32, F64
from braze.passes.expansion.scans import gains_from_float64, rounds_in
from braze.passes.memory_budget import MemoryBudget
from braze.passes.replacement import replace_nodes
from braze.passes.scan_trees.associativity import is_associative
from braze.passes.scan_trees.guess import guesses
from braze.passes.scan_trees.tree import Level, level_of, tree_scan

_MOST_GUESSES = 8


class _Found(NamedTuple):
    op: ops.Scan
    operands: Sequence[Value]
    prefixes: Sequence[Value]
    """The results of the tree."""


def recognise_scans(graph: Graph, budget: MemoryBudget) -> Graph:
    """Takes the graph as it was imported, because simplifying gives the deepest levels other forms."""
    if not any(type(node.op) is ops.Elementwise and level_of(node.results[0]) for node in graph.all_nodes()):
        return graph
    scans: dict[Value, _Found] = {}

    def copy_and_search(*parameters: Value) -> list[Value]:
        levels: dict[Value, Level] = {}

        def copy(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            results = build.remake(op.map_graphs(lambda inner: recognise_scans(inner, budget)), operands)
            levels.update((result, level) for result in results if (level := level_of(result)))
            return results

        results = inline(graph, parameters, copy)
        scans.update(_proven(levels, budget))
        return results

    def moved(operand: Value, new: Rebuilt) -> Value:
        """The operands of a tree need not be live: only their slices are."""
        return new.get(operand) or build.remake(operand.op, [moved(source, new) for source in operand.operands])[0]

    def as_scan(node: Node, found: _Found, new: Rebuilt) -> list[Value]:
        return [make(found.op, *(moved(each, new) for each in found.operands))[found.prefixes.index(node.results[0])]]

    copied = trace([parameter.type for parameter in graph.parameters], copy_and_search)
    return replace_nodes(copied, {value.node: found for value, found in scans.items()}, as_scan)


def _proven(levels: dict[Value, Level], budget: MemoryBudget) -> dict[Value, _Found]:
    inner = {level.odd_prefixes for level in levels.values()}
    trees = [found for value, level in levels.items() if value not in inner and (found := _prove(value, level))]
    # A scan may store its elements in the wider type.
    trees = [found for found in trees if budget.take(2 * sum(operand.type.nbytes for operand in found.operands))]
    scans = {}
    for found in sorted(trees, key=lambda found: len(found.operands)):  # one result may need only some operands
        sources = [source for operand in found.operands for source in _sources(operand)]
        for value in found.prefixes:
            if value.shape == found.operands[0].shape and all(s.node.serial < value.node.serial for s in sources):
                scans[value] = found
    return scans


def _sources(operand: Value) -> Sequence[Value]:
    return operand.operands if isinstance(operand.op, ops.View | ops.Iota) else [operand]


def _prove(value: Value, level: Level) -> _Found | None:
    for combiner, operands in islice(guesses(value, level), _MOST_GUESSES):
        if not combiner.fits(operands, value.shape):
            continue
        prefixes = tree_scan(combiner.on_tensors, operands, level.axis)
        if prefixes[0] is value and is_associative(scalars := combiner.on_scalars()):
            wide = rounds_in(scalars, F32)
            if rounds_in(scalars, F64) or (wide and not gains_from_float64(scalars)):
                return None
            op = ops.Scan(level.axis, scalars, wide)
            return _Found(op, [spread(each, value.shape) for each in operands], prefixes)
    return None
