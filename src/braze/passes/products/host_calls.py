"""Builds the call for a matrix product on `host`, which reads most views of its operands where they are."""

import math

from braze.ir import build, movement
from braze.ir.expr import Expr
from braze.ir.factors import factorise
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.indexing import axis_variables, identity_position
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import BF16, F32, DType, Shape, TensorType
from braze.passes.library import LibraryOp
from braze.passes.patterns import as_view
from braze.passes.products.epilogues import Epilogue
from braze.passes.products.matrix_layouts import is_wasteful_base
from braze.runtime.libraries.contraction import PART_UNIT, Contraction, Digit, Digits, Operand, run_of
from braze.runtime.target import Target

_SHORTEST_RUN = 4
"""An operand with fewer neighbours in memory is copied first, unless the copy would be larger than what it views."""
_TASK_SIDE, _SHORTEST_PART = 128, 1024


def host_product(left: Value, right: Value, dtype: DType, epilogue: Epilogue, target: Target) -> Value:
    """The epilogue's result, in `dtype`, for operands as `Dot` takes them."""
    operands, layout = [left, movement.transposed(right)], epilogue.layout
    if layout.order == "column":
        operands.reverse()
    (first, first_operand), (second, second_operand) = (_located(operand, dtype) for operand in operands)
    (batch, rows, depth), columns = left.shape, right.shape[2]
    tasks = batch * ceil_div(rows, _TASK_SIDE) * ceil_div(columns, _TASK_SIDE)
    parts = max(1, min(ceil_div(target.cores, tasks), depth // _SHORTEST_PART))
    part_depth = round_up(ceil_div(depth, parts), PART_UNIT)
    call = Contraction(first_operand, second_operand, layout.batch_stride, layout.leading_stride, part_depth)
    shape = epilogue.result.shape
    (results,) = make(LibraryOp(call, (TensorType((call.parts, *shape), dtype),)), first, second)
    return build.reduce(Fn.ADD, results, [0]) if call.parts > 1 else movement.reshape(results, shape)


def _located(matrices: Value, dtype: DType) -> tuple[Value, Operand]:
    """What the call reads for matrices [batch, kept, summed], and where it finds them in that."""
    stored = BF16 if (matrices.dtype, dtype) == (BF16, F32) else dtype
    (base, position), size = as_view(matrices), matrices.type.size
    operand = _operand(stored, matrices.shape, position)
    in_runs = operand and max(run_of(operand.kept), run_of(operand.summed)) >= _SHORTEST_RUN
    if operand and (in_runs or base.type.size < size) and not is_wasteful_base(base, matrices, stored):
        return build.convert(base, stored), operand
    dense = _operand(stored, matrices.shape, identity_position(matrices.shape))
    assert dense
    return build.convert(matrices, stored), dense


def _operand(dtype: DType, shape: Shape, position: Expr) -> Operand | None:
    """None unless the position is affine in factors of the three axes."""
    factors = factorise([position])
    position = position.substitute(factors)
    if not position.is_affine:
        return None

    def digits(axis: Expr) -> Digits:
        found: list[Digit] = []
        for factor, _ in axis.terms:
            extents, stride = [factor.high + 1], position.coefficient(factor)
            if found and found[-1].stride == extents[0] * stride:
                extents.append(found.pop().extent)
            found.append(Digit(math.prod(extents), stride))
        return tuple(found)

    return Operand(dtype, position.constant, *(digits(factors.get(axis, axis.expr)) for axis in axis_variables(shape)))
