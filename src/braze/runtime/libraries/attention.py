"""Fused attention, or its gradient, for a library, described as data."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from braze.ir.attention import Band
from braze.ir.types import DType
from braze.runtime.libraries.strided import VECTOR_BYTES, Strided


class Part(NamedTuple):
    """One tensor of a call, as [batch, head, length, feature]. Several may lie in one buffer."""

    role: str
    buffer: int
    """A position among the thunk's operands and then its results."""
    offset: int
    """Where the tensor starts in its buffer, in elements."""
    tensor: Strided


@dataclass(frozen=True, slots=True)
class Sdpa:
    """The forward pass reads "query", "key", "value" and perhaps "bias", and writes "output" and perhaps
    "statistics". The backward pass reads all those and "d_output", and writes "d_query", "d_key", "d_value" and
    perhaps "d_bias". The band leaves each query some key, and the bias is finite.

    In place of a row's statistic, the forward pass may write its parts: "peak", the greatest logit, and "total", the
    sum of exp(logit - peak).
    """

    scale: float
    band: Band
    parts: tuple[Part, ...]
    cuts: tuple[int, int] = (1, 1)
    """The batch and the heads are cut into this many pieces, which take turns with the workspace."""

    @property
    def dtype(self) -> DType:
        return self.parts[0].tensor.dtype

    @property
    def is_backward(self) -> bool:
        return any(part.role == "d_output" for part in self.parts)

    @property
    def tensors(self) -> list[Strided]:
        """What each buffer must have room for."""
        ends: dict[int, Strided] = {}
        for part in sorted(self.parts, key=lambda part: (part.buffer, _end(part))):
            ends[part.buffer] = Strided.dense(part.tensor.dtype, (_end(part),))
        return list(ends.values())

    @property
    def problem(self) -> str | None:
        """Why the library could not read these tensors, if it could not."""
        if any(part.tensor.strides[3] != 1 for part in self.parts):
            return "the features of a tensor are not contiguous"
        if any(extent > 1 and extent % cut for p in self.parts for extent, cut in zip(p.tensor.shape, self.cuts)):
            return "its pieces are unequal"
        if any(start % VECTOR_BYTES for starts in self.piece_addresses([0] * len(self.parts)) for start in starts):
            return "a tensor is misaligned"
        rows = {part.role: part.tensor.shape[2] for part in self.parts}
        if self.is_backward and rows.get("bias", rows["query"]) != rows["query"]:
            return "the bias lacks a row for each query"
        return None

    @property
    def piece(self) -> "Sdpa":
        """The call for one piece, with each tensor at the start of a buffer of its own."""
        parts = []
        for position, (role, _, _, tensor) in enumerate(self.parts):
            shape = (*(max(extent // cut, 1) for extent, cut in zip(tensor.shape, self.cuts)), *tensor.shape[2:])
            parts.append(Part(role, position, 0, replace(tensor, shape=shape)))
        return Sdpa(self.scale, self.band, tuple(parts))

    def piece_addresses(self, buffers: Sequence[int]) -> Iterator[list[int]]:
        """For each piece, where its tensors start, given where the buffers do."""
        for turn in itertools.product(*map(range, self.cuts)):
            yield [buffers[part.buffer] + self._start(part, turn) * part.tensor.dtype.itemsize for part in self.parts]

    def _start(self, part: Part, turn: Sequence[int]) -> int:
        steps = zip(turn, part.tensor.shape, self.cuts, part.tensor.strides)
        return part.offset + sum(index * (extent // cut) * stride for index, extent, cut, stride in steps)


def _end(part: Part) -> int:
    return part.offset + part.tensor.span_bytes // part.tensor.dtype.itemsize


def unsupported_on(capability: int, features: int, value_features: int, bias_gradient: bool) -> str | None:
    """What the library lacks for such an attention on the GPUs of this compute capability, if anything."""
    widest = 256 if capability == 90 and features == value_features else 128
    if max(features, value_features) > widest:
        return f"heads of more than {widest} features"
    if bias_gradient and capability // 10 == 10:
        return "a gradient of the bias that repeats bit for bit"
    return None
