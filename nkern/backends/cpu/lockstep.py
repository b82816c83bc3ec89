"""The native loop in which several processes pass arrays through a fixed amount of shared memory.

Each process has a seat, and two slots that it fills in turn. In a step it puts a chunk of each of its blocks in its
slot, waits at a barrier, and takes chunks from the others' slots. Whoever has passed a barrier knows that all have
finished with the slots of the step before, so one counter is all the synchronisation there is.

A slot begins with a header that says which transfer it belongs to. After the first barrier everyone compares all the
headers, so either all go on or none does. A process that tires of waiting takes back its arrival with a
compare-and-swap, which fails if the last one has come. So a transfer that is declined has had no effect.

A program that `refers` puts only each chunk's address, and its readers pull the bytes straight from its memory. That
takes one copy instead of two, and one more barrier at the end, after which the source is free.

The loop is a Python built-in, since a call through ctypes would take longer than a small transfer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nkern.arrays import memory
from nkern.backends.cpu import merge
from nkern.backends.cpu.emitter import LINE, Emitter, Pointer, Record
from nkern.backends.cpu.objects import AXES, CONTIGUOUS, DATA, DTYPE, EXTENTS, FLAGS, TYPE, WRITABLE, as_built_in, c_int
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes

# Each of these records is an array of int64.
# What a process keeps to itself. `marks` and `slots` are addresses in the shared memory, as `counter` is.
STATE: tuple[str, ...] = (
    "busy",
    "closed",
    "rounds",
    "step",
    "size",
    "group_rank",
    "counter",
    "marks",
    "slots",
    "slot_bytes",
)
STATE += ("array_type", "process", "streamed_puts")
# The start of a slot. `stride` is from one reader's part to the next, and zero if all read the same.
HEADER = ("digest0", "digest1", "key", "steps", "stride", "sends", "process", "fingerprint")
# One process's part in a transfer. Its moves follow, the puts first, and then the target's extents.
PROGRAM: tuple[str, ...] = (
    "state",
    "digest0",
    "digest1",
    "steps",
    "stride",
    "sends",
    "senders",
    "chunk",
    "puts",
    "moves",
)
PROGRAM += ("merge", "divisor", "streams", "refers", "may_alias")
PROGRAM += ("source_bytes", "target_bytes", "target_dtype", "target_axes")
# A move copies between a block of the source or target (`array` 0 or 1), which is runs of bytes a pitch apart, and
# flat memory: `part` of the slot of `peer`. It runs `lag` steps late.
MOVE = ("kind", "lag", "array", "offset", "nbytes", "run", "pitch", "peer", "part")
PUT, TAKE, MERGE = range(3)
# A peer may also be the one process that sends, or this process's other array, with `part` as an offset in it.
SENDER, LOCAL = -1, -2

HEADER_BYTES = 64
# Each seat has this many int32 marks. An EXPRESS transfer is declined if anyone has marked its key's.
MARKS = 256

# Modes. CHECKED tests the arrays. RESUME goes on after PAUSED. BACKGROUND sleeps where it would yield.
EXPRESS, CHECKED, RESUME, BACKGROUND = 1, 2, 4, 8
DONE, DECLINED, UNFIT, PAUSED, UNREADABLE, _RUNNING = range(6)

# A wait spins, then yields, then sleeps, and in the end returns to Python. The times are in nanoseconds.
_SPINS = 200
_YIELD_FOR, _SPIN_IN_BACKGROUND, _NAP, _PATIENCE = 5_000_000, 20_000, 30_000, 25_000_000

# Where cores share no cache, as across AMD's chiplets, taking a line back from its reader is several times slower than
# writing to memory. So after a put of some size that takes more than a nanosecond for so many bytes, so many go there.
_TIMED_FROM, _BYTES_PER_NANOSECOND, _STREAMED_PUTS = 2**12, 5, 24

_MONOTONIC = 1


@dataclass(frozen=True)
class Lockstep:
    """Determines the built-in `transfer(program, source, target, key, mode, statuses, fingerprint)`.

    It returns a status, and also appends that to the list `statuses`, since a signal's exception would lose what it
    returns. The list `fingerprint` holds one integer. Those that are not 0 must be equal, and the others become it.
    """

    data_offset: int

    def emit(self, target: Target) -> Any:
        """Return the module."""
        e = Emitter(target, "ppi>p")
        objects = e.arguments[1]
        words, source, result = (objects.follow(index) + self.data_offset for index in range(3))
        key, mode = (e.external("PyLong_AsLongLong", objects.follow(index), result="i") for index in (3, 4))
        program = Record(words.follow(DATA), PROGRAM)
        state, status = Record(program.follow("state"), STATE), Variable(e.int(_RUNNING))
        is_new, busy = (mode & RESUME).equals(0), state.at + 8 * STATE.index("busy")
        with e.when(is_new & state["closed"].differs(0)):
            status.value = e.int(DECLINED)
        with e.when((mode & CHECKED).differs(0)), e.when(~_fit(e, program, state, source, result)):
            status.value = e.int(UNFIT)
        with e.when(is_new & status.value.equals(_RUNNING)), e.when(busy.atomic("xchg", 1).differs(0)):
            status.value = e.int(DECLINED)
        with e.when(status.value.equals(_RUNNING)):
            state["step"] = select(is_new, e.int(0), state["step"])
            arrays = e.stack(16)
            arrays.store(source[DATA])
            (arrays + 8).store(result[DATA])
            held = e.external("PyList_GetItem", objects.follow(6), 0, result="p")
            fingerprint = Variable(given := e.external("PyLong_AsLongLong", held, result="i"))
            thread = e.external("PyEval_SaveThread", result="p")
            _Transfer(e, program, state, arrays, key, mode, fingerprint).run(status)
            e.external("PyEval_RestoreThread", thread)
            with e.when(fingerprint.value.differs(given)):
                adopted = e.external("PyLong_FromLongLong", fingerprint.value, result="p")
                e.external("PyList_SetItem", objects.follow(6), 0, adopted, result="i")
            busy.atomic("xchg", status.value.equals(PAUSED).to(dtypes.int64))
        boxed = e.external("PyLong_FromLongLong", status.value, result="p")
        e.external("PyList_Append", objects.follow(5), boxed)
        return e.finish(boxed)


def _fit(e: Emitter, program: Record, state: Record, source: Pointer, target: Pointer) -> Vec:
    """Return whether both are contiguous arrays, the same or apart, and the target is as the program expects."""
    fits = Variable(source[TYPE].equals(state["array_type"]) & target[TYPE].equals(state["array_type"]))
    with e.when(fits.value):
        wanted, axes = CONTIGUOUS | WRITABLE, program["target_axes"]
        a, b, a_bytes, b_bytes = source[DATA], target[DATA], program["source_bytes"], program["target_bytes"]
        is_same = a.equals(b) & a_bytes.equals(b_bytes)
        fits.value = (
            (c_int(source, FLAGS) & CONTIGUOUS).differs(0)
            & (c_int(target, FLAGS) & wanted).equals(wanted)
            & target[DTYPE].equals(program["target_dtype"])
            & c_int(target, AXES).equals(axes)
            & (a_bytes.equals(0) | (a + a_bytes <= b) | (b + b_bytes <= a) | is_same & program["may_alias"].differs(0))
        )
        extents = program.at + 8 * len(PROGRAM) + program["moves"] * (8 * len(MOVE))
        with e.when(fits.value), e.range(0, axes) as axis:
            fits.value &= target.follow(EXTENTS)[axis].equals(extents[axis])
    return fits.value


class _Transfer:
    """Writes the steps of a transfer."""

    def __init__(
        self, e: Emitter, program: Record, state: Record, arrays: Pointer, key: Vec, mode: Vec, fingerprint: Variable
    ) -> None:
        self.e, self.program, self.state, self.arrays, self.key, self.mode = e, program, state, arrays, key, mode
        self.size, self.seat, self.fingerprint = state["size"], state["group_rank"], fingerprint
        self.sources, self.time, self.ranges = e.stack(self.size * 8), e.stack(16), e.stack(32)
        self.is_unreadable = Variable(e.constant(False, dtypes.bool_))
        self.copy = e.helper("ppii", _copy)

    def run(self, status: Variable) -> None:
        e, program, state = self.e, self.program, self.state
        with e.repeat(lambda: status.value.equals(_RUNNING)):
            self.step, self.parity = state["step"], state["rounds"] & 1
            status.value = select(self.step.equals(0), e.int(DECLINED), PAUSED)
            with e.when(~self._is_marked()):
                mine = self._slot(self.seat)
                own = {"key": self.key, "process": state["process"], "fingerprint": self.fingerprint.value}
                for name in HEADER:
                    mine[name] = own[name] if name in own else program[name]
                self._put()
                with e.when(self._barrier()):
                    state["rounds"] += 1
                    agreed, steps, sender, fingerprint = self._compare()
                    with e.when(agreed):
                        self.fingerprint.value = fingerprint
                        self._move(program["puts"], program["moves"], sender, program["streams"])
                        state["step"] = self.step + 1
                        status.value = select(self.step + 1 < steps, e.int(_RUNNING), DONE)
                        status.value = select(self.is_unreadable.value, e.int(UNREADABLE), status.value)
        with e.when(program["streams"].differs(0)):
            e.fence()

    def _slot(self, seat: Vec) -> Record:
        return Record(self.state.follow("slots") + (seat * 2 + self.parity) * self.state["slot_bytes"], HEADER)

    def _part(self, seat: Vec, part: Vec) -> Pointer:
        slot = self._slot(seat)
        return slot.at + HEADER_BYTES + part * slot["stride"]

    def _now(self) -> Vec:
        self.e.external("clock_gettime", _MONOTONIC, self.time)
        return self.time[0] * 10**9 + self.time[1]

    def _put(self) -> None:
        e, program, state = self.e, self.program, self.state
        is_large = (program["chunk"] > _TIMED_FROM) & program["refers"].equals(0)
        streams, start = is_large & (state["streamed_puts"] > 0), Variable(e.int(0))
        with e.when(is_large & ~streams):
            start.value = self._now()
        nbytes = self._move(e.int(0), program["puts"], self.seat, streams.to(dtypes.int64))
        with e.when(streams):
            e.fence()
            state["streamed_puts"] -= (nbytes > 0).to(dtypes.int64)
        with e.when(is_large & ~streams & (nbytes > _TIMED_FROM)):
            is_slow = (self._now() - start.value) * _BYTES_PER_NANOSECOND > nbytes
            state["streamed_puts"] = select(is_slow, e.int(_STREAMED_PUTS), 0)

    def _is_marked(self) -> Vec:
        e, marked = self.e, Variable(self.e.int(0))
        with e.when((self.mode & EXPRESS).differs(0) & self.step.equals(0)), e.range(0, self.size) as seat:
            index = seat * MARKS + (self.key & MARKS - 1)
            marked.value |= (self.state.follow("marks") + index * 4).load(dtypes.int32).to(dtypes.int64)
        return marked.value.differs(0)

    def _barrier(self) -> Vec:
        """Arrive, and return whether everyone has. If not, this process has left again."""
        e, counter = self.e, self.state.follow("counter")
        goal, in_background = (self.state["rounds"] + 1) * self.size, (self.mode & BACKGROUND).differs(0)
        seen, spins, start = Variable(counter.atomic("add", 1) + 1), Variable(e.int(0)), Variable(e.int(0))
        staying = Variable(e.constant(True, dtypes.bool_))
        with e.repeat(lambda: staying.value & (seen.value < goal)):
            spins.value += 1
            e.pause()
            with e.when(spins.value >= _SPINS):
                now = self._now()
                start.value = select(spins.value.equals(_SPINS), now, start.value)
                waited = now - start.value
                # A thread that yields to computation gets the core back only a whole time slice later.
                naps = waited > select(in_background, e.int(_SPIN_IN_BACKGROUND), _YIELD_FOR)
                with e.when(naps):
                    self.time.store(e.int(0))
                    (self.time + 8).store(e.int(_NAP))
                    e.external("nanosleep", self.time, 0)
                with e.when(~naps & ~in_background):
                    e.external("sched_yield")
                with e.when((waited > _PATIENCE) | self._is_marked()):
                    staying.value = counter.replace(seen.value, seen.value - 1).differs(seen.value)
            seen.value = counter.acquire()
        return staying.value

    def _compare(self) -> tuple[Vec, Vec, Vec, Vec]:
        """Return whether the headers agree, the most steps that anyone needs, who sends, and their fingerprint."""
        e, mine = self.e, self._slot(self.seat)
        differences, steps, senders, sender, known = (Variable(e.int(0)) for _ in range(5))
        with e.range(0, self.size) as seat:
            theirs = self._slot(seat)
            for name in ("digest0", "digest1", "key"):
                differences.value |= theirs[name] ^ mine[name]
            fingerprint = theirs["fingerprint"]
            known.value = select(known.value.equals(0), fingerprint, known.value)
            differences.value |= select(fingerprint.equals(0), e.int(0), fingerprint ^ known.value)
            steps.value = steps.value.at_least(theirs["steps"])
            senders.value += theirs["sends"]
            sender.value += theirs["sends"] * seat
        agreed = differences.value.equals(0) & senders.value.equals(self.program["senders"])
        return agreed, steps.value, sender.value, known.value

    def _move(self, first: Vec, last: Vec, sender: Vec, streams: Vec) -> Vec:
        """Make this step's share of some moves, and return its bytes."""
        e, program, total = self.e, self.program, Variable(self.e.int(0))
        with e.range(first, last) as index:
            move = Record(program.at + 8 * len(PROGRAM) + index * (8 * len(MOVE)), MOVE)
            start = (self.step - move["lag"]) * program["chunk"]
            count = (move["nbytes"] - start).at_most(program["chunk"])
            block, other = self.arrays.follow(move["array"]) + move["offset"], self.arrays.follow(1 - move["array"])
            local = other + move["part"] + start
            with e.when((start >= 0) & (count > 0)):
                with e.when(move["kind"].equals(MERGE)):
                    self._merge(block + start, local, count, streams)
                with e.when(move["kind"].differs(MERGE)):
                    peer = select(move["peer"].equals(SENDER), sender, move["peer"].at_least(0))
                    flat = _chosen(move["peer"].equals(LOCAL), local, self._part(peer, move["part"]))
                    refers = program["refers"].differs(0) & move["peer"].differs(LOCAL)
                    with e.when(~refers):
                        self._copy_runs(move, block, flat, start, count, streams)
                    with e.when(refers & move["kind"].equals(PUT)):
                        flat.store((block + start).as_int())
                    with e.when(refers & move["kind"].equals(TAKE)):
                        self._pull(block + start, self._slot(peer)["process"], flat[0], count)
                total.value += count
        return total.value

    def _pull(self, target: Pointer, process: Vec, address: Vec, count: Vec) -> None:
        for index, word in enumerate([target.as_int(), count, address, count]):
            (self.ranges + 8 * index).store(word)
        pulled = self.e.external("process_vm_readv", process, self.ranges, 1, self.ranges + 16, 1, 0, result="i")
        self.is_unreadable.value |= pulled.differs(count)

    def _merge(self, out: Pointer, own: Pointer, count: Vec, streams: Vec) -> None:
        with self.e.range(0, self.size) as seat:
            (self.sources + seat * 8).store(_chosen(seat.equals(self.seat), own, self._part(seat, self.seat)).as_int())
        arguments: list[Pointer | Int] = [out, self.sources, self.size, count, self.program["divisor"], streams]
        self.e.call_at(self.program.follow("merge"), merge.SIGNATURE, arguments)

    def _copy_runs(self, move: Record, block: Pointer, flat: Pointer, start: Vec, count: Vec, streams: Vec) -> None:
        run, is_put = move["run"], move["kind"].equals(PUT)
        done, row, within = Variable(self.e.int(0)), Variable(start // run), Variable(start % run)
        with self.e.repeat(lambda: done.value < count):
            length = (run - within.value).at_most(count - done.value)
            here, there = block + row.value * move["pitch"] + within.value, flat + done.value
            self.copy(_chosen(is_put, there, here), _chosen(is_put, here, there), length, streams)
            done.value += length
            row.value += 1
            within.value = self.e.int(0)


def _chosen(condition: Vec, a: Pointer, b: Pointer) -> Pointer:
    return Pointer(a.emitter, a.emitter.builder.select(condition.ir, a.ir, b.ir))


def _copy(e: Emitter, target: Pointer, source: Pointer, nbytes: Vec, streams: Vec) -> None:
    """The C library sees only a chunk, so it cannot know that the whole is too large to be worth caching."""
    with e.when(target.as_int().differs(source.as_int())):
        done = Variable(e.int(0))
        with e.when(streams.differs(0) & (nbytes >= 16 * LINE)):
            head = -target.as_int() & LINE - 1
            done.value = nbytes - (nbytes - head & LINE - 1)
            e.external("memcpy", target, source, head, result="p")
            with e.range(head, done.value, LINE) as at:
                (source + at + 1024).prefetch()
                (target + at).stream((source + at).load(dtypes.int64, LINE // 8))
        e.external("memcpy", target + done.value, source + done.value, nbytes - done.value, result="p")


@functools.cache
def built_in() -> Callable[[Any, Any, Any, int, int, list[int], list[int]], int]:
    """Return the function that `Lockstep` determines. Its arguments are not checked, beyond what its mode asks."""
    return as_built_in("transfer", Lockstep(memory.DATA_OFFSET))
