"""What users have given a name to in this process: kernels, emitters and persistent symbols."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from braze.errors import BrazeError, DeviceError, InvalidProgramError
from braze.runtime.executable.kernel import LoaderSpec, Symbol
from braze.runtime.target import Target

T = TypeVar("T")

PLATFORMS = ("cuda", "host", "sim")
BY_NAME = "registered_kernel"
"""The attribute by which a program calls a kernel that it does not hold."""


class Registry(Generic[T]):
    def __init__(self, what: str) -> None:
        self._what, self._lock = what, threading.Lock()
        self.entries: Mapping[str, Mapping[str, T]] = {}
        """The entries by name and platform. The mapping is replaced and never changed, so readers need no lock."""

    def add(self, name: str, platforms: Iterable[str], entry: T) -> None:
        """Registers for all platforms if none is given. A name needs no escaping, so that a program's bytes show it."""
        platforms = tuple(platforms) or PLATFORMS
        if not isinstance(name, str) or not re.fullmatch(r"[\w.$-]+", name, re.ASCII):
            raise BrazeError(f"The name of a registered {self._what} has letters, digits and _.$-, unlike {name!r}")
        with self._lock:
            known = self.entries.get(name, {})
            for platform in platforms:
                if platform not in PLATFORMS:
                    raise BrazeError(f"There is no platform {platform!r}: there are {', '.join(PLATFORMS)}")
                if platform in known:
                    raise BrazeError(f"The {self._what} {name} is registered for {platform} already")
            self.entries = {**self.entries, name: {**known, **dict.fromkeys(platforms, entry)}}

    def remove(self, name: str) -> None:
        with self._lock:
            if name not in self.entries:
                raise BrazeError(f"No {self._what} {name} is registered")
            self.entries = {other: entry for other, entry in self.entries.items() if other != name}

    def find(self, name: str, platform: str) -> T | None:
        return self.entries.get(name, {}).get(platform)


class EmitterEntry(NamedTuple):
    factory: Callable[[Any], Any]
    aliases: tuple[tuple[int, int], ...]


KERNELS: Registry[Callable[[Target], LoaderSpec]] = Registry("kernel")
EMITTERS: Registry[EmitterEntry] = Registry("emitter")
SYMBOLS: Registry[Symbol] = Registry("symbol")


def find_kernel(name: str, target: Target) -> LoaderSpec:
    if not (factory := KERNELS.find(name, target.device)):
        others = ", ".join(KERNELS.entries.get(name, ()))
        raise InvalidProgramError(
            f"No kernel {name} is registered for {target.device}" + f", only for {others}" * bool(others)
        )
    if not isinstance(loader := factory(target), LoaderSpec):
        raise InvalidProgramError(f"The factory of the kernel {name} returned {loader!r}, which is not a LoaderSpec")
    return loader


def symbol_of(loader: LoaderSpec, platform: str) -> Symbol:
    if not (symbol := loader.symbol or SYMBOLS.find(loader.entry, platform)):
        remedy = "give it to from_symbol(..., persistent=True) first"
        raise DeviceError(f"The program calls the symbol {loader.entry}, which this process lacks: {remedy}")
    return symbol


def anything_registered() -> bool:
    return bool(EMITTERS.entries or KERNELS.entries)


def may_be_named_in(source: bytes | str) -> bool:
    """Whether what is registered could change the code of this program, in text or in bytecode."""
    names = [*EMITTERS.entries, *([BY_NAME] if KERNELS.entries else [])]
    return any(name in source if isinstance(source, str) else name.encode() in source for name in names)
