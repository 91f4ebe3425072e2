"""What a simulated kernel and the simulator agree on.

A kernel is `void kernel(ptr state, ptr scalars, i32 block, i32 thread)`. It never sees a real address.
Its pointers name a region (the shared memory, or one buffer) and an offset in it, and each access asks the
simulator for the real one. So an overrun is caught even where it would land in another buffer.
"""

import ctypes
from enum import IntEnum

from braze.ir.types import BF16, F16, F32, I8, U8
from braze.native.builder import Function, Value
from braze.native.records import record
from braze.runtime.executable.kernel import MAX_CLUSTER_BLOCKS
from braze.runtime.libraries.matmul import FLOAT8

Preamble = record("Preamble", "frame_bytes cluster cooperative")
"""Lies just before a kernel's entry: a bound on its stack, and the launch that it was made for."""

READ = "braze_sim_read"
"""ptr (ptr state, i64 address, i64 size, i64 alignment)"""
WRITE = "braze_sim_write"
"""The name of the guard for stores and atomics, which is called as READ is."""
PRIVATE = "braze_sim_private"
"""void (ptr state, ptr array, i64 array_size, ptr address, i64 size, i64 alignment), for a thread's own stack."""
MEET = "braze_sim_meet"
"""void (ptr state, i64 site)"""
COUNT = "braze_sim_count"
"""void (ptr state, ptr counter), which thread 0 of each block calls before a grid barrier."""
SHUFFLE = "braze_sim_shuffle"
"""i32 (ptr state, i64 site, i32 word, i64 mask)"""
MMA = "braze_sim_mma"
"""void (ptr state, i64 site, i64 type, ptr words, ptr sums), with two words for each of two rows and one column."""
LOAD_MATRICES = "braze_sim_load_matrices"
"""void (ptr state, i64 site, ptr row, i64 transposed, ptr words)"""
DIVIDE = "braze_sim_divide"
"""void (ptr state, i1 undefined)"""
INIT_BARRIER = "braze_sim_init_barrier"
"""void (ptr state, ptr mbarrier, i64 arrivals)"""
ARRIVE = "braze_sim_arrive"
"""void (ptr state, ptr mbarrier, i64 arrivals, i64 bytes, i1 unfenced). A copy that ends gives negative bytes."""
AWAIT_PHASE = "braze_sim_await_phase"
"""void (ptr state, i64 site, ptr mbarrier, i32 parity)"""
START_PRODUCT = "braze_sim_start_product"
"""void (ptr state, i64 site, ptr queue, ptr product, ptr words), where the words are a left operand's registers."""
END_PRODUCTS = "braze_sim_end_products"
"""void (ptr state, i64 site, ptr queue, i64 pending)"""
SERVICES: tuple[str, ...] = (READ, WRITE, PRIVATE, MEET, COUNT, SHUFFLE, MMA, LOAD_MATRICES, DIVIDE)
SERVICES += (INIT_BARRIER, ARRIVE, AWAIT_PHASE, START_PRODUCT, END_PRODUCTS)

Product = record(
    "Product",
    """shared:pointer sums:pointer columns depth adds
    left left_type left_depth_is_minor left_panel_bytes right right_type right_depth_is_minor right_panel_bytes""",
)
"""A thread's share of a warpgroup's product. `left` and `right` are offsets in the shared memory."""
PRODUCT_TYPES = F16, BF16, F32, *FLOAT8, I8, U8
IN_REGISTERS = -1
MOST_QUEUED, _DEEPEST = 8, 256
MOST_WORDS = _DEEPEST // 2
Queue = record("Queue", "started ended")
"""Counts a thread's products. `QUEUED_BYTES` follow it, for those under way and two left rows of each."""
QUEUED_BYTES = MOST_QUEUED * (ctypes.sizeof(Product) + 2 * 4 * _DEEPEST)

MAX_FRAME_BYTES = 4 << 20
"""The stack that a kernel may use."""
POISON = 0xFF
"""NaN in every common float type, and -1 in every integer."""

# An address holds, from the lowest bit: its offset plus ORIGIN, READ_ONLY, its region plus one, and, if it
# lies in the shared memory of some block of the cluster, that block's rank plus one.
ORIGIN = 1 << 43
READ_ONLY = 1 << 44
REGION_SHIFT = 45
PEER_SHIFT = 59
REGION_MASK = (1 << PEER_SHIFT - REGION_SHIFT) - 1
SHARED_REGION = 0
FIRST_BUFFER_REGION = 1


class Wait(IntEnum):
    """The ways to wait for other threads, from the narrowest scope to the widest, and then for an mbarrier."""

    SHUFFLE = 0
    MMA = 1
    WARP_BARRIER = 2
    BARRIER = 3
    CLUSTER_BARRIER = 4
    GRID_BARRIER = 5
    MBARRIER = 6

    def site(self, ordinal: int) -> int:
        """Names one place in a kernel. Those of each kind are counted from one, so no site is zero."""
        return ordinal * len(Wait) + self


def region_start(region: int, written: bool) -> int:
    return (region + 1) << REGION_SHIFT | ORIGIN | (0 if written else READ_ONLY)


def locate(address: int) -> tuple[int, int]:
    """The region and the offset."""
    region = (address >> REGION_SHIFT) - 1
    is_peers = 0 < address >> PEER_SHIFT <= MAX_CLUSTER_BLOCKS and region & REGION_MASK == SHARED_REGION
    return SHARED_REGION if is_peers else region, (address & (READ_ONLY - 1)) - ORIGIN


SWIZZLE_PERIOD = 1024
"""`swizzled` repeats its pattern after so many bytes."""


def swizzled(f: Function, offset: Value) -> Value:
    """Where a byte of a panel lies: the number of each unit of 16 bytes is xored with that of its line, modulo 8."""
    return f.binary("xor", offset, f.binary("and", f.binary("lshr", offset, 3), 0x70))
