"""Recognises argmin and argmax, which take fewer instructions where a thread meets its elements in order."""

import itertools
from functools import lru_cache

import numpy as np

from braze.ir import build, ops
from braze.ir.evaluate import evaluate
from braze.ir.functions import COMPARISONS, Fn
from braze.ir.graph import Graph, Parameter, Value, trace
from braze.ir.types import TensorType, is_float, is_integer

_CHOOSING = COMPARISONS | {Fn.AND, Fn.OR, Fn.NOT, Fn.SELECT}


@lru_cache(64)
def first_extreme(combiner: Graph) -> Graph | None:
    """Simplifies the combiner of an argmin or an argmax, for indices that do not fall. None for any other.

    A function that only compares and chooses can tell no more than how its arguments are ordered, so a few
    samples prove that two such functions are the same.
    """
    dtypes = [result.dtype for result in combiner.results]
    steps = (node.op for node in combiner.nodes if not isinstance(node.op, Parameter))
    chooses = all(isinstance(op, ops.Elementwise) and op.fn in _CHOOSING for op in steps)
    if not (chooses and len(dtypes) == 2 and is_float(dtypes[0]) and is_integer(dtypes[1])):
        return None
    cases = np.array(list(itertools.product([0, 1, np.nan], [0], [0, 1, np.nan], [0, 1])))
    samples = [column.astype(dtype) for column, dtype in zip(cases.T, dtypes * 2)]

    def outcomes(function: Graph) -> list[np.ndarray]:
        types = [TensorType(sample.shape, sample.dtype) for sample in samples]
        return evaluate(trace(types, lambda *values: build.map_scalars(function, values)), samples)

    def candidate(order: int) -> Graph:
        def combine(best: Value, index: Value, value: Value, later: Value) -> list[Value]:
            keeps = build.apply(Fn.OR, build.apply(Fn.LE, *(best, value)[::order]), build.apply(Fn.NE, best, best))
            return [build.select(keeps, best, value), build.select(keeps, index, later)]

        return trace(combiner.parameters, combine)

    wanted = np.array(outcomes(combiner))
    return next((c for c in map(candidate, (1, -1)) if np.array_equal(outcomes(c), wanted, equal_nan=True)), None)
