"""Expands a Sort into a bitonic network: a counted loop in which each element meets one partner an iteration."""

from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import axes
from braze.passes.patterns import as_expression
from braze.passes.simplification.reductions import elements_read, on_elements


def expand_sort(op: ops.Sort, operands: Sequence[Value]) -> list[Value]:
    """Only the keys go through the network, with their places, which break ties and then fetch the rest."""
    shape = operands[0].shape
    keys = sorted(elements_read(op.less, op.less.results, set()))
    masks = _partner_masks(shape[op.axis])
    if not keys or not masks:
        return list(operands)
    less = on_elements(op.less, keys, op.less.results)
    places = build.iota(shape, axes(shape)[op.axis])

    def iteration(step: Value, *rows: Value) -> list[Value]:
        mask = movement.gather(build.constant(masks, places.dtype), shape, [step], (len(masks),), lambda _, s: s)
        return _exchange(less, rows, op.axis, mask)

    order, *sorted_keys = build.counted_loop(len(masks), iteration, places, *[operands[key] for key in keys])
    results = dict(zip(keys, sorted_keys))
    return [results.get(index) or permuted(operand, op.axis, order) for index, operand in enumerate(operands)]


def permuted(value: Value, axis: int, places: Value) -> Value:
    """The elements of `value` at `places` along `axis`."""
    is_place = as_expression(value) == axes(value.shape)[axis]
    return build.convert(places, value.dtype) if is_place else _take(value, axis, places)


def _partner_masks(length: int) -> list[int]:
    """Element i meets element i ^ mask. Each merge begins by mirroring its run, so that every pair ascends.

    Any length then works: the elements that are missing would be the largest, and would never move.
    """
    masks = []
    for level in range((length - 1).bit_length()):
        masks += [2 ** (level + 1) - 1, *[2**bit for bit in reversed(range(level))]]
    return masks


def _take(value: Value, axis: int, indices: Value) -> Value:
    extents = (value.shape[axis],)
    return movement.gather(value, indices.shape, [indices], extents, lambda at, s: [*at[:axis], *s, *at[axis + 1 :]])


def _exchange(less: Graph, rows: Sequence[Value], axis: int, mask: Value) -> list[Value]:
    """Order each pair. The first of `rows` holds the original places."""
    shape = mask.shape
    own = build.iota(shape, axes(shape)[axis])
    partner = build.apply(Fn.XOR, own, mask)
    others = [_take(row, axis, partner) for row in rows]
    (before,) = build.map_scalars(less, [*others[1:], *rows[1:]])
    (after,) = build.map_scalars(less, [*rows[1:], *others[1:]])
    # The two partners reach opposite answers whatever the comparator does, so no element is lost.
    other_first = build.select(build.apply(Fn.NE, before, after), before, build.apply(Fn.LT, others[0], rows[0]))
    misplaced = build.apply(Fn.EQ, other_first, build.apply(Fn.LT, own, partner))
    swap = build.apply(Fn.AND, misplaced, build.apply(Fn.LE, partner, shape[axis] - 1))
    return [build.select(swap, other, row) for other, row in zip(others, rows)]
