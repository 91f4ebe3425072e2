"""Solves a long tridiagonal system in parallel, by rotations, which are stable in any order.

Two neighbouring equations form a *link* between two pairs of unknowns, and the system is a chain of links. Each chunk
of the chain is joined into one link, which eliminates the pairs inside it. Those links form a shorter chain, whose
solution gives the ends of every chunk.

A row has its coefficients along the last axis, followed by its right-hand sides. A link has two rows, with
coefficients for the pair on the left and then for that on the right.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from braze.ir.sizes import ceil_div

_LONGEST_CHUNK = 16


def size(x: Array) -> Array:
    """Near to the magnitude, and quicker to find."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def _rotated(top: Array, bottom: Array) -> tuple[Array, Array]:
    """The second row loses its first coefficient."""
    x, y = top[..., :1], bottom[..., :1]
    rests, scale = y == 0, 1 / jnp.maximum(jnp.maximum(size(x), size(y)), jnp.finfo(x.dtype).tiny)
    x, y = x * scale, y * scale
    inverse = jax.lax.rsqrt((x * x.conj() + y * y.conj()).real)
    cosine, sine = jnp.where(rests, 1, x * inverse), jnp.where(rests, 0, y * inverse)
    return cosine.conj() * top + sine.conj() * bottom, cosine * bottom[..., 1:] - sine * top[..., 1:]


def _eliminated(rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """A triangle for the first two unknowns, and the other rows without them."""
    triangle, rest = [], list(rows)
    for _ in range(2):
        pivot, *rest = rest
        for index, row in enumerate(rest):
            pivot, rest[index] = _rotated(pivot, row)
        triangle.append(pivot)
    return triangle, rest


def _substituted(triangle: Sequence[Array], known: Sequence[Array]) -> Array:
    """The pair that the triangle gives, from the unknowns that follow it."""
    for row in reversed(triangle):
        rest = row[..., len(known) + 1 :] - sum(row[..., j : j + 1] * x for j, x in enumerate(known, 1))
        known = [rest / row[..., :1], *known]
    return jnp.stack(known[:2], -2)


def _joined(link: Array, following: Array) -> tuple[Array, Sequence[Array]]:
    """The columns go in the order: middle pair, left pair, right pair."""
    zeros = jnp.zeros_like(link[..., :2])
    above = jnp.concatenate([link[..., 2:4], link[..., :2], zeros, link[..., 4:]], -1)
    below = jnp.concatenate([following[..., :2], zeros, following[..., 2:]], -1)
    triangle, rest = _eliminated([*jnp.unstack(above, axis=-2), *jnp.unstack(below, axis=-2)])
    return jnp.stack(rest, -2), triangle


def _solve_chain(links: Array) -> tuple[Array, Array]:
    """The pair on the left of each link, and the pair after the last. The outermost unknown at each end is zero."""
    count, *batch, _, width = links.shape
    if count == 1:
        rows = jnp.concatenate([links[..., 1:3], links[..., 4:]], -1)
        ends = _substituted(_eliminated(jnp.unstack(rows, axis=-2))[0], [])[..., ::-1, :]
        is_second = np.arange(2)[:, None] == 1
        return jnp.where(is_second, ends, 0), jnp.where(is_second, 0, ends)
    length = math.ceil(count ** (1 / math.ceil(math.log(count, _LONGEST_CHUNK + 0.5))))
    chunks = ceil_div(count, length)
    repeat = (np.eye(2, width, 2) - np.eye(2, width)).astype(links.dtype)  # says that its two pairs are equal
    steps = jnp.concatenate([links, jnp.broadcast_to(repeat, (chunks * length - count, *batch, 2, width))])
    steps = steps.reshape(chunks, length, *batch, 2, width).swapaxes(0, 1)
    shorter, triangles = jax.lax.scan(_joined, steps[0], steps[1:])
    starts, end = _solve_chain(shorter)

    def step_back(pair: Array, triangle: Sequence[Array]) -> tuple[Array, Array]:
        return (_substituted(triangle, [*jnp.unstack(starts, axis=-2), *jnp.unstack(pair, axis=-2)]),) * 2

    inside = jax.lax.scan(step_back, jnp.concatenate([starts[1:], end]), triangles, reverse=True)[1]
    return jnp.concatenate([starts[None], inside]).swapaxes(0, 1).reshape(-1, *end.shape[1:])[:count], end


def solve_in_parallel(lower: Array, diagonal: Array, upper: Array, sides: Array) -> Array:
    """All have the equations along their first axis. Where a pivot is zero, the solution is NaN."""
    count = len(sides)
    equation = jnp.arange(count).reshape(-1, *[1] * (sides.ndim - 1))
    zeros = jnp.zeros_like(diagonal)
    bands = [zeros, jnp.where(equation > 0, lower, 0), diagonal, jnp.where(equation < count - 1, upper, 0), zeros]
    shifted = (jnp.where(equation % 2 == 0, even, odd) for odd, even in itertools.pairwise(bands))
    rows = jnp.concatenate([*shifted, sides], -1)
    spare = np.eye(1, rows.shape[-1], 2, rows.dtype)[0]  # an equation for one more unknown
    rows = jnp.concatenate([rows, jnp.broadcast_to(spare, (count % 2, *rows.shape[1:]))])
    pairs = jnp.concatenate(_solve_chain(jnp.moveaxis(rows.reshape(-1, 2, *rows.shape[1:]), 1, -2)))
    solution = jnp.moveaxis(pairs, -2, 1).reshape(-1, *sides.shape[1:])[1 : count + 1]
    return jnp.where(jnp.isfinite(solution).all(0), solution, jnp.nan)
