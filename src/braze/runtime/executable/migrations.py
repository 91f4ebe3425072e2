"""Brings the records of an earlier release's saved executables up to date.

A file names each record's class and fields, so a class may move to another module freely. Any other change to a class
that `Saved` leads to, or to what one of its fields means, makes a new version of the format:

1. Append a migration. A new class, or a new field whose default suits old files, needs only `unchanged`.
2. Run `python tests/standalone/saved_samples.py`, and commit the samples that it adds. Earlier ones never change.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
Migration = Callable[[str, Fields], tuple[str, Fields]]
"""Takes the name and the fields of any record of one version, and gives those of the next.

Records are built from the inside out, so those that the fields hold are already of the newest version.
"""


def unchanged(name: str, fields: Fields) -> tuple[str, Fields]:
    return name, fields


MIGRATIONS: list[Migration] = [unchanged]
"""The steps that take a file from version 1 to 2, from 2 to 3, and so on."""


def version() -> int:
    return 1 + len(MIGRATIONS)


def migrate(start: int, name: str, fields: Fields) -> tuple[str, Fields]:
    for migration in MIGRATIONS[start - 1 :]:
        name, fields = migration(name, fields)
    return name, fields
