"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), over any words."""

from collections.abc import Callable, Sequence
from typing import Any

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA

Binary = Callable[[Any, Any], Any]
"""An operation on a 32-bit word, and another word or a number."""


def threefry(words: Sequence[Any], add: Binary, xor: Binary, rotate_left: Binary) -> tuple[Any, Any]:
    """Two random words, from the two of a key and the two of a counter."""
    *keys, x, y = words
    keys.append(xor(xor(*keys), _PARITY))
    x, y = add(x, keys[0]), add(y, keys[1])
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = add(x, y)
            y = xor(rotate_left(y, distance), x)
        x, y = add(x, keys[group % 3]), add(y, add(keys[(group + 1) % 3], group))
    return x, y
