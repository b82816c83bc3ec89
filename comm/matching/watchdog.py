"""Finds out why a wait is long, by asking the leader who is missing and the missing what they are doing.

It warns, times out, and fails at once what can never finish: a member has ended, has other ideas about the group, or
is itself waiting for this rank.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence

from nkern.comm import launcher
from nkern.comm.endpoint import pause
from nkern.comm.errors import CollectiveTimeoutError, DeadlockError, Failure, RankLeftError, disagreement, ranks_text
from nkern.comm.matching.engine import PATIENCE, Engine
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.membership import BOUND
from nkern.comm.matching.reports import Report, describe, report_on

# The seconds before the first look at a wait, and the most between looks.
_FIRST_LOOK, _PERIOD = 0.2, 1.0
# Of the ranks that one wait is missing, the most that are asked about; and the longest cycle that is followed.
_ASKED, _CYCLE = 8, 32
# Once the members have agreed, even a short timeout allows a transfer to stand still for this long.
_LEAST_STALL = 2.0

_log = logging.getLogger("nkern")


class Watchdog:
    """Looks at this rank's waits, and answers the other ranks' questions. `serve` is called while it awaits answers."""

    def __init__(self, engine: Engine, serve: Callable[[], None]) -> None:
        self._engine, self._serve = engine, serve
        self._numbers = itertools.count()
        self._answers: dict[int, dict[int, Report]] = {}
        self._ended: set[int] = set()
        engine.handlers.update(question=self._hear_question, answer=self._hear_answer)

    def look(self) -> None:
        """Deal with the waits that are due for it."""
        now = time.monotonic()
        with self._engine.lock:
            waits = [instance for instance in self._engine.live.values() if not instance.is_done]
            for instance in waits:
                if instance.quitting and now > instance.quitting[1] + PATIENCE:
                    instance.finish(failure=instance.quitting[0])
        if due := [instance for instance in waits if not instance.quitting and self._is_due(instance, now)]:
            self._survey(due, now)

    def _is_due(self, instance: Instance, now: float) -> bool:
        waited, unseen = now - _start(instance), now - instance.looked
        if instance.stage is Stage.AGREED:
            return waited > _PERIOD and unseen > _PERIOD
        first_warning = launcher.warn_after(instance.timeout)
        passed = any(0 <= waited - limit < unseen for limit in (instance.timeout, first_warning))
        return passed or (waited > _FIRST_LOOK and unseen > min(waited / 2, _PERIOD))

    def _survey(self, due: Sequence[Instance], now: float) -> None:
        stages, had_ended = [instance.stage for instance in due], set(self._ended)
        announced = [instance for instance in due if instance.stage is Stage.ANNOUNCED]
        reports = self._ask({x.channel.ranks[0] for x in announced if x.channel}, due)
        for instance in due:
            instance.missing, instance.looked = self._missing(instance, reports), now
        asked = {rank for instance in due for rank in _to_ask(instance)}
        reports.update(self._ask(asked - reports.keys(), due))
        warnings = 0
        for instance, stage in zip(due, stages, strict=True):
            if instance.is_done or instance.stage is not stage:
                continue
            failure = self._hopeless(instance, reports, had_ended) or self._overdue(instance, reports)
            if failure:
                with self._engine.lock:
                    if instance.stage is stage:
                        leader = instance.channel.ranks[0] if instance.channel else None
                        self._engine.give_up(instance, failure, at_once=reports.get(leader or 0, True) is None)
            elif time.monotonic() - instance.started > launcher.warn_after(instance.timeout) * 2**instance.warnings:
                instance.warnings, warnings = instance.warnings + 1, warnings + 1
                # Hundreds may be waiting for the same reason.
                if warnings <= 3:
                    _log.warning("%s", self._account(instance, reports))

    def _missing(self, instance: Instance, reports: dict[int, Report | None]) -> list[int]:
        engine, channel = self._engine, instance.channel
        if instance.members.ranks is None:
            with engine.lock:
                return sorted(set(range(engine.wire.size)) - set(engine.registry.claimants(instance.members)))
        if channel is None or instance.stage is Stage.HELD:
            return [rank for gate in instance.gates for rank in gate.ranks]
        if instance.stage is Stage.AGREED:
            return [rank for rank in channel.ranks if rank != engine.rank]
        leader = reports.get(channel.ranks[0])
        return (
            [channel.ranks[group_rank] for group_rank in leader["absent"].get(str(instance.ticket), ())]
            if leader
            else [channel.ranks[0]]
        )

    def _hopeless(self, instance: Instance, reports: dict[int, Report | None], had_ended: set[int]) -> Failure | None:
        members, rank = instance.members, self._engine.rank
        answers = {other: report for other in instance.missing if (report := reports.get(other))}
        if instance.stage is Stage.AGREED:
            return None
        for other, report in answers.items():
            text, ranks, was_listed, line = report["groups"].get(members.name, (None, None, False, ""))
            overlap = rank in (ranks or ()) or other in (members.ranks or ())
            # A group that is found by its size may have formed on one rank a moment before another.
            is_settled = was_listed or members.attempt is None or (ranks and members.ranks)
            if text and text != str(members) and overlap and is_settled:
                views = [(rank, str(members), members.line), (other, text, line)]
                members.failure = disagreement(members.name, "group size or ranks", views, BOUND)
                return members.failure
        # A rank's last arrival may be newer than the leader's answer, so it must have ended before that was asked for.
        gone = [other for other, report in answers.items() if report["ended"] and instance.key not in report["held"]]
        spare = self._engine.wire.size - members.size if members.ranks is None else 0
        if len(gone) > spare and not had_ended.issuperset(gone):
            instance.looked = -float("inf")
        elif len(gone) > spare:
            lines = [f"{instance.located}: {ranks_text(gone)} ended without taking part."]
            lines += [describe(other, answers[other]) for other in gone if answers[other]["waits"]]
            return Failure.of(RankLeftError, "\n".join(lines), instance.operation.advice)
        return self._deadlock(instance, reports)

    def _deadlock(self, instance: Instance, reports: dict[int, Report | None]) -> Failure | None:
        """Follow the waits of ranks that can do nothing else, and see whether they lead back here."""
        rank = self._engine.rank
        with self._engine.lock:
            own = report_on(self._engine, rank)
        if not own["stuck"] or own["stuck"]["ticket"] != instance.ticket:
            return None
        reports, paths = {**reports, rank: own}, [[rank]]
        for path in itertools.islice(paths, _CYCLE):
            stuck = (reports[path[-1]] or own)["stuck"]
            onward = stuck["missing"][:_ASKED]
            if rank in stuck["missing"]:
                cycle = [(other, reports[other] or own) for other in path]
                # Each must have been blocked since before the others were found to be missing it.
                states = [report["stuck"] for _, report in cycle]
                if min(state["blocked_for"] for state in states) < max(state["age"] for state in states) + 2 * PATIENCE:
                    return None
                lines = [f"{ranks_text(path)} are waiting for each other.", *itertools.starmap(describe, cycle)]
                fix = "Make the same calls in the same order on every rank, or start them with the _async forms."
                failures = [
                    Failure.of(DeadlockError, f"{state['located']}: " + "\n".join(lines), fix) for state in states
                ]
                with self._engine.lock:
                    for other, state, failure in list(zip(path, states, failures, strict=True))[1:]:
                        self._engine.wire.post([other], ["deadlocked", state["ticket"], failure])
                return failures[0]
            reports.update(self._ask(set(onward) - reports.keys(), ()))
            reached = {known[-1] for known in paths}
            paths += [[*path, x] for x in onward if x not in reached and (found := reports[x]) and found["stuck"]]
        return None

    def _overdue(self, instance: Instance, reports: dict[int, Report | None]) -> Failure | None:
        now, is_moving = time.monotonic(), instance.stage is Stage.AGREED
        for rank in instance.missing:
            if report := reports.get(rank):
                instance.since = max(instance.since, now - report["compiled"])
        if is_moving:
            with self._engine.lock:
                own = report_on(self._engine, self._engine.rank)
            instance.since = max(instance.since, now - own["compiled"])
        # With nobody missing, the verdict is on its way.
        if instance.stage is Stage.ANNOUNCED and not instance.missing:
            return None
        if now - _start(instance) < max(instance.timeout, _LEAST_STALL * is_moving):
            return None
        fix = "Make the same calls on every member, or allow longer with timeout= or NKERN_TIMEOUT."
        return Failure.of(CollectiveTimeoutError, self._account(instance, reports), fix)

    def _account(self, instance: Instance, reports: dict[int, Report | None]) -> str:
        members, missing = instance.members, instance.missing
        if members.ranks is None:
            lacking = members.size - self._engine.wire.size + len(missing)
            awaited = f"{lacking} more to join its group of {members.size}, out of {ranks_text(missing)}"
        elif instance.stage is Stage.HELD:
            awaited = " and ".join(gate.text for gate in instance.gates) or "an earlier call with this key"
        elif instance.stage is Stage.AGREED:
            awaited = f"a transfer with {ranks_text(missing)} that has stopped"
        else:
            awaited = ranks_text(missing) if missing else "the verdict"
        waited = time.monotonic() - instance.started
        lines = [f"{instance.located}: rank {self._engine.rank} has waited {waited:.1f} s for {awaited}."]
        shown = sorted(reports.keys() & missing, key=lambda rank: (reports[rank] is not None, rank))[:_ASKED]
        return "\n".join(lines + [describe(rank, reports[rank]) for rank in shown])

    def stragglers(self) -> dict[int, Report | None]:
        """Return the reports of the ranks that have not ended, or none if a lower rank has ended and so names them."""
        rank, reports = self._engine.rank, dict[int, Report | None]()
        # Most ranks need ask only the first.
        for ranks in (range(min(rank, 1)), range(1, rank), range(rank + 1, self._engine.wire.size)):
            reports |= self._ask(ranks, ())
            if any(other < rank for other in self._ended):
                return {}
        return {other: report for other, report in reports.items() if other not in self._ended}

    def _ask(self, ranks: Iterable[int], about: Sequence[Instance]) -> dict[int, Report | None]:
        """Return each rank's report, or None where it does not answer in time."""
        ranks, number, start = list(ranks), next(self._numbers), time.monotonic()
        answers = self._answers[number] = {}
        groups = list({instance.members.name for instance in about})
        with self._engine.lock:
            self._engine.wire.post(ranks, ["question", number, [instance.ticket for instance in about], groups])
        # Time in which this thread could not run does not count against the others.
        waited = 0.0
        while len(answers) < len(ranks) and waited < PATIENCE:
            pause(waited, in_background=True)
            self._serve()
            start, waited = time.monotonic(), waited + min(time.monotonic() - start, PATIENCE / 10)
        del self._answers[number]
        self._ended.update(rank for rank, report in answers.items() if report["ended"])
        return {rank: answers.get(rank) for rank in ranks}

    def _hear_question(self, rank: int, number: int, tickets: list[int], groups: list[str]) -> None:
        self._engine.wire.post([rank], ["answer", number, report_on(self._engine, rank, tickets, groups)])

    def _hear_answer(self, rank: int, number: int, report: Report) -> None:
        self._answers.get(number, {})[rank] = report


