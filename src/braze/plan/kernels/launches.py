"""Gives each launch its kernel tree, once the memory of every value is known."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from braze.ir.expr import ZERO, Expr, var
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.plan.fusion.keys import Key
from braze.plan.kernels.bins import with_bins
from braze.plan.kernels.prologues import with_prologue
from braze.plan.kernels.records import RecordStep
from braze.plan.kernels.team import TeamStep
from braze.plan.kernels.tree import Home, Kernel, Leaf, Part, leaves_of
from braze.plan.memory.buffers import Action, Copy, Joint, Placed
from braze.plan.schedules.schedule import BLOCK, THREAD, Schedule, Scope
from braze.plan.steps import KernelStep, TiledStep
from braze.runtime.executable.kernel import Slice
from braze.runtime.target import WARP

_MOST_THREADS = 1024


class Launch(NamedTuple):
    kernel: Kernel
    parameters: tuple[int, ...]
    """For each buffer that the tree names, the parameter that points to it. Parameters never alias."""
    written: tuple[bool, ...]
    """Whether the kernel writes through each parameter."""

    def key(self) -> Hashable:
        """Equal for launches that get the same code, as those of equal layers do. It costs less than emitting."""
        key = Key()
        computations = [key.computation(leaf.step.stages) for leaf in leaves_of(self.kernel.body)]
        return key.finished((self, computations))


def is_generated(action: Action) -> bool:
    """Whether it is one launch of a kernel that the compiler makes."""
    return isinstance(action, Joint) or (
        isinstance(action, Placed) and isinstance(action.step, KernelStep | TiledStep | TeamStep)
    )


def launches_in(actions: Sequence[Action]) -> Iterator[Placed | Joint]:
    for action in actions:
        if not isinstance(action, Copy) and is_generated(action):
            yield action
        elif isinstance(action, Placed):
            yield from launches_in([inner for body in action.bodies for inner in body])


def outline_of(action: Placed | Joint) -> Hashable:
    """Launches with equal keys agree in this, which costs far less."""
    if isinstance(action, Joint):
        return tuple(map(outline_of, action.members[:1] if action.are_equal else action.members))
    cost = action.step.region.cost if isinstance(action.step, KernelStep) else 0
    return cost, *(buffer.size for buffer in action.buffers.values())


def slices_of(members: Sequence[Placed]) -> dict[Slice, int]:
    """The distinct memory that some steps use, numbered."""
    buffers = (buffer for each in members for buffer in (*each.buffers.values(), each.private) if buffer)
    return {part: number for number, part in enumerate(dict.fromkeys(buffer.slice for buffer in buffers))}


def launch_of(action: Placed | Joint) -> Launch:
    """For a joint launch of equal kernels, this is the launch of one."""
    if isinstance(action, Joint) and action.are_equal:
        return launch_of(action.members[0])
    numbers = slices_of(members := action.members)
    written = {part for each in members for part in each.written}
    flags, parameters = tuple([part in written for part in numbers]), tuple(numbers.values())
    if isinstance(action, Joint):
        return Launch(_side_by_side(action, numbers), parameters, flags)
    if isinstance(step := action.step, TeamStep):
        workspace = numbers[action.private.slice] if action.private else -1
        return Launch(step.kernel, (workspace, *[numbers[action.buffers[each].slice] for each in step.operands]), flags)
    assert isinstance(step, KernelStep | TiledStep)
    homes = {value: Home("buffer", numbers[buffer.slice]) for value, buffer in action.buffers.items()}
    return Launch(_alone(step, homes), parameters, flags)


def _alone(step: KernelStep | TiledStep, homes: dict[Value, Home]) -> Kernel:
    blocks, threads = step.launch
    leaf = Leaf(step, homes, var(BLOCK, blocks), var(THREAD, threads))
    if isinstance(step, TiledStep):
        return Kernel([leaf], blocks, threads, title=("records",) * isinstance(step, RecordStep))
    schedule = step.schedule
    assert schedule
    leaf = leaf._replace(takes_any_length=not step.region.column_reductions and step.sliced_by is None)
    body, shared_bytes = with_prologue(leaf) if step.prologue else with_bins(leaf) if schedule.bins else ([leaf], 0)
    return Kernel(body, blocks, threads, shared_bytes, schedule.cluster, min_blocks=schedule.min_blocks)


def _packs(schedule: Schedule) -> bool:
    """Whether one real block can run several of the schedule's, because those need no barrier."""
    return schedule.inner.threads == 1 or (schedule.threads >= WARP and not schedule.meets_in_shared_memory)


def threads_for_one_block(schedule: Schedule) -> int | None:
    """How many threads a single block needs to run all of a schedule, if it can."""
    fits = schedule.blocks == 1 or (_packs(schedule) and schedule.blocks * schedule.threads <= _MOST_THREADS)
    return schedule.blocks * schedule.threads if fits else None


def _side_by_side(joint: Joint, numbers: dict[Slice, int]) -> Kernel:
    """Each chain gets blocks of its own. One of several steps gets a single block, whose barriers order them."""

    def needed_threads(chain: Sequence[Placed]) -> int:
        schedules = [each.schedule for each in chain]
        return max((len(chain) > 1 and threads_for_one_block(each)) or each.threads for each in schedules)

    threads = ceil_power_of_two(max(WARP, *map(needed_threads, joint.chains)))

    def per_block(schedule: Schedule) -> int:
        return threads // schedule.threads if _packs(schedule) else 1

    counts = [ceil_div(first.schedule.blocks, per_block(first.schedule)) for first, *_ in joint.chains]
    block, thread = var(BLOCK, sum(counts)), var(THREAD, threads)

    def leaf(placed: Placed, own: Expr, shared: set[Slice]) -> Leaf:
        assert isinstance(placed.step, KernelStep)
        homes = {}
        for value, buffer in placed.buffers.items():
            scope = Scope.BLOCK if buffer.slice in shared else Scope.THREAD
            homes[value] = Home("buffer", numbers[buffer.slice], 0, buffer.size if scope else 0, scope)
        size = threads // (packed := per_block(placed.schedule))
        return Leaf(placed.step, homes, own * packed + thread // size, thread % size)

    parts, first = [], 0
    for chain, count in zip(joint.chains, counts):
        uses = Counter(part for each in chain for part in slices_of([each]))
        shared = {part for each in chain for part in each.written if uses[part] > 1}
        own = (block + -first % count) % count if count > 1 else ZERO
        parts.append(Part((first - block, block - (first + count - 1)), [leaf(each, own, shared) for each in chain]))
        first += count
    return Kernel(parts, sum(counts), threads)
