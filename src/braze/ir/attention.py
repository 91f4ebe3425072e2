"""Attention and its gradient, and what both mean in ordinary operations."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Op, Value, make
from braze.ir.indexing import axes
from braze.ir.movement import combine
from braze.ir.ops import Results, Types, require
from braze.ir.types import BOOL, F32, Shape, TensorType, is_float


class Band(NamedTuple):
    """Query i sees key j only if i - before <= j <= i + after. None is no limit."""

    before: int | None = None
    after: int | None = None


@dataclass(frozen=True)
class Attention(Op):
    """softmax(scale * query keyᵀ + bias) value, and each row's log-sum-exp, in float32.

    The operands are query, key and value, as [batch, head, length, feature], and then the bias and the boolean
    mask if there are any, as [batch, head, query, key] with 1 for an axis along which they repeat. Neighbouring
    heads of the query may share one of the key and value. A query sees the keys that both band and mask allow.
    If it sees none it averages all values, as it would if hidden scores were one large negative number, and
    its log-sum-exp is unspecified.
    """

    scale: float
    band: Band
    biased: bool
    masked: bool

    @classmethod
    def like(cls, other: "Attention", **more: Any) -> Self:
        return cls(**{field.name: getattr(other, field.name) for field in fields(Attention)}, **more)

    def partition(self, operands: Sequence) -> tuple[Sequence, Any, Any, Sequence]:
        """Query, key and value; the bias or None; the mask or None; and the rest."""
        rest = list(operands[3:])
        bias, mask = (rest.pop(0) if present else None for present in (self.biased, self.masked))
        return operands[:3], bias, mask, rest

    def result_types(self, operands: Types) -> Results:
        require(all(len(type.shape) == 4 for type in operands[:3]), self, "operands must have four axes", operands)
        (query, key, value), bias, mask, _ = self.partition(operands)
        fit = query.shape[::3] == key.shape[::3] and key.shape[:3] == value.shape[:3]
        fit = fit and min(key.size, value.size) > 0 and query.shape[1] % key.shape[1] == 0
        fit = fit and is_float(query.dtype) and query.dtype == key.dtype == value.dtype and query.dtype.itemsize <= 4
        require(fit, self, "query, key and value do not match", operands)
        scores = (*query.shape[:3], key.shape[2])
        for each in filter(None, [bias, mask]):
            fit = len(each.shape) == 4 and all(extent in (1, full) for extent, full in zip(each.shape, scores))
            fit = fit and (each.dtype == BOOL if each is mask else is_float(each.dtype))
            require(fit, self, "the bias or the mask does not match the scores", operands)
        return TensorType((*scores[:3], value.shape[3]), query.dtype), TensorType(scores[:3], F32)


@dataclass(frozen=True)
class AttentionGradient(Attention):
    """Takes the operands of `Attention`, its two results, and the gradient of the first. Returns the gradients
    of query, key and value, and then that of the bias, in the query's type, if `bias_gradient`.
    """

    bias_gradient: bool = False

    def result_types(self, operands: Types) -> Results:
        output, statistics = super().result_types(operands)
        inputs, bias, _, rest = self.partition(operands)
        fit = list(rest) == [output, statistics, output] and (self.biased or not self.bias_gradient)
        require(fit, self, "the operands are not those of the forward pass", operands)
        return (*inputs, TensorType(bias.shape, output.dtype)) if self.bias_gradient else tuple(inputs)


def fold(fn: Fn, value: Value, chosen: Sequence[int] = (3,)) -> Value:
    """A reduction that leaves one element along each of its axes."""
    shape = tuple(1 if axis in chosen else extent for axis, extent in enumerate(value.shape))
    return movement.reshape(build.reduce(fn, value, [axis for axis in chosen if value.shape[axis] > 1]), shape)


def visible(band: Band, mask: Value | None, queries: int, keys: int) -> Value | None:
    """What band and mask allow, or None if that is everything."""
    shape = (1, 1, queries, keys)
    _, _, query, key = axes(shape)
    for limit, distance in ((band.before, query - key), (band.after, key - query)):
        if limit is not None:
            near = build.apply(Fn.LE, build.iota(shape, distance), limit)
            mask = combine(Fn.AND, mask, near) if mask else near
    return mask


def _product(left: Value, right: Value, shape: Shape) -> Value:
    return movement.reshape(make(ops.Dot(F32), build.convert(left, right.dtype), right)[0], shape)


def _stacked(tensor: Value, key_heads: int) -> Value:
    """A matrix for each head of the key, with the rows of all the heads that share it."""
    batch, heads, rows, columns = tensor.shape
    return movement.reshape(tensor, (batch * key_heads, heads // key_heads * rows, columns))


def logits(op: Attention, query: Value, key: Value, bias: Value | None) -> Value:
    """The scaled and biased scores in float32, before any are hidden."""
    left, right = (_stacked(each, key.shape[1]) for each in (query, key))
    product = _product(left, movement.transposed(right), (*query.shape[:3], key.shape[2]))
    scaled = build.apply(Fn.MUL, product, op.scale)
    return combine(Fn.ADD, scaled, build.convert(bias, F32)) if bias else scaled


def weighted_values(weights: Value, value: Value) -> Value:
    """Sums in float32, from weights that are rounded to the value's type."""
    left, right = (_stacked(each, value.shape[1]) for each in (weights, value))
    return _product(left, right, (*weights.shape[:3], value.shape[3]))


def log_sum_exp(peak: Value, total: Value) -> Value:
    return build.apply(Fn.ADD, peak, build.apply(Fn.LOG, total))


def decompose(op: Attention, *operands: Value) -> list[Value]:
    """The results of either op, from products and a softmax that store the scores."""
    (query, key, value), bias, mask, rest = op.partition(operands)
    scores, stacked = (*query.shape[:3], key.shape[2]), partial(_stacked, key_heads=key.shape[1])
    shown = logits(op, query, key, bias)
    if seen := visible(op.band, mask, *scores[2:]):
        hidden = build.apply(Fn.SELECT, fold(Fn.OR, seen), -np.inf, 0, dtype=F32)
        shown = combine(Fn.SELECT, seen, shown, hidden)
    peak = fold(Fn.MAX, shown)
    weights = build.apply(Fn.EXP, combine(Fn.SUB, shown, peak))
    total = fold(Fn.ADD, weights)
    probabilities = combine(Fn.DIV, weights, total)
    if not isinstance(op, AttentionGradient):
        output = weighted_values(probabilities, value)
        return [build.convert(output, query.dtype), movement.reshape(log_sum_exp(peak, total), scores[:3])]

    cotangent = stacked(rest[2])
    pull = _product(cotangent, movement.transposed(stacked(value)), scores)
    mean_pull = fold(Fn.ADD, build.apply(Fn.MUL, probabilities, pull))
    slope = build.apply(Fn.MUL, probabilities, combine(Fn.SUB, pull, mean_pull))
    if seen:
        slope = combine(Fn.SELECT, seen, slope, 0)
    scaled = stacked(build.apply(Fn.MUL, slope, op.scale))
    gradients = [
        _product(scaled, stacked(key), query.shape),
        _product(movement.transposed(scaled), stacked(query), key.shape),
        _product(movement.transposed(stacked(probabilities)), cotangent, value.shape),
    ]
    if op.bias_gradient:
        gradients.append(fold(Fn.ADD, slope, [axis for axis, extent in enumerate(bias.shape) if extent == 1]))
    return [build.convert(gradient, query.dtype) for gradient in gradients]
