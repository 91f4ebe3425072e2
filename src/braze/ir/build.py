"""Builds nodes in the graph that is being traced: constants, elementwise functions and reductions."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context
from typing import Any

import ml_dtypes
import numpy as np

from braze.ir import ops
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import COMMUTATIVE, Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.indexing import IndexMap, identity_position
from braze.ir.types import BOOL, I32, I64, U8, DType, Shape, TensorType, dtype_named, elements_per_byte, is_float

Operand = Value | bool | int | float
Body = Callable[..., Sequence[Value]]
"""Builds the results of a graph from its parameters."""
LONGEST_POSITION = 1000  # characters; composing maps without limit would take exponential time
_SEEN_THROUGH = frozenset({ops.View, ops.Iota, ops.Undefined})


def undefined(type: TensorType) -> Value:
    return make(ops.Undefined(type))[0]


def constant(array: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(array, dtype)
    return make(ops.Constant(array))[0] if array.size else undefined(TensorType(array.shape, array.dtype))


def full(shape: Shape, fill: Any, dtype: DType | None = None) -> Value:
    """A scalar value or a number, repeated."""
    return view_at(fill if isinstance(fill, Value) else constant(fill, dtype), shape, ZERO)


def uniform_value(value: Value) -> np.ndarray | None:
    """The one number that fills `value`, as an array of rank zero, if it is such a constant."""
    return None if (array := _filler(value)) is None else array.reshape(())


def _filler(value: Value) -> np.ndarray | None:
    op = value.operands[0].op if type(value.op) is ops.View else value.op
    return op.array if type(op) is ops.Constant and op.array.size == 1 else None


def index_type(largest: int) -> DType:
    return I32 if largest < 2**31 else I64


def iota(shape: Shape, value: Expr, dtype: DType | None = None) -> Value:
    """An expression of `axes(shape)` as a tensor; by default of the narrowest index type that holds it."""
    computed = index_type(max(value.high, -value.low))
    if not value.terms or 0 in shape:
        return convert(full(shape, value.constant, computed), dtype or computed)
    return convert(make(ops.Iota(IndexMap(shape, value), computed))[0], dtype or computed)


def view_at(operand: Value, shape: Shape, position: Expr) -> Value:
    """The view whose element at `axes(shape)` is at the flat `position` in `operand`.

    A view of a view becomes one view, unless its position would be too long. At most two views then follow one
    another before a barrier has their result stored, so any pass may compose a chain of views to its end.
    """
    op = operand.op
    if 0 in shape or type(op) is ops.Undefined:
        return undefined(TensorType(shape, operand.dtype))
    if type(op) is ops.View or type(op) is ops.Iota:
        composed = op.map.at(position)
        if len(composed.key) < LONGEST_POSITION:
            if type(op) is ops.Iota:
                return iota(shape, composed, operand.dtype)
            operand, position = operand.operands[0], composed
    if shape == operand.shape and position == identity_position(shape):
        return operand
    if type(operand.op) is ops.View and type(operand.operands[0].op) in (ops.View, ops.Iota):
        (operand,) = make(ops.Barrier(), operand)
    return make(ops.View(IndexMap(shape, position)), operand)[0]


def apply(fn: Fn, *operands: Operand, dtype: DType | None = None, narrow: bool = False) -> Value:
    """An elementwise function. Numbers take the type of the other operands, and scalars are repeated."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    shape = max([value.shape for value in values], key=len)
    if len(values) < len(operands) or (shape and () in [value.shape for value in values]):
        typed = [operand for operand in operands[fn is Fn.SELECT :] if isinstance(operand, Value)]
        common = typed[0].dtype if typed else dtype
        values = [o if isinstance(o, Value) and o.shape else full(shape, o, common) for o in operands]
    op = ops.Elementwise(fn, dtype or fn.result_type(values[-1].dtype), narrow)
    if 0 in shape:
        return undefined(TensorType(shape, op.dtype))
    return make(op, *_in_order(fn, values))[0]


def _in_order(fn: Fn, operands: Sequence[Value]) -> Sequence[Value]:
    """One order, with a constant last, so that equal nodes are found."""
    if fn not in COMMUTATIVE:
        return operands
    first, second = operands
    ours = _filler(first) is not None, first.node.serial, first.index
    return operands if ours <= (_filler(second) is not None, second.node.serial, second.index) else (second, first)


def convert(operand: Value, dtype: DType) -> Value:
    return operand if operand.dtype == dtype else apply(Fn.CONVERT, operand, dtype=dtype)


def bitcast(operand: Value, dtype: DType) -> Value:
    return operand if operand.dtype == dtype else apply(Fn.BITCAST, operand, dtype=dtype)


def as_unpacked(operand: Value) -> Value:
    """A packed type as `uint8`, for code that needs a byte for each element."""
    return convert(bitcast(operand, _unsigned(operand.dtype)), U8) if operand.type.is_packed else operand


def from_unpacked(operand: Value, dtype: DType) -> Value:
    """Undoes `as_unpacked`. It ignores the spare bits."""
    return bitcast(convert(operand, _unsigned(dtype)), dtype) if elements_per_byte(dtype) > 1 else operand


