"""Train GPT-2 on the bytes of a text, in plain JAX.

    JAX_PLATFORMS=braze python examples/train_gpt2.py
    JAX_PLATFORMS=braze python examples/train_gpt2.py --mesh 4x2

On a GPU the model has its full 124 million parameters, and the batch is sized to the card. Elsewhere a small model is
the default. A mesh of DxM devices shards the batch and the weights D ways (FSDP), and each layer M ways (tensor
parallelism). For several hosts, run one process on each, with --coordinator, --processes and --process.
"""

import argparse
import itertools
import sysconfig
import time
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

REPORT_EVERY = 10
WARMUP_STEPS = 20
BETA1, BETA2, WEIGHT_DECAY = 0.9, 0.95, 0.1


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    vocabulary: int
    context: int
    batch: int
    learning_rate: float


# GPT-2's 50,257 tokens, padded to a multiple of 64. Bytes use only the first 256, but the work is the same.
FULL = Config(layers=12, width=768, heads=12, vocabulary=50304, context=1024, batch=8, learning_rate=6e-4)
SMALL = Config(layers=2, width=64, heads=2, vocabulary=256, context=64, batch=8, learning_rate=5e-3)
STATE_BYTES, SEQUENCE_BYTES = 3e9, 2.6e9
"""What FULL needs on a GPU that cannot fuse its attention: for the optimiser, and for each sequence of a batch."""


def fitted(config, memory_bytes, shards=1):
    """With as large a batch for each shard as surely fits."""
    room = int((memory_bytes - STATE_BYTES) // SEQUENCE_BYTES)
    return replace(config, batch=shards * max(1, min(config.batch, room)))


def sharded(x, *axes):
    return x if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(x, P(*axes))


def sharded_weights(weights):
    """A layer's first matrix is split by its columns and its second by its rows, so the pair needs one all-reduce."""

    def one(path, weight):
        is_second = path[-1].key == "tokens" or (
            len(path) > 1 and path[-2] in map(jax.tree_util.DictKey, ("out", "down"))
        )
        return sharded(weight, *(() if weight.ndim < 2 else ("model", "data") if is_second else ("data", "model")))

    return jax.tree.map_with_path(one, weights)


@jax.jit(static_argnames="shape")
def normal(seed, scale, shape):
    return scale * jax.random.normal(jax.random.key(seed), shape)


def initial_parameters(config):
    seeds, width = itertools.count(), config.width
    residual_scale = 0.02 / (2 * config.layers) ** 0.5

    def norm():
        return {"gain": jnp.ones(width), "bias": jnp.zeros(width)}

    def dense(rows, columns, scale=0.02):
        return {"kernel": normal(next(seeds), scale, (rows, columns)), "bias": jnp.zeros(columns)}

    def block():
        return {
            "norm1": norm(),
            "qkv": dense(width, 3 * width),
            "out": dense(width, width, residual_scale),
            "norm2": norm(),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width, residual_scale),
        }

    return {
        "tokens": normal(next(seeds), 0.02, (config.vocabulary, width)),
        "positions": normal(next(seeds), 0.01, (config.context, width)),
        "blocks": [block() for _ in range(config.layers)],
        "norm": norm(),
    }


@jax.named_scope("norm")
def layer_norm(x, weights):
    normed = jax.nn.standardize(x.astype(jnp.float32), algorithm="stable")
    return (normed * weights["gain"] + weights["bias"]).astype(x.dtype)


@jax.named_scope("linear")
def linear(x, weights):
    return x @ weights["kernel"].astype(x.dtype) + weights["bias"].astype(x.dtype)


@jax.named_scope("attention")
def attention(x, block, heads):
    batch, length, _ = x.shape
    q, k, v = (part.reshape(batch, length, heads, -1) for part in jnp.split(linear(x, block["qkv"]), 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    probabilities = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)).astype(x.dtype)
    return linear(jnp.einsum("bhqk,bkhd->bqhd", probabilities, v).reshape(x.shape), block["out"])


