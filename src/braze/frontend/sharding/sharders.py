"""The table of the operations that Braze shards by its own description. Shardy's rules describe the others."""

from collections.abc import Sequence

from braze.frontend.extremes import commuting_form
from braze.frontend.importer import Instruction
from braze.frontend.items import Item, Tensor, convert
from braze.frontend.linalg import RULES as LINEAR_ALGEBRA
from braze.frontend.reductions import RULES as REDUCTIONS
from braze.frontend.reductions import fold_operands, reduce_axes
from braze.frontend.scalar_functions import Function, is_sum, scalar_region
from braze.frontend.sharding import masks, shifts
from braze.frontend.sharding.factors import Factors, Role, Shapes
from braze.frontend.sharding.layouts import groups_along
from braze.frontend.sharding.reshard import counted_from, filled, offset
from braze.frontend.sharding.site import Sharder, Sharders, Site
from braze.ir import build
from braze.ir.communication import all_reduce_by
from braze.ir.graph import Value
from braze.ir.indexing import axes as point_of
from braze.jax_compat.mlir import stablehlo


def _alike(op: Instruction, given: Shapes) -> Factors:
    """The factors of an operation whose results are elementwise in its operands, or have none."""
    return given.sharing(range(len([*given.results, *given.operands][0])))


def _iota(site: Site) -> Tensor:
    dimension, shape = site.value("iota_dimension"), site.type.shape
    if not (axes := site.made[0].dimensions[dimension]):
        return site.importer.rule_for("stablehlo.iota")(site)  # type: ignore[return-value]
    start = build.convert(offset(axes, shape[dimension]), build.index_type(2 * site.shapes.results[0][dimension]))
    return convert(counted_from(start, shape, dimension), site.type.dtype)


def _broadcast_factors(op: Instruction, given: Shapes) -> Factors:
    (source,), (result,) = given
    kept = [d if extent == result[d] else None for extent, d in zip(source, op.integers("broadcast_dimensions"))]
    return given.labelled([kept], [range(len(result))])


def _product_factors(op: Instruction, given: Shapes) -> Factors:
    n = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    batch = [f"batch {at}" for at in range(len(n.lhs_batching_dimensions))]
    summed = [f"sum {at}" for at in range(len(n.lhs_contracting_dimensions))]
    shared = (
        n.lhs_batching_dimensions + n.lhs_contracting_dimensions,
        n.rhs_batching_dimensions + n.rhs_contracting_dimensions,
    )
    left, right = (
        [dict(zip(dimensions, batch + summed)).get(d, f"{side} {d}") for d in range(len(shape))]
        for side, dimensions, shape in zip(("left", "right"), shared, given.operands)
    )
    result = batch + [label for label in left + right if label not in batch + summed]
    return given.labelled([left, right], [result], dict.fromkeys(summed, Role.SUMMED))


def _reduce_factors(op: Instruction, given: Shapes) -> Factors:
    every, reduced, number = range(len(given.operands[0])), op.integers("dimensions"), len(given.results)
    kept = [d for d in every if d not in reduced]
    return given.labelled([every] * number, [kept] * number, dict.fromkeys(reduced, Role.SUMMED))


def _reduce(site: Site, *operands: Tensor) -> Item | list[Item]:
    """Only a plain sum can be left unreduced. Any other is finished here."""
    across, first = site.made[0].unreduced, operands[-1]
    if not across or (is_sum(site) and isinstance(first, Value) and build.uniform_value(first) == 0):
        return REDUCTIONS["stablehlo.reduce"](site, *operands)
    site.made = [layout.without(across) for layout in site.made]
    reduced, layout = site.integers("dimensions"), site.layouts[0]
    groups = groups_along(tuple(axis for d in sorted(reduced) for axis in layout.dimensions[d]))

    def fold(combiner: Function, inputs: Sequence[Value], identities: Sequence[Value]) -> Sequence[Value]:
        shards = [
            filled(each, site.shapes.operands[0], layout, reduced, fill) for each, fill in zip(inputs, identities)
        ]
        parts = reduce_axes(combiner, shards, identities, reduced)
        return all_reduce_by(lambda stacks: reduce_axes(combiner, stacks, identities, [0]), groups, parts)

    return fold_operands(site, _in_any_order(site, operands), operands, fold)


def _in_any_order(site: Site, operands: Sequence[Tensor]) -> Function:
    """The combiner. A shard of an iota ascends as the whole does, so an argmax still gets its quick form."""
    combiner, reduced, shape = scalar_region(site, 0), site.integers("dimensions"), operands[0].shape
    source = site.operation.operands[1].owner
    if getattr(source, "name", "") != "stablehlo.iota" or [source.attributes["iota_dimension"].value] != reduced:
        return combiner
    places = build.iota(shape, point_of(shape)[reduced[0]], operands[1].dtype)
    return commuting_form(combiner, [operands[0], places], reduced) or combiner


def _batched(own_dimensions: int) -> Sharder:
    """All arrays share the leading dimensions of the first operand."""
    return Sharder(lambda op, given: given.sharing(range(len(given.operands[0]) - own_dimensions)))


def _approximate_top_k_factors(op: Instruction, given: Shapes) -> Factors:
    return given.sharing([None if d == op.value("reduction_dim") else d for d in range(len(given.results[0]))])


def _attention_factors(op: Instruction, given: Shapes) -> Factors:
    """By batch, by head of the keys, and by the queries' heads that share one. A gradient sums over what it lacks."""
    (batch, heads, *_), (_, key_heads, *_) = given.operands[:2]
    sizes = {"batch": batch, "head": key_heads, "sharer": heads // key_heads}
    by_heads = {1: None, key_heads: ("head",), heads: ("head", "sharer")}
    operands, results = (
        [[("batch",) if shape[0] == batch else None, by_heads[shape[1]]] for shape in side] for side in given
    )
    return given.labelled(operands, results, dict.fromkeys(sizes, Role.SUMMED | Role.EVEN), sizes)


_ELEMENTWISE = (
    *("chlo.erf", "chlo.square", "mhlo.erf", "@mhlo.erf", "@cu_threefry2x32_ffi"),
    *("@AllocateBuffer", "@LayoutConstraint", "@annotate_device_placement"),
    *("stablehlo.all_reduce", "stablehlo.collective_broadcast", "stablehlo.collective_permute"),
)

SHARDERS: Sharders = {
    **masks.SHARDERS,
    **shifts.SHARDERS,
    **dict.fromkeys(_ELEMENTWISE, Sharder(_alike)),
    **dict.fromkeys(LINEAR_ALGEBRA, _batched(2)),
    **dict.fromkeys(("chlo.top_k", "mhlo.topk", "@mhlo.topk", "@braze_lu_pivots_to_permutation"), _batched(1)),
    **dict.fromkeys(("@braze_attention", "@braze_attention_gradient"), Sharder(_attention_factors)),
    "@ApproxTopK": Sharder(_approximate_top_k_factors),
    "@xla_ffi_partitioned_python_cpu_callback": Sharder(lambda op, given: _alike(op, given).unpadded()),
    "stablehlo.broadcast_in_dim": Sharder(_broadcast_factors),
    "stablehlo.dot_general": Sharder(_product_factors, multiplies=True),
    "stablehlo.iota": Sharder(_alike, _iota),
    "stablehlo.reduce": Sharder(_reduce_factors, _reduce),
}

NEVER_SHARDED = frozenset(
    f"stablehlo.{name}"
    for name in "all_gather all_to_all get_dimension_size reduce_scatter rng rng_bit_generator".split()  # noqa: SIM905
)
"""Whatever Shardy's rule says."""
