"""Makes a scatter repeat bit for bit: its updates are sorted by their places, and each run is combined in one order."""

import math
from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, Var, unflatten
from braze.ir.factors import distinguishing_axes
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value, make, trace
from braze.ir.indexing import IndexMap, axes, axis_variables
from braze.ir.types import U8, U16, U32, TensorType
from braze.passes.patterns import keep_axes, varying_axes
from braze.passes.precision import widen
from braze.passes.replacement import replace_nodes
from braze.passes.rows.ops import CombineRuns
from braze.plan.schedules.scheduler import is_exact
from braze.runtime.target import Target


def sort_scatters(graph: Graph, target: Target, tuning: Tuning) -> Graph:
    nodes = graph.all_nodes() if target.is_gpu and tuning.deterministic else ()
    found = {node: op for node in nodes if isinstance(op := node.op, ops.Scatter) and _needs_sorting(op, node, tuning)}
    return replace_nodes(graph, found, lambda node, op, new: [by_runs(op, new.of(node.operands), target, tuning)])


def _needs_sorting(op: ops.Scatter, node: Node, tuning: Tuning) -> bool:
    """A combiner that is not known to be associative must take the updates one by one."""
    if (
        op.unique
        or len(node.results) > 1
        or is_exact(node)
        or (op.combiner and not build.combiner_function(op.combiner))
    ):
        return False
    told_apart = distinguishing_axes(op.map.position)
    colliding = math.prod(axis.extent for axis in axis_variables(op.map.shape) if axis not in told_apart)
    return colliding > tuning.most_ordered_updates


def by_runs(op: ops.Scatter, operands: Sequence[Value], target: Target, tuning: Tuning) -> Value:
    """The axes of a window are those along which an update's place moves evenly, and meets no other's."""
    (base,), (update,), (mask, *starts) = op.partition(operands)
    shape, position, variables = op.map.shape, op.map.position, axis_variables(op.map.shape)
    told_apart, indexed = distinguishing_axes(position), set().union(*map(varying_axes, [mask, *starts]))
    window = [a for a, v in enumerate(variables) if v in told_apart and a not in indexed and position.stride(v)]
    window = [axis for axis in window if position.coefficient(variables[axis]) > 0]
    listed = [axis for axis in range(len(shape)) if axis not in window]
    count, columns = (math.prod(shape[axis] for axis in group) for group in (listed, window))

    def flattened(group: Sequence[int], flat: Expr) -> dict[Var, Expr]:
        return unflatten(flat, [variables[axis] for axis in group])

    corner = position.substitute(flattened(window, ZERO) | flattened(listed, axes((count,))[0]))
    unit = corner.alignment or 1
    places = (corner // unit).high + 1
    valid, *indices = (movement.reshape(keep_axes(value, listed), (count,)) for value in (mask, *starts))
    numbers = build.iota((places,), axes((places,))[0], build.index_type(places))
    (keys,) = make(ops.Gather(IndexMap((count,), corner // unit, op.map.starts)), numbers, *indices)
    keys, order = _sorted(build.select(valid, keys, places), places)

    rows = movement.group_axes(update, listed, window)
    rows = movement.gather(rows, rows.shape, [movement.broadcast(order, rows.shape, [0])], (count,), _row_at_start)
    column = flattened(window, axes((columns,))[0])
    offset = sum((at * position.coefficient(variable) for variable, at in column.items()), ZERO)
    width = math.gcd(shape[window[-1]] if window else 1, target.vector_bytes // widen(update).dtype.itemsize)
    runs = CombineRuns(build.combiner_function(op.combiner), tuning.run_chunk, width, places, unit, offset)
    while True:
        base, *heads = make(runs, widen(rows), keys, base)
        if not heads:
            return base
        rows, keys = heads[0], movement.slice_axis(keys, 0, range(0, keys.shape[0], runs.chunk))


def _row_at_start(point: list[Expr], starts: list[Expr]) -> list[Expr]:
    return [starts[0], point[1]]


def _sorted(keys: Value, largest: int) -> Sequence[Value]:
    """The keys, and where each was. The narrower they are, the fewer passes a sort takes."""
    narrow = build.convert(keys, next((t for t in (U8, U16, U32) if largest < 256**t.itemsize), keys.dtype))
    order = build.iota(keys.shape, axes(keys.shape)[0])
    types = [TensorType((), dtype) for dtype in (narrow.dtype, order.dtype) * 2]
    less = trace(types, lambda left, _, right, __: [build.apply(Fn.LT, left, right)])
    narrow, order = make(ops.Sort(0, less), narrow, order)
    return build.convert(narrow, keys.dtype), order
