"""Executables, and parts of them, as bytes: the encoding of saved files and of the cache.

The form is a header with a version and a checksum, a table in JSON, and then each distinct string of bytes. A row of
the table holds the name of a class and its fields, each either a JSON scalar or `[n]` for an earlier row. Equal
objects share a row. Reading builds only the classes that the annotations of `Saved` lead to, and so runs no foreign
code. docs/standalone.md has the details, and `migrations` says how to change one of those classes.
"""

import dataclasses
import json
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np

from braze.errors import BrazeError
from braze.ir.types import dtype_named
from braze.runtime.executable import migrations
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.kernel import Symbol
from braze.runtime.executable.parameters import PackingFunction

T = TypeVar("T")

MAGIC = b"\x89BRAZE\r\n"
_SEAL = struct.Struct("<8sI")  # the magic, and the CRC-32 of all that follows
_LAYOUT = struct.Struct("<IQQ")  # the version, the size of the table, and the size of the strings of bytes
_TABLE_START = _SEAL.size + _LAYOUT.size
_SCALARS = frozenset({bool, int, float, str, type(None)})


class DamagedError(BrazeError):
    """The bytes are not what `serialise` wrote."""


class LaterFormatError(DamagedError):
    """A later release wrote the bytes."""


@cache
def records() -> dict[type, tuple[str, ...]]:
    """The fields of each dataclass and named tuple that an executable can hold."""
    found: dict[type, tuple[str, ...]] = {}
    pending: list[Any] = [Saved]
    while pending:
        hint = pending.pop()
        pending += get_args(hint)
        if not isinstance(hint, type) or hint in found:
            continue
        if dataclasses.is_dataclass(hint):
            found[hint] = tuple(field.name for field in dataclasses.fields(hint))
        elif issubclass(hint, tuple) and hasattr(hint, "_fields"):
            found[hint] = hint._fields
        else:
            continue
        pending += map(get_type_hints(hint).__getitem__, found[hint])
    return found


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[object]] = []
        self.blobs: list[bytes] = []
        self.fields: dict[str, tuple[str, ...]] = {}
        self.size = 0
        self._numbers: dict[str | bytes | int, int] = {}
        self._written: dict[int, int] = {}
        """Objects are known by identity, which stays unique since the root holds every object."""

    def field(self, value: Any) -> object:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bytes):
            return [self._blob(value)]
        if (number := self._written.get(id(value))) is None:
            row = self._row(value)
            number = self._numbers.setdefault(repr(row), len(self.rows))  # by text, since 1 == 1.0 and 0.0 == -0.0
            if number == len(self.rows):
                self.rows.append(row)
            self._written[id(value)] = number
        return [number]

    def _blob(self, data: bytes) -> int:
        key = data if len(data) < 1 << 22 else id(data)  # which stays unique, since it is kept in `blobs`
        number = self._numbers.setdefault(key, len(self.rows))
        if number == len(self.rows):
            self.rows.append(["bytes", self.size, len(data)])
            self.blobs.append(data)
            self.size += len(data)
        return number

    def _row(self, value: Any) -> list[object]:
        kind = type(value)
        if kind in (tuple, frozenset):
            return [kind.__name__, *map(self.field, value)]
        if (names := records().get(kind)) is not None:
            self.fields[kind.__name__] = names
            return [kind.__name__, *[self.field(getattr(value, name)) for name in names]]
        if isinstance(value, np.dtype):
            return ["dtype", value.name]
        if isinstance(value, Symbol | PackingFunction):
            raise BrazeError(f"A kernel cannot be saved with {value}, which exists only in this process")
        raise TypeError(f"an executable cannot hold a {kind.__name__}")


def serialise(value: object) -> bytes:
    writer = _Writer()
    contents = {"root": writer.field(value), "fields": writer.fields, "rows": writer.rows}
    table = json.dumps(contents, separators=(",", ":"), check_circular=False).encode()
    pieces = [_LAYOUT.pack(migrations.version(), len(table), writer.size), table, *writer.blobs]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return b"".join([_SEAL.pack(MAGIC, checksum), *pieces])


def deserialise(data: bytes, expected: type[T]) -> T:
    """Raises `DamagedError`, unless `data` is all that `serialise` gave, in any release so far, for such a value."""
    version, blobs = _verified(data)

    def blob(start: int, size: int) -> bytes:
        return data[blobs + start : blobs + start + size]

    try:
        value = _built(json.loads(data[_TABLE_START:blobs]), version, blob)
    except Exception as error:  # the constructors of records may raise anything
        raise DamagedError(f"its table is malformed ({type(error).__name__}: {error})") from None
    if not isinstance(value, expected):
        raise DamagedError(f"it holds a {type(value).__name__}, not a {expected.__name__}")
    return value


def _verified(data: bytes) -> tuple[int, int]:
    """The version, and where the strings of bytes start."""
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise DamagedError("it does not start as a saved executable does")
    if len(data) < _TABLE_START:
        raise DamagedError(f"it is cut short, at {len(data)} bytes")
    version, table_size, blobs_size = _LAYOUT.unpack_from(data, _SEAL.size)
    if len(data) < (size := _TABLE_START + table_size + blobs_size):
        raise DamagedError(f"it is cut short, at {len(data):,} of {size:,} bytes")
    if _SEAL.unpack_from(data)[1] != zlib.crc32(memoryview(data)[_SEAL.size :]):
        raise DamagedError("its checksum does not match")
    if version > migrations.version():
        raise LaterFormatError(f"it has format {version}, and this release of Braze reads up to {migrations.version()}")
    return version, _TABLE_START + table_size


def _built(table: dict[str, Any], version: int, blob: Callable[[int, int], bytes]) -> object:
    builders: dict[str, Callable[..., Any]] = {
        **{name: _record_builder(name, tuple(fields), version) for name, fields in table["fields"].items()},
        "tuple": lambda *items: items,
        "frozenset": lambda *items: frozenset(items),
        "dtype": dtype_named,
        "bytes": blob,
    }
    built: list[Any] = []
    for name, *fields in [*table["rows"], ["tuple", table["root"]]]:
        built.append(builders[name](*[built[field[0]] if type(field) is list else field for field in fields]))
    return built[-1][0]


@cache
def _classes() -> dict[str, type]:
    return {record.__name__: record for record in records()}


def _record_builder(name: str, fields: tuple[str, ...], version: int) -> Callable[..., object]:
    if version == migrations.version() and records()[_classes()[name]] == fields:
        return _classes()[name]

    def build(*values: object) -> object:
        current, arguments = migrations.migrate(version, name, dict(zip(fields, values, strict=True)))
        return _classes()[current](**arguments)

    return build
