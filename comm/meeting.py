"""One running collective: its members first agree on what it is, and only then move data."""

import collections
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.comm import faults, launcher
from nkern.comm.environment import environment
from nkern.comm.errors import CollectiveArgumentError, CollectiveTimeoutError, MismatchError, RankLeftError, ranks_text
from nkern.comm.wire import Note, poll
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line

Blocks = Sequence[tuple[int, Array]]

_log = logging.getLogger("nkern")


class _Fields(NamedTuple):
    terms: str
    detail: Any
    line: str
    tag: int
    fault: tuple[str, str] | None
    problem: str | None


class Meeting:
    """A collective among `ranks`, this one included. Meetings under one key match first in, first out."""

    def __init__(self, key: str, ranks: Sequence[int], timeout: float | None = None) -> None:
        self.key, self.ranks, self.timeout = key, ranks, timeout
        self.rank, self._wire = environment().rank, environment().wire
        self._name = key
        self._fields: dict[int, _Fields] = {}
        self.payloads: dict[int, Array] = {}

    def agree(
        self, op: str, terms: str, detail: Any = None, payload: Array | None = None, problem: str | None = None
    ) -> list[Any]:
        """Wait for every member, and return each one's `detail`, in order.

        Every member raises if any has a `problem` with its arguments or a held fault, or if `op` or `terms` differ.
        Each member's `payload`, which should be small, is left in `payloads`.
        """
        self._name, wire = f"{op} {self.key}", self._wire
        mine = _Fields(f"{op} {terms}", detail, user_line(), wire.new_tag() if wire else 0, faults.take(), problem)
        others = [rank for rank in self.ranks if rank != self.rank]
        notes: dict[int, Note] = {}
        if wire and others:
            requests = wire.post(self.key, others, mine, payload)
            missing = set(others)

            def arrived() -> bool:
                notes.update(wire.collect(self.key, list(missing)))
                missing.difference_update(notes)
                return not missing and wire.finished(requests)

            self._wait(arrived, requests, missing)
        self._fields = {rank: _Fields(*notes[rank].fields) if rank in notes else mine for rank in self.ranks}
        self.payloads = {rank: note.payload for rank, note in notes.items()}
        self._check()
        return [fields.detail for fields in self._fields.values()]

    def hear(self, rank: int) -> Note:
        """Wait for a note that `rank` sends without waiting for an answer."""
        wire, notes = self._wire, dict[int, Note]()
        assert wire is not None

        def arrived() -> bool:
            notes.update(wire.collect(self.key, [rank]))
            return bool(notes)

        self._wait(arrived, [], {rank})
        return notes[rank]

    def transfer(self, sends: Blocks, receives: Blocks) -> None:
        """Move blocks of any strides. Those between two ranks, or from this one to itself, pair up in order."""
        wire, requests, unpack = self._wire, [], []
        if wire:
            for peer, block in receives:
                if peer != self.rank:
                    packed = block if block.flags.c_contiguous else np.empty(block.shape, block.dtype)
                    requests += wire.receive(packed, peer, self._fields[peer].tag)
                    unpack += [] if packed is block else [(packed, block)]
            for peer, block in sends:
                if peer != self.rank:
                    requests += wire.send(np.ascontiguousarray(block), peer, self._fields[self.rank].tag)
        kept = ([block for peer, block in blocks if peer == self.rank] for blocks in (sends, receives))
        for source, block in zip(*kept, strict=True):
            block[...] = source
        if wire:
            self._wait(lambda: wire.finished(requests), requests, set())
        for packed, block in unpack:
            block[...] = packed

    def mismatch(self, subject: str, views: Sequence[str], fix: str) -> MismatchError:
        """Return the error for members that disagree, given each one's view of the `subject`."""
        sides = collections.defaultdict(list)
        for (rank, fields), view in zip(self._fields.items(), views, strict=True):
            sides[view, fields.line].append(rank)
        lines = [f"  {ranks_text(ranks)}: {view}   {line}" for (view, line), ranks in sides.items()]
        return MismatchError("\n".join([f"{self._name}: the members disagree on {subject}.", *lines]), fix)

    def _check(self) -> None:
        for rank, fields in self._fields.items():
            if fields.fault:
                raise faults.rebuilt(fields.fault[0], f"on rank {rank}, {fields.fault[1]}")
        for rank, fields in self._fields.items():
            if fields.problem:
                raise CollectiveArgumentError(f"{self._name}: on rank {rank}, at {fields.line}: {fields.problem}")
        terms = [fields.terms for fields in self._fields.values()]
        if len(set(terms)) > 1:
            fix = "Make the same call on every member, or give different collectives different instance keys."
            raise self.mismatch("what it is", terms, fix)

    def _wait(self, done: Callable[[], bool], requests: list[Any], missing: set[int]) -> None:
        wire, warnings = self._wire, 0
        assert wire is not None

        def overdue(waited: float) -> None:
            nonlocal warnings
            if gone := [rank for rank in missing & wire.departed if not wire.has_note(self.key, rank)]:
                raise RankLeftError(
                    f"{self._name} at {user_line()}: {ranks_text(gone)} ended without taking part.",
                    "Every member must make this call. Printing a tensor's value on one rank only is a common cause.",
                )
            if waited > (self.timeout or launcher.default_timeout()):
                fix = "Make the same calls on every member, or allow longer with timeout= or NKERN_TIMEOUT."
                raise CollectiveTimeoutError(self._waiting_text(waited, missing), fix)
            if waited > launcher.WARN_AFTER * 2**warnings:
                warnings += 1
                _log.warning("%s", self._waiting_text(waited, missing))

        try:
            poll(done, overdue)
        except BaseException:
            wire.abandon(requests)
            raise

    def _waiting_text(self, waited: float, missing: set[int]) -> str:
        assert self._wire is not None
        awaited = ranks_text(missing) if missing else "its data"
        lines = [f"{self._name} at {user_line()}: rank {self.rank} has waited {waited:.1f} s for {awaited}."]
        for rank in sorted(missing)[:8]:
            lines += [f"  rank {rank} has instead started {key}" for key in self._wire.other_keys(rank)[-2:]]
        return "\n".join(lines)
