"""Propagates the shardings of a whole module, and knows the layouts at its boundary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from braze.frontend.importer import Importer, Instruction, entry_block
from braze.frontend.items import Item, ItemType
from braze.frontend.refusal import Refusal
from braze.frontend.rules import rule_for
from braze.frontend.sharding.annotations import boundary_shardings, outline
from braze.frontend.sharding.factors import RULE, for_shardy
from braze.frontend.sharding.importer import ShardImporter, key_of, shapes_of, shard_type
from braze.frontend.sharding.layouts import Layout
from braze.frontend.sharding.ranks import RANK, with_rank_parameter
from braze.frontend.sharding.sharders import SHARDERS
from braze.frontend.sharding.structures import STRUCTURES, WITHOUT_SHARDY
from braze.ir.graph import Module
from braze.ir.partitioning import Partitioning
from braze.jax_compat import mlir
from braze.runtime.registry import EMITTERS


def _inline_calls(importer: Importer, main: mlir.Operation) -> None:
    """Each call may have other layouts, and Shardy keeps padded ones from crossing one."""
    for _ in importer.functions:
        calls = [
            operation
            for operation in mlir.operations_in(main, {"func.call", "stablehlo.composite"})
            if (key := key_of(operation)) not in SHARDERS and key not in EMITTERS.entries
        ]
        if not calls:
            return
        for call in calls:
            name = call.attributes["callee" if call.name == "func.call" else "decomposition"].value
            entry_block(importer.functions[name].regions[0])  # which refuses a function that has none
            mlir.inline_call(call, importer.functions[name].operation)
    raise Refusal("a recursive function")


def _propagate(importer: Importer, module: mlir.Operation, main: mlir.Operation) -> None:
    """Shardy is first told the factors of the operations that only Braze knows."""
    for operation in mlir.operations_in(main, {"chlo.square", "stablehlo.composite", "stablehlo.custom_call"}):
        if (sharder := SHARDERS.get(key_of(operation))) and (shapes := shapes_of(importer, operation)):
            op = Instruction(importer, operation, {}, importer.types_of(operation.results))
            operation.attributes[RULE] = for_shardy(sharder.factors(op, shapes))
    if not mlir.run_passes(module, "symbol-dce,sdy-propagation-pipeline,func.func(sdy-populate-op-sharding-rules)"):
        raise Refusal("shardings that Shardy cannot propagate")


class Part:
    """What one device runs of a module's entry function."""

    def __init__(self, module: mlir.Operation, entry: str, replicas: int, partitions: int) -> None:
        if min(replicas, partitions) > 1:
            raise Refusal("a program that has both several replicas and several partitions")
        self._module = module.clone().operation
        whole = Importer(self._module, rule_for)
        _inline_calls(whole, whole.functions[entry])
        if partitions > 1:
            _propagate(whole, self._module, whole.functions[entry])
        self._importer = ShardImporter(self._module, rule_for, (replicas, partitions), STRUCTURES)
        main = self._importer.functions[entry]
        if "arg_attrs" in main.attributes and any("mhlo.sharding" in each for each in main.attributes["arg_attrs"]):
            raise Refusal(WITHOUT_SHARDY)
        self._block = entry_block(main.regions[0])
        returned = self._block.operations[len(self._block.operations) - 1].operands
        types = self._importer.whole.types_of(self._block.arguments)
        self._given = self._layouts(main, "arg_attrs", types)
        self._wanted = self._layouts(main, "res_attrs", self._importer.whole.types_of(returned))
        self.argument_types = list(map(shard_type, types, self._given))
        self._partitioning = Partitioning(replicas * partitions, outline(main, self._given, self._wanted))

    def _layouts(self, main: mlir.Operation, side: str, types: Sequence[ItemType]) -> list[Layout]:
        layouts = map(self._importer.meshes.layout, boundary_shardings(main, side, len(types)), types)
        return [each if isinstance(type, tuple) else each.unpadded(type.shape) for each, type in zip(layouts, types)]

    def run(self, arguments: Sequence[Item]) -> list[Item]:
        scope: dict[Any, Item] = {}
        returned = self._importer.enter(self._block, list(zip(arguments, self._given)), scope)
        return self._importer.fetch(returned, scope, self._wanted)

    def finished(self, module: Module) -> Module:
        graph, parameters = with_rank_parameter(module.graph), (*module.parameters, RANK)
        reused = frozenset(parameter for _, parameter in module.aliases)  # as with XLA, the caller keeps the others
        return replace(module, graph=graph, parameters=parameters, donated=reused, partitioning=self._partitioning)
