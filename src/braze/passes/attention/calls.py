"""Makes library calls for attention, which read and write their tensors where these lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braze.ir import build, ops
from braze.ir.attention import Attention
from braze.ir.expr import Expr, delinearise, linearise, weighted_sum
from braze.ir.factors import invert
from braze.ir.graph import Graph, Node, Value, make
from braze.ir.indexing import axes, axis_variables, identity_position
from braze.ir.sizes import round_up
from braze.ir.types import DType, Shape, TensorType, row_major_strides
from braze.passes.library import LibraryOp
from braze.passes.patterns import as_view
from braze.runtime.libraries.attention import Part, Sdpa
from braze.runtime.libraries.strided import VECTOR_BYTES, Strided

_DENSE_ROLES = ("bias", "d_bias", "statistics")
_TILE = 128
_MOST_WORKSPACE = 512 << 20
"""A backward pass that repeats its results keeps the scores' gradient in its workspace. It runs in pieces if it
would need more than this, though no piece is less than one head of the key. Each piece ends with an idle tail."""


class Place(NamedTuple):
    """Where a result is to be written."""

    buffer: TensorType
    offset: int
    tensor: Strided


def _strided(shape: Shape, position: Expr, dtype: DType) -> Strided | None:
    """The layout that puts `axes(shape)` at `position`, if tensor cores can load its rows."""
    if not position.is_affine:
        return None
    *outer, inner = (position.coefficient(axis) for axis in axis_variables(shape))
    whole = max(extent * stride for extent, stride in zip(shape, (*outer, inner)))
    outer = [stride if extent > 1 else whole for extent, stride in zip(shape, outer)]
    unit = VECTOR_BYTES // dtype.itemsize
    if inner != 1 or position.constant % unit or any(stride < shape[3] or stride % unit for stride in outer):
        return None
    return Strided(dtype, shape, (*outer, 1))


def _located(role: str, value: Value) -> tuple[Value, int, Strided]:
    """What holds an operand, its offset there, and its layout."""
    base, position = as_view(value)
    tensor = None if role in _DENSE_ROLES else _strided(value.shape, position, value.dtype)
    # A base that is computed on the fly would be stored whole for a small part's sake.
    if tensor and not (isinstance(base.op, ops.Elementwise | ops.Gather) and base.type.size > 8 * value.type.size):
        return base, position.constant, tensor
    return value, 0, Strided.dense(value.dtype, value.shape)


def dense_place(type: TensorType) -> Place:
    return Place(type, 0, Strided.dense(type.dtype, type.shape))


def _landing(result: Value, reader: Value) -> Expr | None:
    """Where `axes(result.shape)` is in `reader`, if that is `result` reordered."""
    if reader is result:
        return identity_position(result.shape)
    if isinstance(reader.op, ops.View) and reader.operands[0] is result:
        return invert(reader.op.map, result.shape)
    return None


def place_for_users(result: Value, graph: Graph) -> Place:
    """Lays a result out in the order of a view that reads it, or else with the heads of each position together."""
    for user in graph.users.get(result, ()):
        landing = user and isinstance(user.op, ops.View) and _landing(result, user.results[0])
        if user and landing and (tensor := _strided(result.shape, landing, result.dtype)):
            return Place(user.results[0].type, 0, tensor)
    batch, heads, length, features = result.shape
    buffer = TensorType((batch, length, heads, features), result.dtype)
    strides = row_major_strides(buffer.shape)
    return Place(buffer, 0, Strided(result.dtype, result.shape, (strides[0], strides[2], strides[1], 1)))


def joint_places(results: Sequence[Value], graph: Graph) -> tuple[Node, list[Place]] | None:
    """A concatenation of just these results, reordered, and where each lies in it."""
    users = [user for user in graph.users.get(results[0], ()) if user]
    users += [second for user in users for value in user.results for second in graph.users.get(value, ()) if second]
    joint = next((user for user in users if isinstance(user.op, ops.Concatenate)), None)
    if not (joint and isinstance(joint.op, ops.Concatenate) and len(joint.operands) == len(results)):
        return None
    places, start, whole = {}, 0, joint.results[0]
    for piece in joint.operands:
        result = piece if piece in results else as_view(piece)[0]
        landing = _landing(result, piece) if result in results else None
        if landing is None:
            return None
        coordinates = delinearise(landing, piece.shape)
        coordinates[joint.op.axis] += start
        position = linearise(coordinates, whole.shape)
        if tensor := _strided(result.shape, position, result.dtype):
            places[result] = Place(whole.type, position.constant, tensor)
        start += piece.shape[joint.op.axis]
    return (joint, [places[result] for result in results]) if len(places) == len(results) else None


def _workspace_bytes(call: Sdpa) -> int:
    """A bound on what cuDNN's engines and its frontend need for one piece."""
    if not call.is_backward:
        return 1 << 12
    shapes = {part.role: part.tensor.shape for part in call.piece.parts}
    batch, heads, queries, features = shapes["query"]
    _, key_heads, keys, value_features = shapes["value"]
    queries, keys = (round_up(length, _TILE) for length in (queries, keys))
    per_head = 2 * queries * keys + 8 * queries + 4 * keys * (features + value_features) * (heads > key_heads)
    return (1 << 16) + batch * heads * per_head


def _in_pieces(call: Sdpa) -> Sdpa:
    """The fewest that keep the workspace small. The gradient of a bias is summed within one call."""
    if any(part.role == "d_bias" for part in call.parts):
        return call
    batch, heads = call.parts[1].tensor.shape[:2]
    choices = [(cut, 1) for cut in range(2, batch + 1) if batch % cut == 0]
    choices += [(batch, cut) for cut in range(2, heads + 1) if heads % cut == 0]
    for cuts in choices:
        if _workspace_bytes(call) <= _MOST_WORKSPACE * 1.01:  # sizes are often powers of two, plus a little
            break
        call = cut if not (cut := replace(call, cuts=cuts)).problem else call
    return call


def library_call(
    op: Attention, operands: dict[str, Value], places: dict[str, Place], shared: Sequence[str] = ()
) -> dict[str, Value]:
    """The result for each role in `places`. Those in `shared` lie in one buffer, which is returned as "shared"."""
    located = {role: _located(role, value) for role, value in operands.items()}
    bases = list(dict.fromkeys(base for base, _, _ in located.values()))
    parts = [Part(role, bases.index(base), offset, tensor) for role, (base, offset, tensor) in located.items()]
    homes = {role: "shared" if role in shared else role for role in places}
    buffers = {homes[role]: place.buffer for role, place in places.items()}
    for role, (_, offset, tensor) in places.items():
        parts.append(Part(role, len(bases) + list(buffers).index(homes[role]), offset, tensor))
    call = _in_pieces(Sdpa(op.scale, op.band, tuple(parts)))
    made = make(LibraryOp(call, tuple(buffers.values()), workspace_bytes=_workspace_bytes(call)), *bases)
    results = dict(zip(buffers, made))
    for role, (_, offset, tensor) in places.items():
        position = weighted_sum(zip(axes(tensor.shape), tensor.strides), offset)
        results[role] = build.view_at(results[homes[role]], tensor.shape, position)
    return results
