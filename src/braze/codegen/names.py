"""Names for kernels: legal in PTX, unique in a program, and telling in a profiler."""

import re
import zlib
from collections.abc import Iterable, Sequence

from braze.codegen.tile import ir
from braze.codegen.tile.ir import TileKernel
from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.types import is_float
from braze.passes.rows.ops import RowOp
from braze.plan.fusion.stage import Stage
from braze.plan.kernels.tree import Kernel, leaves_of
from braze.plan.steps import KernelStep

_RESERVED = ("WARP_SZ", "braze_scratch")
_MOST_WORDS = 5
_TELLING = {fn for fn in Fn if "float" in fn.kinds and "bool" not in fn.kinds} - {Fn.BITCAST}
"""Arithmetic. Masks, keys and storage bring the other functions into kernels whose program has none of them."""


def sanitised(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return "__unnamed" if name in ("", "_") else f"_{name}" if name[0].isdigit() or name in _RESERVED else name


class Names:
    """The names of one program's kernels."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def unique(self, suggestion: str) -> str:
        """Sanitised first, since two suggestions may differ only in what that removes."""
        name = stem = sanitised(suggestion)
        count = 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


def _stage_word(stage: Stage) -> str:
    """What a stage does beyond elementwise work, if anything."""
    op = stage.node.op
    if isinstance(op, ops.Reduce):
        fn = build.combiner_function(op.combiner)
        return "dot" if stage.sums_products else "sum" if fn is Fn.ADD else f"reduce_{fn.label}" if fn else "reduce"
    if isinstance(op, RowOp):
        return re.sub(r"(?<!^)[A-Z]", r"_\g<0>", getattr(op, "routine", type(op).__name__)).lower()
    return op.name if stage.is_partial_writer else ""


def words_for(kernel: Kernel) -> Sequence[str]:
    """What a kernel does, for the start of its name."""
    steps = [leaf.step for leaf in leaves_of(kernel.body)]
    if any(isinstance(step, KernelStep) and step.schedule and step.schedule.transposition for step in steps):
        return ["transpose"]
    return kernel.title or [_stage_word(stage) for step in steps for stage in step.stages]


def suggested_name(kernel: TileKernel, words: Iterable[str]) -> str:
    """`words`, the kernel's costliest functions, and a checksum of its text.

    Nothing of the program around it shows, so a kernel from the cache has the name that it would be given now.
    """
    found = kernel.operations
    chosen = [word for word in dict.fromkeys(words) if word][:_MOST_WORDS]
    # In more than a plain map, integer arithmetic is mostly the kernel's own work on positions.
    counted = (op for op in found if type(op) is ops.Elementwise and (not chosen or is_float(op.dtype)))
    functions = list({op.fn: None for op in counted})
    telling = [fn for fn in functions if fn in _TELLING] or functions[: 0 if chosen else 2]
    costliest = sorted(telling, key=lambda fn: -fn.cost)[: _MOST_WORDS - len(chosen)]
    chosen += [fn.label for fn in telling if fn in costliest]
    plain = "copy" if ir.Load in map(type, found) else "fill"
    return "_".join(["braze", *(chosen or [plain]), f"{zlib.crc32(kernel.text.encode()) >> 8:06x}"])
