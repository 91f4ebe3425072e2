"""Leaves room for programs in a process whose address space is limited, as by `ulimit -v` or a batch scheduler."""

import ctypes
import os
import resource

_M_ARENA_MAX = -8
_ARENA_BYTES, _ARENAS_PER_CORE = 64 << 20, 8
_SHARE = 1 / 32


def limit_malloc_arenas() -> None:
    """Makes later threads share glibc's arenas, unless the user has chosen their number.

    Each new thread would reserve one, and JAX starts four threads for every core. On 16 cores that takes 4 GB.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    arenas = max(1, int(_SHARE * limit) // _ARENA_BYTES)
    if limit != resource.RLIM_INFINITY and not is_chosen and arenas < _ARENAS_PER_CORE * (os.cpu_count() or 1):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, arenas)
