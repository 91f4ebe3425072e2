"""How the plugin describes a device: in the words of JAX's own backends, which libraries and checkpoints rely on."""

import ctypes

from braze import __version__
from braze.pjrt.abi import INT64, STRING, NamedList
from braze.pjrt.memory import Storage
from braze.runtime.target import Target

_CUDA_VERSION = 13000
"""13.0, the oldest that Braze runs on."""


def platform_version(target: Target) -> str:
    """Libraries tell NVIDIA's GPUs from others by the last line."""
    return f"Braze {__version__} on {target.device}" + f"\ncuda {_CUDA_VERSION}" * target.is_gpu


def device_name(target: Target, id: int) -> str:
    """What `str` gives. Orbax saves it, and restores an array to the device of that name."""
    return f"{'cuda' if target.is_gpu else 'cpu'}:{id}"


def device_attributes(target: Target, storage: Storage) -> tuple[int, int]:
    """The address and length of an array of `PJRT_NamedValue`. Each becomes an attribute of the device in Python."""

    def named(name: str, value: str | int) -> ctypes.Structure:
        content = (STRING, *storage.string(value.encode())) if isinstance(value, str) else (INT64, value, 1)
        return NamedList(ctypes.sizeof(NamedList), None, *storage.string(name.encode()), *content)

    attributes: dict[str, str | int] = {
        "compute_capability": f"{target.capability // 10}.{target.capability % 10}",
        "core_count": target.cores,
        "device_vendor": "NVIDIA Corporation",
        "shared_memory_per_block_optin": target.max_scratch_bytes,
    }
    return storage.array([named(*item) for item in attributes.items()], NamedList) if target.is_gpu else (0, 0)
