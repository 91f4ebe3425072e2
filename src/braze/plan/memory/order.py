"""Puts steps in an order that needs little memory and few copies."""

import heapq
import itertools
from collections.abc import Sequence, Set

from braze.ir.graph import Value
from braze.passes.effects.offloading import is_store
from braze.plan.steps import (
    MOST_PAIRS,
    CallStep,
    KernelStep,
    Step,
    dependencies_of,
    inputs,
    is_collective,
    is_overlapped,
    outputs,
    users_and_writers,
    without_junctions,
)


def order_steps(steps: list[Step], lasting: Set[Value], replacements: Sequence[tuple[Value, Value]]) -> list[Step]:
    """The program's order, but a step that frees memory runs as soon as it can, and a fill as late as it can.

    A step that needs a collective's result waits until the next collective has started, if that can go first. So
    there is work to do while each is under way.

    `lasting` values are never freed. Each of the `replacements` is a value and the one that is to take
    its memory, whose writer therefore waits for the other's readers.
    """
    dependencies = dependencies_of(steps)
    users, writers = users_and_writers(steps)
    for old, new in [*replacements, *(update for step in steps for update in step.updates)]:
        if (len(users[old]) - 1) * (len(writers[new]) - 1) <= MOST_PAIRS:  # or else one copy is cheaper
            for user, writer in itertools.product(users[old], writers[new]):
                dependencies.prefer(user, writer)

    uses_left = {value: len(found) for value, found in users.items()}

    def frees_memory(step: Step) -> bool:
        if isinstance(step, CallStep) and is_store(step.node.op):
            return True
        freed = sum(value.type.nbytes for value in step.reads if uses_left[value] == 1 and value not in lasting)
        return freed > sum(value.type.nbytes for value in outputs(step) if value not in lasting)

    sources = (step for step in steps if not dependencies.before[step] and dependencies.after[step])
    fills = {step for step in sources if isinstance(step, KernelStep) and not inputs(step)}
    waiting = {step: sum(each not in fills for each in before) for step, before in dependencies.before.items()}
    ready: list[tuple[bool, float, int, Step]] = []
    arrivals = itertools.count()

    collectives = sorted(filter(is_collective, steps), key=lambda step: step.serial)
    pairs = (pair for pair in itertools.pairwise(collectives) if all(map(is_overlapped, pair)))
    following = {value: later for earlier, later in pairs for value in earlier.writes}
    done: set[Step] = set()

    def rank(step: Step) -> tuple[bool, float]:
        awaited = [following[value] for value in inputs(step) if value in following and following[value] not in done]
        if awaited and not is_collective(step):
            return True, max(step.serial, *(each.serial + 0.5 for each in awaited))
        return not frees_memory(step), step.serial

    def release(candidates: Sequence[Step]) -> None:
        for step in candidates:
            if not waiting[step]:
                heapq.heappush(ready, (*rank(step), next(arrivals), step))

    release([step for step in dependencies.before if step not in fills])
    ordered = []
    while ready:
        step = heapq.heappop(ready)[-1]
        due = [*(each for each in dependencies.before[step] if each in fills and each not in done), step]
        ordered += due
        done.update(due)
        for value in set(inputs(step)):
            uses_left[value] -= 1
        for later in dependencies.after[step]:
            waiting[later] -= 1
        release(list(dependencies.after[step]))
    return without_junctions(ordered)
