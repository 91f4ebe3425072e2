#!/usr/bin/env python3
"""Time what surrounds a program's kernels on JAX platforms side by side; the first platform is the reference.

    overheads.py --platforms cuda,braze                   everything, on a GPU
    overheads.py --platforms cpu,braze --megabytes 16 calls transfers

Each platform gets a new process with empty caches. Every figure is a median, in microseconds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

EAGER = {
    "elementwise": lambda jnp: [jnp.sin, jnp.exp, jnp.tanh, jnp.abs, lambda x: x + x, lambda x: x > x],
    "broadcast": lambda jnp: [lambda x: x * 2.0, lambda x: x - np.ones(x.shape[1], np.float32)],
    "conversion": lambda jnp: [lambda x: x.astype(jnp.bfloat16), lambda x: x.astype(jnp.int32)],
    "reduction": lambda jnp: [jnp.sum, lambda x: x.mean(1), lambda x: x.max(0), lambda x: x.argmax(1)],
    "slice": lambda jnp: [lambda x: x[1:, 2:], lambda x: x[:, ::2]],
    "transpose": lambda jnp: [jnp.transpose],
}
SHAPES = [(40, 50), (43, 57), (100, 31), (19, 200)]
"""Each operation is new at the first, and then meets the others."""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work, rounds):
    work()
    return statistics.median(seconds(work) for _ in range(rounds))


def calls(jax, options):
    def back_to_back(function, arguments, count):
        def work():
            for _ in range(count):
                result = function(arguments)
            jax.block_until_ready(result)

        return median_seconds(work, 7) / count

    arrays = jax.device_put([np.full(256, index, np.float32) for index in range(300)])
    one = jax.jit(lambda x: x + 1)
    yield "jitted call, 1 array", back_to_back(one, arrays[0], 2000)
    yield "jitted call, 300 arrays", back_to_back(jax.jit(lambda xs: [x + 1 for x in xs]), arrays, 50)
    yield "jitted call and wait", median_seconds(lambda: one(arrays[0]).block_until_ready(), 1000)
    yield "jitted call and read", median_seconds(lambda: np.asarray(one(arrays[0])), 1000)


def time_in_braze():
    """A list that gains the time of each request to compile and load. It stays empty on other platforms."""
    spent = []
    if executables := sys.modules.get("braze.pjrt.executables"):
        compile = executables.Executables._compile
        executables.Executables._compile = lambda *arguments: spent.append(seconds(lambda: compile(*arguments)))
    return spent


def eager(jax, options):
    arrays = jax.block_until_ready([jax.device_put(np.ones(shape, np.float32)) for shape in SHAPES])
    spent, first, again, shares = time_in_braze(), [], [], {}
    for kind, operations in EAGER.items():
        for operation in operations(jax.numpy):
            for array in arrays:
                spent.clear()
                total = seconds(lambda: operation(array).block_until_ready())  # noqa: B023
                (first if array is arrays[0] else again).append(total)
                if spent and array is not arrays[0]:
                    shares.setdefault(kind, []).append(sum(spent))
    yield "first eager operation", statistics.median(first)
    yield "at a new shape", statistics.median(again)
    for kind, times in shares.items():
        yield f"  Braze's share: {kind}", statistics.median(times)


def transfers(jax, options):
    for name, size, rounds in [("4 bytes", 4, 1000), (f"{options.megabytes} MB", options.megabytes * 10**6, 3)]:
        host, up, down = np.ones(size // 4, np.float32), [], []
        for _ in range(rounds + 1):
            start = time.perf_counter()
            array = jax.device_put(host).block_until_ready()
            arrived = time.perf_counter()
            back = np.asarray(array)
            down.append(time.perf_counter() - arrived)
            up.append(arrived - start)
            assert back[0] == back[-1] == 1
            del array, back
        yield f"{name} to the device", statistics.median(up[1:])
        yield f"{name} from the device", statistics.median(down[1:])


PARTS = {"eager": eager, "calls": calls, "transfers": transfers}


def work(options):
    """In a child process: print a line of JSON for each figure."""
    start = time.perf_counter()
    import jax

    jax.block_until_ready(jax.jit(lambda x: -x)(1.0))
    print(json.dumps(["import and first result", time.perf_counter() - start]))
    for part in options.parts or PARTS:
        for figure in PARTS[part](jax, options):
            print(json.dumps(figure), flush=True)
            platform = jax.export.default_export_platform()  # `default_backend` shows Braze as "gpu"
            print(f"  {platform} {figure[0].strip()} {figure[1] * 1e6:.1f}", file=sys.stderr, flush=True)


def run_platform(platform):
    with tempfile.TemporaryDirectory() as cache:
        settings = {"JAX_PLATFORMS": platform, "JAX_ENABLE_COMPILATION_CACHE": "false", "BRAZE_CACHE_DIR": cache}
        command = [sys.executable, *sys.argv, "--worker"]
        done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True)
    return dict(map(json.loads, done.stdout.splitlines()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default all")
    parser.add_argument("--platforms", type=lambda text: text.split(","), default="cuda,braze")
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the large transfer")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.worker:
        return work(options)
    results = [run_platform(platform) for platform in options.platforms]
    reference, candidate = results[0], results[-1]
    print(f"{'':32}{'µs':>12}{'ref':>12}{'ratio':>8}")
    for name, ours in candidate.items():
        beside = f"{reference[name] * 1e6:12.1f}{reference[name] / ours:7.2f}x" if name in reference else ""
        print(f"{name:32}{ours * 1e6:12.1f}{beside}")


if __name__ == "__main__":
    main()
