#!/usr/bin/env python3
"""Run libraries' own kernels on Braze and on XLA:GPU in one process. Check that they agree, and compare their times.

    foreign_kernels.py                       JAX's Pallas kernels. It needs braze[pallas] and an H100
    foreign_kernels.py --ffi libfoo.so       also JAX's FFI example, built from examples/ffi's cuda_examples.cu

Exits 1 if any results differ.
"""

import argparse
import ctypes
import os
import sys
from functools import partial

os.environ |= {"JAX_PLATFORMS": "braze,cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

import jax
import numpy as np
from measurement import seconds_a_call

ROUNDS, CALLS = 5, 50


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32).astype(dtype) / 4


def mosaic_attention():
    from jax.experimental.pallas.ops.gpu.attention_mgpu import TuningConfig, attention

    config = TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2)
    return partial(attention, config=config), [normal(1, 4096, 16, 128)] * 3


def mosaic_matmul():
    from jax.experimental.pallas.ops.gpu.hopper_matmul_mgpu import TuningConfig, matmul

    config = TuningConfig(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4, grid_tile_width=8)
    return lambda a, b: matmul(a, b, None, config), [normal(4096, 4096)] * 2


def triton_attention_gradient():
    from jax.experimental.pallas.ops.gpu.attention import mha

    def loss(q, k, v):
        return mha(q, k, v, None, causal=True).astype(np.float32).sum()

    return jax.grad(loss, (0, 1, 2)), [normal(2, 2048, 16, 64)] * 3


def triton_layer_norm():
    from jax.experimental.pallas.ops.gpu.layer_norm import layer_norm

    return layer_norm, [normal(8, 2048, 2048), normal(2048), normal(2048)]


def ffi_example(path):
    library = ctypes.CDLL(os.path.abspath(path))
    for target, symbol in (("forward", library.FooFwd), ("backward", library.FooBwd)):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(symbol), platform="CUDA")

    def both_ways(a, b):
        c, saved = jax.ffi.ffi_call("forward", (a, a))(a, b, n=np.uint64(a.size))
        return jax.ffi.ffi_call("backward", (a, a))(c, a, saved, n=np.uint64(a.size))

    return both_ways, [normal(1 << 16, dtype=np.float32)] * 2


def compare(name, function, arguments):
    """The platforms take turns, so that both meet the same clock."""
    jitted = jax.jit(function)
    placed = [jax.device_put(arguments, jax.devices(platform)[0]) for platform in ("cuda", "braze")]
    theirs, ours = (jax.tree.leaves(jax.device_get(jitted(*each))) for each in placed)
    error = max(np.abs(a.astype("f") - b).max() / np.abs(a).max() for a, b in zip(theirs, ours, strict=True))
    xla, braze = np.median([[seconds_a_call(jitted, each, CALLS) for each in placed] for _ in range(ROUNDS)], axis=0)
    agrees = error < 4e-3  # a few units in the last place of float16
    times = f"XLA {xla * 1e6:8.1f} µs   Braze {braze * 1e6:8.1f} µs   {braze / xla:.3f} of its time"
    print(f"{name:28}{times}   relative error {error:.0e}{'' if agrees else '   WRONG'}", flush=True)
    return agrees


def main():
    kernels = (mosaic_attention, mosaic_matmul, triton_attention_gradient, triton_layer_norm)
    cases = {case.__name__: case for case in kernels}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(cases)}, ffi_example")
    parser.add_argument("--ffi", metavar="LIBRARY")
    options = parser.parse_args()
    if options.ffi:
        cases["ffi_example"] = partial(ffi_example, options.ffi)
    if unknown := set(options.names) - set(cases):
        parser.error(f"there is no case {', '.join(unknown)}")
    print(jax.devices("braze")[0].device_kind)
    agreed = [compare(name, *cases[name]()) for name in options.names or cases]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
