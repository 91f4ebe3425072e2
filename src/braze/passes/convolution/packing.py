"""Packs the neighbours of a narrow convolution into its channels, so that it fills the tiles of tensor cores.

    image [n, h, 64, 16], filter [16, 3, 3, 16]      =>      image [n, h, 16, 64], filter [64, 3, 3, 64]

Neighbouring groups are packed if there are groups, and otherwise neighbouring positions. The image and the output are
only reshaped. The filter gains zeros, so an element that is not finite makes NaNs where it should have no effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from braze.ir import build, movement
from braze.ir.convolution import Sweep
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div
from braze.ir.types import Shape
from braze.passes.convolution.sums import zero_where_positive
from braze.runtime.libraries.convolution import Unknown

_WIDTH = 64
"""The most channels after packing positions."""
_QUICK_GROUPS = 16, 32
"""cuDNN has kernels for groups that take and give so many channels."""
_MOST_JOINED = 512
"""The filter's gradient of other groups is not split over the GPU, and loses to one group of up to so many channels."""


@dataclass(frozen=True)
class Packing:
    """Tensors are laid out as for the library: [batch, *space, group, channel] and [group, output, *taps, channel]."""

    filter: Shape
    sweep: Sweep
    """Along the last spatial axis."""
    groups: int = 1
    positions: int = 1
    """How many of each become one."""

    @property
    def _elements(self) -> int:
        """How many elements of the image along that axis become one."""
        return self.positions * self.sweep.stride if self.positions > 1 else 1

    @property
    def packed_sweep(self) -> Sweep:
        if self.positions == 1:
            return self.sweep
        return Sweep(self.sweep.positions // self.positions, low=ceil_div(self.sweep.low, self._elements))

    @property
    def _shift(self) -> int:
        """How many elements the packed window starts before the first of its windows."""
        return self.packed_sweep.low * self._elements - self.sweep.low

    @property
    def _digits(self) -> Shape:
        """The packed filter, with the group and the position within a pack as axes of their own on both sides."""
        groups, outputs, *taps, last, channels = self.filter
        turns = ceil_div(self._shift + (self.positions - 1) * self.sweep.stride + last, self._elements)
        written, read = (self.groups, self.positions, outputs), (self.groups, self._elements, channels)
        return groups // self.groups, *written, *taps, turns, *read

    def shapes(self, tensors: dict[Unknown, Value]) -> dict[Unknown, Shape]:
        def packed(shape: Shape, count: int) -> Shape:
            *leading, extent, groups, channels = shape
            return *leading, extent // count, groups // self.groups, channels * count * self.groups

        image, output = packed(tensors["image"].shape, self._elements), packed(tensors["output"].shape, self.positions)
        return {"image": image, "output": output, "filter": (*output[-2:], *self._digits[4:-3], image[-1])}

    def _with_zeros(self, weights: Value) -> Value:
        pack, group, position, output, *taps, turn, other, element, channel = axes(shape := self._digits)
        tap, count = turn * self._elements + element - position * self.sweep.stride - self._shift, self.filter[-2]
        found = movement.view(weights, shape, [pack * self.groups + group, output, *taps, tap % count, channel])
        return zero_where_positive(found, [group - other, other - group, 0 - tap, tap - (count - 1)])

    def pack(self, tensors: dict[Unknown, Value], unknown: Unknown) -> dict[Unknown, Value]:
        def packed(role: Unknown, shape: Shape) -> Value:
            if role == unknown:
                return build.undefined(replace(tensors[role].type, shape=shape))
            return movement.reshape(self._with_zeros(tensors[role]) if role == "filter" else tensors[role], shape)

        return {role: packed(role, shape) for role, shape in self.shapes(tensors).items()}

    def unpack_filter(self, gradient: Value) -> Value:
        """Sums the places to which each weight is copied."""
        group, output, *taps, tap, channel, position = axes(shape := (*self.filter, self.positions))
        at, own = tap + position * self.sweep.stride + self._shift, group % self.groups
        written, read = [own, position, output], [own, at % self._elements, channel]
        point = [group // self.groups, *written, *taps, at // self._elements, *read]
        copies = movement.view(movement.reshape(gradient, self._digits), shape, point)
        return build.reduce(Fn.ADD, copies, [len(self.filter)])


def _groups_to_pack(weights: Value, unknown: Unknown) -> int:
    groups, outputs, *_, channels = weights.shape
    quick = (width // channels for width in _QUICK_GROUPS if outputs == channels and width % channels == 0)
    count = next((count for count in quick if groups % count == 0), 0)
    if unknown == "filter" and not (count and weights.dtype.itemsize == 2):
        return groups if groups * max(outputs, channels) <= _MOST_JOINED else count
    most = _QUICK_GROUPS[-1] // max(outputs, channels)
    return count or max((count for count in range(1, most + 1) if groups % count == 0), default=1)


def find_packing(tensors: dict[Unknown, Value], sweeps: Sequence[Sweep], unknown: Unknown) -> Packing | None:
    groups, outputs, *_, channels = shape = tensors["filter"].shape
    sweep, extent = sweeps[-1], tensors["image"].shape[-3]
    if groups > 1:
        count = _groups_to_pack(tensors["filter"], unknown)
        return Packing(shape, sweep, groups=count) if count > 1 else None
    if unknown == "filter" and tensors["filter"].dtype.itemsize < 4:  # Its parts would be rounded before their sum.
        return None
    counts = range(_WIDTH // max(outputs, channels), 1, -1)
    divisors = (count for count in counts if sweep.positions % count == extent % (count * sweep.stride) == 0)
    return next((Packing(shape, sweep, positions=count) for count in divisors if sweep.dilation == 1), None)
