"""The measuring tools. `test_workloads.py` checks the main suite's programs."""

import json
import math
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import jax
import more_programs
import numpy as np
import pytest
from accuracy import erf, worst_ulps
from compare import relative_error
from compiled_functions import compiled, run
from measurement import sample
from pjrt_support import output_of
from scheduler import Scheduler, Task
from sweep_cases import Operand

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def tool(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *arguments]
    return subprocess.run(command, env=os.environ | {"BRAZE_DEVICE": "host"}, capture_output=True, text=True)


def test_a_peak_is_that_of_one_call_even_after_a_higher_one():
    script = f"""
import sys; sys.path.insert(0, {str(BENCHMARKS)!r})
import measurement, resource, jax, jax.numpy as jnp
jnp.zeros(200 << 20, "uint8").block_until_ready()
print(measurement.peak_bytes(jax.jit(jnp.sin), [jnp.ones(1 << 20).block_until_ready()]) >> 20)
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))  # a call this small never sets a new peak
print(measurement.peak_bytes(jax.jit(jnp.sin), [jnp.ones(4).block_until_ready()]) >> 20)
"""
    assert output_of(script, BRAZE_DEVICE="host") == ["8", "0"]


FAULTY_SUITE = """
import os
from functools import partial
import jax.numpy as jnp
import workloads

REGISTRY, Inputs = {}, workloads.Inputs
workload = partial(workloads.workload, "toy", 1e-5, REGISTRY)
on_braze = os.environ.get("JAX_PLATFORMS") == "braze"

@workload()
def crashes(inputs):
    return os.abort() if on_braze else (jnp.sin, (inputs.uniform(9),))

@workload()
def disagrees(inputs):
    return jnp.cos if on_braze else jnp.sin, (inputs.uniform(9),)
"""


def test_several_suites_run_in_parallel_and_each_fault_costs_one_row(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_SUITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = ["--platforms=cpu,braze", "--small", "--jobs=2", "--suite=faulty,reported_slow", "--explain", tmp_path]
    process = tool("compare.py", *flags, "--save", tmp_path / "saved", "toy", "leave_one_out")
    rows = {line.split()[0]: line for line in process.stdout.splitlines()}
    assert process.returncode == 1 and process.stdout.endswith("1 of 3 ran without a fault\n"), process.stderr
    assert rows["crashes"].endswith("CRASHED on braze") and rows["disagrees"].endswith("WRONG")
    assert json.loads((tmp_path / "saved").read_text())["leave_one_out"]["error"] < 1e-6
    assert all(step["seconds"] is not None for step in json.loads((tmp_path / "leave_one_out.json").read_text()))


LOGGING_WORKER = """
import sys, time
sys.path.insert(0, BENCHMARKS)
from scheduler import Channel

def log(event):
    with open(task.folder / "log", "a") as file:
        print(task.name, event, file=file)

channel = Channel(int(sys.argv[1]))
channel.receive()
while task := channel.receive():
    while task.name == "busy" and "second ends" not in (task.folder / "log").read_text():
        log("works")
        time.sleep(0.005)
    channel.take_turn()
    log("starts")
    with channel.alone():
        time.sleep(0.2)  # a signal takes a moment to arrive
        log("times")
        time.sleep(1000 if task.name == "hangs" else 0.1)
        log("ends")
    channel.end_turn()
    channel.finish({"run_ms": 1}, can_continue=True)
"""


def test_nothing_else_runs_while_a_worker_times_and_a_hang_ends(tmp_path):
    (tmp_path / "worker.py").write_text(LOGGING_WORKER.replace("BENCHMARKS", repr(str(BENCHMARKS))))
    (tmp_path / "log").touch()
    tasks = [Task("cpu", tmp_path, "suite", name) for name in ("busy", "first", "second", "hangs")]
    scheduler = Scheduler(tmp_path / "worker.py", lambda _: None, Namespace(jobs=3, turns=1, patience=4))
    outcomes = {task.name: outcome for task, outcome in scheduler.run(tasks)}
    assert outcomes == {"hangs": "TIMED OUT"} | {name: {"run_ms": 1} for name in ("busy", "first", "second")}
    log = (tmp_path / "log").read_text()
    for name in ("busy", "first", "second"):
        assert f"{name} times\n{name} ends" in log
        assert log.partition(f"{name} starts")[2].partition(f"{name} ends")[0].count("starts") == 0


def test_the_sweep_checks_and_saves_the_cases_that_are_named(tmp_path):
    saved = tmp_path / "figures.json"
    process = tool("sweep.py", "--platforms=cpu,braze", "--small", "--jobs=2", "--save", saved, "set_*", "sum_f64*")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.splitlines()[-1] == "4 of 4 ran without a fault"
    assert [figures["error"] < 1e-9 for figures in json.loads(saved.read_text()).values()] == [True] * 4


@pytest.mark.parametrize("flags", [[], ["--time=cpu,braze"]], ids=["planned", "timed"])
def test_the_cliff_finder_ranks_the_variants_that_apply(flags):
    names = "cumsum.odd", "cumsum.grad", "cumsum.scan", "adaptive_ode.grad"
    process = tool("cliffs.py", "--small", "--share=0", *flags, *names)
    *rows, summary = process.stdout.partition("ms lost")[2].splitlines()[1:]
    assert summary == "3 variants planned, 0 failed, and 1 do not apply", process.stdout + process.stderr
    assert sorted(row.split()[0] for row in rows) == sorted(names[:3])
    assert (lost := [float(row.split()[1]) for row in rows]) == sorted(lost, reverse=True)
    assert ("3 of 3 ran without a fault" in process.stdout) == bool(flags)


def test_an_unknown_name_is_refused():
    process = tool("compare.py", "dropout", "drop_in*")
    assert process.returncode == 2
    assert process.stderr.endswith("no such workload or group: drop_in*\n")


def test_indices_keep_their_promises():
    unique, ordered = (np.asarray(Operand("i32", (900,), 1009, order).draw(1)) for order in ("unique", "sorted"))
    assert len(set(unique)) == 900 and 0 <= unique.min() <= unique.max() < 1009
    assert (np.diff(ordered) >= 0).all() and 500 < len(set(ordered)) < 700


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a type wider than float64")
def test_errors_are_measured_in_units_in_the_last_place():
    def ulps(found, exact):
        return worst_ulps(np.float32([found]), np.longdouble([exact]))

    assert [ulps(1, 1 + 2.0**-24), ulps(0, 2.0**-148), ulps(np.inf, 1e39), ulps(np.nan, 1)] == [0.5, 2, 0, np.inf]
    assert np.allclose(erf(np.longdouble([-3, 0.5, 9])), [math.erf(x) for x in (-3, 0.5, 9)], 1e-15, 0)


@pytest.mark.parametrize("name", [name for name, each in more_programs.REGISTRY.items() if each.group == "programs"])
def test_more_programs_agree_with_stock_jax(gpu, name):
    workload = more_programs.REGISTRY[name]
    function, arguments = workload.build(more_programs.Inputs(small=True, seed=0))
    results = run(compiled(function, arguments, gpu.target), gpu, arguments)
    for found, wanted in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        assert relative_error(sample(found), sample(wanted)) <= workload.tolerance


def test_the_chart_names_each_workload_and_its_ratio(tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    assert tool("chart.py", BENCHMARKS / "xla-h100.json", BENCHMARKS / "xla-h200.json", chart).returncode == 0
    assert "permute (kernels)" in chart.read_text() and "1.39x" in chart.read_text()
