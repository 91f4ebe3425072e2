"""The `XLA_FFI_Api` of xla/ffi/api/c_api.h: the functions that a handler may call back.

An error, a future or a context is a number to the handler, and the key of a Python object here.
"""

import ctypes
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from braze.native.once import once
from braze.runtime.foreign.entry import entry
from braze.runtime.foreign.frame import structure

_MINOR_VERSION = 3
"""The functions below are as this version has them. Later ones have only added to the table."""
_UNIMPLEMENTED = 12
_SPARE_FUNCTIONS = 64
"""Both tables have room for what later versions may call."""

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_numbers = itertools.count(1)


class Memory(Protocol):
    """It is freed when it is dropped."""

    @property
    def address(self) -> int: ...


class Error(NamedTuple):
    code: int
    message: bytes


class State(NamedTuple):
    type_id: int
    address: int


@dataclass(eq=False)
class Context:
    """What a handler can ask about its call."""

    allocate: Callable[[int], Memory]
    ordinal: int = 0
    stream: int | None = None
    minor_version: int = 0
    """The minor version of the API that the handler was built for."""
    states: dict[int, State] = field(default_factory=dict)
    """The handler's states, by the stage that made each."""
    scratch: dict[int, Memory] = field(default_factory=dict)
    number: int = field(default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        _contexts[self.number] = self


_contexts: WeakValueDictionary[int, Context] = WeakValueDictionary()
errors: dict[int, Error] = {}
futures: dict[int, Future[Error | None]] = {}


def _new_error(code: int, message: bytes) -> int:
    errors[number := next(_numbers)] = Error(code, message)
    return number


def _describe_error(arguments: Any) -> None:
    error = errors[arguments.error]
    arguments.message = ctypes.cast(error.message, ctypes.c_void_p).value  # type: ignore[arg-type]
    if arguments.struct_size > type(arguments).code.offset:
        arguments.code = error.code


def _destroy_error(arguments: Any) -> None:
    errors.pop(arguments.error, None)


def _get_stream(arguments: Any) -> None:
    if (stream := _contexts[arguments.context].stream) is None:
        raise NotImplementedError("a CUDA stream on the CPU")
    arguments.stream = stream


def _states(arguments: Any) -> dict[int, State]:
    context = _contexts[arguments.context]
    if context.minor_version < _MINOR_VERSION:
        raise NotImplementedError(f"state, unless it is built for version 0.{_MINOR_VERSION} of the FFI or later")
    return context.states


def _set_state(arguments: Any) -> None:
    _states(arguments)[arguments.stage] = State(ctypes.c_int64.from_address(arguments.type_id).value, arguments.state)


def _get_state(arguments: Any) -> None:
    state = _states(arguments).get(arguments.stage)
    if state is None or state.type_id != ctypes.c_int64.from_address(arguments.type_id).value:
        raise NotImplementedError("state of a type that none of its earlier stages has made")
    arguments.state = state.address


def _allocate(arguments: Any) -> None:
    context, alignment = _contexts[arguments.context], max(arguments.alignment, 1)
    memory = context.allocate(arguments.size + alignment)
    arguments.data = memory.address + -memory.address % alignment
    context.scratch[arguments.data] = memory


def _free(arguments: Any) -> None:
    if context := _contexts.get(arguments.context):
        context.scratch.pop(arguments.data, None)


def _thread_count() -> int:
    return len(os.sched_getaffinity(0))


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_thread_count(), "braze-ffi")


def _schedule(arguments: Any) -> None:
    _thread_pool().submit(Task(arguments.task), arguments.data)


def _count_threads(arguments: Any) -> None:
    ctypes.c_int64.from_address(arguments.count).value = _thread_count()


def _create_future(arguments: Any) -> None:
    arguments.future = next(_numbers)
    futures[arguments.future] = Future()


def _get_ordinal(arguments: Any) -> None:
    arguments.ordinal = _contexts[arguments.context].ordinal


def _lacks(what: str) -> Callable[[Any], None]:
    def refuse(_: Any) -> None:
        raise NotImplementedError(what)

    return refuse


_STATE = "context stage:int type_id:pointer state:pointer"
_FUNCTIONS: list[tuple[str, Callable[[Any], int | None]]] = [
    ("message:pointer code:int", lambda given: _new_error(given.code, ctypes.string_at(given.message))),
    ("error message:pointer code:int", _describe_error),
    ("error", _destroy_error),
    ("", _lacks("a way to register handlers")),
    ("context stream:pointer", _get_stream),
    ("", _lacks("a way to register types")),
    ("", _lacks("the user data of an execution context")),
    (_STATE, _set_state),
    (_STATE, _get_state),
    ("context size alignment data:pointer", _allocate),
    ("context size data:pointer", _free),
    ("context task:pointer data:pointer", _schedule),
    ("context count:pointer", _count_threads),
    ("future", _create_future),
    ("future", lambda given: futures[given.future].set_result(None)),
    ("future error", lambda given: futures[given.future].set_result(errors.pop(given.error))),
    ("", _lacks("the identifier of a run")),
    ("context ordinal:int", _get_ordinal),
]
"""In the order of the table: the fields of each function's argument, and what it does. It returns an error or None."""


def _exposed(fields: str, function: Callable[[Any], int | None]) -> Any:
    layout = structure("Arguments", fields)

    def call(address: int) -> int:
        try:
            return function(layout.from_address(address)) or 0
        except NotImplementedError as error:
            return _new_error(_UNIMPLEMENTED, f"Braze cannot give a handler {error}".encode())
        except BaseException as error:  # which ctypes would turn into a success
            return _new_error(_UNIMPLEMENTED, f"{type(error).__name__}: {error}".encode())

    return _Function(call)


class Api:
    def __init__(self) -> None:
        self._functions = [_exposed(*each) for each in [*_FUNCTIONS, ("", _lacks("an extension of the interface"))]]
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in self._functions]
        addresses += addresses[-1:] * _SPARE_FUNCTIONS
        self._internal = (ctypes.c_void_p * _SPARE_FUNCTIONS)(*[entry().escape] * _SPARE_FUNCTIONS)
        version = 24, 0, _MINOR_VERSION << 32  # its own size, no extension, and the two numbers
        words = [0, *version, ctypes.addressof(self._internal), *addresses]
        self._table = (ctypes.c_void_p * (len(words) + 1))(8 * (len(words) + 1), *words)
        self.address = ctypes.addressof(self._table)


api = once(Api)
