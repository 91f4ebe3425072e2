"""Custom calls of libraries' own code: FFI handlers and Pallas kernels.

Such code reads memory directly. So each operand is first put into the layout that the call names, and results are
put back. With `operand_layouts = [[0, 1]]`, which is column-major:

    y: f32[2,3] = custom_call(x: f32[2,3])   becomes   y = transpose(custom(transpose(x): f32[3,2]))
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.frontend.custom import python_value
from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Item, assemble, leaves
from braze.frontend.memory_layouts import MemoryLayout
from braze.frontend.refusal import Refusal
from braze.ir.custom import Custom
from braze.ir.foreign import BUFFER_CALLBACK, GPU_KERNELS, MOSAIC, ForeignAttribute, ForeignCall, Numbers
from braze.ir.graph import make
from braze.ir.types import TensorType
from braze.jax_compat import mlir

_ARRAYS = {"Bool": "?", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "F32": "f4", "F64": "f8"}
_FLOATS = {"f32": "f4", "f64": "f8"}


def _attribute_value(name: str, attribute: Any) -> bytes | Numbers | tuple[ForeignAttribute, ...]:
    ir = mlir.ir
    if isinstance(attribute, ir.DictAttr):
        return _attributes(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    numbers: Any = None
    if isinstance(attribute, ir.BoolAttr):
        numbers = np.array(attribute.value)
    elif isinstance(attribute, ir.IntegerAttr) and getattr(attribute.type, "width", 0) in (8, 16, 32, 64):
        sign = "u" if attribute.type.is_unsigned else "i"
        numbers = np.array(attribute.value, f"{sign}{attribute.type.width // 8}")
    elif isinstance(attribute, ir.FloatAttr) and str(attribute.type) in _FLOATS:
        numbers = np.array(attribute.value, _FLOATS[str(attribute.type)])
    elif isinstance(attribute, ir.DenseElementsAttr):
        numbers = np.ravel(value) if not isinstance(value := python_value(attribute), str) else None
    for kind, dtype in _ARRAYS.items():
        if isinstance(attribute, getattr(ir, f"Dense{kind}ArrayAttr")):
            numbers = np.array(list(attribute), dtype)
    if numbers is None:
        raise Refusal(f"the attribute {name} = {attribute} of a custom call, which the FFI has no form for")
    return Numbers(numbers.dtype, numbers.tobytes(), not numbers.ndim)


def _attributes(dictionary: Any) -> tuple[ForeignAttribute, ...]:
    return tuple(ForeignAttribute(each.name, _attribute_value(each.name, each.attr)) for each in dictionary)


def _layouts(types: Sequence[TensorType], given: Any, tokens: Sequence[bool]) -> list[MemoryLayout]:
    orders = [None] * len(types) if given is None else [list(each) for each in given]
    return [
        MemoryLayout(type, None if token else order) for type, order, token in zip(types, orders, tokens, strict=True)
    ]


def _aliases(op: Instruction) -> tuple[tuple[int, int], ...]:
    given = map(mlir.stablehlo.OutputOperandAlias, op.attribute("output_operand_aliases") or ())
    return tuple((each.operand_index, next(iter(each.output_tuple_indices), 0)) for each in given)


def _are_tokens(values: Any) -> list[bool]:
    types = [value.type for value in values]
    if len(types) == 1 and isinstance(types[0], mlir.ir.TupleType):
        types = [types[0].get_type(index) for index in range(types[0].num_types)]
    return [str(type) == "!stablehlo.token" for type in types]


def foreign_call(op: Instruction, *operands: Item) -> list[Item]:
    tensors, results = leaves(operands), leaves(op.types)
    types = [tensor.type for tensor in tensors]
    tokens = _are_tokens(op.operation.operands), _are_tokens(op.operation.results)
    given = _layouts(types, op.attribute("operand_layouts"), tokens[0])
    made = _layouts(results, op.attribute("result_layouts"), tokens[1])
    config = op.attribute("mhlo.backend_config") or op.attribute("backend_config")
    target, flags = op.value("call_target_name"), tokens[0] + tokens[1]
    if target == MOSAIC and (op.value("uses_xla_collective_metadata") or op.value("use_custom_barrier")):
        raise Refusal("a Mosaic GPU kernel that communicates between devices")
    call = ForeignCall(
        target,
        tuple(types),
        tuple(results),
        _attributes(config) if isinstance(config, mlir.ir.DictAttr) else (),
        op.value("has_side_effect", False) or any(flags),
        frozenset(position for position, is_token in enumerate(flags) if is_token),
    )
    stored = (tuple(layout.stored for layout in layouts) for layouts in (given, made))
    custom = Custom(target, next(stored), next(stored), "", {}, foreign=call, aliases=_aliases(op))
    values = make(custom, *(layout.store(tensor) for layout, tensor in zip(given, tensors)))
    loaded = (layout.load(value) for layout, value in zip(made, values))
    return assemble(op.types, lambda _: next(loaded))


RULES: Rules = {f"@{target}": foreign_call for target in (*GPU_KERNELS, BUFFER_CALLBACK)}
