"""Compiles LLVM IR for this processor, and loads the result into this process."""

import contextlib
import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from braze.errors import DeviceError
from braze.native.builder import Module

_lock = threading.RLock()  # a signal handler may compile while its thread does
_idle_machines: dict[object, list[llvm.TargetMachine]] = {}
_unused_engines: list[llvm.ExecutionEngine] = []
_SYMBOL_SECTIONS = (b".symtab", b".strtab")


def _keep_the_gil(*names: str) -> None:
    """These take microseconds. To get the GIL back takes far longer, and other threads wait for llvmlite meanwhile."""
    with contextlib.suppress(AttributeError):  # a later llvmlite that lacks any of this costs only time
        library = ctypes.PyDLL(ffi.lib._name, handle=ffi.lib._handle)
        for name in names:
            locked, quick = getattr(ffi.lib, f"LLVMPY_{name}"), library[f"LLVMPY_{name}"]
            quick.restype, quick.argtypes = locked.restype, locked.argtypes
            locked._cfn = quick


def _lock_without_python() -> None:
    """llvmlite takes its lock in Python, where Ctrl-C can leave it held, and other threads would wait for ever.

    This skips the hooks by which Numba times that lock.
    """
    with contextlib.suppress(AttributeError):
        wrapper = ffi.lib._lock
        type(wrapper).__enter__, type(wrapper).__exit__ = wrapper._lock.__enter__, wrapper._lock.__exit__


_lock_without_python()
_keep_the_gil(
    *("GetTargetMachineTriple", "CreateTargetMachineData", "CopyStringRepOfTargetData", "DisposeTargetData"),
    *("ContextCreate", "ContextDispose", "DisposeString", "GetNamedFunction", "SetLinkage"),
    *("CreateNewModulePassManager", "module_AddSROAPass", "DisposeNewModulePassManger"),
    *("CreatePipelineTuningOptions", "DisposePipelineTuningOptions", "CreatePassBuilder", "DisposePassBuilder"),
    *("GetBufferStart", "GetBufferSize", "DisposeMemoryBuffer"),
)


def _unlocked(name: str) -> Callable[..., Any]:
    """Goes around the one lock that llvmlite holds in every call, so that long calls can run on several cores.

    LLVM asks only that threads share neither a context nor a target machine.
    """
    locked = getattr(ffi.lib, f"LLVMPY_{name}")
    return getattr(locked, "_cfn", locked)


@contextlib.contextmanager
def borrowed(create: Callable[..., llvm.TargetMachine], *kind: object) -> Iterator[llvm.TargetMachine]:
    """A target machine serves one compilation at a time, so there are as many as have been wanted at once."""
    with _lock:
        idle = _idle_machines.setdefault((create, kind), [])
        machine = idle.pop() if idle else create(*kind)
    try:
        yield machine
    finally:
        idle.append(machine)


@cache
def _initialise_host() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # LLVM 22 looks for a CRC in each short counted loop, in time that doubles with every value that is used twice.
    llvm.set_option("braze", "-disable-loop-idiom-hashrecognize")


def _host_machine(optimising: bool, processor: str) -> llvm.TargetMachine:
    _initialise_host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    processor = processor or llvm.get_host_cpu_name()
    features = llvm.get_host_cpu_features().flatten() if processor == llvm.get_host_cpu_name() else ""
    effort = 2 if optimising else 0
    # The loader may map code and data over 2 GB apart, and would abort the process on a 32-bit relocation.
    return target.create_target_machine(processor, features, effort, reloc="static", codemodel="large")


def read(source: str | bytes, beside: llvm.ModuleRef | None = None) -> llvm.ModuleRef:
    """Text or bitcode, in the context of `beside` or in a new one, whose memory is returned with its last module.

    Only the context frees it. After an exception the collector may finalise the two in either order, and would
    otherwise free the module twice.
    """
    context = beside._context if beside else llvm.create_context()
    parsed = (llvm.parse_assembly if isinstance(source, str) else llvm.parse_bitcode)(source, context)
    parsed._owned = True
    return parsed


