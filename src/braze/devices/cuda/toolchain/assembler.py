"""From PTX to a cubin, through `ptxas`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from braze.devices.cuda.toolchain.errors import AssemblyError, BrokenToolError, RegisterSpillError, ToolchainError
from braze.devices.cuda.toolchain.prestarted_tools import run_ahead, stand_by
from braze.devices.cuda.toolchain.process import (
    OUTPUT,
    PROBE_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    Tool,
    option_list,
    time_limit,
    transform,
)
from braze.devices.cuda.toolchain.report import KernelReport, parse_report
from braze.devices.cuda.toolchain.search import chosen, find_ptxas
from braze.errors import InvalidProgramError
from braze.runtime.executable.images import check_cubin

AWAIT_PRODUCERS = "griddepcontrol.wait;"
"""Kernels release their dependents only by ending. Released sooner, those crowd out the kernel that runs."""

_FIRST_RELEASES = {(8, 0): (12, 0), (8, 1): (12, 1), (9, 0): (13, 0)}
"""The first release of `ptxas` that reads each of some versions of PTX."""
_HOPPER_ONLY = ("wgmma.", "setmaxnreg.", "tensormap.replace")
"""The instructions that sm_90a has and sm_90 lacks."""
_VERSION = re.compile(r"^[ \t]*\.version\s+(\d+)\.(\d+)", re.MULTILINE)
_TARGET = re.compile(r"^[ \t]*\.target\s+(sm_\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    kernels: dict[str, KernelReport]
    log: str
    architecture: str
    """The one that was asked for, with the suffix "a" if the PTX needed that."""


def _run_ptxas(ptxas: Tool, ptx: str, options: Sequence[str], timeout: float) -> tuple[bytes, str]:
    arguments = ["kernels.ptx", "-o", OUTPUT, *options]
    return transform(ptxas, {"kernels.ptx": ptx.encode()}, arguments, timeout, AssemblyError)


def _piped_command(ptxas: Tool, architecture: str, options: Sequence[str]) -> list[str]:
    return [str(ptxas.path), "/dev/stdin", "-o", "/dev/stdout", f"-arch={architecture}", *options]


def _is_whole(cubin: bytes) -> bool:
    try:
        check_cubin(cubin)
    except InvalidProgramError:
        return False
    return True


def _is_complete(ptx: str, cubin: bytes, log: str) -> bool:
    """Whether `ptxas` has no more to say. A kernel's report ends with its time, if it calls no function."""
    if not (log.endswith("\n") and _is_whole(cubin)):
        return False
    return log.count("Compile time") == ptx.count(".entry") and ".func" not in ptx


def prepare_to_assemble(architecture: str) -> None:
    """Start `ptxas`, for a call of `assemble` that will soon come with a function and no options."""
    with suppress(ToolchainError):
        stand_by(_piped_command(find_ptxas(), architecture, ["-v"]))


def assemble(
    ptx: str | Callable[[], str],
    architecture: str,
    *,
    optimise: bool = True,
    relocatable: bool = False,
    options: Sequence[str] = (),
    cancel_on_spill: bool = False,
    tolerated_spill: int = 0,
    timeout: float = TIMEOUT_SECONDS,
    ptxas: Tool | str | Path | None = None,
) -> Assembly:
    """Machine code for `architecture`, such as "sm_90". `options` go to `ptxas` after Braze's own.

    Only a `relocatable` cubin may refer to the functions of others, or lend them its own. With `cancel_on_spill`,
    a kernel whose threads each spill more than `tolerated_spill` bytes raises `RegisterSpillError`.

    A function that makes the PTX is called while `ptxas` starts. That PTX is piped, so it cannot be embedded for a
    debugger.
    """
    tool, piped = chosen(ptxas, find_ptxas), None
    options = ["-v", *["-O0"] * (not optimise), *["-c"] * relocatable, *option_list(options)]
    if callable(ptx):
        make_ptx = cache(ptx)
        command = _piped_command(tool, architecture, options)
        with time_limit(tool.path):
            piped = run_ahead(command, make_ptx, lambda *written: _is_complete(make_ptx(), *written), timeout)
        ptx = make_ptx()
    if (target := _TARGET.search(ptx)) and target[1] == f"{architecture}a":
        architecture = target[1]
    # A piped run that failed is repeated with files, which says why, unless the pipes or the architecture were why.
    cubin, log = piped or _run_ptxas(tool, ptx, [f"-arch={architecture}", *options], timeout)
    if not _is_whole(cubin):
        raise BrokenToolError(f"{tool.path} reported success, but what it wrote is not a whole cubin")
    kernels = parse_report(log)
    spilling = {name: report for name, report in kernels.items() if report.spill_stores > tolerated_spill}
    if cancel_on_spill and spilling:
        raise RegisterSpillError(spilling)
    return Assembly(cubin, kernels, log, architecture)


@cache
def newest_ptx_version(ptxas: Tool | str | Path | None = None) -> tuple[int, int]:
    """The newest PTX that `ptxas` accepts, which it names when it refuses a newer one."""
    ptxas = chosen(ptxas, find_ptxas)
    try:
        _run_ptxas(ptxas, ".version 99.9\n", [], PROBE_TIMEOUT_SECONDS)
    except AssemblyError as refusal:
        if found := re.search(r"current version is '(\d+)\.(\d+)'", str(refusal)):
            return int(found[1]), int(found[2])
    raise BrokenToolError(f"{ptxas.path} does not say which versions of PTX it accepts")


def accepted_ptx_version(wanted: tuple[int, int], ptxas: Tool | str | Path | None = None) -> tuple[int, int]:
    """`wanted`, or the newest that `ptxas` accepts if that is older. It is asked only if its release does not tell."""
    tool = chosen(ptxas, find_ptxas)
    is_sure = any(wanted <= known and tool.version >= release for known, release in _FIRST_RELEASES.items())
    return wanted if is_sure else min(wanted, newest_ptx_version(tool))


def fit_ptx(ptx: str, ptxas: Tool | str | Path | None = None) -> str:
    """`ptx` with a `.version` that `ptxas` accepts, and with sm_90a for its `.target` exactly if it needs that.

    No other GPU can run PTX for sm_90a, whereas every later one can run that for sm_90.
    """
    if found := _VERSION.search(ptx):
        major, minor = accepted_ptx_version((int(found[1]), int(found[2])), ptxas)
        ptx = _VERSION.sub(f".version {major}.{minor}", ptx, count=1)
    if (found := _TARGET.search(ptx)) and found[1] in ("sm_90", "sm_90a"):
        suffix = "a" * any(instruction in ptx for instruction in _HOPPER_ONLY)
        ptx = _TARGET.sub(f".target sm_90{suffix}", ptx, count=1)
    return ptx
