"""Replaces the ends of each family by sweeps, where that is quicker than storing its products.

    %3 = dot %q, %k                       %m, %l, %o = sweep %q, %k, %v
    %m = reduce max %3
    %5 = exp (%3 - %m)             =>
    %l = reduce add %5
    %7 = dot (%5 / %l), %v                %7 = %o * (exp (pivot - %m) / %l)

Ends share a sweep if they have one frame and neither needs the other. The rest get sweeps of their own, which compute
the transients again. So the gradient of attention takes three: for each row's mean, for the queries, and for both the
keys and the values.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.dependencies import Dependencies
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make
from braze.passes.contractions.build_sweep import Swept, build_sweep, results_of
from braze.passes.contractions.exposure import expose
from braze.passes.contractions.families import End, Family, find_family, is_shallow
from braze.passes.contractions.frames import Frame
from braze.passes.contractions.magnitudes import caches_of
from braze.passes.contractions.profit import Group, first_groups
from braze.passes.patterns import is_broadcast
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.target import Target

_SMALLEST, _SMALLEST_IN_LOOP = 1 << 19, 1 << 21
"""Below so many elements, ordinary kernels are as quick, and leave a loop free to become one kernel."""


_MANY = 16
"""The iterations that repay one pass over a cache, which finds the bound on its elements."""


def _size(product: Node) -> int:
    """The scores of a decoding step are few beside the keys that it reads."""
    read = (operand.type.size // 8 for operand in product.operands if not is_broadcast(operand))
    return max([product.results[0].type.size, *read])


def _grouped(graph: Graph, openers: Mapping[Node, tuple[End, Group]], target: Target) -> dict[Node, Group]:
    dependencies, groups, effects = Dependencies[Hashable](), dict[Node, Group](), list[Node]()
    opened: dict[tuple[Family, Frame], list[Group]] = {}

    def joins(end: End, own: Group, group: Group) -> bool:
        softmax = group.softmax or own.softmax
        together = replace(group, softmax=softmax, ends=[*group.ends, end])
        if softmax and not {*softmax.weights, *softmax.unchanged}.issuperset(together.ends):
            return False
        if together.clocks(target) > group.clocks(target) + own.clocks(target):
            return False
        dependencies.add(together, [value.node for value in replace(together, ends=[end]).needs()])
        if fits := dependencies.can_merge(together, group):
            dependencies.merge(together, group, group)
            group.softmax, group.ends = softmax, together.ends
        return fits

    for node in graph.nodes:
        before: list[Hashable] = [operand.node for operand in node.operands]
        if node in openers:
            end, own = openers[node]
            others = opened.setdefault((own.family, own.frame), [])
            if not (group := next((each for each in others if joins(end, own, each)), None)):
                others.append(group := own)
                dependencies.add(own, [value.node for value in own.needs()])
            groups[node], before = group, [group, *(value.node for value in replace(own, softmax=None).needs())]
        elif node in graph.effects:
            before, effects = before + effects[-1:], [node]
        dependencies.add(node, before)
    return groups


def _in_order(graph: Graph, groups: Mapping[Node, Group]) -> Graph:
    """The same graph, but that what a sweep needs comes before its first end."""
    effects, placed = dict(zip(graph.effects[1:], graph.effects)), dict[Node, None]()
    needs = {group: [value.node for value in group.needs()] for group in set(groups.values())}
    pending = graph.nodes[::-1]
    while pending:
        node = pending[-1]
        earlier = [*(each.node for each in node.operands), *needs.get(groups.get(node), ()), effects.get(node)]  # type: ignore[arg-type]
        if missing := [each for each in earlier if each and each not in placed]:
            pending += sorted(set(missing), key=lambda each: -each.serial)
        else:
            placed.setdefault(pending.pop())
    return graph.in_order(list(placed))


def sweep_products(
    graph: Graph, target: Target, tuning: Tuning, *, rewrites: bool, in_loop: bool = False, is_repeated: bool = False
) -> Graph:
    """`rewrites` allows a softmax to be taken online. `is_repeated` is for the body of a loop of many iterations."""
    is_allowed = target.has_asynchronous_copies and tuning.fuse and tuning.tiled_products is not False
    if not (is_allowed and contains(graph, ops.Dot)):
        return graph
    smallest = 0 if tuning.tiled_products else _SMALLEST_IN_LOOP if in_loop else _SMALLEST

    def candidates() -> list[Node]:
        shallow = (node for node in graph.nodes if is_shallow(node, target))
        return [node for node in shallow if _size(node) >= smallest]

    graph = expose(graph, {node.results[0] for node in candidates()}, rewrites=rewrites)
    caches = caches_of(graph) if is_repeated else set()
    taken, openers = set[Node](), dict[Node, tuple[End, Group]]()
    for node in candidates():
        family = None if node in taken else find_family(node, graph, target, taken, caches)
        nodes = family.members | {end.node for end in family.ends} if family else set()
        if family and taken.isdisjoint(nodes) and (found := first_groups(family, target, tuning, rewrites)):
            openers |= {end.node: (end, group) for end, group in found.items()}
            taken |= nodes
    groups = _grouped(graph, openers, target) if openers else {}
    new, swept = Rebuilt(), dict[Group, Swept]()

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        """The members are copied like the rest, but are left without a use."""
        if not (group := groups.get(node)):
            return make(op, *operands)
        if group not in swept:
            swept[group] = build_sweep(group, new)
        return results_of(group, openers[node][0], swept[group], new)

    loops = (node.op for node in graph.nodes if isinstance(node.op, ops.While))
    repeated = {id(op.body) for op in loops if op.trip_count is None or op.trip_count >= _MANY or tuning.tiled_products}

    def again(inner: Graph, in_loop: bool) -> Graph:
        is_repeated = id(inner) in repeated
        return sweep_products(inner, target, tuning, rewrites=rewrites, in_loop=in_loop, is_repeated=is_repeated)

    ordered = _in_order(graph, groups) if groups else graph
    return rebuild_with_inner(ordered, rule if groups else None, again, in_loop, new)
