"""Splits a loop that calls the host only in branches, so that the iterations between two calls can be one kernel.

Error checks and progress reports are such branches. They move to an outer loop, and the inner one stops when any fires.

    while more(c):                           while more(c):
        t = f(c) if p(c) else g(c)               t = f(c) if p(c) else g(c)
        c = step(c, t)                =>         do c = step(c, t); t = g(c)
                                                 while more(c) and not p(c)

That repeats the work which leads up to the branches, so it must be the lesser part. Branches that return nothing
wait instead for the end of their iteration, whatever leads up to them.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from braze.ir import build, ops
from braze.ir.callback import Callback
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.passes.checks import MOST_KEPT_BYTES, fires
from braze.passes.replacement import contains, find_nodes, replace_nodes

_Iteration = Callable[[Sequence[Value], Sequence[Value]], tuple[Sequence[Value], ...]]
"""Takes the operands and the further carries. Gives the next carries of both kinds, and which branches fire."""


def _is_seldom_call(node: Node) -> bool:
    if not isinstance(node.op, ops.Case) or len(node.op.branches) != 2 or all(each.effects for each in node.op.graphs):
        return False
    effects = (effect for branch in node.op.branches for inner in branch.all_graphs() for effect in inner.effects)
    return all(isinstance(effect.op, Callback | ops.Case) for effect in effects)


def _work(graph: Graph) -> int:
    return sum(result.type.size for node in graph.all_nodes() if node.operands for result in node.results)


def _until_one_fires(
    loop: ops.While, operands: Sequence[Value], further: Sequence[Value], iteration: _Iteration
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Builds the inner loop, which runs at least once. Returns the last carries, and the last further ones."""
    count = len(loop.body.results)
    flag = count + len(further)
    starts = [*operands[:count], *further, build.constant(True), *operands[count:]]

    def body(*given: Value) -> list[Value]:
        invariants = given[flag + 1 :]
        carries, others, firing = iteration([*given[:count], *invariants], given[count:flag])
        is_quiet = build.apply(Fn.NOT, reduce(partial(build.apply, Fn.OR), firing))
        return [*carries, *others, build.apply(Fn.AND, *inline(loop.condition, [*carries, *invariants]), is_quiet)]

    types = [value.type for value in starts]
    results = make(ops.While(trace(types, lambda *given: [given[flag]]), trace(types, body)), *starts)
    return results[:count], results[count:flag]


def _branches_first(loop: ops.While, opening: Graph, *operands: Value) -> Sequence[Value]:
    """`opening` is the part of the body that gives the results of the branches."""

    def iteration(given: Sequence[Value], known: Sequence[Value]) -> tuple[Sequence[Value], ...]:
        answers, firing = dict(zip(opening.results, known)), list[Value]()

        def answered(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            return [answers[result] for result in node.results] if op.is_effectful else make(op, *operands)

        def quietly(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            if not op.is_effectful:
                return make(op, *operands)
            firing.append(fires(op, operands[0]))
            return inline(next(branch for branch in op.graphs if not branch.effects), operands[1:])

        carries = inline(loop.body, given, answered)
        return carries, inline(opening, [*carries, *given[len(carries) :]], quietly), firing

    return _until_one_fires(loop, operands, inline(opening, operands), iteration)[0]


def _branches_last(loop: ops.While, *operands: Value) -> Sequence[Value]:
    body, count = loop.body, len(loop.body.results)
    kept = list(dict.fromkeys(operand for node in body.effects for operand in node.operands))

    def iteration(given: Sequence[Value], _: Sequence[Value]) -> tuple[Sequence[Value], ...]:
        results = inline(Graph(body.parameters, [*body.results, *kept]), given)
        found = dict(zip(kept, results[count:]))
        return results[:count], results[count:], [fires(node.op, found[node.operands[0]]) for node in body.effects]

    carries, last = _until_one_fires(loop, operands, [build.undefined(value.type) for value in kept], iteration)
    found = dict(zip(kept, last))
    for node in body.effects:
        make(node.op, *(found[operand] for operand in node.operands))
    return carries


def _split(loop: Op) -> ops.While | None:
    if not isinstance(loop, ops.While) or loop.condition.effects or not loop.body.effects:
        return None
    body, branches = loop.body, loop.body.effects
    if not all(map(_is_seldom_call, branches)):
        return None
    opening = Graph(body.parameters, [result for node in branches for result in node.results], branches)
    types = [parameter.type for parameter in body.parameters]
    kept_bytes = sum(operand.type.nbytes for node in branches for operand in node.operands)
    if not opening.results and kept_bytes <= MOST_KEPT_BYTES:
        return ops.While(loop.condition, trace(types, partial(_branches_last, loop)))
    if contains(opening, ops.While | ops.Scatter) or 2 * _work(opening) > _work(body):
        return None
    return ops.While(loop.condition, trace(types, partial(_branches_first, loop, opening)))


def split_quiet_loops(graph: Graph, suits_kernel: Callable[[Node], bool]) -> Graph:
    """A loop is split only if `suits_kernel` says so of the inner loop. Each node is copied exactly as it is."""

    def find(node: Node) -> ops.While | None:
        outer = _split(node.op)
        inner = outer and next(each for each in outer.body.nodes if isinstance(each.op, ops.While))
        return outer if inner and suits_kernel(inner) else None

    found = find_nodes(graph, find) if graph.effects else {}
    return replace_nodes(
        graph, found, lambda node, outer, new: make(outer, *new.of(node.operands)), lambda op, given: make(op, *given)
    )
