"""What tells one installation from another, for the names of cache entries."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata

import braze
from braze.runtime.cache.store import digest

_PACKAGES = ("jaxlib", "llvmlite", "ml_dtypes", "numpy", "scipy")
"""The packages that read programs, fold constants or generate code."""


def stamp(path: str | os.PathLike[str]) -> tuple[str, int, int]:
    """Goes by time, not content, so a process that imports a file after an edit has a key that never recurs."""
    try:
        status = os.stat(path)
    except OSError:
        return os.fspath(path), 0, 0
    return os.fspath(path), status.st_size, status.st_mtime_ns


def _source_files() -> Iterator[str]:
    for folder, inner, names in os.walk(os.path.dirname(braze.__file__)):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


@cache
def build_key() -> str:
    """For this Braze, as it was when the process first asked, and what it is built on."""
    versions = [braze.__version__, sys.version, *map(metadata.version, _PACKAGES)]
    return digest(repr(versions), repr(sorted(map(stamp, _source_files()))))
