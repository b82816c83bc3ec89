"""Transfers through shared memory among the members on one machine: patterns as programs of the lockstep loop."""

import math
import mmap
import os
from collections.abc import Sequence

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import lockstep
from nkern.backends.cpu.lockstep import LOCAL, MERGE, PUT, SENDER, TAKE
from nkern.comm.transports import merging
from nkern.comm.transports.mapping import can_pull, share_memory
from nkern.comm.transports.mpi_messages import Messages
from nkern.comm.transports.patterns import Block, Broadcast, Exchange, Pattern, Reduce, span, spans
from nkern.comm.transports.transfer import Transfer
from nkern.infer.dtypes import Array, DType

_SOURCE, _TARGET = range(2)
_PAGE = 4096

# A slot has a chunk for each member. It stays in L2, unless that would make the chunks too small to be worth a step.
_SLOT, _LEAST_CHUNK = 2**18, 2**12
# Up to this many bytes in all, every member merges the whole, which saves a step.
_ONE_ROUND = 2**15
# A target of this size would push everything else out of the caches.
_STREAMS_FROM = 2**23

# Blocks of this size are pulled where that is allowed, so much at a time. Below it the system call costs more than the
# second copy. A broadcast that streams is the exception, since its two copies run side by side.
_PULLED_FROM, _PULLED_CHUNK = 2**15, 2**24

_Move = tuple[int, ...]


