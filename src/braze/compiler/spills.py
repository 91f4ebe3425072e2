"""What a compilation's regions spill, and what a second one needs in order to do better."""

from collections.abc import Collection, Sequence

from braze.codegen.assembly import KernelCache
from braze.codegen.thunks import ThunkEmitter
from braze.codegen.tile.ir import TileKernel
from braze.plan.memory.buffers import Joint, Placed
from braze.plan.schedules.spills import Identity, identity
from braze.plan.steps import KernelStep
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.executable.thunks import KernelThunk, leaves

_CACHED_BYTES = 512
"""So much for each of 512 threads fits the first-level cache, and can cost less than a smaller plan does."""


def spills_much(kernel: LoaderSpec) -> bool:
    return kernel.spill_bytes > _CACHED_BYTES


class Spills:
    """Finds the regions whose kernels spill much. It also caches the compilation's kernels, in front of `cache`."""

    def __init__(self, executable: Executable, emitter: ThunkEmitter, cache: KernelCache | None) -> None:
        texts = {number: each.text for number, (_, each) in enumerate(emitter.kernels) if type(each) is TileKernel}
        self._loaders, self._cache = {text: executable.kernels[number] for number, text in texts.items()}, cache
        self._kernels: list[tuple[Identity, str]] = []
        for thunk in leaves(executable.thunks):
            if isinstance(thunk, KernelThunk) and isinstance(action := emitter.actions.get(id(thunk)), Placed | Joint):
                steps = [placed.step for placed in action.members if isinstance(placed.step, KernelStep)]
                self._kernels += [(identity(step.region), texts[thunk.kernel]) for step in steps]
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
