"""Gives a matrix product to a generated kernel on tensor cores, which the planner fuses with its consumers.

    %2 = dot %0: bf16[1,512,65536], %1: bf16[1,65536,256]

has too few tiles to fill the GPU, so it is also cut along its depth (split-K):

    %3 = tileddot bounded (broadcast %0), (broadcast %1), (iota 2048*d0), (iota 2048*d0 + 2048) : f32[32,512,256]
    %2 = convert (reduce add %3)
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import NamedTuple

from braze.cost.tensor_cores import GRANULE, Work, best_tiling, library_clocks, pass_clocks
from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import unflatten
from braze.ir.factors import factorise, invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.interning import memoised
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import BF16, F16, F32, I8, I32, U8, DType
from braze.passes.contractions.boxes import axis_of_unit_stride, contiguous_axis
from braze.passes.contractions.operands import for_tma, for_workers, is_in_place, is_light_conversion, worker_clocks
from braze.passes.contractions.ops import TiledDot
from braze.passes.contractions.segments import grouped_product, summed_product
from braze.passes.contractions.symmetry import along_depth, are_transposes
from braze.passes.patterns import as_view, function_of, only_user
from braze.passes.products.library_calls import allows_tf32, dimensions
from braze.passes.products.lower import goes_to_library, has_ragged_short_rows
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.libraries.matmul import FLOAT8
from braze.runtime.target import Target

_DEPTH_AXES = 2, 1
_SMALL_TF32 = (1 << 24) - 1
"""The multiplications up to which float32 is better left to ordinary kernels."""
_TF32_PRODUCTS_PER_CLOCK = 1024
_LIBRARY_SLOWING = (0.0, 0.45, 1.0)
"""The share by which cuBLASLt's TF32 misses the limit, by how many operands are contiguous across the sum."""
_LARGEST_EXTENT = 2**31 - 1024
"""TMA's coordinates have 32 bits."""


def suits_tensor_cores(node: Node, target: Target, unstored: Value | None = None) -> bool:
    """`unstored` is an operand that TMA will not copy, which may therefore have any size."""
    if not isinstance(node.op, ops.Dot) or not target.has_asynchronous_copies:
        return False
    dtype, has_bytes = node.operands[0].dtype, target.has_warpgroup_products
    floats = dtype in (BF16, F16) or allows_tf32(node, target) or (has_bytes and dtype in FLOAT8)
    return (
        (node.op.dtype in (BF16, F16, F32) if floats else has_bytes and dtype in (I8, U8) and node.op.dtype == I32)
        and all(0 < operand.type.size < 8 * _LARGEST_EXTENT for operand in node.operands if operand is not unstored)
        and (max(dimensions(node)) < _LARGEST_EXTENT)
    )


def leaves_ordinary_kernels(node: Node, target: Target, in_loop: bool) -> bool:
    """Whether a product is large enough for tensor cores or for the library."""
    if suits_tensor_cores(node, target):
        return goes_to_library(node, target, in_loop=in_loop, small=_SMALL_TF32)
    return goes_to_library(node, target, in_loop=in_loop)


class _Way(Enum):
    """How an operand reaches the tensor cores."""

    COPIED = "by TMA"
    TURNED = "by TMA with its rows contiguous, and then through registers"
    COMPUTED = "by workers"


class _Choice(NamedTuple):
    swapped: bool
    """Whether it computes the transposed result."""
    ways: tuple[_Way, ...]
    parts: int
    is_symmetric: bool
    beats_library: bool = True


