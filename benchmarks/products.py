#!/usr/bin/env python3
"""Time matrix products of mixed shapes, layouts and types: Braze's default, against Braze made to call cuBLASLt.

    products.py            every case, on a GPU
    products.py 'bf16*'    those whose names match

A name gives the type, the layout (t for a transposed operand), and batch x m x n x k.
"""

import fnmatch
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from dataclasses import replace

os.environ["JAX_PLATFORMS"] = "cpu"  # JAX only traces here

import jax
import jax.numpy as jnp
import numpy as np

from braze.compiler import Options, compile_source
from braze.devices import open_device
from braze.runtime.call import placed

TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "f8": jnp.float8_e4m3fn, "i8": jnp.int8}
RESULT_TYPES = {"f8": jnp.bfloat16, "i8": jnp.int32}
SHAPES = [
    *[(1, n, n, n) for n in (512, 1024, 2048, 4096)],
    *[(1, 8192, n, k) for n, k in ((8192, 2048), (2048, 8192), (1536, 1536), (512, 1536), (256, 256), (50257, 768))],
    *[(1, m, n, k) for m, n, k in ((32, 8192, 2048), (32, 2048, 8192), (128, 4096, 4096), (8, 32000, 4096))],
    *[(1, m, n, k) for m, n, k in ((1536, 4096, 8192), (768, 768, 16384), (256, 256, 8192), (64, 256, 401408))],
    *[(1, m, n, k) for m, n, k in ((401408, 256, 64), (100352, 128, 512), (16384, 1152, 1152), (32768, 320, 320))],
    *[(1, m, n, k) for m, n, k in ((1024, 50, 4000), (100003, 257, 64), (6291456, 5, 5), (3000, 1001, 777))],
    *[(96, 1024, 1024, 64), (96, 1024, 64, 1024), (12, 1536, 1536, 4096), (2048, 64, 64, 128), (64, 200, 200, 200)],
]
_LAYOUTS = itertools.cycle(["nn", "nt", "tn"])
CASES = {
    f"{dtype}_{layout}_{'x'.join(map(str, shape))}": (dtype, layout, shape)
    for shape in SHAPES
    for dtype, layout in (("bf16", "nn"), ("bf16", next(_LAYOUTS)[::-1]), ("f16", "tn"), ("f32", next(_LAYOUTS)))
}
CASES |= {
    f"{dtype}_nt_{'x'.join(map(str, shape))}": (dtype, "nt", shape)
    for shape in SHAPES[1:7] + SHAPES[10:13]
    for dtype in RESULT_TYPES
}
ROUND_SECONDS = 0.004
REPEATS = 8
"""Of a product in each launch, so that the time is the GPU's and not the host's."""


def source(name):
    dtype, layout, (batch, m, n, k) = CASES[name]
    axes = ["bmk" if layout[0] == "n" else "bkm", "bkn" if layout[1] == "n" else "bnk"]
    sizes = {"b": batch, "m": m, "n": n, "k": k}
    operands = [jax.ShapeDtypeStruct(tuple(map(sizes.get, each)), TYPES[dtype]) for each in axes]
    product = jax.jit(
        lambda a, b: jnp.einsum(f"{','.join(axes)}->bmn", a, b, preferred_element_type=RESULT_TYPES.get(dtype))
    )
    return product.trace(*operands).lower(lowering_platforms=("braze",)).as_text()


def both_ways(name, target):
    return [compile_source(source(name), target, Options(generate_products=way)) for way in (None, False)]


def random_arguments(executable):
    pool = np.random.default_rng(0).standard_normal(100003, np.float32)
    return [
        np.resize((pool * (30 if type.dtype == np.int8 else 1)).astype(type.dtype), type.shape)
        for type in executable.parameters
    ]


def microseconds(executables, device, arguments):
    """For programs with the same arguments. Their rounds alternate, so that all meet the same clock rates."""
    arrays = placed(executables[0], device, arguments)
    addresses = np.array([array.address for array in arrays], np.uint64)

    def seconds(program, calls):
        start = time.perf_counter()
        for _ in range(calls):
            program.launch(addresses.ctypes.data, None)
        device.fence().wait()
        return (time.perf_counter() - start) / calls

    programs = [device.load(replace(each, thunks=each.thunks * REPEATS)) for each in executables]
    calls = [max(int(ROUND_SECONDS / min(seconds(each, 1) for _ in range(3))), 1) for each in programs]
    rounds = [[seconds(*each) for each in zip(programs, calls)] for _ in range(5)]
    return [statistics.median(times) * 1e6 / REPEATS for times in zip(*rounds)]


def main():
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[1:] or ["*"])]
    device, ratios = open_device("cuda"), {}
    with multiprocessing.get_context("spawn").Pool() as pool:
        compiled = pool.starmap(both_ways, [(name, device.target) for name in names])
    print(f"{'':36}{'default us':>12}{'cuBLASLt':>10}{'ratio':>8}")
    for name, executables in zip(names, compiled):
        ours, theirs = microseconds(executables, device, random_arguments(executables[0]))
        ratios[name] = theirs / ours
        print(f"{name:36}{ours:12.1f}{theirs:10.1f}{ratios[name]:7.2f}x", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"{len(ratios)} products: {mean:.2f}x as a geometric mean; the worst is {worst}, at {ratios[worst]:.2f}x")


if __name__ == "__main__":
    main()
