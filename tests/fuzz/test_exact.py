"""Every plan, chosen or forced, against the NumPy evaluator and stock JAX. `tests/fuzz/campaign.py` runs many more."""

import subprocess
import sys
from pathlib import Path

import pytest

from braze.compiler import pipeline
from braze.devices import open_device
from braze.devices.host.target import host_target
from braze.runtime.target import H100
from fuzz.cases import check_case, compile_case, draw_case

HERE = Path(__file__).parent
ON_A_GPU = {
    *("generic kernel", "several passes", "crossing reduction", "partial results", "cluster", "skewed row"),
    *("tiled transpose", "scatter", "bins", "prologue", "twins", "records"),
    *(f"library: {call}" for call in ("Matmul", "Conv", "Sdpa", "Fft", "Linalg")),
    *(f"convolution for the {unknown}" for unknown in ("output", "image", "filter")),
    *(f"product with {work}" for work in ("bias", "relu", "float8")),
    *(f"tiled product with {part}" for part in ("a symmetric result", "bytes")),
    *(f"tiled product with {part}" for part in ("a map", "a reduction", "a sibling", "alternating consumers")),
    *(f"{kind} with {part}" for kind in ("tiled product", "sweep") for part in ("workers", "bounds", "mma.sync")),
    *(f"rows: {op}" for op in ("ScanTiles", "TileTotals", "SortTiles", "MergeRuns", "Distribute", "CombineRuns")),
    *(f"loop in one kernel: {scope}" for scope in ("thread", "warp", "block", "cluster", "grid")),
    *("between kernels: while", "between kernels: case"),
}
ON_HOST = {"library: Contraction", "library: RowSort", "several passes", "ordered scatter"}


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (kind, seed)
        for kind, count in (("graph", 150), ("stock JAX", 15), ("batched loop", 25))
        for seed in range(count)
    ],
)
def test_a_random_program_gives_the_right_results(device, kind, seed):
    check_case(draw_case(seed, kind), device)


@pytest.mark.parametrize(("target", "wanted"), [(H100, ON_A_GPU), (host_target(), ON_HOST)])
def test_random_programs_reach_every_kind_of_kernel(monkeypatch, target, wanted):
    monkeypatch.setattr(pipeline, "assemble_kernels", lambda *_: ())  # the plans tell
    monkeypatch.setattr("braze.compiler.small.assemble_kernels", lambda *_: ())
    missing = set(wanted)
    for seed in range(2000):
        missing -= compile_case(draw_case(seed, "graph"), target)[1]
        if not missing:
            return
    assert not missing


def run_script(name, *arguments):
    return subprocess.run([sys.executable, HERE / name, *arguments], capture_output=True, text=True, timeout=900)


def test_random_programs_find_five_planted_bugs():
    done = run_script("planted_bugs.py")
    assert (done.returncode, done.stdout.count("found by seed")) == (0, 5), done.stdout + done.stderr


def test_a_campaign_shares_its_seeds_among_processes():
    done = run_script("campaign.py", "sim", "3", "8", "--jobs", "2", "--kind", "graph")
    assert done.returncode == 0 and "5 programs on sim" in done.stdout, done.stdout + done.stderr


def test_the_programs_that_hypothesis_draws():
    hypothesis = pytest.importorskip("hypothesis")
    from fuzz.shrinking import SETTINGS, cases

    @hypothesis.settings(SETTINGS, derandomize=True, max_examples=25)
    @hypothesis.given(cases("graph"))
    def check(case):
        check_case(case, open_device("sim"))

    check()


def test_hypothesis_shrinks_the_program_of_a_seed():
    pytest.importorskip("hypothesis")
    from fuzz.shrinking import shrunk

    def has_no_scatter(case):
        assert "scatter" not in repr(case)

    texts = (repr(draw_case(seed, "graph")) for seed in range(100))
    lengths = {seed: text.count("\n") for seed, text in enumerate(texts) if "scatter" in text and "while" not in text}
    _, seed = min((length, seed) for seed, length in lengths.items() if length > 60)  # the quickest to shrink
    case, error = shrunk(seed, has_no_scatter, "graph")
    assert isinstance(error, AssertionError) and repr(case).count("\n") < 40 and not case.module.aliases
    assert shrunk(seed, lambda case: None, "graph") is None
