"""Shards the operations that read their positions from data, such as the look-up in a sharded vocabulary.

Each device takes only the positions that fall in its shard. What is read is then a sum of one element and zeros.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from braze.frontend import indexed
from braze.frontend.importer import Instruction
from braze.frontend.items import Item, Tensor, partwise
from braze.frontend.scalar_functions import is_sum
from braze.frontend.sharding.factors import Factors, Role, Shapes
from braze.frontend.sharding.reshard import counted_from, is_within, offset, only_in_first
from braze.frontend.sharding.site import Sharder, Sharders, Site
from braze.ir import build, movement
from braze.ir.communication import no_term
from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import DType, Shape, dtype_name
from braze.jax_compat.mlir import stablehlo


class _Numbers(NamedTuple):
    """What the dimension numbers of a gather and of a scatter have in common."""

    window: list[int]
    collapsed: list[int]
    indexed: list[int]
    vector: int
    batching: dict[int, int]
    """Maps each batching dimension of the indices to that of the operand."""

    @staticmethod
    def of(op: Instruction) -> "_Numbers":
        if op.operation.name == "stablehlo.gather":
            n = stablehlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
            batching = dict(zip(n.start_indices_batching_dims, n.operand_batching_dims))
            return _Numbers(n.offset_dims, n.collapsed_slice_dims, n.start_index_map, n.index_vector_dim, batching)
        n = stablehlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
        batching = dict(zip(n.scatter_indices_batching_dims, n.input_batching_dims))
        dimensions = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
        return _Numbers(*dimensions, n.index_vector_dim, batching)

    def labels(self, table: Shape, indices: Shape, values: Shape) -> tuple[list[Hashable], ...]:
        """A factor is named by the operand's dimension d if it has one, and otherwise ~d by that of the indices."""
        spanned = [d for d in range(len(table)) if d not in self.collapsed and d not in self.batching.values()]
        windows = {at: d for at, d in zip(self.window, spanned) if values[at] == table[d] and d not in self.indexed}
        cut = {*windows.values(), *self.batching.values(), *set(self.collapsed).intersection(self.indexed)}
        of_indices = [None if d == self.vector else self.batching.get(d, ~d) for d in range(len(indices))]
        batch = (label for label in of_indices if label is not None)
        of_values = [windows.get(at) if at in self.window else next(batch) for at in range(len(values))]
        return [d if d in cut else None for d in range(len(table))], [*of_indices], [*of_values]


def _reading_role(dtype: DType) -> Role:
    return Role.WHOLE if dtype_name(dtype) == "float8_e8m0fnu" else Role.SUMMED  # which has no zero


def _gather_factors(op: Instruction, given: Shapes) -> Factors:
    numbers = _Numbers.of(op)
    table, indices, values = numbers.labels(*given.operands, *given.results)
    return given.labelled([table, indices], [values], dict.fromkeys(numbers.indexed, _reading_role(op.type.dtype)))


def _scatter_factors(op: Instruction, given: Shapes) -> Factors:
    """Updates that are added may stay where they are. Each device then adds its own to a copy of the result."""
    number = len(given.results)
    table, indices, values = _Numbers.of(op).labels(*given.operands[number - 1 : number + 2])
    role = Role.SUMMED | Role.EVEN if is_sum(op) else Role.WHOLE
    roles = {~d: role for d in range(len(indices))}
    return given.labelled([table] * number + [indices] + [values] * number, [table] * number, roles)


def _clamped(index: Value, last: int) -> Value:
    return build.clamp(movement.as_start(index), 0, last)


def _from_own_start(site: Site, index: Value, dimension: int) -> Value:
    layout = site.layouts[0]
    start = offset(layout.dimensions[dimension], layout.shard(site.shapes.operands[0])[dimension])
    return build.apply(Fn.SUB, index, build.convert(start, index.dtype))


def _own_indices(site: Site, indices: Value, clamps: bool) -> tuple[Value, dict[int, Value]]:
    """The indices into this device's shard, and by sharded dimension the part of them that is for it."""
    numbers, own = _Numbers.of(site), {}
    if not any(site.layouts[0].dimensions[dimension] for dimension in numbers.indexed):
        return indices, {}
    shape = indices.shape if numbers.vector < len(indices.shape) else (*indices.shape, 1)
    vectors, columns = movement.reshape(movement.as_start(indices), shape), []
    for at, dimension in enumerate(numbers.indexed):
        column = movement.slice_axis(vectors, numbers.vector, range(at, at + 1))
        if site.layouts[0].dimensions[dimension]:
            column = _clamped(column, site.shapes.operands[0][dimension] - 1) if clamps else column
            column = own[dimension] = _from_own_start(site, column, dimension)
        columns.append(column)
    return movement.concatenate(columns, numbers.vector), own


