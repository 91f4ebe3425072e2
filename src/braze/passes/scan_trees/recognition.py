"""Finds the trees in a graph, proves each guess, and puts a Scan in their place."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, inline, make, trace
from braze.ir.movement import spread
from braze.ir.types import F32, F64
from braze.passes.expansion.scans import gains_from_float64, rounds_in
from braze.passes.memory_budget import MemoryBudget
from braze.passes.replacement import replace_nodes
from braze.passes.scan_trees.associativity import is_associative
from braze.passes.scan_trees.gradients import Gradient, Recurrence, sums_of_pads
from braze.passes.scan_trees.guess import guesses
from braze.passes.scan_trees.residues import Lines
from braze.passes.scan_trees.tree import Level, level_of, tree_scan

_MOST_GUESSES = 8


class _Found(NamedTuple):
    op: ops.Scan
    operands: Sequence[Value]
    prefixes: Sequence[Value]
    """The results of the tree."""


class _Replacement(NamedTuple):
    build: Callable[..., Value]
    operands: Sequence[Sequence[Value]]
    """It takes a list of values for each of these."""


_Replacements = dict[Value, _Replacement]


def recognise_scans(graph: Graph, budget: MemoryBudget) -> Graph:
    """Takes the graph as it was imported, because simplifying gives the deepest levels other forms."""
    if not any(type(node.op) is ops.Elementwise and level_of(node.results[0]) for node in graph.all_nodes()):
        return graph
    scans: _Replacements = {}
    gradients: dict[Value, _Replacements] = defaultdict(dict)  # by a value that their trees need

    def copy_and_search(*parameters: Value) -> list[Value]:
        levels: dict[Value, Level] = {}

        def copy(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            results = build.remake(op.map_graphs(lambda inner: recognise_scans(inner, budget)), operands)
            levels.update((result, level) for result in results if (level := level_of(result)))
            return results

        results = inline(graph, parameters, copy, copies := Rebuilt())
        sums, lines = sums_of_pads(list(copies.values())), cache(Lines)
        for found in _proven(levels, budget):
            scans.update(_as_scan(found))
            if sums and (recurrence := Recurrence.of(found.op, found.operands)):
                own_lines = lines(found.operands[0].shape, found.op.axis)
                gradients[recurrence.odd_factors] |= _with_gradients(found, recurrence, sums, own_lines)
        return results

    def moved(operand: Value, new: Rebuilt) -> Value:
        """The operands of a tree need not be live: only their slices are."""
        return new.get(operand) or build.remake(operand.op, [moved(source, new) for source in operand.operands])[0]

    def as_scan(node: Node, replacement: _Replacement, new: Rebuilt) -> list[Value]:
        return [replacement.build(*([moved(each, new) for each in group] for group in replacement.operands))]

    copied = trace(graph.parameters, copy_and_search)
    for needed, replacements in gradients.items():
        scans.update({} if _outlives(needed, replacements, copied) else replacements)
    return replace_nodes(copied, {value.node: found for value, found in scans.items()}, as_scan)


def _proven(levels: dict[Value, Level], budget: MemoryBudget) -> list[_Found]:
    inner = {level.odd_prefixes for level in levels.values()}
    trees = [found for value, level in levels.items() if value not in inner and (found := _prove(value, level))]
    # A scan may store its elements in the wider type.
    trees = [found for found in trees if budget.take(2 * sum(operand.type.nbytes for operand in found.operands))]
    return sorted(trees, key=lambda found: len(found.operands))  # one result may need only some operands


def _possible(replacements: _Replacements) -> _Replacements:
    """The replacements whose operands are all computed before the values that they replace."""

    def is_possible(value: Value, operands: Sequence[Sequence[Value]]) -> bool:
        sources = (source for operand in chain(*operands) for source in _sources(operand))
        return value.shape == operands[0][0].shape and all(each.node.serial < value.node.serial for each in sources)

    return {value: each for value, each in replacements.items() if is_possible(value, each.operands)}


def _as_scan(found: _Found) -> _Replacements:
    def prefix(index: int, operands: Sequence[Value]) -> Value:
        return make(found.op, *operands)[index]

    numbered = enumerate(found.prefixes)
    return _possible({value: _Replacement(partial(prefix, index), [found.operands]) for index, value in numbered})


def _with_gradients(found: _Found, recurrence: Recurrence, sums: Sequence[Value], lines: Lines) -> _Replacements:
    gradients = list(recurrence.gradients(sums, lines))
    prefixes = [Gradient(value, (), (), index) for index, value in enumerate(found.prefixes) if gradients]
    return _possible(
        {
            value: _Replacement(partial(recurrence.built, index=index), [found.operands, cotangents, added])
            for value, cotangents, added, index in prefixes + gradients
        }
    )


def _outlives(start: Value, replaced: Container[Value], graph: Graph) -> bool:
    """Whether `start` is still needed once those values are replaced."""
    seen, pending = {start}, [start]
    for value in pending:
        for user in graph.users[value]:
            if not user or user.op.is_effectful:
                return True
            pending += (new := [each for each in user.results if each not in seen and each not in replaced])
            seen.update(new)
    return False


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
