"""Operations that say which memory holds a value: the device's own, or main memory that the device can reach.

Any kernel can read or write either, so a value in the wrong one is only slow.
"""

from dataclasses import dataclass

from braze.ir.graph import Op
from braze.ir.ops import Barrier, Results, Types


@dataclass(frozen=True)
class Move(Op):
    """Returns its operand, in the memory that the program asks for."""

    to_host: bool

    def result_types(self, operands: Types) -> Results:
        return tuple(operands)


@dataclass(frozen=True)
class OnHost(Barrier):
    """Returns its operand, whose own buffer is in host memory."""
