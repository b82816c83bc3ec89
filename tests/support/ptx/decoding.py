"""Turns instructions into closures, grouped in basic blocks."""

import re
from dataclasses import dataclass, field

import numpy as np

from . import floats, integers, memory, operations, warps  # noqa: F401 (they fill the table of operations)
from .errors import MisalignedError, OverrunError, PtxError, UnknownInstructionError
from .operations import TYPES
from .parsing import Address, Label, Not, Register, Variable, constant

_CARRY = Register("carry", TYPES["pred"])
_ACCESS = re.compile(
    r"(ld|ldu|st)(?:\.volatile)?(?:\.(global|shared|local|const|param))?(?:\.(?:ca|cg|cs|lu|cv|wb|wt))?"
    r"(?:(?<!^st\.global)\.nc)?(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"
)
_CVTA = re.compile(r"cvta(\.to)?\.(global|const|shared|local)\.u64")
_BARRIERS = {"bar.sync", "bar.cta.sync", "barrier.sync", "barrier.sync.aligned", "barrier.cta.sync.aligned"}


@dataclass(eq=False)
class BasicBlock:
    # Each step is a closure, the text of its instruction, and the registers that are dead after it.
    steps: list = field(default_factory=list)
    # If the first step is a barrier or a collective, this tells which threads may take it.
    ready: object = None
    # Threads go to `target` where `condition` holds, and otherwise to the next block. No target means an exit.
    condition: object = None
    target: object = None
    # What the block writes that another may read.
    outputs: set = field(default_factory=set)


class Step:
    """One instruction as a function `run` of a group of threads, and the registers that it reads and writes."""

    def __init__(self, instruction):
        self.reads, self.writes, self.ready = [], [], None
        try:
            self.run = self._decode(instruction.opcode, instruction.operands, instruction.guard)
        except PtxError as error:
            raise type(error)(f"`{instruction.text}`: {error}") from None

    def _decode(self, opcode, operands, guard):
        if opcode == "bra" and [type(operand) for operand in operands] == [Label]:
            return self._reader(guard or 1, TYPES["pred"])
        if opcode in ("ret", "exit"):
            return self._reader(1, TYPES["pred"])
        if opcode == "trap":
            return _trap
        if opcode in _BARRIERS and operands == [0]:
            self.ready = lambda group: group.batch.all_here(group.ids)
            return lambda group: group.batch.barrier(group.ids)
        if opcode == "bar.warp.sync" and len(operands) == 1:
            members = self._reader(operands[0], TYPES["b32"])
            self.ready = lambda group: warps.have_met(group, members(group))
            return lambda group: None
        if opcode.startswith(("ld", "st")) and (match := _ACCESS.fullmatch(opcode)) and len(operands) == 2:
            name, space, count, kind = match.groups()
            address, values = operands if name == "st" else reversed(operands)
            return self._access(name == "st", space, address, _listed(values, int(count or 1)), TYPES[kind])
        if opcode.startswith("cvta") and (match := _CVTA.fullmatch(opcode)):
            opcode, operands = "sub.u64" if match[1] else "add.u64", [*operands, memory.WINDOWS[match[2]]]
        if opcode in ("mov.b16", "mov.b32", "mov.b64") and any(type(each) is list for each in operands):
            return self._packed(TYPES[opcode[4:]], *_listed(operands, 2))
        return self._compute(operations.find(opcode), operands)

    def _reader(self, operand, dtype):
        if type(operand) is Register:
            self.reads.append(operand)
            if _fits(operand, dtype):
                return lambda group: group[operand].view(dtype)
            wide, narrow = f"u{operand.dtype.itemsize}", f"u{dtype.itemsize}"
            return lambda group: group[operand].view(wide).astype(narrow).view(dtype)
        if type(operand) is Not:
            read = self._reader(operand.register, dtype)
            return lambda group: ~read(group)
        if type(operand) is Variable and operand.space != "param":
            operand = operand.address
        if not isinstance(operand, int | np.floating):
            raise UnknownInstructionError("unknown kind of operand")
        value = constant(operand, dtype)
        return lambda group: value

    def _writer(self, register, dtype):
        if register is None:
            return lambda group, value: None
        if type(register) is not Register:
            raise UnknownInstructionError("unknown kind of destination")
        self.writes.append(register)
        if _fits(register, dtype):
            return lambda group, value: group.__setitem__(register, value)
        narrow, wide = dtype if dtype.kind == "i" else f"u{dtype.itemsize}", f"u{register.dtype.itemsize}"
        return lambda group, value: group.__setitem__(register, value.view(narrow).astype(wide))

    def _compute(self, operation, operands):
        function, results, kinds, collective = operation
        first, *sources = operands or [[]]
        targets = first if type(first) is list else [first]
        if "carry" in results:
            targets = [*targets, _CARRY]
        elif collective and len(targets) < len(results):
            targets = [*targets, None]
        sources = _listed(sources + [_CARRY] * ("carry" in kinds), len(kinds))
        reads = [self._reader(each, TYPES.get(kind, _CARRY.dtype)) for each, kind in zip(sources, kinds, strict=True)]
        targets = zip(_listed(targets, len(results)), results, strict=True)
        writes = [self._writer(each, TYPES.get(kind, _CARRY.dtype)) for each, kind in targets]
        if collective:
            self.ready = lambda group: warps.have_met(group, reads[-1](group))
            reads.insert(0, lambda group: group)
        if len(writes) > 1:
            return _assign(writes, lambda group: function(*[read(group) for read in reads]))
        (write,) = writes
        if len(reads) == 2:
            a, b = reads
            return lambda group: write(group, function(a(group), b(group)))
        return lambda group: write(group, function(*[read(group) for read in reads]))

    def _packed(self, whole, target, source):
        parts = target if type(target) is list else source
        if len(parts) not in (2, 4) or len(parts) > whole.itemsize:
            raise UnknownInstructionError("unknown number of parts")
        part = np.dtype(f"u{whole.itemsize // len(parts)}")
        shifts = range(0, 8 * whole.itemsize, 8 * part.itemsize)
        if parts is target:
            read, writes = self._reader(source, whole), [self._writer(each, part) for each in parts]
            return _assign(writes, lambda group: [(read(group) >> shift).astype(part) for shift in shifts])
        reads = [(self._reader(each, part), shift) for each, shift in zip(parts, shifts, strict=True)]
        write = self._writer(target, whole)
        return lambda group: write(group, sum(read(group).astype(whole) << shift for read, shift in reads))

    def _access(self, storing, space, address, values, dtype):
        if type(address) is not Address or (storing and space == "const"):
            raise UnknownInstructionError("unknown kind of address")
        (base, offset), count = address, len(values)
        if type(base) is Variable and base.space == space == "param" and not storing:
            return self._parameter(base, offset, values, dtype)
        if type(base) is Variable:
            space = space or base.space
        space = {"const": "global", "param": "local"}.get(space, space)
        # An offset wraps round at the width of the register that it is added to.
        pointer = TYPES["u32" if type(base) is Register and base.dtype.itemsize == 4 else "s64"]
        read, offset = self._reader(base, pointer), constant(offset, pointer)

        def addresses(group):
            return (read(group) + offset).astype(np.int64, copy=False)

        if storing:
            reads = [self._reader(value, dtype) for value in values]
            return lambda group: memory.store(group, space, addresses(group), [each(group) for each in reads])
        writes = [self._writer(value, dtype) for value in values]
        return _assign(writes, lambda group: memory.load(group, space, addresses(group), dtype, count))

    def _parameter(self, variable, offset, targets, dtype):
        width = dtype.itemsize * len(targets)
        if not 0 <= offset <= variable.size - width:
            raise OverrunError(f"{width} bytes at offset {offset} overrun {variable.size} bytes")
        if offset % width:
            raise MisalignedError(f"{offset} is not a multiple of {width}")
        writes = [self._writer(target, dtype) for target in targets]
        return _assign(writes, lambda group: group.batch.arguments[variable][offset:][:width].view(dtype)[:, None])


