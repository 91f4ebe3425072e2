"""Plans a training step of an 8-billion-parameter Llama on meshes of many devices, beside XLA's partitioner.

    python benchmarks/sharded_plans.py 8x1 2x4 64x1 8x8 [--unrolled]

A mesh of DxM shards the batch and the weights D ways, and each layer M ways. Nothing is run, and no GPU is needed.
Braze plans for an H100 with NCCL. XLA's figures are read from its CPU backend, so all is in float32, which that backend
does not widen. Bytes are those that one device receives in a step, by the ring algorithm.
"""

import argparse
import math
import os
import re
import time
from dataclasses import replace

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from braze.compiler import compile_source
from braze.explanation.links import received_bytes
from braze.runtime.target import H100

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD, VOCABULARY, LENGTH = 32, 4096, 14336, 32, 8, 128, 128256, 2048
LAYER = {
    "norm1": ((WIDTH,), ()),
    "norm2": ((WIDTH,), ()),
    "query": ((WIDTH, HEADS, HEAD), ("data", "model")),
    "key": ((WIDTH, KEY_HEADS, HEAD), ("data", "model")),
    "value": ((WIDTH, KEY_HEADS, HEAD), ("data", "model")),
    "out": ((HEADS, HEAD, WIDTH), ("model", None, "data")),
    "gate": ((WIDTH, HIDDEN), ("data", "model")),
    "up": ((WIDTH, HIDDEN), ("data", "model")),
    "down": ((HIDDEN, WIDTH), ("model", "data")),
}


def by_batch(x, *rest):
    return jax.lax.with_sharding_constraint(x, P("data", *rest))


def norm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain


def rotated(x):
    angles = jnp.arange(LENGTH)[:, None, None] * 5e5 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1)


@jax.checkpoint
def layer(x, w):
    normed = norm(x, w["norm1"])
    q, k, v = (
        by_batch(jnp.einsum("bse,ehd->bshd", normed, w[name]), None, "model") for name in ("query", "key", "value")
    )
    heads = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    x = by_batch(x + jnp.einsum("bshd,hde->bse", heads, w["out"]))
    normed = norm(x, w["norm2"])
    return by_batch(x + by_batch(jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"]), None, "model") @ w["down"]), None


def loss(w, tokens):
    x = by_batch(w["embedding"][tokens])
    if isinstance(w["layers"], list):
        for weights in w["layers"]:
            x, _ = layer(x, weights)
    else:
        x, _ = jax.lax.scan(layer, x, w["layers"])
    logits = by_batch(norm(x, w["norm"]) @ w["head"].T, None, "model")
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.roll(tokens, -1, 1)[..., None], -1).mean()


def step(state, tokens):
    w, means, squares = state
    value, gradients = jax.value_and_grad(loss)(w, tokens)
    clip = jax.lax.rsqrt(jnp.maximum(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients)), 1))
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * clip * g, means, gradients)
    squares = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * (clip * g) ** 2, squares, gradients)
    return (jax.tree.map(lambda p, m, v: p - 1e-4 * m / (jnp.sqrt(v) + 1e-8), w, means, squares), means, squares), value


def lowered(shape, unrolled):
    devices = jax.devices()[: math.prod(shape)]
    mesh = jax.make_mesh(shape, ("data", "model"), axis_types=(AxisType.Auto,) * 2, devices=devices)

    def array(extents, spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(extents, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    stacked = {name: array((LAYERS, *extents), (None, *spec)) for name, (extents, spec) in LAYER.items()}
    layers = [{name: array(*each) for name, each in LAYER.items()}] * LAYERS if unrolled else stacked
    table = array((VOCABULARY, WIDTH), ("model", "data"))
    state = ({"embedding": table, "head": table, "norm": array((WIDTH,), ()), "layers": layers},) * 3
    with jax.set_mesh(mesh):
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(jax.tree.map(lambda x: x.sharding, state), P()))
        return jitted.lower(state, array((shape[0], LENGTH), ("data",), jnp.int32))


def _members(line, devices):
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(found[1])
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        return math.prod(int(part or sizes[name]) for name, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2]))
    found = re.search(r"replica_groups=\{\{(.*?)\}", line)
    return found[1].count(",") + 1 if found else devices


def received_by_xla(text, devices):
    """Its only loops with collectives are the scans over the layers. Every element has four bytes."""
    total, trips = 0, LAYERS
    for line in text.splitlines():
        trips = 1 if line.startswith("ENTRY") else trips
        if found := re.search(r" = (.*) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\(", line):
            size = 4 * sum(
                math.prod(map(int, filter(None, each.split(",")))) for each in re.findall(r"\[(.*?)\]", found[1])
            )
            n = _members(line, devices)
            shares = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}
            total += trips * size * shares.get(found[2], (n - 1) / n)
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("meshes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--unrolled", action="store_true", help="write the layers out, and do not scan over them")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(map(math.prod, options.meshes)))
    print("mesh    GB received: Braze     XLA    GB of memory: Braze     XLA    Braze's compile time")
    for shape in options.meshes:
        program = lowered(shape, options.unrolled)
        source, start = program.as_text(), time.process_time()
        ours = compile_source(source, replace(H100, has_nccl=True))
        seconds, theirs = time.process_time() - start, program.compile()
        sizes, aliased = theirs.memory_analysis(), sum(ours.results[result].nbytes for result, _ in ours.aliases)
        memory = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        figures = [received_bytes(ours.thunks), received_by_xla(theirs.as_text(), math.prod(shape))]
        figures += [sum(ours.allocation_sizes) - aliased, memory - sizes.alias_size_in_bytes]
        cells = "".join(f"{figure / 1e9:{width}.1f}" for figure, width in zip(figures, (18, 8, 23, 8)))
        print(f"{'x'.join(map(str, shape)):8}{cells}{seconds:14.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
