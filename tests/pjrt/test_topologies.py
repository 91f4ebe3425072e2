"""Compiling for devices that are only described."""

import pytest
from pjrt_support import output_of, run_script

START = """
    import jax, jax.numpy as jnp, numpy as np
    from jax.experimental import topologies
    from jax.experimental.serialize_executable import deserialize_and_load, serialize
    from jax.sharding import NamedSharding, PartitionSpec as P

    def compiled_for(devices, size=8):
        rows = NamedSharding(jax.sharding.Mesh(devices, "rows"), P("rows"))
        shape = jax.ShapeDtypeStruct((size, 16), np.float32, sharding=rows)
        return jax.jit(lambda x: x - jnp.mean(x, axis=0)).lower(shape).compile()
"""


@pytest.mark.parametrize(("device", "platform", "count"), [("host", "braze", 2), ("sim", "gpu", 1)])
def test_a_program_for_a_topology_loads_on_real_devices(device, platform, count):
    script = f"""{START}
    described = topologies.get_topology_desc(platform="{platform}", topology="1x1x{count}").devices
    x = np.arange(128, dtype=np.float32).reshape(8, 16)
    loaded = deserialize_and_load(*serialize(compiled_for(described)))
    result = loaded(jax.device_put(x, loaded.input_shardings[0][0]))
    np.testing.assert_array_equal(result, x - x.mean(0))
    print(len(described), described[0].client.runtime_type, result.devices() == set(jax.devices()))
    """
    lines = output_of(script, BRAZE_DEVICE=device, BRAZE_DEVICE_COUNT=str(count))
    assert lines == [f"{count} compile_only_runtime True"]


def test_gpus_on_several_hosts_are_compiled_for_on_a_machine_with_none():
    script = f"""{START}
    devices = topologies.get_topology_desc(platform="braze", target_config="sm_80", topology="1x2x4").devices
    print(devices[0].platform, devices[0].compute_capability, *(device.process_index for device in devices))
    compiled = compiled_for(devices, 1024)
    print(compiled.memory_analysis().argument_size_in_bytes, "all_reduce" in compiled.as_text())
    try:
        deserialize_and_load(*serialize(compiled_for(devices[:1])))
    except RuntimeError as error:
        print(error)
    """
    described, analysed, refused = output_of(script, BRAZE_DEVICE="host")
    assert (described, analysed) == ("gpu 8.0 0 0 0 0 1 1 1 1", f"{128 * 16 * 4} True")
    assert "compiled for cuda, not for host" in refused


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("describe(topology='2x4')", "slices x hosts x devices"),
        ("describe(target_config='sm_1')", "There is no target"),
        ("jax.jit(lambda: 1, out_shardings=jax.sharding.SingleDeviceSharding(describe().devices[0]))()", "described"),
    ],
)
def test_mistakes(use, message):
    script = f"""{START}
    describe = lambda **settings: topologies.get_topology_desc(platform="braze", **settings)
    {use}
    """
    process = run_script(script, BRAZE_DEVICE="host")
    assert process.returncode == 1 and message in process.stderr