class ShmChannel:
    """The shared memory of some members, which carries one transfer at a time.

    Attributes:
        marks: this group_rank's counts of keys that must not take the express.
        transfer: the lockstep loop.
    """

    def __init__(self, mapping: mmap.mmap, group_rank: int, size: int, pulls: bool) -> None:
        self.group_rank, self.size, self._pulls, self.transfer = group_rank, size, pulls, lockstep.built_in()
        self._memory = np.frombuffer(mapping, np.uint8)
        self.marks = self._memory[_PAGE:].view(np.int32)[group_rank * lockstep.MARKS :][: lockstep.MARKS].data
        start, (first_slot, slot_bytes) = memory.address(self._memory), _layout(size)
        state = {
            "size": size,
            "group_rank": group_rank,
            "counter": start,
            "marks": start + _PAGE,
            "array_type": id(np.ndarray),
        }
        state.update(slots=start + first_slot, slot_bytes=slot_bytes, process=os.getpid())
        self._state = np.array([state.get(name, 0) for name in lockstep.STATE], np.int64)

    @classmethod
    def open(cls, messages: Messages, transfer: Transfer) -> "ShmChannel | None":
        """Return the lane of these members, or None on all of them if shared memory is short."""
        first_slot, slot_bytes = _layout(messages.size)
        mapping = share_memory(messages, first_slot + 2 * messages.size * slot_bytes, transfer)
        return (
            None if mapping is None else cls(mapping, messages.group_rank, messages.size, can_pull(messages, transfer))
        )

    def close(self) -> None:
        """Decline every transfer from now on."""
        self._state[lockstep.STATE.index("closed")] = 1

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        """Carry out a pattern that the members have agreed on."""
        program = self.program(pattern, source.nbytes, target.shape, target.dtype)
        self.drive(program, source, target, transfer, lockstep.DECLINED)

    def drive(self, program: Array, source: Array, target: Array, transfer: Transfer, status: int) -> None:
        """Take a program from `status` to its end."""
        transfer.transports.add("shared memory")
        rounds = lockstep.STATE.index("rounds")

        def is_done() -> bool:
            nonlocal status
            before = self._state[rounds]
            mode = lockstep.RESUME * (status == lockstep.PAUSED) | lockstep.BACKGROUND * transfer.in_background
            if status != lockstep.UNREADABLE:
                status = self.transfer(program, source, target, transfer.order, mode, [], [0])
            if status == lockstep.UNREADABLE:
                raise OSError("another member's array could not be read")
            transfer.report(status == lockstep.PAUSED and self._state[rounds] > before)
            return status == lockstep.DONE

        transfer.wait(is_done)

    def program(
        self, pattern: Pattern, source_bytes: int, shape: Sequence[int], dtype: DType, digests: Sequence[int] = (0, 0)
    ) -> Array:
        """Return this group_rank's program, for a target of this shape."""
        given, fields = pattern, {"digest0": digests[0], "digest1": digests[1]}
        target_bytes, is_one_way, refers = math.prod(shape) * dtype.itemsize, isinstance(pattern, Broadcast), False
        if isinstance(pattern, Reduce):
            puts, takes, scale = self._reduction(pattern)
            fields.update(merge=merging.address(pattern), divisor=pattern.divisor)
        else:
            if isinstance(pattern, Broadcast):
                fields.update(senders=1, sends=pattern.root == self.group_rank)
                pattern = pattern._replace(root=self.group_rank if fields["sends"] else SENDER)
            if not isinstance(pattern, Exchange):
                pattern = pattern.as_exchange(self.group_rank, self.size)
            (puts, takes), scale = self._exchange(pattern), pattern.scale
            refers = self._pulls and pattern.is_plain and scale >= _PULLED_FROM
            refers &= not is_one_way or scale < _STREAMS_FROM
        chunk, moves = self._chunk(scale, is_one_way), [*puts, *takes]
        stride, chunk = chunk if any(part for *_, part in puts) else 0, _PULLED_CHUNK if refers else chunk
        fields.update(
            state=memory.address(self._state),
            steps=max((lag + -(-nbytes // chunk) for _, lag, _, _, nbytes, *_ in moves), default=0) + refers,
            stride=stride,
            refers=refers,
            may_alias=not isinstance(given, Exchange),
            chunk=chunk,
            puts=len(puts),
            moves=len(moves),
            streams=target_bytes >= _STREAMS_FROM,
            source_bytes=source_bytes,
            target_bytes=target_bytes,
            target_dtype=id(dtype),
            target_axes=len(shape),
        )
        words = [*(fields.get(name, 0) for name in lockstep.PROGRAM), *(word for move in moves for word in move)]
        return np.array([*words, *shape], np.int64)

    def _chunk(self, scale: int, is_one_way: bool) -> int:
        """A one-way transfer needs several steps, so that the sender's copying overlaps the others'."""
        wanted = max(scale // 8, 2**13) if is_one_way else max(scale, _LEAST_CHUNK)
        return min(wanted + -wanted % 64, _largest_chunk(self.size))

    def _exchange(self, pattern: Exchange) -> tuple[list[_Move], list[_Move]]:
        sends, receives = dict(pattern.sends), dict(pattern.receives)
        kept, home = sends.pop(self.group_rank, None), receives.pop(self.group_rank, None)
        # A block that every reader wants is put once.
        parts = {0: next(iter(sends.values()))} if len(set(sends.values())) == 1 else sends
        puts = [_move(PUT, _SOURCE, block, self.group_rank, part) for part, block in parts.items()]
        takes = [_move(TAKE, _TARGET, block, group_rank, self.group_rank) for group_rank, block in receives.items()]
        if kept and home and kept.is_flat:
            takes.insert(0, _move(TAKE, _TARGET, home, LOCAL, kept.offset))
        elif kept and home:
            takes.insert(0, _move(PUT, _SOURCE, kept, LOCAL, home.offset))
        return puts, takes

    def _reduction(self, pattern: Reduce) -> tuple[list[_Move], list[_Move], int]:
        group_rank, whole = self.group_rank, span(0, pattern.nbytes)
        if pattern.cuts is None and (self.size == 2 or pattern.nbytes * self.size <= _ONE_ROUND):
            return [_move(PUT, _SOURCE, whole, group_rank, 0)], [_move(MERGE, _TARGET, whole, LOCAL, 0)], pattern.nbytes
        parts = spans(pattern.parts(self.size))
        others = [(peer, part) for peer, part in enumerate(parts) if peer != group_rank]
        puts = [_move(PUT, _SOURCE, part, group_rank, peer) for peer, part in others]
        merged = span(0, parts[group_rank].nbytes) if pattern.cuts else parts[group_rank]
        takes = [_move(MERGE, _TARGET, merged, LOCAL, parts[group_rank].offset)]
        if pattern.cuts is None:
            # What is merged in one step is handed round in the next.
            puts.append(_move(PUT, _TARGET, merged, group_rank, group_rank, lag=1))
            takes += [_move(TAKE, _TARGET, part, peer, peer, lag=1) for peer, part in others]
        return puts, takes, max(part.nbytes for part in parts)


def _move(kind: int, array: int, block: Block, peer: int, part: int, lag: int = 0) -> _Move:
    return (kind, lag, array, *block, peer, part)


def _largest_chunk(size: int) -> int:
    return max(_SLOT // size // 64 * 64, _LEAST_CHUNK)


def _layout(size: int) -> tuple[int, int]:
    """Return the offset of the first slot, and the size of each. The counter and the marks come before."""
    first = _PAGE + size * lockstep.MARKS * 4
    return first + -first % _PAGE, _PAGE + size * _largest_chunk(size)
