"""Fourier transforms."""

import math

from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Tensor, convert, deinterleaved, interleaved, partwise
from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import make
from braze.ir.linalg import Fft, complex_type
from braze.ir.types import I32
from braze.jax_compat.mlir import stablehlo


def _fft(op: Instruction, operand: Tensor) -> Tensor:
    kind, lengths = stablehlo.FftTypeAttr(op.attribute("fft_type")).value, tuple(op.integers("fft_length"))
    if 0 in operand.shape:
        return convert(build.full(op.type.shape, 0, I32), op.type.dtype)
    transform = Fft(kind, complex_type(operand.dtype), operand.shape[: -len(lengths)], lengths)
    if kind.startswith("I"):  # scaled first, as part of whatever computes or packs the operand
        operand = partwise(build.apply)(Fn.MUL, operand, 1 / math.prod(lengths))
    return deinterleaved(make(transform, interleaved(operand))[0], op.type.dtype)


RULES: Rules = {"stablehlo.fft": _fft}
