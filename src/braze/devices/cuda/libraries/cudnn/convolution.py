"""Convolutions and their gradients through cuDNN."""

from contextlib import suppress
from typing import Any

from braze.devices.cuda.libraries.cudnn.plans import Cudnn, GraphPlan, operand, result
from braze.errors import DeviceError
from braze.ir.types import F32
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.strided import Strided

_OPERATIONS = {
    "output": ("conv_fprop", "image", "weight"),
    "image": ("conv_dgrad", "filter", "loss"),
    "filter": ("conv_wgrad", "image", "loss"),
}
"""The method that finds each unknown, and its names for the operands."""
_COPIES = 4
"""Except on Hopper, the engines for TF32 copy tensors into the workspace. They may have room for this many of each."""


def _channels_second(tensor: Strided) -> Strided:
    """cuDNN lists the axes in this order, wherever they lie in memory."""
    shape, strides = ((each[0], each[-1], *each[1:-1]) for each in (tensor.shape, tensor.strides))
    return Strided(tensor.dtype, shape, strides)


def describe_convolution(graph: Any, conv: Conv) -> None:
    method, *names = _OPERATIONS[conv.unknown]
    tensors = list(map(_channels_second, conv.tensors))
    made = getattr(graph, method)(
        **{name: operand(graph, position, tensors[position]) for position, name in enumerate(names)},
        pre_padding=list(conv.low),
        post_padding=list(conv.high),
        stride=list(conv.strides),
        dilation=list(conv.dilations),
    )
    result(made, 2, tensors[2])


class CudnnConvolution(Cudnn):
    def build(self, call: Conv, workspace_limit: int) -> GraphPlan:
        barred = [] if call.tf32 else ["DOWN_CONVERT_INPUTS"]
        if call.dtype == F32 and not call.tf32:
            barred.append("TENSOR_CORE")
        else:
            # When their favourite does not fit the workspace, the heuristics may put a scalar engine next.
            for limit in workspace_limit, _COPIES * sum(tensor.span_bytes for tensor in call.tensors):
                with suppress(DeviceError):
                    return GraphPlan(
                        self.handle, call, describe_convolution, max(limit, workspace_limit), ["TENSOR_CORE"], barred
                    )
        return GraphPlan(self.handle, call, describe_convolution, workspace_limit, barred=barred)
