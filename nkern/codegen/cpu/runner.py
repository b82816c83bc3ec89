"""The native loop that runs a list of launches, and lets worker threads take tiles of each.

A launch is a record of int64: `HEADER`, then the batch extents; then for each operand its slot, its offset and
its batch strides; then the kernel's parameters. A slot is a position in the table of addresses that each call
supplies, so records never change and any thread may run them.

The caller publishes a launch by setting the number of claims that are left. Whoever lowers that number owns a
claim, and only then reads which launch it is of. The caller claims too, so it never waits for a worker to wake.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from nkern.codegen.cpu.emitter import POINTER, Emitter, Pointer, Variable
from nkern.codegen.cpu.rows import SIGNATURE
from nkern.codegen.cpu.target import Target
from nkern.codegen.cpu.vectors import Vec, declared
from nkern.infer import dtypes

HEADER = ("length", "code", "operands", "batch_axes", "rows", "columns", "row_step", "column_step", "tiles", "grain")

# The team's shared state, as offsets in bytes. Counters that different threads write have lines of their own.
_LEFT, _DONE, _ACTIVE, _LAUNCH = 0, 128, 256, 384
TEAM_BYTES = 512

# A waiting thread yields its core after this many pauses. An idle worker sleeps after this many yields.
_PAUSES = 64
_YIELDS = 1000


@dataclass(frozen=True)
class Runner:
    """Determines `run(records, count, slots, scratch, scratch_pitch, team)`. With a null team it runs alone."""

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "pippip")
        records, count, slots, scratch, pitch, team = e.arguments
        has_team, position = team.as_int().differs(0), Variable(e.int(0))
        run_tiles = e.helper("pppii", _run_tiles)
        with e.when(has_team):
            _atomic(team + _ACTIVE, "xchg", 1)
        with e.range(0, count):
            record = records + position.value * 8
            position.value += _field(record, "length")
            tiles, grain = _field(record, "tiles"), _field(record, "grain")
            shared = has_team & (tiles > grain)
            with e.when(~shared):
                run_tiles(record, slots, scratch, 0, tiles)
            with e.when(shared):
                claims = (tiles + grain - 1) // grain
                for index, x in enumerate([record.as_int(), slots.as_int(), scratch.as_int(), pitch, claims]):
                    (team + _LAUNCH + 8 * index).store(x)
                _atomic(team + _DONE, "xchg", 0)
                _atomic(team + _LEFT, "xchg", claims)
                _take_claims(e, team, e.int(0), run_tiles)
                with e.repeat(lambda: _read(team + _DONE) < claims):
                    _wait(e, lambda: _read(team + _DONE) < claims)
        with e.when(has_team):
            _atomic(team + _ACTIVE, "xchg", 0)
        return e.finish()


@dataclass(frozen=True)
class Worker:
    """Determines `work(team, thread)`, which returns once there has been nothing to do for about a millisecond."""

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "pi")
        team, thread = e.arguments
        idle = Variable(e.int(0))
        with e.repeat(lambda: idle.value < _YIELDS):
            _wait(e, lambda: _read(team + _LEFT) <= 0)
            idle.value += 1
            with e.when((_read(team + _LEFT) > 0) | _read(team + _ACTIVE).differs(0)):
                idle.value = e.int(0)
                _take_claims(e, team, thread, e.helper("pppii", _run_tiles))
        return e.finish()


def _field(record: Pointer, name: str) -> Vec:
    return record[HEADER.index(name)]


def _read(at: Pointer) -> Vec:
    builder = at.emitter.builder
    return Vec(builder, builder.load_atomic(at.ir, "acquire", 8, typ=ir.IntType(64)), dtypes.int64)


def _atomic(at: Pointer, op: str, value: Vec | int) -> Vec:
    """Apply a read-modify-write, and return what was there before."""
    operand = at.emitter.int(value)
    return operand.like(operand.builder.atomic_rmw(op, at.ir, operand.ir, "acq_rel"))


def _wait(e: Emitter, waiting: Any) -> None:
    """Spin briefly, then offer the core to another thread: a job may have more ranks than cores."""
    spins = Variable(e.int(0))
    with e.repeat(lambda: waiting() & (spins.value < _PAUSES)):
        spins.value += 1
        if e.target.triple.startswith("x86_64"):
            declared(e.builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    with e.when(waiting()):
        declared(e.builder, "sched_yield", ir.IntType(32), [])


def _take_claims(e: Emitter, team: Pointer, thread: Vec, run_tiles: Any) -> None:
    with e.repeat(lambda: _read(team + _LEFT) > 0):
        # Threads that race past zero leave the count negative, which reads as none left.
        left = _atomic(team + _LEFT, "sub", 1)
        with e.when(left > 0):
            launch = team + _LAUNCH
            record, grain = launch.follow(0), _field(launch.follow(0), "grain")
            first = (launch[4] - left) * grain
            last = (first + grain).at_most(_field(record, "tiles"))
            run_tiles(record, launch.follow(1), launch.follow(2) + thread * launch[3], first, last)
            _atomic(team + _DONE, "add", 1)


def _run_tiles(e: Emitter, record: Pointer, slots: Pointer, scratch: Pointer, first: Vec, last: Vec) -> None:
    operands, axes, rows, columns, row_step, column_step = (_field(record, name) for name in HEADER[2:8])
    extents = record + 8 * len(HEADER)
    table = extents + axes * 8
    parameters = table + operands * (axes + 2) * 8
    allocated = e.builder.alloca(POINTER, operands.ir)
    allocated.type = POINTER
    addresses = Pointer(e, allocated)
    down, across = (rows + row_step - 1) // row_step, (columns + column_step - 1) // column_step
    kernel = record.follow(HEADER.index("code")).ir
    kernel.type = ir.FunctionType(
        ir.VoidType(), [POINTER if c == "p" else ir.IntType(64) for c in SIGNATURE]
    ).as_pointer()
    with e.range(first, last) as tile:
        with e.range(0, operands) as operand:
            entry = table + operand * (axes + 2) * 8
            (addresses + operand * 8).store(slots[entry[0]] + entry[1])
        item = Variable(tile // (down * across))
        with e.range(0, axes) as back:
            axis = axes - 1 - back
            position = item.value % extents[axis]
            item.value //= extents[axis]
            with e.range(0, operands) as operand:
                (addresses + operand * 8).store(addresses[operand] + position * table[operand * (axes + 2) + 2 + axis])
        row, column = tile // across % down * row_step, tile % across * column_step
        bounds = [row, (row + row_step).at_most(rows), column, (column + column_step).at_most(columns)]
        e.call(kernel, [addresses, parameters, *bounds, scratch])
