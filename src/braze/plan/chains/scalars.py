"""The scalar functions of a chain: its map, and the combiners of its reductions."""

import itertools
from collections.abc import Mapping, Sequence

from braze.ir import build, ops
from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, trace
from braze.ir.indexing import IndexMap
from braze.ir.types import F32, TensorType
from braze.passes.patterns import reachable
from braze.passes.precision import precision
from braze.plan.chains.chain import Chain, End, Side
from braze.plan.chains.softmax import Softmax


class ChainMap:
    """It is rounded as a whole, so that a value has the same bits in every pass that computes it."""

    def __init__(self, chain: Chain, softmax: Softmax | None) -> None:
        self._chain, self.softmax = chain, softmax
        members = chain.members
        uses = [(value.operands, value) for value in list(members)[1:]] + [(e.inputs, e.member) for e in chain.ends]
        sides = (Side(value, members[user]) for values, user in uses for value in values if value not in members)
        self._sides = [side for side in dict.fromkeys(sides) if build.uniform_value(side.value) is None]
        types = [TensorType((), dtype) for dtype in (F32, F32, *(side.value.dtype for side in self._sides))]
        self._whole = precision(trace(types, self._build))
        results = iter(self._whole.results)
        self._inputs = {end: [next(results) for _ in end.inputs] for end in chain.ends}
        self._logits = list(results)

    def online(self, ends: Sequence[End]) -> list[End]:
        return [end for end in ends if self.softmax and end in self.softmax.ends]

    def _build(self, product: Value, pivot: Value, *parameters: Value) -> list[Value]:
        members, given, softmax = self._chain.members, dict(zip(self._sides, parameters)), self.softmax
        first, *others = members
        plain = {first: build.convert(product, first.dtype)}

        def scalar(value: Value, user: Value, known: Mapping[Value, Value]) -> Value:
            found = known.get(value) or given.get(Side(value, members[user]))
            return found or build.constant(build.uniform_value(value))

        def computed(member: Value, known: Mapping[Value, Value]) -> Value:
            operands = [scalar(operand, member, known) for operand in member.operands]
            return operands[0] if isinstance(member.op, ops.View) else build.remake(member.op, operands)[0]

        for member in others:
            plain[member] = computed(member, plain)
        inputs = {end: [scalar(value, end.member, plain) for value in end.inputs] for end in self._chain.ends}
        logits = []
        if softmax:
            logits, dtype = [build.convert(plain[softmax.logits], F32)], softmax.exponential.dtype
            # The cheap form errs in proportion to its argument, which is small for every term that counts.
            exponential = build.apply(Fn.EXP, build.apply(Fn.SUB, logits[0], pivot), narrow=True)
            if softmax.headroom > 1:
                exponential = build.apply(Fn.MUL, exponential, 1 / softmax.headroom)
            online = {softmax.exponential: build.convert(exponential, dtype)}
            for member, weight in list(softmax.weights.items())[1:]:
                online[member] = online[weight.same_as] if weight.same_as else computed(member, online)
            inputs.update((end, [online[end.member]]) for end in softmax.ends)
        return [*itertools.chain.from_iterable(inputs.values()), *logits]

    def part(self, ends: Sequence[End]) -> tuple[Graph, list[Side]]:
        """What these ends need of it, and the sides among its parameters. Logits come first, if a pivot needs them."""
        results = (self._logits if self.online(ends) else []) + [value for end in ends for value in self._inputs[end]]
        needed = set(reachable([value.node for value in results], set()))
        product, pivot, *parameters = self._whole.parameters
        kept = {parameter: side for parameter, side in zip(parameters, self._sides) if parameter.node in needed}
        return Graph([product, pivot, *kept], results), list(kept.values())

    def positions(self, ends: Sequence[End]) -> dict[IndexMap, Expr]:
        """For each arrangement on the way to these ends, the position there for the axes that they share."""
        members = self._chain.members
        found = {members[end.member]: end.position for end in ends}
        for member in reversed(members):
            if isinstance(member.op, ops.View) and members[member] in found:
                found.setdefault(members[member.operands[0]], member.op.map.at(found[members[member]]))
        return found
