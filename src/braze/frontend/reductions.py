"""Reductions. StableHLO requires neither that initial values be identities, nor that combiners commute."""

from collections.abc import Callable, Sequence
from functools import partial

from braze.frontend.extremes import commuting_form
from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Item, Tensor, unflatten
from braze.frontend.scalar_functions import (
    Function,
    are_alike,
    exchanged,
    independent_combiners,
    promoted,
    scalar_region,
)
from braze.ir import build, movement, ops
from braze.ir.graph import Value, make

Fold = Callable[[Function, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Builds the results from a combiner, its inputs and its identities."""

_LONGEST_RUN = 16
_KNOWN_COMBINERS: dict[object, Function] = {}


def fold_from(combiner: Function, inputs: Sequence[Value], initial: Sequence[Value], fold: Fold) -> list[Value]:
    """Where the true identity is known, fold with that, and let the initial value in exactly once."""
    results: list[Value] = []
    for group, function in independent_combiners(combiner):
        if (fn := function.fn) is None:
            results += fold(function, inputs[group], initial[group])
            continue
        (first,) = initial[group]
        identity = build.identity(fn, first.dtype)
        (result,) = fold(function, inputs[group], [build.constant(identity)])
        results.append(result if build.uniform_value(first) == identity else build.apply(fn, first, result))
    return results


def fold_operands(op: Instruction, combiner: Function, operands: Sequence[Tensor], fold: Fold) -> list[Item]:
    """For an operation that takes inputs, then initial values."""
    count = len(op.types)
    inputs, initial = promoted(op, operands[:count]), promoted(op, operands[count:])
    return unflatten(op.types, fold_from(combiner, inputs, initial, fold))


def reduce_axes(
    combiner: Function, inputs: Sequence[Value], identities: Sequence[Value], axes: Sequence[int]
) -> Sequence[Value]:
    if not axes:
        return inputs if combiner.fn else combine_once(combiner, identities, inputs)
    kept = [axis for axis in range(len(inputs[0].shape)) if axis not in axes]
    shape = tuple(inputs[0].shape[axis] for axis in kept)
    if not inputs[0].type.size:
        return [build.full(shape, identity) for identity in identities]
    if combiner.is_plain and (combiner.commutes or are_alike(combiner.graph, exchanged(combiner.graph))):
        return make(ops.Reduce(tuple(sorted(axes)), combiner.graph), *inputs, *identities)
    rows = [movement.group_axes(value, *([axis] for axis in kept), sorted(axes)) for value in inputs]
    totals = [movement.reshape(total, shape) for total in _combine_in_order(combiner, rows, identities)]
    return combine_once(combiner, identities, totals)


def _combine_in_order(combiner: Function, rows: Sequence[Value], identities: Sequence[Value]) -> Sequence[Value]:
    """Shorten the last axis to one element by combining runs of neighbours, since a Reduce may take any order."""
    last = len(rows[0].shape) - 1
    while (length := rows[0].shape[last]) > 1:
        run = length if length <= _LONGEST_RUN else _LONGEST_RUN // 2
        padding = [(0, 0, 0)] * last + [(0, -length % run, 0)]
        padded = [movement.pad(row, identity, padding) for row, identity in zip(rows, identities)]
        places = range(padded[0].shape[last])
        rows, *later = ([movement.slice_axis(row, last, places[at::run]) for row in padded] for at in range(run))
        for elements in later:
            rows = combiner.map([*rows, *elements])
    return rows


def combine_once(combiner: Function, initial: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    return combiner.map([*(build.full(values[0].shape, each) for each in initial), *values])


def _only_operation(op: Instruction) -> tuple[object, ...] | None:
    """The name and types of an operation that the body just applies to its arguments, if they tell all about it."""
    (block,) = op.blocks
    *body, terminator = block.operations
    if len(body) != 1:
        return None
    only, arguments = body[0].operation, list(block.arguments)
    if any(not name.startswith("sdy.") for name in only.attributes) or len(only.regions):
        return None
    applies = list(only.operands) == arguments and list(terminator.operands) == list(only.results)
    return (only.name, *op.importer.types_of(arguments)) if applies else None


def _combiner(op: Instruction) -> Function:
    """Reading a body takes as long as the rest of a small program, and nearly all are one of a few."""
    key = _only_operation(op)
    if key in _KNOWN_COMBINERS:
        return _KNOWN_COMBINERS[key]
    combiner = scalar_region(op, 0)
    if key and (fn := combiner.fn):
        _KNOWN_COMBINERS[key] = Function(build.combiner(fn, combiner.graph.results[0].dtype))
    return combiner


def _reduce(op: Instruction, *operands: Tensor) -> list[Item]:
    axes, combiner = op.integers("dimensions"), _combiner(op)
    combiner = commuting_form(combiner, operands[: len(op.types)], axes) or combiner
    return fold_operands(op, combiner, operands, partial(reduce_axes, axes=axes))


RULES: Rules = {"stablehlo.reduce": _reduce}
