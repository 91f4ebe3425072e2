"""Writes LLVM IR as text, which is ten times quicker than building llvmlite's objects.

Types are LLVM's own spellings ("i32", "<4 x float>", "ptr"). A Python number given as an operand
becomes a constant of the other operand's type. Control flow is structured, and mutable state lives
in `Variable`s, which LLVM promotes to registers.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from braze.errors import InvalidProgramError

_FLOATS: dict[str, type] = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}


class Value(NamedTuple):
    type: str
    ref: str

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


_value: Callable[[tuple[str, str]], Value] = partial(tuple.__new__, Value)
"""A named tuple's own constructor is written in Python, and takes twice as long."""

Operand = Value | int | float
VOID = Value("void", "")
NULL = Value("ptr", "null")


def vector(element: str, count: int) -> str:
    """The type of `count` elements; one element is a scalar."""
    return element if count == 1 else f"<{count} x {element}>"


@cache
def vector_width(type: str) -> int:
    return int(type[1 : type.index(" ")]) if type[0] == "<" else 1


@cache
def element_type(type: str) -> str:
    return type[type.index("x") + 2 : -1] if type[0] == "<" else type


@cache
def mangled(type: str) -> str:
    """The suffix that names `type` in an overloaded intrinsic."""
    scalar = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}.get(
        element_type(type), element_type(type)
    )
    return f"v{vector_width(type)}{scalar}" if type[0] == "<" else scalar


def constant(type: str, number: int | float) -> Value:
    """`number` in every vector element. A float type rounds it, and an integer type takes only a whole one."""
    return _constant(type, number) if number else _constant(type, number, str(number))  # since 0.0 == -0.0


@lru_cache(1 << 12)
def _constant(type: str, number: int | float, spelling: str = "") -> Value:
    scalar = element_type(type)
    if scalar in _FLOATS:
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", float(_FLOATS[scalar](float(number)))).hex().upper()
    elif number % 1:
        raise InvalidProgramError(f"{number} is not a whole number, so it cannot be an {type}")
    else:
        text = str(int(number))
    return Value(type, text if scalar == type else f"splat ({scalar} {text})")


def pointer(address: int) -> Value:
    """A fixed address in this process."""
    return Value("ptr", f"inttoptr (i64 {address} to ptr)")


def _unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    if isinstance(left, Value):
        return left, right if isinstance(right, Value) else constant(left.type, right)
    assert isinstance(right, Value), "one operand must have a type"
    return constant(right.type, left), right


@dataclass(frozen=True)
class Variable:
    function: Function
    type: str
    slot: Value

    def get(self) -> Value:
        return self.function.load(self.type, self.slot)

    def set(self, value: Operand) -> None:
        typed = value if isinstance(value, Value) else constant(self.type, value)
        if typed.type != self.type:  # LLVM would store it all the same
            raise InvalidProgramError(f"A variable of type {self.type} cannot be set to a value of type {typed.type}")
        self.function.store(typed, self.slot)


class Snippet(NamedTuple):
    """Straight-line code as a format string, which takes its operands and then the numbers of its own values."""

    text: str
    """The instructions, and on a last line the result."""
    values: int
    type: str
    declarations: dict[str, str]


