"""Double buffering: a loop with no known count is unrolled by two, if its body would end by copying large carries back.

    while go(a): a = f(a)      =>      while go(a): b = f(a); if go(b): a = f(b) else: a = b

The second iteration writes where the first one read, so only a loop that ends after an odd number makes the copy.
"""

from braze.cost.tuning import Tuning
from braze.ir import build, ops
from braze.ir.graph import Graph, Value, inline, make, trace
from braze.ir.types import I32
from braze.plan.fusion.partition import storage
from braze.plan.memory.buffers import alternating_carries, may_double
from braze.plan.steps import Plan


class SecondIteration(ops.Case):
    """Its first branch runs at most once, so only the other decides what is updated in place."""


def pays_to_double(op: ops.While, body: Plan, tuning: Tuning) -> bool:
    if type(op) is not ops.While or op.trip_count is not None or op.is_effectful or not may_double(body):
        return False
    copied = sum(op.body.results[index].type.nbytes for index in alternating_carries(body, in_kernel=False))
    return copied > tuning.most_copied_carries


def _spent_carries(body: Graph) -> dict[Value, Value]:
    """The last form of each carry that is updated in place and then dropped, with that carry."""
    origins = {carry: carry for carry in body.parameters[: len(body.results)]}
    for node in body.nodes:
        if isinstance(node.op, ops.Scatter):
            for old, new in zip(map(storage, node.operands), node.results):
                if old in origins:
                    origins[new] = origins.pop(old)
    kept = set(map(storage, body.results))
    return {
        last: carry
        for last, carry in origins.items()
        if last is not carry and last not in kept and last.type == carry.type
    }


def unroll_by_two(op: ops.While) -> Graph:
    count = len(op.body.results)
    spent = _spent_carries(op.body)  # a branch may update only what it returns
    stays = Graph(op.body.parameters, [*op.body.parameters[:count], *spent.values()])
    branch = SecondIteration((stays, Graph(op.body.parameters, [*op.body.results, *spent])))

    def body(*operands: Value) -> tuple[Value, ...]:
        between = [*inline(op.body, operands), *operands[count:]]
        (goes_on,) = inline(op.condition, between)
        return make(branch, build.convert(goes_on, I32), *between)[:count]

    return trace(op.body.parameters, body)
