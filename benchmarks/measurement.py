"""Measures workloads on one platform. `compare.py` runs this file in its worker processes."""

import dataclasses
import faulthandler
import gc
import importlib
import json
import math
import os
import statistics
import sys
import time
import traceback
from contextlib import ExitStack
from functools import partial

import jax
import numpy as np
from scheduler import Channel

SAMPLE = 200_000  # elements compared of each result, evenly spaced
BALLAST_BYTES = 32 << 20
IDLE_BYTES = 1 << 30
"""An allocator keeps its memory until its process ends, so a worker that has used more than this makes way."""


def sample_positions(size):
    step = max(size // SAMPLE, 1)
    while math.gcd(step, size) > 1:  # so that every column is visited
        step += 1
    return np.r_[0:size:step, size - 64 * (step > 1) : size]


def sample(array):
    return np.asarray(array).ravel()[sample_positions(array.size)].astype(np.float64)


def seconds_a_call(function, args, calls, read_back=False):
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*args)
    last = jax.tree.leaves(jax.block_until_ready(result))[-1]
    if read_back:  # proves that the work has ended
        last[(0,) * last.ndim].item()
    return (time.perf_counter() - start) / calls


def memory_in_use():
    """By the platform's own allocator, now and at its peak. Both are None if it keeps no count."""
    counts = jax.devices()[0].memory_stats() or {}
    return counts.get("bytes_in_use"), counts.get("peak_bytes_in_use")


def peak_bytes(function, args):
    """The most that is in use during a call.

    JAX cannot reset an allocator's peak, which earlier workloads and XLA's autotuning have raised. So ballast
    fills the gap, half of it at a time, until a call sets a new peak or the gap is too small to matter.
    """
    ballast, (held, _) = [], memory_in_use()
    while True:
        before, old_peak = memory_in_use()
        jax.block_until_ready(function(*args))
        if (peak := memory_in_use()[1]) > old_peak or peak - before < 2**20:
            return held + peak - before
        blocks = (peak - before) // 2 // BALLAST_BYTES + 1
        ballast += jax.block_until_ready([jax.numpy.zeros(BALLAST_BYTES, np.uint8) for _ in range(blocks)])


def blank(inputs):
    """Makes `inputs` give zeros, which cost nothing to draw and compile to the same program."""
    inputs.normal = lambda *shape, dtype=np.float32, scale=1.0: np.zeros(shape, dtype)
    inputs.uniform = lambda *shape: np.zeros(shape, np.float32)
    return inputs


def autotunes(platform):
    """Whether the platform's compiler times kernels on the device."""
    return os.environ.get("BRAZE_AUTOTUNE") == "1" if platform == "braze" else platform != "cpu"


def explain_into(path, function, args, channel):
    """Save Braze's timed steps. If that fails, the workload is still measured."""
    from braze.explanation import explain_source
    from braze.jax_compat.traced_functions import lower

    with ExitStack() as timing:

        def values_after_compiling(_):
            channel.take_turn()
            timing.enter_context(channel.alone())
            return values

        try:
            code, values = lower(function, args)
            steps = explain_source(code, None, values_after_compiling).steps
        except Exception:
            return traceback.print_exc()
    path.write_text(json.dumps(rows_of(steps)))


def rows_of(steps):
    """The steps of an explanation as plain data, without their code."""
    rows = [dataclasses.asdict(step) | {"stops": [stop.reason for stop in step.stops]} for step in steps]
    return [{key: row[key] for key in row if key not in ("ir", "ptx")} for row in rows]


def measure(task, options, channel):
    """The figures of one workload, and samples of its results if there is a platform to compare them with."""
    gc.collect()
    idle_bytes, _ = memory_in_use()
    suite = importlib.import_module(task.suite)
    inputs = suite.Inputs(options.small, options.seed, options.medium)
    function, host_args = suite.REGISTRY[task.name].build(blank(inputs) if options.from_cache else inputs)
    jitted = jax.jit(function)
    lowered = jitted.lower(*host_args)
    if autotunes(task.platform):
        channel.take_turn()
    cold = channel.seconds_of(lowered.compile)
    if options.explain and task.platform == "braze" and not options.from_cache:
        explain_into(options.explain / f"{task.name}.json", jitted, host_args, channel)

    channel.take_turn()
    args = jax.block_until_ready(jax.device_put(host_args))
    seconds = partial(seconds_a_call, jitted, args)
    cold += channel.seconds_of(lambda: seconds(1))
    if options.from_cache:
        return {"compile_s": max(cold - min(channel.seconds_of(lambda: seconds(1)) for _ in range(3)), 1e-3)}, {}
    seconds(1, read_back=True)
    with channel.alone():
        calls = 1 if options.small else int(np.clip(options.round / seconds(1), 1, 500))
        run = statistics.median(seconds(calls, read_back=True) for _ in range(5))
    figures = {"run_ms": run * 1e3, "compile_s": max(cold - run, 1e-3)}
    if idle_bytes is not None:
        figures["peak_mb"] = (peak_bytes(jitted, args) - idle_bytes) / 2**20
    results = enumerate(jax.tree.leaves(jitted(*args)) if len(options.platforms) > 1 else [])
    return figures, {f"{index} {leaf.dtype} {leaf.shape}": sample(leaf) for index, leaf in results}


def main():
    faulthandler.enable()
    channel = Channel(int(sys.argv[1]))
    options = channel.receive()
    jax.block_until_ready(jax.jit(lambda x: x + 1)(1.0))  # start-up is not compile time
    while task := channel.receive():
        figures, samples = measure(task, options, channel)
        channel.end_turn()
        np.savez(task.folder / f"{task.name}.npz", **samples)
        channel.finish(figures, can_continue=options.jobs == 1 or (memory_in_use()[1] or 0) <= IDLE_BYTES)


if __name__ == "__main__":
    main()
