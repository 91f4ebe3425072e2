import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from braze.devices import has_nvidia_driver
from braze.devices.cuda.device import CudaDevice
from braze.errors import DeviceError

HERE = Path(__file__).parent
needs_bindings = pytest.mark.skipif(not importlib.util.find_spec("nvmath"), reason="needs cuda-bindings and nvmath")


def run_python(*arguments):
    command, environment = [sys.executable, *arguments], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True, timeout=600)


@needs_bindings
def test_the_device_on_mocks_of_the_driver_and_cublaslt():
    files = [*sorted(HERE.glob("test_cuda_*.py")), HERE / "checks_on_mock.py", HERE / "tuning_on_mock.py"]
    done = run_python("-m", "pytest", "-q", "-p", "mocks.plugin", "-p", "no:cacheprovider", "--tb=short", *files)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-20_000:] + done.stderr


def test_missing_bindings_are_explained():
    script = """if True:
        import sys
        sys.modules["cuda.bindings"] = None
        from braze.devices.cuda.device import CudaDevice
        from braze.devices.cuda.diagnosis import diagnose
        print([finding.name for finding in diagnose() if not finding.usable], "nvmath" in sys.modules)
        CudaDevice()
    """
    done = run_python("-c", script)
    lacking = ["cuda-bindings", "driver", "GPU", "cuBLASLt", "cuDNN", "cuFFT", "cuSOLVER", "NCCL", "peer access"]
    assert done.stdout.strip() == f"{lacking} False"
    assert "DeviceError: The package cuda-bindings" in done.stderr and 'pip install ".[cuda]"' in done.stderr


@needs_bindings
@pytest.mark.skipif(has_nvidia_driver(), reason="needs a machine without NVIDIA's driver")
def test_a_missing_driver_is_explained():
    with pytest.raises(DeviceError, match=r"driver cannot be loaded.*release 580"):
        CudaDevice()
