"""What the code for a target depends on, beyond the program."""

from functools import cache

import llvmlite.binding as llvm

from braze.devices.cuda import toolchain
from braze.runtime.cache.keys import build_key, stamp
from braze.runtime.cache.store import digest
from braze.runtime.target import Target


@cache
def target_key(target: Target) -> str:
    """A digest of this build, of `target` and of the tools that it would find. It runs none of them."""
    if target.device == "cuda":
        tools = repr([stamp(path) for path in toolchain.installed_files()])
    else:
        tools = f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"
    return digest(build_key(), repr(target), tools)
