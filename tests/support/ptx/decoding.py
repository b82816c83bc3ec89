"""Turns instructions into closures, grouped in basic blocks."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from . import atomics, copies, floats, integers, matrices, memory, operations, warpgroups, warps  # noqa: F401 (opcodes)
from .errors import MisalignedError, OverrunError, PtxError, UnknownInstructionError
from .operations import TYPES
from .parsing import Address, Label, Not, Register, Variable, constant

_CARRY = Register("carry", TYPES["pred"])
_SHARED = r"shared(?:::cta|::cluster)?"
_SCOPE = r"\.(?:cta|cluster|gpu|sys)"
# Hints to the caches, which change no result.
_HINTS = r"(?:\.L1::(?:evict_(?:normal|unchanged|first|last)|no_allocate))?(?:\.L2::(?:64|128|256)B)?"
_ACCESS = re.compile(
    rf"(ld|ldu|st)(?:\.volatile|\.weak|\.(?:relaxed|acquire|release){_SCOPE})?"
    rf"(?:\.(global|{_SHARED}|local|const|param))?(?:\.(?:ca|cg|cs|lu|cv|wb|wt))?"
    rf"(?:(?<!^st\.global)\.nc)?{_HINTS}(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"
)
_ATOMIC = re.compile(
    rf"(atom|red)(?:\.(?:relaxed|acquire|release|acq_rel)|{_SCOPE}|\.(global|{_SHARED}))*"
    rf"\.(add|min|max|and|or|xor|inc|dec|exch|cas)(?:\.noftz|\.(?:relaxed|acquire|release|acq_rel)|{_SCOPE})*"
    r"\.([bsu](?:32|64)|b16|f16|bf16|f32|f64)"
)
_FENCE = re.compile(rf"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?{_SCOPE}")
_CVTA = re.compile(rf"cvta(\.to)?\.(global|const|{_SHARED}|local)\.u64")
_BLOCK_BARRIER = re.compile(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?")
_REDUCING_BARRIER = re.compile(r"bar(?:rier)?(?:\.cta)?\.red\.(popc|and|or)(?:\.aligned)?\.(u32|pred)")
_CLUSTER_BARRIER = re.compile(r"barrier\.cluster\.(arrive(?:\.release|\.relaxed)?|wait(?:\.acquire)?)(\.aligned)?")
_MAPA = re.compile(r"mapa(\.shared::cluster)?\.(u32|u64)")
_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16)\.\2\.f32")
_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(f16|bf16)\.\2")
_WGMMA_ORDER = re.compile(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned")
# The assembler takes the shape before or after the number of matrices.
_LDMATRIX = re.compile(
    r"ldmatrix\.sync\.aligned(?=.*\.m8n8)(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?\.shared(?:::cta)?\.b16"
)
_COPY = re.compile(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?")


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
    opcodes: Counter = field(default_factory=Counter)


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
        if opcode == "bar.warp.sync" and len(operands) == 1:
            members = self._reader(operands[0], TYPES["b32"])
            self.ready = lambda group: warps.have_met(group, members(group))
            return lambda group: group.batch.clocks.sync_warp(group.ids, members(group))
        if re.fullmatch(r"fence\.proxy\.async(\.shared::cta)?", opcode):
            return lambda group: group.batch.clocks.fence(group.ids)
        if opcode == "nanosleep.u32":
            self._reader(*_listed(operands, 1), TYPES["u32"])
            return lambda group: None
        if opcode == "activemask.b32":
            write = self._writer(*_listed(operands, 1), TYPES["b32"])
            return lambda group: write(group, warps.active_lanes(group))
        if opcode in ("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all"):
            return _copy_groups(opcode, operands)
        for pattern, decode_family in _FAMILIES:
            if match := pattern.fullmatch(opcode):
                return decode_family(self, operands, *match.groups())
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

    def _addresses(self, address):
        if type(address) is not Address:
            raise UnknownInstructionError("unknown kind of address")
        base, offset = address
        # An offset wraps round at the width of the register that it is added to.
        pointer = TYPES["u32" if type(base) is Register and base.dtype.itemsize == 4 else "s64"]
        read, offset = self._reader(base, pointer), constant(offset, pointer)
        return lambda group: (read(group) + offset).astype(np.int64, copy=False)

    def access(self, operands, name, space, count, kind):
        storing, dtype, count = name == "st", TYPES[kind], int(count or 1)
        address, values = _listed(operands, 2) if storing else reversed(_listed(operands, 2))
        values = _listed(values, count)
        if type(address) is not Address or (storing and space == "const"):
            raise UnknownInstructionError("unknown kind of address")
        if type(address.base) is Variable and address.base.space == space == "param" and not storing:
            return self._parameter(*address, values, dtype)
        addresses, space = self._addresses(address), _space(space, address)
        if storing:
            reads = [self._reader(value, dtype) for value in values]
            return lambda group: memory.store(group, space, addresses(group), [each(group) for each in reads])
        writes = [self._writer(value, dtype) for value in values]
        return _assign(writes, lambda group: memory.load(group, space, addresses(group), dtype, count))

    def atomic(self, operands, instruction, space, name, kind):
        operands = operands if instruction == "atom" else [None, *operands]
        target, address, *sources = _listed(operands, 4 if name == "cas" else 3)
        addresses, space = self._addresses(address), _space(space, address)
        function = atomics.function_of(name, kind, space)
        reads = [self._reader(source, TYPES[kind]) for source in sources]
        write = self._writer(target, TYPES[kind])

        def run(group):
            write(group, atomics.update(group, space, addresses(group), function, [read(group) for read in reads]))

        return run

    def fence(self, operands):
        """Every store is seen at once, so that a fence has nothing to do."""
        _listed(operands, 0)
        return lambda group: None

    def convert_address(self, operands, to_space, space):
        window = memory.WINDOWS[space.partition("::")[0]]
        return self._compute(operations.find("sub.u64" if to_space else "add.u64"), [*operands, window])

    def map_address(self, operands, is_shared, kind):
        target, address, rank = _listed(operands, 3)
        if not is_shared and kind == "u32":
            raise UnknownInstructionError("a generic address has 64 bits")
        dtype, window = TYPES[kind], 0 if is_shared else memory.WINDOWS["shared"]
        read_address, read_rank = self._reader(address, dtype), self._reader(rank, TYPES["u32"])
        write = self._writer(target, dtype)

        def run(group):
            ranks, size = read_rank(group), group.batch.cluster_size
            if (is_outside := ranks >= size).any():
                raise OverrunError(f"a cluster of {size} has no block {ranks[is_outside][0]}", is_outside.argmax())
            within = read_address(group) % memory.RANK_SPACING
            write(group, window + (ranks.astype(dtype) + 1) * memory.RANK_SPACING + within)

        return run

    def block_barrier(self, operands):
        if operands != [0]:
            raise UnknownInstructionError("only barrier 0, of the whole block, is known")
        self.ready = lambda group: group.batch.all_here(group.ids)
        return lambda group: group.batch.clocks.sync_block(group.ids)

    def reducing_barrier(self, operands, name, kind):
        target, barrier, flag = _listed(operands, 3)
        synchronise = self.block_barrier([barrier])
        read, write = self._reader(flag, TYPES["pred"]), self._writer(target, TYPES[kind])

        def run(group):
            synchronise(group)
            block = group.batch.block_of[group.ids]
            ayes = np.bincount(block, np.broadcast_to(read(group), block.size)).astype(np.uint32)[block]
            write(group, {"popc": ayes, "or": ayes > 0, "and": ayes == np.bincount(block)[block]}[name])

        return run

    def cluster_barrier(self, operands, half, is_aligned):
        _listed(operands, 0)
        if half.startswith("arrive"):
            self.ready = warps.are_converged if is_aligned else None
            return lambda group: group.batch.clocks.arrive(group.ids, releases=half != "arrive.relaxed")

        def ready(group):
            have_arrived = group.batch.clocks.have_arrived(group.ids)
            return have_arrived & warps.are_converged(group) if is_aligned else have_arrived

        self.ready = ready
        return lambda group: group.batch.clocks.wait(group.ids)

    def multiply_matrices(self, operands, depth, kind):
        targets, a, b, c = _listed(operands, 4)
        fragments = [(a, int(depth) // 4, "b32"), (b, int(depth) // 8, "b32"), (c, 4, "f32")]
        reads = [[self._reader(each, TYPES[of]) for each in _listed(names, count)] for names, count, of in fragments]
        writes = [self._writer(target, TYPES["f32"]) for target in _listed(targets, 4)]
        self.ready = warps.are_whole

        def compute(group):
            return matrices.multiply(group, kind, *([read(group) for read in fragment] for fragment in reads))

        return _assign(writes, compute)

    def multiply_in_warpgroup(self, operands, columns, kind):
        targets, a, b, *flags = operands
        is_in_registers = type(a) is list
        # Whether it adds, the signs, and whether A, unless it is in registers, and B have their terms down the rows.
        if flags[0] not in (0, 1) or flags[1:-1] != ([1, 1] if is_in_registers else [1, 1, 0]):
            raise UnknownInstructionError("unknown options")
        targets = _listed(targets, int(columns) // 2)
        read_a = [
            self._reader(each, TYPES["b32" if is_in_registers else "u64"])
            for each in _listed(a, 4 if is_in_registers else 1)
        ]
        read_b = self._reader(b, TYPES["u64"])
        read_sums = [self._reader(target, TYPES["f32"]) for target in targets if flags[0]]
        writes = [self._writer(target, TYPES["f32"]) for target in targets]
        self.ready = warps.are_whole

        def compute(group):
            left, sums = [read(group) for read in read_a], [read(group) for read in read_sums]
            left = left if is_in_registers else left[0]
            return warpgroups.multiply(group, kind, left, read_b(group), sums, int(columns), flags[-1])

        return _assign(writes, compute)

    def order_products(self, operands):
        self.ready = warps.are_whole
        return lambda group: None

    def load_matrices(self, operands, count, transposes):
        targets, address = _listed(operands, 2)
        addresses = self._addresses(address)
        writes = [self._writer(target, TYPES["b32"]) for target in _listed(targets, int(count))]
        self.ready = warps.are_whole
        return _assign(writes, lambda group: matrices.load(group, addresses(group), int(count), transposes))

    def copy(self, operands, cache):
        if len(operands) == 3:
            operands = [*operands, operands[2]]
        target, source, width, size = _listed(operands, 4)
        if width not in ((4, 8, 16) if cache == "ca" else (16,)):
            raise UnknownInstructionError("unknown size of copy")
        targets, sources = self._addresses(target), self._addresses(source)
        # In place of the size there may be a predicate, which says to ignore the source.
        is_predicate = type(size) is Not or (type(size) is Register and size.dtype == TYPES["pred"])
        read = self._reader(size, TYPES["pred" if is_predicate else "u32"])

        def run(group):
            sizes = np.where(read(group), 0, width) if is_predicate else read(group)
            copies.copy(group, targets(group), sources(group), width, sizes)

        return run

    def _parameter(self, variable, offset, targets, dtype):
        width = dtype.itemsize * len(targets)
        if not 0 <= offset <= variable.size - width:
            raise OverrunError(f"{width} bytes at offset {offset} overrun {variable.size} bytes")
        if offset % width:
            raise MisalignedError(f"{offset} is not a multiple of {width}")
        writes = [self._writer(target, dtype) for target in targets]
        return _assign(writes, lambda group: group.batch.arguments[variable][offset:][:width].view(dtype)[:, None])


# The instructions that are more than a function of their operands. Each method is given its pattern's groups.
_FAMILIES = [
    (_ACCESS, Step.access),
    (_CVTA, Step.convert_address),
    (_MMA, Step.multiply_matrices),
    (_WGMMA, Step.multiply_in_warpgroup),
    (_WGMMA_ORDER, Step.order_products),
    (_LDMATRIX, Step.load_matrices),
    (_COPY, Step.copy),
    (_ATOMIC, Step.atomic),
    (_FENCE, Step.fence),
    (_MAPA, Step.map_address),
    (_BLOCK_BARRIER, Step.block_barrier),
    (_REDUCING_BARRIER, Step.reducing_barrier),
    (_CLUSTER_BARRIER, Step.cluster_barrier),
]


def _space(named, address):
    """The space that an instruction uses, or None if its addresses are generic."""
    if named is None and type(address.base) is Variable:
        named = address.base.space
    return {"const": "global", "param": "local", "shared::cta": "shared"}.get(named, named)


def _copy_groups(opcode, operands):
    commits, waits = opcode != "cp.async.wait_group", opcode != "cp.async.commit_group"
    (allowed,) = _listed([0, *operands] if commits else operands, 1)
    if type(allowed) is not int:
        raise UnknownInstructionError("the number of groups must be a constant")

    def run(group):
        if commits:
            group.batch.copies.commit(group.ids)
        if waits:
            group.batch.copies.wait(group.ids, allowed)

    return run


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
        # Warps that are whole at the start of a block stay so, and a run of tensor-core instructions is one block.
        if step.ready and not (step.ready is blocks[-1].ready is warps.are_whole):
            begin()
            blocks[-1].ready = step.ready
        if instruction.is_counted:
            blocks[-1].opcodes[instruction.opcode] += 1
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
