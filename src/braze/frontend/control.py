"""Calls, loops, branches, barriers, tuples and tokens."""

from collections.abc import Sequence

from braze.frontend import custom
from braze.frontend.importer import Closure, Instruction, Rules, apply_unverified, inline_call
from braze.frontend.items import Item, assemble, flatten, undefined, unflatten
from braze.frontend.refusal import Refusal
from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make
from braze.ir.types import I32
from braze.jax_compat import mlir
from braze.runtime.registry import EMITTERS


def _call(op: Instruction, graph: Graph, arguments: Sequence[Item]) -> list[Item]:
    return unflatten(op.types, inline_call(op, graph, flatten(arguments)))


def _function_call(op: Instruction, *arguments: Item) -> list[Item]:
    return _call(op, op.importer.function(op.value("callee")), arguments)


def _composite(op: Instruction, *operands: Item) -> Item | list[Item]:
    name = op.value("name")
    if name.startswith("chlo.") and (rule := op.importer.rule_for(name)) is not decompose_chlo:
        return apply_unverified(rule, op, operands)
    if name in EMITTERS.entries:
        return custom.composite(op, *operands)
    return _call(op, op.importer.function(op.value("decomposition")), operands)


def decompose_chlo(op: Instruction, *operands: Item) -> list[Item]:
    """Legalise this operation alone, so that the CHLO operations with rules of their own stay whole."""
    operation = op.operation
    attributes = tuple((name, str(operation.attributes[name])) for name in operation.attributes)
    key = (operation.name, attributes, *(operand.type for operand in operation.operands))
    if key not in op.importer.graphs:
        op.importer.graphs[key] = None  # meeting the operation again means that the pass left it alone
        module = mlir.module_of(operation)
        if mlir.run_passes(module.operation, "func.func(chlo-legalize-to-stablehlo,canonicalize)"):
            op.importer.graphs[key] = op.importer.function_graph(module.body.operations[0])
    if (graph := op.importer.graphs[key]) is None:
        raise Refusal(f"the operation {operation.name}")
    return _call(op, graph, operands)


def _while(op: Instruction, *carries: Item) -> list[Item]:
    closure = Closure(op, op.blocks)
    condition, body = map(closure.graph, op.blocks)
    return unflatten(op.types, make(ops.While(condition, body), *flatten(carries), *closure.captured))


def _case(op: Instruction, index: Value) -> list[Item]:
    closure = Closure(op, op.blocks)
    case = ops.Case(tuple(map(closure.graph, op.blocks)))
    return unflatten(op.types, make(case, index, *closure.captured))


def _if(op: Instruction, condition: Value) -> list[Item]:
    return _case(op, build.convert(build.apply(Fn.NOT, condition), I32))


def _barrier(op: Instruction, *operands: Item) -> list[Item]:
    return unflatten(op.types, make(ops.Barrier(), *flatten(operands)))


def _sink(op: Instruction, *operands: Item) -> list[Item]:
    make(ops.Sink(), *flatten(operands))
    return []


def _undefined(op: Instruction, *operands: Item) -> list[Item]:
    return assemble(op.types, undefined)


RULES: Rules = {
    "func.call": _function_call,
    "stablehlo.composite": _composite,
    "stablehlo.while": _while,
    "stablehlo.case": _case,
    "stablehlo.if": _if,
    "stablehlo.optimization_barrier": _barrier,
    "@dce_sink": _sink,
    "stablehlo.tuple": lambda op, *items: items,
    "stablehlo.get_tuple_element": lambda op, items: items[op.value("index")],
    # Effects keep the program's order, so a token has nothing left to say.
    "stablehlo.after_all": _undefined,
    "stablehlo.create_token": _undefined,
    "@AllocateBuffer": _undefined,
}
