"""Classes with one object for each value. Comparing and hashing those runs no Python, and compilers do little else."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

_lock = threading.RLock()  # a finaliser or a signal handler may come in while it is held
_FEWEST_SWEPT = 1 << 12
_MOST_KEPT = 1024
_memos: list[Any] = []
_of_this_program: ContextVar[dict[Any, Any]] = ContextVar("memos")

Function = TypeVar("Function", bound=Callable[..., Any])


def memoised(function: Function) -> Function:
    """A cache that need last only for one program, for functions of interned values."""
    _memos.append(lru_cache(1 << 13)(function))
    return _memos[-1]


def once_a_program(function: Function) -> Function:
    """A cache that lasts only inside `one_program`, for functions of graphs, which may hold large constants."""

    @wraps(function)
    def remembering(*arguments: Any) -> Any:
        known, key = _of_this_program.get({}), (function, *arguments)
        return known[key] if key in known else known.setdefault(key, function(*arguments))

    return cast(Function, remembering)


@contextmanager
def one_program() -> Iterator[None]:
    token = _of_this_program.set({})
    try:
        yield
    finally:
        _of_this_program.reset(token)


def trim_memos() -> None:
    """Kept, their entries would grow old, and bring on collections of the whole heap that each take 0.1 s or more."""
    if Interned.__call__.cache_info().currsize > _MOST_KEPT:  # type: ignore[attr-defined]
        for memo in _memos:
            memo.cache_clear()


class Interned(type):
    """The metaclass. An instance is immutable, and has a `key` that equal instances share."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        # A WeakValueDictionary would cost more than the objects do. An entry changes only when dead, under the lock.
        cls._known: dict[Any, weakref.ref[Any]] = {}
        cls._sweep_at = [_FEWEST_SWEPT]

    @memoised
    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        made = type.__call__(cls, *arguments, **named)
        key, known = made.key, cls._known
        while (found := known.setdefault(key, weakref.ref(made))()) is None:
            cls._forget([key])
        if len(known) > cls._sweep_at[0]:
            cls._forget(list(known))
            cls._sweep_at[0] = max(2 * len(known), _FEWEST_SWEPT)
        return found

    def _forget(cls, keys: list[Any]) -> None:
        """Removes the keys whose instances have died."""
        with _lock:
            for key in keys:
                if (reference := cls._known.get(key)) and reference() is None:
                    cls._known.pop(key, None)


class Record(metaclass=Interned):
    """The base of an interned dataclass, which is declared with `frozen=True, eq=False`."""

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.key
