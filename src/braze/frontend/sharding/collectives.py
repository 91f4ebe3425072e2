"""StableHLO's own collectives, which `shard_map` and `pmap` make. Ranks count each replica's partitions in turn."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from braze.frontend.importer import Instruction, Rule, Rules
from braze.frontend.items import Item, Tensor, unflatten
from braze.frontend.refusal import Refusal
from braze.frontend.scalar_functions import is_sum, promoted, scalar_region
from braze.frontend.sharding.annotations import Meshes
from braze.frontend.sharding.layouts import groups_along
from braze.ir import build, movement
from braze.ir.collective import Groups
from braze.ir.communication import all_reduce_by, by_rank, communicate, cut, join, reduce_scatter_by
from braze.ir.graph import Value
from braze.ir.types import U32, Shape
from braze.jax_compat.mlir import ir, stablehlo

_PADDING = -1
"""It ends the shorter groups of an all-reduce, the only collective whose groups may differ in size."""


def _along(op: Instruction, name: str, value: Value, groups: Groups) -> Shape:
    """Counts for `cut` and `join`: a piece for each member, along the dimension that an attribute names."""
    return tuple(len(groups[0]) if d == op.value(name) else 1 for d in range(len(value.shape)))


def _in_order(op: Instruction, stacks: Sequence[Value]) -> list[Value]:
    """Folds the first axis by the operation's combiner, which takes the parts of one element at a time."""
    combiner, totals = scalar_region(op, 0), []
    width = len(combiner.graph.results)
    for parts in (stacks[at : at + width] for at in range(0, len(stacks), width)):
        rows = [[movement.slice_axis(part, 0, range(at, at + 1)) for part in parts] for at in range(parts[0].shape[0])]
        while len(rows) > 1:
            rows = [combiner.map(a + b) for a, b in zip(rows[::2], rows[1::2])] + rows[len(rows) // 2 * 2 :]
        totals += [movement.reshape(total, total.shape[1:]) for total in rows[0]]
    return totals


def _among_uneven_groups(op: Instruction, groups: Groups, values: list[Value]) -> list[Value]:
    """An all-reduce in which each member in turn sends to its whole group, so that all get the same bits."""

    def sent_by(place: int) -> Sequence[Value]:
        pairs = tuple((group[place], member) for group in groups if place < len(group) for member in group)
        return communicate("permute", pairs, values)

    sizes = np.array([size for _, size in sorted((member, len(group)) for group in groups for member in group)])
    combiner, totals = scalar_region(op, 0), list(sent_by(0))
    width = len(combiner.graph.results)
    for place in range(1, sizes.max()):
        terms, has_term = sent_by(place), by_rank(place < sizes)
        parts = ([*totals[at : at + width], *terms[at : at + width]] for at in range(0, len(totals), width))
        combined = [total for each in parts for total in combiner.map(each)]
        totals = list(map(partial(build.select, has_term), combined, totals))
    return totals


def _all_reduce(op: Instruction, groups: Groups, values: list[Value]) -> Sequence[Value]:
    if len(set(map(len, groups))) > 1:
        return _among_uneven_groups(op, groups, values)
    if is_sum(op):
        return communicate("all_reduce", groups, values)
    return all_reduce_by(partial(_in_order, op), groups, values)


def _reduce_scatter(op: Instruction, groups: Groups, values: list[Value]) -> Sequence[Value]:
    stacks = [cut(value, _along(op, "scatter_dimension", value, groups)) for value in values]
    if is_sum(op):
        return communicate("reduce_scatter", groups, stacks)
    return reduce_scatter_by(partial(_in_order, op), groups, stacks)


def _all_gather(op: Instruction, groups: Groups, values: list[Value]) -> Sequence[Value]:
    stacks = communicate("all_gather", groups, values)
    return [join(stack, _along(op, "all_gather_dim", value, groups)) for stack, value in zip(stacks, values)]


def _all_to_all(op: Instruction, groups: Groups, values: list[Value]) -> Sequence[Value]:
    stacks = communicate(
        "all_to_all", groups, [cut(each, _along(op, "split_dimension", each, groups)) for each in values]
    )
    return [join(stack, _along(op, "concat_dimension", value, groups)) for stack, value in zip(stacks, values)]


class World:
    def __init__(self, replicas: int, partitions: int, meshes: Meshes) -> None:
        self._ranks, self._meshes = np.arange(replicas * partitions).reshape(replicas, partitions), meshes

    def _groups(self, op: Instruction) -> Groups:
        """What the numbers in the attribute count depends on the channel, as the specification's process groups do."""
        name, ranks = op.operation.name.removeprefix("stablehlo."), self._ranks
        given = op.attribute("source_target_pairs" if name == "collective_permute" else "replica_groups")
        if not isinstance(given, ir.DenseElementsAttr):
            axes = self._meshes.axes_of_groups(given)
            return groups_along(axes) if axes else tuple((rank,) for rank in range(ranks.size))
        handle = op.attribute("channel_handle")
        has_channel = handle is not None and stablehlo.ChannelHandle(handle).handle > 0
        # The first axis is the one that the numbers count, the second joins a group, and the third repeats it.
        if op.attribute("use_global_device_ids") is not None:
            table = ranks.reshape(-1, 1, 1)
        elif not has_channel:
            table = ranks[:, None]
        else:
            table = ranks[..., None] if name in ("all_gather", "all_reduce", "reduce_scatter") else ranks.T[:, None]
        if len(given):
            numbers = np.array(list(given)).reshape(given.type.shape)
        else:
            numbers = np.zeros((0, 2), int) if name == "collective_permute" else np.arange(len(table))[None]
        rows = [row[row != _PADDING] for row in numbers] if name == "all_reduce" else list(numbers)
        if not all(np.isin(row, range(len(table))).all() for row in rows):
            raise Refusal(f"{name} among devices that the program does not have")
        groups = [table[row, :, repeat].T.ravel().tolist() for repeat in range(table.shape[2]) for row in rows]
        if not name.startswith("collective_") and sum(map(len, groups)) != ranks.size:
            raise Refusal(f"{name} among groups that leave some devices out")
        return tuple(map(tuple, filter(None, groups)))

    def _permute(self, op: Instruction, pairs: Groups, values: list[Value]) -> Sequence[Value]:
        """A device that nothing is sent to gets zeros."""
        receives = by_rank(np.isin(self._ranks.ravel(), [target for _, target in pairs]))
        zeros = [build.convert(build.constant(0, U32), value.dtype) for value in values]
        return list(map(partial(build.select, receives), communicate("permute", pairs, values), zeros))

    def _broadcast(self, op: Instruction, groups: Groups, values: list[Value]) -> Sequence[Value]:
        return self._permute(op, tuple((group[0], member) for group in groups for member in group), values)

    def _rule(self, collective: Callable[[Instruction, Groups, list[Value]], Sequence[Value]]) -> Rule:
        def rule(op: Instruction, *operands: Tensor) -> list[Item]:
            values = [value for value in promoted(op, operands) if value.type.size]
            return unflatten(op.types, collective(op, self._groups(op), values))

        return rule

    def rules(self) -> Rules:
        replica, partition = np.indices(self._ranks.shape).reshape(2, -1)
        return {
            "stablehlo.all_gather": self._rule(_all_gather),
            "stablehlo.all_reduce": self._rule(_all_reduce),
            "stablehlo.all_to_all": self._rule(_all_to_all),
            "stablehlo.collective_broadcast": self._rule(self._broadcast),
            "stablehlo.collective_permute": self._rule(self._permute),
            "stablehlo.reduce_scatter": self._rule(_reduce_scatter),
            "stablehlo.partition_id": lambda op: build.convert(by_rank(partition), U32),
            "stablehlo.replica_id": lambda op: build.convert(by_rank(replica), U32),
        }
