"""Four GPUs of one process, on a mock of NCCL. Their groups are not in the order of their ranks."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mocks.nccl
import numpy as np
import pytest

from braze.devices.cuda.collectives.nccl import Communicators
from braze.ir.collective import Collective
from braze.ir.types import F32, TensorType
from braze.runtime.distributed.peers import Place, start_run

GROUPS, PAIRS = ((2, 0), (1, 3)), ((0, 1), (0, 2), (3, 3))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("all_gather", [[20, 0], [10, 30], [20, 0], [10, 30]]),
        ("all_reduce", [[20], [40], [20], [40]]),
        ("all_to_all", [[21, 1], [10, 30], [20, 0], [11, 31]]),
        ("reduce_scatter", [[22], [40], [20], [42]]),
        ("permute", [[-1], [0], [0], [30]]),
    ],
)
def test_each_rank_gets_its_part(kind, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "nccl.bindings.nccl", mocks.nccl)
    collective = Collective(kind, PAIRS if kind == "permute" else GROUPS, (TensorType((), F32),))

    def take_part(peers):
        communicators = Communicators(SimpleNamespace(activate=bool, stream=0))
        operand, result = 10 * peers.rank + np.arange(2, dtype=F32), np.full(len(expected[0]), -1, F32)
        with peers.taking_part():
            communicators.prepare([collective], b"program", peers)
            communicators.enqueue(collective, [operand.ctypes.data, result.ctypes.data], peers)
        return result.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take_part, start_run([Place(id, 0, str(id)) for id in (5, 4, 7, 6)], None))) == expected
