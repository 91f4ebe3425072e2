"""The operations that hold blocks or only pass arrays on, and those that run the user's own Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.frontend import one_device
from braze.frontend.importer import Importer, Instruction, entry_block
from braze.frontend.items import Item, flat_types, flatten, unflatten
from braze.frontend.refusal import Refusal
from braze.frontend.sharding.annotations import hlo_sharding, shardings_in, tiled_layout, whole_layout
from braze.frontend.sharding.importer import Placed, ShardImporter, Structure, shard_type
from braze.frontend.sharding.layouts import Axes, Layout
from braze.frontend.sharding.reshard import pairs_from
from braze.ir import build, ops
from braze.ir.communication import by_rank, communicate
from braze.ir.graph import Value, make, trace
from braze.jax_compat import mlir


def _operands(importer: ShardImporter, op: Instruction) -> list[Placed]:
    return [(op.scope[value], importer.layouts[value]) for value in op.operation.operands]


def _named_computation(importer: ShardImporter, op: Instruction) -> list[Placed]:
    scope: dict[Any, Item] = {}
    returned = importer.enter(op.blocks[0], _operands(importer, op), scope)
    return [(scope[value], importer.layouts[value]) for value in returned]


def _in_layouts(
    importer: ShardImporter, op: Instruction, operands: Sequence[Item], layouts: Sequence[Layout]
) -> list[Placed]:
    """Applies the operation's own rule to shards. Its blocks are read on shards too."""
    local = Instruction(importer, op.operation, op.scope, list(map(shard_type, op.types, layouts)))
    return list(zip(importer.apply(local, operands), layouts))


def _while(importer: ShardImporter, op: Instruction) -> list[Placed]:
    layouts = importer.wanted(op.operation)
    for block in op.blocks:
        importer.layouts.update(zip(block.arguments, layouts))
    return _in_layouts(importer, op, importer.fetch(list(op.operation.operands), op.scope, layouts), layouts)


def _branch(importer: ShardImporter, op: Instruction) -> list[Placed]:
    index = importer.fetch(list(op.operation.operands), op.scope)
    return _in_layouts(importer, op, index, importer.wanted(op.operation))


def _as_they_are(importer: ShardImporter, op: Instruction) -> list[Placed]:
    operands = _operands(importer, op)
    return _in_layouts(importer, op, [item for item, _ in operands], [layout for _, layout in operands])


def _unpadded_within(layout: Layout, manual: Axes, type: Any) -> tuple[Layout, Layout]:
    """An array's layout outside a manual computation, and inside, where it is a shard along the manual axes."""
    outside = layout if isinstance(type, tuple) else layout.unpadded(type.shape)
    inside = outside.without(manual)
    if any(own != axes[len(axes) - len(own) :] for own, axes in zip(inside.dimensions, outside.dimensions)):
        raise Refusal("a shard_map with an automatic axis that is major to a manual one")
    return outside, inside


def _manual(importer: ShardImporter, op: Instruction) -> list[Placed]:
    manual, values = importer.meshes.manual_axes(op.operation), list(op.operation.operands)
    types, scope = importer.whole.types_of(values), dict[Any, Item]()
    given = map(importer.meshes.layout, shardings_in(op.operation, ["in_shardings"]), types)
    before = [_unpadded_within(layout, manual, type) for layout, type in zip(given, types)]
    after = [_unpadded_within(layout, manual, type) for layout, type in zip(importer.wanted(op.operation), op.types)]
    shards = importer.fetch(values, op.scope, [outside for outside, _ in before])
    returned = importer.enter(op.blocks[0], [(shard, inside) for shard, (_, inside) in zip(shards, before)], scope)
    results = importer.fetch(returned, scope, [inside for _, inside in after])
    return [(shard, outside) for shard, (outside, _) in zip(results, after)]


def _callback(importer: ShardImporter, op: Instruction) -> list[Placed]:
    """Outside `shard_map`, JAX has one device make the call. It then sends the results to the others."""
    if (caller := importer.meshes.only_device(op.operation)) is None:
        return importer.unsharded(op)
    values, ranks = list(op.operation.operands), np.arange(importer.counts[0] * importer.counts[1])
    types = importer.whole.types_of(values)

    def call(*operands: Value) -> list[Value]:
        return flatten(importer.whole.apply(op, unflatten(types, operands)))

    def wait(*_: Value) -> list[Value]:
        return list(map(build.undefined, flat_types(op.types)))

    case = ops.Case(tuple(trace(flat_types(types), branch) for branch in (call, wait)))
    results: Sequence[Value] = make(case, by_rank(ranks - caller), *flatten(importer.fetch(values, op.scope)))
    results = results and communicate("permute", pairs_from(np.full_like(ranks, caller)), results)
    return list(zip(unflatten(op.types, results), map(whole_layout, op.types)))


def _custom_partitioning(importer: ShardImporter, op: Instruction) -> list[Placed]:
    """The user's function chooses the layouts, and gives the module that each device runs."""
    from braze.jax_compat.custom_partitioning import partition

    values = list(op.operation.operands)
    types: list[Any] = importer.whole.types_of(values) + op.types
    offered = [importer.layouts[value] for value in values] + importer.wanted(op.operation)
    arrays = [(type, hlo_sharding(Layout(each.unpadded(type.shape).dimensions))) for type, each in zip(types, offered)]
    source, tilings = partition(op.value("backend_config"), arrays[: len(values)], arrays[len(values) :])
    layouts = [tiled_layout(*tiling, len(type.shape)) for tiling, type in zip(tilings, types, strict=True)]
    module = mlir.ir.Module.parse(source)
    reader = Importer(module.operation, importer.whole.rule_for)
    shards = importer.fetch(values, op.scope, layouts[: len(values)])
    results = reader.run(entry_block(reader.functions["main"].regions[0]), shards, {})
    return list(zip(results, layouts[len(values) :], strict=True))


def _inspect(importer: ShardImporter, op: Instruction) -> list[Placed]:
    from braze.jax_compat.inspect_sharding import report_sharding

    operands = _operands(importer, op)
    report_sharding(op.attribute("backend_config").value_bytes, hlo_sharding(operands[0][1]))
    return operands


def _refuse_gspmd(importer: ShardImporter, op: Instruction) -> list[Placed]:
    raise Refusal(WITHOUT_SHARDY)


WITHOUT_SHARDY = "a sharded program that was lowered with jax_use_shardy_partitioner=False"
_OF_GSPMD = ("@Sharding", "@SPMDFullToShardShape", "@SPMDShardToFullShape")

STRUCTURES: dict[str, Structure] = {
    **{name: _operands for name in one_device.IDENTITIES if name.startswith("sdy.")},
    **{name: _refuse_gspmd for name in one_device.IDENTITIES if name.startswith("@xla.sdy.") or name in _OF_GSPMD},
    **dict.fromkeys(("stablehlo.case", "stablehlo.if"), _branch),
    **dict.fromkeys(("stablehlo.optimization_barrier", "@dce_sink"), _as_they_are),
    "sdy.manual_computation": _manual,
    "sdy.named_computation": _named_computation,
    "stablehlo.while": _while,
    "@CustomSPMDPartitioning": _custom_partitioning,
    "@InspectSharding": _inspect,
    "@xla_ffi_python_cpu_callback": _callback,
}
