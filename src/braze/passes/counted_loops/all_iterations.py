"""Computes values of a loop's body for all iterations at once, outside the loop."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.graph import Node, Value, make, set_source
from braze.ir.indexing import IndexMap, axes, axis_variables
from braze.passes.counted_loops.loop import CountedLoop, bytes_of
from braze.passes.library import TF32_PAYS
from braze.passes.patterns import number

_BATCHED = (ops.Elementwise, ops.View, ops.Gather, ops.Scatter, ops.Concatenate)
_COMBINING = (ops.Dot, ops.Reduce, ops.Scan, ops.Sort)
_LEAVES = (ops.Constant, ops.Undefined, ops.Iota)
_SHORTEST_COSTLY = 5
_FILLS_THE_DEVICE = {True: 1 << 30, False: 1 << 22}
"""The work from which a product, or anything else, gains nothing by being joined with that of other iterations."""
_WIDE = 32


def work(node: Node) -> int:
    """The multiplications of a product, or the elements that a reduction, scan or sort combines; otherwise 0."""
    if not isinstance(node.op, _COMBINING):
        return 0
    size = node.operands[0].type.size
    if isinstance(node.op, ops.Dot):
        return size * node.operands[1].shape[2] if node.operands[0].shape[2] > 1 else 0
    return 0 if isinstance(node.op, ops.Reduce) and size < _SHORTEST_COSTLY * node.results[0].type.size else size


def is_movable(node: Node) -> bool:
    if not isinstance(node.op, _BATCHED + _COMBINING + _LEAVES) or work(node) >= _FILLS_THE_DEVICE[_is_product(node)]:
        return False
    if isinstance(node.op, ops.Reduce) and any(number(fill) is None for fill in node.operands[len(node.results) :]):
        return False
    return all(value.type.size for value in node.operands + node.results)


def _is_product(node: Node) -> bool:
    return isinstance(node.op, ops.Dot)


def temporary_bytes(nodes: Iterable[Node], loop: CountedLoop) -> int:
    """The largest tensor that computing `nodes` for all iterations may store on the way."""
    largest = 0
    for node in nodes:
        if not isinstance(node.op, ops.View):
            stored = node.results + node.operands if _is_product(node) else node.results
            largest = max(largest, *[value.type.nbytes * (value in loop.varying) for value in stored])
    return loop.iterations * largest


def _joined_product(node: Node) -> ops.Dot:
    """Returns the op for the products of all iterations. Being joined does not make small ones use TF32."""
    assert isinstance(node.op, ops.Dot)
    small = node.operands[0].type.size * node.operands[1].shape[2] < TF32_PAYS
    return replace(node.op, precision="full") if small and node.op.precision == "default" else node.op


class Batch:
    """Holds each value either in rows, or once if it is the same on every iteration."""

    def __init__(self, loop: CountedLoop, rows: dict[Value, Value]) -> None:
        self.loop, self._rows = loop, dict(rows)
        loop.budget.spent += bytes_of(rows.values())
        self._once = dict(zip(loop.invariants, loop.operands[len(loop.carries) :]))
        iteration = loop.flipped(axes((loop.iterations,))[0])
        for index, counter in loop.counters.items():
            carry = loop.carries[index]
            self._rows[carry] = build.iota((loop.iterations,), iteration * counter.step + counter.start, carry.dtype)

    def give(self, value: Value, rows: Value) -> None:
        """Makes known what `value` is on every iteration."""
        self._rows[value] = rows
        self.loop.budget.spent += rows.type.nbytes

    def held(self, value: Value) -> Value:
        """Build `value` in the graph that is being traced, with all that it needs."""
        missing: set[Node] = set()
        pending = [value]
        for needed in pending:
            if needed not in self._rows and needed not in self._once and needed.node not in missing:
                missing.add(needed.node)
                pending += needed.operands
        for node in sorted(missing, key=lambda node: node.serial):
            set_source(node.source)
            if any(operand in self._rows for operand in node.operands):
                self._rows.update(zip(node.results, results := self._batched(node)))
            else:
                results = build.remake(node.op, [self._once[operand] for operand in node.operands])
                self._once.update(zip(node.results, results))
            self.loop.budget.spent += bytes_of(results)
        return self._rows.get(value) or self._once[value]

    def rows(self, value: Value) -> Value:
        held = self.held(value)
        shape = (self.loop.iterations, *value.shape)
        return held if value in self._rows else movement.broadcast(held, shape, range(1, len(shape)))

    def _batched(self, node: Node) -> Sequence[Value]:
        op = node.op
        if isinstance(op, ops.Dot):
            return [self._product(node)]
        if isinstance(op, ops.Reduce):
            inputs, identities = node.operands[: len(node.results)], node.operands[len(node.results) :]
            op = replace(op, axes=tuple(axis + 1 for axis in op.axes))
            # Built afresh, since the loop may have stacked the same constants in rows.
            constants = [build.constant(build.uniform_value(identity)) for identity in identities]
            return make(op, *map(self.rows, inputs), *constants)
        if isinstance(op, ops.Gather):
            table, *starts = node.operands
            return make(ops.Gather(self._map(op.map, table)), self.held(table), *map(self.rows, starts))
        if isinstance(op, ops.View):
            op = ops.View(self._map(op.map, node.operands[0]))
        elif isinstance(op, ops.Scatter):
            op = replace(op, map=self._map(op.map, node.results[0]))
        elif isinstance(op, ops.Concatenate | ops.Scan | ops.Sort):
            op = replace(op, axis=op.axis + 1)
        return build.remake(op, [self.rows(operand) for operand in node.operands])

    def _map(self, index_map: IndexMap, target: Value) -> IndexMap:
        shape = (self.loop.iterations, *index_map.shape)
        row, *point = axes(shape)
        position = index_map.position.substitute(dict(zip(axis_variables(index_map.shape), point)))
        stride = 0 if target in self._once and target not in self._rows else target.type.size
        return IndexMap(shape, position + row * stride, index_map.starts)

    def _product(self, node: Node) -> Value:
        """Against a matrix that stays the same, the iterations are more rows of one product; otherwise, a batch."""
        left, right = node.operands
        op, iterations, (batch, m, n) = _joined_product(node), self.loop.iterations, node.results[0].shape
        if right not in self._rows:
            (product,) = make(op, movement.group_axes(self.rows(left), [1], [0, 2], [3]), self.held(right))
            return movement.transpose(movement.reshape(product, (batch, iterations, m, n)), (1, 0, 2, 3))
        if left not in self._rows and n < _WIDE:
            columns = movement.group_axes(self.rows(right), [1], [0, 3], [2])
            (product,) = make(op, columns, movement.transposed(self.held(left)))
            return movement.transpose(movement.reshape(product, (batch, iterations, n, m)), (1, 0, 3, 2))
        (product,) = make(op, *[movement.group_axes(self.rows(side), [0, 1], [2], [3]) for side in (left, right)])
        return movement.reshape(product, (iterations, batch, m, n))
