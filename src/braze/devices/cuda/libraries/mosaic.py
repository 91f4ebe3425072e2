"""Compiles and launches Mosaic GPU kernels.

Mosaic's compiler lives in the library of JAX's CUDA plugin. Its two C functions need no client of XLA's, and see only
the kernel's own MLIR. What they give is a host function that encodes the kernel's tensor maps and launches it.
"""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any
from weakref import WeakValueDictionary

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import Context
from braze.errors import DeviceError
from braze.ir.foreign import ForeignCall

_PLUGIN, _EXTENSIONS = "jax-cuda13-pjrt", "jax-cuda13-plugin"
_FIRST_THAT_WORKS, _FIRST_WITH_ORDINAL = (0, 11, 1), (0, 12)
"""Releases of the plugin. Earlier ones than the first forget to start LLVM; the second changed the host function."""


@cache
def _release() -> tuple[int, ...]:
    try:
        return min(tuple(map(int, re.findall(r"\d+", metadata.version(name))[:3])) for name in (_PLUGIN, _EXTENSIONS))
    except metadata.PackageNotFoundError:
        return ()


def _installed_file(distribution: str, path: str) -> str:
    return str(metadata.distribution(distribution).locate_file(path))


@cache
def _compiler() -> Any:
    if _release() < _FIRST_THAT_WORKS:
        oldest = ".".join(map(str, _FIRST_THAT_WORKS))
        raise DeviceError(
            f'A Mosaic GPU kernel needs its compiler: install "braze[pallas]", with jax {oldest} or later'
        )
    # Importing Mosaic sets this, but an export or a saved executable gets here without that.
    runtime = _installed_file(_EXTENSIONS, "jax_cuda13_plugin/libmosaic_gpu_runtime.so")
    os.environ.setdefault("MOSAIC_GPU_RUNTIME_LIB_PATH", runtime)
    library = ctypes.CDLL(_installed_file(_PLUGIN, "jax_plugins/xla_cuda13/xla_cuda_plugin.so"))
    library.MosaicGpuCompile.restype = ctypes.POINTER(ctypes.c_void_p)
    return library


def _unload(compiled: Any) -> None:
    cuda.cuModuleUnload(cuda.cuFuncGetModule(compiled[0]))  # which Mosaic leaves to its caller
    _compiler().MosaicGpuUnload(compiled)


class MosaicKernel:
    workspace_bytes = 0

    def __init__(self, module: bytes, context: Context) -> None:
        if not (compiled := _compiler().MosaicGpuCompile(module, len(module))):
            advice = "Its compiler gives no reason, but MOSAIC_GPU_DUMP_MLIR_PASSES=1 shows how far it gets"
            raise DeviceError(f"A Mosaic GPU kernel could not be compiled for this GPU. {advice}.")
        function, launch, kernel = compiled[:3]
        self._arguments: Callable[[int, Any], tuple[Any, ...]] = lambda stream, buffers: (function, stream, buffers)
        if _release() >= _FIRST_WITH_ORDINAL:
            ordinal = int(context.gpu.handle)
            self._arguments = lambda stream, buffers: (kernel, function, stream, buffers, ordinal)
        self._launch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self._arguments(0, None)))(launch)
        context.dispose_after(self, _unload, compiled)

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        self._launch(*self._arguments(stream, (ctypes.c_void_p * len(addresses))(*addresses)))


class MosaicKernels:
    """Equal kernels are compiled once, for as long as a program uses them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kernels: WeakValueDictionary[bytes, MosaicKernel] = WeakValueDictionary()

    def kernel(self, call: ForeignCall) -> MosaicKernel:
        module = call.attribute("module")
        return self._kernels.get(module) or self._kernels.setdefault(module, MosaicKernel(module, self._context))
