import itertools
import random

import pytest

from braze.ir.types import U8, TensorType
from braze.plan.memory import arena
from braze.plan.memory.buffers import Buffer
from braze.runtime.executable.kernel import ALIGNMENT


@pytest.mark.parametrize("fitted", [0, 100, 400])
def test_buffers_that_live_together_never_overlap(monkeypatch, fitted):
    monkeypatch.setattr(arena, "_MOST_FITTED", fitted)
    rng = random.Random(0)
    buffers = [Buffer(TensorType((rng.randrange(1, 9000),), U8), time, time + rng.randrange(9)) for time in range(400)]
    size = arena.pack_arena(buffers, 0, rests=())
    assert size < sum(buffer.size for buffer in buffers) / 5
    assert all(b.slice.offset % ALIGNMENT == 0 and b.slice.offset + b.size <= size for b in buffers)
    for early, late in itertools.combinations(buffers, 2):
        assert early.last < late.first or not early.slice.overlaps(late.slice)
