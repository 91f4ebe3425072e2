"""Random programs whose loops are batched: `jax.vmap` of random scans, while loops and branches.

Every value is a small integer, even as a float, so results are exact in any order of summation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from imported_programs import lowered
from jax import lax

from braze.frontend import read_module
from fuzz.decisions import Decisions
from fuzz.programs import Program

_BATCHES = [1, 2, 5, 5, 6, 7, 7, 9, 11, 13, 31, 33, 67, 130]
_WIDTHS = [1, 2, 3, 3, 5, 6, 8]
_MODULUS = 23


def random_loop_program(source):
    """A graph and its arguments, from a seed or from `Decisions`."""
    return draw_loop_program(Decisions.of(source))[:2]


def draw_loop_program(rng):
    numbers = np.random.default_rng(rng.getrandbits(32))
    width, dtype = rng.choice(_WIDTHS), rng.choice([np.int32, np.float32])
    batches = [rng.choice(_BATCHES)] if rng.random() < 0.8 else [rng.choice([2, 3, 5, 6]), rng.choice([5, 7])]
    rows = rng.choice([1, 3, 4, 6, 6, 6, 300 // width + 1])
    shapes = [(width,), (width,), (width,), (), (width, width), (rows, width), ()]
    # The first vector is always batched, and any other argument may be shared.
    program = partial(_program, rng.repeatable(), [f"batch{level}" for level in range(len(batches))])
    for level, batch in enumerate(batches):
        places = [rng.randint(0, len(s)) if i == 0 or rng.random() < 0.75 else None for i, s in enumerate(shapes)]
        shapes = [s if place is None else (*s[:place], batch, *s[place:]) for s, place in zip(shapes, places)]
        program = jax.vmap(program, places, rng.choice([0, -1]), axis_name=f"batch{level}")
    arrays = [numbers.integers(-9, 10, shape).astype(dtype) for shape in shapes[:-1]]
    limits = rng.choice([[0], [0, 1, 2], [2, 3, 4], [0, 0, 1, 2, 3, 12], [0, 0, 0, 0, 1, 20]])
    arrays.append(np.asarray(numbers.choice(limits, shapes[-1]), np.int32))
    return Program(read_module(lowered(program, *arrays)).graph, arrays, program)


def _program(again, names, x, y, z, scalar, matrix, table, limit):
    """One member of the batch. Its state is three vectors, a scalar, and a table that it may write to."""
    rng = again()
    scope = _Scope(names if rng.random() < 0.3 else [], matrix, table, limit, 0)
    state = rng.choice([_scan, _while])(rng.repeatable(), scope, (x, y, z, scalar, table))
    return [part for part in state[:-1] if rng.random() < 0.8] + [state[0], state[-1]]


class _Scope:
    def __init__(self, names, matrix, table, limit, depth):
        self.names, self.matrix, self.table, self.limit, self.depth = names, matrix, table, limit, depth

    def inner(self, collectives=True):
        return _Scope(self.names if collectives else [], self.matrix, self.table, self.limit, self.depth + 1)


def _small(value):
    return lax.rem(value, jnp.asarray(_MODULUS, value.dtype))


def _index(value, extent):
    return jnp.abs(value).astype(jnp.int32) % extent


def _body(again, scope, counter, state):
    """JAX may trace a body more than once, so each repeats its decisions."""
    rng = again()
    for _ in range(rng.randint(1, 3)):
        x, y, z, scalar, table = state
        nested = [_scan, _while, _branch] if scope.depth < 3 - (len(table) > 6) else []
        if nested and rng.random() < 0.3:
            state = rng.choice(nested)(rng.repeatable(), scope, state)
            continue
        x = _small(x + rng.choice(_VECTORS)(scope, counter, *state).astype(x.dtype))
        scalar = _small(scalar + rng.choice(_SCALARS)(counter, x, y).astype(x.dtype))
        if scope.names and rng.random() < 0.5:
            x = _small(x + rng.choice(_COLLECTIVES)(x, scalar, rng.choice([*scope.names, tuple(scope.names)])))
        table = rng.choice(_UPDATES)(table, counter, x, scalar)
        state = (*rng.choice([(x, y, z), (y, x, z), (z, x, y), (x, z, y)]), scalar, table)
    return state


_VECTORS = [
    lambda scope, counter, x, y, z, scalar, table: y * z - scalar,
    lambda scope, counter, x, y, z, scalar, table: jnp.where(y > scalar, z, counter),
    lambda scope, counter, x, y, z, scalar, table: scope.matrix @ y,
    lambda scope, counter, x, y, z, scalar, table: x @ scope.matrix,
    lambda scope, counter, x, y, z, scalar, table: jnp.roll(y, 1) + x[::-1],
    lambda scope, counter, x, y, z, scalar, table: jnp.pad(x, 1)[2:] - jnp.arange(len(x)),
    lambda scope, counter, x, y, z, scalar, table: jnp.concatenate([x, scalar[None], y])[1::2],
    lambda scope, counter, x, y, z, scalar, table: jnp.abs(x[:, None] - y).max(0),
    lambda scope, counter, x, y, z, scalar, table: y[_index(x, len(y))],
    lambda scope, counter, x, y, z, scalar, table: z.at[_index(y, len(z))].add(x),
    lambda scope, counter, x, y, z, scalar, table: scope.table[counter % len(table)],
    lambda scope, counter, x, y, z, scalar, table: scope.table[_index(scalar, len(table))],
    lambda scope, counter, x, y, z, scalar, table: table[(counter + 1) % len(table)],
    lambda scope, counter, x, y, z, scalar, table: jnp.asarray(np.arange(len(x)) ** 2) * scalar,
]
_SCALARS = [
    lambda counter, x, y: counter,
    lambda counter, x, y: x[0],
    lambda counter, x, y: x @ y,
    lambda counter, x, y: jnp.argmax(x),
    lambda counter, x, y: (x > y).any(),
]
_COLLECTIVES = [
    lambda x, scalar, name: lax.psum(scalar, name),
    lambda x, scalar, name: lax.pmax(x[0], name),
    lambda x, scalar, name: lax.pmin(x, name),
    lambda x, scalar, name: lax.axis_index(name).astype(x.dtype),
]
_UPDATES = [
    lambda table, counter, x, scalar: table,
    lambda table, counter, x, scalar: table,
    lambda table, counter, x, scalar: table.at[counter].set(x),
    lambda table, counter, x, scalar: table.at[_index(scalar, len(table) + 1)].max(x),
    lambda table, counter, x, scalar: lax.dynamic_update_index_in_dim(table, x, _index(scalar, len(table)), 0),
]


def _scan(again, scope, state):
    """A counted loop. It may read the rows of an invariant table, and stack its outputs."""
    rng = again()
    body = partial(_body, rng.repeatable(), scope.inner())
    rows = len(scope.table)
    if rng.random() < 0.4 or rows > 6:
        return lax.fori_loop(jnp.int32(0), jnp.int32(rng.choice([0, 2, 3, 5])), body, state)

    def step(state, inputs):
        x, *others = body(inputs[0], state)
        return (_small(x + inputs[1]), *others), x

    inputs = jnp.arange(rows, dtype=jnp.int32), scope.table
    state, stacked = lax.scan(step, state, inputs, reverse=rng.random() < 0.3)
    return *state[:-1], _small(stacked + state[-1])


def _while(again, scope, state):
    """Members stop at their own limits, or when their data says so, or all together when the last is done."""
    rng = again()
    limit = scope.limit if scope.depth == 0 else jnp.minimum(scope.limit, 3)
    kind = rng.choice(["limit", "computed limit", "data"] + ["together"] * 3 * bool(scope.names))
    body = partial(_body, rng.repeatable(), scope.inner(collectives=kind == "together"))

    def condition(carry):
        counter, (x, *_) = carry
        if kind == "together":
            return lax.pmax((counter < limit).astype(jnp.int32), tuple(scope.names)) > 0
        if kind == "data":
            return (counter < limit + 2) & ~(x.sum() > 12)
        return counter < (limit if kind == "limit" else limit * 3 // 2)

    return lax.while_loop(condition, lambda carry: (carry[0] + 1, body(*carry)), (jnp.int32(0), state))[1]


def _branch(again, scope, state):
    """On the member's own data, which batching turns into selects, or on what may be the same for all."""
    rng = again()
    branches = [partial(_body, rng.repeatable(), scope.inner(False), jnp.int32(1)) for _ in range(rng.randint(1, 2))]
    index = rng.choice([state[3], scope.limit])
    if scope.names:
        index = lax.pmax(index, tuple(scope.names))
    return lax.switch(_index(index, 3), [lambda state: state, *branches], state)
