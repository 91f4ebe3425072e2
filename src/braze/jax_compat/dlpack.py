"""DLPack and the CUDA array interface, which jaxlib itself has only for the platforms that it knows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from braze.ir.types import TensorType, row_major_strides, strides_in_order
from braze.jax_compat import divert, private_names
from braze.jax_compat.identity import is_on_braze
from braze.jax_compat.plugin import PLATFORM, is_default
from braze.runtime.memory.dlpack import SharedArray
from braze.runtime.memory.foreign_access import CPU, CUDA, CUDA_HOST, Sharing

with private_names():
    from jax._src import array, dlpack, xla_bridge
    from jaxlib import _jax

    _jaxlib: Any = _jax
    _view_of = _jaxlib.dlpack_managed_tensor_to_buffer

Lend = Callable[[Callable[[], int], int | None], SharedArray]
"""Takes an array's `unsafe_buffer_pointer`, and the borrower's stream."""


@jax.jit(static_argnums=(1, 2, 3))
def _gather(flat: jax.Array, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> jax.Array:
    steps = (jax.lax.broadcasted_iota(np.int64, shape, axis) * stride for axis, stride in enumerate(strides))
    return flat.at[sum(steps, first)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _is_of_xla_cpu(device: Any) -> bool:
    return isinstance(device, _jax.Device) and device.client._raw_platform == "cpu"


class _Interchange:
    def __init__(self, device: Any, sharing: Sharing, lend: Lend) -> None:
        self._device, self.sharing, self._lend = device, sharing, lend

    def to_capsule(self, x: Any, stream: int | None = None, **_: Any) -> object:
        location = self.location(x)
        if location[0] == CUDA_HOST:  # The host, which reads it, has no stream that could wait.
            x.block_until_ready()
        return self._lend(x.unsafe_buffer_pointer, stream).capsule(location)

    def location(self, x: Any) -> tuple[Any, int]:
        kind, ordinal = self.sharing.location
        is_pinned = kind == CUDA and x.sharding.memory_kind == "pinned_host"
        return dlpack.DLDeviceType(CUDA_HOST if is_pinned else kind), ordinal

    def from_capsule(
        self, capsule: object, stream: Any, copy: bool | None = None, kind: int = CPU, *_: Any
    ) -> jax.Array:
        """From 0.12 JAX also passes the layout that it wants, and itself converts a result that has another."""
        default = jax.default_device.value
        if self.sharing.location[0] == CPU and _is_of_xla_cpu(default):  # as in a callback
            return _view_of(capsule, default, stream, copy)
        shared = SharedArray.from_capsule(capsule)
        if kind != CUDA_HOST:
            return self._adopt(shared, copy)
        if not copy and self._can_share(shared):
            return _view_of(shared.capsule((CPU, 0)), self._device, None, False, kind)
        array = self._adopt(shared, copy)
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))

    def to_interface(self, x: Any) -> dict[str, object]:
        """Not every consumer heeds a stream, so the array is finished first."""
        if x.is_deleted():
            raise AttributeError("An array that is deleted has no __cuda_array_interface__")
        if x.dtype.isbuiltin != 1:
            name = x.dtype.name.replace("bfloat", "BF")  # as XLA spells it
            raise AttributeError(f"__cuda_array_interface__ is not supported for {name} arrays")
        data = x.block_until_ready().unsafe_buffer_pointer() if x.size else 0
        steps = strides_in_order(x.shape, x.format.layout.major_to_minor)
        strides = None if steps == row_major_strides(x.shape) else tuple(x.dtype.itemsize * step for step in steps)
        return {"version": 2, "shape": x.shape, "typestr": x.dtype.str, "strides": strides, "data": (data, False)}

    def from_interface(self, cai: dict[str, Any]) -> jax.Array:
        """A copy, since nothing keeps the memory alive."""
        type = TensorType(tuple(cai["shape"]), np.dtype(cai["typestr"]))
        strides = tuple(stride // type.dtype.itemsize for stride in cai.get("strides") or ()) or None
        self.sharing.follow(cai.get("stream"))
        return self._adopt(SharedArray(None, cai["data"][0], type, strides), copy=True)

    def _can_share(self, shared: SharedArray) -> bool:
        return shared.type.size > 0 and shared.is_dense and not shared.address % self.sharing.alignment

    def _adopt(self, shared: SharedArray, copy: bool | None) -> jax.Array:
        if not shared.type.size:
            return jax.device_put(np.empty(shared.type.shape, shared.type.dtype), self._device)
        if not copy and self._can_share(shared):
            return self._view(shared)
        if copy is False:
            needs = f"is row-major and aligned to {self.sharing.alignment} bytes"
            raise ValueError(f"Braze shares an array only if it {needs}. This one must be copied, but copy=False.")
        with jax.enable_x64():  # JAX narrows the type afterwards, if it must
            return self._copy(shared).block_until_ready()  # before the owner can change the original

    def _copy(self, shared: SharedArray) -> jax.Array:
        """A transfer within the device takes any alignment. Strides are then followed on the device."""
        if shared.is_dense or shared.strides is None:
            return jax.device_put(self._view(shared), may_alias=False)
        first = (shared.address - shared.span.address) // shared.type.dtype.itemsize
        return _gather(self._adopt(shared.span, None), first, shared.type.shape, shared.strides)

    def _view(self, shared: SharedArray) -> jax.Array:
        return _view_of(shared.capsule((CPU, 0)), self._device, None, False)


def register_sharing(client: Any, sharings: Sequence[Sharing], lend: Lend) -> None:
    """There is a `Sharing` for each local device. Call this while JAX starts its backends."""
    each = {device: _Interchange(device, sharing, lend) for device, sharing in zip(client.local_devices(), sharings)}
    first, array_class, kind = next(iter(each.values())), array.ArrayImpl, sharings[0].location[0]

    def is_on_one_device(x: Any, *_: Any, **__: Any) -> bool:
        return is_on_braze(x) and len(x.sharding.device_set) == 1

    def on_its_device(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *rest, **named: method(each[x.sharding._device_assignment[0]], x, *rest, **named)

    def takes(capsule: object, device: Any, *_: Any) -> bool:
        """A program's first use of JAX chooses the CPU before Braze has started, and could say otherwise."""
        return device in each or (kind == CPU and _is_of_xla_cpu(device) and is_default())

    def from_capsule(capsule: object, device: Any, *rest: Any) -> jax.Array:
        return each.get(device, first).from_capsule(capsule, *rest)

    def from_interface(cai: dict[str, Any], device_id: int | None = None, **_: Any) -> jax.Array:
        owner = next((one for one in each.values() if one.sharing.location[1] == device_id), first)
        return owner.from_interface(cai)

    with private_names():
        divert(array_class, "__dlpack_device__", is_on_one_device, on_its_device(_Interchange.location))
        divert(_jaxlib, "buffer_to_dlpack_managed_tensor", is_on_one_device, on_its_device(_Interchange.to_capsule))
        divert(_jaxlib, "dlpack_managed_tensor_to_buffer", takes, from_capsule)
        stream_of = "get_stream_for_external_ready_events"
        divert(_jaxlib.Device, stream_of, each.__contains__, lambda device: each[device].sharing.stream)
        if kind == CPU and not xla_bridge._backends:  # Braze is the first, and so the default
            dlpack._DL_DEVICE_TO_PLATFORM[dlpack.DLDeviceType(kind)] = PLATFORM
        if kind == CUDA:
            divert(array_class, "__cuda_array_interface__", is_on_one_device, on_its_device(_Interchange.to_interface))
            divert(_jaxlib, "cuda_array_interface_to_buffer", _wants(client), from_interface)


def _wants(client: Any) -> Callable[..., bool]:
    return lambda cai, gpu_backend, **_: gpu_backend is client
