"""Where the steps of a sharded program wait for the collectives that run beside them."""

from braze.devices.cuda.graphs.segments import stretches_of
from braze.devices.cuda.graphs.steps import CollectiveStep, DrivenStep, LibraryStep
from braze.runtime.executable.kernel import Slice

A, B, C, D, E = (Slice(0, 256 * index, 256) for index in range(5))


def work(read, written):
    return LibraryStep([read], [written], 1, None, (), None)


def collective(read, written):
    return CollectiveStep([read], [written], 1, None, ())


def test_a_step_waits_only_for_the_collective_whose_memory_it_touches():
    first, second, free, reader, overwriter = steps = [
        collective(A, B),
        collective(C, D),
        work(A, E),
        work(B, E),
        work(E, C),
    ]
    assert stretches_of(steps, {}) == [(None, [first, second, free]), (first, [reader]), (second, [overwriter])]


def test_a_loop_and_the_end_wait_for_all():
    first, loop, last = steps = [collective(A, B), DrivenStep((), (), 0, "WHILE", 2, []), collective(C, D)]
    assert stretches_of(steps, {}) == [(None, [first]), (first, [loop, last]), (last, [])]
