"""Transfers through shared memory among the members on one machine: patterns as programs of the lockstep loop."""

import itertools
import math
import mmap
import os
from collections.abc import Sequence

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import lockstep
from nkern.backends.cpu.lockstep import LOCAL, MERGE, PUT, SENDER, SOURCE, TAKE, TARGET, Move
from nkern.comm.transports import merging
from nkern.comm.transports.mapping import can_pull, share_memory
from nkern.comm.transports.mpi_messages import MpiMessages
from nkern.comm.transports.patterns import Block, Broadcast, Exchange, Pattern, Reduce, span, spans
from nkern.comm.transports.transfer import Transfer, Transport, segment_count
from nkern.infer.dtypes import Array, DType

NAME = "shared memory"

_PAGE = 4096
_CACHE_LINE = 64

# A slot has a chunk for each member. It stays in L2, unless that would make the chunks too small to be worth a step.
_SLOT = 2**18
_LEAST_CHUNK = 2**12
# A broadcast takes several steps, so that the sender's copying overlaps the others'.
_BROADCAST_STEPS = 8
_LEAST_BROADCAST_CHUNK = 2**13
# Up to this many bytes in all, every member merges the whole, which saves a step.
_ONE_ROUND = 2**15
# A target of this size would push everything else out of the caches.
_STREAMS_FROM = 2**23
# Blocks of this size are pulled where that is allowed. Below it the system call costs more than the second copy.
_PULLED_FROM = 2**15
_PULLED_CHUNK = 2**24

_CLOSED = lockstep.State._fields.index("closed")
_ROUNDS = lockstep.State._fields.index("rounds")

# What a member does before each barrier, what it does after it, and the size of a typical block.
_Moves = tuple[list[Move], list[Move], int]


