"""Links functions from libdevice, NVIDIA's mathematics library in LLVM bitcode.

Each function stays a call, so its code appears once in a module however many vector elements use it.
"""

import threading
from collections.abc import Collection
from functools import cache

import llvmlite.binding as llvm

from braze.codegen.elementwise.emitter import library_name
from braze.codegen.elementwise.floats import LIBDEVICE_NAMES
from braze.devices.cuda import toolchain
from braze.native import jit
from braze.native.builder import Function, Value, element_type, vector_width

_ELEMENTARY = {"exp", "exp2", "exp10", "log", "log2", "log10", "pow", "sinh", "cosh", "tanh"}
_ELEMENTARY |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
"""Intrinsics that LLVM has no code for on a GPU. It would end the process if it met one."""
_NAMES = LIBDEVICE_NAMES | {library_name(n, type, libdevice=True) for n in _ELEMENTARY for type in ("float", "double")}

_KEEP_DENORMALS = '!llvm.module.flags = !{!0}\n!0 = !{i32 4, !"nvvm-reflect-ftz", i32 0}'

_lock = threading.RLock()


class LibdeviceFunction(Function):
    """Its intrinsics include the elementary functions, as they do on a processor."""

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        if name not in _ELEMENTARY:
            return super().intrinsic(name, *arguments)
        scalar, count = element_type(arguments[0].type), vector_width(arguments[0].type)
        wide = "double" if scalar == "double" else "float"
        callee, widened = library_name(name, wide, libdevice=True), [self.cast("fpext", x, wide) for x in arguments]
        results = [self.call(callee, wide, *(self.extract(x, element) for x in widened)) for element in range(count)]
        return self.cast("fptrunc", self.pack(results), scalar)


def link(parsed: llvm.ModuleRef, declared: Collection[str], machine: llvm.TargetMachine) -> None:
    """Define, already optimised, those of the functions that `parsed` declares which are libdevice's.

    `machine` must serve no other purpose.
    """
    for name in declared:
        if name in _NAMES:
            with _lock:
                bitcode = _optimised(name, machine)
            parsed.link_in(jit.read(bitcode, parsed))
            parsed.get_function(name).linkage = "internal"


@cache
def _optimised(name: str, machine: llvm.TargetMachine) -> bytes:
    library = _pruned_library(machine) if name in LIBDEVICE_NAMES else toolchain.find_libdevice().read_bytes()
    part = _extract(library, {name}, machine)
    part.triple, part.data_layout = machine.triple, str(machine.target_data)
    part.link_in(jit.read(_KEEP_DENORMALS, part))
    jit.optimise(part, machine, level=2)
    return part.as_bitcode()


@cache
def _pruned_library(machine: llvm.TargetMachine) -> bytes:
    """Only what the compiler's own kernels may call, which is far quicker to read again than the whole."""
    return _extract(toolchain.find_libdevice().read_bytes(), LIBDEVICE_NAMES, machine).as_bitcode()


def _extract(bitcode: bytes, names: Collection[str], machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The named functions, and what they need."""
    library = jit.read(bitcode)
    for function in library.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    jit.run_passes(library, machine, "global_dead_code_eliminate")
    return library
