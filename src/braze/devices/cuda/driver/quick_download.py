"""Reads a few bytes from an idle GPU in generated code, which spares the caller a hand-over to another thread."""

import ctypes

from braze.devices.cuda.driver.api import call_driver, cuda
from braze.devices.cuda.driver.context import Context
from braze.native.builder import Function, Module, constant
from braze.native.jit import Library, compile_object
from braze.native.records import View, is_clear, is_set, record
from braze.runtime.device import DECLINED, QUICK_DOWNLOAD_BYTES

_Staging = record("Staging", "busy context stream memory:pointer")
_MOST_QUERIES = 200
"""It never waits for long: the caller has the GIL, and another thread may have enqueued work that needs it."""


def _emit_download(f: Function) -> None:
    """A copy that it gives up on does no harm, since the next one follows it in the stream."""
    staging, (destination, source, size) = View(f, _Staging, f.parameters[0]), f.parameters[1:]
    stream, status = staging["stream"], f.variable(constant("i32", DECLINED))
    with f.when(is_clear(f, staging.update_atomic("busy", "xchg", 1, "acquire"))):
        with (
            f.when(is_set(f, staging["memory"])),
            f.when(is_clear(f, call_driver(f, "cuCtxSetCurrent", staging["context"]))),
            f.when(is_clear(f, call_driver(f, "cuMemcpyDtoHAsync", staging["memory"], source, size, stream))),
            f.loop(0, constant("i32", _MOST_QUERIES)),
            f.when(is_set(f, status.get())),
        ):
            status.set(call_driver(f, "cuStreamQuery", stream))
        with f.when(is_clear(f, status.get())):
            f.call("memcpy", "ptr", destination, staging["memory"], size)
        staging.store_atomic("busy", 0)
    f.ret(status.get())


class QuickDownload:
    def __init__(self, context: Context) -> None:
        module = Module()
        _emit_download(module.function("download", "i32", ["ptr", "ptr", "i64", "i64"]))
        self._library = Library(compile_object(module, level=0))
        self._staging = _Staging(context=int(context.handle), stream=int(context.stream))
        self.function, self.argument = self._library.address("download"), ctypes.addressof(self._staging)

    def pin(self) -> None:
        """It declines until this has been called, with the context current."""
        if not self._staging.memory:
            self._staging.memory = int(cuda.cuMemHostAlloc(QUICK_DOWNLOAD_BYTES, 0))
