"""`braze cache`."""

import typer

from braze.errors import BrazeError
from braze.runtime.cache.store import Store


def run_cache(clear: bool) -> None:
    store = Store.from_environment()
    if clear:
        store.clear()
        if store.entries() and not store.is_writable:
            raise BrazeError(f"{store.directory} cannot be cleared, because it is not writable")
    entries = store.entries()
    state = "" if store.is_writable else " (not writable: nothing new is kept)"
    rows = {
        "directory": f"{store.directory}{state}",
        "programs": sum(entry.kind == "program" for entry in entries),
        "kernels": sum(entry.kind == "kernel" for entry in entries),
        "size": f"{sum(entry.size for entry in entries) / (1 << 20):.1f} MB",
        "limit": f"{store.limit >> 20} MB" if store.limit else "0 MB (the cache is off)",
    }
    for name, value in rows.items():
        typer.echo(f"{name:11}{value}")
