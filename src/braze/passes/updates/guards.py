"""Turns a choice between updated versions of one array into masks on the updates.

    select c, (scatter a, u, mask), a     =>      scatter a, u, (and mask, c)

`where` around an update makes this form, and so does `vmap` of a `cond` or a `while_loop` that updates an array.
"""

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.passes.patterns import function_of, is_update
from braze.passes.replacement import replace_nodes
from braze.passes.updates.versions import private_versions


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

    def updated(array: Value, version: Value, guard: Value, new: Rebuilt) -> Value:
        """Applies to `array` the updates that lead to `version`, at the elements where `guard` holds."""
        for step in reversed(private_versions(version, graph, bases)[:-1]):
            if step in bases:
                array = chosen(array, step, guard, new)
            elif is_update(step):
                assert isinstance(step.op, ops.Scatter)
                update, mask, *starts = new.of(step.operands[1:])
                (allowed,) = make(ops.Gather(step.op.map), guard, *starts)
                mask = build.apply(Fn.AND, mask, allowed)
                (array,) = make(step.op, movement.reshape(array, step.shape), update, mask, *starts)
        return array

    def chosen(array: Value, choice: Value, outer: Value | None, new: Rebuilt) -> Value:
        condition, *sides = choice.operands
        for side, guard in zip(sides, (new[condition], build.apply(Fn.NOT, new[condition]))):
            guard = build.apply(Fn.AND, guard, movement.reshape(outer, guard.shape)) if outer else guard
            array = updated(array, side, guard, new)
        return array

    def guarded(_: Node, choice: Value, new: Rebuilt) -> list[Value]:
        return [movement.reshape(chosen(new[bases[choice]], choice, None, new), choice.shape)]

    return replace_nodes(graph, {choice.node: choice for choice in bases}, guarded)
