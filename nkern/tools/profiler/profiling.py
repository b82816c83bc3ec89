"""`profile`, which records every rank while a block runs, and has rank 0 write and sum up the result."""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

from nkern.comm import mailbox, recording, timeline
from nkern.comm.mailbox import Mailbox
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, Error, TracingError, user_line
from nkern.infer.layout.placement import Placement
from nkern.infer.paths import PathLike
from nkern.io.errors import as_ours, packed, unpacked
from nkern.io.file_group import FileGroup
from nkern.io.files import create_partial, destination, hidden_beside
from nkern.runtime import world
from nkern.runtime.collectives import keyspace_of
from nkern.runtime.dispatch import is_tracing
from nkern.tools.profiler import costs, timelines, traces

# The barriers by which machines' clocks are compared.
_ROUNDS = 24
# After an exception, rank 0 waits this many seconds for the others' events. They may be waiting for it.
_GRACE = 0.5
_PREFIX = "nk.profile "

_log = logging.getLogger("nkern")
_lock = threading.Lock()


@contextlib.contextmanager
def profile(path: PathLike, *, max_events: int = 500_000) -> Iterator[None]:
    """Write one timeline of all ranks' kernels, collectives and waits in the block, which Perfetto opens.

    Every rank must enter it. Rank 0 writes the file, and prints the top costs and the slowest rank. Each rank keeps
    its first events, up to an equal share of `max_events`.
    """
    if is_tracing():
        raise TracingError("a traced function runs nothing that could be profiled.", "Put nk.profile around the call.")
    if not _lock.acquire(blocking=False):
        raise ArgumentError(f"a profile is already on at {user_line()}.", "Profiles do not nest: keep one of the two.")
    try:
        session = _Session(path, max_events)
        try:
            with recording.timed(session.limit) as events:
                yield
        except BaseException as error:
            try:
                session.end(events, error)
            except Exception as failure:
                _log.warning("The profile was not written. %s", failure)
            raise
        session.end(events, None)
    finally:
        _lock.release()


class _Session:
    """The ranks meet to begin one. They end it by letters, so that a rank that is raising never waits long."""

    def __init__(self, path: PathLike, max_events: int) -> None:
        group, self._process = FileGroup("profile", [Placement("cpu")]), os.getpid()
        try:
            with group.working_on(path) as self._path, group.step("Pass the same max_events on every rank.") as step:
                if (most := as_int(max_events, "max_events")) < len(group.ranks):
                    raise ArgumentError(f"max_events is {most}.", "Allow at least one event for each rank.")
                step.facts = [f"max_events={most}"]
                if len(group.ranks) > 1:
                    mailbox.discard(_PREFIX)
                if group.is_leader:
                    # The block may change the working directory.
                    self._target, step.own = destination(self._path), os.urandom(6).hex()
                    self._partial = hidden_beside(self._target, f".{step.own}")
                    create_partial(self._path, self._partial)
                    os.unlink(self._partial)
        except Error as error:
            error.locate("profile")
            raise
        self.limit, self._others = most // len(group.ranks), list(group.ranks[1:])
        self._token, self._rounds = step.by_member[0], []
        for _ in range(_ROUNDS if len(world.machines()) > 1 else 0):
            start = timeline.now()
            keyspace_of(group.ranks).all_gather_object("profile", {}, 0)
            self._rounds.append((start, timeline.now()))

    def end(self, events: timeline.Timeline, error: BaseException | None) -> None:
        """Hand in this rank's events. Return once the file is there, or sooner if this rank is raising `error`."""
        if os.getpid() != self._process:
            return
        part = {**events.exported()} | {"error": type(error).__name__ if error else "", "rounds": self._rounds}
        if world.rank() == 0:
            self._lead(part, error is None)
            return
        self._letter("events", world.rank()).post([0], json.dumps(part, separators=(",", ":")))
        # An uncaught exception ends the job, so it gives rank 0 the time to write, if that has begun to.
        if error is None or mailbox.ready_within([self._letter("start")], 2 * _GRACE):
            self._letter("start").read()
            if failure := json.loads(self._letter("outcome").read() or ""):
                raise unpacked(failure)

    def _letter(self, subject: str, author: int = 0) -> Mailbox:
        return Mailbox(f"{_PREFIX}{self._token}: the {subject} of rank {author}", author)

    def _tell(self, subject: str, news: Any = None) -> None:
        if self._others:
            self._letter(subject).post(self._others, json.dumps(news))

    def _lead(self, own: dict[str, Any], is_patient: bool) -> None:
        failure, letters = None, [self._letter("events", rank) for rank in self._others]
        try:
            try:
                texts = {x.author: x.read() for x in (letters if is_patient else mailbox.ready_within(letters, _GRACE))}
            finally:
                self._tell("start")
            self._write({0: own} | {rank: json.loads(texts.pop(rank) or "") for rank in list(texts)})
        except BaseException as error:
            failure = as_ours(error if isinstance(error, Exception) else RuntimeError(repr(error)), self._path)
            if isinstance(error, OSError) and not isinstance(error, Error):
                raise failure from error
            raise
        finally:
            self._tell("outcome", failure and packed(failure))

    def _write(self, parts: dict[int, Any]) -> None:
        machines = world.machines()
        clocks = timelines.clocks(machines, {rank: part["rounds"] for rank, part in parts.items()})
        ranks = timelines.joined(parts, machines, clocks)
        until, absent = costs.horizon(ranks), [rank for rank in self._others if rank not in parts]
        times = {rank.rank: costs.spent(rank, until) for rank in ranks}
        about = {
            "slowest_rank": max(times, key=lambda rank: times[rank].outside),
            "seconds": {rank: {name: x / 1e9 for name, x in own._asdict().items()} for rank, own in times.items()},
            "clock_error_seconds": max(clock.error for clock in clocks) / 1e9,
            "dropped_events": sum(rank.dropped for rank in ranks),
            "absent_ranks": absent,
        }
        try:
            create_partial(self._target, self._partial)
            with open(self._partial, "w", encoding="ascii") as file:
                traces.write(file, ranks, about)
            os.replace(self._partial, self._target)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(self._partial)
            raise
        print(costs.text(self._path, ranks, times, absent, self.limit), flush=True)
