"""A running CPython frame: its instructions, and the operands that they are about to take from its value stack.

Python offers no view of that stack, so this reads the frame's memory. The depth at each instruction follows from the
bytecode, as it does for the compiler.
"""

import _ctypes
import ctypes
import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
IS_SUPPORTED = sys.implementation.name == "cpython" and VERSION <= (3, 14)
# An empty slot, such as the one beside a callable that takes no `self`.
NULL = object()

_WORD = ctypes.sizeof(ctypes.c_void_p)
# From 3.14 a slot's low bits say that it holds no count of references, or that it is a raw integer.
_UNCOUNTED, _INTEGER = 1, 3
_IMMORTAL = 2**30
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# These never go on to the next instruction.
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ENDS |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


class Instruction(NamedTuple):
    """An instruction, with its position in the list of them and the stack's depth before it runs."""

    name: str
    arg: int
    value: Any
    text: str
    position: int
    depth: int
    is_jump: bool

    @property
    def only_pushes(self) -> bool:
        """Whether it puts something on the stack, and looks at nothing there."""
        is_load = self.name.startswith("LOAD_") and self.name not in ("LOAD_ATTR", "LOAD_METHOD")
        return is_load or self.name == "PUSH_NULL"


class Bytecode:
    """A code object's instructions.

    Attributes:
        at: the instruction that is about to run, by the offset at which the interpreter reports it.
        variables: the names of the frame's slots that lie below its stack.
    """

    def __init__(self, code: CodeType) -> None:
        self.variables = [*code.co_varnames, *(x for x in code.co_cellvars if x not in code.co_varnames)]
        self.variables += code.co_freevars
        self.at: dict[int, Instruction] = {}
        depths = stack_depths(code)
        prefix = None
        for x in dis.get_instructions(code):
            if x.opname == "EXTENDED_ARG":
                prefix = x.offset if prefix is None else prefix
                continue
            # Python 3.11 reports an instruction at its first prefix. It starts a call with PRECALL.
            offset = prefix if prefix is not None and VERSION == (3, 11) else x.offset
            prefix = None
            if x.offset not in depths or (x.opname == "CALL" and VERSION == (3, 11)):
                continue
            name = "CALL" if x.opname == "PRECALL" else x.opname
            place = (len(self.at), depths[x.offset])
            self.at[offset] = Instruction(name, x.arg or 0, x.argval, x.argrepr, *place, x.opcode in _JUMPS)
        # The end lets every instruction have a next one.
        self.instructions = [*self.at.values(), Instruction("END", 0, None, "", len(self.at), 0, False)]

    def after(self, instruction: Instruction) -> Instruction:
        return self.instructions[instruction.position + 1]


def stack_depths(code: CodeType) -> dict[int, int]:
    """Return the depth of the stack before each instruction that can be reached, by its offset."""
    instructions = list(dis.get_instructions(code))
    positions = {x.offset: at for at, x in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((x.target, x.depth + x.lasti + 1) for x in handlers)]
    depths: dict[int, int] = {}
    while waiting:
        offset, depth = waiting.pop()
        for at in range(positions[offset], len(instructions)):
            x = instructions[at]
            if x.offset in depths:
                break
            depths[x.offset] = depth
            if x.opcode in _JUMPS:
                waiting.append((x.argval, depth + dis.stack_effect(x.opcode, x.arg, jump=True)))
            if x.opname in _ENDS:
                break
            # A generator is resumed with a value, which older versions leave out of the count.
            depth += 1 if x.opname == "RETURN_GENERATOR" else dis.stack_effect(x.opcode, x.arg, jump=False)
    return depths


class Slots:
    """The variables and the stack of a frame, which must be stopped at an event of the interpreter."""

    def __init__(self, frame: FrameType, bytecode: Bytecode) -> None:
        start = _data_of(frame)
        function_at, variables_at = _layout()
        stack_at = variables_at + len(bytecode.variables)
        self._variables = (ctypes.c_size_t * len(bytecode.variables)).from_address(start + _WORD * variables_at)
        self.stack = (ctypes.c_size_t * frame.f_code.co_stacksize).from_address(start + _WORD * stack_at)
        self.function: FunctionType = _object(ctypes.c_size_t.from_address(start + _WORD * function_at).value)

    def variable(self, index: int) -> Any:
        """Return a variable's value, or its cell if it has one."""
        return _object(self._variables[index])

    def operands(self, depth: int, count: int) -> list[Any]:
        """Return the top of a stack of this depth."""
        return list(map(_object, self.stack[depth - count : depth]))


class Stack(list[Any]):
    """A frame's operands, from the bottom of its stack."""

    def __init__(self, slots: Slots, depth: int) -> None:
        super().__init__(map(_object, slots.stack[:depth]))
        self._words = slots.stack

    def change(self, count: int, function: Callable[[Any], object]) -> None:
        """Replace each of the top operands by a function of it."""
        for at in range(len(self) - count, len(self)):
            self.replace(at, function(self[at]))

    def replace(self, at: int, value: object) -> None:
        """Put another object in an operand's place, in the frame too."""
        if value is self[at]:
            return
        at %= len(self)
        self[at] = value
        old = self._words[at]
        new = id(value)
        if VERSION >= (3, 14) and sys.getrefcount(value) >= _IMMORTAL:
            new |= _UNCOUNTED
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        self._words[at] = new
        if not old & _UNCOUNTED:
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(old))


def _object(word: int) -> Any:
    if word <= _UNCOUNTED or word & _INTEGER == _INTEGER:
        return NULL
    return _ctypes.PyObj_FromPtr(word & ~_UNCOUNTED)


def _data_of(frame: FrameType) -> int:
    """A frame object starts with the frame that called it, and then the address of the interpreter's record."""
    return ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value


@functools.cache
def _layout() -> tuple[int, int]:
    """Return where the interpreter's record has its function and its first variable, in words."""

    def probe(mark: object) -> tuple[int, int]:
        words = [x & ~_UNCOUNTED for x in (ctypes.c_size_t * 16).from_address(_data_of(sys._getframe()))]
        return words.index(id(probe)), words.index(id(mark))

    return probe(object())
