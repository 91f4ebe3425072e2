"""The index simplifier, against plain integer arithmetic."""

import random

import numpy as np
import pytest

from braze.ir.expr import Var, const, delinearise, linearise, minimum, var


def random_expression(rng, leaves, depth):
    """An expression, and its value at every point."""
    if depth == 0:
        return rng.choice(leaves)
    expr, values = random_expression(rng, leaves, depth - 1)
    number = rng.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
    match rng.choice(["add", "add", "scale", "shift", "quotient", "remainder", "digits", "min"]):
        case "add":
            other, other_values = random_expression(rng, leaves, rng.randrange(depth))
            return expr * number + other, values * number + other_values
        case "scale":
            return expr * -number, values * -number
        case "shift":
            return expr + (number - 7), values + number - 7
        case "quotient":
            return expr // number, values // number
        case "remainder":
            return expr % number, values % number
        case "digits":
            return expr // number % 4 * number + expr % number, values // number % 4 * number + values % number
    return minimum(expr, const(number)), np.minimum(values, number)


@pytest.mark.parametrize("seed", range(8))
def test_simplified_expressions_keep_their_values_and_ranges(seed):
    rng = random.Random(seed)
    for _ in range(400):
        variables = [Var(name, rng.choice([2, 3, 4, 6, 8, 13, 24])) for name in "abc"]
        points = dict(zip(variables, np.indices([variable.extent for variable in variables])))
        expr, wanted = random_expression(rng, [(v.expr, p) for v, p in points.items()], rng.randrange(1, 7))
        assert np.array_equal(np.broadcast_to(expr.evaluate(points), wanted.shape), wanted), expr
        assert expr.low <= wanted.min() and wanted.max() <= expr.high, expr


@pytest.mark.parametrize("seed", range(4))
def test_substituting_variables_for_variables_keeps_values(seed):
    """They may be exchanged, or become one, which no mere renaming could simplify."""
    rng, variables = random.Random(seed), [Var(name, 12) for name in "abc"]
    points = dict(zip(variables, np.indices([12] * 3)))
    for _ in range(200):
        expr, _ = random_expression(rng, [(v.expr, p) for v, p in points.items()], rng.randrange(1, 6))
        names = {variable: rng.choice(variables) for variable in rng.sample(variables, rng.randrange(1, 4))}
        changed = expr.substitute({old: new.expr for old, new in names.items()})
        wanted = expr.evaluate(points | {old: points[new] for old, new in names.items()})
        assert np.all(changed.evaluate(points) == wanted), (expr, names)
        assert len({atom for atom, _ in changed.terms}) == len(changed.terms)


@pytest.mark.parametrize("shape", [(6, 4, 5), (2, 3, 4, 5), (120,), (1, 120, 1), (15, 8)])
@pytest.mark.parametrize("position", [var("i", 120), var("i", 30) * 4 + var("j", 4), var("i", 5) * 24 + var("j", 24)])
def test_a_reshape_and_its_inverse_cancel(shape, position):
    assert linearise(delinearise(position, shape), shape) == position


def test_an_aligned_vector_stays_contiguous_through_a_remainder():
    lane = Var("v", 8)
    assert ((var("t", 1000) * 8 + lane.expr - 768) % 768).stride(lane) == 1
