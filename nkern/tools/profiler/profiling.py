"""`profile`, which records every rank while a block runs, and has rank 0 write and sum up the result."""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping

from nkern.comm import mailbox, recording, timeline
from nkern.comm.mailbox import Mailbox
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, Error, TracingError, user_line
from nkern.infer.layout.placement import Placement
from nkern.infer.paths import PathLike
from nkern.io.errors import as_ours, packed, unpacked
from nkern.io.file_group import FileGroup
from nkern.io.files import create_partial, destination, hidden_beside, removed_on_failure
from nkern.runtime import world
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.running.collectives import keyspace_of
from nkern.tools.profiler import chrome_trace, merging, summary
from nkern.tools.profiler.merging import Recorded

# The barriers by which machines' clocks are compared.
_BARRIERS = 24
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

    >>> with nk.profile("timeline.json"):
    ...     total = float(nk.ones(1000, sbp=nk.S(0)).sum())
    Profile of ..., written to timeline.json
    ...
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
    """One profile. It begins with collectives, but ends by mail, so that a rank that is raising never waits long.

    Each rank mails its events to rank 0, which answers with "start" once it has them and "outcome" once it has written.
    """

    def __init__(self, path: PathLike, max_events: int) -> None:
        group = FileGroup("profile", [Placement("cpu")])
        self._process = os.getpid()
        self._others = list(group.ranks[1:])
        try:
            with group.working_on(path) as self._path, group.step("Pass the same max_events on every rank.") as step:
                most = as_int(max_events, "max_events")
                if most < len(group.ranks):
                    raise ArgumentError(f"max_events is {most}.", "Allow at least one event for each rank.")
                step.facts = [f"max_events={most}"]
                if self._others:
                    # Mail that came too late for the last profile is still there.
                    mailbox.discard(_PREFIX)
                if group.is_leader:
                    step.own = os.urandom(6).hex()
                    self._choose_files(step.own)
        except Error as error:
            error.locate("profile")
            raise
        self.limit = most // len(group.ranks)
        self._token = step.by_rank[group.leader]
        self._barriers = _timed_barriers(group.ranks) if len(world.machines()) > 1 else []

    def end(self, events: timeline.Timeline, error: BaseException | None) -> None:
        """Hand in this rank's events. Return once the file is there, or sooner if this rank is raising `error`."""
        if os.getpid() != self._process:
            return
        error_name = type(error).__name__ if error else ""
        recorded = Recorded(timeline=events.exported(), error=error_name, barriers=self._barriers)
        if world.rank() == 0:
            self._lead(recorded, waits_for_all=error is None)
            return
        self._mailbox("events", world.rank()).post([0], json.dumps(recorded, separators=(",", ":")))
        # An uncaught exception ends the job. So if rank 0 has begun to write, a rank that is raising lets it finish.
        if error is None or mailbox.ready_within([self._mailbox("start")], 2 * _GRACE):
            self._mailbox("start").read()
            if failure := json.loads(self._mailbox("outcome").read() or ""):
                raise unpacked(failure)

    def _choose_files(self, token: str) -> None:
        """Fix the paths, since the block may change the working directory, and make sure that they can be written."""
        self._target = destination(self._path)
        self._partial = hidden_beside(self._target, f".{token}")
        create_partial(self._path, self._partial)
        os.unlink(self._partial)

    def _mailbox(self, subject: str, author: int = 0) -> Mailbox:
        return Mailbox(f"{_PREFIX}{self._token}: the {subject} of rank {author}", author)

    def _tell(self, subject: str, value: object = None) -> None:
        if self._others:
            self._mailbox(subject).post(self._others, json.dumps(value))

    def _lead(self, own: Recorded, waits_for_all: bool) -> None:
        failure = None
        mailboxes = [self._mailbox("events", rank) for rank in self._others]
        try:
            try:
                if not waits_for_all:
                    mailboxes = mailbox.ready_within(mailboxes, _GRACE)
                texts = {each.author: each.read() for each in mailboxes}
            finally:
                self._tell("start")
            # The texts are large, so each is dropped once it is parsed.
            self._write({0: own} | {rank: json.loads(texts.pop(rank) or "") for rank in list(texts)})
        except BaseException as error:
            failure = as_ours(error if isinstance(error, Exception) else RuntimeError(repr(error)), self._path)
            if isinstance(error, OSError) and not isinstance(error, Error):
                raise failure from error
            raise
        finally:
            self._tell("outcome", packed(failure) if failure else None)

    def _write(self, by_rank: Mapping[int, Recorded]) -> None:
        machines = world.machines()
        clocks = merging.clocks(machines, {rank: recorded["barriers"] for rank, recorded in by_rank.items()})
        ranks = merging.merged(by_rank, machines, clocks)
        until = summary.horizon(ranks)
        absent = [rank for rank in self._others if rank not in by_rank]
        times = {rank.rank: summary.spent(rank, until) for rank in ranks}
        about = {
            "slowest_rank": max(times, key=lambda rank: times[rank].outside),
            "seconds": {rank: {name: x / 1e9 for name, x in own._asdict().items()} for rank, own in times.items()},
            "clock_error_seconds": max(clock.error for clock in clocks) / 1e9,
            "dropped_events": sum(rank.dropped for rank in ranks),
            "absent_ranks": absent,
        }
        with removed_on_failure(self._partial):
            create_partial(self._target, self._partial)
            with open(self._partial, "w", encoding="ascii") as file:
                chrome_trace.write(file, ranks, about)
            os.replace(self._partial, self._target)
        print(summary.text(self._path, ranks, times, absent, self.limit), flush=True)


def _timed_barriers(ranks: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return when this rank entered and left each of some barriers."""
    times = []
    for _ in range(_BARRIERS):
        entered = timeline.now()
        keyspace_of(ranks).all_gather_object("profile", {}, 0)
        times.append((entered, timeline.now()))
    return times
