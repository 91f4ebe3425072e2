"""Decides how each convolution runs: as a matrix product, in a library, or as a multiply and a sum.

convolution image, kernel     =>      dot (view of the patches), kernel
                              or      reduce add, (mul (view image), (view kernel))
"""

import math
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.convolution import Convolution, Sweep
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.types import F64, is_float
from braze.passes.convolution.library_calls import library_convolution, swap_ends
from braze.passes.convolution.patches import product_of_patches
from braze.passes.convolution.sums import FEW_CHANNEL_PAIRS, as_sums, find_meetings, sum_type, zero_where_positive
from braze.passes.fallback import unless_any
from braze.passes.patterns import as_view
from braze.passes.replacement import replace_nodes
from braze.runtime.libraries.convolution import Unknown
from braze.runtime.target import Target

_SMALL = {True: 1 << 22, False: 1 << 19}
"""Multiplications below which a generated kernel is as good as a library, on a GPU and on `host`."""
_LARGE = 1 << 24
"""From so many, a generated kernel is worth the longer code of strips."""
_FEW_MET = 4
"""An image so many times smaller than its kernel, as in a second derivative, slides over the kernel instead."""
_FEW_CHANNELS, _MOST_OVERLAP = 16, 5
"""With fewer channels cuDNN is slow, and so patches may be stored that take so many times the image's memory."""
_MOST_SHARES = 16
"""The most shares for each result. With more, a spaced image gets its zeros instead, which takes less memory."""


def lower_convolutions(graph: Graph, target: Target, *, generate: bool | None = None) -> Graph:
    """`generate` forces every convolution into kernels, or every one that can go there into the library."""

    def lowered(node: Node, op: Convolution, new: Rebuilt) -> list[Value]:
        image, kernel = new.of(node.operands)
        return [_lowered(op, image, kernel, target, generate)]

    found = {node: node.op for node in graph.all_nodes() if isinstance(node.op, Convolution)}
    return replace_nodes(graph, found, lowered)


def _lowered(op: Convolution, image: Value, kernel: Value, target: Target, generate: bool | None) -> Value:
    taps, space = kernel.shape[2:-1], image.shape[1:-2]
    pointwise = all(count == 1 and sweep == Sweep(n) for sweep, count, n in zip(op.sweeps, taps, space))
    if pointwise or (taps == space and all(sweep == Sweep(1) for sweep in op.sweeps)):
        return _as_product(op, image, kernel)
    unknown = _unknown(op, image, kernel)
    spaced = any(sweep.spacing > 1 for sweep in op.sweeps)
    channel_pairs = kernel.shape[1] * image.shape[0 if unknown == "filter" else -1]
    work = image.shape[0] * kernel.type.size * math.prod(sweep.positions / sweep.spacing for sweep in op.sweeps)
    pays = channel_pairs >= FEW_CHANNEL_PAIRS and work > _SMALL[target.is_gpu]
    wanted = pays if generate is None else not generate
    if target.is_gpu and generate is None and wanted and _suits_patches(op, image, kernel, unknown, work):
        return _by_products(op, image, kernel, unknown)
    meets_few_taps = (unknown == "filter" and spaced) or _FEW_MET * math.prod(space) <= math.prod(taps)
    if meets_few_taps and all(sweep.dilation == 1 for sweep in op.sweeps):
        exact = not is_float(image.dtype) or all(map(_stays_on_kernel, op.sweeps, space, taps))
        if exact or wanted or work > _LARGE:
            exchanged = _with_operands_exchanged(op, image, kernel, target, generate)
            return exchanged if exact else _without_stray_nans(op, image, kernel, exchanged)
    if not (wanted and is_float(image.dtype)):
        return as_sums(op, image, kernel, in_strips=target.is_gpu and work >= _LARGE)
    if not target.is_gpu:
        return _by_products(op, image, kernel, unknown)
    # cuDNN's frontend scales every result by a float32 one, which its float64 engines misread.
    fits = len(op.sweeps) <= 3 and image.dtype != F64
    found, has_zeros = library_convolution(op, image, kernel, unknown, work, target) if fits else (None, False)
    if found and has_zeros:
        return _without_stray_nans(op, image, kernel, found)
    return found or as_sums(op, image, kernel)


def _by_products(op: Convolution, image: Value, kernel: Value, unknown: Unknown) -> Value:
    spacing = math.prod(sweep.spacing for sweep in op.sweeps)
    if spacing > 1 and math.prod(kernel.shape[2:-1]) <= _MOST_SHARES * spacing:
        return _sum_of_shares(op, image, kernel)
    return product_of_patches(op, image, kernel, unknown)


