"""Pays the costs of first use in the background, while the GPU's driver starts and the program sets itself up."""

import atexit
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from braze.compiler.keys import target_key
from braze.compiler.options import Options
from braze.devices import default_device_name, open_devices
from braze.runtime.cache.keys import build_key
from braze.runtime.cache.store import Store
from braze.runtime.device import Device
from braze.runtime.process.service_threads import ended_by_ctrl_c, if_threads_start
from braze.runtime.target import Target

_COMPILER = ("compiler.pipeline", "compiler.graph_passes", "plan.kernels.persistent", "codegen.stages.tiled")
"""The pipeline, and the parts that it imports only when a program needs them."""
_SAMPLE = """
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = stablehlo.power %x, %x : tensor<64xf32>
  %s = stablehlo.sine %y : tensor<64xf32>
  %c = stablehlo.cosine %s : tensor<64xf32>
  return %c : tensor<64xf32>
}"""
"""It needs MLIR, each layer of the compiler, LLVM's back end, `ptxas` and the commonest of libdevice."""


def _in_background(work: Callable[[], object]) -> None:
    """Runs `work` on a thread. The exit could end a daemon inside LLVM. Whoever needs the work meets its failures."""

    def quietly() -> None:
        with suppress(Exception):
            work()

    with if_threads_start():
        threading.Thread(target=quietly, name="braze-warm-up", daemon=False).start()


@atexit.register
def _remember_ctrl_c() -> None:
    """After an uncaught Ctrl-C, Python ends by SIGINT, so that a shell script which runs it stops too.

    Older releases forget that if any thread then executes a string, as importing a dataclass in the background does.
    The last string to be executed decides.
    """
    if ended_by_ctrl_c() and not hasattr(sys, "ps1"):  # at a prompt, the session went on after it
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _expects_misses() -> bool:
    """Whether this build has yet to use the cache. Afterwards a process may well need no new kernel."""
    store = Store.from_environment()
    if store.read(build_key(), "build") is not None:
        return False
    store.write(build_key(), "build", b"")
    return True


def _compile_sample(target: Target) -> None:
    from braze.compiler.pipeline import compile_source

    compile_source(_SAMPLE, target, Options())


def open_warm_devices(count: int | None = None, ordinals: Sequence[int] | None = None) -> list[Device]:
    """Opens devices and warms the compiler up. A GPU starts slowly, without the GIL, which hides most of the rest."""
    is_gpu = default_device_name() == "cuda"
    compiles = _expects_misses() and is_gpu
    if is_gpu:
        _in_background(lambda: [importlib.import_module(f"braze.{name}") for name in _COMPILER])
    devices = open_devices(count, ordinals)
    device = devices[0]
    if is_gpu:
        _in_background(device.warm_up)
    if compiles:
        _in_background(lambda: _compile_sample(device.target))
    target_key(device.target)
    return devices
