"""Compiling and loading, and the record of a loaded executable that generated code reads."""

import atexit
import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from braze.errors import BrazeError, UnsupportedError
from braze.ir.types import TOKEN, TensorType
from braze.jax_compat.callbacks import functions_being_compiled
from braze.native.memory import memory_at
from braze.native.records import is_clear, is_set, record
from braze.pjrt import abi
from braze.pjrt.abi import ErrorCode
from braze.pjrt.assignments import Assignment, assignment_in
from braze.pjrt.buffers import element_code, prototype
from braze.pjrt.callbacks import CallingProgram, may_fail
from braze.pjrt.devices import MEMORY_KINDS, Devices, LocalDevice
from braze.pjrt.events import Events
from braze.pjrt.launches import GroupLaunch, Part
from braze.pjrt.layouts import Layouts, layout_record
from braze.pjrt.memory import Storage
from braze.pjrt.table import Table
from braze.runtime.cache.store import digest
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.staging import ring_bytes
from braze.runtime.executable.thunks import foreign_calls
from braze.runtime.process.garbage_collection import few_collections
from braze.runtime.profiler_hook import Recordable
from braze.runtime.target import Target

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
    """launch:pointer shortcut:pointer shortcut_argument:pointer shortcut_failure:pointer has_effects:flag
    parameters:pointer parameter_count results:pointer result_count first_result call_words
    devices:pointer device_count replica_count partition_count assignment:pointer assignment_size is_sharded:flag
    name:pointer name_size fingerprint:pointer fingerprint_size code_size
    element_types:pointer dimensions:pointer ranks:pointer memory_kinds:pointer memory_kind_sizes:pointer
    result_layouts:pointer""",
)
"""Serves as both `PJRT_LoadedExecutable` and `PJRT_Executable`, which jaxlib destroys together.

`devices` are those of this process, and `results` has a run of `result_count` for each. So has a call `call_words` for
each: the addresses of the arguments, that of its rank if it is sharded, and from `first_result` those of the results;
then its event, and the role of each argument.
"""


def _code_size(executable: Executable) -> int:
    return sum(map(len, {kernel.image for kernel in executable.kernels}))


def given_parameters(executable: Executable) -> tuple[TensorType, ...]:
    """The parameters that JAX knows of."""
    return executable.parameters[:-1] if executable.partitioning else executable.parameters


def _describe(executable: Executable, devices: Sequence[LocalDevice], fingerprint: str, storage: Storage) -> Any:
    """A new `Loaded`, which still lacks its assignment and the ways to launch it."""
    parameters, results, aliases = given_parameters(executable), executable.results, dict(executable.aliases)
    assert all(results[result].nbytes == parameters[given].nbytes for result, given in aliases.items())
    donated, doubtful = executable.donated.union(aliases.values()), may_fail(executable)
    on_host = [len(executable.parameters) + index in executable.host_arrays for index in range(len(results))]
    layouts = {position: layout_record(order) for position, order in executable.layouts}
    taken = [(type, False, layouts.get(position)) for position, type in enumerate(parameters)]
    made = list(zip(results, on_host, map(layouts.get, itertools.count(len(executable.parameters)))))
    prototypes = [
        {form: storage.string(prototype(form[0], local, doubtful, *form[1:])) for form in {*taken, *made}}
        for local in devices
    ]

    def parameter(index: int) -> ctypes.Structure:
        return Parameter(prototypes[0][taken[index]][0], index in donated)

    def result(index: int, local: LocalDevice, own: tuple[int, int]) -> ctypes.Structure:
        size_class = local.device.pool_for(on_host[index]).size_class(results[index].nbytes)
        return Result(*own, size_class, aliases.get(index, NO_ALIAS))

    loaded = Loaded(code_size=_code_size(executable), is_sharded=bool(executable.partitioning))
    if devices:  # a process may compile a program that only others run
        loaded.parameters, _ = storage.array(map(parameter, range(len(parameters))), Parameter)
    loaded.results, _ = storage.array(
        (result(index, local, own[form]) for local, own in zip(devices, prototypes) for index, form in enumerate(made)),
        Result,
    )
    if any(layout for *_, layout in made):
        orders = (layout or layout_record(range(len(type.shape))) for type, _, layout in made)
        loaded.result_layouts = storage.numbers(orders)
    loaded.parameter_count, loaded.result_count = len(parameters), len(results)
    loaded.first_result = len(executable.parameters)
    loaded.call_words = executable.constants_allocation + 1 + len(parameters)
    loaded.devices, loaded.device_count = storage.numbers([local.handle for local in devices]), len(devices)
    loaded.name, loaded.name_size = storage.string(executable.name.encode())
    loaded.fingerprint, loaded.fingerprint_size = storage.string(fingerprint.encode())
    loaded.element_types = storage.numbers(map(element_code, results), "i")
    loaded.dimensions = storage.numbers([extent for type in results for extent in type.shape])
    loaded.ranks = storage.numbers([len(type.shape) for type in results])
    kinds = list(map(storage.string, MEMORY_KINDS))
    loaded.memory_kinds, loaded.memory_kind_sizes = (
        storage.numbers(kinds[host][i] for host in on_host) for i in (0, 1)
    )
    return loaded


