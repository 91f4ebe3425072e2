"""Main memory for a pool."""

import numpy as np

from braze.devices.cpu.stream import Stream
from braze.ir.sizes import round_up
from braze.runtime.executable.kernel import ALIGNMENT
from braze.runtime.memory.pool import MemoryPool


class Block:
    """Aligned bytes that last as long as this object. NumPy asks for huge pages where they pay."""

    def __init__(self, size: int) -> None:
        self._bytes = np.empty(size + ALIGNMENT, np.uint8)
        self.address = round_up(self._bytes.ctypes.data, ALIGNMENT)


def main_memory_pool(stream: Stream) -> MemoryPool:
    blocks: dict[int, Block] = {}

    def acquire(size: int) -> int | None:
        try:
            block = Block(size)
        except (MemoryError, ValueError):  # the latter for a size that NumPy cannot even count
            return None
        blocks[block.address] = block
        return block.address

    return MemoryPool(acquire, lambda address, _: stream.keep_alive(blocks.pop(address)))
