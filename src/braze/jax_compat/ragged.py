"""`lax.ragged_dot` and its gradients, as batches of products whose work is in proportion to the rows.

JAX's own rule multiplies every row by every group's matrix. Here the rows are cut into tiles that each have one group.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from braze.jax_compat import private_names

_TILE = 128


class _Tiles(NamedTuple):
    """There are as many as any sizes could need. Those that are left over have no rows."""

    height: int
    owners: Array
    """The group of each."""
    starts: Array
    """The first row of each."""
    ends: Array
    """The end of each one's group."""


def _tiles(sizes: Array, rows: int) -> _Tiles:
    height, ends = min(_TILE, rows), jnp.minimum(jnp.cumsum(sizes.astype(jnp.int32)), rows)
    firsts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    counts = (ends - firsts + height - 1) // height
    numbers = jnp.arange(min((rows + len(sizes) * (height - 1)) // height, rows), dtype=ends.dtype)
    later = jnp.cumsum(counts)
    owners = jnp.searchsorted(later[:-1], numbers, "right", method="compare_all")
    return _Tiles(height, owners, firsts[owners] + (numbers - (later - counts)[owners]) * height, ends[owners])


def _by_rows(left: Array, right: Array, sizes: Array, **settings: Any) -> Array:
    """[rows, k] times [groups, k, n]. A tile takes in rows of other groups, whose results are then passed over."""
    tiles, rows = _tiles(sizes, len(left)), jnp.arange(len(left), dtype=jnp.int32)
    starts = jnp.minimum(tiles.starts, len(left) - tiles.height)
    taken = jax.vmap(lambda start: lax.dynamic_slice_in_dim(left, start, tiles.height, allow_negative_indices=False))(
        starts
    )
    products = lax.dot_general(taken, right.at[tiles.owners].get(mode="clip"), (([2], [1]), ([0], [0])), **settings)
    firsts = jnp.where(tiles.starts < tiles.ends, tiles.starts, len(left))
    own = jnp.searchsorted(firsts[1:], rows, "right", method="compare_all")
    results = products.reshape(-1, right.shape[2]).at[own * tiles.height + rows - starts[own]].get(mode="clip")
    return jnp.where((rows < tiles.ends[-1])[:, None], results, jnp.zeros((), results.dtype))


def _by_terms(left: Array, right: Array, sizes: Array, *, precision: Any, preferred_element_type: Any) -> Array:
    """[rows, m] and [rows, n] give [groups, m, n]."""
    tiles = _tiles(sizes, len(left))
    rows = tiles.starts[:, None] + jnp.arange(tiles.height, dtype=jnp.int32)[None]
    is_own = (rows < tiles.ends[:, None])[..., None]
    left, right = (
        jnp.where(is_own, each.at[rows].get(mode="clip"), jnp.zeros((), each.dtype)) for each in (left, right)
    )
    wide = jnp.float32 if jnp.issubdtype(left.dtype, jnp.floating) and left.dtype.itemsize < 4 else None
    dimensions = ([1], [1]), ([0], [0])
    products = lax.dot_general(
        left, right, dimensions, precision, preferred_element_type=wide or preferred_element_type
    )
    owners = jnp.where(tiles.starts < tiles.ends, tiles.owners, len(sizes))
    return jax.ops.segment_sum(products, owners, len(sizes))


def _tiled(left: Array, right: Array, sizes: Array, *, numbers: Any, dtype: Any, **settings: Any) -> Array:
    ((term,), (other_term,)), _ = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    left = jnp.moveaxis(left, ragged, 0)
    if ragged == term:
        return _by_terms(left, jnp.moveaxis(right, other_term, 0), sizes, **settings).astype(dtype)
    return _by_rows(left, jnp.moveaxis(right, (*numbers.rhs_group_dimensions, other_term), (0, 1)), sizes, **settings)


def register_ragged_dot(platform: str) -> None:
    with private_names():
        from jax._src.interpreters import mlir
        from jax._src.lax.lax import _ragged_dot_general_impl, ragged_dot_general_p

    def lower(context: Any, *operands: Any, **parameters: Any) -> Any:
        """JAX's rule stays for more axes than matrices have, and for sharding, which it suits better."""
        (left, right, sizes), numbers = context.avals_in, parameters["ragged_dot_dimension_numbers"]
        (terms, _), (batch, _) = numbers.dot_dimension_numbers
        ranks = left.ndim, right.ndim - len(numbers.rhs_group_dimensions), sizes.ndim, len(terms), len(batch)
        is_whole = (
            getattr(context.module_context.axis_context, "num_devices", 1) == 1 and left.sharding.is_fully_replicated
        )
        rule = partial(_ragged_dot_general_impl, **parameters)
        if (
            ranks == (2, 2, 1, 1, 0)
            and is_whole
            and min(left.size, right.size, sizes.size) > 0
            and parameters.get("group_offset") is None
        ):
            settings = {name: parameters[name] for name in ("precision", "preferred_element_type")}
            rule = partial(_tiled, numbers=numbers, dtype=context.avals_out[0].dtype, **settings)
        return mlir.lower_fun(rule, multiple_results=False)(context, *operands)

    mlir.register_lowering(ragged_dot_general_p, lower, platform)
