"""Matrix products: their types, precision and algorithms."""

from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Complex, Tensor, convert, partwise
from braze.frontend.mlir_types import element_type
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.types import BF16, BOOL, F32, F64, I8, I32, U8, DType, component_type, is_float, is_narrow_float
from braze.jax_compat.mlir import stablehlo
from braze.runtime.libraries.matmul import FLOAT8


def stated_precision(op: Instruction) -> ops.Precision:
    """The higher of those of the two operands."""
    stated = {stablehlo.PrecisionAttr(each).value for each in op.attribute("precision_config") or ()}
    return "full" if "HIGHEST" in stated else "tf32" if "HIGH" in stated else "default"


def operand_type(left: DType, right: DType, result: DType) -> DType:
    """One type to multiply in. It is as narrow as is exact, since narrow products are the fast ones."""
    floats = {dtype for dtype in (left, right) if is_float(dtype)}
    if not floats:
        if result == BOOL:
            return I32
        return left if left == right and left in (I8, U8) and result == I32 else result
    if F64 in (left, right, result):
        return F64
    if left == right:
        return left
    if len(floats) == 1 and is_float(result):
        floats.add(result)
    wide = {dtype for dtype in floats if dtype.itemsize > 1} or {BF16}
    return wide.pop() if len(wide) == 1 else F32


def product_type(operands: DType, result: DType) -> DType:
    """What the product itself yields: the result's type if hardware offers that, or else what it accumulates in."""
    if not is_float(operands):
        return I32 if result == BOOL else result
    if is_narrow_float(operands):
        return result if result == operands or (operands.itemsize == 1 and is_float(result)) else F32
    return operands


def _real_product(op: Instruction, left: Value, right: Value, result: DType) -> Value:
    if not left.shape[2]:
        return build.full((*left.shape[:2], right.shape[2]), 0, result)
    precision, accumulated = stated_precision(op), result
    if (attribute := op.attribute("algorithm")) is not None:
        algorithm = stablehlo.DotAlgorithm(attribute)
        names = [str(algorithm.lhs_precision_type), str(algorithm.rhs_precision_type)]
        if algorithm.num_primitive_operations > 1:  # several narrow products that stand in for one of float32
            names = ["f32", "f32"]
        precision = "tf32" if names == ["tf32", "tf32"] else "full"
        left, right = (
            build.convert(operand, F32 if name == "tf32" else element_type(name))
            for operand, name in zip((left, right), names)
        )
        accumulated = F64 if str(algorithm.accumulation_type) == "f64" else F32 if result == F64 else result
    if left.dtype in FLOAT8 and right.dtype in FLOAT8 and accumulated != F64:  # Tensor cores take any pair of these.
        return build.convert(make(ops.Dot(product_type(left.dtype, accumulated)), left, right)[0], result)
    common = operand_type(left.dtype, right.dtype, accumulated)
    dot = ops.Dot(product_type(common, accumulated), precision if common == F32 else "default")
    return build.convert(make(dot, build.convert(left, common), build.convert(right, common))[0], result)


def product(op: Instruction, left: Tensor, right: Tensor) -> Tensor:
    """[batch, m, k] times [batch, k, n], with the element type and the precision that `op` asks for."""

    @partwise
    def multiply(left: Value, right: Value) -> Value:
        return _real_product(op, left, right, component_type(op.type.dtype))

    if isinstance(left, Complex) and isinstance(right, Complex):
        (ac, ad), (bc, bd) = ([multiply(x, y) for y in (right.real, right.imag)] for x in (left.real, left.imag))
        return convert(Complex(build.apply(Fn.SUB, ac, bd), build.apply(Fn.ADD, ad, bc)), op.type.dtype)  # type: ignore[arg-type]
    return convert(multiply(left, right), op.type.dtype)


def _dot_general(op: Instruction, left: Tensor, right: Tensor) -> Tensor:
    numbers = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))

    def free(operand: Tensor, *taken: list[int]) -> list[int]:
        return [axis for axis in range(len(operand.shape)) if not any(axis in group for group in taken)]

    batch, contracted = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    left = partwise(movement.group_axes)(left, batch, free(left, batch, contracted), contracted)
    batch, contracted = numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions
    right = partwise(movement.group_axes)(right, batch, contracted, free(right, batch, contracted))
    return partwise(movement.reshape)(product(op, left, right), op.type.shape)


RULES: Rules = {"stablehlo.dot_general": _dot_general}
