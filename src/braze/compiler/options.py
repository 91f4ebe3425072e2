"""What a user may ask of the compiler."""

from dataclasses import dataclass, field
from functools import cache, cached_property

from braze.cost.tuning import Tuning
from braze.runtime.process.environment import flag


@dataclass(frozen=True)
class Options:
    algorithm_rewrites: bool = True
    """Allow the rewrites that round differently from the program as written."""
    generate_products: bool | None = None
    """Force matrix products into kernels, or into the library."""
    tuning: Tuning = field(default_factory=Tuning)

    @cached_property
    def text(self) -> str:
        """All the options as text, for cache keys. Even hashing so many fields is slow."""
        return repr(self)

    @staticmethod
    def from_environment() -> "Options":
        fuse, deterministic = flag("BRAZE_FUSE", True), flag("BRAZE_DETERMINISTIC", False)
        return _options(flag("BRAZE_ALGORITHM_REWRITES", True), fuse, deterministic)


@cache
def _options(algorithm_rewrites: bool, fuse: bool, deterministic: bool) -> Options:
    return Options(algorithm_rewrites, tuning=Tuning(fuse=fuse, deterministic=deterministic))


def verifies() -> bool:
    """Whether the compiler checks its own work after each step. That changes no code, so it is no part of `Options`."""
    return flag("BRAZE_VERIFY", False)
