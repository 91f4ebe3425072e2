"""Compiles tile kernels to machine code, in batches that overlap with each other and with the making of more."""

import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from braze.codegen.llvm.lower import lower
from braze.codegen.machines import machine_for
from braze.codegen.machines.base import Prototype
from braze.codegen.tile.ir import TileKernel
from braze.ir.interning import trim_memos
from braze.native.builder import Module
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.process.garbage_collection import collect_young
from braze.runtime.process.service_threads import if_threads_start
from braze.runtime.target import Target

_FIRST_BATCH = {"cuda": 1, "host": 4, "sim": math.inf}
"""How many kernels are worth a thread. Less of the host's work can overlap, and a simulation is in no hurry."""
_UNDER_WAY_SECONDS = 0.005


class KernelCache(Protocol):
    """Knows kernels by their text, for one target. Any thread may call it."""

    def find(self, text: str) -> LoaderSpec | None: ...

    def keep(self, texts: Sequence[str], loaders: Sequence[LoaderSpec]) -> None: ...


def assemble_kernels(
    kernels: Iterable[tuple[str, TileKernel | LoaderSpec]],
    target: Target,
    cache: KernelCache | None = None,
    spill_limit: int | None = None,
) -> tuple[LoaderSpec, ...]:
    """`kernels` may be made as they are asked for. One that comes from the cache keeps the name that it had first."""
    machine = machine_for(target, spill_limit)
    texts: list[str] = []
    loaders: dict[str, LoaderSpec] = {}

    def compile_batch(module: Module, batch: dict[str, Prototype]) -> None:
        compiled = machine.compile(module, list(batch.values()))
        loaders.update(zip(batch, compiled))
        if cache:
            cache.keep(list(batch), compiled)

    spare_cores = len(os.sched_getaffinity(0)) - 1
    running: list[Future[None]] = []
    module, batch = Module(), dict[str, Prototype]()
    with ThreadPoolExecutor(spare_cores + 1, "braze-assembler") as pool:
        for name, kernel in kernels:
            if isinstance(kernel, LoaderSpec):  # a user's, which is ready
                texts.append(str(len(texts)))
                loaders[texts[-1]] = kernel
                continue
            texts.append(kernel.text)
            if cache and (found := cache.find(kernel.text)):
                loaders[kernel.text] = found
                continue
            batch[kernel.text] = lower(kernel, name, machine, module)
            # A batch has a fixed cost of a few kernels, so batches grow once every core has had one.
            if spare_cores and len(batch) >= _FIRST_BATCH[target.device] + len(running) // spare_cores:
                with if_threads_start():
                    running.append(pool.submit(compile_batch, module, batch))
                    module, batch = Module(), {}
                spare_cores = 0 if batch else spare_cores
        if batch:
            compile_batch(module, batch)
        # The tidying that is due costs nothing now, once the threads are under way.
        if wait(running, _UNDER_WAY_SECONDS).not_done:
            trim_memos()
            collect_young()
    for future in running:
        future.result()
    return tuple(loaders[text] for text in texts)
