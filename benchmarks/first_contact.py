"""What the suites first_contact_1 and first_contact_2 share.

As in `real_sci`, each builder sets jax_enable_x64 for itself, and names that end in _f64 are float64. As in `real_ml`,
training steps start from a mid-run optimiser state and return a small result in which nothing is dead.
"""

import importlib
import os
import sys

import jax
import numpy as np
import suites
from workloads.base import workload

# Importing either suite refills the shared registry, so `suites` takes its copies first.
suites.registry_of("real_ml")
suites.registry_of("real_sci")

from real_ml import apply, checksum, fill, linen_shapes, name_of, next_token_loss, norm, optimiser_state, spec  # noqa: E402
from real_sci import science  # noqa: E402

__all__ = ["checksum", "fill", "linen_shapes", "name_of", "next_token_loss", "science", "spec"]


def ml(tolerance):
    """Like `science`, in the group "ml"."""
    return lambda build: workload("ml", tolerance)(science(tolerance)(build))


def training(inputs, loss, tx, params, batch, show, second=1e-6):
    """One Optax step on `loss(params, *batch)`, and its arguments. `show` names the leaves to return whole."""

    def step(params, state, *batch):
        return apply(tx, *jax.value_and_grad(loss)(params, *batch), params, state, show)

    return step, (params, optimiser_state(inputs, tx, params, second=second), *batch)


def import_without(library, optional):
    """Import a library as if one of its optional dependencies, which is slow to import, were not installed."""
    if optional in sys.modules:
        return importlib.import_module(library)
    sys.modules[optional] = None
    try:
        return importlib.import_module(library)
    finally:
        del sys.modules[optional]


def import_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras


def keras_training(inputs, make_model, optimiser, loss_of, batch, special):
    """The step of Keras's guide to training loops in JAX, and its arguments."""
    keras = import_keras()

    def uninitialised():
        return keras.StatelessScope(initialize_variables=False)

    with uninitialised():
        model = make_model()
        optimiser.build(model.trainable_variables)

    def value_of(variable):
        name, shape, dtype = variable.name, variable.shape, variable.dtype
        if "int" in dtype:  # seeds, and the count of steps
            return inputs.integers(1000, *shape).astype(dtype) + np.ones(shape, dtype)
        if name == "learning_rate":
            return np.asarray(variable)
        if name.endswith(("_momentum", "_velocity")):
            return np.full(shape, 1e-6, dtype)
        around_one = {"gamma": (1, 0.05), "moving_variance": (1, 0.05)}
        return fill(inputs, {name: spec(*shape)}, special=around_one | special)[name]

    def loss(weights, others, x, y):
        predicted, others = model.stateless_call(weights, others, x, training=True)
        return loss_of(y, predicted), others

    def step(weights, others, state, x, y):
        with uninitialised():
            (value, others), grads = jax.value_and_grad(loss, has_aux=True)(weights, others, x, y)
            updated, state = optimiser.stateless_apply(state, grads, weights)
        updates = [new - old for new, old in zip(updated, weights)]
        return value, norm(updates), updates[-2], checksum(updated), checksum(others), checksum(state)

    groups = model.trainable_variables, model.non_trainable_variables, optimiser.variables
    return step, (*([value_of(variable) for variable in group] for group in groups), *batch)
