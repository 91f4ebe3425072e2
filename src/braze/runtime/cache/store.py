"""A directory of entries, bounded in size, that any number of processes share without a lock.

An entry is written under a temporary name and then renamed, so a reader sees all of it or none. Nothing is synced:
what a power cut damages is for the reader's checksum to find. No failure of the file system is an error.
"""

import hashlib
import os
import re
import stat
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from braze.errors import BrazeError
from braze.ir.sizes import ceil_div

DEFAULT_MEGABYTES = 1024
_BLOCK = 4096
_LEDGER = "ledger.braze"
"""Its length counts the blocks in use. Appending is atomic, so a writer learns the total without listing anything."""
_ENTRY = re.compile(r"[0-9a-f]{40}\.(?P<kind>[a-z]+)\.braze(?P<unfinished>\.\d+-\d+)?")
"""The directory may hold other people's files, which are never removed."""


@dataclass(frozen=True)
class Entry:
    path: str
    kind: str
    size: int
    used: int


def digest(*parts: str | bytes) -> str:
    """A key for an entry."""
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()[:40]


def _blocks(size: int) -> int:
    return max(ceil_div(size, _BLOCK), 1)


def _write_whole(path: str, data: bytes) -> None:
    temporary, unwritten = f"{path}.{os.getpid()}-{threading.get_ident()}", memoryview(data)
    try:
        file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while unwritten:
                unwritten = unwritten[os.write(file, unwritten) :]
        finally:
            os.close(file)
        os.replace(temporary, path)
    except BaseException:  # Ctrl-C too
        with suppress(OSError):
            os.unlink(temporary)
        raise


@dataclass(frozen=True)
class Store:
    directory: Path
    limit: int = DEFAULT_MEGABYTES << 20
    """The most bytes that it keeps. Zero turns it off."""

    @staticmethod
    def from_environment() -> "Store":
        megabytes = os.environ.get("BRAZE_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise BrazeError(f"BRAZE_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
        if not (directory := os.environ.get("BRAZE_CACHE_DIR")):
            base = os.environ.get("XDG_CACHE_HOME", "")
            directory = f"{base.rstrip('/') if base.startswith('/') else '~/.cache'}/braze"
        if not directory.startswith("/"):
            directory = os.path.abspath(os.path.expanduser(directory))
        return _store_at(directory, megabytes)

    def _path(self, key: str, kind: str) -> str:
        return f"{self.directory}/{key}.{kind}.braze"

    def read(self, key: str, kind: str) -> bytes | None:
        """Entries hold machine code, so one that another user could have written is not believed."""
        if not self.limit:
            return None
        path = self._path(key, kind)
        if not os.access(path, os.F_OK):  # a miss costs far less than by an exception
            return None
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                with suppress(OSError):
                    os.utime(file.fileno())
                return file.readall()
        return None

    def admits(self, size: int) -> bool:
        """One entry may not push out most others."""
        return _blocks(size) * _BLOCK <= self.limit // 4

    def write(self, key: str, kind: str, data: bytes) -> None:
        self.write_all([(key, kind, data)])

    def write_all(self, entries: Iterable[tuple[str, str, bytes]]) -> None:
        """Each system call makes a thread that is compiling hand over the GIL twice, so these are few."""
        admitted = [(self._path(key, kind), data) for key, kind, data in entries if self.admits(len(data))]
        with suppress(OSError):
            if admitted:
                self._reserve(sum(_blocks(len(data)) for _, data in admitted))
            for path, data in admitted:
                _write_whole(path, data)

    def _open_ledger(self) -> int:
        path, flags = self.directory / _LEDGER, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
        try:
            return os.open(path, flags)
        except FileNotFoundError:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            ledger = os.open(path, flags | os.O_CREAT, 0o600)
            os.write(ledger, bytes(sum(_blocks(entry.size) for entry in self.entries())))
            return ledger

    def _reserve(self, blocks: int) -> None:
        """Counted before they are written, so that a kill leaves the count too high rather than too low."""
        with open(self._open_ledger(), "ab", buffering=0) as ledger:
            ledger.write(bytes(blocks))
            counted = ledger.tell()
            if counted * _BLOCK > self.limit:
                kept = self._evict(self.limit // _BLOCK * 3 // 4 - blocks)
                meanwhile = max(os.fstat(ledger.fileno()).st_size - counted, 0)
                ledger.truncate(kept + blocks + meanwhile)

    def _evict(self, room: int) -> int:
        """Keep the most recently used entries that fit in `room` blocks. Returns the blocks that they take."""
        kept = total = 0
        for entry in sorted(self.entries(), key=lambda entry: -entry.used):
            total += _blocks(entry.size)
            if total <= room:
                kept = total
            else:
                with suppress(OSError):
                    os.unlink(entry.path)
        return kept

    def entries(self) -> list[Entry]:
        """They include what killed writers have left, whose kind is "unfinished"."""
        entries = []
        with suppress(OSError), os.scandir(self.directory) as files:
            for file in files:
                if found := _ENTRY.fullmatch(file.name):
                    with suppress(OSError):
                        status, kind = file.stat(), "unfinished" if found["unfinished"] else found["kind"]
                        entries.append(Entry(file.path, kind, status.st_size, status.st_mtime_ns))
        return entries

    def clear(self) -> None:
        self._evict(0)
        with suppress(OSError):
            os.unlink(self.directory / _LEDGER)

    @property
    def is_writable(self) -> bool:
        """Whether the directory takes new files, or could be made."""
        nearest = next(path for path in (self.directory, *self.directory.parents) if os.path.lexists(path))
        return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@lru_cache(8)
def _store_at(directory: str, megabytes: str) -> Store:
    """Every compilation asks for it, and a path remembers its text and its hash."""
    return Store(Path(os.path.normpath(directory)), int(megabytes) << 20)
