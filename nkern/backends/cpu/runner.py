"""The native loop that runs a list of launches, and lets worker threads take tiles of each.

A launch is a record of int64: `HEADER`, then the batch extents; then for each operand its `PLACE` and its batch
strides; then the kernel's parameters. Records never change, so any thread may run them. What differs from call to
call is in the argument table, whose first slot is the address of the scratch memory. An operand's `array` slot says
where its address can be read, and its `shift` slot holds the bytes to add besides its `offset`.

A shared launch has no code, and each of its tiles is some blocks. After its header come the positions in it at which
each tile's blocks begin; then the blocks, each the position of a record and a range of its tiles; then those records.

Each thread has a run of a launch's claims, so that it meets the same data from one kernel to the next, and then
helps with the others' runs. The caller publishes a launch by setting how many are left of each run. Whoever lowers
that number owns a claim, and only then reads which launch it is of. So the caller never waits for a worker to wake.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nkern.backends.cpu.emitter import SIGNATURE, Emitter, FunctionCode, Pointer
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec

HEADER = ("length", "code", "operands", "batch_axes", "rows", "columns", "row_step", "column_step", "tiles", "grain")
PLACE = ("array", "shift", "offset")

# The pool's shared state begins with its size. What different threads write has cache lines of its own.
_LINE = 128
_DONE, _ACTIVE, _LAUNCH, _LEFT = (index * _LINE for index in range(1, 5))

# A waiting thread yields its core after this many pauses.
_PAUSES = 256
# An idle worker sleeps after this many yields.
_YIELDS = 200


def shared_record(records: Sequence[Sequence[int]], tiles: Sequence[Sequence[tuple[int, int, int]]]) -> list[int]:
    """Return the record of a shared launch. A block is an index in `records`, and the bounds of that record's tiles."""
    bounds = list(itertools.accumulate((3 * len(blocks) for blocks in tiles), initial=len(HEADER) + len(tiles) + 1))
    starts = list(itertools.accumulate(map(len, records), initial=bounds[-1]))
    header = {"length": starts[-1], "tiles": len(tiles), "grain": 1}
    table = [number for blocks in tiles for index, first, last in blocks for number in (starts[index], first, last)]
    return [*(header.get(name, 0) for name in HEADER), *bounds, *table, *itertools.chain(*records)]


def pool_bytes(threads: int) -> int:
    return _LEFT + threads * _LINE


@dataclass(frozen=True)
class Runner(FunctionCode):
    """Determines `run(pool, batch, arguments)`. With a null pool, or one that another caller has, it runs alone.

    A batch is the number of its records, the scratch bytes for each thread, and the records. Slots that locate
    arrays hold the addresses of objects, in which `data_offset` is the offset of the address of the data.
    """

    data_offset: int
    signature = "ppp"

    def write(self, e: Emitter) -> None:
        pool, batch, arguments = e.arguments
        was_taken = Variable(e.int(1))
        # The first record follows the batch's two words.
        position = Variable(e.int(2))
        run_tiles = _tile_runner(e, self.data_offset)
        with e.when(pool.as_int().differs(0)):
            was_taken.value = (pool + _ACTIVE).atomic("xchg", 1)
        has_pool = was_taken.value.equals(0)
        with e.range(0, batch[0]):
            record = batch + position.value * 8
            position.value += _field(record, "length")
            tiles, grain = _field(record, "tiles"), _field(record, "grain")
            shared = has_pool & (tiles > grain)
            with e.when(~shared):
                run_tiles(record, arguments, arguments.follow(0), 0, tiles)
            with e.when(shared):
                claims = (tiles + grain - 1) // grain
                for index, x in enumerate([record.as_int(), arguments.as_int(), batch[1], claims]):
                    (pool + _LAUNCH + 8 * index).store(x)
                (pool + _DONE).atomic("xchg", 0)
                with e.range(0, pool[0]) as owner:
                    _left(pool, owner).atomic("xchg", _end(pool, claims, owner) - _end(pool, claims, owner - 1))
                _take_claims(e, pool, e.int(0), run_tiles)
                with e.repeat(lambda: (pool + _DONE).acquire() < claims):
                    _wait(e, lambda: (pool + _DONE).acquire() < claims)
        with e.when(has_pool):
            (pool + _ACTIVE).atomic("xchg", 0)


