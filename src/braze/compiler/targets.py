"""Machines by name, to compile for without having them."""

import platform
from dataclasses import replace

from braze.devices import open_device
from braze.devices.host.target import host_target
from braze.errors import BrazeError
from braze.runtime.target import H100, SIMULATED_H100, Target
from braze.standalone.portability import processor_features


def _gpu(capability: int, cores: int, core_items: int, scratch_kilobytes: int) -> Target:
    return Target(
        "cuda", f"sm_{capability}", cores, max_core_items=core_items, max_scratch_bytes=scratch_kilobytes << 10
    )


_GPUS = {
    target.architecture: target
    for target in (
        _gpu(75, 40, 1024, 64),  # T4
        _gpu(80, 108, 2048, 163),  # A100
        _gpu(86, 72, 1536, 99),  # A10
        _gpu(89, 58, 1536, 99),  # L4
        H100,
        _gpu(100, 148, 2048, 227),  # B200
        _gpu(120, 170, 1536, 99),  # RTX 5090
    )
}
_PROCESSORS = {
    "x86-64": (16, ("sse2",)),
    "x86-64-v3": (32, ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt")),
}
"""The bytes of a vector, and the features that tell whether a processor is of this level."""


def resolve_target(target: str | Target | None) -> Target:
    """None is this machine's device. A name may end in a count of cores, as in "sm_90:114"."""
    if isinstance(target, Target):
        return target
    name, colon, cores = (target or "").partition(":")
    if colon and not (cores.isdecimal() and int(cores)):
        raise BrazeError(f"The target {target!r} must have a number of cores after its colon")
    found = _named(name)
    return replace(found, cores=int(cores)) if colon else found


def _named(name: str) -> Target:
    if name in ("", "cuda"):
        return open_device(name or None).target
    if name in _PROCESSORS:
        if platform.machine() != "x86_64":
            raise BrazeError(f"Only an x86-64 machine compiles for {name}")
        return replace(host_target(), architecture=name, vector_bytes=_PROCESSORS[name][0])
    known = {**_GPUS, "host": host_target(), "sim": SIMULATED_H100}
    if name not in known:
        raise BrazeError(f"There is no target {name!r}: it may be {', '.join(['cuda', *known, *_PROCESSORS])}")
    return known[name]


def needed_features(target: Target) -> tuple[str, ...]:
    """What code for `target` needs of a processor."""
    if target.is_gpu:
        return ()
    return _PROCESSORS[target.architecture][1] if target.architecture in _PROCESSORS else processor_features()
