"""Loops whose carries are batches of matrices. Nothing joins the members of a batch, so each can get its own team."""

from collections.abc import Callable, Sequence

from braze.frontend.matrices import Matrices, where
from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import I32

Results = dict[str, Matrices]
"""The results of a routine, by name."""
Step = Callable[..., Sequence[Matrices]]


def _flat(matrices: Sequence[Matrices]) -> list[Value]:
    return [part for each in matrices for part in each.parts]


def _like(models: Sequence[Matrices], values: Sequence[Value]) -> list[Matrices]:
    parts = iter(values)
    return [Matrices(*(next(parts) for _ in model.parts)) for model in models]


def repeat(
    count: int, step: Step, carries: Sequence[Matrices], *invariants: Matrices, unrolled: bool = False
) -> Sequence[Matrices]:
    """The carries after `step(k, *carries, *invariants)` has given new ones for each k below `count`."""
    if unrolled:
        for k in range(count):
            carries = step(Matrices(build.constant(k, I32)), *carries, *invariants)
        return carries

    def body(k: Value, *values: Value) -> list[Value]:
        return _flat(step(Matrices(k), *_like([*carries, *invariants], values)))

    return _like(carries, build.counted_loop(count, body, *_flat([*carries, *invariants])))


def converge(
    most: int, step: Step, carries: Sequence[Matrices], *invariants: Matrices, done: Matrices | None = None
) -> tuple[Matrices, Sequence[Matrices]]:
    """Repeats `step(*carries, *invariants)` for each member until it is done, which it returns before the carries.

    Returns whether that took no more than `most` steps, and the last carries. Members that are `done` take no step.
    """
    left = Matrices.full((*carries[0].shape[:-2], 1, 1), most, I32)
    state = [where(done, -1, left) if done else left, *carries]  # a member that is done has -1 left

    def condition(*values: Value) -> list[Value]:
        (active,) = (Matrices(values[0]) > 0).parts
        return [build.reduce(Fn.OR, active, range(len(active.shape)))]

    def body(*values: Value) -> list[Value]:
        left, *old = _like([*state, *invariants], values)
        done, *new = step(*old)
        return _flat([where(left > 0, *pair) for pair in zip([where(done, -1, left - 1), *new], [left, *old])])

    left, *last = _like(state, build.while_loop(condition, body, *_flat([*state, *invariants])))
    return left < 0, last
