"""Puts the slow way to a result in a branch, which is taken only if the quick way has failed."""

from collections.abc import Sequence

from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import I32
from braze.passes.patterns import as_view


def unless_any(failed: Value, quick: Sequence[Value], slow: build.Body, operands: Sequence[Value]) -> Sequence[Value]:
    """`quick`, or `slow(*operands)` if any element of `failed` is true. Views are made inside, so none is stored."""
    views = [as_view(operand) for operand in operands]

    def again(*given: Value) -> Sequence[Value]:
        places = zip(given[len(quick) :], operands, views)
        return slow(*(build.view_at(source, operand.shape, position) for source, operand, (_, position) in places))

    given = [*quick, *(source for source, _ in views)]
    has_failed = build.convert(build.reduce(Fn.OR, failed, range(len(failed.shape))), I32)
    return build.case(has_failed, [lambda *given: given[: len(quick)], again], *given)
