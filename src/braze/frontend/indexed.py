"""Gathers, scatters and dynamic slices: windows of an operand, at starts that are read from data."""

from collections.abc import Sequence
from functools import reduce

from braze.frontend.formula import Term
from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Item, Tensor, partwise, unflatten
from braze.frontend.scalar_functions import independent_combiners, promoted, scalar_region
from braze.frontend.static_indices import origin, static_index
from braze.ir import build, movement
from braze.ir.expr import ZERO, Expr, const, linearise
from braze.ir.graph import Value
from braze.ir.indexing import axes, axis_variables
from braze.ir.types import Shape, bit_width, dtype_named
from braze.jax_compat.mlir import stablehlo


class _Access:
    """Relates each point of `shape`, that of a gather's result or a scatter's updates, to an element of an operand.

    `window_axes` maps operand axes to the axes of `shape` that run along them. The other axes are the batch.
    """

    def __init__(self, operand: Shape, shape: Shape, window_axes: dict[int, int]) -> None:
        self.shape, self.window_axes = shape, window_axes
        self.batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes.values()]
        self.batch = tuple(shape[axis] for axis in self.batch_axes)
        self.sizes = [shape[window_axes[axis]] if axis in window_axes else 1 for axis in range(len(operand))]
        self.extents = [extent - size + 1 for extent, size in zip(operand, self.sizes)]
        self.static = [ZERO] * len(operand)
        """The start along each operand axis where no data decides it, in terms of the batch's axes."""
        self.dynamic: dict[int, Value] = {}
        """The other starts, each of the batch's shape."""

    def start_at(self, axis: int, indices: Value, position: Expr, clamps: bool) -> None:
        known, extent = static_index(indices, position), self.extents[axis]
        if clamps and (extent == 1 or (known is not None and not known.terms)):
            known = const(min(max(known.constant, 0), extent - 1)) if known is not None else ZERO
        if known is not None and known.low >= 0 and known.high < extent:
            self.static[axis] = known
        else:
            source, position = origin(indices, position)
            self.dynamic[axis] = build.view_at(movement.as_start(source), self.batch, position)

    def read_starts(
        self, indices: Value, vector_axis: int, indexed: list[int], batching: dict[int, int], clamps: bool
    ) -> None:
        """`batching` maps operand axes to the axes of `indices` that they run along."""
        point = axes(self.batch)
        for component, axis in enumerate(indexed):
            coordinates = [*point[:vector_axis], const(component), *point[vector_axis:]][: len(indices.shape)]
            self.start_at(axis, indices, linearise(coordinates, indices.shape), clamps)
        for axis, along in batching.items():
            self.static[axis] = point[along - (along > vector_axis)]

    def _spread(self, per_batch: Value) -> Value:
        return movement.broadcast(per_batch, self.shape, self.batch_axes)

    def _coordinates(self, point: list[Expr], starts: list[Expr]) -> list[Expr]:
        batch = {variable: point[axis] for variable, axis in zip(axis_variables(self.batch), self.batch_axes)}
        corner = dict(enumerate(start.substitute(batch) for start in self.static)) | dict(zip(self.dynamic, starts))
        return [
            start + point[self.window_axes[axis]] if axis in self.window_axes else start
            for axis, start in corner.items()
        ]

    def indexing(self) -> tuple[list[Value], Shape, movement.Coordinates]:
        extents = tuple(self.extents[axis] for axis in self.dynamic)
        return [self._spread(start) for start in self.dynamic.values()], extents, self._coordinates

    def gather(self, operand: Value) -> Value:
        if not operand.type.size:
            return build.full(self.shape, 0, operand.dtype)
        if not self.dynamic:
            return movement.view(operand, self.shape, self._coordinates(axes(self.shape), []))
        return movement.gather(operand, self.shape, *self.indexing())

    def in_bounds(self) -> Value | None:
        """Tells which points belong to a window that lies wholly inside the operand. Returns None if all do.

        The specification drops only the elements of a scatter that fall outside. XLA drops the whole window, and JAX
        promises that for `mode="drop"` while emitting no mask of its own, so programs rely on XLA's way.
        """
        tests = []
        for axis, start in self.dynamic.items():
            width = bit_width(start.dtype)  # as an unsigned number, a negative start is too large
            tests.append(Term(start).bitcast(dtype_named(f"uint{width}")) < min(self.extents[axis], 2 ** (width - 1)))
        return self._spread(reduce(Term.__and__, tests).value) if tests else None

    def windows_are_disjoint(self) -> bool:
        """Whether the static starts alone keep the windows apart."""
        steps = [(*start.terms[0], size) for start, size in zip(self.static, self.sizes) if len(start.terms) == 1]
        separated = {atom for atom, step, size in steps if abs(step) >= size}
        return all(variable in separated for variable in axis_variables(self.batch) if variable.extent > 1)


def _window_axes(operand: Tensor, dropped: list[int], along: list[int]) -> dict[int, int]:
    return dict(zip((axis for axis in range(len(operand.shape)) if axis not in dropped), along, strict=True))


def _gather(op: Instruction, operand: Tensor, indices: Value) -> Tensor:
    numbers = stablehlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    window_axes = _window_axes(operand, [*numbers.collapsed_slice_dims, *batching], numbers.offset_dims)
    access = _Access(operand.shape, op.type.shape, window_axes)
    access.read_starts(indices, numbers.index_vector_dim, numbers.start_index_map, batching, clamps=True)
    return partwise(access.gather)(operand)


def _scatter(op: Instruction, *operands: Tensor) -> list[Item]:
    count = len(op.types)
    bases, indices, updates = promoted(op, operands[:count]), operands[count], promoted(op, operands[count + 1 :])
    assert isinstance(indices, Value)
    if not updates[0].type.size:
        return unflatten(op.types, bases)
    numbers = stablehlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    batching = dict(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims))
    window_axes = _window_axes(bases[0], [*numbers.inserted_window_dims, *batching], numbers.update_window_dims)
    access = _Access(bases[0].shape, updates[0].shape, window_axes)
    access.read_starts(
        indices, numbers.index_vector_dim, numbers.scattered_dims_to_operand_dims, batching, clamps=False
    )
    mask, unique = access.in_bounds(), op.value("unique_indices", False) or access.windows_are_disjoint()
    results: list[Value] = []
    for group, combiner in independent_combiners(scalar_region(op, 0)):
        results += combiner.scatter(bases[group], updates[group], access.indexing(), mask, unique)
    return unflatten(op.types, results)


def _one_window(operand: Shape, window: Shape, starts: Sequence[Value]) -> _Access:
    access = _Access(operand, window, {axis: axis for axis in range(len(window))})
    for axis, start in enumerate(starts):
        access.start_at(axis, start, ZERO, clamps=True)
    return access


def _dynamic_slice(op: Instruction, operand: Value, *starts: Value) -> Value:
    return _one_window(operand.shape, op.type.shape, starts).gather(operand)


def _dynamic_update_slice(op: Instruction, base: Value, update: Value, *starts: Value) -> Value:
    if update.shape == base.shape:
        return update
    return movement.scatter([base], [update], *_one_window(base.shape, update.shape, starts).indexing(), unique=True)[0]


RULES: Rules = {
    "stablehlo.gather": _gather,
    "stablehlo.scatter": _scatter,
    "stablehlo.dynamic_slice": partwise(_dynamic_slice),
    "stablehlo.dynamic_update_slice": partwise(_dynamic_update_slice),
}
