"""What a compilation's regions spill, and what a second one needs in order to do better."""

from collections.abc import Collection, Sequence

from braze.codegen.assembly import KernelCache
from braze.codegen.thunks import FusionEmitter, ThunkEmitter
from braze.codegen.tile.ir import TileKernel
from braze.plan.kernels.launches import launches_in
from braze.plan.memory.buffers import Assignment
from braze.plan.schedules.spills import Identity, identity
from braze.plan.steps import KernelStep
from braze.runtime.executable.kernel import LoaderSpec

_CACHED_BYTES = 512
"""So much for each of 512 threads fits the first-level cache, and can cost less than a smaller plan does."""


def spills_much(kernel: LoaderSpec) -> bool:
    return kernel.spill_bytes > _CACHED_BYTES


class Spills:
    """Finds the regions whose kernels spill much. It also caches the compilation's kernels, in front of `cache`."""

    def __init__(
        self, assignment: Assignment, emitter: ThunkEmitter, loaders: Sequence[LoaderSpec], cache: KernelCache | None
    ) -> None:
        made = zip((kernel for _, kernel in emitter.kernels), loaders)
        self._loaders = {kernel.text: loader for kernel, loader in made if isinstance(kernel, TileKernel)}
        self._cache = cache
        self._kernels: list[tuple[Identity, str]] = []
        for action in launches_in(assignment.actions):
            if steps := [placed.step for placed in action.members if isinstance(placed.step, KernelStep)]:
                text = FusionEmitter(action, emitter).kernel.text
                self._kernels += [(identity(step.region), text) for step in steps]
        self.spilling = {region for region, text in self._kernels if spills_much(self._loaders[text])}

    def bytes_in(self, regions: Collection[Identity]) -> int:
        """The bytes that one thread spills, summed over the distinct kernels of these regions."""
        texts = {text for region, text in self._kernels if region in regions}
        return sum(self._loaders[text].spill_bytes for text in texts)

    def find(self, text: str) -> LoaderSpec | None:
        return self._loaders.get(text) or (self._cache.find(text) if self._cache else None)

    def keep(self, texts: Sequence[str], loaders: Sequence[LoaderSpec]) -> None:
        if self._cache:
            self._cache.keep(texts, loaders)
