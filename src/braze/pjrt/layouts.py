"""PJRT's extension for layouts, through which jaxlib learns of arrays that are not row-major.

Once jaxlib finds the extension, it asks for and parses a layout at every download. So the extension appears only when
the first program that has such an array is loaded.
"""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from braze.ir.types import Shape
from braze.native.builder import NULL, Function, Module, Value, pointer
from braze.native.jit import jit
from braze.native.records import View, is_clear, is_set, record
from braze.pjrt.abi import ErrorCode
from braze.pjrt.buffers import Buffer, Layout
from braze.pjrt.memory import Storage
from braze.pjrt.table import Table

_LAYOUTS_EXTENSION = 4
_MOST_AXES = 64
_Extension = record(
    "Extension",
    """struct_size type:int next:pointer destroy:pointer serialise:pointer of_client:pointer of_buffer:pointer
    of_topology:pointer of_results:pointer of_parameters:pointer""",
)
_START = "struct_size extension:pointer subject:pointer "
_Serialise = record("Serialise", _START + "text:pointer text_size owner:pointer deleter:pointer")
_OfType = record("OfType", _START + "element_type:int dims:pointer rank layout:pointer")
_OfBuffer = record("OfBuffer", _START + "layout:pointer")
_OfResults = record("OfResults", _START + "count layouts:pointer")

_storage, _lock = Storage(), threading.Lock()


@cache
def _record_of(order: Shape) -> int:
    text = "{" + ",".join(map(str, reversed(order))) + "}"
    return _storage.keep(Layout(*_storage.string(text.encode()), _storage.numbers(order)))


def layout_record(order: Sequence[int]) -> int:
    """The one `Layout` with these axes from major to minor, so that equal layouts have equal addresses."""
    with _lock:
        return _record_of(tuple(order))


class Layouts:
    def __init__(self, table: Table, loaded: type[ctypes.Structure]) -> None:
        """`loaded` is the record of an executable."""
        self._table, self._loaded, self._is_announced = table, loaded, False

    def announce(self) -> None:
        if self._is_announced:
            return
        module, storage = Module(), self._table.storage
        row_major = pointer(storage.numbers([layout_record(range(rank)) for rank in range(_MOST_AXES + 1)]))
        unknown = self._table.error(ErrorCode.UNIMPLEMENTED, "All are row-major")

        def start(name: str, layout: type[ctypes.Structure]) -> tuple[Function, Any]:
            f = module.function(name, "ptr", ["ptr"])
            return f, View(f, layout, f.parameters[0])

        module.function("destroy", "ptr", ["ptr"]).ret(NULL)
        module.function("of_parameters", "ptr", ["ptr"]).ret(unknown)
        f, arguments = start("serialise", _Serialise)
        layout = arguments.follow("subject", Layout)
        arguments["text"], arguments["text_size"] = layout["text"], layout["text_size"]
        arguments["owner"], arguments["deleter"] = NULL, Value("ptr", "@destroy")
        f.ret(NULL)
        for name in "of_client", "of_topology":
            f, arguments = start(name, _OfType)
            with f.when(f.compare("ugt", arguments["rank"], _MOST_AXES)):
                f.ret(unknown)
            arguments["layout"] = f.load_word(row_major, arguments["rank"], "ptr")
            f.ret(NULL)
        f, arguments = start("of_buffer", _OfBuffer)
        buffer = arguments.follow("subject", Buffer)
        usual = f.load_word(row_major, buffer["rank"], "ptr")
        arguments["layout"] = f.select(is_set(f, buffer["layout"]), buffer["layout"], usual)
        f.ret(NULL)
        f, arguments = start("of_results", _OfResults)
        loaded = arguments.follow("subject", self._loaded)
        arguments["count"], arguments["layouts"] = loaded["result_count"], loaded["result_layouts"]
        f.ret(f.select(is_clear(f, loaded["result_layouts"]), unknown, NULL))

        library = jit(module)
        storage.reference(library)
        functions = {name: library.address(name) for name in module.functions}
        self._table.extend(storage.keep(_Extension(ctypes.sizeof(_Extension), _LAYOUTS_EXTENSION, **functions)))
        self._is_announced = True
