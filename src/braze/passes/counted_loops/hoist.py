"""Moves work that differs from iteration to iteration, but depends on no carry, before the loop.

while (h; xs, w):                   ys = dot xs, w
  y = dot xs[i], w          =>      while (h; ys):
  next h = add h, y                   next h = add h, ys[i]
"""

from collections.abc import Sequence

from braze.ir import build, ops
from braze.ir.graph import Node, Value
from braze.passes.counted_loops.all_iterations import Batch, is_movable, temporary_bytes, work
from braze.passes.counted_loops.loop import CountedLoop, bytes_of, chain_cost, extended_loop, read_row
from braze.passes.patterns import reachable

_TINY, _LONG_CHAIN = 256, 24
"""A chain of so many instructions, on so few elements, keeps the rest of the device waiting on each iteration."""


def _candidates(loop: CountedLoop) -> set[Value]:
    """Returns the values that are worth computing ahead, and that each fit in the memory allowed."""
    users, budget = loop.op.body.users, loop.most_bytes
    depths = dict.fromkeys(loop.given, 0)
    worthwhile: set[Value] = set()
    after_work: set[Value] = set()  # costly results, and the steps that are their only use, such as a bias
    for node in loop.op.body.nodes:
        if not all(operand in depths for operand in node.operands) or not is_movable(node):
            continue
        if node.results[0] not in loop.varying:
            depths.update(dict.fromkeys(node.results, 0))
        elif temporary_bytes([node], loop) <= budget:
            depth = chain_cost(node) + max(depths[operand] for operand in node.operands)
            size = bytes_of(node.results)
            if work(node) or any(
                o in after_work and len(users[o]) == 1 and size <= o.type.nbytes for o in node.operands
            ):
                after_work.update(node.results)
            for result in node.results:
                depths[result] = depth
                is_long_and_tiny = depth >= _LONG_CHAIN and result.type.size <= _TINY
                is_free = isinstance(node.op, ops.View) and result.type.size >= node.operands[0].type.size
                if (result in after_work or is_long_and_tiny) and not is_free:
                    worthwhile.add(result)
    return worthwhile


def _values_to_read(loop: CountedLoop) -> list[Value]:
    """Returns the last candidates on each path, and whatever they share with the loop that cannot be computed twice."""
    body, candidates = loop.op.body, _candidates(loop)
    needed = {*body.results, *(operand for node in body.effects for operand in node.operands)}
    moved: set[Node] = set()
    read: list[Value] = []
    budget, stored, temporary = loop.most_bytes, 0, 0
    for node in reversed(body.nodes if candidates else ()):
        for value in filter(needed.__contains__, node.results):
            size = value.type.nbytes * (loop.iterations if value in loop.varying else 1)
            shared = node in moved and value not in loop.repeatable and not isinstance(node.op, ops.View)
            if shared or (value in candidates and stored + size + temporary <= budget):
                read.append(value)
                stored += size
                temporary = max(temporary, temporary_bytes(reachable([node], moved), loop))
            else:
                needed.update(node.operands)
    return read[::-1] if stored + temporary <= budget else []


def hoist(loop: CountedLoop) -> Sequence[Value] | None:
    read = _values_to_read(loop)
    if not read:
        return None

    def body(parameters: Sequence[Value], _: Sequence[Value], computed: Sequence[Value]) -> list[Value]:
        row = loop.row(parameters)
        values = {old: read_row(new, row) if old in loop.varying else new for old, new in zip(read, computed)}
        return build.inline_given(loop.op.body, parameters, values)

    batch = Batch(loop, {})
    return extended_loop(loop.op, loop.operands, [], [batch.held(value) for value in read], body)
