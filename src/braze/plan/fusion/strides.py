"""How the accesses of a region move through memory along each of its axes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from braze.ir.accesses import Access
from braze.ir.expr import Expr, Lookup, Var
from braze.ir.graph import Value
from braze.ir.interning import memoised
from braze.plan.fusion.stage import size_of
from braze.runtime.target import SECTOR_BYTES

_SCATTERED = 1 << 20
_LARGEST_NEAR = 1 << 15


@memoised
def usual_stride(position: Expr, axis: Var) -> int:
    """The distance that most steps along `axis` move `position`."""
    if (exact := position.stride(axis)) is not None:
        return abs(exact)
    lookups = [atom for atom in position.atoms() if isinstance(atom, Lookup)]
    if any(axis in lookup.variables for lookup in lookups):
        return _SCATTERED
    elsewhere = dict.fromkeys([*position.variables, *lookups], 0)
    at = [position.evaluate({**elsewhere, axis: index}) for index in range(min(axis.extent, 4))]
    steps = sorted(abs(int(after - before)) for before, after in itertools.pairwise(at))
    return steps[len(steps) // 2]


def is_transposed(access: Access, minor: Var, other: Var) -> bool:
    position = access.position
    return position.is_affine and abs(position.coefficient(other)) == 1 < abs(position.coefficient(minor))


def traffic(access: Access) -> int:
    """The bytes that an access touches."""
    return min(size_of(access.position.variables), access.value.type.size) * access.value.dtype.itemsize


def bytes_touched(accesses: Iterable[Access]) -> int:
    """Their traffic, which counts no array for more than its size, since L1 serves the repeats."""
    touched: Counter[Value] = Counter()
    for access in accesses:
        touched[access.value] += traffic(access)
    return sum(min(count, value.type.nbytes) for value, count in touched.items())


def scattered_traffic(access: Access) -> int:
    """The bytes that an access moves if each element lies in another sector of a large array, as on a diagonal."""
    position, value = access.position, access.value
    if value.type.nbytes <= _LARGEST_NEAR or not position.variables:
        return 0
    closest = min(usual_stride(position, axis) for axis in position.variables) * value.dtype.itemsize
    return traffic(access) // value.dtype.itemsize * SECTOR_BYTES if closest >= SECTOR_BYTES else 0


def axis_order(axes: Iterable[Var], loads: Sequence[Access], stores: Sequence[Access]) -> list[Var]:
    """Orders the axes from major to minor. The minor axis is the one along which the least traffic jumps."""
    ordered = sorted(axes, key=lambda axis: axis.key)
    if len(ordered) < 2:
        return ordered
    weighted = [
        (position, weight * size_of(position.variables) * value.dtype.itemsize)
        for accesses, weight in ((loads, 1.0), (stores, 1.5))
        for value, position in accesses
    ]
    strides = {
        axis: [(usual_stride(position, axis), weight) for position, weight in weighted if axis in position.variables]
        for axis in ordered
    }

    def mean_log_stride(axis: Var) -> float:
        total = sum(weight for _, weight in strides[axis])
        return sum(weight * math.log2(stride or 1) for stride, weight in strides[axis]) / total if total else math.inf

    def jumping(axis: Var) -> tuple[bool, float]:
        dense = sum(weight for stride, weight in strides[axis] if stride == 1)
        return not dense, sum(weight for stride, weight in strides[axis] if stride > 1) - dense / 64

    ordered.sort(key=mean_log_stride, reverse=True)
    minor = min(reversed(ordered), key=jumping)
    return [axis for axis in ordered if axis != minor] + [minor]
