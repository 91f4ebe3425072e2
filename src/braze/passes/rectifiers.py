"""Takes the mask of a ReLU's gradient from its result, so that its operand need not be kept until then.

    %2 = max %1, 0                     %2 = max %1, 0
    %3 = lt 0, %1             =>       %3 = lt 0, %2

The two masks are equal, for NaN too. The result is kept in any case, for the gradient of the next layer's weights.
"""

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.passes.patterns import function_of, is_broadcast, number, without_reshape
from braze.passes.replacement import find_with_users, replace_nodes

_SMALLEST, _MOST_STEPS = 1 << 16, 16


def _is_recomputed_freely(value: Value, graph: Graph) -> bool:
    """Whether it is elementwise work on one array that has other uses, as after a normalisation. Its gradient then
    reads that array anyway.
    """
    cone, sources = [value], set[Value]()
    for each in cone:
        if len(cone) < _MOST_STEPS and (isinstance(each.op, ops.Elementwise) or without_reshape(each) is not each):
            cone += [operand for operand in each.operands if operand not in cone and not is_broadcast(operand)]
        else:
            sources.add(each)
    inside = {each.node for each in cone}
    return len(sources) == 1 and any(user not in inside for each in cone[1:] for user in graph.users[each])


def _rectifier(mask: Node, graph: Graph) -> Node | None:
    """The ReLU of what a node compares with zero."""
    if type(mask.op) is not ops.Elementwise or mask.op.fn is not Fn.LT or number(mask.operands[0]) != 0:
        return None
    operand = mask.operands[1]
    maxima = (user for user in graph.users[operand] if user and user.results and function_of(user.results[0]) is Fn.MAX)
    found = next((user for user in maxima if set(user.operands) == set(mask.operands)), None)
    return found if found and operand.type.size >= _SMALLEST and not _is_recomputed_freely(operand, graph) else None


def mask_by_results(graph: Graph) -> Graph:

    def from_result(mask: Node, rectifier: Node, new: Rebuilt) -> list[Value]:
        return [build.apply(Fn.LT, new[mask.operands[0]], *make(rectifier.op, *new.of(rectifier.operands)))]

    return replace_nodes(graph, find_with_users(graph, _rectifier), from_result)
