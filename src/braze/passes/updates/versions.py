"""Follows an array back through the updates that were made to it."""

from collections.abc import Mapping

from braze.ir.graph import Graph, Value
from braze.passes.patterns import is_update, without_reshape


def earlier_version(value: Value) -> Value | None:
    """The array of which `value` is an update or a reshape, if it is one."""
    return value.operands[0] if is_update(value) or without_reshape(value) is not value else None


def private_versions(value: Value, graph: Graph, origins: Mapping[Value, Value] = {}) -> list[Value]:
    """Lists `value` and its earlier versions, newest first. All but the last have a single use.

    `origins` has the earlier version of any other values that count as updates.
    """
    versions = [value]
    while len(graph.users[value]) == 1 and (earlier := origins.get(value) or earlier_version(value)):
        versions.append(value := earlier)
    return versions
