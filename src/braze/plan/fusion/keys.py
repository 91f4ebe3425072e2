"""Schedules a reduction once, however many layers have one like it. Choosing takes a search; comparing does not."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from braze.ir.expr import Expr, Var
from braze.ir.graph import Value
from braze.plan.fusion.partials import is_partial
from braze.plan.fusion.region import Region
from braze.plan.schedules.schedule import Schedule


def _likeness(region: Region) -> tuple[object, list[Var | Value]]:
    """All that a cost model sees of a region, with its axes and values numbered; and those, in order."""
    axes = sorted(region.axes, key=lambda axis: axis.key)  # their order decides ties
    numbered = {axis: Var(f"a{rank:08}", axis.extent).expr for rank, axis in enumerate(axes)}
    numbers: dict[Value, int] = {}
    stages = tuple(
        (
            (stage.node.op, stage.cost, stage.sums_products, stage.point.substitute(numbered)),
            *[(numbers.setdefault(v, len(numbers)), at.substitute(numbered)) for v, at in stage.writes + stage.reads],
        )
        for stage in region.stages
    )
    values = tuple((value.type, type(value.op), is_partial(value)) for value in numbers)
    return (stages, values), [*axes, *numbers]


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
    def __init__(self, choose: Callable[[Region], Schedule]) -> None:
        self._choose = choose
        self._chosen: dict[object, tuple[Schedule, list[Var | Value]]] = {}

    def __getitem__(self, region: Region) -> Schedule:
        if not region.reductions:
            return self._choose(region)
        likeness, names = _likeness(region)
        if found := self._chosen.get(likeness):
            return _renamed(found[0], dict(zip(found[1], names, strict=True)))
        self._chosen[likeness] = (schedule := self._choose(region)), names
        return schedule
