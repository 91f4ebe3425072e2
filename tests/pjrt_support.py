"""Ways for a test to reach the plugin, in a process whose JAX has only the CPU backend."""

import os
import subprocess
import sys
import textwrap
import threading
from functools import cache

import jax

from braze.compiler import compile_source
from braze.devices import open_device
from braze.jax_compat.plugin import create_client, load_plugin
from braze.pjrt.plugin import Plugin, installed_plugin
from braze.runtime.device import Device, Fence, Program


@cache
def braze_device():
    """A JAX device of the real plugin. Work goes there by way of arrays that are committed to it."""
    jax.devices()  # runs the entry point, which makes the platform known
    installed_plugin()
    return create_client().devices()[0]


def put(value):
    return jax.device_put(value, braze_device())


@cache
def jax_device(device):
    """A JAX device for any of Braze's. Unless it is the default one, it gets a plugin of its own."""
    default = braze_device()  # also tells JAX what the platform can do
    if device is installed_plugin().devices[0]:
        return default
    name = type(device).__name__.lower()
    load_plugin(name, Plugin([device], lambda source, target, _: compile_source(source, target)).api)
    return create_client(name).devices()[0]


class ScriptedDevice(Device):
    """The host device, with fences that a test can hold back or fail, and launches that it can intercept."""

    def __init__(self):
        self.host = open_device("host")
        self.target, self.description, self.pool = self.host.target, "scripted", self.host.pool
        self.host_pool, self.gate = self.host.host_pool, threading.Event()
        self.reset()
        self.jax_device = jax_device(self)

    def reset(self):
        self.gate.set()
        self.fences, self.failure, self.before_launch, self.shortcut = 0, None, lambda: None, None

    def put(self, value):
        return jax.device_put(value, self.jax_device)

    def load(self, executable):
        return _ScriptedProgram(self, self.host.load(executable))

    def upload(self, *arguments):
        self.host.upload(*arguments)

    def download(self, *arguments):
        _ScriptedFence(self, self.host.fence()).wait()
        self.host.download(*arguments)

    def copy(self, *arguments):
        self.host.copy(*arguments)

    def fence(self):
        self.fences += 1
        return _ScriptedFence(self, self.host.fence())


class _ScriptedProgram(Program):
    def __init__(self, device, program):
        self.device, self.program, self.executable = device, program, program.executable
        self.shortcut = device.shortcut

    def launch(self, addresses, host=None, peers=None):
        self.device.before_launch()
        self.program.launch(addresses)


class _ScriptedFence(Fence):
    def __init__(self, device, fence):
        self.device, self.fence = device, fence

    def reached(self):
        return self.device.gate.is_set() and self.fence.reached()

    def wait(self):
        self.device.gate.wait()
        self.fence.wait()
        if self.device.failure:
            raise self.device.failure


scripted_device = cache(ScriptedDevice)


def run_script(script, **environment):
    """Run a program on `JAX_PLATFORMS=braze` in a new process. A variable that is None is unset."""
    variables = os.environ | {"JAX_PLATFORMS": "braze"} | environment
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(script)]
    variables = {name: value for name, value in variables.items() if value is not None}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120, check=False)


def output_of(script, **environment):
    """The lines that a program prints. It must succeed, and write no errors."""
    process = run_script(script, **environment)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()
