"""Walks MLIR blocks, handing each operation to its rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from braze.errors import InvalidProgramError
from braze.frontend.items import Item, ItemType, flat_types, flatten, leaves, undefined, unflatten
from braze.frontend.mlir_types import item_type
from braze.frontend.refusal import Refusal
from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Value, inline, make, set_source, trace
from braze.ir.types import TensorType
from braze.jax_compat import mlir
from braze.jax_compat.locations import Sources

Rule = Callable[..., Item | list[Any]]
"""Takes an `Instruction` and its operands. Returns the result, or a list of the results."""
Rules = Mapping[str, Rule]
"""Rules are found by the name of an operation, or by "@" and the target of a custom call."""
Scope = dict[Any, Item]
"""What each MLIR value has become."""

_CUSTOM_CALL = "stablehlo.custom_call"
_MAY_HAVE_EFFECTS = {
    "func.call",
    "sdy.manual_computation",
    "sdy.named_computation",
    *(f"stablehlo.{name}" for name in ("case", "composite", "if", "while")),
}
_NESTED_ATTRIBUTES = ("composite_attributes", "mhlo.attributes", "mhlo.backend_config", "backend_config")


class Instruction:
    """An operation as its rule sees it."""

    __slots__ = ("importer", "operation", "scope", "types")

    def __init__(self, importer: Importer, operation: mlir.Operation, scope: Scope, types: list[Any]) -> None:
        self.importer, self.operation, self.scope = importer, operation, scope
        self.types = types
        """The types of the results."""

    @property
    def type(self) -> TensorType:
        return self.types[0]

    @property
    def blocks(self) -> list[mlir.Block]:
        return [entry_block(region) for region in self.operation.regions]

    def attribute(self, name: str) -> Any:
        """None if it is absent. Custom calls and composites keep theirs in dictionaries, which are searched too."""
        attributes = self.operation.attributes
        if name in attributes:
            return attributes[name]
        nested = (attributes[key] for key in _NESTED_ATTRIBUTES if key in attributes)
        return next((each[name] for each in nested if isinstance(each, mlir.ir.DictAttr) and name in each), None)

    def value(self, name: str, default: Any = None) -> Any:
        """A number, flag, string or symbol."""
        attribute = self.attribute(name)
        return default if attribute is None else attribute.value

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        attribute = self.attribute(name)
        return list(default if attribute is None else attribute)


def apply_unverified(rule: Rule, op: Instruction, operands: Sequence[Item]) -> list[Item]:
    """For custom calls and composites, whose operands, attributes and results MLIR does not check."""
    malformed = f"{op.value('call_target_name') or op.value('name')} has the wrong operands, attributes or results"
    try:
        built = rule(op, *operands)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidProgramError(malformed) from error
    results = built if isinstance(built, list) else [built]
    if len(results) != len(op.types) or [tensor.type for tensor in leaves(results)] != leaves(op.types):
        raise InvalidProgramError(malformed)
    return results


def entry_block(region: Any) -> mlir.Block:
    if len(region.blocks) != 1:
        raise Refusal("a function that has no body, or one of several blocks")
    return region.blocks[0]


def inline_canonical(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    return inline(graph, arguments, lambda node, op, operands: build.remake(op, operands))


def inline_call(op: Instruction, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Inlines the function that `op` calls, and adds the caller's scopes to the sources of its nodes."""
    caller = op.importer.source(op.operation.location)

    def remake(node: Node, inner: Op, operands: Sequence[Value]) -> Sequence[Value]:
        set_source(node.source.called_from(caller))
        return build.remake(inner, operands)

    return inline(graph, arguments, remake)


def values_used(block: mlir.Block) -> Iterator[Any]:
    for operation in block.operations:
        yield from operation.operands
        for region in operation.regions:
            yield from values_used(entry_block(region))


def _is_empty(item: ItemType) -> bool:
    return type(item) is TensorType and not item.size


def _is_literal(value: Value) -> bool:
    source = value.operands[0] if isinstance(value.op, ops.View) else value
    return isinstance(source.op, ops.Constant | ops.Iota | ops.Undefined)


