"""Walks a module whose shardings have been propagated, and builds each operation on shards."""

from collections.abc import Callable, Sequence
from typing import Any

from braze.frontend.importer import Importer, Instruction, Rule, Scope, entry_block, values_used
from braze.frontend.items import Item, ItemType, parts, partwise
from braze.frontend.sharding.annotations import Meshes, shardings_in, whole_layout
from braze.frontend.sharding.choice import Array, choose, layout_of, summed_in
from braze.frontend.sharding.collectives import World
from braze.frontend.sharding.factors import RULE, Factors, Shapes, from_shardy
from braze.frontend.sharding.layouts import Axes, Layout
from braze.frontend.sharding.reshard import filled, reshard
from braze.frontend.sharding.routes import elements_received
from braze.frontend.sharding.sharders import NEVER_SHARDED, SHARDERS
from braze.frontend.sharding.site import Sharder, Site
from braze.ir import build
from braze.ir.communication import no_term
from braze.ir.types import TensorType
from braze.jax_compat import mlir

Placed = tuple[Item, Layout]
Structure = Callable[["ShardImporter", Instruction], Sequence[Placed]]
"""Builds an operation that holds or passes on layouts. It takes an instruction with the types of whole arrays."""

_LINEAR = {
    f"stablehlo.{name}"
    for name in "add broadcast_in_dim convert multiply negate reduce reshape slice subtract transpose".split()  # noqa: SIM905
}
"""JAX lets these take and give unreduced arrays, after it has checked that they are linear in them."""


def key_of(operation: mlir.Operation) -> str:
    """The name of its rule. A composite goes by its own name."""
    if operation.name == "stablehlo.custom_call":
        return "@" + operation.attributes["call_target_name"].value
    return operation.attributes["name"].value if operation.name == "stablehlo.composite" else operation.name


def shapes_of(importer: Importer, operation: mlir.Operation) -> Shapes | None:
    """None if it has a tuple, a token or an empty array, which leaves nothing worth sharding."""
    sides: list[Any] = [importer.types_of(values) for values in (operation.operands, operation.results)]
    if not all(isinstance(type, TensorType) and type.size for side in sides for type in side) or not any(sides):
        return None
    return Shapes(*([type.shape for type in side] for side in sides))


