"""The shorthand in which the elementwise functions are written."""

import math
from collections.abc import Callable, Sequence

from braze.native.builder import Function, Operand, Value, constant, element_type, vector_width
from braze.runtime.target import Target

_SAME_WIDTH = {"float": "i32", "double": "i64", "i32": "float", "i64": "double"}
_PTX_REGISTERS = {"i16": "h", "i32": "r", "float": "f"}
_PURE = "nounwind willreturn memory(none)"


def library_name(name: str, type: str, libdevice: bool) -> str:
    return ("__nv_" if libdevice else "") + name + ("f" if type == "float" else "")


class Emitter:
    """Appends to a function, for a target. Everything works alike on scalars and on vectors."""

    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.add, self.sub, self.mul, self.binary = function.add, function.sub, function.mul, function.binary
        self.compare, self.select, self.cast = function.compare, function.select, function.cast

    def has_cuda(self, capability: int = 0) -> bool:
        """Whether the code runs on a real GPU of at least this compute capability."""
        return self.target.device == "cuda" and self.target.capability >= capability

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        type = next(operand.type for operand in operands if isinstance(operand, Value))
        values = (operand if isinstance(operand, Value) else constant(type, operand) for operand in operands)
        return self.function.intrinsic(name, *values)

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Value:
        return self.intrinsic("fma", left, right, addend)

    def abs(self, x: Value) -> Value:
        return self.intrinsic("fabs", x)

    def neg(self, x: Value) -> Value:
        return self.function.emit(x.type, f"fneg {x}")

    def is_nan(self, x: Value) -> Value:
        return self.compare("uno", x, x)

    def is_below(self, x: Value, bound: float = math.inf) -> Value:
        """Whether the magnitude of x is under `bound`, which NaN's is not."""
        return self.compare("olt", self.abs(x), bound)

    def reinterpret(self, value: Value) -> Value:
        """The bits of a float or double as an integer, or the reverse."""
        return self.cast("bitcast", value, _SAME_WIDTH[element_type(value.type)])

    def regroup(self, value: Value, type: str) -> Value:
        """The same bits in another number of vector elements."""
        return self.function.emit(type, f"bitcast {value} to {type}")

    def resize(self, value: Value, scalar: str, signed: bool = False) -> Value:
        """Truncate or extend an integer."""
        if int(scalar[1:]) < int(element_type(value.type)[1:]):
            return self.cast("trunc", value, scalar)
        return self.cast("sext" if signed else "zext", value, scalar)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's rule, for coefficients from the constant term up."""
        total = constant(x.type, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def unpack(self, value: Value) -> list[Value]:
        return [self.function.extract(value, element) for element in range(vector_width(value.type))]

    def each_element_of(self, rule: Callable[..., Value], *operands: Value) -> Value:
        return self.function.pack([rule(*scalars) for scalars in zip(*map(self.unpack, operands))])

    def call(self, name: str, *operands: Value, result: str = "") -> Value:
        """Call a pure scalar function on each vector element. By default it returns its operands' type."""
        types = [element_type(operand.type) for operand in operands]
        result = result or types[0]
        self.function.module.declare(name, result, types, _PURE)
        return self.each_element_of(lambda *scalars: self.function.call(name, result, *scalars), *operands)

    def ptx(self, instruction: str, result: str, *operands: Value) -> Value:
        """One pure PTX instruction, on operands that each fit a register."""
        registers = ", ".join(f"${index}" for index in range(len(operands) + 1))
        constraints = ",".join(_PTX_REGISTERS[type] for type in (result, *(operand.type for operand in operands)))
        call = f'call {result} asm "{instruction} {registers};", "={constraints}"({", ".join(map(str, operands))})'
        return self.function.emit(result, f"{call} {_PURE}")

    def library(self, name: str, *operands: Value) -> Value:
        """Call the function that C names so for doubles: from libdevice on a GPU, and otherwise from libm."""
        return self.call(library_name(name, element_type(operands[0].type), self.has_cuda()), *operands)
