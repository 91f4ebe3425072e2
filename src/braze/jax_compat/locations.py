"""Reads the locations that JAX gives its operations: a path of scopes, and a Python traceback."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from braze.ir.source import Source
from braze.jax_compat.mlir import Operation, ir

TEXT_FILE = "<program>"
"""The file that the lines of a program's own text are said to be in."""
_JAX_FOLDER = os.path.dirname(getattr(find_spec("jax"), "origin", "")) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.]+/")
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


def _scopes(location: Any) -> tuple[str, ...]:
    """ "jit(f)/Dense_0/add" has two. Its last name is the primitive's, unless the operation is a call."""
    while isinstance(location, ir.NameLoc) and location.name_str.endswith(":"):  # which is the primitive's name again
        location = location.child_loc
    if not isinstance(location, ir.NameLoc):
        return ()
    *scopes, last = _PLUMBING.sub("", location.name_str).split("/")
    return (*scopes, last) if last.startswith("jit(") else tuple(scopes)


def source_of(location: Any) -> Source:
    """Its line is the innermost of the user's own, or failing that of a library other than JAX."""
    of_library = ""
    for frame in _frames(location):
        if not (file := frame.filename).startswith(_JAX_FOLDER):
            line = f"{TEXT_FILE if file == '-' else file}:{frame.start_line}"  # "-" is MLIR's name for parsed text
            if not _INSTALLED.search(file):
                return Source(line, True, _scopes(location))
            of_library = of_library or line
    return Source(of_library, False, _scopes(location))


def scopes_in(module: Operation) -> list[tuple[str, ...]]:
    """The scopes of each operation, in order."""
    found: list[tuple[str, ...]] = []

    def note(operation: Operation) -> Any:
        found.append(_scopes(operation.location))
        return ir.WalkResult.ADVANCE

    module.walk(note)
    return found
