"""A copy to or from host memory. It runs on a copy engine, and so leaves every multiprocessor to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.devices.cuda.driver.api import cuda


@dataclass
class HostCopy:
    size: int
    workspace_bytes: int = 0

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        source, destination = addresses
        cuda.cuMemcpyAsync(destination, source, self.size, stream)
