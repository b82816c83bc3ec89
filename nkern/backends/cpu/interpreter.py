"""The native interpreter that runs a loop: its counters and their arithmetic, its branches, and its launches.

It is compiled once, so a new loop compiles nothing. A program is an array of instructions, which never changes, and a
run has an array of int64 registers. Whatever the interpreter cannot do, it leaves to Python: it returns the position
of an `EXIT`, and is then started again after it.
"""

import ctypes
import enum
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.cpu.loader import load
from nkern.backends.cpu.target import Target, host_target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, declared, select
from nkern.infer import dtypes

# `result`, `a` and `b` are registers, and `target` is the position of an instruction.
INSTRUCTION = ("opcode", "result", "a", "b", "target")
# Unless this register is zero, calls and copies are skipped.
SKIPPING = 0

# float64 holds every integer that is smaller than this.
_EXACT_BELOW = 2.0**53
# Python handles signals this often, in nanoseconds. The clock is the one that costs least to read.
_RETURN_AFTER = 50_000_000
_MONOTONIC_COARSE = 6


class Opcode(enum.IntEnum):
    """What an instruction does. Arithmetic goes to its target wherever Python might give something else, or raise."""

    EXIT = 0
    # Exits if Python has been kept waiting for long.
    POLL = enum.auto()
    JUMP_IF = enum.auto()
    JUMP_UNLESS = enum.auto()
    # Register `a` has the address of a function, and the three after it have its arguments.
    CALL = enum.auto()
    # Copies `b` bytes from the address in `a` to the address in `result`.
    COPY = enum.auto()
    MOVE = enum.auto()
    LOAD = enum.auto()
    LOAD_BYTE = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    MODULO = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    LESS = enum.auto()
    EQUAL = enum.auto()
    FLOAT_ADD = enum.auto()
    FLOAT_SUBTRACT = enum.auto()
    FLOAT_MULTIPLY = enum.auto()
    FLOAT_DIVIDE = enum.auto()
    FLOAT_POWER = enum.auto()
    FLOAT_LESS = enum.auto()
    FLOAT_EQUAL = enum.auto()
    TO_FLOAT = enum.auto()
    TO_INTEGER = enum.auto()
    # Gives the bits of a float32.
    NARROW = enum.auto()


@dataclass(frozen=True)
class Interpreter:
    """Determines `run(program, registers, position)`, which returns the position at which it has exited."""

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "ppi>i")
        writer = _Writer(e)
        builder = e.builder
        with e.repeat(lambda: writer.exited.value < 0):
            opcode = writer.fetch()
            after = builder.append_basic_block()
            switch = builder.switch(opcode.ir, after)
            for each in Opcode:
                case = builder.append_basic_block()
                switch.add_case(e.int(int(each)).ir, case)
                builder.position_at_end(case)
                writer.write(each)
                builder.branch(after)
            builder.position_at_end(after)
        return e.finish(writer.exited.value)


