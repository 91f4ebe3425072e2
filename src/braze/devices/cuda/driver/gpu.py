"""What a GPU is and what it can launch. Asking makes no context on it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from braze.devices.cuda.driver.api import Handle, cuda, driver_version
from braze.devices.cuda.driver.launch_configuration import configure_launch
from braze.errors import DeviceError
from braze.runtime.executable.kernel import KernelSpec
from braze.runtime.executable.launch_checks import check_dimensions
from braze.runtime.target import Target

OLDEST_CAPABILITY = 75


class Gpu:
    def __init__(self, ordinal: int) -> None:
        driver_version()
        try:
            cuda.cuInit(0)
        except DeviceError as error:
            advice = "Check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it"
            raise DeviceError(f"{error}. {advice}.") from None
        count = cuda.cuDeviceGetCount()
        if not 0 <= ordinal < count:
            raise DeviceError(f"There is no GPU {ordinal}: the driver sees {count}. Check CUDA_VISIBLE_DEVICES.")
        self.handle = cuda.cuDeviceGet(ordinal)
        self.name: str = cuda.cuDeviceGetName(256, self.handle).partition(b"\0")[0].decode()
        self.uuid: str = cuda.cuDeviceGetUuid(self.handle).bytes.hex()
        self.memory_bytes: int = cuda.cuDeviceTotalMem(self.handle)
        capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < OLDEST_CAPABILITY:
            needed = f"Braze needs sm_{OLDEST_CAPABILITY} (Turing) or later"
            raise DeviceError(f"{self.name} is sm_{capability}, and {needed}. Use a newer GPU.")
        self.target = Target(
            "cuda",
            f"sm_{capability}",
            cores=self.attribute("MULTIPROCESSOR_COUNT"),
            max_group_items=self.attribute("MAX_THREADS_PER_BLOCK"),
            max_core_items=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            max_scratch_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            has_watchdog=bool(self.attribute("KERNEL_EXEC_TIMEOUT")),
        )
        self.has_memory_pools = bool(self.attribute("MEMORY_POOLS_SUPPORTED"))
        self.uses_mps = bool(self.attribute("MPS_ENABLED"))
        """Under the Multi-Process Service, no conditional node may hold a cooperative kernel."""

    def attribute(self, name: str) -> int:
        return cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.handle)

    def check_launch(self, spec: KernelSpec, max_items: int) -> None:
        """Raise `DeviceError` unless the launch fits; the kernel's own code allows `max_items` in a group."""
        check_dimensions(spec, self.target)
        if spec.work.item_count > max_items:
            raise self._refusal(spec, f"{spec.work.item_count} threads in a block, and its code allows {max_items}")
        if spec.work.is_clustered and not self.attribute("CLUSTER_LAUNCH"):
            raise self._refusal(spec, "clusters, which this device or its driver does not offer")
        if spec.cooperative and not self.attribute("COOPERATIVE_LAUNCH"):
            raise self._refusal(spec, "a cooperative launch, which this device or its driver does not offer")

    def check_residency(self, spec: KernelSpec, function: Handle, stream: Handle) -> None:
        """Raise `DeviceError` unless the groups that may wait for each other can all run at once."""
        cluster = math.prod(spec.work.cluster)
        if spec.work.is_clustered:
            configuration = configure_launch(replace(spec, cooperative=False), stream)
            room = cluster * cuda.cuOccupancyMaxActiveClusters(function, configuration)
        elif spec.cooperative:
            shape = spec.work.item_count, spec.scratch_bytes
            room = self.target.cores * cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, *shape)
        else:
            return
        if (needed := spec.work.group_count if spec.cooperative else cluster) > room:
            raise self._refusal(spec, f"{needed} blocks that run at once, and there is room for {room}")

    def _refusal(self, spec: KernelSpec, problem: str) -> DeviceError:
        return DeviceError(f"{self.name} cannot launch {spec.name}: it asks for {problem}")


def ordinals_like(target: Target, chosen: Sequence[int] | None = None) -> list[int]:
    """The GPUs that run code for `target`, among those chosen or else all. A display makes no difference."""
    found = []
    for ordinal in chosen or range(cuda.cuDeviceGetCount()):
        with nullcontext() if chosen else suppress(DeviceError):  # it may be too old
            if replace(Gpu(ordinal).target, has_watchdog=target.has_watchdog) == target:
                found.append(ordinal)
    return found