def _trap(group):
    raise PtxError("the kernel trapped")


def _assign(writes, compute):
    def run(group):
        for write, value in zip(writes, compute(group), strict=True):
            write(group, value)

    return run


def _listed(operands, count):
    operands = operands if type(operands) is list else [operands]
    if len(operands) != count:
        raise UnknownInstructionError("unknown number of operands")
    return operands


def _fits(register, dtype):
    """Whether a register has just the width of a type. Loads, stores and conversions may use a wider one."""
    if register.dtype.itemsize < dtype.itemsize or (register.dtype.kind == "b") != (dtype.kind == "b"):
        raise UnknownInstructionError(f"{register.name} cannot hold a {dtype}")
    return register.dtype.itemsize == dtype.itemsize


def decode(code):
    """Return the basic blocks, and the registers whose values pass from one to another."""
    blocks, starts, members = [BasicBlock()], {}, [[]]

    def begin():
        if members[-1]:
            blocks.append(BasicBlock())
            members.append([])

    for instruction in code:
        if type(instruction) is Label:
            begin()
            starts[instruction] = len(blocks) - 1
            continue
        step = Step(instruction)
        if step.ready:
            begin()
            blocks[-1].ready = step.ready
        members[-1].append((step, instruction.text))
        if instruction.opcode in ("bra", "ret", "exit"):
            blocks[-1].condition, blocks[-1].target = step.run, next(iter(instruction.operands), None)
            begin()
    blocks[-1].condition = lambda group: np.True_

    lasting = set()
    for steps in members:
        written = set()
        for step, _ in steps:
            lasting.update(register for register in step.reads if register not in written)
            written.update(step.writes)
    for block, steps in zip(blocks, members, strict=True):
        block.target, seen = starts.get(block.target), set()
        for step, text in reversed(steps):
            # Thousands of dead arrays would push the live ones out of the cache.
            dead = {register for register in step.reads + step.writes if register not in lasting} - seen
            seen |= dead
            block.outputs.update(register for register in step.writes if register in lasting)
            if step.run is not block.condition:
                block.steps.append((step.run, text, tuple(dead)))
        block.steps.reverse()
    return blocks, lasting
