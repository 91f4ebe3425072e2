"""How the addresses and scalars of a launch become the parameters of a kernel that has a signature of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from braze.errors import InvalidProgramError
from braze.ir.sizes import round_up

WORD_BYTES = 8


@dataclass(frozen=True, slots=True)
class Address:
    """The address of one of the launch's buffers, plus `offset` bytes."""

    buffer: int
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Scalar:
    """The low `size` bytes of one of the launch's scalars."""

    index: int
    size: int = WORD_BYTES


Field = Address | Scalar | bytes
Packing = tuple[tuple[Field, ...], ...]
"""For each parameter, its fields one after another. An address lies at a multiple of 8."""


class PackingFunction:
    """Packs by running Python, which cannot be saved."""

    def __init__(self, function: Callable[[Sequence[int], Sequence[int]], Sequence[Any]]) -> None:
        self.function = function

    def __str__(self) -> str:
        return f"the packing function {getattr(self.function, '__name__', self.function)}"

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int]) -> list[bytes]:
        parameters = list(self.function(addresses, scalars))
        for index, parameter in enumerate(parameters):
            try:
                parameters[index] = parameter.tobytes() if isinstance(parameter, np.generic) else memoryview(parameter)
            except TypeError:
                wanted = "bytes, or a NumPy or ctypes value"
                raise InvalidProgramError(
                    f"{self} gave {parameter!r} for parameter {index}, and not {wanted}"
                ) from None
        return list(map(bytes, parameters))


def declared_packing(parameters: Sequence[Any]) -> Packing:
    """Each is a field, a NumPy scalar, or a list of those for a structure, which is padded as C would pad it."""
    return tuple(_structure(each if isinstance(each, list | tuple) else [each]) for each in parameters)


def _structure(members: Sequence[Any]) -> tuple[Field, ...]:
    fields: list[Field] = []
    size, widest = 0, 1
    for member in members:
        field = member.tobytes() if isinstance(member, np.generic) else member
        if not _is_field(field):
            kinds = "an Address, a Scalar of 1, 2, 4 or 8 bytes, a NumPy scalar or bytes"
            raise InvalidProgramError(f"A packed field is {kinds}, with no negative number, unlike {member!r}")
        alignment = 1 if type(member) is bytes else field_size(field) // (1 + np.iscomplexobj(member))
        fields += bytes(-size % alignment), field
        size, widest = round_up(size, alignment) + field_size(field), max(widest, alignment)
    return tuple(filter(None, [*fields, bytes(-size % widest)]))


def _is_field(field: object) -> bool:
    match field:
        case Address(int(buffer), int(offset)):
            return min(buffer, offset) >= 0
        case Scalar(int(index), 1 | 2 | 4 | 8):
            return index >= 0
    return type(field) is bytes and bool(field)


def field_size(field: Field) -> int:
    return len(field) if isinstance(field, bytes) else field.size if isinstance(field, Scalar) else WORD_BYTES


def pack(packing: Packing | PackingFunction, addresses: Sequence[int], scalars: Sequence[int]) -> list[bytes]:
    """The bytes of each parameter."""
    if isinstance(packing, PackingFunction):
        return packing(addresses, scalars)

    def data(field: Field) -> bytes:
        if isinstance(field, bytes):
            return field
        number = addresses[field.buffer] + field.offset if isinstance(field, Address) else scalars[field.index]
        return (number % 2**64).to_bytes(WORD_BYTES, "little")[: field_size(field)]

    return [b"".join(map(data, fields)) for fields in packing]


def as_words(parameters: Sequence[bytes]) -> np.ndarray:
    """One after another, each padded to whole words."""
    return np.frombuffer(b"".join(data + bytes(-len(data) % WORD_BYTES) for data in parameters), np.int64)
