import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from braze.errors import BrazeError
from braze.runtime.cache.store import Store

LIMIT = 256 << 10


def key(number):
    return f"{number:040x}"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "new" / "cache", LIMIT)


def size(store):
    return sum(entry.size for entry in store.entries())


def test_it_is_private(store):
    store.write(key(1), "program", b"code")
    assert store.read(key(1), "program") == b"code"
    assert store.read(key(1), "kernel") is None
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [store.directory, *store.directory.iterdir()])


def test_an_entry_that_others_could_have_written_is_not_read(store, monkeypatch):
    store.write(key(1), "program", b"code")
    os.chmod(store.entries()[0].path, 0o666)
    assert store.read(key(1), "program") is None
    store.write(key(1), "program", b"code")
    assert store.read(key(1), "program") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert store.read(key(1), "program") is None


def test_an_interrupted_write_leaves_nothing(store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.write(key(1), "program", b"code")
    assert not store.entries()


def test_it_stays_within_its_limit_and_keeps_what_is_used(store):
    store.write(key(0), "program", b"favourite")
    for number in range(1, 100):
        store.write(key(number), "program", bytes(10_000))
        os.utime(store.directory / f"{key(number)}.program.braze", (number, number))
        assert store.read(key(0), "program") == b"favourite"
        assert size(store) <= LIMIT
    assert store.read(key(99), "program") and not store.read(key(1), "program")
    store.write(key(100), "program", bytes(LIMIT // 2))
    assert store.read(key(100), "program") is None


def test_a_lost_ledger_is_counted_again(store):
    for number in range(40):
        store.write(key(number), "program", bytes(20_000))
        (store.directory / "ledger.braze").unlink()
        assert size(store) <= LIMIT


def test_clearing_leaves_other_files(store):
    store.write(key(1), "program", b"code")
    (store.directory / f"{key(2)}.kernel.braze.12-34").write_bytes(b"half")
    (store.directory / "notes.txt").write_text("mine")
    store.clear()
    assert os.listdir(store.directory) == ["notes.txt"]


def test_a_directory_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    store.write(key(1), "program", b"code")
    store.clear()
    assert (store.read(key(1), "program"), store.entries(), store.is_writable) == (None, [], False)


def test_readers_see_whole_entries_while_other_writers_run_and_are_killed(store):
    script = f"""
import itertools, pathlib
from braze.runtime.cache.store import Store
store = Store(pathlib.Path({str(store.directory)!r}), {LIMIT})
for turn in itertools.count():
    store.write(f"{{turn % 20:040x}}", "program", bytes([turn % 251]) * 30_000)
    if turn == 20:
        print(flush=True)
"""

    def use(thread):
        for turn in range(100):
            store.write(key(turn % 20), "program", bytes([thread]) * 30_000)
            data = store.read(key((turn + thread) % 20), "program")
            assert data is None or data == data[:1] * 30_000

    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(use, range(3)))
        finally:
            writer.kill()
    for number in range(10):
        store.write(key(number), "kernel", bytes(30_000))
    assert size(store) <= LIMIT


def test_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("BRAZE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Store.from_environment() == Store(tmp_path / ".cache" / "braze", 1 << 30)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BRAZE_CACHE_MB", "0")
    assert Store.from_environment() == Store(tmp_path / "braze", 0)
    Store.from_environment().write(key(1), "program", b"")
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("BRAZE_CACHE_MB", "-1")
    with pytest.raises(BrazeError, match="BRAZE_CACHE_MB must be a whole number"):
        Store.from_environment()
