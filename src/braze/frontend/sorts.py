"""Sorting, and the first few elements of a sorted axis."""

from collections.abc import Sequence

from braze.frontend.bits import total_order_key
from braze.frontend.formula import Term, where
from braze.frontend.importer import Instruction, Rules, inline_canonical
from braze.frontend.items import Item, Tensor, flatten, parts, unflatten
from braze.frontend.refusal import Refusal
from braze.frontend.scalar_functions import Function, scalar_function, scalar_region
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.indexing import axes
from braze.ir.types import I32, TensorType, is_float


def _scalars(values: Sequence[Value]) -> list[TensorType]:
    return [TensorType((), value.dtype) for value in values]


def _by_element(comparator: Function, operands: Sequence[Tensor]) -> Function:
    """StableHLO's comparators take both elements of each operand in turn, not one whole element first."""
    types = [TensorType((), operand.dtype) for operand in operands]

    def less(*values: Value) -> list[Value]:
        remaining = iter(values)
        both = unflatten(types * 2, remaining)
        return inline_canonical(comparator.graph, [*flatten(zip(both[: len(types)], both[len(types) :])), *remaining])

    scalars = _scalars([part for operand in operands for part in parts(operand)])
    return Function(trace(scalars * 2 + [each.type for each in comparator.captured], less), comparator.captured)


def _sorted(operands: Sequence[Value], axis: int, less: Function) -> Sequence[Value]:
    if less.is_plain:
        return make(ops.Sort(axis, less.graph), *operands)
    # Any other comparator is tried on every pair, and each element moves past all those that precede it.
    shape, rank = operands[0].shape, len(operands[0].shape)
    pairs = (*shape, shape[axis])
    *own, other = axes(pairs)
    sides = (own, [*own[:axis], other, *own[axis + 1 :]])
    (before,) = less.map([movement.view(operand, pairs, side) for side in sides for operand in operands])
    after = movement.view(before, pairs, [*sides[1], own[axis]])
    precedes = where(Term(build.iota(pairs, other - own[axis])) < 0, ~Term(before), Term(after))
    places = build.reduce(Fn.ADD, precedes.converted(I32).value, [rank])
    return movement.scatter(
        operands, operands, [places], (shape[axis],), lambda at, s: [*at[:axis], *s, *at[axis + 1 :]]
    )


def _sort(op: Instruction, *operands: Tensor) -> list[Item]:
    axis = op.value("dimension", -1) % len(op.type.shape)
    return unflatten(op.types, _sorted(flatten(operands), axis, _by_element(scalar_region(op, 0), operands)))


def _first_in_order(op: Instruction, operands: Sequence[Value], axis: int, less: Function) -> list[Item]:
    """The first elements in sorted order along `axis`, as many as the results hold."""
    taken = range(op.type.shape[axis])
    return unflatten(op.types, [movement.slice_axis(each, axis, taken) for each in _sorted(operands, axis, less)])


def _top_k(op: Instruction, operand: Tensor) -> list[Item]:
    if not isinstance(operand, Value):
        raise Refusal("top_k of complex numbers")
    shape, largest = operand.shape, op.value("largest", True)
    operands = [operand, build.iota(shape, axes(shape)[-1], I32)]

    def comes_first(left: Value, _left_index: Value, right: Value, _right_index: Value) -> list[Value]:
        keys = [total_order_key(each) if is_float(each.dtype) else each for each in (left, right)]
        return [build.apply(Fn.LT, *(reversed(keys) if largest else keys))]

    return _first_in_order(op, operands, len(shape) - 1, Function(trace(_scalars(operands) * 2, comes_first)))


def _approximate_top_k(op: Instruction, *operands: Value) -> list[Item]:
    """The exact answer meets any recall target."""
    inputs = operands[: len(op.types)]
    comparator = scalar_function(op.importer.function(op.attribute("called_computations")[0].value))
    return _first_in_order(op, inputs, op.value("reduction_dim"), _by_element(comparator, inputs))


RULES: Rules = {
    "stablehlo.sort": _sort,
    **dict.fromkeys(("chlo.top_k", "mhlo.topk", "@mhlo.topk"), _top_k),
    "@ApproxTopK": _approximate_top_k,
}
