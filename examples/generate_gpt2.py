"""Continue a text with the pretrained GPT-2, in plain JAX.

    pip install huggingface_hub safetensors 'tokenizers>=1'
    JAX_PLATFORMS=braze python examples/generate_gpt2.py "The capital of France"

The first run downloads 550 MB. Decoding is greedy, so every backend should print the same text.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def layer_norm(x, weights, name):
    return jax.nn.standardize(x, algorithm="stable") * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attention(x, weights, name, cache, start):
    """Writes the keys and values of `x` into the cache, from position `start`, and attends to all up to its own."""
    parts = jnp.split(linear(x, weights, f"{name}.c_attn"), 3, axis=-1)
    query, *fresh = (part.reshape(len(x), *cache[0].shape[1:]) for part in parts)
    keys, values = (jax.lax.dynamic_update_slice(old, new, (start, 0, 0)) for old, new in zip(cache, fresh))
    visible = jnp.arange(len(keys)) <= start + jnp.arange(len(x))[:, None]
    mixed = jax.nn.dot_product_attention(query, keys, values, mask=visible)
    return linear(mixed.reshape(x.shape), weights, f"{name}.c_proj"), (keys, values)


def next_token(weights, tokens, caches, start):
    x = weights["wte.weight"][tokens] + jax.lax.dynamic_slice_in_dim(weights["wpe.weight"], start, len(tokens))
    updated = []
    for layer, cache in enumerate(caches):
        mixed, cache = attention(layer_norm(x, weights, f"h.{layer}.ln_1"), weights, f"h.{layer}.attn", cache, start)
        x += mixed
        hidden = linear(layer_norm(x, weights, f"h.{layer}.ln_2"), weights, f"h.{layer}.mlp.c_fc")
        x += linear(jax.nn.gelu(hidden), weights, f"h.{layer}.mlp.c_proj")
        updated.append(cache)
    return jnp.argmax(weights["wte.weight"] @ layer_norm(x[-1], weights, "ln_f")), updated


@jax.jit(static_argnames=("count", "layers", "heads"))
def generate(weights, prompt, count, layers, heads):
    """The `count` tokens that follow the prompt, which is read in one pass."""

    def step(state, position):
        token, caches = next_token(weights, state[0][None], state[1], position)
        return (token, caches), token

    empty = jnp.zeros((len(prompt) + count, heads, weights["wte.weight"].shape[1] // heads))
    with jax.default_matmul_precision("highest"):  # TF32 could decide a close call another way
        first = next_token(weights, prompt, [(empty, empty)] * layers, 0)
        _, others = jax.lax.scan(step, first, len(prompt) + jnp.arange(count - 1))
    return jnp.append(first[0], others)


def load(model):
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
    config, weights, tokenizer = (folder / name for name in FILES)
    weights = {name.removeprefix("transformer."): array for name, array in load_file(weights).items()}
    return json.loads(config.read_text()), weights, Tokenizer.from_str(tokenizer.read_text("utf-8")).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add; default: %(default)s")
    parser.add_argument("--model", default="openai-community/gpt2", help="or a folder; default: %(default)s")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    try:
        config, weights, tokenizer = load(options.model)
    except ImportError as error:
        parser.error(f"{error}; run: pip install huggingface_hub safetensors 'tokenizers>=1'")
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    prompt = list(tokenizer.encode(options.prompt).ids)
    if len(prompt) + options.tokens > config["n_positions"]:
        parser.error(f"{len(prompt)} + {options.tokens} tokens exceed the model's {config['n_positions']} positions")

    weights, seconds = jax.block_until_ready(jax.device_put(weights)), []
    for _ in range(2):
        start = time.perf_counter()
        tokens = generate(weights, jnp.array(prompt), options.tokens, config["n_layer"], config["n_head"]).tolist()
        seconds.append(time.perf_counter() - start)
    print(tokenizer.decode(prompt + tokens, skip_special_tokens=False))
    speed = f"{options.tokens / seconds[1]:.0f} tokens a second, after a first run of {seconds[0]:.1f} s"
    print(f"\n{jax.devices()[0]!r} on {jax.devices()[0].device_kind}: {speed}")


if __name__ == "__main__":
    main()
