"""One element at a time, in a loop: for scalar functions that themselves loop, index or have effects."""

from collections.abc import Sequence

from braze.frontend.importer import inline_canonical
from braze.ir import build, movement, ops
from braze.ir.graph import Graph, Value, make, trace
from braze.ir.indexing import identity_position
from braze.ir.types import I32, Shape, TensorType


def _flat(value: Value) -> Value:
    return movement.reshape(value, (value.type.size,))


def _read(values: Sequence[Value], position: Value) -> list[Value]:
    return [movement.reshape(movement.dynamic_slice(_flat(value), [position], (1,)), ()) for value in values]


def _written(values: Sequence[Value], position: Value, elements: Sequence[Value]) -> list[Value]:
    return [
        movement.reshape(movement.dynamic_update_slice(_flat(value), _flat(element), [position]), value.shape)
        for value, element in zip(values, elements, strict=True)
    ]


def map_elements(function: Graph, operands: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
    def step(iteration: Value, *values: Value) -> list[Value]:
        results, given = values[: len(function.results)], values[len(function.results) :]
        arguments = [*_read(given[: len(operands)], iteration), *given[len(operands) :]]
        return _written(results, iteration, inline_canonical(function, arguments))

    blank = [build.undefined(TensorType(operands[0].shape, result.dtype)) for result in function.results]
    return list(build.counted_loop(operands[0].type.size, step, *blank, *operands, *captured))


def scatter(
    combiner: Graph,
    captured: Sequence[Value],
    bases: Sequence[Value],
    updates: Sequence[Value],
    indexing: tuple[Sequence[Value], Shape, movement.Coordinates],
    mask: Value | None,
) -> Sequence[Value]:
    shape = updates[0].shape
    positions = movement.gather(build.iota(bases[0].shape, identity_position(bases[0].shape)), shape, *indexing)
    per_update = [positions, mask or build.full(shape, True), *updates]

    def step(iteration: Value, *values: Value) -> list[Value]:
        results, given = values[: len(bases)], values[len(bases) :]
        position, applies, *update = _read(given[: len(per_update)], iteration)
        arguments = [*_read(results, position), *update, *given[len(per_update) :]]
        # A branch, since the combiner need not even end on an update that is dropped.
        unchanged = trace(arguments, lambda *inside: inside[: len(bases)])
        chosen = make(ops.Case((unchanged, combiner)), build.convert(applies, I32), *arguments)
        return _written(results, position, chosen)

    return build.counted_loop(updates[0].type.size, step, *bases, *per_update, *captured)
