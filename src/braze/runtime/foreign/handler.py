"""One use of an FFI handler in a loaded program: its frame, its state, and the stages of a call."""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from braze.errors import HandlerError
from braze.ir.capsules import address_in
from braze.ir.foreign import ForeignCall
from braze.native.records import record
from braze.runtime.foreign.api import Context, Memory, State, Task, api, errors, futures
from braze.runtime.foreign.entry import NEEDS_XLA, Invocation, entry
from braze.runtime.foreign.frame import FrameMemory, structure
from braze.runtime.foreign.registry import TYPES, find_handler

_STAGES = ("instantiate", "prepare", "initialize", "execute")
"""A handler's stages, by number. The first runs when the program is loaded, and the others at each call."""
_CAPTURABLE = 1
"""The trait that XLA calls "command buffer compatible"."""
_METADATA = 1

_Metadata: Any = record("Metadata", "struct_size version_size extension:pointer major:int minor:int traits:int state")
_MetadataRequest: Any = record("MetadataRequest", "struct_size kind:int next:pointer metadata:pointer")
_TypeInfo = structure("TypeInfo", "deleter:pointer")
_Enter = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_type_ids = itertools.count(1 << 40)
"""Far from those that XLA gives."""


def _numbered_types() -> dict[int, int | None]:
    """The deleter of each type, by its number. A type that no backend of XLA's has numbered gets one here."""
    deleters = {}
    for capsules in TYPES:
        number = ctypes.c_int64.from_address(address_in(capsules["type_id"]))
        number.value = number.value or next(_type_ids)
        info = capsules.get("type_info")
        deleters[number.value] = _TypeInfo.from_address(address_in(info)).deleter if info else None
    return deleters


def delete_states(states: Iterable[State]) -> None:
    for state in states:
        if deleter := _numbered_types().get(state.type_id):
            Task(deleter)(state.address)


class Handler:
    """An FFI handler, for one thread at a time. Its owner must see that `context.states` are deleted at its end."""

    def __init__(self, call: ForeignCall, platform: str, allocate: Callable[[int], Memory], ordinal: int = 0) -> None:
        registration = find_handler(call.target, platform)
        if registration.make_ready:
            registration.make_ready()
        _numbered_types()
        self._target, self._memory, self._enter = call.target, FrameMemory(call), _Enter(entry().address)
        self._functions = {stage: address_in(capsule) for stage, capsule in registration.stages.items()}
        self.context, frame = Context(allocate, ordinal), self._memory.frame
        frame.api, frame.context = api().address, self.context.number
        buffers = self._memory.buffers
        self.invocation = Invocation(None, ctypes.addressof(frame), ctypes.addressof(buffers), len(buffers))
        self._words = (ctypes.c_int64 * (1 + len(buffers)))(ctypes.addressof(self.invocation))

        metadata = self._metadata()
        self.context.minor_version = metadata.minor
        self.is_capturable = bool((metadata.traits | registration.traits) & _CAPTURABLE)
        self.early_stages = [stage for stage in ("prepare", "initialize") if stage in self._functions]
        if "instantiate" in self._functions:
            self._run_stage("instantiate")
        self._aim("execute")

    def _metadata(self) -> Any:
        """Asked this way, a handler describes itself and does nothing else."""
        metadata = _Metadata(ctypes.sizeof(_Metadata))
        request = _MetadataRequest(ctypes.sizeof(_MetadataRequest), _METADATA, None, ctypes.addressof(metadata))
        self._memory.frame.extension = ctypes.addressof(request)
        self._run_stage("execute")
        self._memory.frame.extension = None
        return metadata

    def _aim(self, stage: str) -> None:
        self.invocation.handler, self._memory.frame.stage = self._functions[stage], _STAGES.index(stage)

    def _run_stage(self, stage: str) -> None:
        self._aim(stage)
        self._enter(self._words, 0, 1)
        if self.invocation.unsettled:
            self.settle()

    def settle(self) -> None:
        """Wait for the future that the last stage returned, if any, and raise its error."""
        if self.invocation.error == NEEDS_XLA:
            raise HandlerError(f"The FFI handler {self._target} is built on XLA's internals, so only XLA can run it")
        error = errors.pop(self.invocation.error, None)
        if future := self._memory.frame.future:
            error = futures[future].result()
            del futures[future]
        if error:
            raise HandlerError(f"The FFI handler {self._target} failed: {error.message.decode(errors='replace')}")

    def run(self, addresses: Sequence[int], stream: int | None = None, early_stream: int | None = None) -> None:
        """The stages before "execute" need another stream than one that captures, which forbids much."""
        self._words[1:] = list(addresses)
        for stage in self.early_stages:
            if earlier := self.context.states.pop(_STAGES.index(stage), None):
                delete_states([earlier])
            self.context.stream = stream if early_stream is None else early_stream
            self._run_stage(stage)
        self.context.stream = stream
        self._run_stage("execute")
