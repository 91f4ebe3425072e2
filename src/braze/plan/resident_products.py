"""Keeps a loop's products off the tensor cores and out of libraries, if the loop is then much quicker as one kernel.

A product of a few microseconds gains little there, and costs its loop a launch for every other step of the body. Only
a plan can tell, so the loop is lowered and planned on trial.
"""

import math
from collections.abc import Callable, Iterator

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Node, make, trace
from braze.passes.contractions.direct import leaves_ordinary_kernels
from braze.passes.library import LibraryOp
from braze.passes.products.library_calls import dimensions
from braze.passes.products.lower import lower_products
from braze.passes.replacement import replace_nodes
from braze.plan.planner import as_one_kernel, scheduler_for
from braze.runtime.target import Target

_MOST_MULTIPLICATIONS = 1 << 27
"""Ordinary kernels take ten launches' time for a product of this size."""


def _may_gain(loop: ops.While, target: Target) -> bool:
    """Whether products of moderate size may be all that keeps it from being one kernel."""
    nodes = [node for graph in loop.graphs for node in graph.all_nodes()]
    products = [node for node in nodes if isinstance(node.op, ops.Dot)]
    return (
        any(leaves_ordinary_kernels(node, target, in_loop=True) for node in products)
        and all(math.prod(dimensions(node)) <= _MOST_MULTIPLICATIONS for node in products)
        and not (loop.is_effectful or any(isinstance(node.op, LibraryOp) for node in nodes))
    )


def generate_resident_products(graph: Graph, target: Target, tuning: Tuning, finish: Callable[[Graph], Graph]) -> Graph:
    """`finish` runs the passes that come between this one and the planner."""
    if not (target.is_gpu and tuning.fuse) or tuning.tiled_products or tuning.loop_scope:
        return graph

    def generated(node: Node, outer: Graph) -> ops.Op | None:
        op = node.op.map_graphs(lambda inner: lower_products(inner, target, generate=True))
        trial = finish(trace(node.operands, lambda *operands: make(op, *operands)))
        unused = {result.index for result in node.results if not outer.users.get(result)}
        loops = [each for each in trial.nodes if isinstance(each.op, ops.While)]
        scheduler = scheduler_for(target, tuning)
        return op if len(loops) == 1 and as_one_kernel(loops[0], unused, scheduler, free_arithmetic=True) else None

    def outermost(graph: Graph) -> Iterator[tuple[Node, ops.Op]]:
        for node in graph.nodes:
            if isinstance(node.op, ops.While) and _may_gain(node.op, target) and (op := generated(node, graph)):
                yield node, op
            elif isinstance(node.op, ops.While | ops.Case):
                for inner in node.op.graphs:
                    yield from outermost(inner)

    return replace_nodes(graph, dict(outermost(graph)), lambda node, op, new: make(op, *new.of(node.operands)))
