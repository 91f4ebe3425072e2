import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from runtime.moments import at_every_moment, ctrl_c

from braze.errors import DeviceError, OutOfMemoryError
from braze.runtime.memory.free_lists import free_lists
from braze.runtime.memory.pool import SPARE_BYTES, MemoryPool, block_size


class Memory:
    """Hands out addresses with nothing behind them, as a GPU's look to the host."""

    def __init__(self, size=1 << 60):
        self.size, self.held, self.addresses = size, {}, count(1 << 40, 1 << 40)

    def acquire(self, size):
        if sum(self.held.copy().values()) + size > self.size:
            return None
        address = next(self.addresses)
        self.held[address] = size
        return address

    def give_back(self, address, size):
        assert self.held.pop(address) == size

    def pool(self, capacity=None):
        return MemoryPool(self.acquire, self.give_back, capacity)


def test_blocks_are_aligned_and_waste_little():
    rng = random.Random(0)
    for size in [0, 1, 256, 257, 1 << 20, *(rng.randrange(1 << rng.randrange(1, 40)) for _ in range(5000))]:
        block = block_size(size)
        assert block % 256 == 0
        assert size <= block <= max(size + 256, size * 1.032)
        assert block_size(block) == block


def test_nothing_is_preallocated_and_the_last_block_freed_is_used_first():
    memory = Memory()
    pool = memory.pool()
    assert not memory.held
    first, second = pool.allocate(1000), pool.allocate(1000)
    addresses = [second.address, first.address]
    del first, second
    assert [lease.address for lease in (pool.allocate(1020), pool.allocate(1000))] == addresses
    assert len(memory.held) == 2


def test_statistics():
    pool = Memory().pool()
    empty, large = pool.allocate(0), pool.allocate(4096)
    del large, empty
    _held = pool.allocate(1)
    statistics = pool.statistics()
    assert (statistics.bytes_in_use, statistics.peak_bytes_in_use, statistics.bytes_reserved) == (256, 4352, 4352)
    assert (statistics.allocations, statistics.largest_allocation) == (3, 4096)
    pool.trim()
    assert pool.statistics().bytes_reserved == 256


def test_a_remembered_block_is_given_only_while_it_is_free_and_of_that_size():
    pool, lists = Memory().pool(), free_lists()
    size_class = pool.size_class(512)
    leases = [pool.allocate(512) for _ in range(50)]
    blocks = [lease.value for lease in leases]
    random.Random(0).shuffle(leases)
    leases.clear()
    assert not lists.take(pool.size_class(256), blocks[0])
    leases += [pool.allocate(512, block) for block in blocks[:40]]
    leases += [pool.allocate(512, blocks[0]) for _ in range(10)]
    taken = [lease.value for lease in leases]
    assert taken[:40] == blocks[:40] and set(taken[40:]) == set(blocks[40:])
    del leases[0]
    pool.trim()
    assert not lists.take(size_class, blocks[0])


@pytest.mark.parametrize("limited", ["device", "pool"])
def test_the_cache_is_trimmed_before_memory_runs_out(limited):
    pool = Memory(4096).pool() if limited == "device" else Memory().pool(capacity=4096)
    pool.allocate(3072)
    _held = pool.allocate(2048)
    with pytest.raises(OutOfMemoryError, match=r"3,000 bytes: 2,048 "):
        pool.allocate(3000)
    assert pool.statistics().bytes_reserved == 2048


def test_a_failing_device_reserves_nothing():
    def fail(size):
        raise DeviceError("lost")

    pool = MemoryPool(fail, Memory().give_back)
    with pytest.raises(DeviceError, match="lost"):
        pool.allocate(1)
    assert pool.statistics().bytes_reserved == 0


def test_the_cache_stays_bounded_and_keeps_the_sizes_in_use():
    memory = Memory()
    pool = memory.pool()
    recurring = set()
    for size in range(1 << 20, 1 << 30, 1 << 20):
        pool.allocate(size)
        recurring.add(pool.allocate(4096).address)
        assert sum(memory.held.values()) <= 2 * block_size(size) + SPARE_BYTES
    assert len(recurring) == 1


def test_ctrl_c_loses_no_block_while_the_pool_grows():
    def check():
        pool.trim()
        assert not memory.held and pool.statistics().bytes_reserved == 0

    memory = Memory()
    pool = memory.pool()
    at_every_moment(lambda: [pool.allocate(256).address for _ in range(2)], ctrl_c, check)


def test_threads_never_share_a_block():
    memory = Memory()
    pool, owners = memory.pool(), {}

    def churn(seed):
        rng = random.Random(seed)
        for _ in range(2000):
            lease = pool.allocate(rng.choice([256, 512]))
            assert owners.setdefault(lease.address, seed) == seed
            if rng.random() < 0.01:
                pool.trim()
            del owners[lease.address], lease

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    pool.trim()
    assert not memory.held
    assert pool.statistics().bytes_in_use == 0
