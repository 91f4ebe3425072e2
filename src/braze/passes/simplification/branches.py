"""Simplifies a Case: a known branch is inlined, and the others take and return only what is needed."""

from collections.abc import Sequence

from braze.ir import ops
from braze.ir.graph import Graph, Value, make, trace
from braze.passes.patterns import Rewriter
from braze.passes.simplification.arguments import receive, to_pass, with_parameters, with_results


def simplify_case(op: ops.Case, operands: Sequence[Value], used: Sequence[int], rewriter: Rewriter) -> dict[int, Value]:
    """The results with the indices `used`."""
    index, *arguments = operands
    branches = [with_results(branch, [branch.results[result] for result in used]) for branch in op.branches]
    low, high = rewriter.ranges[index]
    if high < 0 or low >= len(branches) - 1 or len(branches) == 1:
        return dict(zip(used, rewriter.inline(branches[-1], arguments)))
    if low == high:
        return dict(zip(used, rewriter.inline(branches[low], arguments)))

    passed = to_pass(arguments)

    def specialised(branch: Graph) -> Graph:
        return trace(passed, lambda *inside: rewriter.inline(branch, receive(arguments, passed, inside, rewriter)))

    branches = [specialised(branch) for branch in branches]
    results: dict[int, Value] = {}
    for place, result in enumerate(used):
        first = branches[0].results[place]
        if first in branches[0].parameters and all(branch.results[place].op == first.op for branch in branches):
            results[result] = passed[branches[0].parameters.index(first)]
    varying = [place for place, result in enumerate(used) if result not in results]
    branches = [with_results(branch, [branch.results[place] for place in varying]) for branch in branches]
    read = [i for i in range(len(passed)) if any(branch.parameters[i] in branch.users for branch in branches)]
    case = ops.Case(tuple(with_parameters(branch, read) for branch in branches))
    return results | dict(zip([used[place] for place in varying], make(case, index, *[passed[i] for i in read])))
