"""Loads each image of code once, and unloads it when nothing holds its functions."""

import threading
import weakref
from dataclasses import dataclass

from braze.devices.cuda.driver.api import Handle, bindings, cuda, failure
from braze.devices.cuda.driver.context import Context
from braze.errors import DeviceError
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Symbol
from braze.runtime.executable.launch_checks import check_kernel, check_parameters
from braze.runtime.registry import symbol_of

_LOG_BYTES = 4096


class _Entry:
    def __init__(self, handle: Handle) -> None:
        self.handle, attribute = handle, cuda.CUfunction_attribute
        self.max_items: int = cuda.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        scratch = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.max_scratch_bytes: int = cuda.cuFuncGetAttribute(scratch, handle)


class Module:
    def __init__(self, context: Context, loader: LoaderSpec) -> None:
        if loader.format == "object":
            raise DeviceError(f"{loader.entry} was compiled for the CPU, and cannot run on a GPU")
        log, option = bytearray(_LOG_BYTES), cuda.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            self._handle = cuda.cuModuleLoadDataEx(loader.image + b"\0", len(options), options, [log, len(log)])
        except DeviceError as error:
            details = log.partition(b"\0")[0].decode(errors="replace")
            raise type(error)(f"{context.gpu.name} cannot load {loader.entry}: {error}\n{details}".strip()) from None
        context.dispose_after(self, cuda.cuModuleUnload, self._handle)
        self._entries: dict[str, _Entry] = {}

    def entry(self, name: str) -> _Entry:
        if name not in self._entries:
            try:
                handle = cuda.cuModuleGetFunction(self._handle, name.encode())
            except DeviceError as error:
                raise type(error)(f"The kernel {name} cannot be taken from its image: {error}") from None
            self._entries[name] = _Entry(handle)
        return self._entries[name]


class _Borrowed:
    """Stands for the module of a function that the user loaded, and holds its owner until its launches have ended."""

    def __init__(self, context: Context, symbol: Symbol) -> None:
        self._entry = _Entry(cuda.CUfunction(symbol.address))
        context.dispose_after(self, id, symbol)

    def entry(self, name: str) -> _Entry:
        return self._entry


@dataclass(frozen=True, slots=True)
class Function:
    handle: Handle
    module: Module | _Borrowed
    """Stays loaded while this is held."""

    def parameter_sizes(self) -> list[int]:
        """The driver does not tell their number, but refuses an index past the last."""
        sizes: list[int] = []
        while not (answer := bindings().cuFuncGetParamInfo(self.handle, len(sizes)))[0]:
            sizes.append(answer[2])
        if answer[0] != cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
            raise failure("cuFuncGetParamInfo", answer[0])
        return sizes


class Modules:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._loaded: weakref.WeakValueDictionary[bytes, Module] = weakref.WeakValueDictionary()
        self._resident: set[Module | _Borrowed] = set()

    def function(self, loader: LoaderSpec, spec: KernelSpec, resident: bool = False) -> Function:
        """The entry point, ready for the launch in `spec`. A `resident` image is never unloaded."""
        check_kernel(loader, spec, self._context.gpu.target)
        with self._lock:
            module = self._module(loader)
            if resident:
                self._resident.add(module)
            entry = module.entry(loader.entry)
            self._context.gpu.check_launch(spec, entry.max_items)
            if spec.scratch_bytes > entry.max_scratch_bytes:  # only ever raised, since programs share the function
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.cuFuncSetAttribute(entry.handle, limit, spec.scratch_bytes)
                entry.max_scratch_bytes = spec.scratch_bytes
            self._context.gpu.check_residency(spec, entry.handle, self._context.stream)
            function = Function(entry.handle, module)
            if loader.contract and loader.contract.parameter_sizes is None:  # the driver would read past too few
                check_parameters(loader, spec, function.parameter_sizes())
            return function

    def _module(self, loader: LoaderSpec) -> Module | _Borrowed:
        if loader.format == "symbol":
            return _Borrowed(self._context, symbol_of(loader, "cuda"))
        if (module := self._loaded.get(loader.image)) is None:
            module = self._loaded[loader.image] = Module(self._context, loader)
        return module
