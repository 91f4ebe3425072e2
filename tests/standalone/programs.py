"""One small program in each of the forms that `braze.compile` takes."""

import io
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from braze.jax_compat import mlir


def layer(x, weights):
    hidden = jnp.tanh(x @ weights)
    return hidden.sum(axis=1), hidden.argmax(axis=0)


_rng = np.random.default_rng(0)
X, WEIGHTS = _rng.standard_normal((6, 8), np.float32), _rng.standard_normal((8, 4), np.float32)


def assert_layer(results, x=X, weights=WEIGHTS):
    hidden = np.tanh(x.astype(np.float64) @ weights)
    sums, positions = results
    np.testing.assert_allclose(sums, hidden.sum(axis=1), atol=1e-5)
    np.testing.assert_array_equal(positions, hidden.argmax(axis=0))


def text_of(function, *arguments, **options):
    return jax.jit(function, **options).lower(*arguments).as_text(debug_info=True)


def _bytecode(text):
    file = io.BytesIO()
    with mlir.parsed(text) as module:
        module.write_bytecode(file)
    return file.getvalue()


@cache
def forms():
    lowered, exported = jax.jit(layer).lower(X, WEIGHTS), jax.export.export(jax.jit(layer))(X, WEIGHTS)
    return {
        "text": lowered.as_text(debug_info=True),
        "bytecode": _bytecode(lowered.as_text(debug_info=True)),
        "portable": bytes(exported.mlir_module_serialized),
        "hlo": lowered.as_text("hlo"),
        "proto": lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(),
        "exported": exported,
        "artifact": bytes(exported.serialize()),
    }
