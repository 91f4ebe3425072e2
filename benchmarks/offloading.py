#!/usr/bin/env python3
"""Time and memory of a scanned, checkpointed model's gradient, with what it saves on the device and on the host.

    JAX_PLATFORMS=braze offloading.py
    JAX_PLATFORMS=cuda offloading.py --layers 32 --tokens 32768

Offloading products is bound by the bus. Offloading only each layer's input can hide behind the computation.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

policies = jax.checkpoint_policies
POLICIES = {
    "products on the device": policies.dots_with_no_batch_dims_saveable,
    "products on the host": policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "inputs on the device": policies.save_only_these_names("input"),
    "inputs on the host": policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


def layer(x, weights):
    x = checkpoint_name(x, "input")
    up, down = weights
    return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None


def compiled_gradient(policy, weights, x):
    def loss(weights, x):
        y, _ = jax.lax.scan(jax.checkpoint(layer, policy=policy, prevent_cse=False), x, weights)
        return jnp.square(y.astype(jnp.float32)).mean()

    return jax.jit(jax.grad(loss)).lower(weights, x).compile()


def inputs(layers, tokens, width):
    shapes = (layers, width, 4 * width), (layers, 4 * width, width), (tokens, width)
    up, down, x = (jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes))
    return (up / width**0.5, down / (4 * width * layers) ** 0.5), x


def row(name, gradient, arguments):
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(gradient(*arguments))
        seconds.append(time.perf_counter() - start)
    memory, norm = gradient.memory_analysis(), jnp.linalg.norm(result[0].astype(jnp.float32).ravel())
    device, host = memory.temp_size_in_bytes / 1e9, memory.host_temp_size_in_bytes / 1e9
    sizes = f"{device:6.2f} GB on the device {host:6.2f} on the host"
    return f"{name:24}{statistics.median(seconds[1:]) * 1e3:8.1f} ms  {sizes}  gradient's norm {norm:.4g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in ("layers", 24), ("tokens", 16384), ("width", 1024):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    arguments = inputs(**vars(parser.parse_args()))
    for name, policy in POLICIES.items():
        print(row(name, compiled_gradient(policy, *arguments), arguments), flush=True)


if __name__ == "__main__":
    main()
