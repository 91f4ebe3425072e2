"""A call of a Python function on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir.graph import Op
from braze.ir.types import TensorType, interleaved_type

FRESH_KEY = -1
"""The index of a function that every program has. It returns a uint64 that it has not returned before."""


@dataclass(frozen=True)
class Callback(Op):
    """Both an operation and the descriptor of its thunk. The function itself is supplied with each run.

    The types are those that the function sees. Empty arrays and tokens have no value in the graph, and no slice
    in the thunk. Even a pure function counts as an effect, because it may raise: it runs only where it is written.
    """

    has_effect = True

    index: int
    """The number of the function, among the program's."""
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    pure: bool

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return tuple(interleaved_type(type) for type in self.results if type.size)
