"""States a convolution as a matrix product with a view of the image's patches, which only a GPU stores."""

from braze.ir import movement, ops
from braze.ir.convolution import Convolution
from braze.ir.graph import Value, make
from braze.ir.indexing import axes
from braze.runtime.libraries.convolution import Unknown


def product_of_patches(op: Convolution, image: Value, kernel: Value, unknown: Unknown) -> Value:
    """The image is padded with its channels last. For a filter's gradient, those are what `op` calls the batch."""
    count, taps = len(op.sweeps), kernel.shape[2:-1]
    space, group, feature = range(1, count + 1), count + 1, count + 2
    swaps = unknown == "filter"
    image = movement.transpose(image, [feature, *space, group, 0]) if swaps else image
    padding = [(0, 0, 0)] * len(image.shape)
    for axis, sweep, tap_count in zip(space, op.sweeps, taps):
        reach = (sweep.positions - 1) * sweep.stride + (tap_count - 1) * sweep.dilation - sweep.low
        padding[axis] = sweep.low, max(reach - (image.shape[axis] - 1) * sweep.spacing, 0), sweep.spacing - 1
    padded = movement.pad(image, 0, padding)

    # The axes are the image's first, the positions, the taps, the group and the image's last.
    shape = (image.shape[0], *(sweep.positions for sweep in op.sweeps), *taps, *image.shape[-2:])
    point, positions, turns = axes(shape), list(space), [axis + count for axis in space]
    places = [point[p] * sweep.stride + point[t] * sweep.dilation for sweep, p, t in zip(op.sweeps, positions, turns)]
    patches = movement.view(padded, shape, [point[0], *places, *point[-2:]])
    last, kernel_taps = len(shape) - 1, [axis + 1 for axis in space]
    rows, summed = ([*positions, last], [0, *turns]) if swaps else ([0, *positions], [*turns, last])
    left = movement.group_axes(patches, [last - 1], rows, summed)
    right = movement.group_axes(kernel, [0], [feature, *kernel_taps] if swaps else [*kernel_taps, feature], [1])

    (product,) = make(ops.Dot(op.dtype, op.precision), left, right)
    product = movement.reshape(product, (kernel.shape[0], *(shape[axis] for axis in rows), kernel.shape[1]))
    leading = [count + 1, *space] if swaps else [1, *kernel_taps]
    return movement.transpose(product, [*leading, 0, count + 2])
