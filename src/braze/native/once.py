"""A cache for things whose addresses are handed out."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

Maker = TypeVar("Maker", bound=Callable[..., Any])


def once(make: Maker) -> Maker:
    """Caches under a lock. Without one, two threads may each get a result, of which only one is kept alive."""
    made, lock = cache(make), threading.RLock()

    @wraps(make)
    def get(*arguments: Any) -> Any:
        with lock:
            return made(*arguments)

    return cast(Maker, get)
