"""Convolution: any order of dimensions and either kind of group, as views around one operation."""

from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Complex, Tensor, convert, partwise
from braze.frontend.products import operand_type, product_type, stated_precision
from braze.frontend.windows import read_windows
from braze.ir import build, movement
from braze.ir.convolution import Convolution, Sweep
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.types import F32, component_type
from braze.jax_compat.mlir import stablehlo


def _grouped_image(image: Value, batch_groups: int, feature_groups: int) -> Value:
    """Reshapes [batch, *space, feature] to [batch, *space, group, feature]. One of the two counts is 1."""
    batch, *space, features = image.shape
    split = movement.reshape(image, (batch_groups, batch // batch_groups, *space, features))
    moved = movement.transpose(split, [*range(1, len(space) + 2), 0, len(space) + 2])
    groups = batch_groups * feature_groups
    return movement.reshape(moved, (batch // batch_groups, *space, groups, features // feature_groups))


def _real_convolution(op: Instruction, image: Value, kernel: Value) -> Value:
    result = component_type(op.type.dtype)
    if not (image.type.size and kernel.type.size):
        return build.full(op.type.shape, 0, result)
    order = stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    image_axes = [order.input_batch_dimension, *order.input_spatial_dimensions, order.input_feature_dimension]
    kernel_axes = [order.kernel_output_feature_dimension, *order.kernel_spatial_dimensions]
    result_axes = [order.output_batch_dimension, *order.output_spatial_dimensions, order.output_feature_dimension]

    common = operand_type(image.dtype, kernel.dtype, result)
    precision = stated_precision(op) if common == F32 else "default"

    image = movement.transpose(build.convert(image, common), image_axes)
    image = _grouped_image(image, op.value("batch_group_count"), op.value("feature_group_count"))
    kernel = movement.transpose(build.convert(kernel, common), [*kernel_axes, order.kernel_input_feature_dimension])
    kernel = movement.reverse(kernel, [axis + 1 for axis, flag in enumerate(op.integers("window_reversal")) if flag])
    groups = image.shape[-2]
    kernel = movement.reshape(kernel, (groups, kernel.shape[0] // groups, *kernel.shape[1:]))

    windows = read_windows(op, kernel.shape[2:-1], "lhs_dilation", "rhs_dilation")
    sweeps = tuple(
        Sweep(window.count(extent), window.stride, window.dilation, window.low, window.input_dilation)
        for window, extent in zip(windows, image.shape[1:])
    )
    (total,) = make(Convolution(sweeps, product_type(common, result), precision), image, kernel)
    merged = movement.reshape(build.convert(total, result), tuple(op.type.shape[axis] for axis in result_axes))
    return movement.broadcast(merged, op.type.shape, result_axes)


def _convolution(op: Instruction, image: Tensor, kernel: Tensor) -> Tensor:
    convolve = partwise(_real_convolution)
    if isinstance(image, Complex) and isinstance(kernel, Complex):
        straight = convolve(op, image, kernel)
        crossed = convolve(op, image, Complex(kernel.imag, kernel.real))
        assert isinstance(straight, Complex) and isinstance(crossed, Complex)
        real, imag = build.apply(Fn.SUB, straight.real, straight.imag), build.apply(Fn.ADD, crossed.real, crossed.imag)
        return convert(Complex(real, imag), op.type.dtype)
    return convert(convolve(op, image, kernel), op.type.dtype)


RULES: Rules = {"stablehlo.convolution": _convolution}
