"""Builds collectives, and values that differ from one rank to another."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.collective import Collective, Groups, Kind, Rank
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.types import BOOL, F32, DType, Shape, TensorType, elements_per_byte, is_narrow_float

Fold = Callable[[Sequence[Value]], Sequence[Value]]
"""Reduces the first axis of each value."""

_GATHERED_BYTES = 64 << 10
"""Up to this, one exchange of whole arrays is quicker than two of pieces."""


def by_rank(table: Sequence[int] | np.ndarray) -> Value:
    """A scalar: the entry for this rank."""
    entries = np.asarray(table)
    if entries.dtype != BOOL:
        entries = entries.astype(build.index_type(int(np.abs(entries).max())))
    if (entries == entries[0]).all():
        return build.constant(entries[0])
    return movement.reshape(movement.dynamic_slice(build.constant(entries), make(Rank()), (1,)), ())


def communicate(kind: Kind, groups: Groups, operands: Sequence[Value]) -> Sequence[Value]:
    stacked = kind in ("all_to_all", "reduce_scatter")
    op = Collective(kind, groups, tuple(TensorType(each.shape[stacked:], each.dtype) for each in operands))
    if all(len(set(group)) == 1 for group in groups):
        return [movement.reshape(each, type.shape) for each, type in zip(operands, op.result_types(()))]
    are_ragged = [piece.size % elements_per_byte(piece.dtype) for piece in op.pieces]
    if not any(are_ragged):
        return make(op, *operands)
    # Pieces move as whole bytes, so those that would end within one take a byte for each element.
    sent = [build.as_unpacked(each) if is_ragged else each for each, is_ragged in zip(operands, are_ragged)]
    received = zip(communicate(kind, groups, sent), operands, are_ragged)
    return [build.from_unpacked(new, old.dtype) if is_ragged else new for new, old, is_ragged in received]


def cut(value: Value, counts: Shape) -> Value:
    """Cut each axis into so many pieces, and stack those along a new first axis."""
    piece, rank = [extent // count for extent, count in zip(value.shape, counts, strict=True)], len(counts)
    split = movement.reshape(value, tuple(extent for pair in zip(counts, piece) for extent in pair))
    moved = movement.transpose(split, [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    return movement.reshape(moved, (math.prod(counts), *piece))


def join(pieces: Value, counts: Shape) -> Value:
    """Undoes `cut`."""
    piece, rank = pieces.shape[1:], len(counts)
    order = [each for axis in range(rank) for each in (axis, rank + axis)]
    moved = movement.transpose(movement.reshape(pieces, (*counts, *piece)), order)
    return movement.reshape(moved, tuple(count * extent for count, extent in zip(counts, piece, strict=True)))


def no_term(dtype: DType) -> Value:
    """What leaves every sum as it is. Among floats only the negative zero does."""
    return build.constant(np.asarray(-0.0).astype(dtype))


def add_up(stacks: Sequence[Value]) -> list[Value]:
    """The `Fold` of a sum."""
    totals = []
    for stack in stacks:
        terms = build.convert(stack, F32) if is_narrow_float(stack.dtype) else stack
        adding = ops.Reduce((0,), build.combiner(Fn.OR if stack.dtype == BOOL else Fn.ADD, terms.dtype))
        totals.append(build.convert(make(adding, terms, no_term(terms.dtype))[0], stack.dtype))
    return totals


def reduce_scatter_by(fold: Fold, groups: Groups, stacks: Sequence[Value]) -> Sequence[Value]:
    return fold(communicate("all_to_all", groups, stacks))


def all_reduce_by(fold: Fold, groups: Groups, operands: Sequence[Value]) -> Sequence[Value]:
    """An all-reduce that is built only of collectives that move data. Every member gets the same bits."""
    members = len(groups[0])
    if members == 2 or sum(each.type.nbytes for each in operands) <= _GATHERED_BYTES:
        return fold(communicate("all_gather", groups, operands))
    rows = [movement.reshape(each, (each.type.size,)) for each in operands]
    padded = [movement.pad(row, no_term(row.dtype), [(0, -row.type.size % members, 0)]) for row in rows]
    totals = communicate(
        "all_gather", groups, reduce_scatter_by(fold, groups, [cut(row, (members,)) for row in padded])
    )
    return [
        movement.reshape(movement.slice_axis(join(total, (members,)), 0, range(each.type.size)), each.shape)
        for total, each in zip(totals, operands)
    ]