class Function:
    """One function under construction. A void function need not end with `ret`."""

    def __init__(self, module: Module, name: str, result: str, parameters: Sequence[str], prefix: str, suffix: str):
        self.module, self.name, self.result = module, name, result
        # A parameter is its type, then any attributes: "ptr addrspace(1) noalias align 16".
        types = [" ".join(text.split()[:2]) if "addrspace" in text else _leading_type(text) for text in parameters]
        self.parameters = [Value(type, f"%p{index}") for index, type in enumerate(types)]
        signature = ", ".join(f"{text} %p{index}" for index, text in enumerate(parameters))
        self._header = f'define {prefix} {result} @"{name}"({signature}) {suffix} {{'
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        end = "ret void" if self.result == "void" else "unreachable"
        return "\n".join([self._header, *self._slots, *self._lines, end, "}"])

    def emit(self, type: str, text: str) -> Value:
        """Append any instruction that yields `type`."""
        if type == "void":
            self._lines.append(text)
            return VOID
        self._count += 1
        ref = f"%v{self._count}"
        self._lines.append(f"{ref} = {text}")
        return _value((type, ref))

    def record(self, build: Callable[..., Value], types: Sequence[str]) -> Snippet | None:
        """What `build` emits, given a function like this and operands of `types`. None unless that is straight-line."""
        draft = type(self)(Module(), "", "void", types, "", "")
        result = build(draft, draft.parameters)
        if draft._slots or draft.module.functions or any(line.endswith(":") for line in draft._lines):
            return None
        text = "\n".join([*draft._lines, result.ref]).replace("{", "{{").replace("}", "}}")
        text = re.sub(r"%v(\d+)", lambda own: f"%v{{{len(types) + int(own[1]) - 1}}}", text)
        return Snippet(re.sub(r"%p(\d+)", r"{\1}", text), draft._count, result.type, draft.module.declarations)

    def paste(self, snippet: Snippet, operands: Sequence[str]) -> Value:
        """Appends what was recorded, for operands with these references."""
        text, values, type, declarations = snippet
        first = self._count + 1
        self._count += values
        lines, _, result = text.format(*operands, *range(first, first + values)).rpartition("\n")
        if lines:
            self._lines.append(lines)
        for name in declarations:
            self.module.declarations.setdefault(name, declarations[name])
        return _value((type, result))

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        left, right = _unify(left, right)
        return self.emit(left.type, f"{opcode} {left.type} {left.ref}, {right.ref}")

    def add(self, left: Operand, right: Operand) -> Value:
        return self._arithmetic("add", left, right)

    def sub(self, left: Operand, right: Operand) -> Value:
        return self._arithmetic("sub", left, right)

    def mul(self, left: Operand, right: Operand) -> Value:
        return self._arithmetic("mul", left, right)

    def _arithmetic(self, opcode: str, left: Operand, right: Operand) -> Value:
        left, right = _unify(left, right)
        return self.binary(opcode if element_type(left.type)[0] == "i" else "f" + opcode, left, right)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        """`icmp` for integers and pointers, `fcmp` for floats."""
        left, right = _unify(left, right)
        opcode = "icmp" if element_type(left.type)[0] in "ip" else "fcmp"
        return self.emit(vector("i1", vector_width(left.type)), f"{opcode} {predicate} {left}, {right.ref}")

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        if_true, if_false = _unify(if_true, if_false)
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def cast(self, opcode: str, value: Value, scalar: str) -> Value:
        """Convert each vector element to `scalar`; nothing is emitted if it has that type already."""
        type = vector(scalar, vector_width(value.type))
        return value if type == value.type else self.emit(type, f"{opcode} {value} to {type}")

    def extract(self, value: Value, element: int) -> Value:
        """One element of a vector; a scalar stands for all elements."""
        if vector_width(value.type) == 1:
            return value
        return self.emit(element_type(value.type), f"extractelement {value.type} {value.ref}, i32 {element}")

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        type, packed = vector(scalars[0].type, len(scalars)), "poison"
        for element, (scalar, ref) in enumerate(scalars):
            packed = self.emit(type, f"insertelement {type} {packed}, {scalar} {ref}, i32 {element}").ref
        return _value((type, packed))

    def splat(self, value: Value, count: int) -> Value:
        """`value` as `count` vector elements, unless it has them already."""
        if vector_width(value.type) == count:
            return value
        type = vector(value.type, count)
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{count} x i32> zeroinitializer")

    def shuffle(self, first: Value, second: Value, chosen: Sequence[int]) -> Value:
        """Elements of two vectors of one type; those of the second are numbered after those of the first."""
        numbers = f"<{len(chosen)} x i32> <{', '.join(f'i32 {element}' for element in chosen)}>"
        return self.emit(vector(element_type(first.type), len(chosen)), f"shufflevector {first}, {second}, {numbers}")

    def offset(self, base: Value, index: Value | int, stride: str = "i8") -> Value:
        """The address `index` elements of type `stride` past `base`."""
        type, ref = index if isinstance(index, Value) else ("i64", int(index))
        return self.emit(base.type, f"getelementptr {stride}, {base.type} {base.ref}, {type} {ref}")

    def load(self, type: str, address: Value, align: int = 0) -> Value:
        return self.emit(type, f"load {type}, {address.type} {address.ref}" + (f", align {align}" if align else ""))

    def store(self, value: Value, address: Value, align: int = 0) -> None:
        store = f"store {value.type} {value.ref}, {address.type} {address.ref}"
        self._lines.append(f"{store}, align {align}" if align else store)

    def masked_load(self, address: Value, mask: Value, otherwise: Value) -> Value:
        name = f"llvm.masked.load.{mangled(otherwise.type)}.p0"
        return self.call(name, otherwise.type, address, constant("i32", 1), mask, otherwise)

    def masked_store(self, value: Value, address: Value, mask: Value) -> None:
        if element_type(value.type)[0] == "i":
            # If LLVM 22 finds that a mask has one element, it stores a truncated integer there at its former width.
            one = self.emit("i32", 'call i32 asm "", "=r,0"(i32 1) nounwind willreturn memory(none)')
            mask = self.binary("and", mask, self.splat(self.compare("ne", one, 0), vector_width(mask.type)))
        self.call(f"llvm.masked.store.{mangled(value.type)}.p0", "void", value, address, constant("i32", 1), mask)

    def load_word(self, base: Value, index: Value | int, type: str = "i64") -> Value:
        """Read the start of the `index`th 8-byte word at `base`."""
        return self.load(type, self.offset(base, index, "i64"))

    def store_word(self, base: Value, index: Value | int, value: Value | int) -> None:
        self.store(value if isinstance(value, Value) else constant("i64", value), self.offset(base, index, "i64"))

    def call(self, callee: str | Value, result: str, *arguments: Value) -> Value:
        """Call a function pointer, or a function by name, which is declared if the module lacks it."""
        if isinstance(callee, str) and callee not in self.module.declarations:
            self.module.declare(callee, result, [argument.type for argument in arguments])
        target = f'@"{callee}"' if isinstance(callee, str) else callee.ref
        return self.emit(result, f"call {result} {target}({', '.join(map(' '.join, arguments))})")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call an LLVM intrinsic that is overloaded on, and returns, its first argument's type."""
        return self.call(f"llvm.{name}.{mangled(arguments[0].type)}", arguments[0].type, *arguments)

    def stack(self, type: str, align: int = 16) -> Value:
        """The address of uninitialised stack space."""
        slot = Value("ptr", f"%s{len(self._slots)}")
        self._slots.append(f"{slot.ref} = alloca {type}, align {align}")
        return slot

    def variable(self, initial: Value) -> Variable:
        variable = Variable(
            self, initial.type, self.stack(initial.type, align=128 if vector_width(initial.type) > 1 else 8)
        )
        variable.set(initial)
        return variable

    def ret(self, value: Value = VOID) -> None:
        self._lines += [f"ret {value}", f"{self._label()}:"]

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self._label(), self._label()
        self._lines += [f"br {condition}, label %{then}, label %{done}", f"{then}:"]
        yield
        self._lines += [f"br label %{done}", f"{done}:"]

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, done = self._label(), self._label(), self._label()
        self._lines += [f"br label %{head}", f"{head}:"]
        test = condition()
        self._lines += [f"br {test}, label %{body}, label %{done}", f"{body}:"]
        yield
        self._lines += [f"br label %{head}", f"{done}:"]

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        """Count from `start` up to, but not including, `stop`; at least one of them has a type."""
        first, last = _unify(start, stop)
        counter = self.variable(first)
        with self.while_(lambda: self.compare("slt", counter.get(), last)):
            index = counter.get()
            yield index
            counter.set(self.binary("add nsw", index, 1))


def _leading_type(parameter: str) -> str:
    return parameter[: parameter.index(">") + 1] if parameter[0] == "<" else parameter.split()[0]


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []
        """Further top-level lines: global variables, attributes, metadata."""

    def function(
        self, name: str, result: str, parameters: Sequence[str], prefix: str = "", suffix: str = ""
    ) -> Function:
        """Start a definition. `prefix` holds linkage and calling convention, `suffix` function attributes."""
        self.functions[name] = Function(self, name, result, parameters, prefix, suffix)
        return self.functions[name]

    def declare(self, name: str, result: str, parameters: Sequence[str], attributes: str = "") -> None:
        if name not in self.declarations:
            self.declarations[name] = f'declare {result} @"{name}"({", ".join(parameters)}) {attributes}'

    def __str__(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*self.globals, *external, *map(str, self.functions.values())]) + "\n"