@memoised
def direct_clocks(work: Work, target: Target) -> tuple[float, int]:
    """The clocks that a product takes at best, and the parts into which its depth is then cut."""

    def clocks(parts: int) -> float:
        depth = min(round_up(ceil_div(work.depth, parts), GRANULE), work.depth)
        best = best_tiling(work._replace(batch=work.batch * parts, depth=depth, bounded=parts > 1), target)
        assert best
        partials = 4 * parts * work.batch * work.rows * sum(work.widths)
        return best[0] + (parts > 1) * pass_clocks(1.5 * partials, target)

    tiles = work.batch * ceil_div(work.rows, GRANULE) * ceil_div(work.widths[0], 256)
    most = min(work.depth // (2 * GRANULE), 2 * target.cores // tiles)
    counts = {1, *(count for count in (2, 3, 4, 6, 8, 16, 33, 66, 132, most, most // 2) if 1 < count <= most)}
    return min((clocks(parts), parts) for parts in counts)


def _terms_in_memory_order(left: Value, right: Value) -> tuple[Value, Value]:
    """A sum over several axes may take them in any order. This is that of the larger operand's memory."""
    larger, axis = max((left, 2), (right, 1), key=lambda pair: pair[0].type.size)
    position, depth = as_view(larger)[1], axis_variables(larger.shape)[axis]
    if depth not in (split := factorise([position])):
        return left, right
    position = position.substitute(split)
    digits = sorted(split[depth].variables, key=lambda digit: (-abs(position.coefficient(digit)), digit.key))

    def reordered_terms(operand: Value, axis: int) -> Value:
        point = axes(operand.shape)
        point[axis] = split[depth].substitute(unflatten(point[axis], digits))
        return movement.view(operand, operand.shape, point)

    return (reordered_terms(left, 2), reordered_terms(right, 1)) if position.is_affine else (left, right)


def _ways(operand: Value, axis: int, target: Target) -> Iterator[tuple[_Way, float]]:
    """Each way, with the clocks that it takes beforehand. `axis` is the depth."""
    storing, is_light = pass_clocks(2 * operand.type.nbytes, target), is_light_conversion(operand)
    in_place = is_in_place(operand, axis)
    # What is computed must be stored in any case, and its kernel can as well write it in another layout.
    relaying = storing / 2 if function_of(as_view(operand)[0]) else storing
    yield _Way.COPIED, storing if is_light else relaying * (not in_place)
    if is_light or not in_place:
        yield _Way.COMPUTED, 0
    if operand.dtype == F32 and not in_place and contiguous_axis(operand) != axis:
        # Other products are likely to share a copy that only aligns it.
        yield _Way.TURNED, storing if is_light else relaying / 2 * (not is_in_place(operand, 3 - axis))


def _rereads_narrow_lines(left: Value, right: Value) -> bool:
    """Whether every block loads a left operand whose lines are mostly past its end, which TMA is slow to fill."""
    is_narrow = contiguous_axis(left) == 1 and left.shape[1] * left.dtype.itemsize < LINE_BYTES
    return is_narrow and left.dtype.itemsize == 2 and right.shape[2] >= 8 * GRANULE and not is_light_conversion(right)


def _choose(node: Node, operands: Sequence[Value], graph: Graph, target: Target) -> _Choice:
    (batch, m, n, k), dtype = dimensions(node), operands[0].dtype
    product, user = node.results[0], only_user(node.results[0], graph)
    landing = invert(user.op.map, product.shape) if user and isinstance(user.op, ops.View) else None
    lands_swapped = landing is not None and axis_of_unit_stride(landing, product.shape) == 1
    plain = Work(batch, m, k, dtype.itemsize, (n,), promotes=dtype in FLOAT8)

    def priced(ways: tuple[_Way, ...], before: float, is_symmetric: bool = False) -> tuple[float, _Choice]:
        """Only the left operand can be turned. If the result then lands transposed, that takes a pass of its own."""
        swapped = ways[1] is _Way.TURNED or (lands_swapped and ways[0] is not _Way.TURNED)
        left, right = ((way is _Way.COMPUTED) * worker_clocks(each) for way, each in zip(ways, operands))
        rows, columns, computed = (n, m, (right, left)) if swapped else (m, n, (left, right))
        work = plain._replace(rows=rows, widths=(columns,), computed=computed, is_symmetric=is_symmetric)
        clocks, parts = direct_clocks(work._replace(turns_left=_Way.TURNED in ways), target)
        after = pass_clocks(2 * product.type.nbytes, target) * (swapped != lands_swapped)
        return before + clocks + after, _Choice(swapped, ways, parts, is_symmetric)

    left_ways, right_ways = (dict(_ways(each, axis, target)) for each, axis in zip(operands, _DEPTH_AXES))
    pairs = (ways for ways in itertools.product(left_ways, right_ways) if ways.count(_Way.TURNED) < 2)
    options, copied = [priced(ways, left_ways[ways[0]] + right_ways[ways[1]]) for ways in pairs], _Way.COPIED
    if m > GRANULE and are_transposes(*operands):  # One copy serves as both operands.
        options.append(priced((copied, copied), left_ways[copied], is_symmetric=True))
    clocks, choice = min(options, key=lambda option: option[0])
    # The library takes aligned operands in any order, but cannot finish the result.
    finishing = pass_clocks(product.type.nbytes, target)
    unplaced = [each for each, axis in zip(operands, _DEPTH_AXES) if not is_in_place(each, axis)]
    unaligned = [each for each in unplaced if not is_in_place(each, contiguous_axis(each))]
    if not target.has_warpgroup_products:
        stored = [each for each in operands if each in unaligned or is_light_conversion(each)]
        library = library_clocks(plain, target) + sum(pass_clocks(2 * each.type.nbytes, target) for each in stored)
    elif dtype == F32 and unplaced and not unaligned:
        slowing = _LIBRARY_SLOWING[len(unplaced)] * batch * m * n * k / (_TF32_PRODUCTS_PER_CLOCK * target.cores)
        library = priced((copied, copied), slowing)[0]
    else:
        return choice._replace(beats_library=bool(unaligned) or not _rereads_narrow_lines(*operands))
    return choice._replace(beats_library=clocks <= library + finishing)


def _in_parts(op: TiledDot, left: Value, right: Value, parts: int) -> Value:
    (batch, rows, depth), length = left.shape, round_up(ceil_div(left.shape[2], parts), GRANULE)
    parts = ceil_div(depth, length)

    def repeated(operand: Value) -> Value:
        shape = (parts * batch, *operand.shape[1:])
        member, *point = axes(shape)
        return movement.view(operand, shape, [member % batch, *point])

    shape = parts * batch, ceil_div(rows, GRANULE)
    bounds = (build.iota(shape, (axes(shape)[0] // batch + end) * length, I32) for end in (0, 1))
    in_parts = replace(op, bounded=True, dtype=I32 if op.dtype == I32 else F32, shared_by=parts)
    (partials,) = make(in_parts, repeated(left), repeated(right), *bounds)
    total = build.reduce(Fn.ADD, movement.reshape(partials, (parts, batch, rows, right.shape[2])), [0])
    return build.convert(total, op.dtype)


def _tiled(dtype: DType, left: Value, right: Value, choice: _Choice) -> Value:
    left, right = (
        for_workers(each) if way is _Way.COMPUTED else for_tma(each, 3 - axis if way is _Way.TURNED else axis)
        for each, axis, way in zip((left, right), _DEPTH_AXES, choice.ways)
    )
    if choice.swapped:
        left, right = movement.transposed(right), movement.transposed(left)
    op = TiledDot(False, dtype, is_symmetric=choice.is_symmetric)
    product = _in_parts(op, left, right, choice.parts) if choice.parts > 1 else make(op, left, right)[0]
    return movement.transposed(product) if choice.swapped else product


def _streams_a_matrix(node: Node) -> bool:
    """Whether a few rows meet a large matrix of 16 bits. From two rows, ordinary kernels cannot keep up with memory."""
    (_, m, n, k), dtype = dimensions(node), node.operands[0].dtype
    return dtype.itemsize == 2 and min(m, n) > 1 and min(max(m, n), k) >= 4 * GRANULE and max(m, n) * k >= 1 << 21


def wants_tiling(node: Node, target: Target, tuning: Tuning, in_loop: bool) -> bool:
    """Whether a product gets a kernel of its own on tensor cores, unless the library is quicker."""
    if tuning.tiled_products is False or not suits_tensor_cores(node, target):
        return False
    is_large = leaves_ordinary_kernels(node, target, in_loop) and not has_ragged_short_rows(node, target)
    is_large |= target.has_warpgroup_products and _streams_a_matrix(node)
    return is_large or bool(tuning.tiled_products)


def tile_products(graph: Graph, target: Target, tuning: Tuning, in_loop: bool = False) -> Graph:
    if not (target.has_asynchronous_copies and contains(graph, ops.Dot)):
        return graph
    wanted = {node for node in graph.nodes if wants_tiling(node, target, tuning, in_loop)}
    grouped = {product: node for node in graph.nodes if (product := summed_product(node, graph)) and product in wanted}

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.Scatter) and grouped.get(node.operands[1].node) is node:
            return [grouped_product(operands[0], *operands[1].operands, *operands[2:])]
        if node in wanted and node not in grouped:
            ordered = _terms_in_memory_order(*map(along_depth, operands, _DEPTH_AXES))
            if (choice := _choose(node, ordered, graph, target)).beats_library or tuning.tiled_products:
                return [_tiled(node.results[0].dtype, *ordered, choice)]
        return build.remake(op, operands)

    again = partial(tile_products, target=target, tuning=tuning)
    return rebuild_with_inner(graph, rule if wanted else None, again, in_loop)
