"""Describes an operation by its *factors*: the indices that its operands and results share, as in an einsum.

A product has the factors i, j and k, in (i, k), (k, j) -> (i, j). A reshape of 8 to 2x4 has (ij) -> (i, j). To shard an
operation is to give axes of the mesh to its factors.
"""

from collections.abc import Hashable, Mapping, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from braze.ir.types import Shape
from braze.jax_compat.mlir import sdy

RULE = "sdy.sharding_rule"


class Role(Flag):
    FREE = 0
    WHOLE = auto()
    """It cannot be sharded."""
    SUMMED = auto()
    """A result that lacks it is a sum over it."""
    SHIFTED = auto()
    """A shard of the result needs other shards of an operand, as at the edge of a stencil."""
    EVEN = auto()
    """It cannot have padding."""


Dimensions = tuple[tuple[int, ...], ...]
"""The factors of each dimension of one array, the major one first."""
Labels = Sequence[Hashable]
"""For each dimension, the name of its factor, a tuple of names, or None if it stays whole."""


class Factors(NamedTuple):
    sizes: tuple[int, ...]
    roles: tuple[Role, ...]
    operands: tuple[Dimensions, ...]
    results: tuple[Dimensions, ...]

    def unpadded(self) -> "Factors":
        """The same factors, for code that would go wrong on what padding holds."""
        return self._replace(roles=tuple(role | Role.EVEN for role in self.roles))


class Shapes(NamedTuple):
    operands: Sequence[Shape]
    results: Sequence[Shape]

    def labelled(
        self,
        operands: Sequence[Labels],
        results: Sequence[Labels],
        roles: Mapping[Any, Role] = {},
        sizes: Mapping[Any, int] = {},
    ) -> Factors:
        """Labels that are left out are None. A factor that only occurs in tuples needs its size in `sizes`."""
        numbers: dict[Hashable, int] = {}
        found_sizes: list[int] = []
        found_roles: list[Role] = []

        def factor(label: Hashable, extent: int) -> int:
            if label is None or label not in numbers:
                numbers[label] = len(found_sizes)
                found_sizes.append(sizes.get(label, extent))
                found_roles.append(Role.WHOLE if label is None else roles.get(label, Role.FREE))
            return numbers[label]

        def dimension(label: Hashable, extent: int) -> tuple[int, ...]:
            names = [name for name in label if sizes[name] > 1] if isinstance(label, tuple) else [label]
            return tuple(factor(name, extent) for name in names or [None])

        def arrays(given: Sequence[Labels], shapes: Sequence[Shape]) -> tuple[Dimensions, ...]:
            padded = zip([*given, *[()] * len(shapes)], shapes)
            return tuple(tuple(map(dimension, [*labels, *[None] * len(shape)], shape)) for labels, shape in padded)

        sides = arrays(operands, self.operands), arrays(results, self.results)
        return Factors(tuple(found_sizes), tuple(found_roles), *sides)

    def sharing(self, labels: Labels, roles: Mapping[Any, Role] = {}) -> Factors:
        """All arrays have the same labels, as far as their dimensions go."""
        return self.labelled([labels] * len(self.operands), [labels] * len(self.results), roles)


def from_shardy(attribute: Any) -> Factors:
    """A factor is free only if every result has it, and some operand."""
    rule = sdy.OpShardingRuleAttr(attribute)
    operands, results = (
        tuple(
            tuple(tuple(sdy.DimMappingAttr(d).factor_indices) for d in sdy.TensorMappingAttr(each).dim_mappings)
            for each in side
        )
        for side in (rule.operand_mappings, rule.result_mappings)
    )
    free = {factor for each in operands for factor in sum(each, ())}.intersection(*(sum(each, ()) for each in results))
    free -= {*rule.need_replication_factors, *rule.permutation_factors, *rule.reduction_factors}
    roles = tuple(Role.FREE if factor in free else Role.WHOLE for factor in range(len(rule.factor_sizes)))
    return Factors(tuple(rule.factor_sizes), roles, operands, results)


def for_shardy(factors: Factors) -> Any:
    """The rule along which Shardy propagates."""
    sides = (
        [sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(list(each)) for each in array]) for array in side]
        for side in (factors.operands, factors.results)
    )
    whole = [factor for factor, role in enumerate(factors.roles) if Role.WHOLE in role]
    return sdy.OpShardingRuleAttr.get(list(factors.sizes), *sides, [], whole, [], [], True)
