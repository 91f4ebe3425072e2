"""Executables as bytes, for `jax.experimental.serialize_executable` and JAX's compilation cache."""

import ctypes
from typing import Any

from braze.errors import BrazeError
from braze.native.memory import memory_at
from braze.pjrt.assignments import Assignment, assignment_in
from braze.pjrt.executables import Executables, Loaded
from braze.pjrt.memory import free, heap_copy
from braze.pjrt.table import Table
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.file_format import DamagedError, deserialise, serialise
from braze.runtime.target import Target
from braze.standalone.portability import fitted


class Serialisation:
    """The bytes hold what a saved file does, the fingerprint, and then the fields of the `Assignment`."""

    def __init__(self, table: Table, executables: Executables, target: Target) -> None:
        self._executables, self._target = executables, target
        table.define_in_python("Executable_Serialize", self._serialise, attempts=1)
        table.define_in_python("Executable_DeserializeAndLoad", self._load, attempts=1)

    def _serialise(self, arguments: Any) -> None:
        from braze.compiler.targets import needed_features

        executable = self._executables[arguments.subject]
        saved = Saved(executable, (), needed_features(executable.target))
        loaded = Loaded.from_address(arguments.subject)
        fingerprint = ctypes.string_at(loaded.fingerprint, loaded.fingerprint_size).decode()
        data = serialise((saved, fingerprint, *self._executables.assignment_of(arguments.subject)))
        arguments.items = arguments.owner = heap_copy(data)
        arguments.count, arguments.deleter = len(data), ctypes.cast(free, ctypes.c_void_p).value

    def _load(self, arguments: Any) -> None:
        data = bytes(memory_at(arguments.data, arguments.size))
        try:
            saved, fingerprint, *fields = deserialise(data, tuple)
        except DamagedError as error:
            raise DamagedError(f"This is not an executable that Braze serialised: {error}") from None
        if (made_for := saved.executable.target.device) != self._target.device:
            raise BrazeError(f"{saved.executable.name} was compiled for {made_for}, not for {self._target.device}")
        options = ctypes.string_at(arguments.options, arguments.options_size)
        assignment = assignment_in(options) if options else Assignment(*fields)
        arguments.executable = self._executables.load(fitted(saved, self._target), assignment, fingerprint)
