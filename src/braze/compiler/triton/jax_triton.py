"""Calls made by `jax_triton`. Its own handler needs XLA's internals, but a call holds the PTX and the whole launch."""

import re
import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from braze.codegen.interface import Emitter
from braze.compiler.emitter_context import Composite, Context
from braze.compiler.triton.launch import TritonKernel, launch, zero_fill
from braze.devices.cuda import toolchain
from braze.errors import InvalidProgramError, UnsupportedError
from braze.ir import protobuf
from braze.ir.foreign import ForeignCall
from braze.runtime.executable.thunks import Thunk
from braze.runtime.target import Target

# The numbers of fields in the messages of jaxlib's triton.proto.
_ONE_CALL, _AUTOTUNED = 1, 2
_CONFIGURATIONS, _CONFIGURED_CALL = 2, 1
_KERNEL, _GRID, _PARAMETERS = 1, (2, 3, 4), 5
_ARRAY, _BYTES_TO_ZERO = 1, 1
_SCALAR_BYTES = {2: 1, 3: 4, 4: 4, 5: 8, 6: 8, 7: 4, 8: 8}
"""The size of a scalar parameter, by the number of the field that holds it."""


class _KernelField(IntEnum):
    NAME = 1
    WARPS = 2
    SHARED_BYTES = 3
    PTX = 4
    CLUSTER = 10
    GLOBAL_SCRATCH_BYTES = 12


Message = dict[int, list[Any]]


def _number(message: Message, field: int, default: int = 0) -> int:
    return next(iter(message[field]), default)


def _child(message: Message, field: int) -> Message:
    return protobuf.fields(message[field][0])


def _chosen(opaque: bytes, target: Target) -> Message:
    """The first of an autotuned kernel's configurations that fits. If none does, its launch says why."""
    message = protobuf.fields(zlib.decompress(opaque))
    if message[_ONE_CALL]:
        return _child(message, _ONE_CALL)
    configurations = map(protobuf.fields, _child(message, _AUTOTUNED)[_CONFIGURATIONS])
    calls = [_child(each, _CONFIGURED_CALL) for each in configurations]
    return min(
        calls, key=lambda call: _number(_child(call, _KERNEL), _KernelField.SHARED_BYTES) > target.max_scratch_bytes
    )


def _assembled(kernel: Message, target: Target) -> TritonKernel:
    ptx = toolchain.fit_ptx(kernel[_KernelField.PTX][0].decode())
    is_specific = re.search(rf"^\.target {target.architecture}a\b", ptx, re.MULTILINE) is not None
    return TritonKernel(
        kernel[_KernelField.NAME][0].decode(),
        toolchain.assemble(ptx, target.architecture + "a" * is_specific).cubin,
        _number(kernel, _KernelField.WARPS),
        _number(kernel, _KernelField.SHARED_BYTES),
        _number(kernel, _KernelField.GLOBAL_SCRATCH_BYTES),
        _number(kernel, _KernelField.CLUSTER, 1),
    )


def _scalar(parameter: Message) -> bytes:
    for field, size in _SCALAR_BYTES.items():
        for value in parameter[field]:
            return value if isinstance(value, bytes) else value.to_bytes(8, "little")[:size]
    raise UnsupportedError("a jax_triton kernel that takes a TensorDescriptor: use tl.make_tensor_descriptor")


class JaxTritonEmitter(Emitter[Context]):
    def __init__(self, call: ForeignCall, composite: Composite) -> None:
        self._opaque, self._composite = call.attribute("opaque"), composite

    def emit(self, context: Context) -> Sequence[Thunk]:
        """Parameters that are arrays take the operands and then the results. Aliased results are left over."""
        arrays, parameters, fills = iter(self._composite.operands + self._composite.results), [], []
        try:
            call = _chosen(self._opaque, context.target)
            for parameter in map(protobuf.fields, call[_PARAMETERS]):
                parameters.append(part := next(arrays).slice if parameter[_ARRAY] else _scalar(parameter))
                if not isinstance(part, bytes) and (size := _number(_child(parameter, _ARRAY), _BYTES_TO_ZERO)):
                    fills.append(zero_fill(context, part.part(0, size)))
            kernel = _assembled(_child(call, _KERNEL), context.target)
        except (zlib.error, IndexError, StopIteration, ValueError) as error:
            raise InvalidProgramError("The call of a jax_triton kernel is damaged") from error
        grid = [_number(call, axis) for axis in _GRID]
        return [*fills, launch(context, self._composite, kernel, grid, parameters)]
