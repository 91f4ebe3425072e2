"""An operation as it is read on shards, and what Braze knows of how to shard one."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from braze.frontend.importer import Instruction, Rule
from braze.frontend.sharding.factors import Factors, Shapes
from braze.frontend.sharding.layouts import Layout
from braze.ir.types import TensorType


class Site(Instruction):
    """An instruction on shards. Its operands are in `layouts`, and its results are to be in `made`."""

    __slots__ = ("changed", "layouts", "made", "shapes")

    def __init__(self, op: Instruction, shapes: Shapes, layouts: Sequence[Layout], made: Sequence[Layout]) -> None:
        self.shapes, self.layouts, self.made = shapes, layouts, list(made)
        types = [TensorType(layout.shard(type.shape), type.dtype) for type, layout in zip(op.types, made)]
        super().__init__(op.importer, op.operation, op.scope, types)
        self.changed: dict[str, Any] = {}
        """Attributes that are different for a shard."""

    def attribute(self, name: str) -> Any:
        if name not in self.changed:
            return super().attribute(name)
        return SimpleNamespace(value=value) if isinstance(value := self.changed[name], int) else value


class Sharder(NamedTuple):
    factors: Callable[[Instruction, Shapes], Factors]
    rule: Rule | None = None
    """Takes a `Site`. It is needed only if the operation's own rule, on shards, does not give shards of the results."""
    multiplies: bool = False


Sharders = Mapping[str, Sharder]
"""Sharders, by the names that the rules of their operations have."""
