"""Prints a graph as text, one node a line."""

import itertools
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from braze.ir import build, ops
from braze.ir.graph import Graph, Op, Parameter, Value
from braze.ir.indexing import IndexMap

_MOST_ELEMENTS_SHOWN = 8
_SHOWN_ELSEWHERE = ("dtype", "type", "fn")


def to_text(graph: Graph) -> str:
    return "\n".join(_lines("graph", graph, itertools.count()))


def _attributes(op: Op) -> Iterator[str]:
    if isinstance(op, ops.Constant):
        yield str(op.array.tolist()) if op.array.size <= _MOST_ELEMENTS_SHOWN else "..."
    for field in fields(op):
        held = getattr(op, field.name)
        if field.name in _SHOWN_ELSEWHERE or isinstance(held, np.ndarray) or held is None or held is False:
            continue
        if isinstance(held, IndexMap):
            yield "reshape" if isinstance(op, ops.View) and held.is_identity else f"at {held}"
        elif not _holds_graphs(held):
            yield field.name if held is True else f"{field.name}={held}"
        elif isinstance(held, Graph) and (fn := build.combiner_function(held)) and field.name == "combiner":
            yield fn.label


def _holds_graphs(attribute: object) -> bool:
    return isinstance(attribute, Graph) or (isinstance(attribute, tuple) and Graph in map(type, attribute))


def _inner_graphs(op: Op) -> Iterator[tuple[str, Graph]]:
    for field in fields(op):
        held = getattr(op, field.name)
        if isinstance(held, Graph):
            if field.name != "combiner" or not build.combiner_function(held):
                yield field.name, held
        elif _holds_graphs(held):
            yield from ((f"{field.name}[{index}]", graph) for index, graph in enumerate(held) if type(graph) is Graph)


def _lines(title: str, graph: Graph, numbers: Iterator[int]) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(values: tuple[Value, ...]) -> str:
        names.update((value, f"%{next(numbers)}") for value in values)
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    def use(values: tuple[Value, ...]) -> str:
        return ", ".join(names.get(value, "%foreign") for value in values)

    yield f"{title}({define(graph.parameters)}):"
    for node in graph.nodes:
        if type(node.op) is not Parameter:
            attributes = ", ".join(_attributes(node.op))
            parts = [node.op.name, use(node.operands), attributes and f"{{{attributes}}}"]
            yield f"  {define(node.results)} = {' '.join(filter(None, parts))}"
            for name, inner in _inner_graphs(node.op):
                yield from ("    " + line for line in _lines(name, inner, numbers))
    yield f"  return {use(graph.results)}"
