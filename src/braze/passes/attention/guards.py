"""Keeps from the library the rows that it would get wrong, and gives those their results.

A fused kernel recovers probabilities as exp(logit - statistic), which needs each row's largest logit to be
of modest size. Masks, and biases that stand in for masks, break that.
"""

import numpy as np

from braze.ir import build, movement
from braze.ir.attention import Attention, fold, visible
from braze.ir.expr import Expr
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axes
from braze.ir.movement import combine
from braze.ir.types import BF16, F32, U32, Shape

FAINT = -(2.0**29)
"""A logit that is this far down stands for a hidden one. Programs write -1e9, or less."""
_HIDDEN = -(2.0**100)
"""The bias of a hidden key. Scaling a power of two is exact, so the difference of two is zero, fused or not."""
_LARGE = 2.0**14
"""A row whose greatest bias is further from zero than this is shifted."""
_ABSORBING = 2.0**40
"""Adding a score to a bias of this size leaves nothing of the score."""


class Guard:
    """`query`, `key` and `bias` are what the library gets. The other attributes have an element for each row."""

    def __init__(self, op: Attention, query: Value, key: Value, bias: Value | None, mask: Value | None) -> None:
        self.query, self.key, self.bias = query, key, None
        self.blind: Value | None = None
        """Whether the query sees no key."""
        self.spoilt: Value | None = None
        """Whether it sees a key that is not finite."""
        self.shift: Value | None = None
        self.absorbed: Value | None = None
        """Whether the row's probabilities depend on its bias alone."""
        self._keys = key.shape[2]
        if not (bias or mask):
            return
        dtype = BF16 if query.dtype == BF16 and (not bias or bias.dtype == BF16) else F32
        seen = visible(op.band, mask, query.shape[2], self._keys)
        if mask and seen:
            self.blind = build.apply(Fn.NOT, fold(Fn.OR, seen))
            # Padding may hold NaN, which a mask drops but a bias would spread.
            self.key = _without_unseen(key, seen)
            if mask.shape[2] > 1 or mask.shape[1] > key.shape[1]:  # some queries may see what others do not
                self.key = build.select(build.is_finite(self.key), self.key, 0)
                self.spoilt = _seeing(seen, build.apply(Fn.NOT, fold(Fn.AND, build.is_finite(key))), query.shape[1])
        if bias:
            given = self._levelled(build.apply(Fn.MAX, build.convert(bias, F32), float(np.finfo(F32).min)), seen)
        else:
            assert mask
            given = build.apply(Fn.SELECT, mask, 0, _HIDDEN, dtype=F32)
        self.bias = movement.spread(build.convert(given, dtype), (*given.shape[:3], self._keys))

    def _levelled(self, bias: Value, seen: Value | None) -> Value:
        if seen:
            bias = combine(Fn.SELECT, seen, bias, -np.inf)
        peak = fold(Fn.MAX, bias)
        is_large = build.apply(Fn.AND, build.apply(Fn.LT, _LARGE, build.apply(Fn.ABS, peak)), build.is_finite(peak))
        self.shift = build.select(is_large, peak, 0)
        self.absorbed = build.apply(Fn.LE, _ABSORBING, build.apply(Fn.ABS, self.shift))
        self.query = combine(Fn.SELECT, self.absorbed, 0, self.query)
        bias = combine(Fn.SUB, bias, self.shift)
        return build.select(build.apply(Fn.LE, bias, FAINT), _HIDDEN, bias)

    def output(self, found: Value, value: Value) -> Value:
        """A blind query averages the values."""
        if not self.blind:
            return found
        mean = build.convert(build.apply(Fn.DIV, fold(Fn.ADD, build.convert(value, F32), [2]), self._keys), found.dtype)
        return combine(Fn.SELECT, self.blind, _for_heads(mean, found.shape[1]), self.with_nans(found))

    def with_nans(self, found: Value) -> Value:
        return combine(Fn.SELECT, self.spoilt, np.nan, found) if self.spoilt else found

    def statistics(self, found: Value) -> Value:
        """Turns the library's statistics into those of the program's own logits."""
        return self.with_nans(combine(Fn.ADD, found, self.shift) if self.shift else found)

    def value_gradient(self, found: Value, cotangent: Value) -> Value:
        """Adds the blind queries' share to the library's gradient of the value."""
        if not self.blind:
            return found
        batch, heads, _, features = found.shape
        shares = combine(Fn.SELECT, self.blind, build.convert(cotangent, F32), 0)
        grouped = movement.reshape(shares, (batch, heads, shares.type.size // (batch * heads * features), features))
        share = build.apply(Fn.DIV, fold(Fn.ADD, grouped, [2]), self._keys)
        return build.convert(combine(Fn.ADD, build.convert(found, F32), share), found.dtype)


def _without_unseen(key: Value, seen: Value) -> Value:
    """Zeros for the keys that no query sees."""
    batch, heads, queries, keys = seen.shape
    key_heads = min(heads, key.shape[1])
    used = fold(Fn.OR, movement.reshape(seen, (batch, key_heads, heads // key_heads * queries, keys)), [2])
    return combine(Fn.SELECT, movement.transpose(used, (0, 1, 3, 2)), key, 0)


def _for_heads(value: Value, heads: int) -> Value:
    """Repeats each head for the neighbours that share it."""
    batch, shared, *rest = value.shape
    repeated = movement.broadcast(value, (batch, shared, heads // shared, *rest), (0, 1, 3, 4))
    return movement.reshape(repeated, (batch, heads, *rest))


def _seeing(seen: Value, flagged: Value, heads: int) -> Value:
    """Whether each query sees a flagged key. Heads with one mask are the bits of a word, so it is read once."""
    batch, key_heads, keys, _ = flagged.shape
    width = max(n for n in range(1, 33) if key_heads % n == 0) if seen.shape[1] == 1 else 1

    def bits(shape: Shape, head: Expr) -> Value:
        return build.apply(Fn.SHIFT_LEFT, 1, build.iota(shape, head % width, U32))

    flagged = movement.reshape(flagged, (batch, key_heads // width, width, keys))
    words = fold(Fn.OR, build.select(flagged, bits(flagged.shape, axes(flagged.shape)[2]), 0), [2])
    words = _for_heads(words, max(words.shape[1], seen.shape[1]))
    met = _for_heads(fold(Fn.OR, combine(Fn.SELECT, seen, words, 0)), heads)
    own = bits(met.shape, axes(met.shape)[1] // (heads // key_heads))
    return build.apply(Fn.NE, build.apply(Fn.AND, met, own), 0)


def silenced(statistics: Value, rows: Value | None) -> Value:
    """Statistics that make every probability of these rows zero."""
    return combine(Fn.SELECT, rows, -_HIDDEN, statistics) if rows else statistics
