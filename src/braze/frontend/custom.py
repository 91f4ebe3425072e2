"""Calls of users' kernels, and composites for which a user has registered an emitter."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from braze.frontend.importer import Instruction, Rules, inline_canonical
from braze.frontend.items import (
    Item,
    Tensor,
    flatten,
    from_memory,
    interleaved,
    leaves,
    unflatten,
)
from braze.ir import build
from braze.ir.custom import KERNEL_CALL, Custom
from braze.ir.graph import Graph, Value, make, trace
from braze.ir.types import interleaved_type
from braze.jax_compat import mlir


def python_value(attribute: Any) -> Any:
    """The attribute as a Python value, or as text if Python has nothing closer."""
    ir = mlir.ir
    if isinstance(attribute, ir.DictAttr):
        return {named.name: python_value(named.attr) for named in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(python_value, attribute))
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        with suppress(UnicodeError):
            return attribute.value_bytes.decode()
        return attribute.value_bytes
    if isinstance(attribute, ir.DenseElementsAttr):
        with suppress(BufferError, TypeError, ValueError):  # complex and narrow elements offer no buffer
            return np.array(memoryview(attribute))[()]
    return str(attribute)


def in_memory(tensor: Tensor) -> Value:
    return interleaved(tensor) if tensor.type.size else build.undefined(interleaved_type(tensor.type))


def _custom(
    op: Instruction, label: str, given: Any, operands: Sequence[Item], decomposition: Graph | None
) -> list[Item]:
    tensors, attributes = leaves(operands), {} if given is None else python_value(given)
    types = tuple(tensor.type for tensor in tensors)
    custom = Custom(label, types, tuple(leaves(op.types)), str(given), attributes, decomposition)
    return from_memory(op.types, make(custom, *map(in_memory, tensors)))


def composite(op: Instruction, *operands: Item) -> list[Item]:
    function, types = op.importer.function(op.value("decomposition")), op.importer.types_of(op.operation.operands)

    def decomposed(*values: Value) -> list[Value]:
        results = unflatten(op.types, inline_canonical(function, flatten(from_memory(types, values))))
        return list(map(in_memory, leaves(results)))

    decomposition = trace(list(map(interleaved_type, leaves(types))), decomposed)
    return _custom(op, op.value("name"), op.attribute("composite_attributes"), operands, decomposition)


def _kernel_call(op: Instruction, *operands: Item) -> list[Item]:
    given = op.attribute("mhlo.backend_config")
    return _custom(op, KERNEL_CALL, op.attribute("backend_config") if given is None else given, operands, None)


RULES: Rules = {f"@{KERNEL_CALL}": _kernel_call}
