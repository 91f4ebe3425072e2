"""Makes Python functions into a shared library, so that real bindings can be run against a mock of it."""

import ctypes
import inspect
import struct
import sys
import traceback
from pathlib import Path

violations = []
"""Tracebacks of the calls that broke a rule of the mock."""


class Refusal(Exception):
    """Makes the C function return `status`, as the real one would."""

    def __init__(self, status):
        self.status = status


def c_function(function, violation_status):
    """Arguments are 64-bit unless annotated with a ctypes type. Returning None is success."""

    def guarded(*arguments):
        try:
            return function(*arguments) or 0
        except Refusal as refusal:
            return refusal.status
        except Exception:
            violations.append(traceback.format_exc())
            return violation_status

    parameters = inspect.signature(function).parameters.values()
    types = [ctypes.c_uint64 if each.annotation is each.empty else each.annotation for each in parameters]
    return ctypes.CFUNCTYPE(ctypes.c_uint64, *types)(guarded)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def words(address, count):
    return (ctypes.c_uint64 * count).from_address(address) if count else []


def put(address, value, type=ctypes.c_uint64):
    """Write an output parameter, unless it is null."""
    if address:
        type.from_address(address).value = value


def load_as_library(path, functions):
    write_library(path, functions)
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def write_library(path, functions):
    """Write an ELF file with no code, whose symbols are the absolute addresses of `functions`."""
    strings, symbols = b"\0" + path.name.encode() + b"\0", bytes(24)
    global_function, absolute = 0x12, 0xFFF1
    for name, function in functions.items():
        symbols += struct.pack("<IBBHQQ", len(strings), global_function, 0, absolute, address_of(function), 0)
        strings += name.encode() + b"\0"
    count = len(functions) + 1
    one_bucket = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))

    dynamic_at, dynamic_bytes = 64 + 3 * 56, 7 * 16
    symbols_at = dynamic_at + dynamic_bytes
    hash_at = symbols_at + len(symbols)
    strings_at = hash_at + len(one_bucket)
    size = strings_at + len(strings)
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME and DT_NULL
    dynamic = struct.pack("<14Q", 4, hash_at, 5, strings_at, 6, symbols_at, 10, len(strings), 11, 24, 14, 1, 0, 0)
    # PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, each readable and writable
    segments = [(1, 0, size, 1 << 16), (2, dynamic_at, dynamic_bytes, 8), (0x6474E551, 0, 0, 16)]
    table = b"".join(struct.pack("<II6Q", kind, 6, at, at, at, n, n, align) for kind, at, n, align in segments)
    with Path(sys.executable).open("rb") as interpreter:
        machine = interpreter.read(20)[18:]
    header = struct.pack("<16sH2sI3QI6H", b"\x7fELF\2\1\1", 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    path.write_bytes(header + table + dynamic + symbols + one_bucket + strings)
