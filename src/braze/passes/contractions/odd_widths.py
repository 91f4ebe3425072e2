"""Widens a large product whose rows would not be aligned, with the elementwise work and reductions that follow.

    %2 = dot %x, %w: [k, 50257]                %2 = dot %x, (pad %w): [k, 50304]
    %3 = exp %2                       =>       %3 = exp %2
    %4 = reduce add %3                         %4 = reduce add (select (column < 50257) %3 0)
    %5 = dot %3, %v                            %5 = dot (slice %3), %v

Stores that cover only part of a sector halve a product's speed, kernels cannot load such rows in vectors, and the next
product would have to copy them.
"""

from collections.abc import Sequence
from functools import partial

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, make
from braze.ir.indexing import axes
from braze.ir.sizes import round_up
from braze.passes.contractions.direct import wants_tiling
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import as_view, is_broadcast, without_reshape
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.libraries.strided import VECTOR_BYTES
from braze.runtime.target import SECTOR_BYTES, Target

_MOST_WASTE = 1 / 8


def _aligned_width(product: Value, tuning: Tuning) -> int | None:
    """The columns to widen a product to, if its result is large enough to repay copying the right operand."""
    columns, size = product.shape[2], product.dtype.itemsize
    least = tuning.smallest_widened_bytes and max(tuning.smallest_widened_bytes, 2 * product.operands[1].type.nbytes)
    widths = (round_up(columns, unit // size) for unit in (LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES))
    pays = columns * size % VECTOR_BYTES and product.type.nbytes >= least
    return next((width for width in widths if width - columns <= _MOST_WASTE * columns), None) if pays else None


def _widened(value: Value, width: int) -> Value:
    """With its last column repeated. A row that is broadcast is stored so, and then loads in vectors."""
    base, position = as_view(value)
    if is_broadcast(value) and position == axes(value.shape)[-1] and base.type.size == value.shape[-1]:
        (row,) = make(ops.Barrier(), _widened(movement.reshape(base, value.shape[-1:]), width))
        return movement.broadcast(row, (*value.shape[:-1], width), [len(value.shape) - 1])
    return movement.repeat_last_column(value, width)


def _keeps_rows(view: Value) -> bool:
    """Whether it is a reshape that leaves the last axis alone."""
    return without_reshape(view) is not view and view.shape[-1:] == view.operands[0].shape[-1:]


def _copied_bytes(product: Value, graph: Graph) -> int:
    """The size of the widened values that must also be stored at their own width, as a program's results must."""
    reached, copied = [product], set[Value]()
    for value in reached:
        for user in graph.users[value]:
            if not user or not isinstance(user.op, ops.Elementwise | ops.View | ops.Gather | ops.Reduce | ops.Dot):
                copied.add(value)
            elif isinstance(user.op, ops.Elementwise) or _keeps_rows(user.results[0]):
                reached += [each for each in user.results if each not in reached]
    return sum(value.type.nbytes for value in copied)


def _reduced(op: ops.Reduce, operands: Sequence[Value], inputs: Sequence[Value]) -> Sequence[Value]:
    """`inputs` are the widened ones among `operands`, which also has the identities."""
    shape, columns, identities = inputs[0].shape, operands[0].shape[-1], operands[len(inputs) :]
    if len(shape) - 1 not in op.axes:
        return [
            movement.slice_axis(each, len(each.shape) - 1, range(columns)) for each in make(op, *inputs, *identities)
        ]
    is_real = build.apply(Fn.LT, build.iota(shape, axes(shape)[-1]), columns)
    return make(op, *(build.select(is_real, *pair) for pair in zip(inputs, identities)), *identities)


def widen_products(graph: Graph, target: Target, tuning: Tuning, budget: MemoryBudget, in_loop: bool = False) -> Graph:
    if not (target.is_gpu and contains(graph, ops.Dot)):
        return graph
    products = (node for node in graph.nodes if wants_tiling(node, target, tuning, in_loop))
    widths = {node: width for node in products if (width := _aligned_width(node.results[0], tuning))}
    widths = {node: width for node, width in widths.items() if budget.take(_copied_bytes(node.results[0], graph))}
    wide: dict[Value, Value] = {}

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        source = next((wide[old] for old in node.operands if old in wide), None)

        def inputs(count: int) -> list[Value]:
            """Products of different types may have been given different widths."""
            assert source
            known = (wide.get(old, new) for old, new in zip(node.operands[:count], operands))
            return [each if each.shape == source.shape else _widened(each, source.shape[-1]) for each in known]

        if node in widths:
            (made,) = make(op, operands[0], movement.pad_axis(operands[1], 2, 0, widths[node] - operands[1].shape[2]))
        elif source and isinstance(op, ops.Reduce):
            return _reduced(op, operands, inputs(len(node.results)))
        elif source and isinstance(op, ops.Elementwise):
            (made,) = make(op, *inputs(len(operands)))
        elif source and isinstance(op, ops.View) and _keeps_rows(node.results[0]):
            made = movement.reshape(source, (*node.results[0].shape[:-1], source.shape[-1]))
        else:
            return make(op, *operands)
        wide[node.results[0]] = made
        return [movement.slice_axis(made, len(made.shape) - 1, range(node.results[0].shape[-1]))]

    again = partial(widen_products, target=target, tuning=tuning, budget=budget)
    return rebuild_with_inner(graph, rule if widths else None, again, in_loop)