def _suits_patches(op: Convolution, image: Value, kernel: Value, unknown: Unknown, work: float) -> bool:
    """Whether a GPU should store the patches and multiply them as matrices. That is so if they do not overlap. It is
    also so for few channels or long strides, on which cuDNN can be a hundred times slower, unless they are too many.
    """
    if any(sweep.spacing > 1 for sweep in op.sweeps) != (unknown == "image") or not is_float(image.dtype):
        return False
    (result,), outputs = op.result_types([image.type, kernel.type]), kernel.shape[1]
    pictures, summed, channels, width, strides = {
        "output": (image.type, result, image.shape[-1], outputs, [sweep.stride for sweep in op.sweeps]),
        "filter": (image.type, kernel.type, image.shape[0], outputs, [sweep.dilation for sweep in op.sweeps]),
        "image": (result, image.type, outputs, image.shape[-1], [sweep.spacing for sweep in op.sweeps]),
    }[unknown]
    patches, is_awkward = work / width, channels < _FEW_CHANNELS or max(strides) > 2
    # With fewer taps, most of the result is zero. With more, the patches would hold the zeros of the spaced image.
    if unknown == "image" and not 1 <= math.prod(kernel.shape[2:-1]) / math.prod(strides) <= _MOST_SHARES:
        return False
    return patches <= (max(_MOST_OVERLAP * pictures.size, summed.size) if is_awkward else pictures.size)


def _unknown(op: Convolution, image: Value, kernel: Value) -> Unknown:
    """Which part of an ordinary convolution this most resembles. Any answer is right; the best one is fast."""
    taps, positions = math.prod(kernel.shape[2:-1]), math.prod(sweep.positions for sweep in op.sweeps)
    position, variables = as_view(image)[1], axis_variables(image.shape)
    is_dilated = any(sweep.dilation > 2 for sweep in op.sweeps)
    batch_is_minor, features_are_minor = (position.stride(variables[axis]) == 1 for axis in (0, -1))
    if (taps > positions and not features_are_minor) or (batch_is_minor and (4 * taps > positions or is_dilated)):
        return "filter"
    backwards = any(stride < 0 for _, stride in as_view(kernel)[1].terms)
    if all(sweep.stride == 1 for sweep in op.sweeps) and (backwards or any(s.spacing > 1 for s in op.sweeps)):
        return "image"
    return "output"


def _as_product(op: Convolution, image: Value, kernel: Value) -> Value:
    """A window of one element, or of the whole image, makes a convolution a matrix product."""
    (result,) = op.result_types([image.type, kernel.type])
    space = range(1, len(op.sweeps) + 1)
    rows, summed = ([0], [*space]) if kernel.shape[2:-1] == image.shape[1:-2] else ([0, *space], [])
    left = movement.group_axes(image, [len(space) + 1], rows, [*summed, len(space) + 2])
    right = movement.group_axes(kernel, [0], range(2, len(kernel.shape)), [1])
    (product,) = make(ops.Dot(op.dtype, op.precision), left, right)
    return movement.reshape(movement.transpose(product, (1, 0, 2)), result.shape)


def _stays_on_kernel(sweep: Sweep, extent: int, taps: int) -> bool:
    """Whether each element meets a tap at every position."""
    first, last = sweep.low - (sweep.positions - 1) * sweep.stride, sweep.low + (extent - 1) * sweep.spacing
    return first >= 0 and last < taps


def _without_stray_nans(op: Convolution, image: Value, kernel: Value, quick: Value) -> Value:
    """Zeros in place of taps spread an element that is not finite to windows that do not cover it."""
    is_nan = build.apply(Fn.NE, quick, quick)
    return unless_any(is_nan, [quick], lambda *given: [as_sums(op, *given)], [image, kernel])[0]


def _with_operands_exchanged(
    op: Convolution, image: Value, kernel: Value, target: Target, generate: bool | None
) -> Value:
    """Slide the image over the kernel instead, so that its padding takes no work and its spacing is a dilation."""
    space = range(1, len(op.sweeps) + 1)
    sweeps = tuple(Sweep(s.positions, s.stride, s.spacing, (s.positions - 1) * s.stride - s.low) for s in op.sweeps)
    new_image = movement.transpose(kernel, [1, *(axis + 1 for axis in space), 0, len(space) + 2])
    new_kernel = movement.transpose(image, [len(space) + 1, 0, *space, len(space) + 2])
    exchanged = _lowered(replace(op, sweeps=sweeps), new_image, new_kernel, target, generate)
    return movement.reverse(swap_ends(exchanged), space)


def _sum_of_shares(op: Convolution, image: Value, kernel: Value) -> Value:
    """For a spaced image: one product of each element with every tap, and then each result gathers its own."""
    rank, (groups, outputs, *taps, _) = len(image.shape), kernel.shape
    left = movement.group_axes(image, [rank - 2], range(rank - 2), [rank - 1])
    right = movement.group_axes(kernel, [0], [rank - 1], [*range(2, rank - 1), 1])
    (shares,) = make(ops.Dot(sum_type(op), op.precision), left, right)
    shares = movement.reshape(shares, (groups, *image.shape[:-2], *taps, outputs))

    shape, meetings = find_meetings(op, image, kernel)
    batch, *_, group, output = axes(shape)[:rank]
    places, chosen, excesses = [], [], []
    for (place, gap, tap), count, extent in zip(meetings, taps, image.shape[1:]):
        places.append(place // gap % extent)
        chosen.append(tap % count)
        excesses += [0 - place, place - (extent - 1) * gap, place % gap, tap - (count - 1)]
    terms = zero_where_positive(movement.view(shares, shape, [group, batch, *places, *chosen, output]), excesses)
    return build.convert(build.reduce(Fn.ADD, terms, range(rank, len(shape))), op.dtype)
