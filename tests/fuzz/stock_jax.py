"""Writes a random graph as a JAX function, so that stock JAX can judge it and the frontend can read it.

The evaluator shares its indexing maps with the compiler. So that a wrong map cannot fool both, `moves` remembers which
movement made each view, and the function uses JAX's own operation for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from braze.frontend import read_module
from braze.frontend.importer import inline_canonical
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Op, Value, make, rewrite
from braze.ir.indexing import axis_variables, start_variables
from braze.ir.types import is_integer


def _broadcast(x, shape, dimensions):
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(dimensions).tolist()), shape, sorted(dimensions))


def _starts(starts):
    return [start.astype(np.int64) for start in starts]


_MOVES = {
    "reshape": lax.reshape,
    "transpose": lax.transpose,
    "broadcast": _broadcast,
    "strided_slice": lambda x, ranges: x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in ranges)],
    "pad": lax.pad,
    "concatenate": lax.concatenate,
    "dynamic_slice": lambda x, at, shape: lax.dynamic_slice(x, _starts(at), shape, allow_negative_indices=False),
    "dynamic_update_slice": lambda x, y, at: lax.dynamic_update_slice(x, y, _starts(at), allow_negative_indices=False),
}


class _Moves:
    """Stands for `braze.ir.movement`. `origins` is emptied for each program."""

    def __init__(self):
        self.origins = {}

    def __getattr__(self, name):
        def move(*arguments):
            result = getattr(movement, name)(*arguments)
            given = [value for each in arguments for value in _as_list(each) if isinstance(value, Value)]
            if all(value.node.serial < result.node.serial for value in given):
                self.origins.setdefault(result, (_MOVES[name], arguments))
            return result

        return move if name in _MOVES else getattr(movement, name)


moves = _Moves()


@dataclass(frozen=True, eq=False)
class _Call(Op):
    """A JAX function, and what the frontend reads from it."""

    function: Callable
    graph: Graph

    def result_types(self, operands):
        return tuple(result.type for result in self.graph.results)


def call(function, *operands):
    """The results of a JAX function, which returns a sequence of arrays."""
    with jax.enable_x64():
        traced = jax.jit(function, keep_unused=True).trace(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))
        text = traced.lower(lowering_platforms=("braze",)).as_text()
    return make(_Call(function, read_module(text).graph), *operands)


def without_calls(graph):
    def rule(node, op, operands):
        return inline_canonical(op.graph, operands) if isinstance(op, _Call) else make(op, *operands)

    return rewrite(graph, lambda _: rule)


def _as_list(argument):
    return argument if isinstance(argument, list | tuple) else [argument]


def as_function(graph, origins):
    def function(*arguments):
        known = dict(zip(graph.parameters, arguments, strict=True))

        def array(value):
            if not isinstance(value, Value):
                return tuple(map(array, value)) if isinstance(value, list | tuple) else value
            if value not in known and value in origins:
                move, given = origins[value]
                known[value] = move(*map(array, given))
            elif value not in known:
                inner = [as_function(each, origins) for each in value.op.graphs]
                results = _RULES[type(value.op)](value.op, *inner, *map(array, value.operands))
                known.update(zip(value.node.results, _as_list(results), strict=True))
            return known[value]

        return list(map(array, graph.results))

    return function


def _divide(x, y):
    """An integer over zero is left open by StableHLO. XLA gives all ones, except that it rewrites x / x to 1."""
    return jnp.where(y == 0, ~jnp.zeros_like(x), lax.div(x, y)) if is_integer(x.dtype) else lax.div(x, y)


def _popcount(x):
    """XLA counts the bits of an int4 after extending its sign."""
    return lax.population_count(x.astype("uint4") if x.dtype.name == "int4" else x).astype(x.dtype)


def _threefry(*words):
    low, high = (word.astype(np.uint64) for word in threefry2x32_p.bind(*words))
    return low | high << 32


_FUNCTIONS = {
    Fn.THREEFRY: _threefry,
    Fn.AND: lax.bitwise_and,
    Fn.OR: lax.bitwise_or,
    Fn.XOR: lax.bitwise_xor,
    Fn.NOT: lax.bitwise_not,
    Fn.POPCOUNT: _popcount,
    Fn.LEADING_ZEROS: lax.clz,
    Fn.ROUND_EVEN: jnp.round,
    Fn.ABS: lambda x: lax.select(x < 0, -x, x) if x.dtype.name.endswith("int4") else jnp.abs(x),
    Fn.DIV: _divide,
}


def _elementwise(op, *operands):
    if op.fn is Fn.CONVERT:
        return operands[0].astype(op.dtype)
    return (_FUNCTIONS.get(op.fn) or getattr(lax, op.fn.label))(*operands)


def _positions(index_map, starts=()):
    values = dict(zip(axis_variables(index_map.shape), np.indices(index_map.shape, sparse=True)))
    values |= {v: jnp.clip(start, 0, v.high) for v, start in zip(start_variables(index_map.starts), _starts(starts))}
    return jnp.broadcast_to(index_map.position.evaluate(values), index_map.shape)


def _gather(op, table, *starts):
    return table.ravel().at[_positions(op.map, starts)].get(mode="promise_in_bounds")


def _scatter(op, *operands):
    (base,), (update,), (mask, *starts) = op.partition(operands[bool(op.combiner) :])
    at = base.ravel().at[jnp.where(mask, _positions(op.map, starts), base.size)]
    method = build.combiner_function(op.combiner).label if op.combiner else "set"
    return getattr(at, method)(update, mode="drop").reshape(base.shape)


def _reduce(op, combine, *operands):
    count = len(operands) // 2
    return lax.reduce(operands[:count], operands[count:], lambda a, b: tuple(combine(*a, *b)), op.axes)


def _scan(op, combine, *operands):
    if build.combiner_function(op.combiner) is Fn.ADD:
        return lax.cumsum(operands[0], op.axis)
    return lax.associative_scan(lambda a, b: combine(*a, *b), list(operands), axis=op.axis)


def _while(op, condition, body, *operands):
    carries, invariants = list(operands[: len(op.body.results)]), operands[len(op.body.results) :]
    return lax.while_loop(lambda now: condition(*now, *invariants)[0], lambda now: body(*now, *invariants), carries)


def _case(op, *given):
    branches, (index, *arguments) = given[: len(op.branches)], given[len(op.branches) :]
    return lax.switch(jnp.where(index < 0, len(branches), index), branches, *arguments)


_product = partial(lax.dot_general, dimension_numbers=(((2,), (1,)), ((0,), (0,))))
_RULES = {
    _Call: lambda op, _, *operands: op.function(*operands),
    ops.Constant: lambda op: jnp.asarray(op.array),
    ops.Undefined: lambda op: jnp.zeros(op.type.shape, op.type.dtype),
    ops.Iota: lambda op: _positions(op.map).astype(op.dtype),
    ops.Elementwise: _elementwise,
    ops.View: _gather,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.Concatenate: lambda op, *pieces: lax.concatenate(pieces, op.axis),
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Sort: lambda op, less, *operands: lax.sort(operands, op.axis),  # every random sort is by its first operand
    ops.Dot: lambda op, left, right: _product(left, right, preferred_element_type=op.dtype),
    ops.While: _while,
    ops.Case: _case,
    ops.Barrier: lambda op, *operands: lax.optimization_barrier(operands),
}
