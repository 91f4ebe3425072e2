"""Lets a loop note the small values that it updates a large carry with, and makes several updates in one pass after it.

    while (h, c):                          while (h, us, vs, n):
      next c = add c, (outer u, v)   =>      us[n] = u; vs[n] = v
                                           c = add (add c, (outer us[0], vs[0])), (outer us[1], vs[1]) ...

The gradient of a matrix for each member of a batch is such a carry. The updates keep their order, so no bit changes. A
long counted loop is cut into short runs first. Any other must be known to be short.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Rebuilt, Value, inline
from braze.ir.placement import Move
from braze.ir.types import I32
from braze.passes.counted_loops.all_iterations import work
from braze.passes.counted_loops.loop import bytes_of, empty_rows, write_row
from braze.passes.iteration_bounds import most_iterations
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import computable_from
from braze.passes.replacement import contains, find_nodes, replace_nodes
from braze.passes.simplification.simplify import simplify

_SMALLEST_CARRY = 8 << 20
"""In bytes. A pass over less takes little longer than a launch."""
_LEAST_RATIO = 16
"""Between the bytes of a carry and of what is noted for one update."""
_SHORTEST_RUN, _LONGEST_RUN = 3, 16
_MOST_NODES = 32


@dataclass(frozen=True)
class _Update:
    """Makes a carry's next value from that carry, invariants and small values. Nothing else uses its large values."""

    carry: int
    nodes: Sequence[Node]
    noted: Sequence[Value]


def _expands(node: Node) -> bool:
    is_outer_product = isinstance(node.op, ops.Dot) and node.operands[0].shape[2] == 1
    return is_outer_product or isinstance(node.op, ops.Elementwise | ops.View | ops.Constant | ops.Iota)


def _update_of(op: ops.While, index: int) -> _Update | None:
    body, carry, result = op.body, op.body.parameters[index], op.body.results[index]
    if carry.type.nbytes < _SMALLEST_CARRY or op.condition.users.get(op.condition.parameters[index]):
        return None
    invariants = body.parameters[len(body.results) :]
    fixed = computable_from(invariants, body, lambda node: isinstance(node.op, ops.View | ops.Constant | ops.Iota))
    values, noted = [result], []
    for value in values:
        if value not in fixed and value.type.size < carry.type.size:
            noted.append(value)
        elif value is not carry and value not in invariants:
            if not _expands(value.node) or len(values) > _MOST_NODES:
                return None
            values += [operand for operand in dict.fromkeys(value.operands) if operand not in values]
    nodes = {value.node for value in values if value not in noted and not isinstance(value.op, Parameter)}
    # A view of what is noted may have other uses, since it is no work and holds nothing of the carry.
    own = [value for value in values[1:] if value not in fixed and value not in noted]
    own = [value for value in own if not (isinstance(value.op, ops.View) and value.operands[0] in noted)]
    if carry not in own or body.users[result] != [None] or not all(nodes.issuperset(body.users[v]) for v in own):
        return None
    # Without a sum in the body, threads can keep the carry's elements in registers for the whole loop.
    pays = any(map(work, body.nodes)) and _LEAST_RATIO * bytes_of(noted) <= carry.type.nbytes
    return _Update(index, [node for node in body.nodes if node in nodes], noted) if pays else None


def _updates_of(node: Node) -> list[_Update]:
    if not isinstance(op := node.op, ops.While) or op.condition.effects:
        return []
    return [update for index in range(len(node.results)) if (update := _update_of(op, index))]


def _run_length(trip_count: int | None, most: float) -> int | None:
    """The iterations whose updates are made together. A remainder costs a second copy of the loop."""
    lengths = range(_LONGEST_RUN, _SHORTEST_RUN - 1, -1)
    if trip_count is None:
        return int(most) if most in lengths else None
    possible = [length for length in lengths if length <= trip_count]
    return max(possible, key=lambda length: length if trip_count % length else 4 * length, default=None)


def _noted_by(updates: Sequence[_Update]) -> list[Value]:
    return list(dict.fromkeys(value for update in updates for value in update.noted))


def _one_run(op: ops.While, updates: Sequence[_Update], length: int, operands: Sequence[Value]) -> list[Value]:
    """Builds the results of a loop of at most `length` iterations. If it is counted, it runs exactly so many."""
    body, count, noted = op.body, len(op.body.results), _noted_by(updates)
    deferred = {update.carry for update in updates}
    kept = [body.parameters[index] if index in deferred else result for index, result in enumerate(body.results)]
    rows = [empty_rows(length, value) for value in noted]
    extended = [build.constant(0, I32), *rows, *operands]
    first = 1 + len(noted)

    def goes_on(*inside: Value) -> Sequence[Value]:
        return [build.apply(Fn.LT, inside[0], length)] if op.trip_count else inline(op.condition, inside[first:])

    def step(*inside: Value) -> list[Value]:
        values = inline(Graph(body.parameters, [*kept, *noted], body.effects), inside[first:])
        written = [write_row(array, inside[0], value) for array, value in zip(inside[1:], values[count:])]
        return [build.apply(Fn.ADD, inside[0], 1), *written, *values[:count]]

    done, *rest = build.while_loop(goes_on, step, *extended, trip_count=op.trip_count and length)
    results = [operands[index] if index in deferred else value for index, value in enumerate(rest[len(noted) :])]
    for row in range(length):
        new = Rebuilt(zip(body.parameters, [*results, *operands[count:]]))
        for value, array in zip(noted, rest):
            new[value] = movement.reshape(movement.slice_axis(array, 0, range(row, row + 1)), value.shape)
        for update in updates:
            for node in update.nodes:
                new.update(zip(node.results, build.remake(node.op, new.of(node.operands))))
            before, after = results[update.carry], new[body.results[update.carry]]
            results[update.carry] = build.apply(Fn.SELECT, build.apply(Fn.LT, row, done), after, before)
    return results


def _in_runs(node: Node, found: tuple[Sequence[_Update], int], new: Rebuilt) -> Sequence[Value]:
    op, (updates, length), operands = node.op, found, new.of(node.operands)
    assert isinstance(op, ops.While)
    if op.trip_count is None:
        return _one_run(op, updates, length, operands)
    runs, rest = divmod(op.trip_count, length)
    results = build.counted_loop(runs, lambda _, *inside: _one_run(op, updates, length, inside), *operands)
    return _one_run(op, updates, rest, [*results, *operands[len(results) :]]) if rest else results


def defer_updates(graph: Graph, budget: MemoryBudget) -> Graph:
    """Takes a simplified graph, and returns one."""
    # A transfer to the host needs its loop's counter to start at a constant, which it does not in a run.
    if not (candidates := find_nodes(graph, _updates_of)) or contains(graph, Move):
        return graph
    bounds, found = most_iterations(graph), {}
    for node, updates in candidates.items():
        assert isinstance(node.op, ops.While)
        length = _run_length(node.op.trip_count, bounds.get(node, math.inf))
        if length and budget.take(length * bytes_of(_noted_by(updates))):
            found[node] = updates, length
    return simplify(replace_nodes(graph, found, _in_runs), budget) if found else graph
