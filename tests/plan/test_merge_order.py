"""Merging steps never closes a cycle."""

import graphlib
import random

import pytest

from braze.ir.dependencies import Dependencies


def is_acyclic(before):
    try:
        graphlib.TopologicalSorter(before).prepare()
    except graphlib.CycleError:
        return False
    return True


@pytest.mark.parametrize("seed", range(10))
def test_two_steps_can_merge_exactly_when_that_leaves_no_cycle(seed):
    rng, dependencies = random.Random(seed), Dependencies()
    for step in range(40):
        dependencies.add(str(step), rng.sample(list(dependencies.before), min(step, rng.randrange(3))))
    for _ in range(60):
        first, second = rng.sample(list(dependencies.before), 2)
        joined = {}
        for step, before in dependencies.before.items():
            name, earlier = first if step is second else step, {first if b is second else b for b in before}
            joined.setdefault(name, set()).update(earlier - {name})
        assert dependencies.can_merge(first, second) == is_acyclic(joined)
        if is_acyclic(joined) and len(joined) > 2:
            dependencies.merge(first, second, f"{first}+{second}")
        dependencies.prefer(*rng.sample(list(dependencies.before), 2))
        assert is_acyclic(dependencies.before)
