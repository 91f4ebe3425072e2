"""Simplifies a While: it carries only what changes and is needed, and knows its trip count if it has one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Parameter, Value, make, trace
from braze.ir.types import Bounds, fits
from braze.passes.patterns import SMALL, Rewriter, is_broadcast, parameters_read
from braze.passes.simplification.arguments import is_free, receive, to_pass, with_parameters, with_results
from braze.passes.simplification.counters import bounds_in_body, find_counters, trip_count
from braze.passes.simplification.invariants import hoist
from braze.passes.simplification.liveness import live_operands
from braze.passes.simplification.masks import asking_mask

_MOST_UNROLLED_NODES = 512


@dataclass
class _Loop:
    op: ops.While
    operands: Sequence[Value]
    origins: Sequence[int]
    """For each carry, the result of the original loop that it becomes."""


def _are_same_constant(outside: Value, inside: Value) -> bool:
    same = is_free(outside) and outside.op == inside.op
    return same and all(a.op == b.op for a, b in zip(outside.operands, inside.operands))


def _unchanged_carries(loop: _Loop) -> list[int]:
    body = loop.op.body
    return [
        index
        for index, (initial, carry, result) in enumerate(zip(loop.operands, body.parameters, body.results))
        if result is carry or _are_same_constant(initial, result)
    ]


def _operands_needed(loop: _Loop, wanted: set[int]) -> list[int]:
    """The indices of the carries and invariants that the condition, an effect or a wanted result depends on."""
    condition, body = loop.op.condition, loop.op.body
    seen: set[Node] = set()
    pending = [index for index, origin in enumerate(loop.origins) if origin in wanted]
    pending += parameters_read([condition.results[0].node, *condition.effects, *body.effects], seen)
    for index in pending:
        if index < len(body.results):
            pending += parameters_read([body.results[index].node], seen)
    return sorted(set(pending))


def _specialised(loop: _Loop, carries: Sequence[int], bounds: dict[int, Bounds], rewriter: Rewriter) -> _Loop:
    """The simplified loop in which only the given `carries` change; every other operand is an invariant."""
    others = sorted(set(range(len(loop.operands))) - set(carries))
    invariants = [loop.operands[index] for index in others]
    passed = to_pass(invariants)
    operands = [loop.operands[index] for index in carries] + passed

    def simplified(graph: Graph, known: dict[int, Bounds]) -> Graph:
        def build_graph(*parameters: Value) -> list[Value]:
            inside = dict(zip(carries, parameters))
            rewriter.ranges.update((inside[index], known[index]) for index in carries if index in known)
            inside.update(zip(others, receive(invariants, passed, parameters[len(carries) :], rewriter)))
            return rewriter.inline(graph, [inside[index] for index in range(len(inside))])

        return trace(operands, build_graph)

    body = with_results(loop.op.body, [loop.op.body.results[index] for index in carries])
    op = replace(loop.op, condition=simplified(loop.op.condition, {}), body=simplified(body, bounds))
    return _Loop(op, operands, [loop.origins[index] for index in carries])


def _pruned(loop: _Loop, kept: Sequence[int]) -> _Loop:
    carries = [index for index in kept if index < len(loop.origins)]
    body = with_results(loop.op.body, [loop.op.body.results[index] for index in carries])
    op = replace(loop.op, condition=with_parameters(loop.op.condition, kept), body=with_parameters(body, kept))
    return _Loop(op, [loop.operands[index] for index in kept], [loop.origins[index] for index in carries])


def _is_short_and_pointwise(body: Graph, iterations: int) -> bool:
    """Whether all iterations together would fuse into one modest kernel, as the rounds of a hash do."""

    def fuses(node: Node) -> bool:
        if isinstance(node.op, ops.View):
            return node.operands[0].type.size <= SMALL or is_broadcast(node.results[0])
        return isinstance(node.op, Parameter | ops.Elementwise | ops.Constant | ops.Iota)

    return iterations * len(body.nodes) <= _MOST_UNROLLED_NODES and all(map(fuses, body.nodes))


def _unrolled(loop: _Loop, iterations: int, rewriter: Rewriter) -> dict[int, Value]:
    values = list(loop.operands)
    for _ in range(iterations):
        values[: len(loop.origins)] = rewriter.inline(loop.op.body, values)
    return dict(zip(loop.origins, values))


def simplify_while(
    op: ops.While, operands: Sequence[Value], used: Sequence[int], rewriter: Rewriter
) -> dict[int, Value]:
    """The results with the indices `used`, and perhaps others."""
    loop = _Loop(op, operands, range(len(op.body.results)))
    results: dict[int, Value] = {}
    applied: dict[int, Bounds] | None = None
    while True:  # simplifying the body may reveal more; most loops need one round
        counters = find_counters(loop.op, loop.operands)
        iterations = trip_count(loop.op, loop.operands, counters)
        loop.op = replace(loop.op, trip_count=iterations)
        if iterations is not None and (iterations <= 1 or _is_short_and_pointwise(loop.op.body, iterations)):
            return results | _unrolled(loop, iterations, rewriter)
        unchanged = _unchanged_carries(loop)
        results.update((loop.origins[index], loop.operands[index]) for index in unchanged)
        for index, counter in counters.items():
            dtype = loop.operands[index].dtype
            if iterations is not None and fits((counter.after(iterations),) * 2, dtype):
                results[loop.origins[index]] = build.constant(counter.after(iterations), dtype)
        bounds = bounds_in_body(loop.op, counters)
        if applied is not None and not unchanged and all(loop.origins[index] in applied for index in bounds):
            break
        applied = {loop.origins[index]: found for index, found in bounds.items()}
        wanted = (index for index, origin in enumerate(loop.origins) if origin in used and origin not in results)
        needed = sorted(live_operands(loop.op, wanted))
        carries = [index for index in needed if index < len(loop.origins) and index not in unchanged]
        loop = _specialised(loop, carries, bounds, rewriter)

    loop.op, loop.operands = hoist(asking_mask(loop.op, loop.operands, rewriter), loop.operands, rewriter)
    loop = _pruned(loop, _operands_needed(loop, set(used) - set(results)))
    return dict(zip(loop.origins, make(loop.op, *loop.operands))) | results
