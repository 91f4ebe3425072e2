"""`PJRT_LoadedExecutable_Execute`. In a steady state it enters Python only if the program has no shortcut."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from braze.errors import BrazeError
from braze.native.builder import NULL, Function, Value, constant, pointer
from braze.native.records import View, is_clear, is_set, record
from braze.pjrt.abi import ErrorCode, ExecuteOptions
from braze.pjrt.buffers import (
    Buffer,
    Buffers,
    device_address,
    dimensions,
    is_unusable,
    let_go,
    order_of,
    settle,
    type_of,
)
from braze.pjrt.devices import DeviceRecord, Devices
from braze.pjrt.errors import Error
from braze.pjrt.events import READY, Events, next_event
from braze.pjrt.executables import NO_ALIAS, Executables, Loaded, Parameter, Result, given_parameters
from braze.pjrt.memory import read_words
from braze.pjrt.table import Handler, Table
from braze.pjrt.transfers import Transfers
from braze.runtime.device import DECLINED
from braze.runtime.memory.free_lists import free_lists

Request = record("Request", "buffer:pointer source")
"""Asks Python for a block for `buffer`, filled from the device address `source` unless that is zero."""
_DONATED_TWICE = "An array that a call donates is also another of its arguments: pass a copy, such as `x.copy()`"


class Role(IntEnum):
    """What one call does with an argument."""

    READ = 0
    DELETED = 1
    """It is donated, but no result gets its block."""
    OVERWRITTEN = 2


class _Call:
    """Emits the steps of one call that concern all its devices."""

    def __init__(self, f: Function, arguments: View) -> None:
        self.f, self.arguments = f, arguments
        self.loaded = arguments.follow("subject", Loaded)
        self.error = f.variable(NULL)
        self.words = f.call("malloc", "ptr", f.mul(f.mul(self.loaded["call_words"], self.loaded["device_count"]), 8))

    @contextmanager
    def each_part(self) -> Iterator["_Part"]:
        with self.f.loop(0, self.loaded["device_count"]) as position:
            yield _Part(self, position)

    def launch(self, table: Table) -> None:
        f, loaded = self.f, self.loaded
        is_tracing = f.load("i8", pointer(ctypes.addressof(table.is_tracing)))
        status = f.variable(constant("i32", DECLINED))
        with f.when(is_clear(f, self.error.get())):
            with f.when(is_set(f, loaded["shortcut"])), f.when(is_clear(f, is_tracing)):
                status.set(f.call(loaded["shortcut"], "i32", loaded["shortcut_argument"], self.words))
            with f.when(is_set(f, status.get())):
                declined = f.compare("eq", status.get(), DECLINED)
                callable = f.select(declined, loaded["launch"], loaded["shortcut_failure"])
                argument = f.select(declined, self.words, f.cast("inttoptr", status.get(), "ptr"))
                self.error.set(f.call("enter_python", "ptr", callable, argument, constant("i32", 1)))

    def ran_nothing(self, refusal: Value) -> Value:
        """Whether the call failed with `refusal` or for lack of memory, so before it could overwrite an argument."""
        f, error = self.f, View(self.f, Error, self.error.get())
        untouched = f.variable(is_set(f, error.address))
        with f.when(untouched.get()):
            untouched.set(f.compare("eq", error["code"], ErrorCode.RESOURCE_EXHAUSTED))
        return f.binary("or", untouched.get(), f.compare("eq", error.address, refusal))


class _Part:
    """Emits the steps of a call on one of its devices."""

    def __init__(self, call: _Call, position: Value) -> None:
        f, arguments, loaded = call.f, call.arguments, call.loaded
        self.f, self.arguments, self.loaded, self.error, self.position = f, arguments, loaded, call.error, position
        self.parameter_count, self.result_count = loaded["parameter_count"], loaded["result_count"]
        self.inputs = f.load_word(arguments["argument_lists"], position, "ptr")
        self.outputs = f.load_word(arguments["output_lists"], position, "ptr")
        self.device = View(f, DeviceRecord, f.load_word(loaded["devices"], position, "ptr"))
        self.addresses = f.offset(call.words, f.mul(position, loaded["call_words"]), "i64")
        self.event = f.offset(self.addresses, f.add(loaded["first_result"], self.result_count), "i64")
        """A program with callbacks makes its own."""
        self.roles = f.offset(self.event, 1, "i64")

    def _result(self, index: Value) -> View:
        return self._item("results", Result, self.f.add(self.f.mul(self.position, self.result_count), index))

    def _item(self, array: str, layout: type[ctypes.Structure], index: Value) -> View:
        return View(self.f, layout, self.f.offset(self.loaded[array], self.f.mul(index, ctypes.sizeof(layout))))

    def _buffer(self, buffers: Value, index: Value) -> View:
        return View(self.f, Buffer, self.f.load_word(buffers, index, "ptr"))

    def _has_role(self, index: Value, role: Role) -> Value:
        return self.f.compare("eq", self.f.load_word(self.roles, index), role)

    @contextmanager
    def _each_input(self) -> Iterator[tuple[Value, View]]:
        with self.f.loop(0, self.parameter_count) as index:
            yield index, self._buffer(self.inputs, index)

    @contextmanager
    def _each_output(self) -> Iterator[tuple[Value, View, View]]:
        with self.f.loop(0, self.result_count) as index:
            yield index, self._result(index), self._buffer(self.outputs, index)

    def inputs_are_wrong(self) -> Value:
        f = self.f
        wrong = f.variable(f.compare("ne", self.arguments["argument_count"], self.parameter_count))
        with f.when(is_clear(f, wrong.get())), self._each_input() as (index, buffer):
            expected = self._item("parameters", Parameter, index).follow("prototype", Buffer)
            differences = [f.compare("ne", buffer[name], expected[name]) for name in ("element_type", "rank", "layout")]
            for fault in (is_unusable(buffer), f.compare("ne", buffer["device"], self.device.address), *differences):
                wrong.set(f.binary("or", wrong.get(), fault))
            with f.when(is_clear(f, wrong.get())), f.loop(0, buffer["rank"]) as axis:
                extents = (f.load_word(dimensions(view), axis) for view in (buffer, expected))
                wrong.set(f.binary("or", wrong.get(), f.compare("ne", *extents)))
        return wrong.get()

    def hold_inputs(self) -> None:
        f = self.f
        f.store(NULL, self.event)
        with self._each_input() as (index, buffer):
            buffer.increase("holds", 1)
            f.store_word(self.addresses, index, device_address(buffer))
            donated = is_set(f, self._item("parameters", Parameter, index)["donated"])
            f.store_word(self.roles, index, f.select(donated, constant("i64", Role.DELETED), Role.READ))
        options = self.arguments.follow("options", ExecuteOptions)
        with f.loop(0, options["non_donatable_count"]) as position:
            index = f.load_word(options["non_donatable"], position)
            with f.when(f.compare("ult", index, self.parameter_count)):
                f.store_word(self.roles, index, constant("i64", Role.READ))

    def refuse_second_uses(self, refusal: Value) -> None:
        """JAX does not allow an array that a call donates to be another of its arguments too."""
        f = self.f
        with self._each_input() as (index, buffer):
            is_suspect = f.binary("and", self._has_role(index, Role.DELETED), f.compare("ne", buffer["holds"], 1))
            with f.when(is_suspect), self._each_input() as (other_index, other):
                is_same = f.compare("eq", other.address, buffer.address)
                with f.when(is_same), f.when(f.compare("ne", other_index, index)):
                    self.error.set(refusal)

    def create_outputs(self) -> None:
        """Give each result a record and, if it can have one, a donated block or a block that it had before."""
        f = self.f
        with f.loop(0, self.result_count) as index:
            result = self._result(index)
            output = View(f, Buffer, f.call("malloc", "ptr", result["prototype_size"]))
            f.call("memcpy", "ptr", output.address, result["prototype"], result["prototype_size"])
            f.store_word(self.outputs, index, output.address)
            alias = result["alias"]
            with f.when(f.compare("ne", alias, NO_ALIAS)), f.when(self._has_role(alias, Role.DELETED)):
                donor = self._buffer(self.inputs, alias)
                # Any other hold is a use in another thread, or an external reference.
                with f.when(f.compare("eq", donor["holds"], 1)), f.when(is_clear(f, donor["borrowed"])):
                    f.store_word(self.roles, alias, constant("i64", Role.OVERWRITTEN))
                    donor["donating"], output["block"] = True, donor["block"]
            with f.when(f.compare("eq", alias, NO_ALIAS)):
                for remembered in ("recent", "earlier"):
                    wanted = result[remembered]
                    with f.when(f.binary("and", is_clear(f, output["block"]), is_set(f, wanted))):
                        output["block"] = self._take(result, wanted)

    def _take(self, result: View, wanted: Value) -> Value:
        return self.f.call(pointer(free_lists().addresses["take"]), "ptr", result["size_class"], wanted)

    def allocate_the_rest(self, table: Table, provide: Handler) -> None:
        """This is a pass of its own, so that one result's miss does not cost the next one its remembered block."""
        f = self.f
        request = View(f, Request, f.stack(f"[{ctypes.sizeof(Request)} x i8]"))
        with self._each_output() as (index, result, output), f.when(is_clear(f, self.error.get())):
            alias = result["alias"]
            aliased = f.compare("ne", alias, NO_ALIAS)
            with f.when(is_clear(f, f.binary("or", aliased, is_set(f, output["block"])))):
                output["block"] = self._take(result, NULL)
            with f.when(is_clear(f, output["block"])):
                request["buffer"], request["source"] = output.address, 0
                with f.when(aliased):
                    request["source"] = f.load_word(self.addresses, alias)
                self.error.set(table.call_python(request, provide))
            with f.when(is_clear(f, self.error.get())):
                address = device_address(output)
                f.store_word(self.addresses, f.add(self.loaded["first_result"], index), address)
                with f.when(aliased):
                    f.store_word(self.addresses, alias, address)
                with f.when(f.compare("ne", output["block"], result["recent"])):
                    result["earlier"], result["recent"] = result["recent"], output["block"]

    def make_event(self) -> Value:
        f = self.f
        with f.when(is_clear(f, f.load("ptr", self.event))):
            first = f.add(f.mul(f.cast("sext", self.device["index"], "i64"), 2), READY)
            f.store(next_event(f, f.cast("inttoptr", first, "ptr")), self.event)
        return f.load("ptr", self.event)

    def finish_outputs(self, event: Value, ran_nothing: Value, keep_records: Value) -> None:
        f = self.f
        with self._each_output() as (_, result, output):
            output["ready"] = event
            with f.when(is_set(f, self.error.get())):
                alias = result["alias"]
                with (
                    f.when(f.binary("and", ran_nothing, f.compare("ne", alias, NO_ALIAS))),
                    f.when(self._has_role(alias, Role.OVERWRITTEN)),
                ):
                    output["block"] = NULL  # it stays with the argument
                output["deleted"], output["destroyed"] = True, f.select(keep_records, constant("i8", 0), 1)
                settle(output)

    def release_inputs(self, ran_nothing: Value) -> None:
        f = self.f
        with self._each_input() as (index, buffer):
            with f.when(is_clear(f, f.binary("or", ran_nothing, self._has_role(index, Role.READ)))):
                buffer["deleted"] = True
                with f.when(self._has_role(index, Role.OVERWRITTEN)):
                    buffer["block"] = NULL
            buffer["donating"] = False
            let_go(buffer)


