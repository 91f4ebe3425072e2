"""Primitives that take one short step a row, written as scans. Their loops are compiled like any other."""

import jax
import jax.numpy as jnp
from jax import Array

from braze.jax_compat.long_tridiagonal import size, solve_in_parallel

_LONG, _MANY_SYSTEMS = 1024, 4096


def cholesky_update(factor: Array, vector: Array) -> Array:
    """The upper triangle R for which RᵀR is factorᵀ factor + vector vectorᵀ, by one rotation a row."""

    def rotate(vector: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        k, row = step
        x, y = row[k], vector[k]
        radius = jnp.hypot(x, y)
        cosine, sine = jnp.where(y == 0, 1, x / radius), jnp.where(y == 0, 0, y / radius)
        live = columns >= k
        return jnp.where(live, cosine * vector - sine * row, 0), jnp.where(live, cosine * row + sine * vector, row)

    columns = jnp.arange(vector.size)
    return jax.lax.scan(rotate, vector, (columns, factor))[1] if vector.size else factor


def _eliminate(current: tuple[Array, ...], incoming: tuple[Array, ...]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """A row is three coefficients and its right-hand sides. Returns what is left of one, and the other, the pivot."""
    exchange = size(incoming[0]) > size(current[0])
    top = tuple(jnp.where(exchange, new, old) for old, new in zip(current, incoming))
    bottom = tuple(jnp.where(exchange, old, new) for old, new in zip(current, incoming))
    multiplier = jnp.where(bottom[0] == 0, 0, bottom[0] / top[0])
    first, second, sides = (below - multiplier * above for above, below in zip(top[1:], bottom[1:]))
    return (first, second, jnp.zeros_like(first), sides), top


def _perturbed(pivot: Array, sides: Array, largest: Array) -> Array:
    """The pivot, moved away from zero if dividing by it would overflow."""
    limits = jnp.finfo(pivot.dtype)
    least = 2 * limits.tiny * jnp.maximum(size(sides).max(-1, keepdims=True), 1)
    step = jnp.copysign(jnp.maximum(limits.eps * largest, least), pivot.real).astype(pivot.dtype)
    return jnp.where(size(pivot) < least, pivot + step, pivot)


def tridiagonal_solve(lower: Array, diagonal: Array, upper: Array, sides: Array, *, perturb_singular: bool) -> Array:
    """Elimination with partial pivoting. Unless it is perturbed, a singular system gives NaNs."""
    if not sides.size:
        return sides
    lower, diagonal, upper = (jnp.moveaxis(band, -1, 0)[..., None] for band in (lower, diagonal, upper))
    sides = jnp.moveaxis(sides, -2, 0)
    if len(diagonal) >= _LONG and diagonal[0].size < _MANY_SYSTEMS and not perturb_singular:
        return jnp.moveaxis(solve_in_parallel(lower, diagonal, upper, sides), 0, -2)
    rows = lower, diagonal, upper.at[-1].set(0), sides
    first: tuple[Array, ...] = rows[1][0], rows[2][0], jnp.zeros_like(diagonal[0]), rows[3][0]
    # A last row of zeros pushes out the final pivot.
    later = tuple(jnp.concatenate([band[1:], jnp.zeros_like(band[:1])]) for band in rows)
    triangle = jax.lax.scan(_eliminate, first, later)[1]
    largest = jnp.stack([size(band).max(0) for band in triangle[:3]]).max(0)

    def substitute(known: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        rest = row[3] - row[1] * known[0] - row[2] * known[1]
        x = rest / (_perturbed(row[0], rest, largest) if perturb_singular else row[0])
        return (x, known[0]), x

    zeros = jnp.zeros_like(first[3])
    solution = jax.lax.scan(substitute, (zeros, zeros), triangle, reverse=True)[1]
    if not perturb_singular:
        solution = jnp.where((triangle[0] == 0).any(0, keepdims=True), jnp.nan, solution)
    return jnp.moveaxis(solution, 0, -2)
