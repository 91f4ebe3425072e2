"""Guesses a tree's combiner and operands, by following its pairings from the deepest level to the top.

Deep levels pair distinct computed tensors, so the combiner is read there. At the top, operands may be
repeated, constant, reversed or views of one array, and it is only matched.
"""

from collections.abc import Iterator
from dataclasses import replace

from braze.ir import build, ops
from braze.ir.expr import ZERO
from braze.ir.functions import COMMUTATIVE
from braze.ir.graph import Value
from braze.ir.indexing import axes, axis_variables
from braze.ir.types import Shape
from braze.passes.patterns import as_view, function_of
from braze.passes.scan_trees.combiner import Combiner, Leaf, can_spread
from braze.passes.scan_trees.tree import Level, level_of

_MOST_NODES = 256
_MOST_STEPS = 50_000

Elements = dict[int, Value]
"""What one level scans, by operand."""


def guesses(prefixes: Value, top: Level) -> Iterator[tuple[Combiner, list[Value]]]:
    """Combiners with their operands, of which the first is the one that has these `prefixes`."""
    levels, length = [top], prefixes.shape[top.axis]
    while (deeper := level_of(levels[-1].odd_prefixes)) and deeper.axis == top.axis:
        levels.append(deeper)
    combiner = Combiner(top.axis, [prefixes.type])
    shapes = [combiner.resized(prefixes.shape, length >> depth) for depth in range(len(levels))]
    if len(levels) < 2 or any(level.elements.shape != shape for level, shape in zip(levels[1:], shapes[1:])):
        return
    steps = iter(range(_MOST_STEPS))

    def ascend(combiner: Combiner, pairs: Elements, depth: int) -> Iterator[tuple[Combiner, list[Value]]]:
        """Guesses the levels above `depth`, from the `pairs` of the elements there."""
        known = {0: levels[depth].elements} if depth else {}
        for elements in _matches(combiner, pairs, known, length >> depth, steps):
            extended = _extended(combiner, pairs, elements, length >> depth)
            if extended and depth:
                yield from ascend(extended, elements, depth - 1)
            elif extended and len(elements) == len(extended.results) == len(extended.types):
                yield extended, [elements[operand] for operand in range(len(elements))]

    yield from ascend(combiner, {0: levels[-1].elements}, len(levels) - 2)


def _matches(
    combiner: Combiner, pairs: Elements, known: Elements, length: int, steps: Iterator[int]
) -> Iterator[Elements]:
    """Each way in which the known results of the combiner give `pairs`. There are several as operands commute."""
    wanted = [(combiner.results[operand], value) for operand, value in pairs.items() if operand in combiner.results]
    states: list[tuple[list[tuple[Value, Value]], dict[Value, Value], Elements]] = [(wanted, {}, known)]
    while states and next(steps, None) is not None:
        pending, seen, elements = states.pop()
        if not pending:
            yield dict(elements)
            continue
        (pattern, value), *rest = pending
        if leaf := combiner.leaves.get(pattern):
            shape = combiner.resized(combiner.types[leaf.operand].shape, length)
            whole = unsliced(value, shape, combiner.axis, leaf.side) if value.dtype == pattern.dtype else None
            if whole and elements.get(leaf.operand, whole) is whole:
                states.append((rest, seen, elements | {leaf.operand: whole}))
        elif pattern in seen:
            if seen[pattern] is value:
                states.append((rest, seen, elements))
        elif pattern.op == value.op or type(pattern.op) is type(value.op) is ops.View:
            orders = [value.operands[::-1], value.operands] if function_of(value) in COMMUTATIVE else [value.operands]
            for operands in dict.fromkeys(orders):
                states.append(([*zip(pattern.operands, operands), *rest], seen | {pattern: value}, elements))


def _extended(combiner: Combiner, pairs: Elements, elements: Elements, length: int) -> Combiner | None:
    """The combiner with a result for each of `pairs`. `elements` gains the operands that the new results read."""
    axis, types, leaves = combiner.axis, list(combiner.types), dict(combiner.leaves)
    results = {operand: value for operand, value in pairs.items() if operand not in combiner.results}
    reached = list(results.values())
    for value in reached:
        if len(reached) > _MOST_NODES:
            return None
        if _is_inside(value, axis):
            reached += [operand for operand in dict.fromkeys(value.operands) if operand not in reached]
            continue
        shape = combiner.resized(value.shape, length)
        source = as_view(value)[0]
        if can_spread(source.shape, shape) and source.shape[axis : axis + 1] == (length,):
            shape = source.shape
        sides = ((side, unsliced(value, shape, axis, side)) for side in (0, 1))
        side, whole = next(((side, whole) for side, whole in sides if whole), (0, None))
        if whole is None:
            return None
        operand = next((operand for operand, known in elements.items() if known is whole), len(types))
        if operand == len(types):
            types.append(whole.type)
            elements[operand] = whole
        leaves[value] = Leaf(operand, side)
    return replace(combiner, types=types, results={**combiner.results, **results}, leaves=leaves)


def _is_inside(value: Value, axis: int) -> bool:
    """Whether `value` is a step of the combiner rather than a slice that it is applied to."""
    if isinstance(value.op, ops.View):
        (source,) = value.operands
        same_length = source.shape[axis : axis + 1] == value.shape[axis : axis + 1]
        return can_spread(source.shape, value.shape) and (same_length or not source.shape)
    return isinstance(value.op, ops.Elementwise) or (isinstance(value.op, ops.Constant) and not value.shape)


def unsliced(half: Value, shape: Shape, axis: int, side: int) -> Value | None:
    """The tensor of `shape` whose elements at even (side 0) or odd (side 1) places `half` holds."""
    if not isinstance(half.op, ops.View | ops.Iota) or not axis < len(shape) <= len(half.shape):
        return None
    variables, position = axis_variables(half.shape), half.op.map.position
    stride = position.stride(variables[axis])
    if stride is None or stride % 2:
        return None
    point = axes(shape)
    others = dict.fromkeys(variables, ZERO) | dict(zip(variables, point)) | {variables[axis]: ZERO}
    position = position.substitute(others) + (point[axis] - side) * (stride // 2)
    if isinstance(half.op, ops.Iota):
        return build.iota(shape, position, half.dtype)
    (source,) = half.operands
    return build.view_at(source, shape, position) if position.low >= 0 and position.high < source.type.size else None
