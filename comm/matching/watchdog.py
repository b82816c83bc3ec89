"""Finds out why a wait is long, by asking the leader who is missing and the missing what they are doing.

It warns, times out, and fails at once what can never finish: a member has ended, has other ideas about the group, or
is itself waiting for this rank.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence

from nkern.comm import launcher
from nkern.comm.endpoint import pause
from nkern.comm.errors import CollectiveTimeoutError, DeadlockError, Failure, RankLeftError, disagreement, ranks_text
from nkern.comm.matching import progress
from nkern.comm.matching.engine import ANSWER_TIMEOUT, Engine
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.membership import KEY_IS_BOUND, Membership
from nkern.comm.matching.messages import Answer, Deadlocked, Question, Report, Stuck
from nkern.comm.matching.reports import describe, report_on

# The seconds before the first look at a wait, and the most between looks.
_FIRST_LOOK = 0.2
_PERIOD = 1.0
# Of the ranks that one wait is missing, the most that are asked about.
_MOST_ASKED = 8
# The most ranks that the search for a deadlock visits.
_MOST_VISITED = 32
# The most warnings of one look. Hundreds of instances may be waiting for the same reason.
_MOST_WARNINGS = 3
# Once the members have agreed, even a short timeout allows a transfer to stand still for this long.
_LEAST_STALL = 2.0

_log = logging.getLogger("nkern")

# By rank, its report, or None if it was asked and did not answer in time.
Reports = dict[int, Report | None]


class Watchdog:
    """Looks at this rank's waits, and answers the other ranks' questions."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._numbers = itertools.count()
        # By the number of an open question, the reports so far.
        self._answers: dict[int, dict[int, Report]] = {}
        # The ranks whose programs are known to have ended.
        self._ended: set[int] = set()
        engine.messenger.subscribe(Question, self._on_question)
        engine.messenger.subscribe(Answer, self._on_answer)

    def look(self) -> None:
        """Deal with the waits that are due for it."""
        now = time.monotonic()
        with self._engine.lock:
            waits = [instance for instance in self._engine.live.values() if not instance.is_done]
            for instance in waits:
                if instance.withdrawal and now > instance.withdrawn_at + ANSWER_TIMEOUT:
                    instance.finish(failure=instance.withdrawal)
        due = [instance for instance in waits if not instance.withdrawal and _is_due(instance, now)]
        if due:
            self._examine(due, now)

    def stragglers(self) -> Reports:
        """Return the reports of the ranks that have not ended, or none if a lower rank has ended and so names them."""
        rank = self._engine.rank
        reports: Reports = {}
        # Most ranks need ask only rank 0.
        for ranks in (range(min(rank, 1)), range(1, rank), range(rank + 1, self._engine.endpoint.size)):
            reports |= self.ask(ranks)
            if any(other < rank for other in self._ended):
                return {}
        return {other: report for other, report in reports.items() if other not in self._ended}

    def _examine(self, due: Sequence[Instance], now: float) -> None:
        stages = [instance.stage for instance in due]
        had_ended = set(self._ended)
        leaders = {x.channel.leader for x in due if x.channel and x.stage is Stage.ANNOUNCED}
        reports = self.ask(leaders, due)
        for instance in due:
            instance.missing = self._missing(instance, reports)
            instance.looked_at = now
        missing = {rank for x in due for rank in (x.missing if x.stage is Stage.AGREED else x.missing[:_MOST_ASKED])}
        reports |= self.ask(missing - reports.keys(), due)
        silent = {rank for rank, report in reports.items() if report is None}

        warnings = 0
        for instance, stage in zip(due, stages, strict=True):
            # The reports say nothing about an instance that has moved on since they were asked for.
            if instance.is_done or instance.stage is not stage:
                continue
            failure = self._hopeless(instance, reports, had_ended) or self._overdue(instance, reports)
            if failure:
                with self._engine.lock:
                    if instance.stage is stage:
                        is_leader_silent = instance.channel is not None and instance.channel.leader in silent
                        self._engine.give_up(instance, failure, at_once=is_leader_silent)
            elif time.monotonic() - instance.started > launcher.warn_after(instance.timeout) * 2**instance.warnings:
                instance.warnings += 1
                warnings += 1
                if warnings <= _MOST_WARNINGS:
                    _log.warning("%s", self._account(instance, reports))

    def _missing(self, instance: Instance, reports: Reports) -> list[int]:
        """Return the ranks that an instance is waiting for, or may be."""
        engine, channel = self._engine, instance.channel
        if instance.members.ranks is None:
            with engine.lock:
                claimants = set(engine.registry.claimants(instance.members))
            return [rank for rank in range(engine.endpoint.size) if rank not in claimants]
        if channel is None or instance.stage is Stage.HELD:
            return [rank for dependency in instance.dependencies for rank in dependency.ranks]
        if instance.stage is Stage.AGREED:
            return [rank for rank in channel.ranks if rank != engine.rank]
        leader = reports.get(channel.leader)
        if leader is None:
            return [channel.leader]
        return [channel.ranks[member] for member in leader["absent"].get(str(instance.ticket), ())]

    def _hopeless(self, instance: Instance, reports: Reports, had_ended: set[int]) -> Failure | None:
        """Return why an instance can never be agreed, if that is so. `had_ended` was known before the reports."""
        if instance.stage is Stage.AGREED:
            return None
        members = instance.members
        answers = {rank: report for rank in instance.missing if (report := reports.get(rank))}
        for rank, report in answers.items():
            if failure := self._group_mismatch(members, rank, report):
                members.failure = failure
                return failure

        gone = [rank for rank, report in answers.items() if report["has_ended"] and instance.key not in report["held"]]
        # A group that has not formed can do without the ranks that it has no room for.
        spare = self._engine.endpoint.size - members.size if members.ranks is None else 0
        if len(gone) > spare:
            if had_ended.issuperset(gone):
                lines = [f"{instance.located}: {ranks_text(gone)} ended without taking part."]
                lines += [describe(rank, answers[rank]) for rank in gone if answers[rank]["waits"]]
                return Failure.of(RankLeftError, "\n".join(lines), instance.operation.advice)
            # A rank's last arrival may be newer than the leader's answer, so ask the leader again at once.
            instance.looked_at = -math.inf
        return self._deadlock(instance, reports)

    def _group_mismatch(self, members: Membership, other: int, report: Report) -> Failure | None:
        """Return the failure of a group that another rank has made with other members."""
        rank = self._engine.rank
        theirs = report["groups"].get(members.name)
        if theirs is None or theirs["text"] == str(members):
            return None
        is_overlapping = rank in theirs["ranks"] or other in (members.ranks or ())
        # A group that is found by its size may have formed on one rank a moment before another.
        is_settled = None in (theirs["attempt"], members.attempt) or (theirs["ranks"] and members.ranks)
        if not (is_overlapping and is_settled):
            return None
        views = [(rank, str(members), members.line), (other, theirs["text"], theirs["line"])]
        return disagreement(members.name, "group size or ranks", views, KEY_IS_BOUND)

    def _deadlock(self, instance: Instance, reports: Reports) -> Failure | None:
        """Follow the waits of ranks that can do nothing else, breadth first, and see whether they lead back here."""
        rank = self._engine.rank
        own = self._own_report()
        if not own["stuck"] or own["stuck"]["ticket"] != instance.ticket:
            return None
        reports = {**reports, rank: own}
        waits = {rank: own["stuck"]}
        paths = [[rank]]
        for path in itertools.islice(paths, _MOST_VISITED):
            missing = waits[path[-1]]["missing"]
            if rank in missing:
                return self._break_cycle({other: waits[other] for other in path}, reports)
            onward = missing[:_MOST_ASKED]
            reports |= self.ask(set(onward) - reports.keys())
            for other in onward:
                report = reports[other]
                if other not in waits and report and report["stuck"]:
                    waits[other] = report["stuck"]
                    paths.append([*path, other])
        return None

    def _break_cycle(self, cycle: dict[int, Stuck], reports: Reports) -> Failure | None:
        """Fail the other waits of a cycle, and return the failure of this rank's, unless the reports may be stale."""
        # Each rank must have been blocked since before the others were found to be missing it.
        shortest_wait = min(wait["blocked_for"] for wait in cycle.values())
        oldest_news = max(wait["age"] for wait in cycle.values())
        if shortest_wait < oldest_news + 2 * ANSWER_TIMEOUT:
            return None
        lines = [f"{ranks_text(cycle)} are waiting for each other.", *(describe(rank, reports[rank]) for rank in cycle)]
        account = "\n".join(lines)
        fix = "Make the same calls in the same order on every rank, or start them with the _async forms."
        failures = {rank: Failure.of(DeadlockError, f"{x['located']}: {account}", fix) for rank, x in cycle.items()}
        own = failures.pop(self._engine.rank)
        with self._engine.lock:
            for rank, failure in failures.items():
                self._engine.messenger.send([rank], Deadlocked(cycle[rank]["ticket"], failure))
        return own

    def _overdue(self, instance: Instance, reports: Reports) -> Failure | None:
        """Return the failure of an instance whose time is up. A missing rank that compiles restarts that time."""
        now = time.monotonic()
        is_moving = instance.stage is Stage.AGREED
        awaited = [reports.get(rank) for rank in instance.missing]
        if is_moving:
            awaited.append(self._own_report())
        for report in filter(None, awaited):
            instance.since = max(instance.since, now - report["since_compiling"])
        # With nobody missing, the verdict is on its way.
        if instance.stage is Stage.ANNOUNCED and not instance.missing:
            return None
        timeout = max(instance.timeout, _LEAST_STALL) if is_moving else instance.timeout
        if now - _clock_start(instance) < timeout:
            return None
        fix = "Make the same calls on every member, or allow longer with timeout= or NKERN_TIMEOUT."
        return Failure.of(CollectiveTimeoutError, self._account(instance, reports), fix)

    def _account(self, instance: Instance, reports: Reports) -> str:
        """Return what an instance is waiting for, and what those ranks are doing."""
        members, missing = instance.members, instance.missing
        if members.ranks is None:
            lacking = members.size - self._engine.endpoint.size + len(missing)
            awaited = f"{lacking} more to join its group of {members.size}, out of {ranks_text(missing)}"
        elif instance.stage is Stage.HELD:
            awaited = " and ".join(each.text for each in instance.dependencies) or "an earlier call with this key"
        elif instance.stage is Stage.AGREED:
            awaited = f"a transfer with {ranks_text(missing)} that has stopped"
        else:
            awaited = ranks_text(missing) if missing else "the verdict"
        waited = time.monotonic() - instance.started
        lines = [f"{instance.located}: rank {self._engine.rank} has waited {waited:.1f} s for {awaited}."]
        silent_first = sorted(reports.keys() & missing, key=lambda rank: (reports[rank] is not None, rank))
        lines += [describe(rank, reports[rank]) for rank in silent_first[:_MOST_ASKED]]
        return "\n".join(lines)

    def _own_report(self) -> Report:
        with self._engine.lock:
            return report_on(self._engine, self._engine.rank)

    def ask(self, ranks: Iterable[int], about: Sequence[Instance] = ()) -> Reports:
        """Return each rank's report. This rank's collectives go on meanwhile."""
        engine = self._engine
        ranks = list(ranks)
        number = next(self._numbers)
        polled_at = time.monotonic()
        answers = self._answers[number] = {}
        tickets = [instance.ticket for instance in about]
        groups = list({instance.members.name for instance in about})
        with engine.lock:
            engine.messenger.send(ranks, Question(number, tickets, groups))
        waited = 0.0
        while len(answers) < len(ranks) and waited < ANSWER_TIMEOUT:
            pause(waited, in_background=True)
            engine.poll()
            progress.start_workers(engine)
            # Time in which this thread could not run does not count against the others.
            now = time.monotonic()
            waited += min(now - polled_at, ANSWER_TIMEOUT / 10)
            polled_at = now
        del self._answers[number]
        self._ended.update(rank for rank, report in answers.items() if report["has_ended"])
        return {rank: answers.get(rank) for rank in ranks}

    def _on_question(self, sender: int, question: Question) -> None:
        report = report_on(self._engine, sender, question.tickets, question.groups)
        self._engine.messenger.send([sender], Answer(question.number, report))

    def _on_answer(self, sender: int, answer: Answer) -> None:
        # An answer that comes too late is dropped.
        self._answers.get(answer.number, {})[sender] = answer.report


