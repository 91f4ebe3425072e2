"""The verifiers of plans and of tile IR find faults that are planted in correct ones."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import imported
from fuzz.forced_plans import module_of

from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.verify import kernel_faults
from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.cost.tuning import Tuning
from braze.ir.expr import ZERO, const, var
from braze.ir.types import F32
from braze.plan.memory.arena import pack_arena
from braze.plan.memory.buffers import Assignment
from braze.plan.planner import make_plan, scheduler_for
from braze.plan.schedules.schedule import Schedule, Scope, Split
from braze.plan.verify import plan_faults
from braze.runtime.target import H100


def reverse_steps(plan, assignment):
    plan.steps.reverse()


def overlap_temporaries(plan, assignment):
    first, second = (buffer for buffer in assignment.temporaries if buffer.root is buffer)
    second.home = first.home


def forget_axes(plan, assignment):
    plan.steps[0].schedule = Schedule((Split(),))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(reverse_steps, "before it is stored"), (overlap_temporaries, "overlaps"), (forget_axes, "each axis")],
)
def test_a_fault_in_a_plan(spoil, words):
    module = module_of(imported(lambda x: jnp.exp(jnp.tanh(x * x)), [np.ones(1000, np.float32)]))
    plan = make_plan(optimise(module.graph, H100, Options()), scheduler_for(H100, Tuning(fuse=False)))
    assignment = Assignment(module, plan)
    pack_arena(assignment.temporaries, 3)
    assert not list(plan_faults(plan, assignment))
    spoil(plan, assignment)
    assert words in next(plan_faults(plan, assignment))


THREAD = var(ir.THREAD, 64)
INPUT, SHARED = ir.Memory(F32, "buffer", 0), ir.Memory(F32, "shared", size=256)


def copy(builder, source=THREAD, memory=SHARED, target=THREAD):
    builder.store(ir.Store((memory,), target), [builder.load(INPUT, source)], builder.mask([]))


def use_counter_after_loop(builder):
    with builder.loop(const(4)) as counter:
        pass
    builder.current(INPUT, counter)


def meet_in_branch(builder):
    with builder.when(THREAD):
        builder.issue(ir.Barrier(Scope.BLOCK))


@pytest.mark.parametrize(
    ("emit", "words"),
    [
        (use_counter_after_loop, "not in scope"),
        (meet_in_branch, "only some threads"),
        (lambda builder: copy(builder, memory=INPUT), "read-only"),
        (lambda builder: copy(builder, ZERO, target=THREAD + 1), "leaves the 256 bytes"),
    ],
)
def test_a_fault_in_tile_ir(emit, words):
    builder = TileBuilder()
    copy(builder)
    kernel = ir.TileKernel(builder.body, (False,), (), 64, 256)
    assert not list(kernel_faults(kernel))
    emit(builder)
    assert words in next(kernel_faults(replace(kernel, body=builder.body)))
