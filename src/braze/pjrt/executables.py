"""Compiling and loading, and the record of a loaded executable that generated code reads."""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from braze.errors import UnsupportedError
from braze.ir.types import TOKEN, TensorType
from braze.jax_compat.callbacks import functions_being_compiled
from braze.native.memory import memory_at
from braze.native.records import is_set, record
from braze.pjrt import abi
from braze.pjrt.buffers import element_code, prototype
from braze.pjrt.callbacks import CallingProgram
from braze.pjrt.events import Events
from braze.pjrt.memory import Storage
from braze.pjrt.table import Table
from braze.runtime.cache.store import digest
from braze.runtime.callbacks import callbacks_in
from braze.runtime.device import Device, Program
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.thunks import has_foreign_effects
from braze.runtime.memory.pool import MemoryPool
from braze.runtime.process.garbage_collection import few_collections
from braze.runtime.recording import Recordable
from braze.runtime.target import Target

MEMORY_KIND = b"device"
NO_ALIAS = -1
_text_of = lru_cache(4)(repr)
BY_FINGERPRINT: WeakValueDictionary[str, Executable] = WeakValueDictionary()
"""The executables that are loaded. Equal ones that came later keep the first alive."""

Compiler = Callable[[bytes, Target, str], Executable]
"""The last argument is the digest of the first, which may be too large to hash twice."""

Parameter = record("Parameter", "prototype:pointer donated:flag")
Result = record("Result", "prototype:pointer prototype_size size_class:pointer alias recent:pointer earlier:pointer")
"""`recent` and `earlier` are the last two blocks that this result had."""
Loaded = record(
    "Loaded",
    """launch:pointer shortcut:pointer shortcut_argument:pointer shortcut_failure:pointer
    parameters:pointer parameter_count results:pointer result_count has_effects:flag
    name:pointer name_size fingerprint:pointer fingerprint_size code_size
    element_types:pointer dimensions:pointer ranks:pointer memory_kinds:pointer memory_kind_sizes:pointer""",
)
"""Serves as both `PJRT_LoadedExecutable` and `PJRT_Executable`, which jaxlib destroys together."""


def _code_size(executable: Executable) -> int:
    return sum(map(len, {kernel.image for kernel in executable.kernels}))


def _describe(program: Program, fingerprint: str, pool: MemoryPool, storage: Storage, events: Events) -> int:
    """The address of a new `Loaded`."""
    executable = program.executable
    results, aliases = executable.results, dict(executable.aliases)
    assert all(results[result].nbytes == executable.parameters[given].nbytes for result, given in aliases.items())
    donated = executable.donated.union(aliases.values())
    launch: Callable[[int], None] = program.launch
    has_effects, doubtful = TOKEN in results, any(callbacks_in(executable.thunks))
    if doubtful:
        calling = CallingProgram(program, functions_being_compiled(), events)
        launch, has_effects = calling.launch, calling.leaves_effects
    prototypes = {type: storage.string(prototype(type, doubtful)) for type in {*executable.parameters, *results}}

    def parameter(index: int, type: TensorType) -> ctypes.Structure:
        return Parameter(prototypes[type][0], index in donated)

    def result(index: int, type: TensorType) -> ctypes.Structure:
        return Result(*prototypes[type], pool.size_class(type.nbytes), aliases.get(index, NO_ALIAS))

    has_effects |= has_foreign_effects(executable.thunks)
    loaded = Loaded(launch=storage.reference(launch), has_effects=has_effects, code_size=_code_size(executable))
    if shortcut := program.shortcut:
        loaded.shortcut, loaded.shortcut_argument = shortcut.function, shortcut.argument
        loaded.shortcut_failure = storage.reference(shortcut.fail)
    loaded.parameters, loaded.parameter_count = storage.array(
        (parameter(*item) for item in enumerate(executable.parameters)), Parameter
    )
    loaded.results, loaded.result_count = storage.array((result(*item) for item in enumerate(results)), Result)
    loaded.name, loaded.name_size = storage.string(executable.name.encode())
    loaded.fingerprint, loaded.fingerprint_size = storage.string(fingerprint.encode())
    loaded.element_types = storage.numbers(map(element_code, results), "i")
    loaded.dimensions = storage.numbers([extent for type in results for extent in type.shape])
    loaded.ranks = storage.numbers([len(type.shape) for type in results])
    kind, kind_size = storage.string(MEMORY_KIND)
    loaded.memory_kinds = storage.numbers([kind] * len(results))
    loaded.memory_kind_sizes = storage.numbers([kind_size] * len(results))
    return storage.keep(loaded)


class Executables:
    def __init__(self, table: Table, device: Device, events: Events, compiler: Compiler) -> None:
        self._device, self._events, self._compiler = device, events, compiler
        self._loaded: dict[int, tuple[Executable, Storage]] = {}
        self._compiling: set[threading.Event] = set()
        atexit.register(self._await_compilations)
        os.register_at_fork(after_in_child=self._compiling.clear)
        table.define_in_python("Client_Compile", self._tracked_compile, attempts=1)
        table.define_in_python("Executable_GetCompiledMemoryStats", self._report_memory)
        with table.define("LoadedExecutable_GetExecutable") as (_, arguments):
            arguments["value"] = arguments["subject"]
        table.assign("succeed", "Executable_Destroy")
        with table.define("LoadedExecutable_Destroy") as (f, arguments), f.when(is_set(f, arguments["subject"])):
            # jaxlib may do this on a thread of its own, which would abort if it waited for the GIL as Python exits.
            events.defer(f, self._loaded.pop, arguments["subject"])

    def __getitem__(self, handle: int) -> Executable:
        return self._loaded[handle][0]

    def _await_compilations(self) -> None:
        """jaxlib 0.10 compiles on a thread that goes on after Ctrl-C. Were Python to end it, the exit would hang."""
        for finished in list(self._compiling):
            finished.wait()

    def _tracked_compile(self, arguments: Any) -> None:
        finished = threading.Event()
        try:
            self._compiling.add(finished)
            with few_collections():
                self._compile(arguments)
        finally:
            self._compiling.discard(finished)
            finished.set()

    def _compile(self, arguments: Any) -> None:
        program = abi.Program.from_address(arguments.program)
        language = ctypes.string_at(program.format, program.format_size).decode()
        if language != "mlir":
            raise UnsupportedError(f"a program in the format {language!r}")
        source = bytes(memory_at(program.code, program.code_size))
        summary = digest(source)
        executable = self._compiler(source, self._device.target, summary)
        fingerprint = digest(summary, _text_of(executable.target))
        storage = Storage()
        loaded = Recordable(self._device, self._device.load(executable))
        handle = _describe(loaded, fingerprint, self._device.pool, storage, self._events)
        storage.reference(BY_FINGERPRINT.setdefault(fingerprint, executable))
        self._loaded[handle] = executable, storage
        arguments.executable = handle

    def _report_memory(self, sizes: Any) -> None:
        executable = self[sizes.subject]
        sizes.code = _code_size(executable) + len(executable.constants)
        sizes.arguments = sum(type.nbytes for type in executable.parameters)
        sizes.outputs = sum(type.nbytes for type in executable.results)
        sizes.aliased = sum(executable.results[result].nbytes for result, _ in executable.aliases)
        sizes.temporary = executable.arena_bytes
        sizes.host_code = sizes.host_arguments = sizes.host_outputs = sizes.host_aliased = sizes.host_temporary = 0
        sizes.peak = sizes.arguments + sizes.outputs - sizes.aliased + sizes.temporary
