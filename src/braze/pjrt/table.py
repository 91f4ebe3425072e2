"""Builds the `PJRT_Api`: one generated function for each slot."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from braze.native.builder import NULL, Function, Module, Value, constant, pointer
from braze.native.jit import Library, compile_object
from braze.native.records import View, is_clear, is_set
from braze.pjrt.abi import ARGUMENTS, MINOR_VERSION, SLOTS, ApiHeader, ErrorCode
from braze.pjrt.errors import Error, error_or_interruption
from braze.pjrt.memory import Storage
from braze.pjrt.trampoline import emit_trampoline

Handler = Callable[[Any], object]
"""Takes a record, writes its results there, and raises if it fails."""

SPARE_SLOTS = 64
"""A newer jaxlib may call functions past the end of the table that Braze knows."""

_DEVICE_WORK = """Client_Compile Client_BufferFromHostBuffer Client_CreateUninitializedBuffer Buffer_CopyToMemory
    Client_CreateViewOfDeviceBuffer LoadedExecutable_Execute Executable_DeserializeAndLoad"""
_BUSY = (
    "A callback cannot give work to the device that is waiting for it. Compute with NumPy there, or with jax.numpy "
    "on arrays that are not committed to the device."
)
_libc, _IN_CALLBACK = ctypes.PyDLL(None), ctypes.c_uint()
_libc.pthread_key_create(ctypes.byref(_IN_CALLBACK), None)


@contextmanager
def marked_as_callback() -> Iterator[None]:
    """Lets generated code tell that this thread is in a host callback."""
    try:
        _libc.pthread_setspecific(_IN_CALLBACK, ctypes.c_void_p(1))
        yield
    finally:
        _libc.pthread_setspecific(_IN_CALLBACK, None)


class Api(ctypes.Structure):
    _fields_ = (("header", ApiHeader), ("slots", ctypes.c_void_p * (len(SLOTS) + SPARE_SLOTS)))


class Table:
    """Every PJRT function takes its argument structure, and returns an error or null."""

    def __init__(self) -> None:
        self.module, self.storage = Module(), Storage()
        self._functions: dict[str, str] = {}
        self.interrupted = self.error(ErrorCode.CANCELLED, "interrupted")
        self.exiting = self.error(ErrorCode.FAILED_PRECONDITION, "Braze cannot work while Python shuts down")
        self.is_tracing = ctypes.c_bool()
        """Whether `jax.profiler` is recording, so that no launch may take its shortcut."""
        translate = pointer(self.storage.reference(error_or_interruption))
        emit_trampoline(self.helper, translate, self.interrupted, self.exiting)
        self.returning("succeed", NULL)
        self.refusal("unimplemented", ErrorCode.UNIMPLEMENTED, "Braze does not implement this part of PJRT")
        with self.define("Error_Destroy") as (f, arguments):
            error = arguments.follow("subject", Error)
            with f.when(is_set(f, error.address)), f.when(is_clear(f, error["permanent"])):
                f.call("free", "void", error.address)

    def error(self, code: ErrorCode, message: str) -> Value:
        """An error that may be returned any number of times."""
        return pointer(self.storage.keep(Error(None, code, *self.storage.string(message.encode()), True)))

    def helper(self, name: str, result: str, *parameters: str) -> Function:
        """Start a function. Optimising would triple the time of the start-up, and hardly shorten a call."""
        return self.module.function(name, result, parameters, suffix="noinline optnone")

    @contextmanager
    def define(self, slot: str, *same: str) -> Iterator[tuple[Function, View]]:
        """Emit the function for one or more slots. It succeeds unless it returns an error."""
        function = self.helper(slot, "ptr", "ptr")
        if slot in _DEVICE_WORK.split():
            with function.when(self.in_callback(function)):
                function.ret(self.error(ErrorCode.FAILED_PRECONDITION, _BUSY))
        yield function, View(function, ARGUMENTS[slot], function.parameters[0])
        function.ret(NULL)
        self.assign(slot, slot, *same)

    def in_callback(self, f: Function) -> Value:
        return is_set(f, f.call("pthread_getspecific", "ptr", constant("i32", _IN_CALLBACK.value)))

    def returning(self, name: str, error: Value) -> None:
        self.helper(name, "ptr", "ptr").ret(error)

    def refusal(self, name: str, code: ErrorCode, message: str) -> None:
        self.returning(name, self.error(code, message))

    def assign(self, function: str, *slots: str) -> None:
        self._functions.update(dict.fromkeys(slots, function))

    def call_python(self, view: View, handler: Handler, attempts: int = 2) -> Value:
        """Emit a call of `handler` with a record. Gives the error that it raised, or null."""
        layout = view.layout
        callable = pointer(self.storage.reference(lambda address: handler(layout.from_address(address))))
        return view.function.call("enter_python", "ptr", callable, view.address, constant("i32", attempts))

    def define_in_python(self, slot: str, handler: Handler, attempts: int = 2) -> None:
        with self.define(slot) as (f, arguments):
            f.ret(self.call_python(arguments, handler, attempts))

    def compile(self) -> int:
        """The address of the finished table."""
        self.library = Library(compile_object(self.module, level=0))
        self._api = Api()
        size = ctypes.sizeof(ApiHeader) + len(SLOTS) * ctypes.sizeof(ctypes.c_void_p)
        version_size = ctypes.sizeof(ApiHeader) - ApiHeader.version_size.offset
        self._api.header = ApiHeader(struct_size=size, version_size=version_size, minor=MINOR_VERSION)
        self._api.slots[:] = [self.library.address("unimplemented")] * len(self._api.slots)
        for slot, function in self._functions.items():
            self.redirect(slot, self.library.address(function))
        return ctypes.addressof(self._api)

    def extend(self, extension: int) -> None:
        """Give the finished table its one extension, which jaxlib looks for anew at each use."""
        self._api.header.extension = extension

    def redirect(self, slot: str, address: int) -> None:
        """Change the finished table, which jaxlib reads anew for each call."""
        self._api.slots[SLOTS.index(slot)] = address
