"""Shards the operations that move elements by known distances, by exchanging halos."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from braze.frontend import convolution, windows
from braze.frontend.importer import Instruction
from braze.frontend.items import Item, Tensor, convert, partwise
from braze.frontend.sharding.factors import Factors, Role, Shapes
from braze.frontend.sharding.halos import Along, stretch, under_windows
from braze.frontend.sharding.reshard import counted_from, offset
from braze.frontend.sharding.site import Sharder, Sharders, Site
from braze.frontend.windows import Window, read_windows
from braze.ir import build, movement
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import I32
from braze.jax_compat.mlir import stablehlo

_EDGES = ("edge_padding_low", "edge_padding_high", "interior_padding")


def _shifting(moves: Callable[[Instruction, Shapes, int], object]) -> Callable[[Instruction, Shapes], Factors]:
    """Each dimension is one factor. `moves` tells whether elements move along it."""

    def factors(op: Instruction, given: Shapes) -> Factors:
        dimensions = range(len(given.results[0]))
        return given.sharing(dimensions, {each: Role.SHIFTED for each in dimensions if moves(op, given, each)})

    return factors


def _sharded(site: Site, operand: int = 0) -> Iterator[Along]:
    extents = site.shapes.operands[operand]
    return (Along(each, axes, extents[each]) for each, axes in enumerate(site.layouts[operand].dimensions) if axes)


def _slice(site: Site, shard: Value) -> Value:
    ranges = list(map(range, *map(site.integers, ("start_indices", "limit_indices", "strides"))))
    sharded = list(_sharded(site))
    local = [range(shard.shape[d]) if site.layouts[0].dimensions[d] else taken for d, taken in enumerate(ranges)]
    shard = movement.strided_slice(shard, local)
    for along in sharded:
        taken, length = ranges[along.dimension], site.type.shape[along.dimension]
        span = (length - 1) * taken.step + 1
        shard = stretch(shard, along._replace(extent=taken[-1] + 1), taken.start, length * taken.step, span)
        shard = movement.slice_axis(shard, along.dimension, range(0, span, taken.step))
    return shard


def _reverse(site: Site, shard: Value) -> Value:
    for along in _sharded(site):
        if along.dimension in site.integers("dimensions"):
            length = shard.shape[along.dimension]
            shard = stretch(shard, along, along.extent - length, -length, length)
    return movement.reverse(shard, site.integers("dimensions"))


def _concatenate(site: Site, *shards: Value) -> Value:
    dimension = site.value("dimension")
    if not (axes := site.made[0].dimensions[dimension]):
        return movement.concatenate(shards, dimension)
    length, extents = site.type.shape[dimension], [shape[dimension] for shape in site.shapes.operands]
    index, joined = counted_from(offset(axes, length), site.type.shape, dimension), None
    for shard, extent, start in zip(shards, extents, accumulate(extents, initial=0)):
        piece = stretch(shard, Along(dimension, axes, extent), -start, length, length)
        joined = build.select(build.apply(Fn.LT, index, start), joined, piece) if joined else piece
    assert joined
    return joined


def _with_halos(
    site: Site, operand: int, shard: Tensor, fill: Tensor, given: Sequence[Window]
) -> tuple[Tensor, list[Window]]:
    """The shard with the halos that a window along each dimension needs, and the windows for that shard."""
    local = list(given)
    for along in _sharded(site, operand):
        if given[along.dimension] != Window():
            shard, local[along.dimension] = _extended(
                shard, along, given[along.dimension], site.type.shape[along.dimension], fill
            )
    return shard, local


def _extended(shard: Tensor, along: Along, window: Window, number: int, fill: Tensor) -> tuple[Tensor, Window]:
    """`under_windows`, for complex numbers too."""
    local = []

    def part(values: Value, filler: Value) -> Value:
        taken, window_there = under_windows(values, along, window, number, filler)
        local.append(window_there)
        return taken

    return partwise(part)(shard, fill), local[0]


def _pad(site: Site, shard: Tensor, fill: Tensor) -> Tensor:
    given = [Window(low=low, high=high, input_dilation=gap + 1) for low, high, gap in zip(*map(site.integers, _EDGES))]
    shard, local = _with_halos(site, 0, shard, fill, given)
    return partwise(movement.pad)(shard, fill, [(each.low, each.high, each.input_dilation - 1) for each in local])


def _set_windows(site: Site, local: Sequence[Window], input_dilation: str) -> None:
    site.changed["padding"] = np.array([(each.low, each.high) for each in local], np.int64).reshape(-1, 2)
    site.changed[input_dilation] = [each.input_dilation for each in local]


def _pooling_windows(op: Instruction) -> list[Window]:
    return read_windows(op, op.integers("window_dimensions"), "base_dilations", "window_dilations")


def _pooling_factors(op: Instruction, given: Shapes) -> Factors:
    """A window as long as the array, as in a cumulative sum, would need all of it as a halo."""
    pairs = enumerate(zip(_pooling_windows(op), given.operands[0]))
    roles = {d: Role.SHIFTED if each.size < extent else Role.WHOLE for d, (each, extent) in pairs if each != Window()}
    return given.sharing(range(len(given.results[0])), roles)


def _pool(site: Site, *operands: Tensor) -> Item | list[Item]:
    given, number = _pooling_windows(site), len(site.types)
    extended = [_with_halos(site, each, operands[each], operands[number + each], given) for each in range(number)]
    _set_windows(site, extended[0][1], "base_dilations")
    return windows.RULES["stablehlo.reduce_window"](site, *(shard for shard, _ in extended), *operands[number:])


def _unpooling_factors(op: Instruction, given: Shapes) -> Factors:
    """Only a dimension that its windows tile exactly can be sharded."""
    sizes: dict[object, int] = {}
    image, source = list[object](), list[object]()
    for d, (window, extent, number) in enumerate(zip(_pooling_windows(op), *given.operands[:2])):
        tiles = window == Window(window.size, window.size) and extent == number * window.size
        sizes |= {d: number, ~d: window.size}
        image.append((d, ~d) if tiles else None)
        source.append(d if tiles and number > 1 else None)
    return given.labelled([image, source], [image], {~d: Role.WHOLE for d in range(len(image))}, sizes)


class _Convolution:
    def __init__(self, op: Instruction, given: Shapes) -> None:
        n = self.numbers = stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
        self.spaces = list(zip(n.input_spatial_dimensions, n.kernel_spatial_dimensions, n.output_spatial_dimensions))
        self.windows = read_windows(
            op, [given.operands[1][k] for _, k, _ in self.spaces], "lhs_dilation", "rhs_dilation"
        )
        self.grouping = "batch_group_count" if op.value("batch_group_count") > 1 else "feature_group_count"


def _convolution_factors(op: Instruction, given: Shapes) -> Factors:
    """A kernel that is longer than the result, as in the gradient of a kernel, is summed over as in a product."""
    conv, (kernel_shape, result_shape) = _Convolution(op, given), (given.operands[1], given.results[0])
    n, groups, by_batch = conv.numbers, op.value(conv.grouping), conv.grouping == "batch_group_count"
    sizes: dict[object, int] = {
        "group": groups,
        "batch": result_shape[n.output_batch_dimension],
        "in": kernel_shape[n.kernel_input_feature_dimension],
        "out": result_shape[n.output_feature_dimension] // groups,
    }
    image: dict[int, object] = {
        n.input_batch_dimension: ("group", "batch") if by_batch else ("batch",),
        n.input_feature_dimension: ("in",) if by_batch else ("group", "in"),
    }
    kernel: dict[int, object] = {
        n.kernel_input_feature_dimension: ("in",),
        n.kernel_output_feature_dimension: ("group", "out"),
    }
    result: dict[int, object] = {n.output_batch_dimension: ("batch",), n.output_feature_dimension: ("group", "out")}
    roles: dict[object, Role] = {"in": Role.SUMMED}
    for space, ((i, k, o), window) in enumerate(zip(conv.spaces, conv.windows)):
        if window.size <= result_shape[o]:
            image[i], result[o], sizes[space], roles[space] = space, space, result_shape[o], Role.SHIFTED
        elif window.input_dilation == 1 and not any(op.integers("window_reversal")):
            image[i], kernel[k], sizes[space] = space, space, window.size
            roles[space] = Role.SHIFTED | Role.SUMMED | Role.EVEN
    labels = [[each.get(d) for d in range(len(result_shape))] for each in (image, kernel, result)]
    return given.labelled(labels[:2], labels[2:], roles, sizes)


def _convolve(site: Site, image: Tensor, kernel: Tensor) -> Item | list[Item]:
    conv, zero = _Convolution(site, site.shapes), convert(build.constant(0, I32), image.dtype)
    local, n, sharded = list(conv.windows), conv.numbers, {along.dimension: along for along in _sharded(site)}
    for space, ((i, k, o), window) in enumerate(zip(conv.spaces, conv.windows)):
        if i in sharded and site.layouts[1].dimensions[k]:  # the kernel and the result exchange their parts
            swapped = window._replace(size=site.type.shape[o], stride=window.dilation, dilation=window.stride)
            image, local[space] = _extended(image, sharded[i], swapped, kernel.shape[k], zero)
        elif i in sharded:
            image, local[space] = _extended(image, sharded[i], window, site.type.shape[o], zero)
    _set_windows(site, local, "lhs_dilation")
    site.changed["feature_group_count"] = (
        image.shape[n.input_feature_dimension] // kernel.shape[n.kernel_input_feature_dimension]
    )
    site.changed["batch_group_count"] = (
        image.shape[n.input_batch_dimension] // site.type.shape[n.output_batch_dimension]
    )
    return convolution.RULES["stablehlo.convolution"](site, image, kernel)


SHARDERS: Sharders = {
    "stablehlo.concatenate": Sharder(_shifting(lambda op, _, d: d == op.value("dimension")), partwise(_concatenate)),
    "stablehlo.convolution": Sharder(_convolution_factors, _convolve, multiplies=True),
    "stablehlo.pad": Sharder(_shifting(lambda op, _, d: any(op.integers(name)[d] for name in _EDGES)), _pad),
    "stablehlo.reduce_window": Sharder(_pooling_factors, _pool),
    "stablehlo.reverse": Sharder(_shifting(lambda op, _, d: d in op.integers("dimensions")), partwise(_reverse)),
    "stablehlo.select_and_scatter": Sharder(_unpooling_factors),
    "stablehlo.slice": Sharder(
        _shifting(lambda _, given, d: given.operands[0][d] != given.results[0][d]), partwise(_slice)
    ),
}
