"""Sharding and collectives, which have nothing to do on one device."""

from collections.abc import Sequence

from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Item, ItemType, convert, leaves
from braze.frontend.refusal import Refusal
from braze.ir import build
from braze.ir.types import U32


def _require_whole(op: Instruction, operands: Sequence[Item], types: Sequence[ItemType]) -> None:
    if [tensor.type for tensor in leaves(operands)] != leaves(types):
        raise Refusal(f"{op.value('call_target_name', op.operation.name)} over several devices")


def _identity(op: Instruction, *operands: Item) -> list[Item]:
    _require_whole(op, operands, op.types)
    return list(operands)


def _inlined(op: Instruction, *operands: Item) -> list[Item]:
    (block,) = op.blocks
    _require_whole(op, operands, op.importer.types_of(block.arguments))
    return op.importer.run(block, operands, op.scope)


def _reduction(op: Instruction, *operands: Item) -> list[Item]:
    """The result may be of a wider type."""
    return _identity(op, *(convert(tensor, type.dtype) for tensor, type in zip(leaves(operands), op.types)))


def _send_to_self(op: Instruction, groups: str, operands: Sequence[Item]) -> list[Item]:
    """A device that nothing is sent to gets zeros."""
    if len(op.attribute(groups)):
        return _identity(op, *operands)
    return [convert(build.full(type.shape, 0, U32), type.dtype) for type in op.types]


IDENTITIES = (
    "builtin.unrealized_conversion_cast",
    "mhlo.copy",
    "stablehlo.all_gather",
    "stablehlo.all_to_all",
    *(f"sdy.{name}" for name in ("all_gather", "all_reduce", "all_slice", "all_to_all", "collective_permute")),
    *(
        f"sdy.{name}"
        for name in ("data_flow_edge", "func_data_flow_edge", "propagation_barrier", "reduce_scatter", "reshard")
    ),
    *(f"sdy.{name}" for name in ("replicated_to_unreduced", "sharded_to_unreduced", "sharding_constraint")),
    *(f"@xla.sdy.{name}" for name in ("FuncResultSharding", "GlobalToLocalShape", "LocalToGlobalShape")),
    "@xla.sdy.PropagationBarrier",
    "@LayoutConstraint",
    "@SPMDFullToShardShape",
    "@SPMDShardToFullShape",
    "@Sharding",
)

RULES: Rules = {
    **dict.fromkeys(IDENTITIES, _identity),
    **dict.fromkeys(("sdy.manual_computation", "sdy.named_computation"), _inlined),
    **dict.fromkeys(("sdy.sharding_group", "@xla.sdy.ShardingGroup"), lambda op, tensor: [tensor] * len(op.types)),
    **dict.fromkeys(("stablehlo.all_reduce", "stablehlo.collective_reduce", "stablehlo.reduce_scatter"), _reduction),
    **dict.fromkeys(("stablehlo.partition_id", "stablehlo.replica_id"), lambda op: build.constant(0, U32)),
    "stablehlo.collective_broadcast": lambda op, *operands: _send_to_self(op, "replica_groups", operands),
    "stablehlo.collective_permute": lambda op, *operands: _send_to_self(op, "source_target_pairs", operands),
}
