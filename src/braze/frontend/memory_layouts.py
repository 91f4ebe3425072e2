"""Arrays whose axes lie in memory in another order than row-major. The graph holds them transposed.

With the layout `{0,1}`, which names the axes from minor to major and so is column-major:

    x: f32[2,3] = parameter      becomes      x = transpose(parameter: f32[3,2])
"""

import re
from collections.abc import Sequence
from typing import Any

from braze.errors import InvalidProgramError
from braze.frontend.items import Tensor, deinterleaved, interleaved, partwise, undefined
from braze.frontend.refusal import Refusal
from braze.ir import movement
from braze.ir.graph import Value
from braze.ir.types import TensorType, bit_width

_MODE = re.compile(r"\{((?:\d+,)*\d+)?(?::E\((\d+)\))?\}")


class MemoryLayout:
    def __init__(self, type: TensorType, minor_to_major: Sequence[int] | None = None) -> None:
        row_major = tuple(range(len(type.shape)))
        self._type, self.order = type, row_major if minor_to_major is None else tuple(reversed(minor_to_major))
        """The axes from major to minor."""
        self.is_row_major = self.order == row_major
        if not self.is_row_major and tuple(sorted(self.order)) != row_major:
            raise InvalidProgramError(f"the layout {list(self.order)} is not an order of the axes of {type}")
        self.stored = type if self.is_row_major else type.transposed(self.order)

    @staticmethod
    def annotated(type: TensorType, annotation: Any) -> "MemoryLayout":
        """The layout that a function asks for an argument or a result. Where Braze may choose, it is row-major."""
        mode = annotation["mhlo.layout_mode"].value if "mhlo.layout_mode" in annotation else "default"
        if mode in ("auto", "default", "{}"):
            return MemoryLayout(type)
        if not (match := _MODE.fullmatch(mode)) or int(match[2] or bit_width(type.dtype)) != bit_width(type.dtype):
            raise Refusal(f"an array in the layout {mode}, which does more than order its axes")
        return MemoryLayout(type, [int(axis) for axis in re.findall(r"\d+", match[1] or "")])

    def store(self, tensor: Tensor) -> Value:
        if not self._type.size:
            return interleaved(undefined(self.stored))
        return interleaved(tensor if self.is_row_major else partwise(movement.transpose)(tensor, self.order))

    def load(self, value: Value) -> Tensor:
        if not self._type.size:
            return undefined(self._type)
        tensor, inverse = deinterleaved(value, self._type.dtype), [*map(self.order.index, range(len(self.order)))]
        return tensor if self.is_row_major else partwise(movement.transpose)(tensor, inverse)
