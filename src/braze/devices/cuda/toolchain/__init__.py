"""Finds and runs NVIDIA's command-line tools. It needs no GPU, and any thread may call it."""

from braze.devices.cuda.toolchain.assembler import AWAIT_PRODUCERS as AWAIT_PRODUCERS
from braze.devices.cuda.toolchain.assembler import (
    Assembly,
    accepted_ptx_version,
    assemble,
    fit_ptx,
    newest_ptx_version,
)
from braze.devices.cuda.toolchain.assembler import prepare_to_assemble as prepare_to_assemble
from braze.devices.cuda.toolchain.errors import (
    AssemblyError,
    BrokenToolError,
    BundleError,
    LinkError,
    PtxVersionError,
    RegisterAllocationError,
    RegisterSpillError,
    ToolchainError,
    ToolNotFoundError,
    ToolTimeoutError,
    UnknownArchitectureError,
)
from braze.devices.cuda.toolchain.linker import bundle, link
from braze.devices.cuda.toolchain.process import Tool
from braze.devices.cuda.toolchain.process import dotted as dotted
from braze.devices.cuda.toolchain.report import KernelReport
from braze.devices.cuda.toolchain.search import (
    find_fatbinary,
    find_libdevice,
    find_nvlink,
    find_ptxas,
    find_tool,
    tool_version,
)
from braze.devices.cuda.toolchain.search import installed_files as installed_files

__all__ = [
    "Assembly",
    "AssemblyError",
    "BrokenToolError",
    "BundleError",
    "KernelReport",
    "LinkError",
    "PtxVersionError",
    "RegisterAllocationError",
    "RegisterSpillError",
    "Tool",
    "ToolNotFoundError",
    "ToolTimeoutError",
    "ToolchainError",
    "UnknownArchitectureError",
    "accepted_ptx_version",
    "assemble",
    "bundle",
    "find_fatbinary",
    "find_libdevice",
    "find_nvlink",
    "find_ptxas",
    "find_tool",
    "fit_ptx",
    "link",
    "newest_ptx_version",
    "tool_version",
]
"""What `braze.toolkit.toolchain` offers."""
