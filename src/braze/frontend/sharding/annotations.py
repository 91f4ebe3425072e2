"""Reads Shardy's shardings as layouts, and writes layouts as the shardings that JAX reads back."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.frontend.items import ItemType
from braze.frontend.refusal import Refusal
from braze.frontend.sharding.layouts import Axes, Layout, count, digits, mesh_axes, places
from braze.jax_compat import mlir
from braze.jax_compat.mlir import ir, sdy

_ON_RESULTS = ("sdy.sharding", "out_shardings", "out_sharding", "sharding")


def whole_layout(type: ItemType) -> Layout:
    return Layout.whole(0 if isinstance(type, tuple) else len(type.shape))


def shardings_in(operation: mlir.Operation, names: Sequence[str] = _ON_RESULTS) -> list[Any]:
    """The shardings that an operation states, by default for its results. The list is empty if it has none."""
    attributes = operation.attributes
    for name in names:
        if name in attributes:
            if sdy.TensorShardingPerValueAttr.isinstance(found := attributes[name]):
                return list(sdy.TensorShardingPerValueAttr(found).shardings)
            if sdy.TensorShardingAttr.isinstance(found):
                return [found]
    return []


def boundary_shardings(function: mlir.Operation, side: str, number: int) -> list[Any]:
    """`side` is "arg_attrs" or "res_attrs"."""
    annotations = function.attributes[side] if side in function.attributes else [{}] * number
    return [each["sdy.sharding"] if "sdy.sharding" in each else None for each in annotations]  # noqa: SIM401


class Meshes:
    """The meshes of one module."""

    def __init__(self, module: mlir.Operation, devices: int) -> None:
        operations = [each for each in module.regions[0].blocks[0].operations if each.operation.name == "sdy.mesh"]
        self._named = {each.attributes["sym_name"].value: each.attributes["mesh"] for each in operations}
        self._devices = devices
        self._layouts: dict[Any, Layout] = {}

    def _mesh(self, sharding: Any) -> Any:
        given = sdy.TensorShardingAttr(sharding).mesh_or_ref
        return sdy.MeshAttr(self._named[given.value] if isinstance(given, ir.FlatSymbolRefAttr) else given)

    def _axes(self, mesh: Any, references: Sequence[Any]) -> Axes:
        """Each reference is a name, or an `AxisRefAttr`."""
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
        if references and (size := math.prod(sizes.values())) != self._devices:
            raise Refusal(f"a mesh of {size} devices in a program for {self._devices}")
        named, found = dict(zip(sizes, mesh_axes(list(sizes.values()), mesh.device_ids if sizes else ()))), list[Any]()
        for reference in references:
            if isinstance(reference, str):
                found += named[reference]
            elif (part := (reference := sdy.AxisRefAttr(reference)).sub_axis_info) is None:
                found += named[reference.name]
            else:
                part, axes = sdy.SubAxisInfoAttr(part), named[reference.name]
                found += _part_of(axes, part.pre_size, part.size)
        return tuple(found)

    def layout(self, sharding: Any, type: ItemType) -> Layout:
        """Without a sharding, an array is whole on every device."""
        whole = whole_layout(type)
        if sharding is None:
            return whole
        if (layout := self._layouts.get(sharding)) is None:
            mesh, given = self._mesh(sharding), sdy.TensorShardingAttr(sharding)
            dimensions = (self._axes(mesh, sdy.DimensionShardingAttr(each).axes) for each in given.dimension_shardings)
            unreduced = self._axes(mesh, given.unreduced_axes)
            if unreduced and re.search(r"unreduced=(max|min)", str(sharding)):
                raise Refusal("an array that is unreduced by another operation than a sum")
            layout = self._layouts[sharding] = Layout(tuple(dimensions)).also_unreduced(unreduced)
        return layout if len(layout.dimensions) == len(whole.dimensions) else whole

    def manual_axes(self, operation: mlir.Operation) -> Axes:
        shardings = shardings_in(operation, ["in_shardings"]) + shardings_in(operation)
        names = list(sdy.ManualAxesAttr(operation.attributes["manual_axes"]))
        return self._axes(self._mesh(shardings[0]), names) if shardings else ()

    def only_device(self, operation: mlir.Operation) -> int | None:
        """The rank that alone is to run an operation, if one is."""
        meshes = map(self._mesh, shardings_in(operation))
        return next((mesh.device_ids[0] for mesh in meshes if len(mesh.device_ids) == 1 and not mesh.axes), None)

    def axes_of_groups(self, groups: Any) -> Axes:
        """The axes of a `#stablehlo.replica_group_mesh_axes`, which the bindings cannot read."""
        head, _, tail = str(groups).rpartition("axes = [#stablehlo.axis_ref")
        if not (name := re.search(r'mesh = @"?([^",]+)', head or tail)) or "sub_axis" in tail:
            raise Refusal(f"a collective among {groups}")
        return self._axes(sdy.MeshAttr(self._named[name[1]]), re.findall(r'name = "([^"]+)"', tail) if head else [])


def _part_of(axes: Axes, before: int, size: int) -> Axes:
    """The part of a mesh's axis that has `size` places, and `before` places in the part major to it."""
    ends = [count(axes[:length]) for length in range(len(axes) + 1)]
    if before in ends and before * size in ends:
        return axes[ends.index(before) : ends.index(before * size)]
    stride = axes[-1].stride
    if axes != digits(stride, count(axes), axes[0].ranks):
        raise Refusal("a part of an axis of a mesh whose devices are in this order")
    return digits(stride * count(axes) // before // size, size, axes[0].ranks)


def hlo_sharding(layout: Layout) -> str:
    if not layout.axes:
        return "{replicated}"
    order = np.argsort(places(layout.axes), kind="stable")
    last = {"unreduced": count(layout.unreduced), "replicated": len(order) // count(layout.axes)}
    last = {kind: size for kind, size in last.items() if size > 1}
    suffix = f" last_tile_dims={{{','.join(last)}}}" if layout.unreduced else " last_tile_dim_replicate" * len(last)
    tiles, ranks = (",".join(map(str, each)) for each in ([*layout.counts, *last.values()], order))
    return f"{{devices=[{tiles}]{ranks}{suffix}}}"


def tiled_layout(tiles: Sequence[int], ranks: Sequence[int], rank: int) -> Layout:
    """Reads the tile assignment of an HLO sharding, which has no tiles if the array is whole."""
    return Layout(tuple(mesh_axes(tiles, ranks)[:rank])) if tiles else Layout.whole(rank)


def outline(main: mlir.Operation, parameters: Sequence[Layout], results: Sequence[Layout]) -> str:
    """The text of `Partitioning.outline`."""
    signature = main.attributes["function_type"].value
    inputs, outputs = ", ".join(f'"{hlo_sharding(each)}"' for each in parameters), list(map(hlo_sharding, results))
    output = outputs[0] if len(outputs) == 1 else f"{{{', '.join(outputs)}}}"
    arguments = ", ".join(f"%a{index}: {type}" for index, type in enumerate(signature.inputs))
    types, names = ", ".join(map(str, signature.results)), ", ".join(f"%r{index}" for index in range(len(results)))
    body = f"{names} = stablehlo.custom_call @braze() : () -> ({types}) return {names} : {types}" if names else "return"
    attributes = f"mhlo.spmd_parameters_shardings = [{inputs}]" + f', mhlo.spmd_output_sharding = "{output}"' * bool(
        names
    )
    return f"module attributes {{{attributes}}} {{ func.func @main({arguments}) -> ({types}) {{ {body} }} }}"
