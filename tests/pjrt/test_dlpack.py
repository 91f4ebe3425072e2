import importlib.util
from pathlib import Path

import pytest
from pjrt import dlpack_checks
from pjrt_support import run_script

ON_GPU = [pytest.param("cuda", library, marks=pytest.mark.gpu) for library in ("torch", "cupy")]


@pytest.mark.parametrize(("name", "library"), [("host", "numpy"), ("host", "torch"), *ON_GPU])
def test_arrays_are_exchanged(name, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    folder = str(Path(dlpack_checks.__file__).parent)
    script = f"import sys; sys.path.append({folder!r}); import dlpack_checks; dlpack_checks.run_all({library!r})"
    process = run_script(script, BRAZE_DEVICE=name)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.split() == [label for label in vars(dlpack_checks) if label.startswith("check_")]


PINNED = """
import jax, numpy as np

class Pinned:
    __dlpack__ = lambda self, stream: theirs.__dlpack__()
    __dlpack_device__ = lambda self: (3, 0)

memory = np.arange(80, dtype=np.float32)
for skipped, copy in (0, None), (0, True), (1, None):
    theirs = memory[-memory.ctypes.data // 4 % 4 + skipped :][:64]
    ours = jax.dlpack.from_dlpack(Pinned(), copy=copy)
    assert ours.sharding.memory_kind == "pinned_host"
    assert (ours.unsafe_buffer_pointer() == theirs.ctypes.data) == (not copy and not skipped)
    assert (jax.device_put(ours, jax.memory.Space.Device) + 1).tolist() == (theirs + 1).tolist()
"""


def test_an_import_of_pinned_memory_stays_on_the_host():
    process = run_script(PINNED, BRAZE_DEVICE="sim")
    assert process.returncode == 0, process.stderr
