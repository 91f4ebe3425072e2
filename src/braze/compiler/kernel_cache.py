"""Keeps compiled kernels, under the text of their tile IR, from one compilation and one process to the next."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import TypeVar

from braze.compiler.keys import target_key
from braze.runtime.cache.store import Store, digest
from braze.runtime.executable.file_format import DamagedError, deserialise, serialise
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.target import Target

T = TypeVar("T")

MEMO_KERNELS = 4096
recent_digest = lru_cache(64)(digest)
"""For texts that recur at every new shape: the options, and a generic kernel."""


def load_entry(store: Store, key: str, kind: str, expected: type[T]) -> T | None:
    """A damaged entry is as good as none, and is then written again."""
    if data := store.read(key, kind):
        with suppress(DamagedError):
            return deserialise(data, expected)
    return None


class Kernels:
    """Caches kernels in memory, and behind that on disk, where those compiled together refer to one image."""

    def __init__(self, store: Store, target: Target) -> None:
        self._store, self._target_key = store, target_key(target)
        self._lock = threading.RLock()
        self._memo: OrderedDict[str, LoaderSpec] = OrderedDict()
        self._last_image: tuple[bytes, bytes | None] = b"", None

    def find(self, text: str) -> LoaderSpec | None:
        key = recent_digest(self._target_key, text)
        if loader := self._memo.get(key) or self._read(key):
            self._remember(key, loader)
        return loader

    def keep(self, texts: Sequence[str], loaders: Sequence[LoaderSpec]) -> None:
        image_keys = {image: digest(image) for image in {loader.image for loader in loaders}}
        entries = [(key, "image", serialise(image)) for image, key in image_keys.items()]
        for text, loader in zip(texts, loaders):
            key = digest(self._target_key, text)
            self._remember(key, loader)
            entries.append((key, "kernel", serialise(replace(loader, image=image_keys[loader.image].encode()))))
        self._store.write_all(entries)

    def _read(self, key: str) -> LoaderSpec | None:
        if not (loader := load_entry(self._store, key, "kernel", LoaderSpec)):
            return None
        image_key, image = self._last_image  # neighbours in a program were often compiled together
        if not image or image_key != loader.image:
            image = load_entry(self._store, loader.image.decode(), "image", bytes)
            self._last_image = loader.image, image
        return replace(loader, image=image) if image else None

    def _remember(self, key: str, loader: LoaderSpec) -> None:
        with self._lock:
            self._memo[key] = loader
            self._memo.move_to_end(key)
            if len(self._memo) > MEMO_KERNELS:
                self._memo.popitem(last=False)


kernels_for = cache(Kernels)
