"""The machine that a program is compiled for."""

from dataclasses import dataclass, replace
from typing import Literal

from braze.runtime.executable.kernel import MAX_CLUSTER_BLOCKS

WARP = 32
"""The work items of a GPU that run in lockstep."""
CORE_REGISTERS = 64 << 10
"""The 32-bit registers of a multiprocessor."""
SECTOR_BYTES = 32
"""The least that a GPU moves between its memory and its caches."""


@dataclass(frozen=True)
class Target:
    device: Literal["cuda", "host", "sim"]
    architecture: str
    """ "sm_90" for a GPU or its simulation; LLVM's name of the processor for `host`."""
    cores: int
    """Multiprocessors, or processor cores."""
    vector_bytes: int = 16
    """The widest memory access of one work item."""
    max_group_items: int = 1024
    max_core_items: int = 2048
    max_scratch_bytes: int = 48 * 1024
    keeps_ptx: bool = False
    """Whether each kernel keeps its PTX, for later GPUs and for people."""
    has_watchdog: bool = False
    """Whether the driver kills a kernel that runs for seconds, as it may when the GPU drives a display."""
    has_nccl: bool = False
    """Whether NCCL joins the devices, and so can add up what it carries. Otherwise they can only copy."""

    @property
    def name(self) -> str:
        """What a user would write for it, such as "sm_90:132"."""
        return f"{self.architecture if self.device == 'cuda' else self.device}:{self.cores}"

    @property
    def is_gpu(self) -> bool:
        """Whether plans and kernels are made for a GPU, real or simulated."""
        return self.device != "host"

    @property
    def capability(self) -> int:
        """The compute capability as one number, such as 90; 0 for `host`."""
        return int(self.architecture.removeprefix("sm_")) if self.is_gpu else 0

    @property
    def cluster_blocks(self) -> int:
        """The most groups in a cluster."""
        return MAX_CLUSTER_BLOCKS if self.capability >= 90 else 1

    @property
    def has_bfloat16_and_tf32(self) -> bool:
        """Whether its tensor cores take bfloat16 and TF32."""
        return self.capability >= 80

    @property
    def has_asynchronous_copies(self) -> bool:
        """`cp.async` and mbarriers, which generated products on tensor cores need."""
        return self.capability >= 80

    @property
    def has_warpgroup_products(self) -> bool:
        """Hopper's `wgmma`, which later GPUs lack."""
        return self.capability == 90

    @property
    def has_fast_float64(self) -> bool:
        """Whether float64 runs at about half the rate of float32. On other GPUs it is 32 or 64 times slower."""
        return self.capability in (0, 80, 90, 100)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_vector_atomics(self) -> bool:
        return self.capability >= 90


H100 = Target("cuda", "sm_90", cores=132, max_scratch_bytes=227 * 1024)
SIMULATED_H100 = replace(H100, device="sim")
