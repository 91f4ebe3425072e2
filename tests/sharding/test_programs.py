from pathlib import Path

import pytest
from pjrt_support import run_script

CHECKS = Path(__file__).with_name("checks.py")


@pytest.mark.parametrize("kind", ["host", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sharded_programs_on_four_devices(kind):
    arguments = ["-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short", str(CHECKS)]
    process = run_script(f"import pytest; exit(pytest.main({arguments}))", BRAZE_DEVICE=kind, BRAZE_DEVICE_COUNT="4")
    assert process.returncode == 0, process.stdout[-10_000:] + process.stderr[-5000:]
