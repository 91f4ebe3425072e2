"""Splits a loop that calls the host only in branches, so that the iterations between two calls can be one kernel.

Error checks and progress reports are such branches. They move to an outer loop, and the inner one stops when any fires.

    while more(c):                           while more(c):
        t = f(c) if p(c) else g(c)               t = f(c) if p(c) else g(c)
        c = step(c, t)                =>         do c = step(c, t); t = g(c)
                                                 while more(c) and not p(c)

That repeats the work which leads up to the branches, so it must be the lesser part. Otherwise the inner loop goes on
to the end of its iteration as if nothing had fired, and the branches and what depends on them then run again:

    while more(c):                           while more(c):
        k = step(c)                              do k = step(c); c = finish(g(k))
        c = finish(f(k) if p(k) else g(k))  =>   while more(c) and not p(k)
                                                 c = finish(f(k) if p(k) else g(k))
"""

from collections.abc import Callable, Sequence
from functools import partial

from braze.ir import build, ops
from braze.ir.callback import Callback
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, inline, make, trace
from braze.passes.effects.checks import MOST_KEPT_BYTES, fires
from braze.passes.patterns import is_overwrite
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
        is_quiet = build.apply(Fn.NOT, build.apply_in_turn(Fn.OR, firing))
        return [*carries, *others, build.apply(Fn.AND, *inline(loop.condition, [*carries, *invariants]), is_quiet)]

    results = build.while_loop(lambda *given: [given[flag]], body, *starts)
    return results[:count], results[count:flag]


def _quietly(graph: Graph, arguments: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Builds `graph` as if no branch called the host. Returns its results, and whether each would have."""
    firing: list[Value] = []

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if not op.is_effectful:
            return make(op, *operands)
        firing.append(fires(op, operands[0]))
        return inline(next(branch for branch in op.graphs if not branch.effects), operands[1:])

    return inline(graph, arguments, rule), firing


def _branches_first(loop: ops.While, opening: Graph, *operands: Value) -> Sequence[Value]:
    """`opening` is the part of the body that gives the results of the branches."""

    def iteration(given: Sequence[Value], known: Sequence[Value]) -> tuple[Sequence[Value], ...]:
        answers = dict(zip(opening.results, known))

        def answered(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            return [answers[result] for result in node.results] if op.is_effectful else make(op, *operands)

        carries = inline(loop.body, given, answered)
        return carries, *_quietly(opening, [*carries, *given[len(carries) :]])

    return _until_one_fires(loop, operands, inline(opening, operands), iteration)[0]


class _Closing:
    """The branches of a body, and all that depends on them."""

    def __init__(self, body: Graph) -> None:
        nodes = set(body.effects)
        self.overwritten: dict[Node, int] = {}
        """The scatters that can be made again on top of their own result, with the carry that this is."""
        for node in body.nodes:
            if late := [index for index, operand in enumerate(node.operands) if operand.node in nodes]:
                nodes.add(node)
                if is_overwrite(node) and late == [1] and body.users[node.results[0]] == [None]:
                    self.overwritten[node] = body.results.index(node.results[0])
        needed = [operand for node in nodes for operand in node.operands[node in self.overwritten :]]
        for value in needed:
            if isinstance(value.op, ops.View | ops.Iota | ops.Constant) and value.node not in nodes:
                nodes.add(value.node)
                needed += value.operands
        wanted = set(needed) - set(body.parameters[len(body.results) :])
        self.nodes = [node for node in body.nodes if node in nodes]
        self.kept = [value for node in body.nodes if node not in nodes for value in node.results if value in wanted]
        """What the nodes need of the rest of their iteration."""

    def can_wait(self) -> bool:
        """A loop might never end on the values that a check is there to stop."""
        inner = (each for node in self.nodes for graph in node.op.graphs for each in graph.all_nodes())
        loops = any(isinstance(node.op, ops.While) for node in (*self.nodes, *inner))
        return not loops and sum(value.type.nbytes for value in self.kept) <= MOST_KEPT_BYTES


def _branches_last(loop: ops.While, closing: _Closing, *operands: Value) -> Sequence[Value]:
    body, count = loop.body, len(loop.body.results)

    def iteration(given: Sequence[Value], _: Sequence[Value]) -> tuple[Sequence[Value], ...]:
        results, firing = _quietly(Graph(body.parameters, [*body.results, *closing.kept], body.effects), given)
        return results[:count], results[count:], firing

    carries, last = _until_one_fires(loop, operands, [build.undefined(each.type) for each in closing.kept], iteration)
    new = Rebuilt(zip([*closing.kept, *body.parameters[count:]], [*last, *operands[count:]]))
    for node in closing.nodes:
        bases = [carries[closing.overwritten[node]]] if node in closing.overwritten else []
        new.update(zip(node.results, make(node.op, *bases, *new.of(node.operands[len(bases) :]))))
    return [new[result] if result.node in closing.nodes else carry for result, carry in zip(body.results, carries)]


def _split(loop: Op) -> ops.While | None:
    if not isinstance(loop, ops.While) or loop.condition.effects or not loop.body.effects:
        return None
    body, branches = loop.body, loop.body.effects
    if not all(map(_is_seldom_call, branches)):
        return None
    opening = Graph(body.parameters, [result for node in branches for result in node.results], branches)
    closing = _Closing(body)
    can_open = not contains(opening, ops.While | ops.Scatter) and 2 * _work(opening) <= _work(body)
    if closing.can_wait() and not (can_open and opening.results):
        return ops.While(loop.condition, trace(body.parameters, partial(_branches_last, loop, closing)))
    return (
        ops.While(loop.condition, trace(body.parameters, partial(_branches_first, loop, opening))) if can_open else None
    )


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