class Execution:
    def __init__(
        self,
        table: Table,
        devices: Devices,
        buffers: Buffers,
        transfers: Transfers,
        executables: Executables,
        events: Events,
    ) -> None:
        self._devices, self._transfers, self._executables = devices, transfers, executables
        donated_twice = table.error(ErrorCode.INVALID_ARGUMENT, _DONATED_TWICE)
        with table.define("LoadedExecutable_Execute") as (f, arguments):
            with f.when(
                f.compare("ne", arguments["device_count"], arguments.follow("subject", Loaded)["device_count"])
            ):
                f.ret(table.error(ErrorCode.INVALID_ARGUMENT, "A program needs arguments for each of its devices"))
            with f.loop(0, arguments["device_count"]) as position, f.loop(0, arguments["argument_count"]) as index:
                inputs = f.load_word(arguments["argument_lists"], position, "ptr")
                events.require_sound(View(f, Buffer, f.load_word(inputs, index, "ptr")))
            call, wrong = _Call(f, arguments), f.variable(constant("i1", 0))
            with buffers.locked(f):
                with call.each_part() as part:
                    wrong.set(f.binary("or", part.inputs_are_wrong(), wrong.get()))
                with f.when(is_clear(f, wrong.get())), call.each_part() as part:
                    part.hold_inputs()
                    part.refuse_second_uses(donated_twice)
                    part.create_outputs()
            with f.when(wrong.get()):
                f.call("free", "void", call.words)
                f.ret(table.call_python(arguments, self._explain))
            with call.each_part() as part:
                part.allocate_the_rest(table, self._provide)
            call.launch(table)

            # An interrupted call reports success, with deleted results that the caller never gets to see:
            # an error would reach the program in place of the KeyboardInterrupt that is about to be raised.
            interrupted = f.compare("eq", call.error.get(), table.interrupted)
            ran_nothing = call.ran_nothing(donated_twice)
            with call.each_part() as part:
                event = part.make_event()
                with buffers.locked(f):
                    part.finish_outputs(event, ran_nothing, keep_records=interrupted)
                    part.release_inputs(ran_nothing)
                # jaxlib subscribes to this event on every call, but waits for it only on behalf of effects.
                with f.when(is_set(f, arguments["events"])):
                    has_effects = is_set(f, call.loaded["has_effects"])
                    f.store_word(arguments["events"], part.position, f.select(has_effects, event, pointer(READY)))
            f.call("free", "void", call.words)
            f.ret(f.select(interrupted, NULL, call.error.get()))

    def _provide(self, request: Any) -> None:
        buffer = Buffer.from_address(request.buffer)
        destination = self._transfers.provide_block(buffer)
        if request.source and buffer.size:
            self._devices[buffer.device].device.copy(destination, request.source, buffer.size)

    def _explain(self, arguments: Any) -> None:
        """Raise the reason why generated code has refused these arguments."""
        executable = self._executables[arguments.subject]
        name, expected = executable.name, given_parameters(executable)
        if arguments.argument_count != len(expected):
            raise BrazeError(f"{name} takes {len(expected)} arguments, but got {arguments.argument_count}")
        devices = read_words(Loaded.from_address(arguments.subject).devices, arguments.device_count)
        for device, inputs in zip(devices, read_words(arguments.argument_lists, len(devices))):
            for index, buffer in enumerate(map(Buffer.from_address, read_words(inputs, len(expected)))):
                if buffer.deleted:
                    raise BrazeError(f"Buffer has been deleted or donated: argument {index} of {name}")
                if type_of(buffer) != expected[index]:
                    raise BrazeError(f"Argument {index} of {name} must be {expected[index]}, but is {type_of(buffer)}")
                if order_of(buffer) != (order := dict(executable.layouts).get(index, tuple(range(buffer.rank)))):
                    found = f"major_to_minor={order}, but has {order_of(buffer)}"
                    raise BrazeError(f"Argument {index} of {name} must have the layout {found}")
                if buffer.device != device:
                    raise BrazeError(f"Argument {index} of {name} is on another device than the program")
        raise BrazeError(f"An argument of {name} is being donated by another thread")
