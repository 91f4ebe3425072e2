"""Fits a saved executable to this machine, or says why it cannot run here."""

import os
import re
from dataclasses import replace

from braze.devices import has_nvidia_driver, open_device
from braze.errors import DeviceError
from braze.runtime.device import Device
from braze.runtime.executable.executable import Executable, Saved
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.executable.thunks import LibraryThunk, leaves
from braze.runtime.libraries.attention import Sdpa, unsupported_on
from braze.runtime.target import Target

_PTX_TARGET = re.compile(rb"^\.target sm_(\d+)([a-z]?)", re.MULTILINE)
"""A letter marks instructions that later GPUs need not have."""


def device_for(executable: Executable) -> Device:
    target, chosen = executable.target, os.environ.get("BRAZE_DEVICE")
    made_for = f"{executable.name} was compiled for {target.device} ({target.architecture})"
    if chosen and chosen != target.device:
        raise DeviceError(f"{made_for}, but BRAZE_DEVICE is {chosen}")
    if target.device == "cuda" and not chosen and not has_nvidia_driver():
        raise DeviceError(f"{made_for}, and this machine has no NVIDIA driver. Compile it for the target host.")
    return open_device(target.device)


def fitted(saved: Saved, here: Target) -> Executable:
    executable = saved.executable
    if here.device == "host":
        _check_processor(saved)
        return replace(executable, target=replace(executable.target, architecture=here.architecture))
    if executable.target.capability == here.capability:
        return executable
    for thunk in leaves(executable.thunks):
        if isinstance(thunk, LibraryThunk) and isinstance(thunk.call, Sdpa) and thunk.call.is_backward:
            widths = {part.role: part.tensor.shape[3] for part in thunk.call.parts}
            if lack := unsupported_on(here.capability, widths["query"], widths["value"], "d_bias" in widths):
                raise _misfit(executable, here, f"its attention needs {lack}, which cuDNN lacks here")
    return replace(executable, kernels=tuple(_fitted_kernel(each, executable, here) for each in executable.kernels))


def processor_features() -> tuple[str, ...]:
    """The features of this machine's processor."""
    import llvmlite.binding as llvm

    return tuple(sorted(name for name, present in llvm.get_host_cpu_features().items() if present))


def _check_processor(saved: Saved) -> None:
    if missing := sorted(set(saved.processor_features).difference(processor_features())):
        listed = ", ".join(missing[:4]) + " and more" * (len(missing) > 4)
        raise DeviceError(
            f"{saved.executable.name} was compiled for the processor {saved.executable.target.architecture}, and this "
            f"one lacks {listed}. Compile it here, or for a more general target."
        )


def _fitted_kernel(kernel: LoaderSpec, executable: Executable, here: Target) -> LoaderSpec:
    """A cubin runs on the later GPUs of its own generation. The driver compiles PTX for any GPU from its target on."""
    if kernel.format != "cubin":
        return kernel
    built, found = executable.target.capability, _PTX_TARGET.search(kernel.ptx)
    is_specific = bool(found and found[2])
    if built // 10 == here.capability // 10 and built <= here.capability and not is_specific:
        return kernel
    if not found:
        cause = f"its kernel {kernel.entry} has no PTX"
    elif is_specific:
        cause = f"its kernel {kernel.entry} uses instructions that only {executable.target.architecture} has"
    elif int(found[1]) > here.capability:
        cause = "that is a later GPU"
    else:
        return replace(kernel, format="ptx", image=kernel.ptx)
    raise _misfit(executable, here, cause)


def _misfit(executable: Executable, here: Target, cause: str) -> DeviceError:
    return DeviceError(
        f"{executable.name} was compiled for {executable.target.architecture}, and cannot run on this "
        f"{here.architecture}: {cause}. Compile it for {here.architecture}."
    )
