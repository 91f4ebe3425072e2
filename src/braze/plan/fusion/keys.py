"""The structural key: what is left of part of a plan when its values and axes are numbered instead of named.

Equal layers of a network have equal keys. So their reductions are scheduled once, their kernels are emitted once, and
horizontal fusion can tell which launches run the same code.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

from braze.ir import ops
from braze.ir.expr import Atom, Expr, Lookup, Quotient, Remainder, Var
from braze.ir.factors import is_fresh
from braze.ir.graph import Graph, Node, Op, Value
from braze.ir.types import TensorType
from braze.plan.fusion.partials import is_partial
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage
from braze.plan.schedules.schedule import Schedule

_WHOLE = (Op, Graph, TensorType)
"""The types that name no value or axis, and so compare by structure."""


class Key:
    def __init__(self) -> None:
        self.values: dict[Value, int] = {}
        self.axes: dict[Var, int] = {}
        self._exprs: dict[Expr, Hashable] = {}
        self._looked_up: dict[str, int] = {}

    def finished(self, part: object) -> Hashable:
        """The key of `part`. It holds the order of the axes' names too, since that decides ties."""
        structure, values, axes = self._of([part]), self.values, self.axes
        order = tuple([axes[axis] for axis in sorted(axes, key=lambda axis: axis.key)])
        tables = tuple([self._looked_up.get(repr(value)) for value in values]) if self._looked_up else ()
        return structure, tuple([value.type for value in values]), order, tables

    def computation(self, stages: Iterable[Stage]) -> list[Node]:
        """The operations that are inlined into `stages`, and the views that their indices are traced through."""
        found: dict[tuple[Value, bool], None] = {}
        for stage in stages:
            given, seen = {read.value for read in stage.reads}, set()
            pending = [(value, False) for value in stage.evaluated]
            while pending:
                value, is_behind_load = pending.pop()
                entry = value, (is_behind_load := is_behind_load or value in given)
                if entry not in seen and (not is_behind_load or isinstance(value.op, ops.View)):
                    seen.add(entry)
                    found[entry] = None
                    pending += [(operand, is_behind_load) for operand in value.operands]
        return [value.node for value, _ in found]

    def _of(self, parts: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple([read(self, part) if (read := _reader(part.__class__)) else part for part in parts])

    def _value(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def _node(self, node: Node) -> Hashable:
        # A piece of a concatenation knows nothing of the others, which may be hundreds.
        operands = () if isinstance(node.op, ops.Concatenate) else node.operands
        return node.op, *map(self._value, operands + node.results)

    def _expr(self, expr: Expr) -> Hashable:
        if expr not in self._exprs:
            self._exprs[expr] = expr.constant, *[(self._atom(atom), factor) for atom, factor in expr.terms]
        return self._exprs[expr]

    def _atom(self, atom: Atom) -> Hashable:
        if isinstance(atom, Var):
            return (self.axes.setdefault(atom, len(self.axes)), atom.extent) if is_fresh(atom) else atom
        detail = atom.divisor if isinstance(atom, Quotient | Remainder) else None
        table = self._looked_up.setdefault(atom.source, len(self._looked_up)) if isinstance(atom, Lookup) else None
        return type(atom), detail, table, atom.high, *map(self._expr, atom.operands)


@cache
def _reader(kind: type) -> Callable[[Key, Any], Hashable] | None:
    """How a part of this type is keyed, or None if it is its own key.

    Every field that a dataclass compares counts, so that one which is added later cannot be overlooked.
    """
    for base, reader in ((Value, Key._value), (Node, Key._node), (Expr, Key._expr), (Atom, Key._atom)):
        if issubclass(kind, base):
            return reader
    if issubclass(kind, Region):
        return lambda key, region: key._of(region.stages)
    if issubclass(kind, dict):
        return lambda key, table: (key._of(table), key._of(table.values()))
    if issubclass(kind, tuple | list) and not issubclass(kind, _WHOLE):
        return lambda key, items: (kind, key._of(items))
    if is_dataclass(kind) and not issubclass(kind, _WHOLE):
        names = [field.name for field in fields(kind) if field.compare]
        return lambda key, record: (kind, key._of([getattr(record, name) for name in names]))
    return None


def _renamed(part: Any, names: dict[Any, Any]) -> Any:
    if isinstance(part, Var | Value):
        return names[part]
    if isinstance(part, Expr):
        return part.substitute({axis: names[axis].expr for axis in part.variables})
    if isinstance(part, tuple):
        return tuple([_renamed(each, names) for each in part])
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{field.name: _renamed(getattr(part, field.name), names) for field in fields(part)})
    return part


class Schedules:
    """Schedules a reduction once, however many layers have one like it. Choosing takes a search; comparing does not."""

    def __init__(self, choose: Callable[[Region], Schedule]) -> None:
        self._choose = choose
        self._chosen: dict[Hashable, tuple[Schedule, list[Var | Value]]] = {}

    def __getitem__(self, region: Region) -> Schedule:
        if not region.reductions:
            return self._choose(region)
        key = Key()
        stages = [(s.node.op, s.cost, s.sums_products, s.point, s.writes, s.reads) for s in region.stages]
        likeness = key.finished(stages), *[(type(value.op), is_partial(value)) for value in key.values]
        names: list[Var | Value] = [*key.axes, *key.values]
        if found := self._chosen.get(likeness):
            return _renamed(found[0], dict(zip(found[1], names, strict=True)))
        self._chosen[likeness] = (schedule := self._choose(region)), names
        return schedule
