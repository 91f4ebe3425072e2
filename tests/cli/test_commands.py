import importlib.util
import re
from pathlib import Path

import pytest
from pjrt_support import run_script

from braze import __version__
from braze.cli.model import TEXT
from braze.runtime.cache.store import Store


def braze(*arguments, before="", **environment):
    """Run a command in a new process, after the code in `before`. JAX is not told to use Braze."""
    script = f"import sys\n{before}\nfrom braze.cli import app\napp({list(arguments)!r}, prog_name='braze')"
    return run_script(script, **{"JAX_PLATFORMS": "cpu", "BRAZE_DEVICE": "host", "FORCE_COLOR": None} | environment)


def without(*packages):
    """Code after which these cannot be imported."""
    return f"sys.modules.update(dict.fromkeys({packages!r}))"


def rows(process):
    """The doctor's status and first line of detail, by name."""
    found = re.findall(r"^  (ok|absent|FAILED) +(.{15})(.*)", process.stdout, re.MULTILINE)
    return {name.strip(): (status, detail) for status, name, detail in found}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(["--version"], f"braze {__version__}\n"), (["--help"], "doctor"), (["demo", "--help"], "steps")],
)
def test_help_and_version_import_nothing_heavy(arguments, text):
    process = braze(*arguments, before=without("jax", "jaxlib", "numpy", "llvmlite", "scipy"))
    assert (process.returncode, process.stderr) == (0, "")
    assert text in process.stdout


@pytest.mark.parametrize("device_name", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_demo_learns_and_names_its_device(device_name):
    process = braze("demo", "--steps", "2000", BRAZE_DEVICE=device_name)
    assert (process.returncode, process.stderr) == (0, "")
    assert f"on Braze, on {device_name} (" in process.stdout
    first, last = re.search(r"from (\S+) to (\S+) in 2000 steps", process.stdout).groups()
    assert float(last) < float(first) / 10
    assert TEXT in " ".join(process.stdout.split())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"BRAZE_DEVICE": "abacus"}, "There is no device 'abacus'"),
        ({"BRAZE_FUSE": "maybe"}, "BRAZE_FUSE must be 0 or 1"),
        ({"before": without("llvmlite")}, "Run `braze doctor`"),
        ({"before": "import jax; del jax._src.interpreters.mlir._platforms_with_donation"}, "It supports jax"),
    ],
)
def test_a_failure_is_one_line(setting, message):
    process = braze("demo", **setting)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert line.startswith("braze: ") and message in line


@pytest.mark.parametrize("device_name", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_finds_a_sound_installation(device_name):
    process = braze("doctor", BRAZE_DEVICE=device_name)
    assert (process.returncode, process.stderr) == (0, "")
    found = rows(process)
    for name in ("Python", "jax", "llvmlite", "ptxas", "libdevice", "device", "test program"):
        assert found[name][0] == "ok"
    assert found["device"][1].startswith(f"{device_name} (")
    if device_name == "cuda":
        assert [name for name, (status, _) in found.items() if status != "ok"] == []


def doctor_on_a_mock_gpu(directory, before):
    """The mock runs no generated kernel, so the test program is left out."""
    if not importlib.util.find_spec("nvmath"):
        pytest.skip("needs cuda-bindings and nvmath")
    mocks = f"""
import pathlib, types
sys.path.append({str(Path(__file__).parents[1])!r})
import mocks.cublaslt, mocks.driver, mocks.solvers
from braze.cli import doctor_command
from braze.devices.cuda.libraries.cudnn import plans as cudnn
for mock in mocks.driver, mocks.cublaslt, mocks.solvers:
    mock.install(pathlib.Path({str(directory)!r}))
doctor_command._test_program = str
{before}"""
    process = braze("doctor", before=mocks, BRAZE_DEVICE="cuda")
    assert (process.returncode, process.stderr) == (0, "")
    return process


MOCK_CUDNN = """
cudnn.frontend = lambda: types.SimpleNamespace(backend_version=lambda: 91902, __version__="1.27.0")
cudnn.Handle = cudnn.built = lambda *_: None
"""


def test_doctor_faults_a_cudnn_that_loads_but_cannot_plan(tmp_path):
    refusal = "def refuse(*_): raise cudnn.DeviceError('Two runtimes')\ncudnn.built = refuse"
    status, detail = rows(doctor_on_a_mock_gpu(tmp_path, MOCK_CUDNN + refusal))["cuDNN"]
    assert status != "ok" and detail.startswith("Two runtimes")


def test_doctor_gives_the_versions_of_the_libraries(tmp_path):
    found = rows(doctor_on_a_mock_gpu(tmp_path, MOCK_CUDNN))
    assert found["cuDNN"] == ("ok", "9.19.2, frontend 1.27.0")
    assert found["cuFFT"] == ("ok", f"12.1.3 ({tmp_path}/libcufft.so.12)")
    assert found["cuSOLVER"] == ("ok", f"12.0.4 ({tmp_path}/libcusolver.so.12)")


def test_doctor_passes_a_gpu_without_the_libraries_that_only_some_programs_need(tmp_path):
    process = doctor_on_a_mock_gpu(
        tmp_path, without("cudnn", "nvmath.bindings.cufft", "nvmath.bindings.cusolver", "nccl")
    )
    lacking = [name for name, (status, _) in rows(process).items() if status != "ok"]
    assert lacking == ["cuDNN", "cuFFT", "cuSOLVER", "NCCL"]
    assert process.stdout.count('pip install ".[cuda]"') == 4
    assert "Only Fourier transforms need it." in process.stdout


@pytest.mark.parametrize(("device_name", "status", "code"), [("host", "absent", 0), ("cuda", "FAILED", 1)])
def test_doctor_fails_for_missing_cuda_packages_only_if_they_are_needed(device_name, status, code):
    process = braze("doctor", before=without("cuda.bindings"), BRAZE_DEVICE=device_name)
    assert (process.returncode, process.stderr) == (code, "")
    assert rows(process)["cuda-bindings"][0] == status
    assert "[cuda]" in rows(process)["cuda-bindings"][1]


def test_doctor_works_without_the_packages_that_it_checks():
    process = braze("doctor", before=without("llvmlite", "jax"))
    assert (process.returncode, process.stderr) == (1, "")
    assert [name for name, (status, _) in rows(process).items() if status == "FAILED"] == ["llvmlite", "jax"]
    assert "pip install --force-reinstall llvmlite" in process.stdout


def test_cache_shows_and_clears(tmp_path):
    Store(tmp_path).write("0" * 40, "program", bytes(1 << 20))
    shown = braze("cache", BRAZE_CACHE_DIR=str(tmp_path)).stdout.split()
    assert " ".join(shown) == f"directory {tmp_path} programs 1 kernels 0 size 1.0 MB limit 1024 MB"
    assert braze("cache", "--clear", BRAZE_CACHE_DIR=str(tmp_path)).returncode == 0
    assert not list(tmp_path.iterdir())
