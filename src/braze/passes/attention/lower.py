"""Decides how each attention runs: fused in the library, or decomposed."""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement
from braze.ir.attention import Attention, AttentionGradient, decompose, fold
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, rewrite
from braze.ir.types import BF16, F16, F32, TensorType
from braze.passes.attention.calls import dense_place, joint_places, library_call, place_for_users
from braze.passes.attention.guards import Guard, silenced
from braze.passes.fallback import unless_any
from braze.passes.replacement import contains
from braze.runtime.libraries.attention import unsupported_on
from braze.runtime.target import Target

_GRADIENTS = ("d_query", "d_key", "d_value")
_FEW_SCORES, _FEW_QUERIES = 1 << 20, 8
"""Below either, generated kernels are as fast, and much quicker to compile."""
_MOST_PER_GRID_AXIS = 65535


def lower_attention(graph: Graph, target: Target, *, generate: bool | None = None) -> Graph:
    """`generate` forces every attention to be decomposed, or every one that can go there into the library."""
    if not contains(graph, Attention):
        return graph
    trains = contains(graph, AttentionGradient)
    return rewrite(graph, lambda old: _Lowering(old, target, generate, trains).rule)


def goes_to_library(op: Attention, operands: Sequence[TensorType], target: Target, generate: bool | None) -> bool:
    query, _, value = operands[:3]
    (batch, heads, queries, features), (keys, value_features) = query.shape, value.shape[2:]
    bias_gradient = isinstance(op, AttentionGradient) and op.bias_gradient
    before, after = op.band
    fits = (
        target.capability >= 80
        and query.dtype in (BF16, F16)
        and op.scale > 0
        and all(count % 8 == 0 for count in (features, value_features))
        and not unsupported_on(target.capability, features, value_features, bias_gradient)
        and min(queries, keys) > 1
        and max(batch, heads) <= _MOST_PER_GRID_AXIS
        and (after is None or after >= 0)
        and (before is None or (before >= 0 and queries <= keys))
    )
    pays = batch * heads * queries * keys >= _FEW_SCORES and queries >= _FEW_QUERIES
    return fits and (pays if generate is None else not generate)


class _Lowering:
    def __init__(self, graph: Graph, target: Target, generate: bool | None, trains: bool) -> None:
        self.graph, self.target, self.generate = graph, target, generate
        self.trains = trains
        """Whether every call makes statistics. A recomputed one then shares its plan, which takes a second to build."""
        self.found: dict[Value, dict[str, Value]] = {}
        """The library's own results, by the statistics in `graph` of the attention that they are for."""
        self.written: dict[Node, Value] = {}
        """The concatenations that a call has written in place."""

    def rule(self, node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in self.written:
            return [self.written[node]]
        if not isinstance(op, Attention):
            return build.remake(op, operands)
        if isinstance(op, AttentionGradient) and op.bias_gradient and node.results[3] not in self.graph.users:
            return [
                *self._lowered(node, replace(op, bias_gradient=False), operands),
                build.undefined(node.results[3].type),
            ]
        return self._lowered(node, op, operands)

    def _lowered(self, node: Node, op: Attention, operands: Sequence[Value]) -> Sequence[Value]:
        if not goes_to_library(op, [operand.type for operand in operands], self.target, self.generate):
            return decompose(op, *operands)
        (query, key, value), bias, mask, _ = op.partition(operands)
        guard = Guard(op, query, key, bias, mask)
        inputs = {"query": guard.query, "key": guard.key, "value": value} | ({"bias": guard.bias} if guard.bias else {})
        if isinstance(op, AttentionGradient):
            return self._backward(node, op, operands, guard, inputs)
        output, statistics = node.results
        found = self._forward(op, inputs, output, self.trains or bool(self.graph.users.get(statistics)))
        if "statistics" not in found:
            return [guard.output(found["output"], value), build.undefined(statistics.type)]
        self.found[statistics] = found
        own = movement.reshape(guard.statistics(found["statistics"]), statistics.shape)
        return [guard.output(found["output"], value), own]

    def _forward(self, op: Attention, inputs: dict[str, Value], output: Value, is_training: bool) -> dict[str, Value]:
        places = {"output": place_for_users(output, self.graph)}
        if is_training:
            places["statistics"] = dense_place(TensorType((*output.shape[:3], 1), F32))
        return library_call(op, inputs, places)

    def _backward(
        self, node: Node, op: AttentionGradient, operands: Sequence[Value], guard: Guard, inputs: dict[str, Value]
    ) -> list[Value]:
        (query, *_), bias, _, (output, statistics, cotangent) = op.partition(operands)
        statistics = movement.reshape(statistics, (*statistics.shape, 1))
        forward = self.found.get(node.operands[-2])
        if guard.shift:  # adding the shift may have rounded them away
            forward = forward or self._forward(op, inputs, node.operands[-3], is_training=True)
            statistics = guard.with_nans(forward["statistics"])
        inputs |= {"output": output, "statistics": silenced(statistics, guard.blind), "d_output": cotangent}
        joint = None if guard.bias else joint_places(node.results[:3], self.graph)
        chosen = joint[1] if joint else [place_for_users(result, self.graph) for result in node.results[:3]]
        places = dict(zip(_GRADIENTS, chosen))
        if guard.bias:  # cuDNN gives wrong gradients if one row of bias stands for every query
            inputs["bias"] = movement.spread(guard.bias, (*guard.bias.shape[:2], query.shape[2], guard.bias.shape[3]))
        if op.bias_gradient:
            places["d_bias"] = dense_place(replace(inputs["bias"].type, dtype=query.dtype))
        found = library_call(op, inputs, places, _GRADIENTS if joint else ())
        if joint:
            self.written[joint[0]] = found["shared"]

        key_gradient = found["d_key"]
        if guard.absorbed:
            key_gradient = build.apply(Fn.ADD, key_gradient, _from_absorbed_rows(op, inputs, query, guard.absorbed))
        gradients = [found["d_query"], key_gradient, guard.value_gradient(found["d_value"], cotangent)]
        if op.bias_gradient:
            repeated = [axis for axis, extent in enumerate(bias.shape) if extent == 1]
            gradients.append(build.convert(fold(Fn.ADD, build.convert(found["d_bias"], F32), repeated), query.dtype))
        return gradients


def _from_absorbed_rows(op: Attention, inputs: dict[str, Value], query: Value, absorbed: Value) -> Value:
    """The absorbed rows' share of the key's gradient, which is lost when their queries are zeroed. Zeroing the key
    gives them the same scores. Such rows are rare, so the call is made only if there are any.
    """
    given, key = inputs | {"query": query, "absorbed": absorbed}, inputs["key"].type
    del given["key"]

    def share(*values: Value) -> list[Value]:
        inside = dict(zip(given, values))
        others = build.apply(Fn.NOT, inside.pop("absorbed"))
        inside = {"query": inside.pop("query"), "key": build.full(key.shape, 0, key.dtype), **inside}
        inside["statistics"] = silenced(inside["statistics"], others)
        places = {f"d_{role}": dense_place(inside[role].type) for role in ("query", "key", "value")}
        return [library_call(op, inside, places)["d_key"]]

    return unless_any(absorbed, [build.full(key.shape, 0, key.dtype)], share, list(given.values()))[0]