@dataclass(frozen=True)
class Worker(FunctionCode):
    """Determines `work(pool, thread)`, which returns once there has been nothing to do for about a millisecond."""

    data_offset: int
    signature = "pi"

    def write(self, e: Emitter) -> None:
        pool, thread = e.arguments
        idle = Variable(e.int(0))
        with e.repeat(lambda: idle.value < _YIELDS):
            _wait(e, lambda: _left(pool, thread).acquire() <= 0)
            idle.value += 1
            with e.when((_left(pool, thread).acquire() > 0) | (pool + _ACTIVE).acquire().differs(0)):
                idle.value = e.int(0)
                _take_claims(e, pool, thread, _tile_runner(e, self.data_offset))


def _field(record: Pointer, name: str) -> Vec:
    return record[HEADER.index(name)]


def _left(pool: Pointer, owner: Vec) -> Pointer:
    return pool + _LEFT + owner * _LINE


def _end(pool: Pointer, claims: Vec, owner: Vec) -> Vec:
    """Return where a thread's run of claims ends. Rounding up leaves the caller the first claim."""
    return (claims * (owner + 1) + pool[0] - 1) // pool[0]


def _wait(e: Emitter, waiting: Callable[[], Vec]) -> None:
    """Spin briefly, then offer the core to another thread: a job may have more ranks than cores."""
    spins = Variable(e.int(0))
    with e.repeat(lambda: waiting() & (spins.value < _PAUSES)):
        spins.value += 1
        e.pause()
    with e.when(waiting()):
        e.external("sched_yield")


def _take_claims(e: Emitter, pool: Pointer, thread: Vec, run_tiles: Callable[..., None]) -> None:
    with e.range(0, pool[0]) as step:
        owner = (thread + step) % pool[0]
        with e.repeat(lambda: _left(pool, owner).acquire() > 0):
            # Threads that race past zero leave the count negative, which reads as none left.
            left = _left(pool, owner).atomic("sub", 1)
            with e.when(left > 0):
                launch = pool + _LAUNCH
                record, arguments = launch.follow(0), launch.follow(1)
                pitch, claims = launch[2], launch[3]
                first = (_end(pool, claims, owner) - left) * _field(record, "grain")
                last = (first + _field(record, "grain")).at_most(_field(record, "tiles"))
                run_tiles(record, arguments, arguments.follow(0) + thread * pitch, first, last)
                (pool + _DONE).atomic("add", 1)


def _tile_runner(emitter: Emitter, data_offset: int) -> Callable[..., None]:
    def body(e: Emitter, record: Pointer, arguments: Pointer, scratch: Pointer, first: Vec, last: Vec) -> None:
        operands, axes, rows, columns, row_step, column_step = (_field(record, name) for name in HEADER[2:8])
        extents = record + 8 * len(HEADER)
        entry_size = axes + len(PLACE)
        table = extents + axes * 8
        addresses = e.stack(operands * 8)
        down = (rows + row_step - 1) // row_step
        across = (columns + column_step - 1) // column_step
        kernel = record.follow(HEADER.index("code"))
        with e.range(first, last) as tile:
            with e.range(0, operands) as operand:
                entry = table + operand * entry_size * 8
                data = (arguments.follow(entry[0]) + data_offset)[0]
                (addresses + operand * 8).store(data + arguments[entry[1]] + entry[2])
            item = Variable(tile // (down * across))
            with e.range(0, axes) as back:
                axis = axes - 1 - back
                position = item.value % extents[axis]
                item.value //= extents[axis]
                with e.range(0, operands) as operand:
                    stride = table[operand * entry_size + len(PLACE) + axis]
                    (addresses + operand * 8).store(addresses[operand] + position * stride)
            row = tile // across % down * row_step
            column = tile % across * column_step
            bounds = [row, (row + row_step).at_most(rows), column, (column + column_step).at_most(columns)]
            e.call_at(kernel, SIGNATURE, [addresses, table + operands * entry_size * 8, *bounds, scratch])

    def either(e: Emitter, record: Pointer, arguments: Pointer, scratch: Pointer, first: Vec, last: Vec) -> None:
        run = e.helper("pppii", body)
        is_shared = _field(record, "code").equals(0)
        with e.when(~is_shared):
            run(record, arguments, scratch, first, last)
        with e.when(is_shared), e.range(record[first + len(HEADER)], record[last + len(HEADER)], 3) as at:
            run(record + record[at] * 8, arguments, scratch, record[at + 1], record[at + 2])

    return emitter.helper("pppii", either)
