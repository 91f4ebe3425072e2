"""Keeps another library's memory alive while enqueued work reads it. Only the pool's is safe to free before that."""

from collections import deque
from contextlib import suppress

from braze.errors import DeviceError
from braze.runtime.device import Device, Fence

_in_use: deque[tuple[Fence, object]] = deque()


def keep_until_read(device: Device, owner: object) -> None:
    """Hold `owner` at least until the work enqueued so far has ended."""
    _in_use.append((device.fence(), owner))


def drop_finished() -> None:
    with suppress(IndexError, ValueError, DeviceError):  # another thread was quicker, or this one may not ask
        while _in_use and (oldest := _in_use[0])[0].reached():
            _in_use.remove(oldest)
