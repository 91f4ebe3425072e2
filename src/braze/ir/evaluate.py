"""Runs a graph in NumPy. This folds constants, and is the oracle that compiled code is tested against."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braze.errors import InvalidProgramError, UnsupportedError
from braze.ir import ops
from braze.ir.arithmetic import Array, compute, convert, widen
from braze.ir.attention import Attention, AttentionGradient, decompose
from braze.ir.convolution import Convolution, evaluate_convolution
from braze.ir.graph import Graph, Op, Parameter, trace
from braze.ir.lapack import evaluate_routine
from braze.ir.linalg import Fft, Linalg
from braze.ir.placement import Move, OnHost
from braze.ir.types import TensorType

Arrays = Sequence[Array]


def evaluate(graph: Graph, arrays: Sequence[Any]) -> list[Array]:
    """The results of `graph`, as fresh row-major arrays. Undefined elements are zero."""
    arguments = [np.asarray(array) for array in arrays]
    given = [TensorType(array.shape, array.dtype) for array in arguments]
    wanted = [parameter.type for parameter in graph.parameters]
    if given != wanted:
        raise InvalidProgramError(
            f"the graph takes ({', '.join(map(str, wanted))}), not ({', '.join(map(str, given))})"
        )
    return [np.array(result, order="C") for result in _run(graph, arguments)]


def evaluate_op(op: Op, operands: Arrays) -> list[Array]:
    if type(op) not in _EVALUATORS:
        raise UnsupportedError(f"{op.name} for NumPy")
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in _EVALUATORS[type(op)](op, operands)]


def _run(graph: Graph, arguments: Arrays) -> list[Array]:
    values = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        if type(node.op) is not Parameter:
            results = evaluate_op(node.op, [values[operand] for operand in node.operands])
            values.update(zip(node.results, results, strict=True))
    return [values[result] for result in graph.results]


def _map_scalars(function: Graph, left: Arrays, right: Arrays) -> list[Array]:
    """Apply a combiner or a comparator to every pair of elements at once."""
    return [np.broadcast_to(result, left[0].shape) for result in _run(function, [*left, *right])]


def _take(arrays: Arrays, index: slice | Array) -> list[Array]:
    return [array[..., index] for array in arrays]


def _join(left: Arrays, right: Arrays) -> list[Array]:
    return [np.concatenate(pair, -1) for pair in zip(left, right)]


def _scatter(op: ops.Scatter, operands: Arrays) -> Arrays:
    bases, updates, (mask, *starts) = op.partition(operands)
    results = [base.flatten() for base in bases]
    positions, updates = op.map.positions(starts)[mask], [update[mask] for update in updates]
    order = np.argsort(positions, kind="stable")
    # An update's turn is the number of earlier ones at its position, so no two of a turn collide.
    turns = np.arange(order.size) - np.searchsorted(positions[order], positions[order])
    for chosen in np.split(order[np.argsort(turns)], np.cumsum(np.bincount(turns))[:-1]):
        values = _take(updates, chosen)
        if op.combiner:
            values = _map_scalars(op.combiner, _take(results, positions[chosen]), values)
        for result, value in zip(results, values):
            result[positions[chosen]] = value
    return [result.reshape(bases[0].shape) for result in results]


def _reduce(op: ops.Reduce, operands: Arrays) -> Arrays:
    inputs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = [extent for axis, extent in enumerate(inputs[0].shape) if axis not in op.axes]
    length = math.prod(inputs[0].shape[axis] for axis in op.axes)
    rows = [np.moveaxis(array, op.axes, range(-len(op.axes), 0)).reshape(*shape, length) for array in inputs]
    rows = _join([np.broadcast_to(identity, (*shape, 1)) for identity in identities], rows)
    while (length := rows[0].shape[-1]) > 1:
        even = length - length % 2
        pairs = _map_scalars(op.combiner, _take(rows, slice(0, even, 2)), _take(rows, slice(1, even, 2)))
        rows = _join(pairs, _take(rows, slice(even, None)))
    return [row[..., 0] for row in rows]


def _scan(op: ops.Scan, operands: Arrays) -> Arrays:
    rows = [np.moveaxis(array, op.axis, -1) for array in operands]
    reach = 1
    while reach < rows[0].shape[-1]:
        longer = _map_scalars(op.combiner, _take(rows, slice(-reach)), _take(rows, slice(reach, None)))
        rows = _join(_take(rows, slice(reach)), longer)
        reach *= 2
    return [np.moveaxis(row, -1, op.axis) for row in rows]


def _merge_runs(less: Graph, rows: Arrays, run: int) -> list[Array]:
    """Merge sorted runs in pairs: each element counts, by bisection, those of the other run that precede it."""
    length = rows[0].shape[-1]
    index = np.arange(length)
    is_first, other_start = index // run % 2 == 0, (index // run ^ 1) * run
    preceding = np.zeros(rows[0].shape, np.int64)
    for bit in reversed(range(run.bit_length())):
        tried = preceding + 2**bit
        probe = other_start + tried - 1
        others = [np.take_along_axis(row, np.minimum(probe, length - 1), -1) for row in rows]
        precedes = np.where(is_first, _map_scalars(less, others, rows)[0], ~_map_scalars(less, rows, others)[0])
        preceding = np.where(precedes & (tried <= run) & (probe < length), tried, preceding)
    order = np.argsort(index - np.where(is_first, 0, run) + preceding, axis=-1, kind="stable")
    return [np.take_along_axis(row, order, -1) for row in rows]


def _sort(op: ops.Sort, operands: Arrays) -> Arrays:
    rows = [np.moveaxis(array, op.axis, -1) for array in operands]
    for level in range((rows[0].shape[-1] - 1).bit_length()):
        rows = _merge_runs(op.less, rows, 2**level)
    return [np.moveaxis(row, -1, op.axis) for row in rows]


def _while(op: ops.While, operands: Arrays) -> Arrays:
    carries, invariants = operands[: len(op.body.results)], operands[len(op.body.results) :]
    iterations = 0
    while _run(op.condition, [*carries, *invariants])[0]:
        carries = _run(op.body, [*carries, *invariants])
        iterations += 1
    if op.trip_count not in (None, iterations):
        raise InvalidProgramError(f"a loop with a trip count of {op.trip_count} ran {iterations} times")
    return carries


def _case(op: ops.Case, operands: Arrays) -> Arrays:
    index = int(operands[0])
    return _run(op.branches[index if 0 <= index < len(op.branches) else -1], operands[1:])


def _attention(op: Attention, operands: Arrays) -> Arrays:
    types = [TensorType(array.shape, array.dtype) for array in operands]
    return _run(trace(types, lambda *values: decompose(op, *values)), operands)


_EVALUATORS: dict[type[Op], Callable[[Any, Arrays], Arrays]] = {
    ops.Constant: lambda op, _: [op.array],
    ops.Undefined: lambda op, _: [np.zeros(op.type.shape, op.type.dtype)],
    ops.Iota: lambda op, _: [op.map.positions().astype(op.dtype)],
    ops.Elementwise: lambda op, operands: [compute(op.fn, operands, op.dtype)],
    ops.View: lambda op, operands: [operands[0].reshape(-1)[op.map.positions()]],
    ops.Gather: lambda op, operands: [operands[0].reshape(-1)[op.map.positions(operands[1:])]],
    ops.Scatter: _scatter,
    ops.Concatenate: lambda op, operands: [np.concatenate(operands, op.axis)],
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Sort: _sort,
    ops.Dot: lambda op, operands: [convert(widen(operands[0]) @ widen(operands[1]), op.dtype)],
    Fft: evaluate_routine,
    Linalg: evaluate_routine,
    Attention: _attention,
    AttentionGradient: _attention,
    Convolution: evaluate_convolution,
    ops.While: _while,
    ops.Case: _case,
    ops.Barrier: lambda op, operands: operands,
    ops.Sink: lambda op, operands: operands,
    Move: lambda op, operands: operands,
    OnHost: lambda op, operands: operands,
}