class ExitWatch:
    """Watches the wait of a rank that has ended for the others. They may be working, so by default it only warns."""

    def __init__(self, engine: Engine, watchdog: Watchdog) -> None:
        self._engine, self._watchdog, self._start = engine, watchdog, time.monotonic()
        self._timeout = launcher.chosen_timeout()
        self._due = launcher.warn_after(self._timeout)

    def look(self) -> None:
        """Answer the other ranks, and name those that are late whenever the wait has doubled."""
        self._engine.poll()
        waited = time.monotonic() - self._start
        if waited < self._due:
            return
        is_overdue = waited >= self._timeout
        self._due = waited + _PERIOD if is_overdue else min(2 * waited, self._timeout)
        if not (late := self._watchdog.stragglers()):
            return
        lines = [f"Rank {self._engine.rank} has ended, and has waited {waited:.1f} s for {ranks_text(late)} to end."]
        lines += [describe(rank, late[rank]) for rank in sorted(late)[:_ASKED]]
        if is_overdue:
            _log.error("%s\nThat is longer than NKERN_TIMEOUT, so the job ends.", "\n".join(lines))
            launcher.end_job()
        _log.warning("%s", "\n".join(lines))


def _start(instance: Instance) -> float:
    """Return when the clock of an instance's timeout started. A transfer's restarts whenever its channel advances."""
    if instance.channel and instance.stage is Stage.AGREED:
        return max(instance.since, instance.channel.moved_at)
    return instance.since


def _to_ask(instance: Instance) -> list[int]:
    return instance.missing if instance.stage is Stage.AGREED else instance.missing[:_ASKED]