def _all_within(indices: dict[int, Value], extents: Shape) -> Value:
    return build.apply_in_turn(Fn.AND, [is_within(index, extents[dimension]) for dimension, index in indices.items()])


def _gather(site: Site, table: Value, indices: Value) -> Value:
    indices, own = _own_indices(site, indices, clamps=True)
    values = indexed.RULES["stablehlo.gather"](site, table, indices)
    assert isinstance(values, Value)
    if not own:
        return values
    window = _Numbers.of(site).window
    batch = tuple(1 if at in window else extent for at, extent in enumerate(values.shape))
    found = movement.spread(movement.reshape(_all_within(own, table.shape), batch), values.shape)
    return build.select(found, values, no_term(values.dtype))


def _scatter(site: Site, *operands: Tensor) -> Item | list[Item]:
    number, summed = len(site.types), site.made[0].unreduced
    indices = operands[number]
    assert isinstance(indices, Value)
    bases = (partwise(only_in_first)(base, summed) for base in operands[:number])
    indices, _ = _own_indices(site, indices, clamps=False)
    return indexed.RULES["stablehlo.scatter"](site, *bases, indices, *operands[number + 1 :])


def _window_labels(whole: Shape, window: Shape) -> list[int | None]:
    return [d if extent == size else None for d, (extent, size) in enumerate(zip(whole, window))]


def _slice_factors(op: Instruction, given: Shapes) -> Factors:
    every, window = range(len(given.results[0])), _window_labels(given.operands[0], given.results[0])
    return given.labelled([every], [window], {d: _reading_role(op.type.dtype) for d in every if window[d] is None})


def _update_factors(op: Instruction, given: Shapes) -> Factors:
    every = range(len(given.results[0]))
    return given.labelled([every, _window_labels(*given.operands[:2])], [every])


class _Window:
    """A window at dynamic starts. Along a sharded dimension each of its elements gets a position of its own."""

    def __init__(self, site: Site, shard: Shape, whole_window: Shape, window: Shape, starts: Sequence[Value]) -> None:
        self.own: dict[int, Value] = {}
        self.starts, extents = list(starts), [extent - size + 1 for extent, size in zip(shard, window)]
        for d, (extent, size) in enumerate(zip(site.shapes.operands[0], whole_window)):
            if site.layouts[0].dimensions[d] and size < extent:
                first = _from_own_start(site, _clamped(starts[d], extent - size), d)
                self.own[d] = self.starts[d] = counted_from(first, window, d)
                extents[d] = shard[d]
        self.extents = tuple(extents)

    def coordinates(self, point: list[Expr], starts: list[Expr]) -> list[Expr]:
        return [start if d in self.own else start + at for d, (at, start) in enumerate(zip(point, starts))]


def _dynamic_slice(site: Site, shard: Value, *starts: Value) -> Item | list[Item]:
    window = _Window(site, shard.shape, site.shapes.results[0], site.type.shape, starts)
    if not window.own:
        return indexed.RULES["stablehlo.dynamic_slice"](site, shard, *starts)
    values = movement.gather(shard, site.type.shape, window.starts, window.extents, window.coordinates)
    return build.select(_all_within(window.own, shard.shape), values, no_term(shard.dtype))


def _dynamic_update(site: Site, shard: Value, update: Value, *starts: Value) -> Item | list[Item]:
    window = _Window(site, shard.shape, site.shapes.operands[1], update.shape, starts)
    if not window.own:
        return indexed.RULES["stablehlo.dynamic_update_slice"](site, shard, update, *starts)
    indexing, mask = (window.starts, window.extents, window.coordinates), _all_within(window.own, shard.shape)
    return movement.scatter([shard], [update], *indexing, mask=mask, unique=True)[0]


SHARDERS: Sharders = {
    "stablehlo.dynamic_slice": Sharder(_slice_factors, partwise(_dynamic_slice)),  # type: ignore[arg-type]
    "stablehlo.dynamic_update_slice": Sharder(_update_factors, partwise(_dynamic_update)),  # type: ignore[arg-type]
    "stablehlo.gather": Sharder(_gather_factors, partwise(_gather)),
    "stablehlo.scatter": Sharder(_scatter_factors, _scatter),
}
