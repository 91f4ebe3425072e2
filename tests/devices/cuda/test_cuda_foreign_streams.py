import numpy as np
import pytest

from braze.devices.cuda.driver.api import cuda

pytestmark = pytest.mark.gpu


def test_another_stream_works_between_two_pieces_of_the_devices(rig):
    device, given = rig.device, np.arange(1 << 20, dtype=np.int32)
    first, second, found = rig.allocate(given.nbytes), rig.allocate(given.nbytes), np.zeros_like(given)
    other = int(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
    device.upload(first, given.ctypes.data, given.nbytes)
    device.sharing.precede(other)
    cuda.cuMemcpyDtoDAsync(second, first, given.nbytes, other)
    device.sharing.follow(other)
    device.download(found.ctypes.data, second, found.nbytes)
    np.testing.assert_array_equal(found, given)
