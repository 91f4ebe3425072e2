"""The kernel of a contraction. Its blocks are persistent, and their warps have roles.

Consumer warpgroups multiply and finish. One warp starts the copies, and workers compute what cannot be copied. The
loaders run ahead, into the next tile while the consumers finish this one.
"""

from dataclasses import replace

from braze.codegen.contractions.block import Block
from braze.codegen.contractions.finishing import Finishing
from braze.codegen.contractions.loaders import Copier, Workers, computed_parts, copied_loads
from braze.codegen.contractions.rings import MBARRIER_BYTES, Cursor
from braze.codegen.contractions.sweeps import consume_sweep
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import (
    Arrive,
    AwaitProducts,
    Fence,
    InitBarrier,
    Multiply,
    ReadAccumulators,
    SetRegisters,
    Wait,
    WriteAccumulators,
)
from braze.cost.tensor_cores import CONSUMER_REGISTERS, LOADER_REGISTERS, WARP_ROWS
from braze.ir.expr import const
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_div
from braze.ir.types import F32
from braze.passes.contractions.ops import Sweep
from braze.plan.contractions.step import ContractionStep
from braze.plan.schedules.schedule import Scope
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import WARP


def emit_contraction(step: ContractionStep, site: Site) -> None:
    block, builder = Block(step, site), site.builder
    tiling, warp = block.tiling, block.warp
    worker_warps = tiling.workers // WARP
    with builder.when(site.thread):
        for placed in block.rings:
            fillers = bool(copied_loads(placed)) + worker_warps * bool(computed_parts(placed))
            placed.initialise(builder, fillers, tiling.rows // WARP_ROWS)
        for group in range(2 * tiling.alternates):
            builder.issue(InitBarrier(const(block.turns + group * MBARRIER_BYTES), tiling.rows // WARP_ROWS))
        builder.issue(Fence())
    builder.issue(ir.Barrier(Scope.BLOCK))
    with builder.when(tiling.warps - warp, uniform=True):
        if tiling.reallocates:
            builder.issue(SetRegisters(LOADER_REGISTERS, grows=False))
        copier = tiling.warps + worker_warps
        with builder.branch(builder.mask([warp - copier, copier - warp]), uniform=True):
            maps = Copier(block).maps
        if tiling.workers:
            with builder.when(warp + 1 - copier, uniform=True):
                Workers(block, (site.thread + -tiling.warps * WARP % tiling.workers) % tiling.workers)
    with builder.when(warp + 1 - tiling.warps, uniform=True):
        if tiling.reallocates:
            builder.issue(SetRegisters(CONSUMER_REGISTERS, grows=True))
        consume_sweep(block, block.op) if isinstance(block.op, Sweep) else _consume_products(block)
    site.settings |= {"accumulators": tiling.accumulators(block.work), "min_blocks": tiling.resident}
    site.settings["tensor_maps"] = tuple(maps) if tiling.on_hopper else ()


def _consume_products(block: Block) -> None:
    """A step's products run on while the next step's are started, so each slot is released one step late. Those
    that read registers are awaited at once, since the next step would overwrite their operand.
    """
    builder, tiling, results, (placed,) = block.builder, block.tiling, block.step.results, block.rings
    cursor, (left, *rights) = Cursor(builder, placed, fills=False), block.changing
    columns, depth = tiling.width(results[0].shape[2]), block.multiplied_depth(min(tiling.depth, block.depth))
    firsts = {result: index * columns // 2 for index, result in enumerate(results)}
    fragment = block.fragment(None, depth) if left.is_turned else None
    late = int(tiling.on_hopper and not (left.is_turned or block.work.promotes))
    group = block.consumer // 4 if tiling.alternates else None
    if group:
        cursor.skip(ceil_div(block.depth, tiling.depth), builder.mask([1 - group]))
    with block.each_tile(group) as tile:
        finishing = Finishing(block, tile, results)
        for first in firsts.values():
            builder.issue(WriteAccumulators(first, block.fragment(None, columns)), builder.zero(F32))
        if group:  # The first warpgroup's first turn has come already.
            builder.issue(Wait(group * MBARRIER_BYTES + block.turns, (block.turn + group + 1) % 2))
        with builder.loop(tile.steps) as step:
            slot = cursor.acquire()
            turned = [block.turned(placed, slot, left, fragment)] if fragment else []
            start, panels = (None, None) if fragment else block.matrix(placed, slot, left, is_left=True)
            for first, right in zip(firsts.values(), rights):
                operands = *block.matrix(placed, slot, right), start, panels, fragment
                product = Multiply(first, columns, depth, block.dtypes, True, *operands)
                _promote(block, product) if block.work.promotes else builder.issue(product, *turned)
            builder.issue(AwaitProducts(late * len(rights)))
            cursor.release(cursor.latest(late), builder.mask([block.lane, late - step]))
        if group:
            builder.issue(Arrive((1 - group) * MBARRIER_BYTES + block.turns), builder.mask([block.lane]))
        if late:
            builder.issue(AwaitProducts())
            cursor.release(cursor.latest(), builder.mask([block.lane, 1 - tile.steps]))
        if group:
            cursor.skip(tile.steps.constant, builder.mask([]))
        finishing.run(firsts, {})
        if block.work.is_symmetric:
            Finishing(block, tile, results, mirrored=True).run(firsts, {})


def _promote(block: Block, product: Multiply) -> None:
    """Float8 tensor cores keep about 14 bits of a running sum. So they sum only a step, which then joins the total."""
    builder, columns = block.builder, block.tiling.promoted_columns(block.work)
    apart, fragment = block.tiling.accumulators(block.work) - columns // 2, block.fragment(None, columns)
    for column in range(0, product.columns, columns):
        right, first = product.right + column * LINE_BYTES, product.first + column // 2
        builder.issue(replace(product, first=apart, columns=columns, adds=False, right=right))
        builder.issue(AwaitProducts())
        sums = (builder.obtain(ReadAccumulators(each, fragment), F32, dims=fragment) for each in (first, apart))
        builder.issue(WriteAccumulators(first, fragment), builder.call(Fn.ADD, *sums))
