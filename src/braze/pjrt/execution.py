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
from braze.pjrt.buffers import Buffer, Buffers, device_address, dimensions, is_unusable, let_go, settle, type_of
from braze.pjrt.errors import Error
from braze.pjrt.events import READY, Events, next_event
from braze.pjrt.executables import NO_ALIAS, Executables, Loaded, Parameter, Result
from braze.pjrt.memory import read_words
from braze.pjrt.table import Handler, Table
from braze.pjrt.transfers import Transfers
from braze.runtime.device import DECLINED, Device
from braze.runtime.memory.free_lists import free_lists

Request = record("Request", "buffer:pointer source")
"""Asks Python for a block for `buffer`, filled from the device address `source` unless that is zero."""


class Role(IntEnum):
    """What one call does with an argument."""

    READ = 0
    DELETED = 1
    """It is donated, but no result gets its block."""
    OVERWRITTEN = 2


class _Call:
    """Emits the steps of one call."""

    def __init__(self, f: Function, arguments: View) -> None:
        self.f, self.arguments = f, arguments
        self.loaded = arguments.follow("subject", Loaded)
        self.parameter_count, self.result_count = self.loaded["parameter_count"], self.loaded["result_count"]
        self.inputs = f.load("ptr", arguments["argument_lists"])
        self.outputs = f.load("ptr", arguments["output_lists"])
        self.error = f.variable(NULL)
        # One allocation holds a word for each address, one for an event, and one for each argument's role.
        address_count = f.add(self.parameter_count, self.result_count)
        self.addresses = f.call("malloc", "ptr", f.mul(f.add(f.add(address_count, 1), self.parameter_count), 8))
        self.event = f.offset(self.addresses, address_count, "i64")
        """A program with callbacks makes its own."""
        self.roles = f.offset(self.event, 1, "i64")
        f.store(NULL, self.event)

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
            yield index, self._item("results", Result, index), self._buffer(self.outputs, index)

    def inputs_are_wrong(self) -> Value:
        f = self.f
        wrong = f.variable(f.compare("ne", self.arguments["argument_count"], self.parameter_count))
        with f.when(is_clear(f, wrong.get())), self._each_input() as (index, buffer):
            expected = self._item("parameters", Parameter, index).follow("prototype", Buffer)
            differences = [f.compare("ne", buffer[field], expected[field]) for field in ("element_type", "rank")]
            for fault in (is_unusable(buffer), *differences):
                wrong.set(f.binary("or", wrong.get(), fault))
            with f.when(is_clear(f, wrong.get())), f.loop(0, buffer["rank"]) as axis:
                extents = (f.load_word(dimensions(view), axis) for view in (buffer, expected))
                wrong.set(f.binary("or", wrong.get(), f.compare("ne", *extents)))
        return wrong.get()

    def hold_inputs(self) -> None:
        f = self.f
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

    def create_outputs(self) -> None:
        """Give each result a record and, if it can have one, a donated block or a block that it had before."""
        f = self.f
        with f.loop(0, self.result_count) as index:
            result = self._item("results", Result, index)
            output = View(f, Buffer, f.call("malloc", "ptr", result["prototype_size"]))
            f.call("memcpy", "ptr", output.address, result["prototype"], result["prototype_size"])
            f.store_word(self.outputs, index, output.address)
            alias = result["alias"]
            with f.when(f.compare("ne", alias, NO_ALIAS)), f.when(self._has_role(alias, Role.DELETED)):
                donor = self._buffer(self.inputs, alias)
                # Any other hold is a second use in this call, a use in another thread, or an external reference.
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
                f.store_word(self.addresses, f.add(self.parameter_count, index), address)
                with f.when(aliased):
                    f.store_word(self.addresses, alias, address)
                with f.when(f.compare("ne", output["block"], result["recent"])):
                    result["earlier"], result["recent"] = result["recent"], output["block"]

    def launch(self, table: Table) -> None:
        f, loaded = self.f, self.loaded
        is_tracing = f.load("i8", pointer(ctypes.addressof(table.is_tracing)))
        status = f.variable(constant("i32", DECLINED))
        with f.when(is_clear(f, self.error.get())):
            with f.when(is_set(f, loaded["shortcut"])), f.when(is_clear(f, is_tracing)):
                status.set(f.call(loaded["shortcut"], "i32", loaded["shortcut_argument"], self.addresses))
            with f.when(is_set(f, status.get())):
                declined = f.compare("eq", status.get(), DECLINED)
                callable = f.select(declined, loaded["launch"], loaded["shortcut_failure"])
                argument = f.select(declined, self.addresses, f.cast("inttoptr", status.get(), "ptr"))
                self.error.set(f.call("enter_python", "ptr", callable, argument, constant("i32", 1)))

    def ran_nothing(self) -> Value:
        """Whether the call failed for lack of memory, which is before it can have overwritten an argument."""
        f, error = self.f, View(self.f, Error, self.error.get())
        untouched = f.variable(is_set(f, error.address))
        with f.when(untouched.get()):
            untouched.set(f.compare("eq", error["code"], ErrorCode.RESOURCE_EXHAUSTED))
        return untouched.get()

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
        device: Device,
        buffers: Buffers,
        transfers: Transfers,
        executables: Executables,
        events: Events,
    ) -> None:
        self._device, self._transfers, self._executables = device, transfers, executables
        with table.define("LoadedExecutable_Execute") as (f, arguments):
            with f.when(f.compare("ne", arguments["device_count"], 1)):
                f.ret(table.error(ErrorCode.INVALID_ARGUMENT, "Braze runs a program on exactly one device"))
            with f.loop(0, arguments["argument_count"]) as index:
                inputs = f.load("ptr", arguments["argument_lists"])
                events.require_sound(View(f, Buffer, f.load_word(inputs, index, "ptr")))
            call = _Call(f, arguments)
            with buffers.locked(f):
                wrong = call.inputs_are_wrong()
                with f.when(is_clear(f, wrong)):
                    call.hold_inputs()
                    call.create_outputs()
            with f.when(wrong):
                f.call("free", "void", call.addresses)
                f.ret(table.call_python(arguments, self._explain))
            call.allocate_the_rest(table, self._provide)
            call.launch(table)

            # An interrupted call reports success, with deleted results that the caller never gets to see:
            # an error would reach the program in place of the KeyboardInterrupt that is about to be raised.
            interrupted = f.compare("eq", call.error.get(), table.interrupted)
            with f.when(is_clear(f, f.load("ptr", call.event))):
                f.store(next_event(f), call.event)
            event, ran_nothing = f.load("ptr", call.event), call.ran_nothing()
            with buffers.locked(f):
                call.finish_outputs(event, ran_nothing, keep_records=interrupted)
                call.release_inputs(ran_nothing)
            f.call("free", "void", call.addresses)

            # jaxlib subscribes to this event on every call, but waits for it only on behalf of effects.
            with f.when(is_set(f, arguments["events"])):
                has_effects = is_set(f, call.loaded["has_effects"])
                f.store(f.select(has_effects, event, pointer(READY)), arguments["events"])
            f.ret(f.select(interrupted, NULL, call.error.get()))

    def _provide(self, request: Any) -> None:
        buffer = Buffer.from_address(request.buffer)
        destination = self._transfers.provide_block(buffer)
        if request.source and buffer.size:
            self._device.copy(destination, request.source, buffer.size)

    def _explain(self, arguments: Any) -> None:
        """Raise the reason why generated code has refused these arguments."""
        executable = self._executables[arguments.subject]
        name, expected = executable.name, executable.parameters
        if arguments.argument_count != len(expected):
            raise BrazeError(f"{name} takes {len(expected)} arguments, but got {arguments.argument_count}")
        (inputs,) = read_words(arguments.argument_lists, 1)
        for index, buffer in enumerate(map(Buffer.from_address, read_words(inputs, len(expected)))):
            if buffer.deleted:
                raise BrazeError(f"Buffer has been deleted or donated: argument {index} of {name}")
            if type_of(buffer) != expected[index]:
                raise BrazeError(f"Argument {index} of {name} must be {expected[index]}, but is {type_of(buffer)}")
        raise BrazeError(f"An argument of {name} is being donated by another thread")
