import ctypes.util
import os
import signal
import tempfile

import pytest

# Tests compare against the CPU backend of JAX. Those that go through the plugin choose their own platforms.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("BRAZE_VERIFY", "1")
# From 0.12 JAX makes large constants into arguments, which tests that call executables themselves would have to pass.
os.environ["JAX_EMBEDDED_CONSTANTS_MAX_BYTES"] = str(1 << 30)

# A shell that runs the tests in the background has them ignore Ctrl-C, and the processes that they start would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

_cache = tempfile.TemporaryDirectory(prefix="braze-tests-", ignore_cleanup_errors=True)
os.environ["BRAZE_CACHE_DIR"] = _cache.name
os.environ.pop("BRAZE_CACHE_MB", None)

HAS_GPU = ctypes.util.find_library("cuda") is not None and os.path.exists("/dev/nvidiactl")


def pytest_unconfigure():
    _cache.cleanup()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["host", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    from braze.devices import open_device

    return open_device(request.param)


@pytest.fixture(params=["wgmma", "mma.sync"])
def tensor_cores(request, gpu):
    """A GPU that compiles for one of the two kinds of matrix instruction."""
    from compiled_functions import Posing, without_warpgroups

    if request.param == "wgmma" and not gpu.target.has_warpgroup_products:
        pytest.skip("needs Hopper")
    return Posing(gpu, gpu.target if request.param == "wgmma" else without_warpgroups(gpu.target))


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """A GPU, real or simulated."""
    from braze.devices import open_device

    return open_device(request.param)