def parse(module: Module | str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse for `machine`, and verify."""
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    parsed = read(header + str(module))
    parsed.verify()
    return parsed


def optimise(parsed: llvm.ModuleRef, machine: llvm.TargetMachine, level: int = 1) -> None:
    """Run LLVM's standard pipeline, less the unrolling and vectorising that Braze decides itself."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    _run_once(passes.getModulePassManager(), parsed, passes)


def run_passes(parsed: llvm.ModuleRef, machine: llvm.TargetMachine, *names: str) -> None:
    """Run just these passes, named as in llvmlite's `add_..._pass` methods."""
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    _run_once(passes, parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _run_once(passes: llvm.ModulePassManager, parsed: llvm.ModuleRef, builder: llvm.PassBuilder) -> None:
    _unlocked("RunNewModulePassManager")(passes, parsed, builder)
    # In llvmlite 0.50 an empty method of another base class hides this one, so each pipeline would leak 50 KB.
    llvm.NewPassManager._dispose(passes)
    passes.detach()


def emit(parsed: llvm.ModuleRef, machine: llvm.TargetMachine, *, as_object: bool) -> bytes:
    """Assembly text or an object file. No other thread may be using `machine`, or the context of `parsed`."""
    with ffi.OutputString() as error:
        if not (buffer := _unlocked("TargetMachineEmitToMemory")(machine, parsed, int(as_object), error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_object(module: Module | str, level: int = 1, processor: str = "") -> bytes:
    """An object file for this processor, or another of its family. Level 0 optimises nothing, ten times as fast."""
    with borrowed(_host_machine, level > 0, processor) as machine:
        parsed = parse(module, machine)
        if level > 0:
            optimise(parsed, machine, level)
        return emit(parsed, machine, as_object=True)


@cache
def _open_system_libraries() -> None:
    """The process itself, libm, and the helpers that LLVM calls for what the processor has no instruction for."""
    for name in ("", "libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(RuntimeError):  # code that needs a missing one is refused by name
            llvm.load_library_permanently(name)


def _undefined_names(image: llvm.ObjectFileRef) -> Iterator[str]:
    """The names that a 64-bit ELF object uses but does not define, from its symbol table."""
    tables = {name: section.data() for section in image.sections() if (name := section.name()) in _SYMBOL_SECTIONS}
    symbols, names = (tables[name] for name in _SYMBOL_SECTIONS)
    for start, section in struct.iter_unpack("<I2xH16x", symbols):
        if start and not section:
            yield names[start : names.index(0, start)].decode()


def _unload(engine: llvm.ExecutionEngine) -> None:
    """Now, or with the next if LLVM is busy: the thread that drops a program may be one that others wait for."""
    _unused_engines.append(engine)
    busy = getattr(ffi.lib._lock, "_lock", _lock)
    if busy.acquire(blocking=False):
        try:
            while _unused_engines:
                _unused_engines.pop().close()
        finally:
            busy.release()


class Library:
    """An object file, loaded for as long as this object lives. Undefined names resolve in the process."""

    def __init__(self, image: bytes, imports: Mapping[str, int] | None = None) -> None:
        with _lock:
            _initialise_host()
            for name, address in (imports or {}).items():
                llvm.add_symbol(name, address)
            _open_system_libraries()
            parsed = llvm.ObjectFileRef.from_data(image)
            # The engine would load such code without a word, and it would crash when run.
            if missing := [name for name in _undefined_names(parsed) if not llvm.address_of_symbol(name)]:
                raise DeviceError(f"Generated code calls {', '.join(missing)}, which this process does not have")
            # The engine takes ownership of its machine, so it cannot share the compiler's.
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
            # Were the engine part of a dead cycle, the collector could close its context first.
            weakref.finalize(self, _unload, self._engine).atexit = False
            self._engine.add_object_file(parsed)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        address = self._engine.get_function_address(name)
        if not address:
            raise KeyError(name)
        return address


def jit(module: Module) -> Library:
    return Library(compile_object(module))
