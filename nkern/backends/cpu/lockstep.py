"""The native loop in which several processes pass arrays through a fixed amount of shared memory.

Each process has two slots, which it fills in turn. In a step it puts a chunk of each of its blocks in its slot,
waits at a barrier, and takes chunks from the others' slots. Whoever has passed a barrier knows that all have
finished with the slots of the step before, so one counter is all the synchronisation there is.

A slot begins with a header that says which transfer it belongs to. After the first barrier everyone compares all the
headers, so either all go on or none does. A process that has waited too long takes back its arrival with a
compare-and-swap, which fails if the last one has come. So a transfer that is declined has had no effect.

A program that `pulls` puts only each chunk's address, and its readers copy the bytes straight from its memory. That
takes one copy instead of two, and one more barrier at the end, after which the source is free.

The loop is a Python built-in, since a call through ctypes would take longer than a small transfer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nkern.arrays import memory
from nkern.backends.cpu import merge
from nkern.backends.cpu.emitter import LINE, Emitter, FunctionCode, Pointer, Record
from nkern.backends.cpu.loader import Code, load
from nkern.backends.cpu.objects import AXES, CONTIGUOUS, DATA, DTYPE, EXTENTS, FLAGS, TYPE, WRITABLE, as_built_in, c_int
from nkern.backends.cpu.target import Target, host_target
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import Array


class State(NamedTuple):
    """What a process keeps to itself, as an array of int64.

    Attributes:
        counter, pending, slots: addresses in the shared memory.
        array_type: the address of `np.ndarray`.
        busy: whether a transfer is running or paused.
        rounds: how many barriers the processes have passed.
        streamed_puts: how many more puts will bypass the caches.
    """

    size: int
    group_rank: int
    counter: int
    pending: int
    slots: int
    slot_bytes: int
    array_type: int
    process: int
    busy: int = 0
    closed: int = 0
    rounds: int = 0
    step: int = 0
    streamed_puts: int = 0


class Program(NamedTuple):
    """One process's part in a transfer, as int64. Its moves follow, the puts first, and then the target's extents.

    Attributes:
        state, merge, target_dtype: addresses.
        stride: the bytes from one reader's part of a slot to the next, or zero if all read the same.
        sends: whether this process is a broadcast's root. There must be as many roots as `senders`.
        streams: whether writes to the target bypass the caches.
        may_alias: whether the target may be the source.
    """

    state: int
    digest0: int
    digest1: int
    steps: int
    stride: int
    sends: bool
    senders: int
    chunk: int
    puts: int
    moves: int
    merge: int
    divisor: int
    streams: bool
    pulls: bool
    may_alias: bool
    source_bytes: int
    target_bytes: int
    target_dtype: int
    target_axes: int


class Move(NamedTuple):
    """A copy between a block of the source or target, which is runs of bytes a pitch apart, and a part of a slot.

    Attributes:
        kind: PUT, TAKE or MERGE.
        lag: how many steps late it runs.
        array: SOURCE or TARGET.
        peer: whose slot it is. SENDER is the one process that sends. LOCAL is no slot but this process's other array,
            and then `part` is an offset in that.
    """

    kind: int
    lag: int
    array: int
    offset: int
    nbytes: int
    run: int
    pitch: int
    peer: int
    part: int


PUT, TAKE, MERGE = range(3)
SOURCE, TARGET = range(2)
SENDER, LOCAL = -1, -2

# The start of a slot. Those of its words that a program has too are copied from there.
_HEADER = ("digest0", "digest1", "key", "steps", "stride", "sends", "process", "fingerprint")
_HEADER_BYTES = 8 * len(_HEADER)
_MOVE_BYTES = 8 * len(Move._fields)

# Each process has this many int32 counts of pending instances, and a key's low bits choose one.
KEY_BUCKETS = 256

# The flags of a mode.
FAST_PATH = 1  # Decline if any process has a pending instance in the key's bucket.
CHECKED = 2  # Test the arrays first.
RESUME = 4  # Go on after PAUSED.
BACKGROUND = 8  # Sleep instead of yielding.

# The statuses. DECLINED and UNFIT have had no effect. PAUSED and UNREADABLE come after the first barrier.
DONE, DECLINED, UNFIT, PAUSED, UNREADABLE, _RUNNING = range(6)

# A wait spins, then yields, then sleeps, and in the end returns to Python. The times are in nanoseconds.
_SPINS = 200
_YIELD_FOR = 5_000_000
_SPIN_IN_BACKGROUND = 20_000
_SLEEP = 30_000
_RETURN_AFTER = 25_000_000

# Where cores share no cache, as across AMD's chiplets, taking a line back from its reader is several times slower than
# writing to memory. So puts above a size are timed, and after one that is too slow the next few bypass the caches.
_TIMED_FROM = 2**12
_LEAST_BYTES_PER_NANOSECOND = 5
_STREAMED_PUTS = 24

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
        statuses, fingerprints = objects.follow(5), objects.follow(6)
        program = Record(words.follow(DATA), Program._fields)
        state = Record(program.follow("state"), State._fields)
        status = Variable(e.int(_RUNNING))
        is_new = (mode & RESUME).equals(0)
        busy = state.at + 8 * State._fields.index("busy")
        with e.when(is_new & state["closed"].differs(0)):
            status.value = e.int(DECLINED)
        with e.when((mode & CHECKED).differs(0)), e.when(~_arrays_fit(e, program, state, source, result)):
            status.value = e.int(UNFIT)
        with e.when(is_new & status.value.equals(_RUNNING)), e.when(busy.atomic("xchg", 1).differs(0)):
            status.value = e.int(DECLINED)
        with e.when(status.value.equals(_RUNNING)):
            state["step"] = select(is_new, e.int(0), state["step"])
            arrays = e.stack(16)
            arrays.store(source[DATA])
            (arrays + 8).store(result[DATA])
            held = e.external("PyList_GetItem", fingerprints, 0, result="p")
            given = e.external("PyLong_AsLongLong", held, result="i")
            fingerprint = Variable(given)
            thread = e.external("PyEval_SaveThread", result="p")
            _TransferEmitter(e, program, state, arrays, key, mode, fingerprint).run(status)
            e.external("PyEval_RestoreThread", thread)
            with e.when(fingerprint.value.differs(given)):
                adopted = e.external("PyLong_FromLongLong", fingerprint.value, result="p")
                e.external("PyList_SetItem", fingerprints, 0, adopted, result="i")
            busy.atomic("xchg", status.value.equals(PAUSED).to(dtypes.int64))
        boxed = e.external("PyLong_FromLongLong", status.value, result="p")
        e.external("PyList_Append", statuses, boxed)
        return e.finish(boxed)


# What `Attempt` is given, as int64. The program, the source and the target are addresses.
ATTEMPT = ("program", "source", "target", "key", "fingerprint", "status")


@dataclass(frozen=True)
class Attempt(FunctionCode):
    """Determines `attempt(record, _, _)`, by which native code tries the fast path on arrays that it knows to fit.

    The record is an `ATTEMPT`, whose status is left as it is if there is no program or the channel is not free.
    """

    signature = "ppp"

    def write(self, e: Emitter) -> None:
        record = Record(e.arguments[0], ATTEMPT)
        with e.when(record["program"].differs(0)):
            program = Record(record.follow("program"), Program._fields)
            state = Record(program.follow("state"), State._fields)
            busy = state.at + 8 * State._fields.index("busy")
            with e.when(state["closed"].equals(0)), e.when(busy.atomic("xchg", 1).equals(0)):
                state["step"] = 0
                arrays = record.at + 8 * ATTEMPT.index("source")
                status = Variable(e.int(_RUNNING))
                fingerprint = Variable(record["fingerprint"])
                _TransferEmitter(e, program, state, arrays, record["key"], e.int(FAST_PATH), fingerprint).run(status)
                record["status"] = status.value
                busy.atomic("xchg", status.value.equals(PAUSED).to(dtypes.int64))


def _arrays_fit(e: Emitter, program: Record, state: Record, source: Pointer, target: Pointer) -> Vec:
    """Return whether both are contiguous arrays, the same or apart, and the target is as the program expects."""
    fits = Variable(source[TYPE].equals(state["array_type"]) & target[TYPE].equals(state["array_type"]))
    with e.when(fits.value):
        wanted = CONTIGUOUS | WRITABLE
        axes = program["target_axes"]
        a, b = source[DATA], target[DATA]
        a_bytes, b_bytes = program["source_bytes"], program["target_bytes"]
        is_apart = a_bytes.equals(0) | (a + a_bytes <= b) | (b + b_bytes <= a)
        is_same = a.equals(b) & a_bytes.equals(b_bytes)
        fits.value = (
            (c_int(source, FLAGS) & CONTIGUOUS).differs(0)
            & (c_int(target, FLAGS) & wanted).equals(wanted)
            & target[DTYPE].equals(program["target_dtype"])
            & c_int(target, AXES).equals(axes)
            & (is_apart | (is_same & program["may_alias"].differs(0)))
        )
        extents = program.rest + program["moves"] * _MOVE_BYTES
        with e.when(fits.value), e.range(0, axes) as axis:
            fits.value &= target.follow(EXTENTS)[axis].equals(extents[axis])
    return fits.value


class _TransferEmitter:
    """Emits the steps of a transfer."""

    def __init__(
        self, e: Emitter, program: Record, state: Record, arrays: Pointer, key: Vec, mode: Vec, fingerprint: Variable
    ) -> None:
        self.e = e
        self.program = program
        self.state = state
        self.arrays = arrays
        self.key = key
        self.mode = mode
        self.fingerprint = fingerprint
        self.size = state["size"]
        self.group_rank = state["group_rank"]
        # Room for the addresses of a merge's pieces, a `timespec`, and two `iovec`s.
        self.sources = e.stack(self.size * 8)
        self.time = e.stack(16)
        self.ranges = e.stack(32)
        self.is_unreadable = Variable(e.constant(False, dtypes.bool_))
        self.copy = e.helper("ppii", _copy)

    def run(self, status: Variable) -> None:
        e, program, state = self.e, self.program, self.state
        with e.repeat(lambda: status.value.equals(_RUNNING)):
            self.step = state["step"]
            self.parity = state["rounds"] & 1
            status.value = select(self.step.equals(0), e.int(DECLINED), PAUSED)
            with e.when(~self._is_key_pending()):
                mine = self._slot(self.group_rank)
                own = {"key": self.key, "process": state["process"], "fingerprint": self.fingerprint.value}
                for name in _HEADER:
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

    def _slot(self, peer: Vec) -> Record:
        return Record(self.state.follow("slots") + (peer * 2 + self.parity) * self.state["slot_bytes"], _HEADER)

    def _part(self, peer: Vec, part: Vec) -> Pointer:
        slot = self._slot(peer)
        return slot.at + _HEADER_BYTES + part * slot["stride"]

    def _now(self) -> Vec:
        self.e.external("clock_gettime", _MONOTONIC, self.time)
        return self.time[0] * 10**9 + self.time[1]

    def _put(self) -> None:
        e, program, state = self.e, self.program, self.state
        is_large = (program["chunk"] > _TIMED_FROM) & program["pulls"].equals(0)
        streams = is_large & (state["streamed_puts"] > 0)
        start = Variable(e.int(0))
        with e.when(is_large & ~streams):
            start.value = self._now()
        nbytes = self._move(e.int(0), program["puts"], self.group_rank, streams.to(dtypes.int64))
        with e.when(streams):
            e.fence()
            state["streamed_puts"] -= (nbytes > 0).to(dtypes.int64)
        with e.when(is_large & ~streams & (nbytes > _TIMED_FROM)):
            is_slow = (self._now() - start.value) * _LEAST_BYTES_PER_NANOSECOND > nbytes
            state["streamed_puts"] = select(is_slow, e.int(_STREAMED_PUTS), 0)

    def _is_key_pending(self) -> Vec:
        e = self.e
        pending = Variable(e.int(0))
        with e.when((self.mode & FAST_PATH).differs(0) & self.step.equals(0)), e.range(0, self.size) as peer:
            index = peer * KEY_BUCKETS + (self.key & (KEY_BUCKETS - 1))
            pending.value |= (self.state.follow("pending") + index * 4).load(dtypes.int32).to(dtypes.int64)
        return pending.value.differs(0)

    def _barrier(self) -> Vec:
        """Arrive, and return whether everyone has. If not, this process has left again."""
        e = self.e
        counter = self.state.follow("counter")
        goal = (self.state["rounds"] + 1) * self.size
        in_background = (self.mode & BACKGROUND).differs(0)
        seen = Variable(counter.atomic("add", 1) + 1)
        spins = Variable(e.int(0))
        start = Variable(e.int(0))
        staying = Variable(e.constant(True, dtypes.bool_))
        with e.repeat(lambda: staying.value & (seen.value < goal)):
            spins.value += 1
            e.pause()
            with e.when(spins.value >= _SPINS):
                now = self._now()
                start.value = select(spins.value.equals(_SPINS), now, start.value)
                waited = now - start.value
                # A thread that yields to computation gets the core back only a whole time slice later.
                sleeps = waited > select(in_background, e.int(_SPIN_IN_BACKGROUND), _YIELD_FOR)
                with e.when(sleeps):
                    self.time.store(e.int(0))
                    (self.time + 8).store(e.int(_SLEEP))
                    e.external("nanosleep", self.time, 0)
                with e.when(~sleeps & ~in_background):
                    e.external("sched_yield")
                with e.when((waited > _RETURN_AFTER) | self._is_key_pending()):
                    staying.value = counter.replace(seen.value, seen.value - 1).differs(seen.value)
            seen.value = counter.acquire()
        return staying.value

    def _compare(self) -> tuple[Vec, Vec, Vec, Vec]:
        """Return whether the headers agree, the most steps that anyone needs, who sends, and their fingerprint."""
        e = self.e
        mine = self._slot(self.group_rank)
        differences, steps, senders, sender, known = (Variable(e.int(0)) for _ in range(5))
        with e.range(0, self.size) as peer:
            theirs = self._slot(peer)
            for name in ("digest0", "digest1", "key"):
                differences.value |= theirs[name] ^ mine[name]
            fingerprint = theirs["fingerprint"]
            known.value = select(known.value.equals(0), fingerprint, known.value)
            differences.value |= select(fingerprint.equals(0), e.int(0), fingerprint ^ known.value)
            steps.value = steps.value.at_least(theirs["steps"])
            senders.value += theirs["sends"]
            sender.value += theirs["sends"] * peer
        agreed = differences.value.equals(0) & senders.value.equals(self.program["senders"])
        return agreed, steps.value, sender.value, known.value

    def _move(self, first: Vec, last: Vec, sender: Vec, streams: Vec) -> Vec:
        """Make this step's share of some moves, and return its bytes."""
        e, program = self.e, self.program
        total = Variable(e.int(0))
        with e.range(first, last) as index:
            move = Record(program.rest + index * _MOVE_BYTES, Move._fields)
            start = (self.step - move["lag"]) * program["chunk"]
            count = (move["nbytes"] - start).at_most(program["chunk"])
            block = self.arrays.follow(move["array"]) + move["offset"]
            other = self.arrays.follow(1 - move["array"])
            local = other + move["part"] + start
            with e.when((start >= 0) & (count > 0)):
                with e.when(move["kind"].equals(MERGE)):
                    self._merge(block + start, local, count, streams)
                with e.when(move["kind"].differs(MERGE)):
                    peer = select(move["peer"].equals(SENDER), sender, move["peer"].at_least(0))
                    flat = _chosen(move["peer"].equals(LOCAL), local, self._part(peer, move["part"]))
                    pulls = program["pulls"].differs(0) & move["peer"].differs(LOCAL)
                    with e.when(~pulls):
                        self._copy_runs(move, block, flat, start, count, streams)
                    with e.when(pulls & move["kind"].equals(PUT)):
                        flat.store((block + start).as_int())
                    with e.when(pulls & move["kind"].equals(TAKE)):
                        self._pull(block + start, self._slot(peer)["process"], flat[0], count)
                total.value += count
        return total.value

    def _pull(self, target: Pointer, process: Vec, address: Vec, count: Vec) -> None:
        for index, word in enumerate([target.as_int(), count, address, count]):
            (self.ranges + 8 * index).store(word)
        pulled = self.e.external("process_vm_readv", process, self.ranges, 1, self.ranges + 16, 1, 0, result="i")
        self.is_unreadable.value |= pulled.differs(count)

    def _merge(self, out: Pointer, own: Pointer, count: Vec, streams: Vec) -> None:
        with self.e.range(0, self.size) as peer:
            piece = _chosen(peer.equals(self.group_rank), own, self._part(peer, self.group_rank))
            (self.sources + peer * 8).store(piece.as_int())
        arguments: list[Pointer | Int] = [out, self.sources, self.size, count, self.program["divisor"], streams]
        self.e.call_at(self.program.follow("merge"), merge.SIGNATURE, arguments)

    def _copy_runs(self, move: Record, block: Pointer, flat: Pointer, start: Vec, count: Vec, streams: Vec) -> None:
        run = move["run"]
        is_put = move["kind"].equals(PUT)
        done = Variable(self.e.int(0))
        row = Variable(start // run)
        within = Variable(start % run)
        with self.e.repeat(lambda: done.value < count):
            length = (run - within.value).at_most(count - done.value)
            here = block + row.value * move["pitch"] + within.value
            there = flat + done.value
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
            # The whole lines of the target lie between `head` and `done`.
            head = -target.as_int() & (LINE - 1)
            done.value = nbytes - ((nbytes - head) & (LINE - 1))
            e.external("memcpy", target, source, head, result="p")
            with e.range(head, done.value, LINE) as at:
                (source + at + 1024).prefetch()
                (target + at).stream((source + at).load(dtypes.int64, LINE // 8))
        e.external("memcpy", target + done.value, source + done.value, nbytes - done.value, result="p")


@functools.cache
def attempt() -> Code:
    """Return the function that `Attempt` determines."""
    return load(Attempt(), host_target())


@functools.cache
def built_in() -> Callable[[Array, object, object, int, int, list[int], list[int]], int]:
    """Return the function that `Lockstep` determines. Its arguments are not checked, beyond what its mode asks."""
    return as_built_in("transfer", Lockstep(memory.DATA_OFFSET))
