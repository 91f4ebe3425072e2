import importlib.util
from pathlib import Path

import pytest
from pjrt_support import output_of, run_script

SCRIPT = """
    import pathlib, sys, tempfile, threading
    import mocks.cublaslt, mocks.driver
    with tempfile.TemporaryDirectory() as directory:
        mocks.driver.install(pathlib.Path(directory))
        mocks.cublaslt.install(pathlib.Path(directory))
        from braze.compiler.warm_up import open_warm_devices
        (device,) = open_warm_devices()
        for thread in threading.enumerate():
            if thread.name == "braze-warm-up":
                thread.join()
    print(*[kind.__name__ for kind in device._libraries._open])
    libdevice = sys.modules.get("braze.codegen.machines.libdevice")
    print("braze.compiler.pipeline" in sys.modules, bool(libdevice and libdevice._pruned_library.cache_info().currsize))
"""


@pytest.mark.skipif(not importlib.util.find_spec("nvmath"), reason="needs cuda-bindings and nvmath")
def test_the_back_end_is_warmed_only_while_the_cache_is_cold(tmp_path):
    environment = {
        "BRAZE_DEVICE": "cuda",
        "BRAZE_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    assert output_of(SCRIPT, **environment) == ["Matmul", "True True"]
    assert output_of(SCRIPT, **environment) == ["Matmul", "True False"]


def test_a_gpu_that_cannot_start_is_reported_once(tmp_path):
    script = "import sys, jax; sys.modules['cuda.bindings'] = None; jax.devices()"
    process = run_script(script, BRAZE_DEVICE="cuda", BRAZE_CACHE_DIR=str(tmp_path))
    assert process.returncode == 1 and "The GPU cannot be used" in process.stderr
    assert "braze-warm-up" not in process.stderr
