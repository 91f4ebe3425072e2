"""Chooses the scans and sorts that get kernels of their own. `passes.expand` decomposes the others.

y = scan add, x[3, 1000000]     =>      totals = scantiles (tiletotals x); y = scantiles x, totals
"""

from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Value, rebuild
from braze.passes.patterns import used_range
from braze.passes.replacement import contains
from braze.passes.rows.host_scans import scan_by_walking, suits_walking
from braze.passes.rows.keys import find_order
from braze.passes.rows.scans import scan_by_tiles
from braze.passes.rows.selection import select_end
from braze.passes.rows.sorts import MOST_KEYS, sort_whole
from braze.plan.fusion.partition import is_call
from braze.runtime.target import Target

_LONGEST_SORT = 1 << 31  # places are int32


def lower_rows(graph: Graph, target: Target, tuning: Tuning, *, in_loop: bool = False) -> Graph:
    """`in_loop` says that a loop around `graph` may become one kernel."""
    kinds = ops.Scan, ops.Sort
    if not contains(graph, kinds):
        return graph

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.While | ops.Case):
            looped = _may_be_one_kernel(op) if isinstance(op, ops.While) else in_loop
            op = op.map_graphs(lambda inner: lower_rows(inner, target, tuning, in_loop=looped))
        elif isinstance(op, ops.Scan) and not target.is_gpu:
            if suits_walking(op, operands[0], tuning):
                return scan_by_walking(op, operands)
        elif isinstance(op, kinds) and _deserves_kernel(op, operands[0], tuning, in_loop):
            used = [result.index for result in node.results if graph.users[result]]
            if isinstance(op, ops.Scan):
                prefixes = dict(zip(used, scan_by_tiles(op, operands, used, target, tuning)))
                return [prefixes.get(index, operand) for index, operand in enumerate(operands)]
            order = find_order(op.less, operands)
            if 0 < len(order.keys) <= MOST_KEYS:
                wanted = list(dict.fromkeys(operands[index] for index in used))
                selected = select_end(op, order, wanted, used_range(node, op.axis, graph), target, tuning)
                if results := selected or sort_whole(op, operands, order, wanted, target, tuning):
                    replaced = dict(zip(wanted, results))
                    return [replaced.get(operand, operand) for operand in operands]
        return build.remake(op, operands)

    return rebuild(graph, rule)


def _may_be_one_kernel(loop: ops.While) -> bool:
    calls = (node.op for graph in loop.graphs for node in graph.all_nodes() if is_call(node))
    return all(isinstance(op, ops.While | ops.Case | ops.Barrier | ops.Scan | ops.Sort) for op in calls)


def _deserves_kernel(op: ops.Scan | ops.Sort, operand: Value, tuning: Tuning, in_loop: bool) -> bool:
    """A short scan fuses with its neighbours once decomposed. In a loop's kernel a stage needs whole blocks."""
    length, size = operand.shape[op.axis], operand.type.size
    if isinstance(op, ops.Sort) and length >= _LONGEST_SORT:
        return False
    if in_loop:
        return size > 0 and length > tuning.longest_looped_row
    return size > 0 and length > (tuning.longest_fused_scan if isinstance(op, ops.Scan) else 1)