def cross_entropy(parameters, tokens, heads):
    """Parameters are float32; activations and matrix products are bfloat16."""
    x = (parameters["tokens"][tokens[:, :-1]] + parameters["positions"]).astype(jnp.bfloat16)
    for block in parameters["blocks"]:
        x = sharded(x, "data")
        x = sharded(x + attention(layer_norm(x, block["norm1"]), block, heads), "data")
        x += linear(jax.nn.gelu(linear(layer_norm(x, block["norm2"]), block["up"])), block["down"])
    logits = layer_norm(sharded(x, "data"), parameters["norm"]) @ parameters["tokens"].astype(x.dtype).T
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()


@jax.jit(static_argnames="heads", donate_argnames="state")
def train_step(state, tokens, step, rate, heads):
    """AdamW, with the gradient's norm clipped to one. Steps count from one."""
    parameters, means, squares = state
    loss, gradients = jax.value_and_grad(cross_entropy)(parameters, tokens, heads)
    clip = jax.lax.rsqrt(jnp.maximum(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients)), 1))
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * (clip * g), means, gradients)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * (clip * g) ** 2, squares, gradients)
    mean_scale, square_scale = 1 / (1 - BETA1**step), 1 / (1 - BETA2**step)

    def update(p, m, v):
        decay = WEIGHT_DECAY * p if p.ndim > 1 else 0
        return p - rate * (mean_scale * m / (jnp.sqrt(square_scale * v) + 1e-8) + decay)

    return tuple(map(sharded_weights, (jax.tree.map(update, parameters, means, squares), means, squares))), loss


def train(config, text, steps):
    parameters = sharded_weights(initial_parameters(config))
    count = sum(p.size for p in jax.tree.leaves(parameters))
    print(
        f"{count / 1e6:.1f}M parameters, {config.batch} x {config.context} tokens a step, {text.size:,} bytes of text"
    )
    state = parameters, *(sharded_weights(jax.tree.map(jnp.zeros_like, parameters)) for _ in range(2))
    excerpts = np.lib.stride_tricks.sliding_window_view(text, config.context + 1)
    rng = np.random.default_rng(0)
    reported, clock = 0, time.perf_counter()
    for step in range(1, steps + 1):
        tokens = excerpts[rng.integers(len(excerpts), size=config.batch)].astype(np.int32)
        rate = config.learning_rate * min(step / WARMUP_STEPS, 1 - 0.9 * (step - 1) / steps)
        state, loss = train_step(state, tokens, float(step), rate, config.heads)
        if step in (1, steps) or step % REPORT_EVERY == 0:
            loss = float(loss)  # waits for the device
            seconds = (time.perf_counter() - clock) / (step - reported)
            timing = f"{seconds:.1f} s, with compilation" if step == 1 else f"{seconds * 1e3:.1f} ms a step"
            print(f"step {step:4}  loss {loss:7.4f}  {timing}", flush=True)
            reported, clock = step, time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
    parser.add_argument("--small", action=argparse.BooleanOptionalAction, help="default: small unless on a GPU")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the sources of Python's standard library")
    parser.add_argument("--mesh", metavar="DxM", help="default: one device")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens for the others")
    parser.add_argument("--processes", type=int, default=1, help="how many there are")
    parser.add_argument("--process", type=int, default=0, help="which this is")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    files = [options.text] if options.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")

    if address := options.coordinator:
        jax.distributed.initialize(
            address,
            options.processes,
            options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    shape = (1, 1)
    if options.mesh:
        shape = tuple(int(size) if size.isdecimal() else 0 for size in options.mesh.split("x"))
        if len(shape) != 2 or shape[0] * shape[1] != jax.device_count():
            parser.error(f"--mesh must be DxM, where D times M is the number of devices, {jax.device_count()}")
        jax.set_mesh(jax.make_mesh(shape, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto)))

    device = jax.local_devices()[0]
    on_gpu = device.platform == "gpu"
    config = SMALL if options.small or (options.small is None and not on_gpu) else FULL
    if on_gpu and config is FULL:
        config = fitted(config, device.memory_stats()["bytes_limit"], shape[0])
    if text.size <= config.context:
        parser.error(f"the text has {text.size} bytes, and must have more than {config.context}")
    print(f"Training GPT-2 on {device!r}: {device.device_kind}")
    train(config, text, options.steps)


if __name__ == "__main__":
    main()
