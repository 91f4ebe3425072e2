"""Chooses the rule for a function by its operands' type."""

from collections.abc import Callable, Sequence

from braze.codegen.elementwise import coarse, doubles, elementary, formats, trigonometry
from braze.codegen.elementwise.convert import convert
from braze.codegen.elementwise.floats import emit_float
from braze.codegen.elementwise.integers import emit_integer
from braze.codegen.elementwise.primitives import PRIMITIVES
from braze.codegen.elementwise.storage import register_type, wrap
from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.types import F32, F64, DType, is_float, is_narrow_float
from braze.native.builder import Function, Value
from braze.runtime.target import Target

_ON_CODES = {Fn.NEG: formats.negate, Fn.ABS: formats.absolute}

Rules = dict[Fn, Callable[..., Value]]
_HOST: Rules = elementary.RULES | trigonometry.RULES
_GPU: Rules = _HOST | {Fn.DIV: elementary.divide, Fn.EXP2: lambda p, x: p.exp2(x)}
_GPU_NARROW: Rules = _GPU | coarse.RULES


def emit(
    function: Function, target: Target, op: ops.Elementwise, operands: Sequence[Value], operand_dtype: DType
) -> Value:
    """Apply `op` to operands in register form: all scalars, or all vectors of one length, a power of two.

    `operand_dtype` is the last operand's. An element's result does not depend on the length of its vector.
    """
    e = PRIMITIVES[target.device](function, target)
    if op.fn is Fn.SELECT:
        return e.select(*operands)
    if op.fn is Fn.BITCAST:
        return wrap(function, e.cast("bitcast", operands[0], register_type(op.dtype)), op.dtype)
    if op.fn is Fn.CONVERT:
        return convert(e, operands[0], operand_dtype, op.dtype)
    if not is_float(operand_dtype):
        return emit_integer(e, op.fn, operands, operand_dtype)
    if operand_dtype == F32 and (rule := _float32_rules(target, op).get(op.fn)):
        return rule(e, *operands)
    if operand_dtype == F64 and not target.is_gpu and op.fn in doubles.RULES:
        return doubles.RULES[op.fn](e, *operands)
    if not is_narrow_float(operand_dtype):
        return emit_float(e, op.fn, operands)
    if op.fn in _ON_CODES:
        return _ON_CODES[op.fn](e, operands[0], operand_dtype)
    widened = ops.Elementwise(op.fn, op.fn.result_type(F32), narrow=True)
    result = emit(function, target, widened, [convert(e, x, operand_dtype, F32) for x in operands], F32)
    return convert(e, result, widened.dtype, op.dtype)


def _float32_rules(target: Target, op: ops.Elementwise) -> Rules:
    if not target.is_gpu:
        return _HOST
    return _GPU_NARROW if op.narrow else _GPU
