#!/usr/bin/env python3
"""Fit the machine model to this GPU, and list the plans that it predicts and chooses worst.

    fit_machine.py --jobs 16                     time every candidate plan of some loops, and fit
    fit_machine.py --save timings.pickle         also keep the timings
    fit_machine.py --load timings.pickle         fit again without a GPU, after the estimates have changed

The loops range from a few elements to more than the cache holds. Each runs between kernels, and in one kernel by each
team that the planner would consider. The fitted numbers belong in src/braze/cost/machine.py.
"""

import argparse
import math
import multiprocessing
import pickle
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.optimize import least_squares

from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.compiler.pipeline import compilation_of
from braze.compiler.targets import resolve_target
from braze.cost.machine import Machine
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.explanation.profiler import time_whole
from braze.frontend import read_module
from braze.ir import ops
from braze.plan.kernels.scopes import candidates
from braze.plan.memory.buffers import placed_steps
from braze.runtime.arrays import DeviceArray

STEPS = {
    "map": lambda i, x, w: jnp.sin(x) + 0.1 * x,
    "stencil": lambda i, x, w: (jnp.roll(x, 1, -1) + jnp.roll(x, -1, -1) + x) / 3,
    "normalise": lambda i, x, w: jax.nn.softmax(x + jnp.roll(x, 1, -1)) * x.shape[-1],
    "matrix": lambda i, x, w: jnp.tanh((x[:, None, :] * w).sum(-1)),
    "scan": lambda i, x, w: jnp.cumsum(x, -1) % 1,
    "sort": lambda i, x, w: (jnp.sort(x, -1) * 37 + x) % 1,
    "branch": lambda i, x, w: lax.cond(i % 3 == 0, lambda: x / x.max(-1, keepdims=True), lambda: jnp.cos(x)),
}
SHAPES = {
    "map": [(1, 1 << 14), (1, 1 << 23)],
    "stencil": [(1, 1024), (1, 1 << 15), (1, 1 << 19), (1, 1 << 23), (8, 1 << 15), (4096, 32)],
    "normalise": [(1, 32), (1, 4096), (1, 1 << 17), (8, 1 << 17), (32, 1 << 14), (256, 512), (16384, 16)],
    "matrix": [(1, 64), (1, 512), (16, 256), (32, 512), (1024, 32)],
    "scan": [(1, 4096), (1, 1 << 17), (128, 512)],
    "sort": [(1, 2048), (1, 1 << 15), (256, 256)],
    "branch": [(1, 256), (1, 1 << 16)],
}
ITERATIONS = 100
CALL_US = 20
"""Every timing includes the launch from Python and the wait for its end."""
FITTED = [name for name in vars(Machine()) if name != "cache_bytes"]
HOPELESS = 5
"""A plan is not timed if the model expects it to be this many times slower than the best."""


def program(kind, shape):
    side = shape[1] if kind == "matrix" else 1

    def loop(x, w):
        return lax.fori_loop(0, ITERATIONS, lambda i, x: STEPS[kind](i, x, w), x)

    types = [jax.ShapeDtypeStruct(each, np.float32) for each in (shape, (side, side))]
    return read_module(jax.jit(loop, keep_unused=True).trace(*types).lower(lowering_platforms=("braze",)).as_text())


def estimates(module, target):
    """The work of each candidate, by its team."""
    graph = optimise(module.graph, target, Options(generate_products=True))
    (loop,) = (node for node in graph.nodes if isinstance(node.op, ops.While))
    return {each.team: each.works for each in candidates(loop, set(), target, Tuning())}


def executables(target, case):
    """By team, for each candidate that the planner can be made to take."""
    module, made = program(*case), {}
    prices = {team: Machine().price(*works) for team, works in estimates(module, target).items()}
    hopeful = (team for team, price in prices.items() if team and price < HOPELESS * min(prices.values()))
    for scope, threads in {("graph", None), *((team.scope.name.lower(), team.threads) for team in hopeful)}:
        tuning = Tuning(loop_scope=scope, team_threads=threads)
        compilation = compilation_of(module, target, Options(generate_products=True, tuning=tuning))
        teams = (getattr(placed.step, "team", None) for placed in placed_steps(compilation.assignment.actions))
        made[next(filter(None, teams), None)] = compilation.executable
    return made


