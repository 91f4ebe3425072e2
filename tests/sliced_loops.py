"""Runs a sliced loop in NumPy, with each slice as a generator that pauses at every collective."""

import numpy as np

from braze.ir import ops
from braze.ir.evaluate import evaluate_op
from braze.ir.graph import Parameter
from braze.passes.unbatch import AllReduce, EachSlice


def _run(graph, arguments):
    values = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        op, operands = node.op, [values[operand] for operand in node.operands]
        if isinstance(op, Parameter):
            continue
        if isinstance(op, AllReduce):
            results = yield node, operands
        elif isinstance(op, ops.While):
            assert not (isinstance(op, EachSlice) and op.is_effectful)
            results, invariants = operands[: len(node.results)], operands[len(node.results) :]
            while (yield from _run(op.condition, [*results, *invariants]))[0]:
                results = yield from _run(op.body, [*results, *invariants])
        elif isinstance(op, ops.Case):
            index = int(operands[0])
            results = yield from _run(op.branches[index if 0 <= index < len(op.branches) else -1], operands[1:])
        else:
            results = evaluate_op(op, operands)
        values.update(zip(node.results, results, strict=True))
    return [values[result] for result in graph.results]


def _in_lockstep(runs):
    combined = None
    while True:
        waiting, finished = [], []
        for run in runs:
            try:
                waiting.append(run.send(combined))
            except StopIteration as stop:
                finished.append(stop.value)
        if not waiting:
            return finished
        node, operands = waiting[0]
        assert not finished and all(other is node for other, _ in waiting), "the slices went different ways"
        inputs = [np.stack([given[index] for _, given in waiting]) for index in range(len(node.results))]
        combined = evaluate_op(ops.Reduce((0,), node.op.combiner), [*inputs, *operands[len(inputs) :]])


def run_sliced(sliced, operands):
    """The results of the whole loop. The slices must cover each carry, and agree wherever they overlap."""
    carries, invariants = operands[: len(sliced.carries)], operands[len(sliced.carries) :]

    def places(number):
        return [
            place.positions([np.asarray(number)]) if place else np.arange(carry.size).reshape(carry.shape)
            for place, carry in zip(sliced.carries, carries)
        ]

    def start(number):
        pieces = [np.asarray(carry.reshape(-1)[place]) for carry, place in zip(carries, places(number))]
        return _run(sliced.graph, [*pieces, *invariants, np.asarray(number, np.int32)])

    results = [np.zeros(carry.size, carry.dtype) for carry in carries]
    written = [np.zeros(carry.size, bool) for carry in carries]
    for number, pieces in enumerate(_in_lockstep([start(number) for number in range(sliced.count)])):
        for result, mask, place, piece in zip(results, written, places(number), pieces, strict=True):
            assert piece.shape == place.shape
            place, piece = place.reshape(-1), piece.reshape(-1)
            assert result[place][mask[place]].tobytes() == piece[mask[place]].tobytes()
            result[place], mask[place] = piece, True
    assert all(mask.all() for mask in written)
    return [result.reshape(carry.shape) for result, carry in zip(results, carries)]
