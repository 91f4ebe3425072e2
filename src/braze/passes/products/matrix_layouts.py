"""Finds strided matrices inside views, so that a library reads and writes them where they are."""

from dataclasses import dataclass, replace

from braze.ir import build, movement, ops
from braze.ir.expr import Expr
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables, identity_position
from braze.ir.types import DType, Shape
from braze.runtime.libraries.matmul import BYTE_PRODUCT_UNIT, MatrixLayout


@dataclass(frozen=True)
class Matrices:
    value: Value
    offset: int
    layout: MatrixLayout


def strided_layout(shape: Shape, position: Expr, dtype: DType) -> MatrixLayout | None:
    """The layout that puts the element at `axes(shape)` of a batch of matrices at `position`, if any does."""
    if not position.is_affine:
        return None
    _, rows, columns = shape
    batch_stride, row_stride, column_stride = map(position.coefficient, axis_variables(shape))
    if batch_stride >= 0 and (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        return MatrixLayout(dtype, rows, columns, "row", max(row_stride, columns), batch_stride)
    if batch_stride >= 0 and (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1):
        return MatrixLayout(dtype, rows, columns, "column", max(column_stride, rows), batch_stride)
    return None


def dense_layout(shape: Shape, dtype: DType) -> MatrixLayout:
    layout = strided_layout(shape, identity_position(shape), dtype)
    assert layout
    return layout


def as_byte_matrices(left: Value, right: Value) -> tuple[Matrices, Matrices]:
    """Operands of one byte, which the library takes only if they are aligned and contiguous along the sum."""
    a, b = _aligned_rows(left), _aligned_rows(movement.transposed(right))
    return a, replace(b, layout=b.layout.transposed)


def _aligned_rows(operand: Value) -> Matrices:
    found = as_matrices(operand, operand.dtype)
    if found.layout.order == "row" and found.layout.suits_byte_products and found.offset % BYTE_PRODUCT_UNIT == 0:
        return found
    return Matrices(operand, 0, dense_layout(operand.shape, operand.dtype))


def is_wasteful_base(base: Value, part: Value, dtype: DType) -> bool:
    """Whether `base` is computed on the fly, or converted, and would be stored whole for a small part's sake."""
    computed = base.dtype != dtype or isinstance(base.op, ops.Elementwise | ops.Gather)
    return computed and base.type.size > 4 * part.type.size


def as_matrices(operand: Value, dtype: DType) -> Matrices:
    """Where a library finds this batch of matrices in `dtype`: inside what it views, or in a copy."""
    if isinstance(operand.op, ops.View):
        base, position = operand.operands[0], operand.op.map.position
        layout = strided_layout(operand.shape, position, dtype)
        if layout and not is_wasteful_base(base, operand, dtype):
            return Matrices(build.convert(base, dtype), position.constant, layout)
        minor = next((atom for atom, stride in position.terms if stride == 1), None)
        if minor and minor.variables == {axis_variables(operand.shape)[1]}:  # copy without transposing
            batch, rows, columns = operand.shape
            layout = MatrixLayout(dtype, rows, columns, "column", rows, rows * columns * (batch > 1))
            return Matrices(build.convert(movement.transposed(operand), dtype), 0, layout)
    return Matrices(build.convert(operand, dtype), 0, dense_layout(operand.shape, dtype))
