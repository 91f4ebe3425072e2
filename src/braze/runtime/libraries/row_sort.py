"""A sort for `host`'s library, described as data."""

from dataclasses import dataclass

from braze.runtime.libraries.strided import Strided


@dataclass(frozen=True, slots=True)
class RowSort:
    """Puts each row of a matrix of integers in ascending order. The operand and the result are both `matrix`."""

    matrix: Strided
