import itertools
import random

import pytest

from braze.devices.cuda.graphs import dependencies
from braze.devices.cuda.graphs.dependencies import predecessors
from braze.runtime.executable.kernel import Slice


def random_accesses(seed):
    generator = random.Random(seed)

    def slices(most):
        count = generator.randint(0, most)
        return [Slice(generator.randrange(3), generator.randrange(60), generator.randrange(12)) for _ in range(count)]

    return [(slices(3), slices(2)) for _ in range(60)]


def ancestors_by_conflict(accesses, aliases):
    def touched(slices):
        return {(aliases.get(s.allocation, s.allocation), s.offset + byte) for s in slices for byte in range(s.size)}

    steps = [(touched(reads + writes), touched(writes)) for reads, writes in accesses]
    return ancestors(
        [earlier for earlier, (used, written) in enumerate(steps[:step]) if used & writes or written & uses]
        for step, (uses, writes) in enumerate(steps)
    )


def ancestors(edges):
    found = []
    for direct in edges:
        found.append(set(direct).union(*(found[earlier] for earlier in direct)))
    return found


@pytest.mark.parametrize("seed", range(20))
def test_edges_are_the_fewest_that_order_all_conflicts(seed):
    accesses, aliases = random_accesses(seed), {2: 0} if seed % 2 else {}
    edges = predecessors(accesses, aliases)
    before = ancestors(edges)
    assert before == ancestors_by_conflict(accesses, aliases)
    assert not any(earlier in before[other] for direct in edges for earlier in direct for other in direct)


@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_window_loses_no_order(monkeypatch, seed):
    monkeypatch.setattr(dependencies, "WINDOW", 4)
    accesses = random_accesses(seed)
    assert ancestors(predecessors(accesses, {})) == ancestors_by_conflict(accesses, {})


def test_a_long_chain_through_reused_memory_has_one_edge_a_step():
    slots = [Slice(0, 256 * (step % 50), 256) for step in range(20_001)]
    edges = predecessors((([before, Slice(1, 0, 8)], [after]) for before, after in itertools.pairwise(slots)), {})
    assert edges == [(), *((step,) for step in range(19_999))]
