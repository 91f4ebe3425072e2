"""Decides every rounding on the graph, so that a value has the same bits however often a kernel recomputes it.

    mul a, b in bfloat16     =>      convert (mul (convert a), (convert b)), with the product in float32
    add (mul a, b), c        =>      fma a, b, c

Arithmetic on narrow floats becomes float32 arithmetic between conversions, and a multiplication joins the
addition that is its only use.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from braze.ir import build, ops
from braze.ir.functions import CASTS, COMPARISONS, Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, once_for_each, rebuild, trace
from braze.ir.types import F32, TensorType, is_float, is_narrow_float
from braze.passes.patterns import function_of, is_broadcast, number

_CHEAP = 8
"""The most instructions that are spent again to recompute a value with several uses."""

_SIGN_AND_CHOICE = frozenset({Fn.SELECT, Fn.NEG, Fn.ABS})
_COPYING = _SIGN_AND_CHOICE | {Fn.MAX, Fn.MIN}
"""The result is an operand, so that operand's other uses could tell if only one of the two were rounded."""

_STEPPED = COMPARISONS | {Fn.FLOOR, Fn.CEIL, Fn.ROUND_EVEN, Fn.ROUND_AWAY, Fn.SIGN, Fn.REM, Fn.BITCAST}
"""Extra precision in an operand would change the result by a whole step."""


def precision(graph: Graph) -> Graph:
    if not any(_has_work(node) for node in graph.nodes):
        return graph
    return rebuild(graph, _Rounding(graph).rule)


def _has_work(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Elementwise):
        return is_narrow_float(node.operands[-1].dtype) or (op.fn in (Fn.MUL, Fn.BITCAST) and is_float(op.dtype))
    if isinstance(op, ops.Reduce):
        return any(is_narrow_float(value.dtype) for value in node.operands) or any(map(_has_work, op.combiner.nodes))
    return bool(op.graphs)


def widen(value: Value) -> Value:
    """A narrow float as float32; any other value as it is."""
    if not is_narrow_float(value.dtype):
        return value
    fill = build.uniform_value(value)
    return build.convert(value, F32) if fill is None else build.full(value.shape, fill.astype(F32))


@lru_cache(256)
def wide_combiner(combiner: Graph) -> Graph:
    """The combiner that takes, computes and returns float32 in place of narrow floats."""
    if not any(is_narrow_float(parameter.dtype) for parameter in combiner.parameters):
        return combiner

    def combine(*parameters: Value) -> list[Value]:
        rounding = _Rounding(combiner, in_combiner=True)
        rounding.wide.update(pair for pair in zip(combiner.parameters, parameters) if is_narrow_float(pair[0].dtype))
        narrow = [build.convert(new, old.dtype) for old, new in zip(combiner.parameters, parameters)]
        return rounding.widened(combiner.results, inline(combiner, narrow, rounding.rule))

    return trace([TensorType((), F32 if is_narrow_float(p.dtype) else p.dtype) for p in combiner.parameters], combine)


def _before_steps(graph: Graph) -> set[Value]:
    """The values that reach a stepped function through elementwise work alone.

    Rounding only the last would not do: a narrow 6 / 3 may be just under two, and taking two from it keeps the error.
    """
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        op = node.op
        stepped = isinstance(op, ops.Elementwise) and (op.fn in _STEPPED or not is_float(op.dtype))
        if stepped or (isinstance(op, ops.Elementwise | ops.View) and node.results[0] in found):
            found.update(node.operands)
    return found


def _takes_wide(user: Node | None, shared: bool) -> bool:
    """Whether `user` may be given an unrounded operand, which is `shared` if it has other uses."""
    op = user.op if user else None
    if isinstance(op, ops.Elementwise):
        return not (shared and op.fn in _COPYING)
    return isinstance(op, ops.Reduce | ops.Scan) and build.combiner_function(op.combiner) in (Fn.ADD, Fn.MUL)


def _reciprocal(divisor: Value) -> float | None:
    """The reciprocal of a constant, if both are normal numbers in float32."""
    fill, tiny = number(divisor), float(np.finfo(F32).smallest_normal)
    return 1 / fill if fill is not None and tiny <= abs(fill) <= 1 / tiny else None


