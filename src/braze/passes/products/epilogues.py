"""Finds the work after a matrix product that the library can do as it writes the result."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import ml_dtypes

from braze.ir import build, ops
from braze.ir.expr import Expr
from braze.ir.factors import invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import axes, axis_variables, identity_position
from braze.ir.types import BF16, F32, F64
from braze.passes.library import LibraryOp
from braze.passes.patterns import number, only_user, without_reshape
from braze.passes.polynomials import Polynomial, constant, plus, power, times
from braze.passes.products.matrix_layouts import dense_layout, strided_layout
from braze.passes.products.scales import Factor, scaling
from braze.runtime.libraries.matmul import MatrixLayout


class Bias(NamedTuple):
    value: Value
    position: Expr
    """Where the bias lies in `value`, in terms of its one axis."""


@dataclass(frozen=True)
class Epilogue:
    result: Value
    """The value that the library call produces."""
    layout: MatrixLayout
    """Where the product's elements lie in it."""
    bias: Bias | None = None
    activation: Literal["none", "relu", "gelu"] = "none"
    addend: Value | None = None
    factors: tuple[Factor, ...] = ()


def reordered(product: Value, graph: Graph) -> Epilogue:
    """Takes in a view that only moves the product's elements."""
    dense = dense_layout(product.shape, product.dtype)
    user = only_user(product, graph)
    if user and isinstance(user.op, ops.View) and (landing := invert(user.op.map, product.shape)):
        layout = strided_layout(product.shape, landing, product.dtype)
        if layout and (layout.leading_stride % 8 == 0 or dense.leading_stride % 8):
            return Epilogue(user.results[0], layout)
    return Epilogue(product, dense)


def rescaled(epilogue: Epilogue, graph: Graph) -> Epilogue:
    """Takes in scalar factors, and the rounding of a float32 result to bfloat16."""
    while user := only_user(epilogue.result, graph):
        if not isinstance(user.op, ops.Elementwise):
            break
        result = user.results[0]
        if (scaled := scaling(result)) and scaled[0] is epilogue.result:
            epilogue = replace(epilogue, result=result, factors=(*epilogue.factors, scaled[1]))
        elif user.op.fn is Fn.CONVERT and (epilogue.result.dtype, result.dtype) == (F32, BF16):
            epilogue = replace(epilogue, result=result)
        else:
            break
    return epilogue


def fused(epilogue: Epilogue, product: Value, graph: Graph, *, coarse: bool) -> Epilogue:
    """Takes in a bias, a residual and an activation. The library's tanh suits only a `coarse` product."""
    if epilogue.layout != dense_layout(product.shape, product.dtype) or product.dtype == F64:
        return epilogue
    epilogue = _with_addend(_with_bias(epilogue, product, graph), product, graph)
    if relu := _relu_of(epilogue.result, graph):
        return replace(epilogue, result=relu, activation="relu")
    if coarse and (gelu := _gelu_of(epilogue.result, graph)):
        return replace(epilogue, result=gelu, activation="gelu")
    return epilogue


def _sum_with(value: Value, graph: Graph) -> tuple[Value, Value] | None:
    """The sum and its other term, if an addition is the only use of `value`."""
    user = only_user(value, graph)
    if user and isinstance(user.op, ops.Elementwise) and user.op.fn is Fn.ADD:
        return user.results[0], user.operands[user.operands[0] is value]
    return None


def _with_bias(epilogue: Epilogue, product: Value, graph: Graph) -> Epilogue:
    if found := _sum_with(epilogue.result, graph):
        total, other = found
        if isinstance(other.op, ops.View) and not _reorders_product(other):
            position, column = other.op.map.at(identity_position(product.shape)), axis_variables(product.shape)[2]
            if position.variables == {column}:
                bias = Bias(other.operands[0], position.substitute({column: axes((column.extent,))[0]}))
                return replace(epilogue, result=total, bias=bias)
    return epilogue


def _reorders_product(view: Value) -> bool:
    """Whether it may be the epilogue of another product, which then never exists in its own order."""
    (source,) = view.operands
    return isinstance(source.op, ops.Dot) and source.type.size == view.type.size


def _with_addend(epilogue: Epilogue, product: Value, graph: Graph) -> Epilogue:
    """Only if the addition would be a kernel of its own: otherwise it is free where it is."""
    if found := _sum_with(epilogue.result, graph):
        total, other = found
        source = without_reshape(other)
        # Of two products that are added, the later takes in the earlier.
        if source.node.serial < product.node.serial and _is_stored(source, graph):
            taken = replace(epilogue, result=total, addend=other)
            taken = taken if taken.bias else _with_bias(taken, product, graph)
            if _is_read_whole(taken.result, graph):
                return taken
    return epilogue


def _is_stored(value: Value, graph: Graph) -> bool:
    """Whether `value` lies in memory in any case. A sum with several uses is a residual stream, which does."""
    if isinstance(value.op, ops.Elementwise):
        return value.op.fn is Fn.ADD and len(graph.users[value]) > 1
    return not isinstance(value.op, ops.View | ops.Iota | ops.Gather)


def _is_read_whole(value: Value, graph: Graph) -> bool:
    """Whether no kernel that uses `value` could compute it on the way."""
    users = [*graph.users[value]]
    for user in users:
        if user and isinstance(user.op, ops.View):
            users += graph.users[user.results[0]]
        elif user and not isinstance(user.op, ops.Dot | LibraryOp | ops.While | ops.Case):
            return False
    return True


def _relu_of(value: Value, graph: Graph) -> Value | None:
    user = only_user(value, graph)
    if user and isinstance(user.op, ops.Elementwise) and user.op.fn is Fn.MAX:
        floor = build.uniform_value(user.operands[1])
        return user.results[0] if floor is not None and floor == 0 else None
    return None


_X, _TANH = power("x"), power("tanh")
_TANH_ARGUMENT = times(constant(math.sqrt(2 / math.pi)), plus(_X, times(constant(0.044715), power("x", 3))))
_GELU = times(times(constant(0.5), _X), plus(constant(1), _TANH))
_LONGEST_GELU, _MOST_TERMS = 16, 4


def _gelu_of(x: Value, graph: Graph) -> Value | None:
    """The tanh form of GELU, however it is spelt, if nothing else uses `x` or the steps between."""
    tolerance = max(2 * float(ml_dtypes.finfo(x.dtype).eps), 1e-5)

    def is_close(found: Polynomial, wanted: Polynomial) -> bool:
        return found.keys() == wanted.keys() and all(
            math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in found
        )

    known: dict[Value, Polynomial] = {x: _X}
    waiting = set(graph.users[x])
    for _ in range(_LONGEST_GELU):
        if not waiting or None in waiting:
            return None
        node = min(filter(None, waiting), key=lambda node: node.serial)
        waiting.remove(node)
        operands = [known.get(operand) or constant(number(operand) or 0) for operand in node.operands]
        fn = node.op.fn if isinstance(node.op, ops.Elementwise) else None
        if not all(0 < len(operand) <= _MOST_TERMS for operand in operands) or fn not in (Fn.ADD, Fn.MUL, Fn.TANH):
            return None
        if fn is Fn.TANH and not is_close(operands[0], _TANH_ARGUMENT):
            return None
        value = node.results[0]
        known[value] = _TANH if fn is Fn.TANH else (plus if fn is Fn.ADD else times)(operands[0], operands[1])
        if not waiting and is_close(known[value], _GELU):
            return value
        waiting.update(graph.users[value])
    return None