class ShmChannel(Transport[Array]):
    """The shared memory of some members, which carries one transfer at a time.

    It holds a page for the barrier's counter, then each member's counts of pending keys, and two slots for each member.

    Attributes:
        transfer: the lockstep loop.
    """

    def __init__(self, mapping: mmap.mmap, group_rank: int, size: int, may_pull: bool) -> None:
        self.transfer = lockstep.built_in()
        self._group_rank = group_rank
        self._size = size
        self._may_pull = may_pull
        self._memory = np.frombuffer(mapping, np.uint8)
        counts = self._memory[_PAGE:].view(np.int32)
        self._pending = counts[group_rank * lockstep.KEY_BUCKETS : (group_rank + 1) * lockstep.KEY_BUCKETS].data
        start = memory.address(self._memory)
        state = lockstep.State(
            size=size,
            group_rank=group_rank,
            counter=start,
            pending=start + _PAGE,
            slots=start + _first_slot(size),
            slot_bytes=_slot_bytes(size),
            array_type=id(np.ndarray),
            process=os.getpid(),
        )
        self._state = np.array(state, np.int64)

    @classmethod
    def open(cls, messages: MpiMessages, transfer: Transfer) -> "ShmChannel | None":
        """Return the channel of these members, or None on all of them if shared memory is short."""
        size = messages.size
        mapping = share_memory(messages, _first_slot(size) + 2 * size * _slot_bytes(size), transfer)
        return None if mapping is None else cls(mapping, messages.group_rank, size, can_pull(messages, transfer))

    def count_pending(self, key_id: int, change: int) -> None:
        """Change this member's count of a key's unsettled instances. While it has any, the fast path declines."""
        self._pending[key_id % lockstep.KEY_BUCKETS] += change

    def close(self) -> None:
        """Decline every transfer from now on."""
        self._state[_CLOSED] = 1

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        program = self.program(pattern, source.nbytes, target.shape, target.dtype)
        self.drive(program, source, target, transfer, lockstep.DECLINED)

    def drive(self, program: Array, source: Array, target: Array, transfer: Transfer, status: int) -> None:
        """Take a program from `status` to its end."""
        transfer.transports.add(NAME)
        base_mode = lockstep.BACKGROUND if transfer.in_background else 0

        def is_done() -> bool:
            nonlocal status
            rounds_before = self._state[_ROUNDS]
            mode = base_mode | lockstep.RESUME if status == lockstep.PAUSED else base_mode
            if status != lockstep.UNREADABLE:
                status = self.transfer(program, source, target, transfer.order, mode, [], [0])
            if status == lockstep.UNREADABLE:
                raise OSError("another member's array could not be read")
            transfer.report(status == lockstep.PAUSED and self._state[_ROUNDS] > rounds_before)
            return status == lockstep.DONE

        transfer.wait(is_done)

    def program(
        self, pattern: Pattern, source_bytes: int, shape: Sequence[int], dtype: DType, digests: Sequence[int] = (0, 0)
    ) -> Array:
        """Return this member's program, for a target of this shape."""
        is_broadcast = isinstance(pattern, Broadcast)
        is_sender = isinstance(pattern, Broadcast) and pattern.root == self._group_rank
        if isinstance(pattern, Broadcast) and not is_sender:
            pattern = pattern._replace(root=SENDER)
        if isinstance(pattern, Reduce):
            puts, takes, scale = self._reduction(pattern)
            pulls = False
        else:
            exchange = pattern.as_exchange(self._group_rank, self._size)
            puts, takes, scale = self._exchange(exchange)
            # The two copies of a broadcast that streams run side by side, so a pull would gain nothing.
            is_streamed_broadcast = is_broadcast and scale >= _STREAMS_FROM
            pulls = self._may_pull and exchange.is_plain and scale >= _PULLED_FROM and not is_streamed_broadcast
        moves = [*puts, *takes]
        slot_chunk = self._chunk(scale, is_broadcast)
        chunk = _PULLED_CHUNK if pulls else slot_chunk
        steps = max((move.lag + segment_count(move.nbytes, chunk) for move in moves), default=0)
        target_bytes = math.prod(shape) * dtype.itemsize
        header = lockstep.Program(
            state=memory.address(self._state),
            digest0=digests[0],
            digest1=digests[1],
            steps=steps + 1 if pulls else steps,
            stride=slot_chunk if any(put.part for put in puts) else 0,
            sends=is_sender,
            senders=1 if is_broadcast else 0,
            chunk=chunk,
            puts=len(puts),
            moves=len(moves),
            merge=merging.address(pattern) if isinstance(pattern, Reduce) else 0,
            divisor=pattern.divisor if isinstance(pattern, Reduce) else 0,
            streams=target_bytes >= _STREAMS_FROM,
            pulls=pulls,
            may_alias=not isinstance(pattern, Exchange),
            source_bytes=source_bytes,
            target_bytes=target_bytes,
            target_dtype=id(dtype),
            target_axes=len(shape),
        )
        return np.array([*header, *itertools.chain(*moves), *shape], np.int64)

    def _chunk(self, scale: int, is_broadcast: bool) -> int:
        wanted = max(scale // _BROADCAST_STEPS, _LEAST_BROADCAST_CHUNK) if is_broadcast else max(scale, _LEAST_CHUNK)
        return min(_rounded_up(wanted, _CACHE_LINE), _largest_chunk(self._size))

    def _exchange(self, pattern: Exchange) -> _Moves:
        own = self._group_rank
        sends = dict(pattern.sends)
        receives = dict(pattern.receives)
        own_source = sends.pop(own, None)
        own_target = receives.pop(own, None)
        # A block that every reader wants is put once.
        if len(set(sends.values())) == 1:
            sends = {0: sends.popitem()[1]}
        puts = [_move(PUT, SOURCE, block, own, part) for part, block in sends.items()]
        takes = [_move(TAKE, TARGET, block, peer, own) for peer, block in receives.items()]
        if own_source is not None and own_target is not None:
            if own_source.is_flat:
                takes.insert(0, _move(TAKE, TARGET, own_target, LOCAL, own_source.offset))
            else:
                takes.insert(0, _move(PUT, SOURCE, own_source, LOCAL, own_target.offset))
        return puts, takes, pattern.scale

    def _reduction(self, pattern: Reduce) -> _Moves:
        own = self._group_rank
        if pattern.cuts is None and (self._size == 2 or pattern.nbytes * self._size <= _ONE_ROUND):
            whole = span(0, pattern.nbytes)
            return [_move(PUT, SOURCE, whole, own, 0)], [_move(MERGE, TARGET, whole, LOCAL, 0)], pattern.nbytes
        parts = spans(pattern.parts(self._size))
        others = [(peer, part) for peer, part in enumerate(parts) if peer != own]
        merged = span(0, parts[own].nbytes) if pattern.cuts else parts[own]
        puts = [_move(PUT, SOURCE, part, own, peer) for peer, part in others]
        takes = [_move(MERGE, TARGET, merged, LOCAL, parts[own].offset)]
        if pattern.cuts is None:
            # What is merged in one step is handed round in the next.
            puts.append(_move(PUT, TARGET, merged, own, own, lag=1))
            takes += [_move(TAKE, TARGET, part, peer, peer, lag=1) for peer, part in others]
        return puts, takes, max(part.nbytes for part in parts)


def _move(kind: int, array: int, block: Block, peer: int, part: int, lag: int = 0) -> Move:
    return Move(kind, lag, array, *block, peer, part)


def _rounded_up(nbytes: int, unit: int) -> int:
    return segment_count(nbytes, unit) * unit


def _largest_chunk(size: int) -> int:
    return max(_SLOT // size // _CACHE_LINE * _CACHE_LINE, _LEAST_CHUNK)


def _first_slot(size: int) -> int:
    pending_bytes = size * lockstep.KEY_BUCKETS * np.dtype(np.int32).itemsize
    return _PAGE + _rounded_up(pending_bytes, _PAGE)


def _slot_bytes(size: int) -> int:
    return _PAGE + size * _largest_chunk(size)
