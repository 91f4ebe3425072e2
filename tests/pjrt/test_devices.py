"""Several devices in one process."""

import pytest
from pjrt_support import output_of, run_script

COUNT = "import jax; print(jax.device_count())"


@pytest.mark.parametrize("kind", ["host", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_device_computes_on_its_own_arrays_and_copies_them_to_others(kind):
    script = """
        import jax, numpy as np
        devices, x = jax.devices(), np.arange(4.0)
        for device in devices[::-1]:
            x = jax.device_put(x, device) * 2
            print(x.device.id, x.tolist(), device.memory_stats()["bytes_in_use"] > 0)
    """
    assert output_of(script, BRAZE_DEVICE=kind, BRAZE_DEVICE_COUNT="3") == [
        "2 [0.0, 2.0, 4.0, 6.0] True",
        "1 [0.0, 4.0, 8.0, 12.0] True",
        "0 [0.0, 8.0, 16.0, 24.0] True",
    ]


@pytest.mark.parametrize(
    "setting", [{"JAX_NUM_CPU_DEVICES": "3"}, {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}]
)
def test_host_has_as_many_devices_as_were_asked_of_the_cpu(setting):
    assert output_of(COUNT, BRAZE_DEVICE="host", **setting) == ["3"]


@pytest.mark.parametrize("count", ["0", "many"])
def test_a_count_that_makes_no_sense_is_explained(count):
    assert "BRAZE_DEVICE_COUNT must be a whole number" in run_script(COUNT, BRAZE_DEVICE_COUNT=count).stderr
