"""`replace_nodes` builds again only the graphs that hold a found node."""

import numpy as np
from graphs import numbers, traced

from braze.ir import build, ops
from braze.ir.evaluate import evaluate
from braze.ir.functions import Fn
from braze.passes.patterns import function_of
from braze.passes.replacement import find_nodes, replace_nodes


def repeated(fn, x):
    return build.counted_loop(3, lambda _, x: [build.apply(fn, x)], x)


def without_negations(graph):
    found = find_nodes(graph, lambda node: function_of(node.results[0]) is Fn.NEG)
    return replace_nodes(graph, found, lambda node, _, new: new.of(node.operands))


def test_a_node_in_a_loop_is_replaced_and_the_other_loop_keeps_its_graphs():
    x = numbers(8)
    graph = traced(lambda x: [*repeated(Fn.NEG, x), *repeated(Fn.ABS, x)], x)
    replaced = without_negations(graph)
    np.testing.assert_array_equal(evaluate(replaced, [x]), [x, abs(x)])
    old, new = ([node.op for node in each.nodes if isinstance(node.op, ops.While)] for each in (graph, replaced))
    assert [before.body is after.body for before, after in zip(old, new)] == [False, True]
    assert without_negations(replaced) is replaced