def _unsigned(dtype: DType) -> DType:
    return dtype_named(f"uint{8 // elements_per_byte(dtype)}")


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return apply(Fn.SELECT, condition, if_true, if_false)


def clamp(operand: Value, low: Operand, high: Operand) -> Value:
    return apply(Fn.MIN, apply(Fn.MAX, operand, low), high)


def apply_in_turn(fn: Fn, operands: Iterable[Value]) -> Value:
    """Combines one or more values, from the left."""
    return functools.reduce(lambda left, right: apply(fn, left, right), operands)


def is_finite(operand: Value) -> Value:
    top = _extreme(operand.dtype, 1)  # the largest number of a type that has no infinity
    return apply(Fn.LT if np.isinf(top) else Fn.LE, apply(Fn.ABS, operand), float(top))


def remake(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """`make`, with the canonical forms that the builders here keep."""
    if type(op) is ops.View:
        (operand,), shape = operands, op.map.shape
        stays = type(operand.op) not in _SEEN_THROUGH and shape != operand.shape and 0 not in shape
        return make(op, operand) if stays else [view_at(operand, shape, op.map.position)]
    if type(op) is ops.Elementwise:
        shape = operands[0].shape
        for operand in operands:
            if operand.shape != shape:
                break
        else:
            if 0 not in shape:
                return make(op, *_in_order(op.fn, operands))
        return [apply(op.fn, *operands, dtype=op.dtype, narrow=op.narrow)]
    return make(op, *operands)


def map_scalars(function: Graph, operands: Sequence[Value]) -> list[Value]:
    """Apply a graph of scalar elementwise functions, such as a combiner, to tensors of one shape."""
    results = inline(function, operands, lambda node, op, values: remake(op, values))
    return [result if result.shape else full(operands[0].shape, result) for result in results]


def inline_given(graph: Graph, arguments: Sequence[Value], given: Mapping[Value, Value]) -> list[Value]:
    """`inline`, where some values of `graph` are `given` instead of computed."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> list[Value]:
        return [given.get(old, new) for old, new in zip(node.results, remake(op, operands))]

    return inline(graph, arguments, rule)


def while_loop(condition: Body, body: Body, *operands: Value, trip_count: int | None = None) -> tuple[Value, ...]:
    """The last carries, for operands *carries, *invariants. Both functions take them all."""
    return make(ops.While(trace(operands, condition), trace(operands, body), trip_count), *operands)


def counted_loop(iterations: int, step: Body, *operands: Value) -> Sequence[Value]:
    """The last carries, for operands *carries, *invariants. `step(iteration, *operands)` builds the next carries."""
    return while_loop(
        lambda iteration, *_: [apply(Fn.LT, iteration, iterations)],
        lambda iteration, *rest: [apply(Fn.ADD, iteration, 1), *step(iteration, *rest)],
        constant(0, index_type(iterations)),
        *operands,
        trip_count=iterations,
    )[1:]


def case(index: Value, branches: Iterable[Body], *arguments: Value) -> tuple[Value, ...]:
    """The results of the branch with this number."""
    return make(ops.Case(tuple(trace(arguments, branch) for branch in branches)), index, *arguments)


@functools.cache
def combiner(fn: Fn, dtype: DType) -> Graph:
    """Programs share it, so it must not name the line of the first that asks for it."""
    return Context().run(trace, [TensorType((), dtype)] * 2, lambda left, right: [apply(fn, left, right)])


def combiner_function(graph: Graph | None) -> Fn | None:
    """The commutative function that `graph` applies to its two parameters, if that is all it does."""
    if graph and len(graph.results) == 1:
        op, operands = graph.results[0].op, graph.results[0].operands
        if isinstance(op, ops.Elementwise) and op.fn in _IDENTITIES and set(operands) == set(graph.parameters):
            return op.fn
    return None


def _extreme(dtype: DType, sign: int) -> np.ndarray:
    if dtype == BOOL:
        return np.asarray(sign > 0)
    if is_float(dtype) and np.isinf(infinite := np.asarray(sign * np.inf).astype(dtype)):
        return infinite
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)
    return np.asarray(limits.max if sign > 0 else limits.min, dtype)


_IDENTITIES = {
    Fn.ADD: lambda dtype: np.zeros((), dtype),
    Fn.OR: lambda dtype: np.zeros((), dtype),
    Fn.XOR: lambda dtype: np.zeros((), dtype),
    Fn.MUL: lambda dtype: np.ones((), dtype),
    Fn.AND: lambda dtype: np.asarray(-1).astype(dtype),
    Fn.MAX: lambda dtype: _extreme(dtype, -1),
    Fn.MIN: lambda dtype: _extreme(dtype, 1),
}


def identity(fn: Fn, dtype: DType) -> np.ndarray:
    return _IDENTITIES[fn](dtype)


def reduce(fn: Fn, operand: Value, axes: Sequence[int]) -> Value:
    op = ops.Reduce(tuple(sorted(axes)), combiner(fn, operand.dtype))
    return make(op, operand, constant(identity(fn, operand.dtype)))[0] if axes else operand