class _Rounding:
    """Every narrow value gets its rounded form, which is dead if all of its uses take the one in `wide`."""

    def __init__(self, graph: Graph, in_combiner: bool = False) -> None:
        self.graph = graph
        self.in_combiner = in_combiner
        """There, everything is float32 in its own right."""
        self._inner = once_for_each(precision)
        self.before_steps = _before_steps(graph)
        self.wide: dict[Value, Value] = {}
        """The unrounded float32 form of those values of `graph` that stay wide."""
        self.recipes: dict[Value, tuple[float, frozenset[Value]]] = {}
        """For the same values: the instructions that recompute one, and the whole tensors that they read."""

    def widened(self, olds: Sequence[Value], news: Sequence[Value]) -> list[Value]:
        return [self.wide.get(old) or widen(new) for old, new in zip(olds, news)]

    def rule(self, node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(op, ops.Elementwise):
            return [self._elementwise(node, op, operands)]
        if isinstance(op, ops.Reduce | ops.Scan):
            combiner = wide_combiner(op.combiner)
            op = replace(op, combiner=precision(combiner) if combiner is op.combiner else combiner)
            results = make(op, *self.widened(node.operands, operands))
            return [self._rounded(old, new) for old, new in zip(node.results, results)]
        if isinstance(op, ops.View) and node.operands[0] in self.wide:
            self.wide[node.results[0]] = build.remake(op, [self.wide[node.operands[0]]])[0]
            self.recipes[node.results[0]] = self.recipes[node.operands[0]]
        elif op.graphs and not isinstance(op, ops.Scatter):
            op = op.map_graphs(self._inner)
        return build.remake(op, operands)

    def _elementwise(self, node: Node, op: ops.Elementwise, operands: Sequence[Value]) -> Value:
        if not is_narrow_float(operands[-1].dtype):
            return self._contracted(node, op, operands)
        any_wide = any(operand in self.wide for operand in node.operands)
        if op.fn is Fn.CONVERT:
            return build.convert(self.wide.get(node.operands[0], operands[0]), op.dtype)
        if op.fn is Fn.BITCAST or (op.fn in _SIGN_AND_CHOICE and not any_wide):
            return build.remake(op, operands)[0]
        operands = self.widened(node.operands, operands)
        op = ops.Elementwise(op.fn, op.fn.result_type(F32), narrow=not self.in_combiner and op.fn not in COMPARISONS)
        if op.fn is Fn.DIV and (factor := _reciprocal(operands[1])):
            return self._rounded(node.results[0], build.apply(Fn.MUL, operands[0], factor, narrow=op.narrow))
        return self._rounded(node.results[0], self._contracted(node, op, operands))

    def _contracted(self, node: Node, op: ops.Elementwise, operands: Sequence[Value]) -> Value:
        """Apply `op`, as a fused multiply-add where it is the only use of a product."""
        if op.fn in CASTS and _undoes(op, operands[0]):
            return operands[0].operands[0]  # it was rounded already
        if op.fn in (Fn.ADD, Fn.SUB) and is_float(op.dtype):
            for side, (old, new) in enumerate(zip(node.operands, operands)):
                if function_of(old) is Fn.MUL and function_of(new) is Fn.MUL and len(self.graph.users[old]) == 1:
                    (left, right), addend = new.operands, operands[1 - side]
                    if op.fn is Fn.SUB:
                        right, addend = (_negated(right), addend) if side else (right, _negated(addend))
                    return build.apply(Fn.FMA, left, right, addend, narrow=op.narrow)
        return build.remake(op, operands)[0]

    def _rounded(self, old: Value, new: Value) -> Value:
        """The narrow form of `old`, which was computed as `new`."""
        if new.dtype != old.dtype:
            cost, reads = recipe = self._recipe(old)
            uses = self._uses(old)
            shared = len(uses) > 1 or any(self._is_shared_conversion(use) for use in uses)
            # Recomputing from two tensors reads more than storing the value would.
            affordable = not shared or (cost <= _CHEAP and len(reads) <= 1)
            welcome = old not in self.before_steps and all(_takes_wide(use, shared) for use in uses)
            if self.in_combiner or (affordable and welcome):
                self.wide[old], self.recipes[old] = new, recipe
        return build.convert(new, old.dtype)

    def _is_shared_conversion(self, use: Node | None) -> bool:
        """If it has to be stored, a conversion of a rounded value is stored narrow."""
        return bool(
            use and use.results and function_of(use.results[0]) is Fn.CONVERT and len(self._uses(use.results[0])) > 1
        )

    def _uses(self, value: Value) -> list[Node | None]:
        """Views are not uses: their own users are."""
        uses: list[Node | None] = []
        aliases = [value]
        for alias in aliases:
            for user in dict.fromkeys(self.graph.users.get(alias, ())):
                if user and isinstance(user.op, ops.View):
                    aliases += user.results
                else:
                    uses.append(user)
        return uses

    def _recipe(self, value: Value) -> tuple[float, frozenset[Value]]:
        fn = function_of(value)
        cost: float = fn.cost if fn else math.inf
        reads: frozenset[Value] = frozenset()
        for operand in set(value.operands):
            if not is_broadcast(operand) and number(operand) is None:
                operand_cost, operand_reads = self.recipes.get(operand) or (0, frozenset({operand}))
                cost, reads = cost + operand_cost, reads | operand_reads
        return (cost, reads) if cost <= _CHEAP else (math.inf, frozenset())


def _undoes(cast: ops.Elementwise, value: Value) -> bool:
    """Whether `value` is itself a cast, from exactly what this one gives."""
    exact = cast.fn is Fn.BITCAST or (value.dtype == F32 and is_narrow_float(cast.dtype))
    return exact and function_of(value) is cast.fn and value.operands[0].dtype == cast.dtype


def _negated(value: Value) -> Value:
    fill = build.uniform_value(value)
    return build.apply(Fn.NEG, value) if fill is None else build.full(value.shape, -fill)
