"""The autotuner, among algorithms that misbehave as real ones seldom do. `test_on_mock.py` runs this."""

import mocks.cublaslt
import mocks.driver
import pytest
from devices.cuda.programs import Sketch
from planned_products import check, plan_for

from braze.errors import BrazeError, DeviceError
from braze.ir.types import F32
from braze.runtime.cache.store import Store
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.matmul import Matmul, MatrixLayout


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("algorithms", "winner", "rejected"),
    [
        ([(3, "right"), (1, "wrong"), (2, "right"), (1, "idle"), (1, "refused"), (4, "right")], 2, [1, 3, 4]),
        ([(1, "wrong"), (3, "right"), (2, "right")], 2, [0]),
        ([(3, "right"), (2.99, "right")], 0, []),
    ],
)
def test_the_fastest_that_is_right_wins(monkeypatch, algorithms, winner, rejected):
    monkeypatch.setattr(mocks.cublaslt, "algorithms", algorithms)
    plan = plan_for()
    trials = plan.autotune().trials
    assert [index for index, trial in enumerate(trials) if trial.seconds is None] == rejected
    assert plan.algorithm == trials[winner].algorithm and str(plan.algorithm) == f"algorithm {winner}, tile 128x128"
    check(plan)


def test_no_majority_is_an_error(monkeypatch):
    monkeypatch.setattr(mocks.cublaslt, "algorithms", [(1, "right"), (1, "wrong"), (1, "idle")])
    with pytest.raises(DeviceError, match="disagree"):
        plan_for().autotune()


def test_a_choice_is_made_again_when_it_cannot_be_trusted(monkeypatch):
    plan = plan_for()
    assert plan.autotune(cache=False).trials and not Store.from_environment().entries()
    assert plan.autotune().trials and not plan.autotune().trials
    assert plan_for(shape=(8, 8, 8)).autotune().trials
    monkeypatch.setitem(mocks.cublaslt.state, "numerics", 1)
    assert plan.autotune().trials and not plan.autotune().trials
    monkeypatch.setattr(mocks.cublaslt, "algorithms", mocks.cublaslt.algorithms[:1])
    assert plan.autotune().trials and not plan.autotune().trials
    for entry in Store.from_environment().entries():
        with open(entry.path, "r+b") as file:
            file.truncate(entry.size - 1)
    assert plan.autotune().trials


def test_tuning_leaves_no_memory_and_no_graphs(rig):
    def holdings():
        for _ in range(2):
            rig.device.context.collect()
            rig.device.fence().wait()
        return rig.device.pool.statistics().bytes_in_use, len(mocks.driver.live(mocks.driver.InstantiatedGraph))

    before = holdings()
    plan_for().autotune()
    assert all(now <= then for now, then in zip(holdings(), before))


@pytest.mark.parametrize(("setting", "milliseconds"), [("", 3), ("1", 2)])
def test_a_programs_products_are_tuned_on_request(rig, monkeypatch, setting, milliseconds):
    monkeypatch.setenv("BRAZE_AUTOTUNE", setting)
    sketch, square = Sketch([256] * 2, [256]), MatrixLayout(F32, 8, 8, "row", 8)
    thunk = LibraryThunk(Matmul(1, square, square, square, "f32"), (*sketch.parameters,), (*sketch.results,))
    executable = sketch.executable(rig.target, [thunk])
    rig.launch(rig.device.load(executable), rig.addresses(executable))
    rig.device.fence().wait()
    assert mocks.cublaslt.state["last_milliseconds"] == milliseconds
    monkeypatch.setenv("BRAZE_AUTOTUNE", "yes")
    with pytest.raises(BrazeError, match="BRAZE_AUTOTUNE must be 0 or 1"):
        rig.device.load(executable)
