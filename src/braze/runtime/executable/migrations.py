"""Brings the records of an earlier release's saved executables up to date.

A file names each record's class and fields, so a class may move to another module freely. Any other change to a class
that `Saved` leads to, or to what one of its fields means, makes a new version of the format:

1. Append a migration. It need change nothing for a new class, or for a new field whose default suits old files.
2. Run `python tests/standalone/saved_samples.py`, and commit the samples that it adds. Earlier ones never change.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from braze.ir.types import unpacked_type

Fields = dict[str, Any]
Migration = Callable[[str, Fields], tuple[str, Fields]]
"""Takes the name and the fields of any record of one version, and gives those of the next.

Records are built from the inside out, so those that the fields hold are already of the newest version.
"""


def _note_unpacked(name: str, fields: Fields) -> tuple[str, Fields]:
    """The kernels of format 1 give a byte to each element of a type that is now packed."""
    if name != "Saved":
        return name, fields
    old = fields["executable"]
    new = replace(old, **{side: tuple(map(unpacked_type, getattr(old, side))) for side in ("parameters", "results")})
    unpacked = tuple((index, type.dtype) for index, type in enumerate(old.parameters + old.results) if type.is_packed)
    return name, fields | {"executable": new, "unpacked": unpacked}


MIGRATIONS: list[Migration] = [_note_unpacked]
"""The steps that take a file from version 1 to 2, from 2 to 3, and so on."""


def version() -> int:
    return 1 + len(MIGRATIONS)


def migrate(start: int, name: str, fields: Fields) -> tuple[str, Fields]:
    for migration in MIGRATIONS[start - 1 :]:
        name, fields = migration(name, fields)
    return name, fields
