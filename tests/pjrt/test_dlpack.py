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
