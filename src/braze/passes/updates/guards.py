"""Turns a choice between updated versions of one array into masks on the updates.

    select c, (scatter a, u, mask), a     =>      scatter a, u, (and mask, c)

`where` around an update makes this form, and so does `vmap` of a `cond` or a `while_loop` that updates an array.
"""

from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, make, rebuild
from braze.passes.patterns import function_of
from braze.passes.updates.versions import is_update, private_versions


def _choices(graph: Graph) -> dict[Value, Value]:
    """Maps each select between versions of one array, which nothing else reads, to that array."""
    bases: dict[Value, Value] = {}
    for choice in (value for node in graph.nodes for value in node.results if function_of(value) is Fn.SELECT):
        first, second = (private_versions(side, graph, bases)[-1] for side in choice.operands[1:])
        if first is second:
            bases[choice] = first
    return bases


def guard_updates(graph: Graph) -> Graph:
    bases = _choices(graph)
    if not bases:
        return graph
    new: dict[Value, Value] = {}

    def updated(array: Value, version: Value, guard: Value) -> Value:
        """Applies to `array` the updates that lead to `version`, at the elements where `guard` holds."""
        for step in reversed(private_versions(version, graph, bases)[:-1]):
            if step in bases:
                array = chosen(array, step, guard)
            elif is_update(step):
                assert isinstance(step.op, ops.Scatter)
                update, mask, *starts = (new[operand] for operand in step.operands[1:])
                (allowed,) = make(ops.Gather(step.op.map), guard, *starts)
                mask = build.apply(Fn.AND, mask, allowed)
                (array,) = make(step.op, movement.reshape(array, step.shape), update, mask, *starts)
        return array

    def chosen(array: Value, choice: Value, outer: Value | None) -> Value:
        condition, *sides = choice.operands
        for side, guard in zip(sides, (new[condition], build.apply(Fn.NOT, new[condition]))):
            guard = build.apply(Fn.AND, guard, movement.reshape(outer, guard.shape)) if outer else guard
            array = updated(array, side, guard)
        return array

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        new.update(zip(node.operands, operands))
        if not node.results or not (base := bases.get(choice := node.results[0])):
            return make(op, *operands)
        return [movement.reshape(chosen(new[base], choice, None), choice.shape)]

    return rebuild(graph, rule)
