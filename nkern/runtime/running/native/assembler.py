"""Collects a program for the interpreter: its instructions, its registers, and the memory that a run of it needs."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu.argument_table import NULL_ARRAY
from nkern.backends.cpu.interpreter import SKIPPING, Opcode
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.infer.dtypes import Array
from nkern.infer.ir.views import aligned
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.loop_fingerprints import Fingerprints, LoopRecipes

Register = int


@dataclass(eq=False, slots=True)
class Run:
    """One run of a program.

    Attributes:
        numbers: a copy of the run-time numbers, in which Python may work out local ones.
        fingerprints: those of each loop, unless this rank is alone.
        memory: all the arrays that the registers point into.
        notes: what handlers keep from one exit to the next, each under a key of its own.
    """

    registers: Array
    numbers: list[Any]
    ledger: Ledger | None
    fingerprints: dict[LoopRecipes, Fingerprints]
    memory: object
    notes: dict[object, Any]


# What Python does at an exit.
Handler = Callable[[Run], None]


@dataclass(eq=False)
class Label:
    """The position of an instruction, once that has been written."""

    position: int = -1


class Assembler:
    """A program being written.

    Attributes:
        values: what each register holds at the start of a run.
        in_memory, in_registers: the registers whose values count from the start of a run's memory, or its registers.
        nbytes: the size of that memory.
        handlers: that of each exit that has one, by its position.
        starters: each sets registers before a run, and returns whether the program can make that run.
        cleaners: each is told of an error that ends a run.
        kept: the objects whose addresses the program holds.
    """

    def __init__(self) -> None:
        self.instructions: list[tuple[Opcode, Register, Register, Register, Label | None]] = []
        self.values = [0] * (SKIPPING + 1)
        self.in_memory: list[Register] = []
        self.in_registers: list[Register] = []
        self.nbytes = 0
        self.handlers: dict[int, Handler] = {}
        self.starters: list[Callable[[Run], bool]] = []
        self.cleaners: list[Callable[[Run, BaseException], None]] = []
        self.kept: list[object] = []
        self._constants: dict[int, Register] = {}

    def register(self, value: int = 0) -> Register:
        """Return a new register. Those that are made one after another are adjacent."""
        self.values.append(value)
        return len(self.values) - 1

    def zeros(self, count: int) -> Register:
        """Return the first of so many new registers."""
        self.values += [0] * count
        return len(self.values) - count

    def constant(self, value: int | float) -> Register:
        """Return a register that always holds an integer, or the bits of a float."""
        word = bits_of(value) if isinstance(value, float) else int(value)
        if word not in self._constants:
            self._constants[word] = self.register(word)
        return self._constants[word]

    def reserve(self, nbytes: int) -> int:
        """Return the offset of some new bytes in a run's memory."""
        offset = self.nbytes
        self.nbytes += aligned(nbytes)
        return offset

    def memory_address(self, offset: int) -> Register:
        """Return a new register that starts with the address of a place in a run's memory."""
        self.in_memory.append(self.register(offset))
        return self.in_memory[-1]

    def address_of(self, register: Register, offset: int = 0) -> Register:
        """Return a new register that starts with the address of another, plus some bytes."""
        self.in_registers.append(self.register(8 * register + offset))
        return self.in_registers[-1]

    def write(
        self, opcode: Opcode, result: Register = 0, a: Register = 0, b: Register = 0, target: Label | None = None
    ) -> None:
        """Add an instruction. With no target, it always goes on to the next."""
        self.instructions.append((opcode, result, a, b, target))

    def computed(self, opcode: Opcode, a: Register, b: Register = 0, failure: Label | None = None) -> Register:
        """Add an instruction, and return the new register that has its result."""
        result = self.register()
        self.write(opcode, result, a, b, failure)
        return result

    def offset(self, address: Register, nbytes: int) -> Register:
        """Return a register with an address plus some bytes. It must not be written to."""
        return self.computed(Opcode.ADD, address, self.constant(nbytes)) if nbytes else address

    def move_all(self, moves: Sequence[tuple[Register, Register]]) -> None:
        """Give each first register the value that the second has before any of the moves."""
        moves = [(target, source) for target, source in moves if target != source]
        targets = {target for target, _ in moves}
        sources = [self.computed(Opcode.MOVE, source) if source in targets else source for _, source in moves]
        for (target, _), source in zip(moves, sources, strict=True):
            self.write(Opcode.MOVE, target, source)

    def copy(self, target: Register, source: Register, nbytes: int) -> None:
        """Copy bytes between the addresses in two registers."""
        if nbytes:
            self.write(Opcode.COPY, target, source, self.constant(nbytes))

    def table(self, scratch: int, arrays: Sequence[Register]) -> Register:
        """Return the first register of an argument table, given an offset in memory. Any shifts have to come next."""
        first = self.memory_address(scratch)
        self.register(0)
        self.register(NULL_ARRAY)
        # A slot has the address of an array's object, in which only the address of the data is read.
        for array in arrays:
            self.address_of(array, -memory.DATA_OFFSET)
        return first

    def launch(self, batches: Sequence[KernelBatch], pool_state: int, table: Register, counter: Register = 0) -> None:
        """Have the runner run some kernels. Of several batches, it runs the one that a counter has come to."""
        call = self.register()
        self.register(pool_state)
        records = self.register()
        self.address_of(table)
        self._pick(call, [batch.pool.address for batch in batches], counter)
        self._pick(records, [batch.address for batch in batches], counter)
        self.write(Opcode.CALL, a=call)

    def _pick(self, result: Register, words: Sequence[int], position: Register) -> None:
        """Have a register hold one of some words."""
        if len(set(words)) == 1:
            self.values[result] = words[0]
            return
        array = np.array(words, np.int64)
        self.kept.append(array)
        offset = self.computed(Opcode.MULTIPLY, position, self.constant(array.itemsize))
        self.write(Opcode.LOAD, result, self.offset(offset, memory.address(array)))

    def require_within(self, x: Register, low: int, high: int, otherwise: Label) -> None:
        """Go to a label unless `low <= x < high`."""
        self.jump_if(self.computed(Opcode.LESS, x, self.constant(low)), otherwise)
        self.jump_unless(self.computed(Opcode.LESS, x, self.constant(high)), otherwise)

    def jump(self, label: Label) -> None:
        self.jump_if(self.constant(1), label)

    def jump_if(self, condition: Register, label: Label) -> None:
        self.write(Opcode.JUMP_IF, a=condition, target=label)

    def jump_unless(self, condition: Register, label: Label) -> None:
        self.write(Opcode.JUMP_UNLESS, a=condition, target=label)

    def place(self, label: Label) -> None:
        """Have a label stand for the next instruction."""
        label.position = len(self.instructions)

    def exit(self, handler: Handler) -> None:
        """Have Python do something here."""
        self.handlers[len(self.instructions)] = handler
        self.write(Opcode.EXIT)

    def program(self) -> Array:
        """Return the instructions, with an exit at their end."""
        rows = [
            (opcode, result, a, b, position + 1 if target is None else target.position)
            for position, (opcode, result, a, b, target) in enumerate(self.instructions)
        ]
        return np.array([*rows, (Opcode.EXIT, 0, 0, 0, 0)], np.int64)


def bits_of(x: float) -> int:
    """Return a float as a register holds it."""
    bits: int = struct.unpack("q", struct.pack("d", x))[0]
    return bits