class ShardImporter(Importer):
    """A value in a scope is this device's shard, in the layout that `layouts` has for it."""

    def __init__(
        self,
        module: mlir.Operation,
        rule_for: Callable[[str], Rule],
        counts: tuple[int, int],
        structures: dict[str, Structure],
    ) -> None:
        """`counts` has the numbers of replicas and of partitions."""
        super().__init__(module, rule_for)
        self.counts, self.structures, self.meshes = counts, structures, Meshes(module, counts[0] * counts[1])
        own = World(*counts, self.meshes).rules()
        self.whole = Importer(module, lambda name: own.get(name) or rule_for(name))
        """Reads what is not sharded, such as a combiner, and knows the types of whole arrays."""
        self.layouts: dict[Any, Layout] = {}
        self._copies: dict[tuple[Item, ItemType, Layout], dict[Layout, Item]] = {}
        self._rules: dict[Any, Factors] = {}

    def types_of(self, values: Any) -> list[ItemType]:
        values = list(values)
        return list(map(shard_type, self.whole.types_of(values), map(self.layouts.__getitem__, values)))

    def wanted(self, operation: mlir.Operation) -> list[Layout]:
        """The layouts that Shardy has given to its results."""
        types = self.whole.types_of(operation.results)
        return list(map(self.meshes.layout, shardings_in(operation) or [None] * len(types), types))

    def moved(self, item: Item, type: ItemType, source: Layout, goal: Layout) -> Item:
        """Each layout of an array is made once, from the one that is nearest."""
        if source == goal or isinstance(type, tuple):
            return item
        copies = self._copies.setdefault((item, type, source), {source: item})
        if goal not in copies:
            nearest = min(copies, key=lambda layout: elements_received(type.shape, layout, goal))
            copies[goal] = partwise(reshard)(copies[nearest], type.shape, nearest, goal)
        return copies[goal]

    def fetch(self, values: Sequence[Any], scope: Scope, goals: Sequence[Layout] | None = None) -> list[Item]:
        """Values of the module in the given layouts, or else whole."""
        types = self.whole.types_of(values)
        triples = zip(values, types, map(whole_layout, types) if goals is None else goals, strict=True)
        return [self.moved(scope[value], type, self.layouts[value], goal) for value, type, goal in triples]

    def enter(self, block: mlir.Block, arguments: Sequence[Placed], scope: Scope) -> list[Any]:
        """Build a block, and give the values of the module that it returns."""
        self.layouts.update(zip(block.arguments, (layout for _, layout in arguments), strict=True))
        super().run(block, [item for item, _ in arguments], scope)
        return list(block.operations[len(block.operations) - 1].operands)

    def run(self, block: mlir.Block, arguments: Sequence[Item], scope: Scope) -> list[Item]:
        """Builds a block of a loop or a branch, which returns its values in the layouts of that operation's results."""
        owner = block.owner.operation
        is_condition = owner.name == "stablehlo.while" and block == entry_block(owner.regions[0])
        returned = self.enter(block, list(zip(arguments, map(self.layouts.__getitem__, block.arguments))), scope)
        return self.fetch(returned, scope, None if is_condition else self.wanted(owner))

    def _build(self, operation: mlir.Operation, scope: Scope) -> None:
        key, results = key_of(operation), list(operation.results)
        op = Instruction(self.whole, operation, scope, self.whole.types_of(results))
        structure, wanted = self.structures.get(key), self.wanted(operation)
        placed = structure(self, op) if structure else self._sharded(op, key, wanted) or self.unsharded(op)
        for result, type, (item, layout), goal in zip(results, op.types, placed, wanted, strict=True):
            scope[result], self.layouts[result] = self.moved(item, type, layout, goal), goal

    def _with_whole_captures(self, op: Instruction) -> Instruction:
        captured = [value for block in op.blocks for value in values_used(block) if value in op.scope]
        return Instruction(self.whole, op.operation, dict(zip(captured, self.fetch(captured, op.scope))), op.types)

    def unsharded(self, op: Instruction) -> list[Placed]:
        """Every device runs all of it."""
        operands = self.fetch(list(op.operation.operands), op.scope)
        return list(zip(self.whole.apply(self._with_whole_captures(op), operands), map(whole_layout, op.types)))

    def _sharder(self, operation: mlir.Operation, key: str) -> Sharder | None:
        if key in SHARDERS:
            return SHARDERS[key]
        if key in NEVER_SHARDED or RULE not in operation.attributes:
            return None
        if (rule := operation.attributes[RULE]) not in self._rules:
            self._rules[rule] = from_shardy(rule)
        return Sharder(lambda *_: self._rules[rule].unpadded() if key.startswith("@") else self._rules[rule])

    def _array(self, value: Any, item: Any, type: TensorType, passed: Axes) -> Array:
        layout = self.layouts[value]
        if not layout.unreduced and all(build.uniform_value(part) is not None for part in parts(item)):
            return Array(type, ())
        return Array(type, tuple(each.without(passed) for each in self._copies.get((item, type, layout), [layout])))

    def _sharded(self, op: Instruction, key: str, wanted: list[Layout]) -> list[Placed] | None:
        values = list(op.operation.operands)
        present = [self.layouts[value] for value in values]
        if not any(layout.axes for layout in present + wanted):
            return None
        if not (sharder := self._sharder(op.operation, key)) or not (shapes := shapes_of(self.whole, op.operation)):
            return None
        passed = _passed_on(key, present, wanted)
        types: list[Any] = self.whole.types_of(values)
        operands = tuple(self._array(value, op.scope[value], type, passed) for value, type in zip(values, types))
        results = tuple(Array(type, (layout.without(passed),)) for type, layout in zip(op.types, wanted))
        factors = sharder.factors(whole := self._with_whole_captures(op), shapes)
        assignment, summed = choose(factors, operands, results, sharder.multiplies), summed_in(factors)
        if not all(axis.is_independent_of(other) for axes in assignment for axis in axes for other in passed):
            return None
        needed = [layout_of(dimensions, assignment) for dimensions in factors.operands]
        goals = [new._replace(unreduced=passed) if old.unreduced else new for old, new in zip(present, needed)]
        shards = self.fetch(values, op.scope, goals)
        for at, dimensions in enumerate(factors.operands):
            if terms := [d for d, own in enumerate(dimensions) if own[0] in summed and assignment[own[0]]]:
                zero = no_term(parts(shards[at])[0].dtype)  # type: ignore[arg-type]
                shards[at] = partwise(filled)(shards[at], shapes.operands[at], needed[at], terms, zero)
        made = [layout_of(dimensions, assignment, summed) for dimensions in factors.results]
        site = Site(whole, shapes, needed, made)
        built = self.whole.apply(site, shards, sharder.rule)
        return [(item, layout.also_unreduced(passed)) for item, layout in zip(built, site.made, strict=True)]


def _passed_on(key: str, operands: Sequence[Layout], results: Sequence[Layout]) -> Axes:
    """The axes along which an operation works on the terms of a sum, and leaves them unreduced."""
    terms = [layout.unreduced for layout in operands if layout.unreduced]
    expected = len(operands) if key in ("stablehlo.add", "stablehlo.subtract") else 1
    if key not in _LINEAR or len(terms) != expected:
        return ()
    return tuple(axis for axis in results[0].unreduced if all(axis in each for each in terms))


def shard_type(type: ItemType, layout: Layout) -> ItemType:
    return type if isinstance(type, tuple) else TensorType(layout.shard(type.shape), type.dtype)
