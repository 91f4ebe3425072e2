"""Joins cubins into one with `nvlink`, and images for several GPUs into a fatbin with `fatbinary`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from braze.devices.cuda.toolchain.errors import BundleError, LinkError, UnknownArchitectureError
from braze.devices.cuda.toolchain.process import OUTPUT, TIMEOUT_SECONDS, Tool, option_list, transform
from braze.devices.cuda.toolchain.search import chosen, find_fatbinary, find_nvlink


def link(
    cubins: Iterable[bytes],
    architecture: str,
    *,
    options: Sequence[str] = (),
    timeout: float = TIMEOUT_SECONDS,
    nvlink: Tool | str | Path | None = None,
) -> bytes:
    """One cubin from relocatable ones. Messages call them 0.cubin, 1.cubin and so on."""
    inputs = {f"{position}.cubin": cubin for position, cubin in enumerate(cubins)}
    if not inputs:
        raise LinkError("There are no cubins to link")
    for name, cubin in inputs.items():
        if not (isinstance(cubin, bytes) and cubin.startswith(b"\x7fELF")):
            raise LinkError(f"{name} is not the bytes of a cubin")
    arguments = [f"-arch={architecture}", *inputs, "-o", OUTPUT, *option_list(options)]
    return transform(chosen(nvlink, find_nvlink), inputs, arguments, timeout, LinkError)[0]


def bundle(
    images: Iterable[tuple[str, bytes | str]],
    *,
    compress: bool = True,
    options: Sequence[str] = (),
    timeout: float = TIMEOUT_SECONDS,
    fatbinary: Tool | str | Path | None = None,
) -> bytes:
    """A fatbin, from which the driver takes what suits its GPU. An image is an architecture and a cubin or PTX."""
    inputs: dict[str, bytes] = {}
    arguments = ["--64", "--link", "--compress-all" if compress else "--compress=false", f"--create={OUTPUT}"]
    for position, (architecture, code) in enumerate(images):
        if not re.fullmatch(r"sm_\d+[a-z]?", architecture):
            raise UnknownArchitectureError(f"An architecture has a name like sm_90, and not {architecture!r}")
        kind, name = ("ptx", f"{position}.ptx") if isinstance(code, str) else ("elf", f"{position}.cubin")
        inputs[name] = code.encode() if isinstance(code, str) else code
        arguments.append(f"--image3=kind={kind},sm={architecture.removeprefix('sm_')},file={name}")
    if not inputs:
        raise BundleError("There are no images to bundle")
    arguments += option_list(options)
    return transform(chosen(fatbinary, find_fatbinary), inputs, arguments, timeout, BundleError)[0]
