"""What the cuda device needs, and whether this machine has it."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from braze.devices.cuda import toolchain
from braze.devices.cuda.collectives.nccl import call_nccl
from braze.devices.cuda.driver.api import bindings, cuda, driver_version
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.driver.gpu import Gpu
from braze.devices.cuda.libraries.cublaslt import library as cublaslt
from braze.devices.cuda.libraries.cudnn import plans as cudnn
from braze.devices.cuda.libraries.cudnn.convolution import describe_convolution
from braze.devices.cuda.libraries.math_libraries import MathLibrary
from braze.devices.cuda.toolchain import dotted
from braze.errors import BrazeError, DeviceError
from braze.ir.types import F16
from braze.runtime.libraries.convolution import Conv

_NEEDED_FOR = {
    "cuDNN": "large convolutions and attention",
    "cuFFT": "Fourier transforms",
    "cuSOLVER": "factorisations and solves",
    "NCCL": "quick collectives between GPUs, and any between processes",
    "peer access": "quick collectives between GPUs",
}
"""The device works without these libraries, until a program calls one."""
_SAMPLE = Conv("output", F16, (1, 8, 8, 8), (8, 3, 3, 8), strides=(1, 1), dilations=(1, 1), low=(1, 1), high=(1, 1))
_SAMPLE_WORKSPACE = 32 << 20


@dataclass(frozen=True)
class Finding:
    name: str
    usable: bool
    detail: str
    """The version and path, or else the cause and the fix."""

    @property
    def needed_for(self) -> str | None:
        """What fails without this part, if not the whole device."""
        return _NEEDED_FOR.get(self.name)


def _loaded_from(library: str) -> str:
    """Where the process found a shared library, as a suffix for its version."""
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return next((f" ({line[line.index('/') :]})" for line in mappings if f"/{library}.so" in line), "")


def _bindings() -> str:
    folder = Path(str(bindings().__file__)).parent
    return f"{importlib.metadata.version('cuda-bindings')} ({folder})"


def _driver() -> str:
    return f"CUDA {dotted(driver_version())}{_loaded_from('libcuda')}"


def _gpu() -> str:
    gpu = Gpu(0)
    return f"{gpu.name}, {gpu.target.architecture}, {gpu.target.cores} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"


def _ptxas() -> str:
    ptxas = toolchain.find_ptxas()
    return f"{dotted(ptxas.version)}, PTX {dotted(toolchain.newest_ptx_version())} ({ptxas.path})"


def _cublaslt() -> str:
    return f"{dotted(cublaslt.library_version())}{_loaded_from('libcublasLt')}"


def _cudnn() -> str:
    """The library finds much of what it needs only when it plans a call."""
    frontend = cudnn.frontend()
    Context(Gpu(0))
    cudnn.built(cudnn.Handle(), _SAMPLE, describe_convolution, _SAMPLE_WORKSPACE)
    version = frontend.backend_version()
    parts = version // 10000, version // 100 % 100, version % 100
    return f"{dotted(parts)}, frontend {frontend.__version__}{_loaded_from('libcudnn')}"


def _math_library(title: str, module: str) -> str:
    """The properties 0, 1 and 2 are the parts of its version."""
    version = tuple(MathLibrary(title, module)("get_property", part) for part in range(3))
    return f"{dotted(version)}{_loaded_from(f'lib{module}')}"


def _nccl() -> str:
    version = call_nccl("get_version")
    return f"{dotted((version // 10000, version // 100 % 100, version % 100))}{_loaded_from('libnccl')}"


def _peer_access() -> str:
    handles = [cuda.cuDeviceGet(ordinal) for ordinal in range(cuda.cuDeviceGetCount())]
    pairs = list(combinations(range(len(handles)), 2))
    if apart := [f"{a} and {b}" for a, b in pairs if not cuda.cuDeviceCanAccessPeer(handles[a], handles[b])]:
        raise DeviceError(f"None between GPUs {', '.join(apart)}, so their data goes through the host's memory.")
    return f"among all {len(handles)} GPUs" if pairs else "not needed by one GPU"


_CHECKS: tuple[tuple[str, Callable[[], str], str | None], ...] = (
    ("cuda-bindings", _bindings, None),
    ("driver", _driver, "cuda-bindings"),
    ("GPU", _gpu, "driver"),
    ("ptxas", _ptxas, None),
    ("libdevice", lambda: str(toolchain.find_libdevice()), None),
    ("cuBLASLt", _cublaslt, "driver"),
    ("cuDNN", _cudnn, "GPU"),
    ("cuFFT", lambda: _math_library("cuFFT", "cufft"), "driver"),
    ("cuSOLVER", lambda: _math_library("cuSOLVER", "cusolver"), "driver"),
    ("NCCL", _nccl, "driver"),
    ("peer access", _peer_access, "GPU"),
)
"""Each part, how to describe it, and the part without which it cannot be checked."""


def diagnose() -> list[Finding]:
    findings: dict[str, Finding] = {}
    for name, describe, needs in _CHECKS:
        if needs and not findings[needs].usable:
            findings[name] = Finding(name, False, f"Not checked: fix {needs} first.")
            continue
        try:
            findings[name] = Finding(name, True, describe())
        except BrazeError as error:
            findings[name] = Finding(name, False, str(error))
    return list(findings.values())
