"""Tells, more cheaply than by emitting them, that two steps become the same kernel, as those of equal layers do."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

from braze.ir import ops
from braze.ir.graph import Value
from braze.plan.kernels.rows import RowStep
from braze.plan.memory.buffers import Placed
from braze.plan.steps import KernelStep

_AXIS = re.compile(r"\b(a\d{8,})\b")
_VALUE = re.compile(r"%\d+\.\d+")


def outline_of(placed: Placed) -> Hashable:
    """Steps of one structure agree in this, which costs far less."""
    step = placed.step
    cost = step.region.cost if isinstance(step, KernelStep) else 0
    return cost, *(buffer.size for buffer in placed.buffers.values())


def structure_of(step: KernelStep | RowStep, buffers: Mapping[Value, int]) -> Hashable:
    """Everything in the step, with values and axes numbered instead of named."""
    return _of_rows(step, buffers) if isinstance(step, RowStep) else _of_region(step, buffers)


def _of_region(step: KernelStep, buffers: Mapping[Value, int]) -> Hashable:
    parts = [step.prologue, step] if step.prologue else [step]
    stages = [stage for part in parts for stage in part.region.stages]
    inlined = [value for part in parts for value in _inlined(part)]
    # A piece of a concatenation knows nothing of the others, which may be hundreds.
    operands = [() if isinstance(stage.node.op, ops.Concatenate) else stage.node.operands for stage in stages]
    values = [*buffers, *(v for stage, own in zip(stages, operands) for v in (*stage.sources, *stage.outputs, *own))]
    numbers, computation = _numbered(values, inlined)

    # Every field counts, so that one which is added later cannot be overlooked.
    fields = [[field for name, field in vars(stage).items() if name != "node"] for stage in stages]
    plans = [(len(part.region.stages), part.schedule, part.stored, part.sliced_by) for part in parts]
    text = repr([fields, plans, operands, list(buffers.items())])
    names = {repr(value): f"%{number}" for value, number in numbers.items()}
    pieces = _AXIS.split(_VALUE.sub(lambda found: names.get(found[0], found[0]), text))
    ranks = {axis: str(rank) for rank, axis in enumerate(sorted(set(pieces[1::2])))}  # their order decides ties
    pieces[1::2] = [f"a{ranks[axis]}" for axis in pieces[1::2]]
    return "".join(pieces), tuple(stage.node.op for stage in stages), computation


def _of_rows(step: RowStep, buffers: Mapping[Value, int]) -> Hashable:
    node, reads = step.node, step.reads
    values = [*buffers, *reads, *node.operands, *node.results]
    numbers, computation = _numbered(values, _computed(node.operands, set(reads)))
    return node.op, step.stage.cost, len(reads), tuple(buffers.values()), *map(numbers.get, values), computation


def _numbered(values: Iterable[Value], inlined: Sequence[Value]) -> tuple[dict[Value, int], Hashable]:
    """A number for each value, and in terms of those, their types and how the inlined ones are computed."""
    involved = [each for value in inlined for each in (value, *value.operands)]
    numbers = {value: number for number, value in enumerate(dict.fromkeys([*values, *involved]))}
    recipes = tuple((numbers[value], value.op, *map(numbers.get, value.operands)) for value in inlined)
    return numbers, (recipes, tuple(value.type for value in numbers))


def _inlined(step: KernelStep) -> list[Value]:
    region = step.region
    given = {
        *(load.value for load in region.loads),
        *(output for stage in region.reductions for output in stage.outputs),
    }
    sources = [value for stage in region.stages for value in stage.sources]
    identities = [value for stage in region.reductions for value in stage.node.operands[len(stage.outputs) :]]
    return _computed(sources + identities, given)


def _computed(wanted: Iterable[Value], given: Set[Value]) -> list[Value]:
    """The values whose operations matter: those that are computed, and the views that an index is traced through."""
    pending = [(value, False) for value in wanted]
    found: dict[tuple[Value, bool], None] = {}
    while pending:
        value, behind_load = pending.pop()
        behind_load = behind_load or value in given
        if (value, behind_load) not in found and (not behind_load or isinstance(value.op, ops.View)):
            found[value, behind_load] = None
            pending += [(operand, behind_load) for operand in value.operands]
    return [value for value, _ in found]
