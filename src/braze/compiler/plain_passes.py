"""What a pass is, and the few that a plain graph needs: one of only maps and reductions.

Eager operations are such graphs, and cannot spare the time to run the other passes, or even to import them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from braze import passes
from braze.compiler.options import Options, verifies
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Parameter
from braze.ir.verify import verify
from braze.passes.memory_budget import MemoryBudget
from braze.passes.reductions.online_sums import sum_pairs_online
from braze.passes.reductions.variance import one_pass_variance
from braze.runtime.target import Target

_PLAIN_OPS = frozenset({Parameter, ops.Constant, ops.Iota, ops.Elementwise, ops.View, ops.Gather, ops.Reduce})


class Setting(NamedTuple):
    """All that a pass may know besides its graph."""

    target: Target
    options: Options
    budget: MemoryBudget
    """Rewrites that store more than the program does draw on this."""

    @property
    def tuning(self) -> Tuning:
        return self.options.tuning

    @property
    def rewrites(self) -> bool:
        return self.options.algorithm_rewrites

    @property
    def generate(self) -> bool | None:
        return self.options.generate_products


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, Setting], Graph]
    rounds_differently: bool = False
    """Whether it is an algorithm rewrite, which users can turn off."""


def _one_pass_variance(graph: Graph, s: Setting) -> Graph:
    return one_pass_variance(graph, s.budget, has_clusters=s.target.cluster_blocks > 1, widens=not s.target.is_gpu)


SIMPLIFY = Pass("simplify", lambda g, s: passes.simplify(g, s.budget))
VARIANCE = Pass("variance", _one_pass_variance, rounds_differently=True)
EXPAND = Pass("expand", lambda g, s: passes.expand(g))
ONLINE_SUMS = Pass("online-sums", lambda g, s: sum_pairs_online(g, s.budget), rounds_differently=True)
PRECISION = Pass("precision", lambda g, s: passes.precision(g))
PLAIN_PASSES = (SIMPLIFY, VARIANCE, EXPAND, ONLINE_SUMS, PRECISION)


def is_plain(graph: Graph) -> bool:
    return _PLAIN_OPS.issuperset([type(node.op) for node in graph.nodes])


def graphs_after(chosen: Sequence[Pass], graph: Graph, setting: Setting) -> Iterator[tuple[str, Graph]]:
    """Runs those of the `chosen` passes that the setting allows, and yields the name and the result of each."""
    checks = verifies()
    for each in chosen:
        if setting.rewrites or not each.rounds_differently:
            before, graph = graph, each.run(graph, setting)
            if checks and graph is not before:
                verify(graph)
            yield each.name, graph
