"""`braze doctor`. It has to work in a broken installation, so each check imports what it examines."""

import importlib
import os
import platform
import sys
from collections.abc import Callable
from functools import partial

from rich.console import Console

from braze import __version__
from braze.errors import BrazeError
from braze.jax_compat import NEWEST_JAX, OLDEST_JAX

_PACKAGES = ("numpy", "scipy", "ml_dtypes", "llvmlite", "jax")
_NATIVE_PARTS = {"scipy": "scipy.linalg", "llvmlite": "llvmlite.binding"}
"""These packages load their shared libraries only with a submodule."""
_STYLES = {"ok": "green", "absent": "yellow", "FAILED": "bold red"}


class _Report:
    """Prints each row as soon as it is known, so that a check that hangs or crashes can be told."""

    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, soft_wrap=True)
        self.failures: list[str] = []

    def heading(self, text: str) -> None:
        self.console.print(text, style="bold")

    def row(self, status: str, name: str, detail: str) -> None:
        self.console.print(f"  {status:8}", style=_STYLES[status], end="")
        self.console.print(f"{name:15}" + detail.replace("\n", "\n" + " " * 25))
        if status == "FAILED":
            self.failures.append(name)

    def check(self, name: str, examine: Callable[[], str]) -> bool:
        try:
            self.row("ok", name, examine())
        except BrazeError as error:
            self.row("FAILED", name, str(error))
        return name not in self.failures


def run_doctor() -> bool:
    """Whether the chosen device has all that it needs, and ran a program."""
    report = _Report()
    report.heading(f"Braze {__version__}")
    report.row("ok", "Python", f"{platform.python_version()} ({sys.executable})")
    for name in _PACKAGES:
        report.check(name, partial(_package, name))
    if not report.failures:
        _check_cuda(report)
        report.heading("Device")
        if report.check("device", _device):
            report.check("test program", _test_program)
    if report.failures:
        report.heading(f"Braze cannot run until these are fixed: {', '.join(report.failures)}.")
    else:
        report.heading("Braze is ready. Run a JAX program on it with JAX_PLATFORMS=braze.")
    return not report.failures


def _package(name: str) -> str:
    try:
        importlib.import_module(_NATIVE_PARTS.get(name, name))
    except Exception as error:  # a damaged or mismatched package may raise anything
        raise BrazeError(f"{error}\nReinstall it with `pip install --force-reinstall {name}`.") from error
    version = sys.modules[name].__version__
    return f"{version} (Braze supports {OLDEST_JAX} to {NEWEST_JAX})" if name == "jax" else version


def _check_cuda(report: _Report) -> None:
    from braze.devices import default_device_name
    from braze.devices.cuda.diagnosis import diagnose

    needed = default_device_name() == "cuda"
    report.heading("CUDA" if needed else "CUDA, which only the cuda device needs")
    for finding in diagnose():
        if finding.usable:
            report.row("ok", finding.name, finding.detail)
        elif needed and finding.needed_for:
            report.row("absent", finding.name, f"{finding.detail}\nOnly {finding.needed_for} need it.")
        elif needed:
            report.row("FAILED", finding.name, finding.detail)
        else:  # the long list of places searched would bury the rest
            report.row("absent", finding.name, finding.detail.partition(" Tried:")[0])


def _device() -> str:
    from braze.cli.backend import describe
    from braze.devices import has_nvidia_driver, open_device

    if os.environ.get("BRAZE_DEVICE"):
        reason = "BRAZE_DEVICE names it"
    else:
        reason = f"there is {'an' if has_nvidia_driver() else 'no'} NVIDIA driver"
    return f"{describe(open_device())}, chosen because {reason}"


def _test_program() -> str:
    import jax
    import numpy as np

    from braze.cli.backend import jax_on_braze

    matrix = np.arange(256 * 256, dtype=np.float32).reshape(256, 256) % 7  # every result is exact, even in TF32
    with jax_on_braze():
        result = np.asarray(jax.jit(lambda x: (x @ x.T).max(axis=1))(matrix))
    if not np.array_equal(result, (matrix @ matrix.T).max(axis=1)):
        raise BrazeError("It gave a wrong result. This is a fault in Braze: please report it with this output.")
    return "compiled and run through JAX, with the right result"
