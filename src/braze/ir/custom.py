"""Work whose code comes from the user: a call of a kernel or of foreign code, or a composite with an emitter."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from braze.ir.foreign import ForeignCall
from braze.ir.graph import Graph, Op
from braze.ir.types import TensorType, interleaved_type

KERNEL_CALL = "braze_kernel"
"""The target of the custom call that launches a user's kernel, and so the label of its operation."""
Decomposition = Graph
"""Under this name it is not one of its operation's `graphs`: it joins the program only if the emitter declines."""


@dataclass(frozen=True)
class Custom(Op):
    """A custom operation, before an emitter has seen it. Operands and results are as they lie in memory."""

    ever_made: ClassVar[bool] = False
    """Until then no graph need be searched for one."""

    label: str
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    attribute_text: str
    attributes: Mapping[str, Any] = field(compare=False)
    decomposition: Decomposition | None = None
    """What it computes, in case its emitter declines."""
    foreign: ForeignCall | None = None
    aliases: tuple[tuple[int, int], ...] = ()
    """A foreign call's pairs of an operand and the result that takes over its memory."""

    def __post_init__(self) -> None:
        Custom.ever_made = True

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return bool(self.foreign and self.foreign.has_side_effect)

    @property
    def is_effectful(self) -> bool:
        return self.has_effect or bool(self.decomposition and self.decomposition.effects)

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return tuple(map(interleaved_type, self.results))


@dataclass(frozen=True)
class Emitted(Op):
    """What an emitter has made of a `Custom`."""

    label: str
    results: tuple[TensorType, ...]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of an operand and the result that takes over its memory."""
    workspace_bytes: int
    recording: Hashable
    has_side_effect: bool = False

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return self.has_side_effect

    @property
    def name(self) -> str:
        return self.label

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return self.results
