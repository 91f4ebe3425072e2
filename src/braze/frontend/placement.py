"""Memory kinds: of a program's arguments and results, and of the values that it moves."""

from collections.abc import Sequence
from typing import Any

from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Item, flatten, unflatten
from braze.ir.graph import make
from braze.ir.placement import Move

_HOST_KINDS = ("pinned_host", "unpinned_host")


def _names_host(attributes: Any, name: str) -> bool:
    return attributes is not None and name in attributes and attributes[name].value in _HOST_KINDS


def on_host(annotations: Sequence[Any]) -> frozenset[int]:
    """The positions of the arguments, or of the results, that are annotated as lying in host memory."""
    return frozenset(index for index, each in enumerate(annotations) if _names_host(each, "mhlo.memory_kind"))


def _move(op: Instruction, operand: Item) -> list[Item]:
    move = Move(_names_host(op.attribute("mhlo.frontend_attributes"), "_xla_buffer_placement"))
    return unflatten(op.types, [make(move, part)[0] for part in flatten([operand])])


RULES: Rules = {"@annotate_device_placement": _move}
