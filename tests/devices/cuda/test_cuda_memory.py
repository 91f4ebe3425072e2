from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices.cuda.programs import Rig, Sketch, mix

from braze.devices.cuda.diagnosis import diagnose
from braze.devices.cuda.driver import transfers
from braze.errors import OutOfMemoryError

pytestmark = pytest.mark.gpu


def test_everything_that_the_device_needs_is_found(rig):
    findings = {finding.name: finding for finding in diagnose()}
    assert [finding for finding in findings.values() if not finding.usable and not finding.needed_for] == []
    assert rig.device.description in findings["GPU"].detail
    assert "libcuda.so" in findings["driver"].detail
    assert rig.target.capability >= 75 and rig.target.max_scratch_bytes >= 64 * 1024


WRAPS_EVERY_RING = transfers.COPYING_THREADS * (transfers.CHUNKS + 1) * transfers.CHUNK_BYTES + 12_345


@pytest.mark.parametrize("size", [0, 1, 4, 70_001, 3 << 20, (4 << 20) + 1, 7_000_003, WRAPS_EVERY_RING])
def test_round_trip(rig, size):
    data, address, other = rig.noise(size), rig.allocate(size), rig.allocate(size)
    source = data.copy()
    rig.write(address, source)
    source[:] = 0
    rig.device.copy(other, address, size)
    assert address % 256 == 0
    assert np.array_equal(rig.read(other, size), data)


def test_uploads_that_wrap_the_ring_keep_their_data(rig):
    size = transfers.CHUNK_BYTES // 3 + 1
    addresses = [rig.allocate(size) for _ in range(3 * transfers.CHUNKS + 2)]
    for value, address in enumerate(addresses):
        rig.write(address, np.full(size, value, np.uint8))
    for value, address in enumerate(addresses):
        assert (rig.read(address, size) == value).all()


def test_fence(rig):
    rig.write(rig.allocate(1 << 20), rig.noise(1 << 20))
    earlier, later = rig.device.fence(), rig.device.fence()
    later.wait()
    assert earlier.reached() and later.reached()


def test_out_of_memory_is_survived(rig):
    pool = rig.device.pool
    pool.trim()
    with pytest.raises(OutOfMemoryError, match="bytes"):
        pool.allocate(2 * pool.capacity)
    assert rig.device._acquire(2 * pool.capacity) is None, "the driver's own refusal"
    address, data = rig.allocate(1000), rig.noise(1000)
    rig.write(address, data)
    assert np.array_equal(rig.read(address, 1000), data)


def test_trimming_waits_for_enqueued_work(rig):
    data, result = rig.noise(1 << 20), rig.allocate(1 << 20)
    scratch = rig.device.pool.allocate(data.size)
    rig.write(scratch.address, data)
    rig.device.copy(result, scratch.address, data.size)
    del scratch
    rig.device.pool.trim()
    assert np.array_equal(rig.read(result, data.size), data)


def test_threads_share_the_device_and_a_program(rig):
    sketch = Sketch([512], [512])
    [x], [y], t = sketch.parameters, sketch.results, sketch.temporary(512)
    thunks = [mix(x, x, t), mix(t, x, t), mix(t, t, y)]
    shared = rig.device.load(sketch.executable(rig.target, thunks))

    def work(seed):
        own = Rig(rig.device)
        own.random = np.random.default_rng(seed)
        own.check(sketch, thunks[: 1 + seed % 3])
        for _ in range(10):
            own.expect(own.start(shared, own.addresses(shared.executable)))
        own.close()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