def _rebuilt(literal: Value) -> Value:
    return make(literal.op, *map(_rebuilt, literal.operands))[0]


class Closure:
    """Turns some of an operation's blocks into graphs. What they use from outside becomes more parameters."""

    def __init__(self, op: Instruction, blocks: Sequence[mlir.Block]) -> None:
        self._importer = op.importer
        self._outer = {used: op.scope[used] for block in blocks for used in values_used(block) if used in op.scope}
        self._values = dict.fromkeys(flatten(self._outer.values()))
        self.captured = [value for value in self._values if not _is_literal(value)]

    def graph(self, block: mlir.Block) -> Graph:
        """Takes the block's flattened arguments, then `captured`."""
        types = self._importer.types_of(block.arguments)

        def body(*parameters: Value) -> list[Value]:
            remaining = iter(parameters)
            arguments = unflatten(types, remaining)
            inner = dict(zip(self.captured, remaining, strict=True))
            inner |= {value: _rebuilt(value) for value in self._values if value not in inner}
            items = unflatten(self._importer.types_of(self._outer), [inner[v] for v in flatten(self._outer.values())])
            return flatten(self._importer.run(block, arguments, dict(zip(self._outer, items))))

        return trace([*flat_types(types), *self.captured], body)


class Importer:
    """Holds what is worth remembering while one module is read."""

    def __init__(self, module: mlir.Operation, rule_for: Callable[[str], Rule]) -> None:
        self.rule_for = rule_for
        self.functions = {
            operation.attributes["sym_name"].value: operation
            for operation in entry_block(module.regions[0]).operations
            if operation.operation.name == "func.func"
        }
        self.graphs: dict[object, Graph | None] = {}
        """Functions that were read already; None for those being read."""
        self._types: dict[Any, ItemType] = {}
        self.source = Sources()

    def types_of(self, values: Any) -> list[ItemType]:
        found = []
        for value in values:
            spelled = value.type
            if (type := self._types.get(spelled)) is None:
                type = self._types[spelled] = item_type(spelled)
            found.append(type)
        return found

    def function_graph(self, function: mlir.Operation) -> Graph:
        """The graph of a function, with flattened parameters and results."""
        block = entry_block(function.regions[0])
        types = self.types_of(block.arguments)
        return trace(flat_types(types), lambda *values: flatten(self.run(block, unflatten(types, values), {})))

    def function(self, name: str) -> Graph:
        if name not in self.graphs:
            self.graphs[name] = None
            self.graphs[name] = self.function_graph(self.functions[name])
        if (graph := self.graphs[name]) is None:
            raise Refusal(f"the recursive function @{name}")
        return graph

    def run(self, block: mlir.Block, arguments: Sequence[Item], scope: Scope) -> list[Item]:
        """Build a block in the graph that is being traced, and return what it returns."""
        scope.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = block.operations
        for view in body:
            operation = view.operation
            source = self.source(operation.location)
            set_source(source)
            try:
                self._build(operation, scope)
            except Refusal as refusal:
                refusal.source = refusal.source or source.line
                raise
        return [scope[operand] for operand in terminator.operands]

    def _build(self, operation: mlir.Operation, scope: Scope) -> None:
        results, rule = list(operation.results), self._rule_of(operation)
        op = Instruction(self, operation, scope, self.types_of(results))
        scope.update(zip(results, self.apply(op, [scope[each] for each in operation.operands], rule), strict=True))

    def _rule_of(self, operation: mlir.Operation) -> Rule:
        name = operation.name
        return self.rule_for("@" + operation.attributes["call_target_name"].value if name == _CUSTOM_CALL else name)

    def apply(self, op: Instruction, operands: Sequence[Item], rule: Rule | None = None) -> list[Item]:
        """Build one operation, by default with its own rule."""
        name, rule = op.operation.name, rule or self._rule_of(op.operation)
        if name == _CUSTOM_CALL:
            return apply_unverified(rule, op, operands)
        if name not in _MAY_HAVE_EFFECTS and all(map(_is_empty, op.types)):
            return [undefined(each) for each in op.types]
        built = rule(op, *operands)
        return built if isinstance(built, list) else [built]
