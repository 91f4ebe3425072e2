"""The simulator's memory, which its native code and Python share."""

import contextlib
import ctypes
import mmap
from enum import IntEnum

from braze.devices.cpu.memory import Block
from braze.devices.sim.abi import MAX_FRAME_BYTES, Wait
from braze.errors import DeviceError
from braze.ir.sizes import round_up
from braze.native.records import record
from braze.runtime.target import SIMULATED_H100, WARP, Target

MAX_WAVE_BLOCKS = SIMULATED_H100.cores
STACKS_BYTES = 64 << 30
"""The addresses that are set aside for all stacks. Only the pages that are touched take memory."""
_MAP_NORESERVE = 0x4000  # in `mmap` from Python 3.13


class Fault(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2
    DIVISION = 3
    DEADLOCK = 4
    PRIVATE = 5
    COUNTER = 6
    MBARRIER = 7
    FENCE = 8
    PRODUCT = 9


LAUNCH_SHAPE = "wave_blocks cluster_blocks thread_count thread_bits stack_stride shared_stride region_count"
"""In a wave, a thread's number has its number in its block in the low `thread_bits`, and the block's slot above."""
Launch = record("Launch", f"state:pointer kernel:pointer waves {LAUNCH_SHAPE}")
"""The first words of a launch's step. A `Region` for the shared memory and for each buffer follows, then the
scalars.
"""
Region = record("Region", "start:pointer size writable_size")
Thread = record("Thread", "stack:pointer started site shuffles offered_even offered_odd terms:pointer awaited:pointer")
"""`site` is where it waits, or zero."""
Meeting = record("Meeting", "site arrived")
"""The threads of a warp, block, cluster or grid that wait for the rest."""
State = record(
    "State",
    "fault address size alignment limit "  # what went wrong
    "shuffled seed random mixed_span "
    f"kernel:pointer scalars:pointer regions:pointer {LAUNCH_SHAPE} first_block current unfinished "
    "ready:pointer ready_count "  # a stack of the threads that can run
    "threads:pointer meetings:pointer stacks:pointer fibers scheduler:pointer discarded:pointer",
)
"""`meetings` has one of each kind for each warp, which also serves the larger unit that starts with that warp.
`scheduler` is the stack on which the launch began."""


def stack_stride(frame_bytes: int, wave_blocks: int) -> int:
    """The bytes between stacks, with room for signal handlers. Odd pages and lines spread them over cache sets."""
    frame_bytes = MAX_FRAME_BYTES if wave_blocks == 1 else frame_bytes  # so that most kernels use the same pages
    return round_up(frame_bytes, 8 << 10) + (68 << 10) + 5 * 64


def shared_stride(shared_bytes: int) -> int:
    return round_up(shared_bytes, 32)


class Memory:
    def __init__(self, target: Target) -> None:
        most = MAX_WAVE_BLOCKS * target.max_group_items
        self.threads = (Thread * most)()
        self.meetings = (Meeting * (most // WARP * len(Wait)))()
        self._ready = (ctypes.c_int64 * most)()
        self._shared = Block(MAX_WAVE_BLOCKS * shared_stride(target.max_scratch_bytes) + 16)
        self.shared = self._shared.address + 16  # as aligned as is promised, and no more
        try:
            self._stacks = mmap.mmap(-1, STACKS_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            needs = f"{STACKS_BYTES >> 30} GiB of addresses, but little memory, for its stacks"
            raise DeviceError(f"The sim device needs {needs}: {error.strerror}. Check `ulimit -v`.") from None
        with contextlib.suppress(OSError):  # a kernel without huge pages refuses
            self._stacks.madvise(mmap.MADV_NOHUGEPAGE)
        stacks = ctypes.c_char.from_buffer(self._stacks)
        self.state = state = State(stacks=ctypes.addressof(stacks), ready=ctypes.addressof(self._ready))
        state.threads, state.meetings = ctypes.addressof(self.threads), ctypes.addressof(self.meetings)