class Executables:
    def __init__(self, table: Table, devices: Devices, events: Events, compiler: Compiler) -> None:
        self._devices, self._events, self._compiler = devices, events, compiler
        self._loaded: dict[int, tuple[Executable, Storage, Assignment]] = {}
        self._layouts = Layouts(table, Loaded)
        self._compiling: set[threading.Event] = set()
        atexit.register(self._await_compilations)
        os.register_at_fork(after_in_child=self._compiling.clear)
        table.define_in_python("Client_Compile", self._tracked_compile, attempts=1)
        table.define_in_python("Executable_GetCompiledMemoryStats", self._report_memory)
        with table.define("Executable_OptimizedProgram") as (f, arguments):
            with f.when(is_clear(f, arguments.follow("subject", Loaded)["is_sharded"])):
                f.ret(table.error(ErrorCode.UNIMPLEMENTED, "Braze cannot show a compiled program as HLO"))
            f.ret(table.call_python(arguments, self._report_shardings))
        with table.define("LoadedExecutable_GetExecutable") as (_, arguments):
            arguments["value"] = arguments["subject"]
        table.assign("succeed", "Executable_Destroy")
        with table.define("LoadedExecutable_Destroy") as (f, arguments), f.when(is_set(f, arguments["subject"])):
            # jaxlib may do this on a thread of its own, which would abort if it waited for the GIL as Python exits.
            events.defer(f, self._loaded.pop, arguments["subject"])

    def __getitem__(self, handle: int) -> Executable:
        return self._loaded[handle][0]

    def assignment_of(self, handle: int) -> Assignment:
        return self._loaded[handle][2]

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
        executable = self._compiler(source, self._devices.target, summary)
        assignment = assignment_in(ctypes.string_at(arguments.options, arguments.options_size))
        arguments.executable = self.load(executable, assignment, digest(summary, _text_of(executable.target)))

    def load(self, executable: Executable, assignment: Assignment, fingerprint: str) -> int:
        """The address of a new `Loaded`."""
        devices, storage, ids = self._devices, Storage(), assignment.ids
        count = executable.partitioning.devices if executable.partitioning else 1
        if len(set(ids)) != count or not all(id < len(devices.places) for id in ids):
            raise BrazeError(f"{executable.name} is for {count} of {len(devices.places)} devices, not for {ids}")
        places = [devices.places[id] for id in ids]
        own = {
            rank: devices[devices.handles[id]] for rank, id in enumerate(ids) if places[rank].process == devices.process
        }
        loaded = _describe(executable, list(own.values()), fingerprint, storage)
        if loaded.result_layouts:
            self._layouts.announce()
        loaded.assignment, loaded.assignment_size = storage.string(assignment.serialised)
        loaded.replica_count, loaded.partition_count = assignment.replicas, count // assignment.replicas
        parts, has_effects = [], TOKEN in executable.results
        for rank, local in own.items():
            program = Recordable(local.device, local.device.load(executable))
            launch: Callable[..., None] = program.launch
            if may_fail(executable):
                calling = CallingProgram(program, functions_being_compiled(), self._events.timelines[local.index])
                launch, has_effects = calling.launch, calling.leaves_effects
            if count == 1 and (shortcut := program.shortcut):
                loaded.shortcut, loaded.shortcut_argument = shortcut.function, shortcut.argument
                loaded.shortcut_failure = storage.reference(shortcut.fail)
            parts.append(Part(local, rank, launch, self._events.timelines[local.index].fail_unfinished))
        loaded.has_effects = has_effects or any(call.has_side_effect for call in foreign_calls(executable.thunks))
        if executable.partitioning or not parts:
            launch = GroupLaunch(parts, places, devices.network, 8 * loaded.call_words, 8 * loaded.parameter_count)
        loaded.launch, handle = storage.reference(launch), storage.keep(loaded)
        storage.reference(BY_FINGERPRINT.setdefault(fingerprint, executable))
        self._loaded[handle] = executable, storage, assignment
        return handle

    def _report_shardings(self, arguments: Any) -> None:
        """jaxlib asks first for the size, and then for the text."""
        partitioning, storage = self[arguments.subject].partitioning, self._loaded[arguments.subject][1]
        assert partitioning
        program, text = abi.Program.from_address(arguments.program), partitioning.outline.encode()
        program.format, program.format_size = storage.string(b"mlir")
        if program.code:
            ctypes.memmove(program.code, text, min(len(text), program.code_size))
        program.code_size = len(text)

    def _report_memory(self, sizes: Any) -> None:
        executable = self[sizes.subject]
        sizes.code = _code_size(executable) + len(executable.constants)
        first_result = len(executable.parameters)
        allocations = {
            "arguments": range(len(given_parameters(executable))),
            "outputs": range(first_result, executable.constants_allocation),
            "aliased": [first_result + result for result, _ in executable.aliases],
            "temporary": [executable.arena_allocation, executable.host_arena_allocation],
        }
        for name, numbers in allocations.items():
            for prefix, on_host in ("", False), ("host_", True):
                own = (executable.allocation_sizes[each] for each in numbers if executable.is_on_host(each) == on_host)
                setattr(sizes, prefix + name, sum(own))
        sizes.host_code = 0
        sizes.temporary += ring_bytes(executable)
        sizes.peak = sizes.arguments + sizes.outputs - sizes.aliased + sizes.temporary
