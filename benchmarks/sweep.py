#!/usr/bin/env python3
"""Look for cliffs: time single operations over awkward shapes; the first platform is the reference.

    sweep.py --platforms cuda,braze                  every case, on a GPU
    sweep.py --platforms cuda,braze sorts 'sum0_*'   a group, and some cases
    sweep.py --platforms cpu,braze --small           at test size

Every case is compiled first, in parallel. Then one process at a time has the device, and times its
cases for a few milliseconds each. Exits 1 if any case failed or disagreed with the reference.
"""

import argparse
import faulthandler
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import compare
import jax
import numpy as np
from measurement import sample_positions, seconds_a_call
from sweep_cases import CASES

ROUND_SECONDS = 0.005
CLIFF = 0.8


def is_wide(case):
    return any(operand.type == "f64" for operand in case.operands)


def prepare(case, small):
    """Compiled programs that draw the operands, run the case, and sample its results."""
    operands = [operand.small() if small else operand for operand in case.operands]

    def pick(positions, results):
        return [result.ravel()[where] for result, where in zip(jax.tree.leaves(results), positions, strict=True)]

    with jax.enable_x64(is_wide(case)):
        draw = jax.jit(lambda: [operand.draw(seed) for seed, operand in enumerate(operands, 1)]).lower()
        run = jax.jit(case.function).lower(*draw.out_info)
        positions = [sample_positions(leaf.size).astype(np.int32) for leaf in jax.tree.leaves(run.out_info)]
        sample = jax.jit(pick).lower(positions, run.out_info)
        return draw.compile(), run.compile(), partial(sample.compile(), positions)


def measure(draw, run, sample):
    args = jax.block_until_ready(draw())
    samples = {f"{index} {leaf.dtype}": np.asarray(leaf, np.float64) for index, leaf in enumerate(sample(run(*args)))}
    seconds = partial(seconds_a_call, run, args)
    seconds(2)  # two results are alive at once, so the allocator may still grow
    calls = int(np.clip(ROUND_SECONDS / seconds(8), 1, 300))
    return {"run_ms": statistics.median(seconds(calls) for _ in range(5)) * 1e3}, samples


def work(options):
    """In a child process: compile, say so, wait for its turn, and measure."""
    faulthandler.dump_traceback_later(600, exit=True)
    jax.devices()
    with ThreadPoolExecutor(options.jobs) as pool:
        programs = {name: pool.submit(prepare, CASES[name], options.small) for name in options.names}
    print("compiled", flush=True)
    sys.stdin.read()
    for name, compiled in programs.items():
        try:
            with jax.enable_x64(is_wide(CASES[name])):
                figures, samples = measure(*compiled.result())
            np.savez(options.worker / f"{name}.npz", **samples)
            (options.worker / f"{name}.json").write_text(json.dumps(figures))
        except Exception as error:
            print(f"  {options.worker.name} {name}: {error!r:.300}", file=sys.stderr, flush=True)


def start_workers(platform, names, options, folder):
    """Braze compiles in Python, so in processes. XLA gets threads, whose autotuning takes turns on the device."""
    count = min(max(options.jobs // 2, 1), len(names)) if platform == "braze" else 1
    flags = ["--worker", str(folder), "--jobs", str(1 if platform == "braze" else options.jobs)]
    command = [sys.executable, __file__, *flags, *["--small"] * options.small]
    environment = compare.platform_environment(platform, folder, preallocate=False)
    return [Popen([*command, *names[first::count]], env=environment, stdin=PIPE, stdout=PIPE) for first in range(count)]


def collect_figures(folders):
    """What each platform's workers left, with its errors against the first."""
    results = [{path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")} for folder in folders]
    for result, folder in zip(results[1:], folders[1:], strict=True):
        for name in result.keys() & results[0].keys():
            result[name]["error"] = compare.worst_error(folders[0] / f"{name}.npz", folder / f"{name}.npz")
    return results


def report(cases, reference, candidate):
    """The worst come last."""
    timed = [case for case in cases if case.name in reference and case.name in candidate]
    ratios = {case.name: reference[case.name]["run_ms"] / candidate[case.name]["run_ms"] for case in timed}
    wrong = [case for case in timed if not candidate[case.name].get("error", 0) <= case.tolerance]
    print(f"{'':44}{'run us':>10}{'ref':>10}{'ratio':>8}{'error':>10}")
    for case in sorted(timed, key=lambda case: -ratios[case.name]):
        ours, theirs = candidate[case.name], reference[case.name]
        error = f"{ours['error']:10.1e}" if "error" in ours else " unchecked"
        times = f"{ours['run_ms'] * 1e3:10.1f}{theirs['run_ms'] * 1e3:10.1f}"
        print(f"{case.name:44}{times}{ratios[case.name]:7.2f}x{error}" + " WRONG" * (case in wrong))
    for case in cases:
        if case not in timed:
            print(f"{case.name:44}FAILED" + " (the reference)" * (case.name not in reference))
    for group in [*dict.fromkeys(case.group for case in timed), "all"] * bool(timed):
        some = [ratios[case.name] for case in timed if group in (case.group, "all")]
        cliffs = f"{sum(ratio < CLIFF for ratio in some)} of {len(some)} under {CLIFF}x"
        print(f"{group}: {statistics.geometric_mean(some):.2f}x (worst {min(some):.2f}x), {cliffs}")
    print(f"{len(timed) - len(wrong)} of {len(cases)} ran without a fault")
    return len(timed) == len(cases) and not wrong


def main():
    parser = compare.command_line(__doc__)
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="cores that compile")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)

    cases = compare.select(CASES.values(), options, parser)
    with compare.platform_folders(options.platforms) as folders:
        workers = []
        for platform, folder in zip(options.platforms, folders, strict=True):
            workers += start_workers(platform, [case.name for case in cases], options, folder)
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.communicate()
        results = collect_figures(folders)
    compare.save_figures(results, options)
    reference = compare.reference_figures(results, options)
    return int(not all([report(cases, reference, result) for result in results[1:] or results]))


if __name__ == "__main__":
    sys.exit(main())
