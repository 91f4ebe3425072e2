import sys
from types import SimpleNamespace

import pytest

from braze import devices
from braze.devices.sim import state
from braze.errors import DeviceError
from braze.runtime.target import SIMULATED_H100


@pytest.fixture
def machine(monkeypatch):
    """Pretends that there is a driver, or none, and that the cuda device is the given module."""

    def pretend(driver, cuda_module=None):
        monkeypatch.delenv("BRAZE_DEVICE", raising=False)
        monkeypatch.setattr(devices, "has_nvidia_driver", lambda: driver)
        monkeypatch.setattr(devices, "_opened", {("host", 0): devices.open_device("host")})
        monkeypatch.setitem(sys.modules, "braze.devices.cuda.device", cuda_module)

    return pretend


def test_the_environment_chooses_and_each_device_is_opened_once(monkeypatch):
    monkeypatch.setenv("BRAZE_DEVICE", "sim")
    assert devices.open_device() is devices.open_device("sim")
    assert devices.open_device("host").target.device == "host"
    monkeypatch.setenv("BRAZE_DEVICE", "tpu")
    with pytest.raises(DeviceError, match="no device 'tpu'"):
        devices.open_device()


def test_the_default_follows_the_driver(machine):
    machine(driver=False)
    assert devices.open_device().target.device == "host"
    machine(driver=True, cuda_module=SimpleNamespace(CudaDevice=lambda: "the GPU"))
    assert devices.open_device() == "the GPU"


def test_an_unusable_gpu_is_an_error_with_its_cause(machine):
    def fail():
        raise DeviceError("the driver is too old")

    machine(driver=True, cuda_module=SimpleNamespace(CudaDevice=fail))
    with pytest.raises(DeviceError, match=r"the driver is too old\nSet BRAZE_DEVICE=host"):
        devices.open_device()
    machine(driver=True)
    with pytest.raises(DeviceError, match=r"braze\[cuda\]"):
        devices.open_device()


def test_a_limit_on_addresses_that_the_simulator_passes_is_named(monkeypatch):
    monkeypatch.setattr(state, "STACKS_BYTES", 1 << 60)
    with pytest.raises(DeviceError, match=r"GiB of addresses.*ulimit -v"):
        state.Memory(SIMULATED_H100)
