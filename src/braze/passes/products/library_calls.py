"""Builds the library call for a matrix product, with the work around it that the call can take in."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from braze.ir import build, movement, ops
from braze.ir.graph import Graph, Node, Value, make
from braze.ir.indexing import identity_position
from braze.ir.types import BF16, F32, F64, I8, I32, DType, TensorType
from braze.passes.library import LibraryOp, permits_tf32
from braze.passes.patterns import as_view
from braze.passes.products.epilogues import Epilogue, fused, reordered, rescaled
from braze.passes.products.host_calls import host_product
from braze.passes.products.matrix_layouts import as_byte_matrices, as_matrices, dense_layout
from braze.passes.products.scales import Unscaled, joint_scale, without_power_of_two
from braze.runtime.libraries.matmul import BYTE_PRODUCT_UNIT, E4M3, FLOAT8, Matmul
from braze.runtime.target import Target

SKINNY = 4
"""A product with a side no longer than this is generated."""
_MOST_WORKSPACE = 32 << 20
_FLOAT8_CAPABILITY = 89


@dataclass(frozen=True)
class Claim:
    """What one call computes, in terms of the graph before it is rewritten."""

    product: Node
    operands: tuple[Unscaled, Unscaled]
    operand_type: DType | None
    """None keeps each operand in its own type of one byte."""
    result_type: DType
    epilogue: Epilogue
    alpha: float = 1.0


def dimensions(node: Node) -> tuple[int, int, int, int]:
    (batch, m, k), n = node.operands[0].shape, node.operands[1].shape[2]
    return batch, m, n, k


def claim_product(node: Node, graph: Graph, target: Target, *, rewrites: bool, taken: Container[Node] = ()) -> Claim:
    """Without `rewrites`, the call rounds where the program does. `taken` end the epilogues of earlier calls."""
    product = node.results[0]
    left, right = (Unscaled(operand, operand.shape, identity_position(operand.shape)) for operand in node.operands)
    if node.operands[0].dtype == I8:
        return Claim(node, (left, right), None, I32, Epilogue(product, dense_layout(product.shape, I32)))
    if epilogue := _float8_epilogue(node, graph, target, rewrites):
        return Claim(node, (left, right), None, BF16, epilogue)
    operand_type, result_type = _library_types(node, target)
    epilogue, alpha = reordered(product, graph), 1.0
    if rewrites:
        (left, first), (right, second) = (
            (whole, 1.0) if as_view(operand)[0].node in taken else without_power_of_two(operand, graph)
            for operand, whole in zip(node.operands, (left, right))
        )
        alpha = first * second
        if result_type == product.dtype:
            epilogue = fused(epilogue, product, graph, coarse=result_type != F32 or allows_tf32(node, target))
    return Claim(node, (left, right), operand_type, result_type, epilogue, alpha)


def _float8_epilogue(node: Node, graph: Graph, target: Target, rewrites: bool) -> Epilogue | None:
    """The epilogue of a product that runs on float8 tensor cores, or None if it does not.

    Those keep only about 14 bits of a sum. So they serve only a program that multiplies float8 itself, without
    converting it first, and that rounds the result to bfloat16.
    """
    assert isinstance(node.op, ops.Dot)
    (_, _, n, k), product = dimensions(node), node.results[0]
    suits = target.capability >= _FLOAT8_CAPABILITY and n % BYTE_PRODUCT_UNIT == k % BYTE_PRODUCT_UNIT == 0
    dtypes = {operand.dtype for operand in node.operands}
    if not suits or E4M3 not in dtypes or not dtypes.issubset(FLOAT8):
        return None
    epilogue = rescaled(reordered(product, graph), graph) if rewrites else reordered(product, graph)
    if not epilogue.layout.suits_byte_products:
        epilogue = Epilogue(product, dense_layout(product.shape, product.dtype))
    if epilogue.result.dtype != BF16:
        return None
    return fused(epilogue, product, graph, coarse=True) if rewrites else epilogue


def _library_types(node: Node, target: Target) -> tuple[DType, DType]:
    """The nearest types of operands and result that the library takes, and that lose nothing."""
    operand, result = node.operands[0].dtype, node.results[0].dtype
    if F64 in (operand, result):
        return F64, F64
    if operand.itemsize == 1 and target.is_gpu:
        operand = BF16
    if operand == F32 or not target.is_gpu or (operand == BF16 and not target.has_bfloat16_and_tf32):
        return F32, F32
    return operand, result if result == operand else F32


def library_product(claim: Claim, new: Mapping[Value, Value], target: Target) -> Value:
    """`new` has the values that those of the claim have become."""
    left, right = (operand.view(new) for operand in claim.operands)
    if not target.is_gpu:
        product = host_product(left, right, claim.result_type, claim.epilogue, target)
        return build.convert(product, claim.epilogue.result.dtype)
    if claim.result_type != I32:
        return build.convert(_call(claim, left, right, new, target), claim.epilogue.result.dtype)
    batch, m, n, k = dimensions(claim.product)
    whole = 0, 0, 0
    deeper, wider = ((0, -extent % BYTE_PRODUCT_UNIT, 0) for extent in (k, n))
    left, right = movement.pad(left, 0, [whole, whole, deeper]), movement.pad(right, 0, [whole, deeper, wider])
    padded = build.undefined(TensorType((batch, m, right.shape[2]), I32))
    claim = replace(claim, epilogue=Epilogue(padded, dense_layout(padded.shape, I32)))
    return movement.slice_axis(_call(claim, left, right, new, target), 2, range(n))


def _call(claim: Claim, left: Value, right: Value, new: Mapping[Value, Value], target: Target) -> Value:
    epilogue, dtype = claim.epilogue, claim.operand_type
    batch, m, n, k = dimensions(claim.product)
    a, b = as_byte_matrices(left, right) if dtype is None else (as_matrices(left, dtype), as_matrices(right, dtype))
    factors = epilogue.factors
    tf32 = dtype is not None and allows_tf32(claim.product, target)
    call = Matmul(
        batch,
        a.layout,
        b.layout,
        replace(epilogue.layout, dtype=claim.result_type),
        compute="i32" if claim.result_type == I32 else "f64" if claim.result_type == F64 else "tf32" if tf32 else "f32",
        alpha=claim.alpha,
        beta=float(epilogue.addend is not None),
        bias=epilogue.bias is not None,
        activation=epilogue.activation,
        scaled=bool(factors),
    )
    operands = [a.value, b.value]
    if epilogue.addend:
        operands.append(new[epilogue.addend])
    if factors:
        operands.append(joint_scale(factors, new))
    if epilogue.bias:
        operands.append(build.view_at(new[epilogue.bias.value], (n,), epilogue.bias.position))
    # Splitting k needs room for several float32 copies of the result, and pays only if k is long.
    workspace = min(_MOST_WORKSPACE, (1 << 16) + 4 * batch * m * n * min(k // 256, 16))
    result = replace(epilogue.result.type, dtype=claim.result_type)
    return make(LibraryOp(call, (result,), (a.offset, b.offset), workspace), *operands)[0]


def allows_tf32(node: Node, target: Target) -> bool:
    assert isinstance(node.op, ops.Dot)
    wanted = permits_tf32(node.op.precision, node.results[0].type.size * node.operands[0].shape[2])
    return wanted and node.operands[0].dtype == F32 and target.has_bfloat16_and_tf32
