"""Reads the locations that JAX gives its operations: a path of scopes, and a Python traceback."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from braze.ir.source import Source
from braze.jax_compat.mlir import Operation, ir

TEXT_FILE = "<program>"
"""The file that the lines of a program's own text are said to be in."""
_JAX_FOLDER = os.path.dirname(getattr(find_spec("jax"), "origin", "")) + os.sep
_is_installed = lru_cache(256)(re.compile(r"/(site|dist)-packages/|/lib/python3[\d.]+/").search)
_PLUMBING = re.compile(r"\b(while/(body|cond)|cond/branch_\d+_fun|closed_call|eval_jaxpr)/|(?<=/)[^/(]*->[^/]*/")
"""The scopes that JAX adds for its own control flow, and for the subscripts of an `einsum`."""


def _frames(location: Any) -> Iterator[Any]:
    """The innermost first."""
    pending = [location]
    while pending:
        location = pending.pop()
        if isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += location.caller, location.callee
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)
        elif isinstance(location, ir.FileLineColLoc):
            yield location


def _name_and_traceback(location: Any) -> tuple[str, Any]:
    while isinstance(location, ir.NameLoc):
        name, location = location.name_str, location.child_loc
        if not name.endswith(":"):  # which is the primitive's name again
            return name, location
    return "", location


@lru_cache(1 << 12)
def _scopes(name: str) -> tuple[str, ...]:
    """ "jit(f)/Dense_0/add" has two. Its last name is the primitive's, unless the operation is a call."""
    *scopes, last = _PLUMBING.sub("", name).split("/")
    return (*scopes, last) if last.startswith("jit(") else tuple(scopes)


def _line(traceback: Any) -> tuple[str, bool]:
    """The innermost line of the user's own, or failing that of a library other than JAX; and which of the two it is."""
    of_library = ""
    for frame in _frames(traceback):
        if not (file := frame.filename).startswith(_JAX_FOLDER):
            line = f"{TEXT_FILE if file == '-' else file}:{frame.start_line}"  # "-" is MLIR's name for parsed text
            if not _is_installed(file):
                return line, True
            of_library = of_library or line
    return of_library, False


class Sources:
    """Reads the locations of one module, in which many operations share a location, and more share a traceback."""

    def __init__(self) -> None:
        self._sources: dict[Any, Source] = {}
        self._lines: dict[Any, tuple[str, bool]] = {}

    def __call__(self, location: Any) -> Source:
        if (source := self._sources.get(key := location.attr)) is None:
            name, traceback = _name_and_traceback(location)
            line = self._lines.get(traceback.attr) or self._lines.setdefault(traceback.attr, _line(traceback))
            source = self._sources[key] = Source(*line, _scopes(name))
        return source


def scopes_in(module: Operation) -> list[tuple[str, ...]]:
    """The scopes of each operation, in order."""
    found: list[tuple[str, ...]] = []
    advance = ir.WalkResult.ADVANCE

    def note(operation: Operation) -> Any:
        found.append(_scopes(_name_and_traceback(operation.location)[0]))
        return advance

    module.walk(note)
    return found
