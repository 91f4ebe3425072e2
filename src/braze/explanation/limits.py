"""The most that a device can do in a second."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from braze.compiler.pipeline import compile_source
from braze.devices.cuda.device import CudaDevice
from braze.explanation.profiler import time_whole
from braze.explanation.report import Unit
from braze.ir.types import U8, TensorType
from braze.runtime.arrays import DeviceArray
from braze.runtime.device import Device
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CopyThunk
from braze.runtime.target import Target

_OPERATIONS_PER_CYCLE = {
    75: (128, 4, 1024),
    80: (128, 128, 2048),
    86: (256, 4, 1024),
    89: (256, 4, 1024),
    90: (256, 256, 4096),
    100: (256, 128, 8192),
    120: (256, 4, 1024),
}
"""One multiprocessor's rates by compute capability: in float32, in float64, and on tensor cores in half precision."""
_COPIED = TensorType((128 << 20,), U8)
_PRODUCT = """!matrix = tensor<1024x1024xf32>
func.func @main(%x: !matrix) -> !matrix {
  %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!matrix, !matrix) -> !matrix
  return %y : !matrix
}"""


@dataclass(frozen=True)
class Limits:
    bytes: float
    operations: dict[Unit, float]


@cache
def limits_of(device: Device) -> Limits:
    return _rated(device) if isinstance(device, CudaDevice) else _measured(device)


def _rated(device: CudaDevice) -> Limits:
    """The limits at the GPU's highest clocks, which the driver gives in kilohertz. Memory transfers twice a cycle."""
    names = "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH", "CLOCK_RATE"
    memory_clock, bus_bits, core_clock = map(device.gpu.attribute, names)
    return Limits(2e3 * memory_clock * bus_bits / 8, rates_at(device.target, 1e3 * core_clock))


def rates_at(target: Target, hertz: float) -> dict[Unit, float]:
    """Operations in a second. There are none for a GPU that the table lacks."""
    if not (per_cycle := _OPERATIONS_PER_CYCLE.get(target.capability)):
        return {}
    single, double, half = (count * hertz * target.cores for count in per_cycle)
    return {"float32": single, "float64": double, "tf32": half / 2, "half": half, "byte": 2 * half}


def _measured(device: Device) -> Limits:
    """A processor does not tell, so these are the rates of a large copy and of a large matrix product."""

    def seconds(executable: Executable) -> float:
        (type,) = executable.parameters
        return time_whole(executable, device, [DeviceArray.holding(device, np.ones(type.shape, type.dtype)).shared])

    copy = CopyThunk(Slice(0, 0, _COPIED.nbytes), Slice(1, 0, _COPIED.nbytes))
    bandwidth = 2 * _COPIED.nbytes / seconds(Executable("copy", device.target, (_COPIED,), (_COPIED,), (copy,), ()))
    product = compile_source(_PRODUCT, device.target)
    single = product.flops / seconds(product)
    return Limits(bandwidth, {"float32": single, "float64": single / 2})
