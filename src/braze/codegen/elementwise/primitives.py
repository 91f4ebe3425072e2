"""The few float32 approximations that the elementary functions are built from, for each device.

On a GPU each is one instruction of the special function unit. So that it stays one, `exp2`, `log2` and
`reciprocal` may treat a denormal operand or result as zero.
"""

import math
from abc import ABC, abstractmethod

from braze.codegen.elementwise.emitter import Emitter
from braze.native.builder import Value

SMALLEST_NORMAL = 2.0**-126
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, and leaves that integer in the lowest bits."""
DOUBLE_ROUNDER = 1.5 * 2**52

_EXP2 = (1, 0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461)  # on [-0.5, 0.5]


class Primitives(Emitter, ABC):
    @abstractmethod
    def exp2(self, x: Value) -> Value:
        """The error is within 2 ulp for |x| < 126. Beyond that it may go to zero or infinity early."""

    @abstractmethod
    def log2(self, x: Value) -> Value:
        """Right for special values and where the result is halfway between integers, and monotonic between."""

    @abstractmethod
    def reciprocal(self, x: Value) -> Value:
        """The error is within 1 ulp."""

    @abstractmethod
    def sqrt(self, x: Value) -> Value: ...

    @abstractmethod
    def rsqrt(self, x: Value) -> Value: ...

    def saturate(self, x: Value) -> Value:
        """Clamp to [0, 1]; NaN becomes 0."""
        return self.at_most(self.select(self.compare("ogt", x, 0), x, 0), 1)

    def at_least(self, x: Value, bound: float) -> Value:
        return self.select(self.compare("olt", x, bound), bound, x)

    def at_most(self, x: Value, bound: float) -> Value:
        return self.select(self.compare("ogt", x, bound), bound, x)

    def exponent_field(self, rounded: Value) -> Value:
        """The integer in a sum with `ROUNDER`, moved to where a float32 has its exponent."""
        return self.binary("shl", self.reinterpret(rounded), 23)


class GpuPrimitives(Primitives):
    """Here `log2` is good everywhere: to 2 ulp, or near 1 to an absolute error of 2^-22."""

    @abstractmethod
    def tanh(self, x: Value) -> Value:
        """Good to 16 bits, as measured over all inputs. PTX promises only 11."""


class HostPrimitives(Primitives):
    def exp2(self, x: Value) -> Value:
        x = self.at_most(self.at_least(x, -127), 128)
        rounded = self.add(x, ROUNDER + 127)
        fraction = self.sub(x, self.sub(rounded, ROUNDER + 127))
        return self.mul(self.polynomial(fraction, _EXP2), self.reinterpret(self.exponent_field(rounded)))

    def log2(self, x: Value) -> Value:
        # Read as an integer, a float's bits are a piecewise linear logarithm.
        estimate = self.fma(self.cast("sitofp", self.reinterpret(x), "float"), 2.0**-23, 1.5 - math.sqrt(2) - 127)
        estimate = self.select(self.compare("olt", x, math.inf), estimate, x)
        estimate = self.select(self.compare("oeq", x, 0), -math.inf, estimate)
        return self.select(self.compare("olt", x, 0), math.nan, estimate)

    def reciprocal(self, x: Value) -> Value:
        return self.binary("fdiv", 1, x)

    def sqrt(self, x: Value) -> Value:
        return self.intrinsic("sqrt", x)

    def rsqrt(self, x: Value) -> Value:
        return self.reciprocal(self.sqrt(x))


class CudaPrimitives(GpuPrimitives):
    def exp2(self, x: Value) -> Value:
        return self.call("llvm.nvvm.ex2.approx.ftz.f32", x)

    def log2(self, x: Value) -> Value:
        return self.call("llvm.nvvm.lg2.approx.ftz.f", x)

    def reciprocal(self, x: Value) -> Value:
        return self.call("llvm.nvvm.rcp.approx.ftz.f", x)

    def sqrt(self, x: Value) -> Value:
        return self.call("llvm.nvvm.sqrt.approx.f", x)

    def rsqrt(self, x: Value) -> Value:
        return self.call("llvm.nvvm.rsqrt.approx.f", x)

    def tanh(self, x: Value) -> Value:
        return self.each_element_of(lambda element: self.ptx("tanh.approx.f32", "float", element), x)

    def saturate(self, x: Value) -> Value:
        return self.call("llvm.nvvm.saturate.f", x)


class SimulatedPrimitives(GpuPrimitives):
    """Computed in float64, and then spoiled about as much as the hardware's results are, and flushed as they are."""

    def exp2(self, x: Value) -> Value:
        return self._flush(self._round(self.library("exp2", self._fixed_point(self._widen(x)))))

    def log2(self, x: Value) -> Value:
        return self._truncate(self._fixed_point(self.library("log2", self._widen(self._flush(x)))))

    def reciprocal(self, x: Value) -> Value:
        return self._flush(self._truncate(self.binary("fdiv", 1, self._widen(self._flush(x)))))

    def sqrt(self, x: Value) -> Value:
        return self._truncate(self.intrinsic("sqrt", self._widen(x)))

    def rsqrt(self, x: Value) -> Value:
        return self._truncate(self.binary("fdiv", 1, self.intrinsic("sqrt", self._widen(x))))

    def tanh(self, x: Value) -> Value:
        return self._truncate(self._widen(self.library("tanh", x)), fraction_bits=16)

    def _widen(self, x: Value) -> Value:
        return self.cast("fpext", x, "double")

    def _round(self, x: Value) -> Value:
        return self.cast("fptrunc", x, "float")

    def _truncate(self, x: Value, fraction_bits: int = 23) -> Value:
        return self._round(self.reinterpret(self.binary("and", self.reinterpret(x), -1 << 52 - fraction_bits)))

    def _fixed_point(self, x: Value) -> Value:
        return self.mul(self.intrinsic("floor", self.mul(x, 2.0**23)), 2.0**-23)

    def _flush(self, x: Value) -> Value:
        return self.select(self.is_below(x, SMALLEST_NORMAL), self.mul(x, 0), x)


PRIMITIVES: dict[str, type[Primitives]] = {"host": HostPrimitives, "sim": SimulatedPrimitives, "cuda": CudaPrimitives}
