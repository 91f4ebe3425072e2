#!/usr/bin/env python3
"""List the steps that lose most time against the hardware's limit, over variants of every workload.

cliffs.py --jobs 16                    from plans for an H100, with no GPU
cliffs.py 'cumsum.*' '*.odd' reported  a workload's variants, a kind of variant, and a group
cliffs.py --jobs 16 --time cuda,braze  from timings on a GPU, side by side with XLA
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import measurement
import variants
from compare import positive, select

BYTES_A_SECOND = 3.0e12
OPERATIONS_A_SECOND = {"float32": 60e12, "float64": 30e12, "tf32": 340e12, "half": 680e12, "byte": 1300e12}
LAUNCH_SECONDS = 1e-6
BUSY_THREADS = 132 * 256
"""Fewer threads than this reach only their share of an H100's rates."""
UNKNOWN_ITERATIONS = 10


class Loss(NamedTuple):
    seconds: float
    share: float
    """Of the variant's whole time."""
    variant: str
    step: dict


def leave_the_gpu_alone():
    """Some workloads compute their inputs, and planning needs no GPU for that."""
    os.environ["BRAZE_DEVICE"] = "host"
    jax.config.update("jax_platforms", "braze")


def planned(name, small):
    """Returns the variant's steps and the bytes of its inputs and results, or else why it has none."""
    from braze.explanation import explain_source
    from braze.jax_compat.traced_functions import lower

    try:
        function, arguments = variants.REGISTRY[name].build(measurement.blank(variants.Inputs(small, 0)))
        code, _ = lower(function, arguments)
    except Exception:
        return None
    try:
        explanation = explain_source(code, "sm_90", None)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return measurement.rows_of(explanation.steps), explanation.memory["inputs"] + explanation.memory["results"]


def estimated(steps, necessary_bytes):
    """Yields each step with its time and its limit. Traffic beyond the inputs and results counts as lost."""
    necessary = min(necessary_bytes / max(sum(step["bytes"] for step in steps), 1), 1)
    repeats = []
    for step in steps:
        del repeats[step["depth"] :]
        if step["kind"] in ("loop", "branch"):
            count = re.search(r"[\d,]+(?= times)", step["name"])
            repeats.append(int(count[0].replace(",", "")) if count else UNKNOWN_ITERATIONS ** (step["kind"] == "loop"))
        elif step["kind"] != "twin":
            launch = re.match(r"([\d,]+) \w+ of (\d+)", step["detail"])
            busy = min(int(launch[1].replace(",", "")) * int(launch[2]) / BUSY_THREADS, 1) if launch else 1
            memory, arithmetic = step["bytes"] / BYTES_A_SECOND, step["operations"] / OPERATIONS_A_SECOND[step["unit"]]
            runs = math.prod(repeats)
            seconds = LAUNCH_SECONDS + max(memory, arithmetic) / busy
            yield step, runs * seconds, runs * max(necessary * memory, arithmetic)


def measured(steps):
    for step in steps:
        if step["share"] is not None:
            yield step, step["seconds"], step["seconds"] * min(step["share"], 1)


def worst_step(variant, timed_steps):
    """Steps with one name count together, as those of equal layers do."""
    lost, first, total = {}, {}, 0
    for step, seconds, limit in timed_steps:
        first.setdefault(step["name"], step)
        lost[step["name"]] = lost.get(step["name"], 0) + seconds - limit
        total += seconds
    name = max(lost, key=lost.get, default=None)
    return name and Loss(lost[name], lost[name] / total, variant, first[name])


def print_losses(losses, options):
    print(f"{'variant':40}{'ms lost':>10}{'share':>7}{'MB':>9}  step")
    large = [loss for loss in losses if loss and loss.share >= options.share]
    for loss in sorted(large, key=lambda loss: -loss.seconds)[: options.top]:
        step = loss.step
        where = "; ".join(
            [step["name"], step["detail"][:40], *map(os.path.basename, step["sources"][:1]), *step["stops"][:1]]
        )
        print(f"{loss.variant:40}{loss.seconds * 1e3:10.3f}{loss.share:7.0%}{step['bytes'] / 1e6:9.1f}  {where}")


def timed_losses(names, options):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--suite=variants", f"--platforms={options.time}", f"--jobs={options.jobs}", f"--explain={folder}"]
        command = [sys.executable, Path(__file__).with_name("compare.py"), *flags, *["--small"] * options.small]
        subprocess.run([*command, *names], check=False)
        return [worst_step(path.stem, measured(json.loads(path.read_text()))) for path in Path(folder).iterdir()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="variants or groups, with * for any text; default all")
    parser.add_argument("--time", metavar="PLATFORMS", help="time the variants with compare.py; braze comes last")
    parser.add_argument("--jobs", type=positive, default=1)
    parser.add_argument("--top", type=positive, default=40, help="how many to list")
    parser.add_argument("--share", type=float, default=0.25, help="list only steps that lose this share of a run")
    parser.add_argument("--small", action="store_true", help="the sizes that tests use")
    parser.set_defaults(recorded=None)
    options = parser.parse_args()
    names = [each.name for each in select(list(variants.REGISTRY.values()), options, parser)]

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), leave_the_gpu_alone) as pool:
        outcomes = dict(zip(names, pool.map(partial(planned, small=options.small), names)))
    plans = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, tuple)}
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    if options.time and plans:
        print_losses(timed_losses(plans, options), options)
    else:
        print_losses([worst_step(name, estimated(*plan)) for name, plan in plans.items()], options)
    for name, message in failures.items():
        print(f"{name} FAILS to compile: {message[:300]}")
    print(
        f"{len(plans)} variants planned, {len(failures)} failed, and {list(outcomes.values()).count(None)} do not apply"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