def compile_all(target, jobs):
    cases = [(kind, shape) for kind, shapes in SHAPES.items() for shape in shapes]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return dict(zip(cases, pool.map(partial(executables, target), cases)))


def time_all(compiled):
    """Microseconds, by case and team."""
    device, rng, timings = open_device(), np.random.default_rng(0), defaultdict(dict)
    for case, made in compiled.items():
        arrays = (rng.random(type.shape, np.float32) for type in made[None].parameters)
        arguments = [DeviceArray.holding(device, array).shared for array in arrays]
        for team, executable in made.items():
            timings[case][team] = time_whole(executable, device, arguments) * 1e6
    return timings


def predicted(machine, works):
    return CALL_US + machine.price(*works)


def fitted(samples):
    """Least squares on logarithms. A weak pull towards the present numbers holds those that the samples leave free."""
    start = np.log([getattr(Machine(), name) for name in FITTED])

    def machine_at(logs):
        return replace(Machine(), **{name: float(f"{value:.6g}") for name, value in zip(FITTED, np.exp(logs))})

    def residuals(logs):
        machine = machine_at(logs)
        return [*(math.log(predicted(machine, works) / us) for *_, works, us in samples), *0.3 * (logs - start)]

    return machine_at(least_squares(residuals, start, loss="soft_l1", diff_step=1e-3).x)


def describe(team):
    return f"{team.slices} x {team.blocks} x {team.threads} ({team.scope!r})" if team else "between kernels"


def report(title, machine, samples, count):
    ratios = [(predicted(machine, works) / us, case, team, us) for case, team, works, us in samples]
    typical = math.exp(np.median([abs(math.log(ratio)) for ratio, *_ in ratios]))
    print(
        f"\n{title}: half of {len(samples)} predictions are within {typical:.2f}x. The worst, as predicted / measured:"
    )
    for ratio, case, team, us in sorted(ratios, key=lambda row: -abs(math.log(row[0])))[:count]:
        print(f"  {ratio:6.2f}  {case!s:30}{describe(team):30}{us:10.0f} us")
    losses = []
    for case in dict.fromkeys(case for case, *_ in samples):
        rows = [(us, ratio * us, describe(team)) for ratio, other, team, us in ratios if other == case]
        chosen, best = min(rows, key=lambda row: row[1]), min(rows)
        losses.append((chosen[0] / best[0], f"{case!s:30}{chosen[2]:30}in place of {best[2]}"))
    print(f"Its choices take {math.exp(np.mean([math.log(loss) for loss, _ in losses])):.2f}x the best. The worst:")
    print("\n".join(f"  {loss:6.2f}  {text}" for loss, text in sorted(losses, reverse=True)[:count]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile at once")
    parser.add_argument("--save", type=Path, help="write the timings here")
    parser.add_argument("--load", type=Path, help="take the timings from this file of your own")
    parser.add_argument("--worst", type=int, default=8, help="how many plans to list")
    options = parser.parse_args()
    if options.load:
        target, timings = pickle.loads(options.load.read_bytes())
    else:
        target = resolve_target("cuda")
        timings = time_all(compile_all(target, options.jobs))
    if options.save:
        options.save.write_bytes(pickle.dumps((target, timings)))
    samples = [
        (case, team, works, timings[case][team])
        for case in timings
        for team, works in estimates(program(*case), target).items()
        if team in timings[case]
    ]
    machine = fitted(samples)
    report("As it is", Machine(), samples, options.worst)
    report("Fitted", machine, samples, options.worst)
    print(
        "",
        *(f"{name:20}{getattr(Machine(), name):10.3g} ->{getattr(machine, name):10.3g}" for name in FITTED),
        sep="\n",
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