class _Writer:
    """Writes what each instruction does."""

    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.program: Pointer = e.arguments[0]
        self.registers: Pointer = e.arguments[1]
        self.next = Variable(e.arguments[2])
        self.exited = Variable(e.int(-1))
        self.time = e.stack(16)
        self.deadline = self._now() + _RETURN_AFTER

    def _now(self) -> Vec:
        self.e.external("clock_gettime", _MONOTONIC_COARSE, self.time)
        return self.time[0] * 10**9 + self.time[1]

    def fetch(self) -> Vec:
        """Move on to the next instruction, and return its opcode."""
        self.position = self.next.value
        self.next.value = self.position + 1
        self.instruction = Record(self.program + self.position * (8 * len(INSTRUCTION)), INSTRUCTION)
        return self.instruction["opcode"]

    def _address(self, field: str) -> Pointer:
        return self.registers.follow(self.instruction[field])

    def _jump_if(self, condition: Vec) -> None:
        with self.e.when(condition):
            self.next.value = self.instruction["target"]

    def write(self, opcode: Opcode) -> None:
        e = self.e
        a, b = (self.registers[self.instruction[field]] for field in ("a", "b"))
        match opcode:
            case Opcode.EXIT:
                self.exited.value = self.position
            case Opcode.POLL:
                self.exited.value = select(self._now() > self.deadline, self.position, -1)
            case Opcode.JUMP_IF:
                self._jump_if(a.differs(0))
            case Opcode.JUMP_UNLESS:
                self._jump_if(a.equals(0))
            case Opcode.CALL:
                with e.when(self.registers[SKIPPING].equals(0)):
                    call = self.registers + self.instruction["a"] * 8
                    e.call_at(call.follow(0), "ppp", [call.follow(at) for at in (1, 2, 3)])
            case Opcode.COPY:
                with e.when(self.registers[SKIPPING].equals(0)):
                    e.external("memmove", self._address("result"), self._address("a"), b, result="p")
            case _:
                (self.registers + self.instruction["result"] * 8).store(self._value(opcode, a, b))

    def _value(self, opcode: Opcode, a: Vec, b: Vec) -> Vec:
        match opcode:
            case Opcode.MOVE:
                return a
            case Opcode.LOAD:
                return self._address("a")[0]
            case Opcode.LOAD_BYTE:
                return self._address("a").load(dtypes.uint8).to(dtypes.int64)
            case Opcode.ADD:
                total = a + b
                self._jump_if(((a ^ total) & (b ^ total)) < 0)
                return total
            case Opcode.SUBTRACT:
                difference = a - b
                self._jump_if(((a ^ b) & (a ^ difference)) < 0)
                return difference
            case Opcode.MULTIPLY:
                self._jump_if(abs(a.to(dtypes.float64) * b.to(dtypes.float64)) > 2.0**62)
                return a * b
            case Opcode.FLOOR_DIVIDE:
                return self._divided(a, b)[0]
            case Opcode.MODULO:
                return self._divided(a, b)[1]
            case Opcode.AND:
                return a & b
            case Opcode.OR:
                return a | b
            case Opcode.XOR:
                return a ^ b
            case Opcode.LESS:
                return (a < b).to(dtypes.int64)
            case Opcode.EQUAL:
                return a.equals(b).to(dtypes.int64)
            case Opcode.TO_FLOAT:
                return self._below(a.to(dtypes.float64), _EXACT_BELOW).bits
        return self._of_floats(opcode, a.viewed(dtypes.float64), b.viewed(dtypes.float64))

    def _divided(self, a: Vec, b: Vec) -> tuple[Vec, Vec]:
        """Return Python's `divmod`. The machine traps on a divisor of 0, and can on one of -1."""
        traps = b.equals(0) | b.equals(-1)
        self._jump_if(traps)
        divisor = select(traps, 1, b)
        quotient, remainder = a // divisor, a % divisor
        is_rounded_up = remainder.differs(0) & ((remainder ^ divisor) < 0)
        return select(is_rounded_up, quotient - 1, quotient), select(is_rounded_up, remainder + divisor, remainder)

    def _of_floats(self, opcode: Opcode, x: Vec, y: Vec) -> Vec:
        match opcode:
            case Opcode.FLOAT_LESS:
                return (x < y).to(dtypes.int64)
            case Opcode.FLOAT_EQUAL:
                return x.equals(y).to(dtypes.int64)
            case Opcode.TO_INTEGER:
                return self._below(x, _EXACT_BELOW).to(dtypes.int64)
            case Opcode.NARROW:
                return x.to(dtypes.float32).viewed(dtypes.uint32).to(dtypes.int64)
            case Opcode.FLOAT_ADD:
                result = x + y
            case Opcode.FLOAT_SUBTRACT:
                result = x - y
            case Opcode.FLOAT_MULTIPLY:
                result = x * y
            case Opcode.FLOAT_DIVIDE:
                result = x / y
            case _:
                assert opcode is Opcode.FLOAT_POWER
                # It is the C library's, as Python's is, and not that of the kernels.
                result = x.like(declared(x.builder, "pow", x.ir.type, [x.ir, y.ir]))
        return self._below(result, sys.float_info.max).bits

    def _below(self, x: Vec, limit: float) -> Vec:
        """Return a float, and go to the target if it is NaN or as large as a limit."""
        self._jump_if(~(abs(x) < limit))
        return x


@functools.cache
def interpreter() -> Callable[[int, int, int], int]:
    """Return the function that `Interpreter` determines. It lets go of the GIL."""
    code = load(Interpreter(), host_target())
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(code.address)
    # The code is freed with its object.
    run.__dict__["code"] = code
    return run
