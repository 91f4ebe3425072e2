"""Reads protocol buffers, in which XLA and jaxlib pass a few small messages."""

from collections import defaultdict
from io import BytesIO
from typing import Any

_VARINT = 0
_FIXED_BYTES = {1: 8, 5: 4}
"""The sizes of fixed-width fields, by wire type."""


def varint(stream: BytesIO) -> int:
    number = shift = 0
    while byte := stream.read(1):
        number |= (byte[0] & 0x7F) << shift
        shift += 7
        if byte[0] < 0x80:
            return number
    raise ValueError("a protocol buffer ends within a number")


def fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of each field, by its number. A varint is an unsigned integer, and anything else is bytes."""
    stream, found = BytesIO(message), defaultdict[int, list[Any]](list)
    while stream.tell() < len(message):
        number, kind = divmod(varint(stream), 8)
        if kind == _VARINT:
            found[number].append(varint(stream))
            continue
        size = _FIXED_BYTES.get(kind) or varint(stream)
        if size > len(message) - stream.tell():
            raise ValueError("a protocol buffer ends within a field")
        found[number].append(stream.read(size))
    return found
