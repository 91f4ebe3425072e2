"""Where in the user's program an operation comes from."""

from typing import NamedTuple


class Source(NamedTuple):
    line: str = ""
    """The place in the user's code, as "file:line"."""
    is_own: bool = False
    """Whether that file is the user's, and not an installed library's."""
    scopes: tuple[str, ...] = ()
    """The names of the functions, modules and `named_scope`s around it, the outermost first."""

    def __bool__(self) -> bool:
        return bool(self.line or self.scopes)

    def __str__(self) -> str:
        return self.line or "/".join(self.scopes)

    def called_from(self, caller: "Source") -> "Source":
        """Joins the source of an operation in a function, which knows nothing of its callers, to that of one call."""
        telling = caller if (caller.is_own, bool(caller.line)) > (self.is_own, bool(self.line)) else self
        return Source(telling.line, telling.is_own, caller.scopes + self.scopes)


NOWHERE = Source()
