"""Turns a kernel tree into tile IR. Every kernel that has a plan is built here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from braze.codegen.stages.collectives import Reducing, reduce_across_threads
from braze.codegen.stages.elemental import Place
from braze.codegen.stages.layout import Grid, generic_blocks
from braze.codegen.stages.region import RegionEmitter
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.barriers import insert_barriers
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Memory, Tile, TileKernel
from braze.ir.expr import ZERO, Expr, Var, const, minimum, var
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.ir.types import BOOL, I32, U32, DType
from braze.plan.kernels import tree
from braze.plan.kernels.launches import Launch
from braze.plan.kernels.tree import POSITION, Body, Home, Leaf
from braze.plan.steps import KernelStep, TiledStep
from braze.runtime.target import WARP, Target


def emit_kernel(launch: Launch, target: Target) -> tuple[TileKernel, tuple[int, ...]]:
    """The kernel, and the values of its symbols."""
    kernel, emitter = launch.kernel, _TreeEmitter(launch, target)
    emitter.run(kernel.body)
    made = TileKernel(
        emitter.builder.body,
        launch.written,
        tuple(emitter.symbols),
        kernel.threads,
        emitter.shared_bytes,
        kernel.cluster,
        None if kernel.arrivals is None else launch.parameters[kernel.arrivals],
        kernel.min_blocks,
    )
    return insert_barriers(replace(made, **emitter.settings)), tuple(emitter.symbols.values())


class _TreeEmitter:
    def __init__(self, launch: Launch, target: Target) -> None:
        self.kernel, self.parameters, self.target = launch.kernel, launch.parameters, target
        self.builder, self.shared_bytes = TileBuilder(), self.kernel.shared_bytes
        self.symbols: dict[Var, int] = {}
        self.settings: dict[str, Any] = {}
        self._is_one_leaf = len(self.kernel.body) == 1 and isinstance(self.kernel.body[0], Leaf)

    def run(self, body: Body) -> None:
        builder = self.builder
        early = {id(node): self._region_emitter(node) for node in body if isinstance(node, Leaf) and node.loads_early}
        for emitter in early.values():
            emitter.start_loads()
        for node in body:
            match node:
                case Leaf(TiledStep() as step):
                    self._tiled(step, node)
                case Leaf():
                    self._region(node, early.get(id(node)) or self._region_emitter(node))
                case tree.Let(home, value):
                    with builder.step():
                        self._store(home, ZERO, builder.index(value, I32))
                case tree.Collective():
                    self._all_reduce(node)
                case tree.Repeat(iterations, inner):
                    with builder.loop(const(iterations)):
                        self.run(inner)
                case tree.While(test, flag, excesses, inner):
                    with builder.repeat():
                        self.run(test)
                        builder.proceed_if(builder.mask(excesses, self._current(flag, BOOL)))
                        self.run(inner)
                case tree.Switch(choice, branches):
                    index = builder.call(Fn.BITCAST, self._current(choice, I32), dtype=U32)
                    index = builder.call(Fn.MIN, index, len(branches) - 1)
                    for number, branch in enumerate(branches):
                        with builder.branch(builder.call(Fn.EQ, index, number), uniform=True):
                            self.run(branch)
                case tree.Part(excesses, inner):
                    with builder.branch(builder.mask(excesses), uniform=True):
                        self.run(inner)

    def _place(self, home: Home, dtype: DType, *excesses: Expr) -> Place:
        number = self.parameters[home.number] if home.space == "buffer" else home.number
        place = Place(Memory(dtype, home.space, number, home.offset, home.size, home.scope))
        if home.position is not None or home.shift is not ZERO:
            shift = home.shift // dtype.itemsize * place.memory.per_byte
            at = (POSITION.expr if home.position is None else home.position) + shift
            place = replace(place, locate=lambda position: at.substitute({POSITION: position}))
        if home.excesses or excesses or home.is_contended:
            place = replace(place, excesses=home.excesses + excesses, is_contended=home.is_contended)
        return place

    def _places(self, leaf: Leaf, *excesses: Expr) -> dict[Value, Place]:
        masks = [excess for excess in excesses if excess.high > 0]
        return {value: self._place(home, value.dtype, *masks) for value, home in leaf.homes.items()}

    def _current(self, home: Home, dtype: DType) -> Tile:
        place = self._place(home, dtype)
        return self.builder.current(place.memory, place.locate(ZERO))

    def _load(self, home: Home, dtype: DType, position: Expr) -> Tile:
        place = self._place(home, dtype)
        return self.builder.load(place.memory, place.locate(position))

    def _store(self, home: Home, position: Expr, tile: Tile, *excesses: Expr) -> None:
        place = self._place(home, tile.dtype)
        self.builder.store(ir.Store((place.memory,), place.locate(position)), [tile], self.builder.mask(excesses))

    def _apart(self) -> AbstractContextManager[None]:
        """Keeps a leaf's loads from moving before the leaves that write what they read."""
        return nullcontext() if self._is_one_leaf else self.builder.step()

    def _region_emitter(self, leaf: Leaf) -> RegionEmitter:
        step = leaf.step
        assert isinstance(step, KernelStep) and step.schedule
        schedule = step.schedule
        block, last_vector = leaf.block % schedule.blocks, None
        if leaf.takes_any_length and self.target.is_gpu and (generic := generic_blocks(self.builder, schedule)):
            blocks, (symbol, self.symbols[symbol]) = generic
            block, last_vector = var(ir.BLOCK, blocks), symbol.expr
        if schedule.whole_lines:
            self.settings["whole_lines"] = True
        places = self._places(leaf, leaf.thread // schedule.threads, leaf.block // schedule.blocks)
        grid = Grid(self.builder, schedule, block, leaf.thread, last_vector)
        return RegionEmitter(self.builder, step, grid, places, self.target)

    def _region(self, leaf: Leaf, emitter: RegionEmitter) -> None:
        """Threads that the schedule has no use for skip it if they can, and otherwise repeat others' work."""
        schedule = emitter.schedule
        everyone = any(place.is_private for place in emitter.stored.values())
        has_barriers = schedule.inner.threads > 1 and schedule.threads > WARP
        with (
            self._apart(),
            self.builder.when(ZERO if everyone else leaf.block // schedule.blocks, uniform=True),
            self.builder.when(ZERO if everyone or has_barriers else leaf.thread // max(schedule.threads, WARP)),
        ):
            emitter.emit()

    def _tiled(self, step: TiledStep, leaf: Leaf) -> None:
        """If it is given fewer blocks than it asks for, each takes several turns. Spare threads repeat others' work."""
        from braze.codegen.stages.tiled import emit_tiled  # slow to import, and small programs have no such stage

        last, given, thread = step.launch[0] - 1, leaf.block.high + 1, leaf.thread % step.launch[1]
        with self._apart(), self.builder.loop(const(ceil_div(last + 1, given))) as turn:
            block = turn * given + leaf.block
            with self.builder.when(block - last, uniform=True):
                places, start = self._places(leaf), self.kernel.shared_bytes
                site = Site(self.builder, self.target, places, minimum(block, const(last)), thread, start)
                emit_tiled(step, site)
        self.shared_bytes = max(self.shared_bytes, site.shared_bytes)
        self.symbols |= site.symbols
        self.settings |= site.settings

    def _all_reduce(self, node: tree.Collective) -> None:
        """Within each block, and then, if there are several, through the part that each leaves in memory."""
        builder, blocks, size = self.builder, self.kernel.blocks, node.types[0].size
        block, thread = var(ir.BLOCK, blocks), var(ir.THREAD, self.kernel.threads)
        combiner, element = Combiner.of(node.combiner), builder.variable(ir.UNROLLED, size).expr

        def load(homes: Sequence[Home], position: Expr) -> list[Tile]:
            return [self._load(home, type.dtype, position) for home, type in zip(homes, node.types)]

        def valid_only(values: Sequence[Tile], *excesses: Expr) -> list[Tile]:
            return builder.select(builder.mask(excesses), values, load(node.operands[len(values) :], ZERO))

        def reduce(values: Sequence[Tile], count: int, homes: Sequence[Home], at: Expr, *excesses: Expr) -> None:
            (totals,) = reduce_across_threads(builder, thread, 1, count, [Reducing(combiner, values)])
            for home, total in zip(homes, totals):
                self._store(home, at, total, *excesses)

        with builder.step():
            own = valid_only(load(node.operands, element), *node.excesses)
            if blocks == 1:
                return reduce(own, self.kernel.threads, node.results, element)
            reduce(own, self.kernel.threads, node.parts, block * size + element, thread)
        with builder.step():
            width = min(WARP, ceil_power_of_two(blocks))
            turn = builder.variable(ir.UNROLLED, ceil_div(blocks, width)).expr
            part, last = turn * width + thread % width, blocks - 1
            parts = valid_only(load(node.parts, minimum(part, const(last)) * size + element), part - last)
            reduce(builder.fold(combiner, parts, turn.variables), width, node.results, element)
