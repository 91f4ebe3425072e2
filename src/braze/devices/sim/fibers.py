"""Switches between stacks with no system call, by saving only the registers that a callee must keep."""

from dataclasses import dataclass

from braze.native.builder import Function, Module, Value


@dataclass(frozen=True)
class Convention:
    switch: tuple[str, ...]
    """The assembly of `switch(state, save, load)`. It leaves its first argument alone, for a new fiber to take."""
    frame_bytes: int
    """The distance from a suspended stack's pointer to a point aligned to 16 bytes."""
    return_offset: int


_X86_SAVED = ("%rbp", "%rbx", "%r12", "%r13", "%r14", "%r15")
_ARM_SAVED = (*(f"x{n}, x{n + 1}" for n in range(19, 31, 2)), *(f"d{n}, d{n + 1}" for n in range(8, 16, 2)))

CONVENTIONS = {
    "x86_64": Convention(
        switch=(
            *(f"pushq {register}" for register in _X86_SAVED),
            "movq %rsp, (%rsi)",
            "movq (%rdx), %rsp",
            *(f"popq {register}" for register in reversed(_X86_SAVED)),
            "retq",
        ),
        frame_bytes=64,  # a function expects to start 8 bytes below an aligned point
        return_offset=48,
    ),
    "aarch64": Convention(
        switch=(
            "sub sp, sp, #160",
            *(f"stp {pair}, [sp, #{16 * index}]" for index, pair in enumerate(_ARM_SAVED)),
            "mov x9, sp",
            "str x9, [x1]",
            "ldr x9, [x2]",
            "mov sp, x9",
            *(f"ldp {pair}, [sp, #{16 * index}]" for index, pair in enumerate(_ARM_SAVED)),
            "add sp, sp, #160",
            "ret",
        ),
        frame_bytes=160,
        return_offset=88,
    ),
}


def define_switch(module: Module, convention: Convention) -> None:
    """`switch(state, save, load)` stores this stack's pointer at `save`, then resumes the one at `load`."""
    # As module-level assembly it is opaque to LLVM, which so assumes that it changes any memory.
    lines = (".text", ".p2align 4", ".globl switch", "switch:", *convention.switch)
    module.globals += [f'module asm "{line}"' for line in lines]
    module.globals.append('declare hidden void @"switch"(ptr, ptr, ptr)')
    module.declarations["switch"] = ""


def new_fiber(f: Function, convention: Convention, stack_end: Value, entry: str) -> Value:
    """A stack pointer which, when resumed, calls `entry(state)`. That must never return."""
    frame = f.offset(stack_end, -convention.frame_bytes)
    f.store(Value("ptr", f'@"{entry}"'), f.offset(frame, convention.return_offset))
    return frame