class ExitWatch:
    """Watches the wait of a rank that has ended for the others. They may be working, so by default it only warns."""

    def __init__(self, engine: Engine, watchdog: Watchdog) -> None:
        self._engine = engine
        self._watchdog = watchdog
        self._start = time.monotonic()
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
        late = self._watchdog.stragglers()
        if not late:
            return
        lines = [f"Rank {self._engine.rank} has ended, and has waited {waited:.1f} s for {ranks_text(late)} to end."]
        lines += [describe(rank, late[rank]) for rank in sorted(late)[:_MOST_ASKED]]
        if is_overdue:
            _log.error("%s\nThat is longer than NKERN_TIMEOUT, so the job ends.", "\n".join(lines))
            launcher.end_job()
        _log.warning("%s", "\n".join(lines))


def _is_due(instance: Instance, now: float) -> bool:
    """Return whether to look at a wait: less often as it goes on, and at once when it passes a limit."""
    waited = now - _clock_start(instance)
    unwatched = now - instance.looked_at
    if instance.stage is Stage.AGREED:
        return waited > _PERIOD and unwatched > _PERIOD
    limits = (instance.timeout, launcher.warn_after(instance.timeout))
    if any(0 <= waited - limit < unwatched for limit in limits):
        return True
    return waited > _FIRST_LOOK and unwatched > min(waited / 2, _PERIOD)


def _clock_start(instance: Instance) -> float:
    """Return when the clock of an instance's timeout started. A transfer's restarts whenever its channel advances."""
    if instance.channel and instance.stage is Stage.AGREED:
        return max(instance.since, instance.channel.moved_at)
    return instance.since
