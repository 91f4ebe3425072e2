"""Decides how each matrix product runs: as a multiply and a sum that kernels fuse, or in a library.

dot a[m, k], b[k, n]     =>      reduce add, (mul (view a)[m, k, n], (view b)[m, k, n]) along k
                         or      matmul a, b
"""

from collections.abc import Sequence
from functools import partial

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make
from braze.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, DType, is_float, is_integer
from braze.passes.patterns import as_view, function_of
from braze.passes.products.library_calls import SKINNY, Claim, claim_product, dimensions, library_product
from braze.passes.products.padding import pad_products
from braze.passes.products.split_k import split_long_products
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.target import Target

# Multiplications below which fusing gains more than a library does. Tensor cores make narrow floats cheap there.
_SMALL_ON_HOST, _SMALL_NARROW, _SMALL = 1 << 13, 1 << 21, 1 << 25
_RESIDENT = 64 * 64
"""In a loop, a product with a matrix this small is generated, so that the loop may become one kernel."""
_TINY = 2048
"""The multiplications of a product that would fill too little of any tile for tensor cores."""
_NARROWEST_TILE = 16
"""Up to this size of result, a long product of wide floats would leave most of the library's tiles empty."""
_SMALL_RAGGED = 24
"""Up to this size, the library is slow on a batch of float32 matrices whose rows are not whole vectors."""
_TALL, _SHORT_ROW, _SMALL_MATRIX = 1 << 17, 32, 600
"""The rows, their length, and the size of the other matrix, of a product whose rows are best taken as records."""
_LONGEST_INT8 = 1 << 17
"""No shorter sum overflows, so it does not matter whether the library wraps or saturates."""


def lower_products(graph: Graph, target: Target, *, epilogues: bool = True, generate: bool | None = None) -> Graph:
    """`generate` forces every product into kernels, or every one that can go there into the library."""
    if not contains(graph, ops.Dot):
        return graph
    if target.is_gpu:
        graph = split_long_products(pad_products(graph, target), target, lambda node: goes_to_library(node, target))
    return _lowered(graph, target, epilogues, generate, in_loop=False)


def _lowered(graph: Graph, target: Target, epilogues: bool, generate: bool | None, *, in_loop: bool) -> Graph:
    claims: dict[Node, Claim] = {}
    by_rows: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Dot) and goes_to_library(node, target, generate, in_loop):
            if generate is None and has_ragged_short_rows(node, target):
                by_rows.add(node)
                continue
            claim = claim_product(node, graph, target, rewrites=epilogues and target.is_gpu, taken=claims)
            claims[claim.epilogue.result.node] = claim
    claimed, new = {claim.product for claim in claims.values()}, Rebuilt()

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in claims:
            return [library_product(claims[node], new, target)]
        if node in claimed:  # it is built at the end of its epilogue, which drops this stand-in
            return make(op, *operands)
        if isinstance(op, ops.Dot) and node in by_rows:  # alone in its kernel, which nothing else could make slow
            return make(ops.Barrier(), _generated_product(op, *make(ops.Barrier(), *operands)))
        return [_generated_product(op, *operands)] if isinstance(op, ops.Dot) else build.remake(op, operands)

    again = partial(_lowered, target=target, epilogues=epilogues, generate=generate)
    return rebuild_with_inner(graph, rule, again, in_loop, new)


def goes_to_library(
    node: Node, target: Target, generate: bool | None = None, in_loop: bool = False, small: int = _SMALL
) -> bool:
    """A float32 product of at most `small` multiplications does not."""
    batch, m, n, k = dimensions(node)
    dtype = node.operands[0].dtype
    integers = (dtype, node.results[0].dtype) == (I8, I32) and target.is_gpu and k < _LONGEST_INT8
    if generate or not (integers or (is_float(dtype) and is_float(node.results[0].dtype))):
        return False
    if not target.is_gpu:
        return generate is False or (
            min(m, n) > SKINNY and k > 1 and max(m, n, k) > 2 * SKINNY and batch * m * n * k > _SMALL_ON_HOST
        )
    skinny = min(m, n, k) <= SKINNY or max(m, n, k) <= 2 * SKINNY or (in_loop and min(m, n) * k <= _RESIDENT)
    skinny |= m * n * k <= _TINY
    skinny |= dtype in (F32, F64) and max(m, n) <= _NARROWEST_TILE and k >= _NARROWEST_TILE**2
    skinny |= dtype == F32 and max(m, n, k) <= _SMALL_RAGGED and bool(n % 4 or k % 4)
    return generate is False or not (skinny or batch * m * n * k <= (small if dtype == F32 else _SMALL_NARROW))


def has_ragged_short_rows(node: Node, target: Target) -> bool:
    """Whether it takes many rows that are not whole vectors, which the library loads slowly, through a small matrix."""
    (batch, m, n, k), left = dimensions(node), node.operands[0]
    is_tall = batch == 1 and m >= _TALL and max(n, k) < _SHORT_ROW and n * k <= _SMALL_MATRIX
    vector = target.vector_bytes // left.dtype.itemsize
    return target.is_gpu and left.dtype in (F32, BF16, F16) and is_tall and bool(n % vector or k % vector)


def _generated_product(op: ops.Dot, left: Value, right: Value) -> Value:
    shape = (*left.shape, right.shape[2])
    if left.dtype == op.dtype == BOOL:
        multiply, add, wide = Fn.AND, Fn.OR, BOOL
    else:
        multiply, add, wide = Fn.MUL, Fn.ADD, _accumulator(left.dtype, op.dtype)
    spread = (
        movement.broadcast(_widened(operand, wide), shape, axes)
        for operand, axes in ((left, (0, 1, 2)), (right, (0, 2, 3)))
    )
    return build.convert(build.reduce(add, build.apply(multiply, *spread), [2]), op.dtype)


def _widened(operand: Value, wide: DType) -> Value:
    """Quantised weights go straight to the wide type, since a float of 16 bits holds them exactly."""
    base, position = as_view(operand)
    converted = function_of(base) is Fn.CONVERT and base.dtype in (BF16, F16)
    if converted and is_integer(base.operands[0].dtype) and base.operands[0].dtype.itemsize == 1 and is_float(wide):
        operand = build.view_at(base.operands[0], operand.shape, position)
    return build.convert(operand, wide)


def _accumulator(operand: DType, result: DType) -> DType:
    if is_integer(result) and not is_float(operand):
        return result
    return F64 if F64 in (operand, result) else F32 if is_float(operand) or is_float(result) else I32
