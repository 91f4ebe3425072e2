"""Computes a scanned operand row by row inside the loop, where that is cheap and saves storing it.

ys = mul xs, 2                      while (h; xs):
while (h; ys):              =>        next h = add h, (mul xs[i], 2)
  next h = add h, ys[i]
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, ops
from braze.ir.expr import Expr
from braze.ir.graph import Graph, Node, Op, Value, inline, make
from braze.ir.indexing import axis_variables
from braze.passes.counted_loops.loop import CountedLoop, chain_cost, extended_loop
from braze.passes.expansion.slices import private_producers, read_through
from braze.passes.patterns import as_view, number
from braze.runtime.target import SECTOR_BYTES

_CHEAP = 8
_COMPUTED = (ops.Elementwise, ops.Gather, ops.Iota, ops.View)


def _is_read_in_runs(value: Value) -> bool:
    """Whether reading a view in place fetches no more memory than reading a copy of it would."""
    if not isinstance(value.op, ops.View):
        return True
    position = value.op.map.position
    minor = [variable for variable in axis_variables(value.shape) if variable.extent > 1][-1]
    return (
        position.is_affine and position.coefficient(minor) == 1 and minor.extent * value.dtype.itemsize >= SECTOR_BYTES
    )


def _recipe(value: Value, outer: Graph, passed: set[Value]) -> tuple[list[Value], list[Value]] | None:
    """Returns the steps that make `value` and the stored tensors that they read, if those are no larger than it."""
    steps = [step for step in private_producers([value], outer) if not isinstance(step.op, ops.View)]
    if any(step is not value and step not in {o for s in steps for o in s.operands} for step in steps):
        return None
    read = [o for step in steps for o in step.operands if o not in steps and number(o) is None] if steps else [value]
    new_bytes = sum(leaf.type.nbytes for leaf in set(read) if as_view(leaf)[0] not in passed)
    sources = [as_view(leaf)[0] for leaf in read]
    stored = all(source in passed or not isinstance(source.op, _COMPUTED) for source in sources)
    cheap = sum(chain_cost(step.node) for step in steps) <= _CHEAP and new_bytes <= value.type.nbytes
    return (steps, sources) if stored and cheap and all(map(_is_read_in_runs, read)) else None


def read_in_place(loop: CountedLoop, outer: Graph) -> Sequence[Value] | None:
    """`outer` is the graph that holds the loop."""
    count, users, condition = len(loop.carries), loop.op.body.users, loop.op.condition
    scanned: dict[Node, Value] = {}
    for index, (parameter, value) in enumerate(zip(loop.invariants, loop.operands[count:]), count):
        if len(users[parameter]) == 1 and (reader := users[parameter][0]) and isinstance(reader.op, ops.Gather):
            once = reader.operands[0] is parameter and reader.results[0].type.size * loop.iterations <= value.type.size
            private = len(outer.users[value]) == 1 and not condition.users[condition.parameters[index]]
            if (
                once
                and isinstance(value.op, ops.Elementwise | ops.View)
                and (private or value is not as_view(value)[0])
            ):
                scanned[reader] = value

    views = {as_view(value)[0] for value in scanned.values() if isinstance(value.op, ops.View)}
    passed = set(loop.operands[count:]) - set(scanned.values()) | {v for v in views if not isinstance(v.op, _COMPUTED)}
    initial = set(loop.operands[:count])  # reading one of these throughout would cost the loop a copy of it
    recipes = {reader: _recipe(value, outer, passed) for reader, value in scanned.items()}
    chosen = {reader: recipe for reader, recipe in recipes.items() if recipe and initial.isdisjoint(recipe[1])}
    if not chosen:
        return None
    sources = list(dict.fromkeys(source for _, read in chosen.values() for source in read))

    def body(parameters: Sequence[Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value]:
        inside = dict(zip(sources, given))

        def rule(old: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            if old not in chosen:
                return build.remake(op, operands)
            assert isinstance(op, ops.Gather)
            index_map = op.map

            def read(value: Value, position: Expr) -> Value:
                if (fill := build.uniform_value(value)) is not None:
                    return build.full(index_map.shape, fill)
                if isinstance(view := value.op, ops.View):
                    value, position = value.operands[0], view.map.at(position)
                return make(ops.Gather(replace(index_map, position=position)), inside[value], *operands[1:])[0]

            return [read_through(scanned[old], index_map.position, chosen[old][0], read)]

        return inline(loop.op.body, parameters, rule)

    return extended_loop(loop.op, loop.operands, [], sources, body)
