"""Replaces the ends of a chain by passes over its product, where those take less time than storing it."""

from collections.abc import Iterable, Sequence

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.passes.library_products import claim_product
from braze.passes.patterns import as_view
from braze.passes.products import goes_to_library, loop_bodies
from braze.passes.replacement import contains, replace_nodes
from braze.plan.chains.chain import Chain, End, find_chain
from braze.plan.chains.model import best_tiling, stored_time
from braze.plan.chains.passes import Pass, Totals
from braze.plan.chains.scalars import ChainMap
from braze.plan.chains.softmax import find_softmax
from braze.plan.fusion.recompute import INLINABLE
from braze.runtime.target import Target

_MOST_ADVANCED = 1024
_ADVANCEABLE = (*INLINABLE, ops.Constant, ops.Concatenate)


_Chosen = dict[Node, tuple[Pass, End]]
"""The nodes whose results passes give."""


def lower_chains(graph: Graph, target: Target, tuning: Tuning, *, rewrites: bool) -> Graph:
    """`rewrites` allows a softmax to be taken online."""
    if not (target.is_gpu and tuning.fuse and contains(graph, ops.Dot)):
        return graph
    looped, chosen = loop_bodies(graph), _Chosen()
    for each in {id(each): each for each in graph.all_graphs()}.values():
        taken: set[Node] = set()
        for node in each.nodes:
            if not isinstance(node.op, ops.Dot) or node in taken:
                continue
            # A product that kernels compute anyway is not stored either.
            wanted = goes_to_library(node, target, in_loop=id(each) in looped) or not tuning.chain_advantage
            chain = find_chain(node, each, target) if wanted else None
            if chain and taken.isdisjoint(chain.nodes) and (ends := _choose(chain, each, target, tuning, rewrites)):
                chosen.update(ends)
                taken.update(chain.nodes)
    built: dict[Pass, Totals] = {}

    def from_pass(node: Node, found: tuple[Pass, End], new: Rebuilt) -> Sequence[Value]:
        """The products and their maps are copied like the rest, but are left without a use."""
        over, end = found
        if over not in built:
            for early in _made_after(node, over.needs) or ():
                new[early.results[0]] = make(early.op, *new.of(early.operands))[0]
            built[over] = over.build(new)
        return over.finish(end, built[over], new)

    return replace_nodes(graph, chosen, from_pass, lambda op, operands: make(op, *operands))


def _choose(chain: Chain, graph: Graph, target: Target, tuning: Tuning, rewrites: bool) -> _Chosen:
    """The pass for each end, or nothing if those do not pay."""
    epilogue = claim_product(chain.product, graph, target, rewrites=rewrites).epilogue.result
    absorbed = all(epilogue in (end.member, as_view(end.member)[0]) and not end.is_reduction for end in chain.ends)
    if absorbed and all(end.is_stored for end in chain.ends):
        return {}
    function = ChainMap(chain, find_softmax(chain) if rewrites else None)
    passes = [Pass(chain, function, ends) for ends in _group_ends(chain, function)]
    chosen, time = _Chosen(), 0.0
    for each in passes:
        if not (best := best_tiling(each.work, target, tuning)):
            return {}
        chosen.update({node: (each, end) for node, end in each.settle(best[1], graph).items()})
        time += best[0]
    stored = stored_time([each.work for each in passes], epilogue.type.nbytes, absorbed, target, tuning)
    return chosen if time * tuning.chain_advantage <= stored else {}


def _group_ends(chain: Chain, function: ChainMap) -> list[list[End]]:
    """Ends share a pass if they go along the same columns, and what the later need can be had before the first."""
    groups: list[list[End]] = []
    for end in chain.ends:
        needs = Pass(chain, function, [end]).needs
        for group in reversed(groups):
            if chain.frame(group[0]) == chain.frame(end) and _made_after(group[0].node, needs) is not None:
                group.append(end)
                break
        else:
            groups.append([end])
    return groups


def _made_after(first: Node, values: Iterable[Value]) -> list[Node] | None:
    """The nodes from `first` on that the values depend on, in order, if they can be made earlier."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node.serial >= first.serial and node not in found:
            if node is first or not isinstance(node.op, _ADVANCEABLE) or len(found) > _MOST_ADVANCED:
                return None
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.serial)
