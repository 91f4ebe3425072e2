"""Buffers: their record, and the generated code that decides when their memory is released.

Work is enqueued some time after its addresses are read, and another thread may delete a buffer in between.
So whoever uses an address *holds* the buffer, as an external reference does. A deleted buffer gives up its
block, and a destroyed one its record, when the last hold ends. One spin lock guards the state of all buffers.
"""

import ctypes
from array import array
from contextlib import AbstractContextManager

import numpy as np

from braze.errors import UnsupportedError
from braze.ir.packing import unpacked
from braze.ir.types import TOKEN, Shape, TensorType, dtype_name, dtype_named
from braze.native.builder import NULL, Function, Value, constant, pointer
from braze.native.records import View, is_clear, is_set, record
from braze.pjrt.abi import ELEMENT_TYPES, ErrorCode
from braze.pjrt.devices import LocalDevice
from braze.pjrt.memory import read_words
from braze.pjrt.table import Table
from braze.pjrt.timelines import first_event
from braze.runtime.memory.free_lists import Block, free_lists

Buffer = record(
    "Buffer",
    """block:pointer ready:pointer device:pointer memory:pointer layout:pointer holds
    deleted:flag destroyed:flag donating:flag doubtful:flag borrowed:flag converted:flag
    size host_size element_type:int rank""",
)
"""Its dimensions follow it in memory. `ready` is always an event of its device. `donating` says that a launch is about
to overwrite it, and `doubtful` that a callback may fail while it is computed. The block of a `borrowed` one is
another library's. If it is `converted`, NumPy may hold it in another form, of `host_size` bytes.
"""
Layout = record("Layout", "text:pointer text_size order:pointer")
"""`order` has the axes from major to minor. A buffer has one only if it is not row-major."""
_Guard = record("Guard", "lock")

_ELEMENT_CODES = {name: code for code, name in ELEMENT_TYPES.items()}


def element_code(type: TensorType) -> int:
    return _ELEMENT_CODES[dtype_name(type.dtype)]


def tensor_type(code: int, shape: tuple[int, ...]) -> TensorType:
    name = ELEMENT_TYPES.get(code)
    if name is None:
        raise UnsupportedError(f"arrays of PJRT element type {code}")
    return TOKEN if name == "token" else TensorType(shape, dtype_named(name))


def prototype(
    type: TensorType, local: LocalDevice, doubtful: bool = False, on_host: bool = False, layout: int | None = None
) -> bytes:
    """The record of a new buffer that has no block yet."""
    header = Buffer(doubtful=doubtful, size=type.nbytes, element_type=element_code(type), rank=len(type.shape))
    header.host_size, header.layout = type.unpacked_bytes, layout
    header.converted = type.is_packed or bool(layout)
    header.ready, header.device, header.memory = first_event(local.index), local.handle, local.memories[on_host]
    return bytes(header) + array("q", type.shape).tobytes()


def type_of(buffer: ctypes.Structure) -> TensorType:
    return tensor_type(buffer.element_type, read_words(ctypes.addressof(buffer) + ctypes.sizeof(Buffer), buffer.rank))


def order_of(buffer: ctypes.Structure) -> Shape:
    """Its axes from major to minor."""
    layout, rank = buffer.layout, buffer.rank
    return read_words(Layout.from_address(layout).order, rank) if layout else tuple(range(rank))


def elements_in(memory: np.ndarray, buffer: ctypes.Structure) -> np.ndarray:
    """The array that a copy of the buffer's bytes holds."""
    order = order_of(buffer)
    return unpacked(memory, type_of(buffer).transposed(order)).transpose(np.argsort(order))


def address_of(buffer: ctypes.Structure) -> int:
    return Block.from_address(buffer.block).address


def dimensions(buffer: View) -> Value:
    return buffer.function.offset(buffer.address, ctypes.sizeof(Buffer))


def device_address(buffer: View) -> Value:
    return buffer.follow("block", Block)["address"]


def is_unusable(buffer: View) -> Value:
    return is_set(buffer.function, buffer.function.binary("or", buffer["deleted"], buffer["donating"]))


def hold_or_fail(buffer: View) -> None:
    """Emit the start of a hold, or else the return of an error."""
    f = buffer.function
    error = f.call("hold", "ptr", buffer.address)
    with f.when(is_set(f, error)):
        f.ret(error)


def let_go(buffer: View) -> None:
    """Emit the end of a hold. The lock must be held."""
    buffer.increase("holds", -1)
    settle(buffer)


def settle(buffer: View) -> None:
    """Emit the release of whatever a buffer no longer needs. The lock must be held."""
    buffer.function.call("settle", "void", buffer.address)


class Buffers:
    """Emits the functions that change a buffer's state, and these for other generated code:

    hold(buffer) -> error       fails if the buffer has been deleted
    unhold(buffer)
    destroy_buffer(buffer)
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._guard = pointer(table.storage.keep(_Guard()))
        self._emit_settle()
        self._emit_holds()
        self._emit_deletion()
        with table.define("Buffer_Dimensions", "Buffer_UnpaddedDimensions") as (_, arguments):
            buffer = arguments.follow("subject", Buffer)
            arguments["items"], arguments["count"] = dimensions(buffer), buffer["rank"]

    def locked(self, f: Function) -> AbstractContextManager[None]:
        return View(f, _Guard, self._guard).locked()

    def _start(self, name: str, result: str) -> tuple[Function, View]:
        f = self._table.helper(name, result, "ptr")
        return f, View(f, Buffer, f.parameters[0])

    def _emit_settle(self) -> None:
        f, buffer = self._start("settle", "void")
        with f.when(is_set(f, buffer["deleted"])), f.when(is_clear(f, buffer["holds"])):
            with f.when(is_set(f, buffer["block"])):
                release = pointer(free_lists().addresses["release"])
                f.call(
                    f.select(is_set(f, buffer["borrowed"]), Value("ptr", "@give_back"), release),
                    "void",
                    buffer["block"],
                )
                buffer["block"] = NULL
            with f.when(is_set(f, buffer["destroyed"])):
                f.call("free", "void", buffer.address)

    def _emit_holds(self) -> None:
        table = self._table
        gone = table.error(ErrorCode.INVALID_ARGUMENT, "Buffer has been deleted or donated.")
        f, buffer = self._start("hold", "ptr")
        with self.locked(f):
            unusable = is_unusable(buffer)
            buffer.increase("holds", f.select(unusable, constant("i64", 0), 1))
        f.ret(f.select(unusable, gone, NULL))

        f, buffer = self._start("unhold", "void")
        with self.locked(f):
            let_go(buffer)

        with table.define("Buffer_IncreaseExternalReferenceCount") as (f, arguments):
            hold_or_fail(arguments.follow("subject", Buffer))
        with table.define("Buffer_DecreaseExternalReferenceCount") as (f, arguments):
            f.call("unhold", "void", arguments["subject"])

    def _emit_deletion(self) -> None:
        f, buffer = self._start("destroy_buffer", "void")
        with self.locked(f):
            buffer["deleted"] = buffer["destroyed"] = True
            settle(buffer)
        with self._table.define("Buffer_Destroy") as (f, arguments), f.when(is_set(f, arguments["subject"])):
            f.call("destroy_buffer", "void", arguments["subject"])
        with self._table.define("Buffer_Delete") as (f, arguments), self.locked(f):
            buffer = arguments.follow("subject", Buffer)
            buffer["deleted"] = True
            settle(buffer)
