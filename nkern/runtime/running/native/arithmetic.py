"""Writes the arithmetic on loops' counters as instructions, where those give what Python does.

Every float in a register is finite, and every integer fits. An instruction that would break this goes to a label, at
which Python does all of the body's arithmetic, and raises any error.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu.interpreter import Opcode
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.functions.subscripts import checked_position, checked_start
from nkern.infer.ir.numbers import Number, Tape, looked_up
from nkern.runtime.running.native.assembler import Assembler, Label, Register, Run, bits_of

_INTEGERS = (bool, int, np.int64)
_FLOATS = (float, np.float64)

# By an operator's name, its opcodes for integers and for floats.
_OPCODES = {
    "add": (Opcode.ADD, Opcode.FLOAT_ADD),
    "sub": (Opcode.SUBTRACT, Opcode.FLOAT_SUBTRACT),
    "mul": (Opcode.MULTIPLY, Opcode.FLOAT_MULTIPLY),
    "floordiv": (Opcode.FLOOR_DIVIDE, None),
    "mod": (Opcode.MODULO, None),
    "and_": (Opcode.AND, None),
    "or_": (Opcode.OR, None),
    "xor": (Opcode.XOR, None),
    "lt": (Opcode.LESS, Opcode.FLOAT_LESS),
    "eq": (Opcode.EQUAL, Opcode.FLOAT_EQUAL),
}
# By a comparison's name, the one that it is made of, whether with its operands swapped, and whether negated.
_COMPARISONS = {
    "gt": ("lt", True, False),
    "ge": ("lt", False, True),
    "le": ("lt", True, True),
    "ne": ("eq", False, True),
}


class NeedsPython(Exception):
    """The interpreter cannot do this arithmetic."""


class _Operand(NamedTuple):
    register: Register
    is_float: bool


def word_of(value: Any) -> int | None:
    """Return what a register holds for a number, or None if none can."""
    if type(value) in _FLOATS:
        return bits_of(value) if math.isfinite(value) else None
    if type(value) in _INTEGERS and -(2**63) <= value < 2**63:
        return int(value)
    return None


class GivenNumbers:
    """The numbers that stay the same while a program runs. They are put in registers before it starts."""

    def __init__(self, assembler: Assembler, tape: Tape) -> None:
        self._assembler = assembler
        self._tape = tape
        self._registers: dict[int, Register] = {}
        assembler.starters.append(self._fill)

    def register(self, index: int) -> Register:
        """Return the register of the number with an index."""
        if index not in self._registers:
            self._registers[index] = self._assembler.register()
        return self._registers[index]

    def _fill(self, run: Run) -> bool:
        for index, register in self._registers.items():
            value = run.numbers[index]
            word = word_of(value)
            if word is None or type(value) is not type(self._tape.examples[index]):
                return False
            run.registers[register] = word
        return True


class Arithmetic:
    """Writes the local numbers of one body. `counters` has the register of each counter that the program keeps."""

    def __init__(
        self, assembler: Assembler, tape: Tape, given: GivenNumbers, counters: Mapping[int, Register], failure: Label
    ) -> None:
        self.registers = dict(counters)
        self._assembler = assembler
        self._tape = tape
        self._given = given
        self._failure = failure

    def add(self, index: int) -> None:
        """Write a number that is made of a counter, after those that it reads."""
        function, operands = self._tape.entries[index]
        example = self._tape.examples[index]
        if function is checked_position:
            result = self._position(operands[0], operands[2])
        elif function is checked_start:
            result = self._start(*operands)
        elif function is looked_up:
            result = self._looked_up(*operands)
        else:
            result = self._operator(function, [self._operand(x) for x in operands], example)
        if result.is_float != (type(example) in _FLOATS) or type(example) not in (*_INTEGERS, *_FLOATS, np.bool_):
            raise NeedsPython
        self.registers[index] = result.register

    def converted(self, index: int, dtype: DType) -> Register:
        """Return a register whose first bytes are a number as `dtype`. A complex number's imaginary part is zero."""
        x = self._number(index)
        if dtype in (dtypes.float64, dtypes.complex128):
            return self._as_float(x).register
        if dtype in (dtypes.float32, dtypes.complex64):
            return self._computed(Opcode.NARROW, self._as_float(x).register)
        if dtype == dtypes.bool_:
            return self._negated(self._binary("eq", x, self._operand(0))).register
        if x.is_float or dtype not in dtypes.INTEGERS:
            raise NeedsPython
        if dtype != dtypes.int64:
            limits = np.iinfo(dtype)
            self._require_within(x.register, limits.min, min(limits.max + 1, 2**63 - 1))
        return x.register

    def _number(self, index: int) -> _Operand:
        kind = type(self._tape.examples[index])
        if index in self.registers:
            return _Operand(self.registers[index], kind in _FLOATS)
        if kind not in (*_INTEGERS, *_FLOATS):
            raise NeedsPython
        return _Operand(self._given.register(index), kind in _FLOATS)

    def _operand(self, x: Any) -> _Operand:
        if type(x) is Number:
            return self._number(x.index)
        word = word_of(x)
        if word is None:
            raise NeedsPython
        return _Operand(self._assembler.constant(word), type(x) in _FLOATS)

    def _integer(self, x: Any) -> Register:
        operand = self._operand(x)
        if operand.is_float:
            raise NeedsPython
        return operand.register

    def _computed(self, opcode: Opcode, a: Register, b: Register = 0) -> Register:
        return self._assembler.computed(opcode, a, b, self._failure)

    def _as_float(self, x: _Operand) -> _Operand:
        return x if x.is_float else _Operand(self._computed(Opcode.TO_FLOAT, x.register), True)

    def _negated(self, x: _Operand) -> _Operand:
        return self._binary("xor", x, self._operand(1))

    def _require_within(self, x: Register, low: int, high: int) -> None:
        self._assembler.require_within(x, low, high, self._failure)

    def _operator(self, function: Callable[..., object] | None, operands: Sequence[_Operand], example: Any) -> _Operand:
        if function is abs:
            return self._absolute(*operands)
        if function is None or function.__module__ != operator.add.__module__:
            raise NeedsPython
        name = function.__name__
        if type(example) is np.bool_ and name in ("add", "mul", "invert"):
            # NumPy's bools have an arithmetic of their own.
            raise NeedsPython
        x, y = operands[0], operands[-1]
        match name:
            case "neg":
                return self._binary("mul", x, self._operand(-1))
            case "invert":
                return self._binary("xor", x, self._operand(-1))
            case "truediv":
                return self._of_floats(Opcode.FLOAT_DIVIDE, x, y)
            case "pow":
                return self._power(x, y)
            case "lshift":
                return self._binary("mul", x, self._power(self._operand(2), y))
            case "rshift":
                return self._binary("floordiv", x, self._power(self._operand(2), y))
        return self._binary(name, x, y)

    def _binary(self, name: str, x: _Operand, y: _Operand) -> _Operand:
        if name in _COMPARISONS:
            name, is_swapped, is_negated = _COMPARISONS[name]
            result = self._binary(name, y, x) if is_swapped else self._binary(name, x, y)
            return self._negated(result) if is_negated else result
        is_float = x.is_float or y.is_float
        opcode = _OPCODES.get(name, (None, None))[is_float]
        if opcode is None:
            raise NeedsPython
        if not is_float:
            return _Operand(self._computed(opcode, x.register, y.register), False)
        return self._of_floats(opcode, x, y)._replace(is_float=name not in ("lt", "eq"))

    def _of_floats(self, opcode: Opcode, x: _Operand, y: _Operand) -> _Operand:
        return _Operand(self._computed(opcode, self._as_float(x).register, self._as_float(y).register), True)

    def _power(self, base: _Operand, exponent: _Operand) -> _Operand:
        power = self._of_floats(Opcode.FLOAT_POWER, base, exponent)
        if base.is_float or exponent.is_float:
            return power
        # A power that float64 can hold comes out exactly.
        self._require_within(exponent.register, 0, 2**53)
        return _Operand(self._computed(Opcode.TO_INTEGER, power.register), False)

    def _absolute(self, x: _Operand) -> _Operand:
        if x.is_float:
            return _Operand(self._computed(Opcode.AND, x.register, self._assembler.constant(2**63 - 1)), True)
        is_negative = self._binary("lt", x, self._operand(0))
        sign = self._binary("sub", self._operand(1), self._binary("add", is_negative, is_negative))
        return self._binary("mul", x, sign)

    def _position(self, index: Any, extent: int) -> _Operand:
        """A negative position counts from the end."""
        assembler = self._assembler
        x = self._integer(index)
        self._require_within(x, -extent, extent)
        position = self._computed(Opcode.MOVE, x)
        done = Label()
        assembler.jump_unless(self._computed(Opcode.LESS, x, assembler.constant(0)), done)
        assembler.write(Opcode.ADD, position, x, assembler.constant(extent))
        assembler.place(done)
        return _Operand(position, False)

    def _start(self, start: Any, stop: Any, step: int, count: int, extent: int) -> _Operand:
        """A slice is whole if its bounds count from the same end, and its first and last positions are inside."""
        if not count:
            raise NeedsPython
        signs = self._computed(Opcode.XOR, self._integer(start), self._integer(stop))
        self._assembler.jump_if(self._computed(Opcode.LESS, signs, self._assembler.constant(0)), self._failure)
        first = self._position(start, extent)
        last = self._binary("add", first, self._operand(step * (count - 1)))
        self._require_within(last.register, 0, extent)
        return first

    def _looked_up(self, table: Sequence[int | float], position: Any) -> _Operand:
        words = [word_of(x) for x in table]
        if None in words or len(set(map(type, table))) != 1:
            raise NeedsPython
        array = np.array(words, np.int64)
        self._assembler.kept.append(array)
        index = self._integer(position)
        self._require_within(index, 0, len(table))
        offset = self._computed(Opcode.MULTIPLY, index, self._assembler.constant(8))
        address = self._computed(Opcode.ADD, offset, self._assembler.constant(memory.address(array)))
        return _Operand(self._computed(Opcode.LOAD, address), type(table[0]) in _FLOATS)
