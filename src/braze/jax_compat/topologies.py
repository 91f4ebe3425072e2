"""`jax.experimental.topologies`: devices that are only described, to compile for without having them.

They belong to a client of their own, to which they are devices of other processes. So whatever JAX can do with a
program that only other processes run, such as analysing or serialising it, it can do with one for a topology.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from braze.errors import BrazeError
from braze.jax_compat import divert, private_names
from braze.jax_compat.plugin import PLATFORM, is_braze, load_plugin
from braze.runtime.cache.store import digest

with private_names():
    from jax._src import xla_bridge
    from jaxlib import _jax, xla_client

MakePlugin = Callable[[str, int, int], int]
"""Takes the name of a target, a count of hosts and one of devices on each. Gives the address of a `PJRT_Api`."""

_clients: dict["Topology", Any] = {}
_making = threading.Lock()


@dataclass(frozen=True)
class Topology:
    """Stands in for jaxlib's `DeviceTopology`."""

    target_config: str
    hosts: int
    devices_per_host: int
    make_plugin: MakePlugin

    @property
    def platform_version(self) -> str:
        return self._make_compile_only_devices()[0].client.platform_version

    def fingerprint(self) -> int:
        return int(digest(f"{self.target_config} {self.hosts} {self.devices_per_host}")[:16], 16)

    def _make_compile_only_devices(self) -> list[Any]:
        jax.devices(PLATFORM)  # which says what to do if Braze was not asked for
        with _making:
            if self not in _clients:
                name = f"{PLATFORM}_topology{len(_clients)}"
                load_plugin(name, self.make_plugin(self.target_config, self.hosts, self.devices_per_host))
                xla_client.initialize_pjrt_plugin(name)
                _clients[self] = xla_client.make_c_api_client(name)
        return _clients[self].devices()[: self.hosts * self.devices_per_host]


def describe(make_plugin: MakePlugin, name: str = "", *, target_config: str = "", topology: str = "1x1x1") -> Topology:
    """As for XLA, `topology` is slices, by hosts in a slice, by devices on a host. JAX holds a lock meanwhile."""
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", topology):
        raise BrazeError(f"A topology is slices x hosts x devices, such as '1x2x8', not {topology!r}")
    slices, hosts, devices = map(int, topology.split("x"))
    return Topology(target_config or name, slices * hosts, devices, make_plugin)


def register_topologies(client: Any, target: str, make_plugin: MakePlugin) -> None:
    """`client` has the real devices, whose target has this name."""

    def topology_of(devices: Any) -> Topology:
        hosts = len({device.process_index for device in devices})
        real = Topology(target, hosts, len(devices) // hosts, make_plugin)
        return next((topology for topology, other in _clients.items() if other is devices[0].client), real)

    with private_names():
        if xla_bridge._backends.get("cuda") is client:
            xla_bridge._topology_factories["cuda"] = xla_bridge._topology_factories[PLATFORM]
        divert(xla_client, "get_topology_for_devices", lambda given: given and is_braze(given[0].client), topology_of)
        divert(_jax.Client, "runtime_type", lambda each: each in _clients.values(), lambda _: "compile_only_runtime")
