"""Takes each instance from its start to an agreement, by notes to and from its leader. No data moves until then.

Whichever thread is waiting does the work, and the service thread does it when none is.
"""

import collections
import contextvars
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from nkern.comm.endpoint import pause
from nkern.comm.environment import Environment
from nkern.comm.errors import CancelledError, CollectiveError, Failure
from nkern.comm.matching import progress as mover
from nkern.comm.matching.channel import Channel
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.leader import Arbiter
from nkern.comm.matching.membership import Membership, Registry
from nkern.comm.operations import Gathered

# The seconds for which a rank waits for another to answer before it acts alone.
PATIENCE = 1.0
# The most letters from other ranks that are kept under one key. Only those that nobody reads can pile up so.
MAX_LETTERS = 4096
ENDED = "MPI has been finalised, the environment has been closed, or the program has ended."
# MPI may take several probes to show what has arrived. So many are made after so many seconds without one.
_THOROUGH, _AWAY = 16, 0.25

# True while a thread is in one of the user's callbacks.
in_callback = contextvars.ContextVar("in_callback", default=False)


class Engine:
    """This rank's running collectives. `lock` guards everything but the moving of data.

    Attributes:
        live: by ticket, the instances that are unfinished, or that have failed before every member arrived.
        held: those that have not been announced to their leader, oldest first.
        blocked: by thread, the instance that it is waiting for and since when.
        letters: by key, what has been left for this rank.
        handlers: by a note's first word, what to call with its sender and the rest.
        wake: set to rouse the service thread.
        callbacks: the instances whose callbacks have yet to finish.
        has_ended: whether the program has, so that only callbacks may start anything.
        refusal: why nothing more can be started, once that is so.
    """

    def __init__(self, here: Environment) -> None:
        self.wire, self.rank = here.wire, here.rank
        self.lock, self.wake = self.wire.lock, threading.Event()
        self.live: dict[int, Instance] = {}
        self.held: list[Instance] = []
        self.blocked: dict[int, tuple[Instance, float]] = {}
        self.channels: dict[int, Channel] = {}
        self.letters: dict[str, collections.deque[Any]] = {}
        self.callbacks: set[Instance] = set()
        self.has_ended, self.refusal = False, ""
        self.registry = Registry(self.wire, self.fail_group)
        self.arbiter = Arbiter(self.wire, lambda channel: self.channels[channel].epoch)
        self.handlers: dict[str, Callable[..., None]] = {
            "claim": self.registry.hear_claim,
            "arrival": self.arbiter.hear_arrival,
            "quit": self.arbiter.hear_quit,
            "failed": self._hear_failed,
            "failed early": self._hear_failed_early,
            "verdict": self._hear_verdict,
            "abort": self._hear_abort,
            "deadlocked": self._hear_deadlocked,
            "letter": self._hear_letter,
        }
        self._tickets, self._read_at = itertools.count(), 0.0
        self._by_ranks: dict[tuple[int, ...], Channel] = {}
        self._loaded: set[Channel] = set()
        homes = {rank: machine for machine, ranks in enumerate(here.machines) for rank in ranks}
        self._machine_of = [homes[rank] for rank in range(here.size)]

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        """Return the channel of these ranks."""
        if ranks not in self._by_ranks:
            with self.lock:
                channel = self._by_ranks.setdefault(ranks, Channel(ranks, self.rank, self._machine_of))
                self.channels[channel.id] = channel
        return self._by_ranks[ranks]

    def close(self, reason: str) -> None:
        """Refuse every collective from now on."""
        self.refusal = reason
        for channel in list(self.channels.values()):
            channel.close_express()

    def check_open(self) -> None:
        """Raise if this process can no longer communicate."""
        if self.refusal:
            raise CollectiveError(self.refusal)

    def enter(self, instance: Instance) -> None:
        """Count an instance among the live ones."""
        with self.lock:
            instance.ticket, instance.since = next(self._tickets), time.monotonic()
            self.live[instance.ticket] = instance

    def submit(self, instance: Instance) -> None:
        """Start an instance. One that has already failed tells the others so."""
        if self.has_ended and not in_callback.get():
            if threading.current_thread().daemon:
                raise SystemExit
            raise CollectiveError(ENDED)
        self.check_open()
        with self.lock:
            # A claim should know of the claims before it.
            if instance.members.ranks is None:
                self._read(_THOROUGH)
            self.enter(instance)
            self.held.append(instance)
            self.poll()

    def poll(self) -> None:
        """Act on the notes that have arrived, and announce the instances that are ready."""
        with self.lock:
            self._read()
            if self.held:
                self._release()
                self._read()

    def wait(self, instance: Instance, seconds: float | None = None) -> bool:
        """Work until an instance is done, or for about `seconds`. Return whether it is."""
        thread, start = threading.get_ident(), time.monotonic()
        with self.wire.opened():
            try:
                if seconds is None:
                    self.blocked[thread] = (instance, start)
                while not instance.is_done:
                    self.poll()
                    if instance.channel and instance.channel.queue and seconds is None:
                        mover.work(self, instance.channel, instance)
                    if instance.is_done:
                        break
                    self.start_workers()
                    waited = time.monotonic() - start
                    if seconds is not None and waited > seconds:
                        break
                    pause(waited)
            finally:
                self.blocked.pop(thread, None)
        return instance.is_done

    def run(self, instance: Instance) -> Any:
        """Start an instance and return its result. If the wait is interrupted, the instance is given up."""
        try:
            self.submit(instance)
            self.wait(instance)
        except BaseException as error:
            if instance.ticket in self.live and not instance.is_done:
                cause = f"{instance.located}: rank {self.rank} was interrupted by {type(error).__name__}."
                self.give_up(instance, Failure.of(CancelledError, cause), at_once=True)
                instance.is_seen = self.wait(instance)
            raise
        return instance.outcome()

    def give_up(self, instance: Instance, failure: Failure, at_once: bool = False) -> None:
        """Fail an instance on every member. Unless `at_once`, a verdict that is already on its way prevails."""
        with self.lock:
            if instance.is_done:
                return
            if instance.stage is Stage.HELD:
                instance.finish(failure=failure)
                if instance.members.ranks is None and instance.members.has_claimed:
                    note = ["failed early", instance.members.name, instance.key, self._peers(instance).index(instance)]
                    self.wire.post(self.registry.claimants(instance.members), [*note, failure])
            elif instance.channel and instance.stage is Stage.AGREED:
                self.abort(instance.channel, instance.epoch, failure)
            elif instance.channel:
                self.wire.post(instance.channel.ranks[:1], ["quit", instance.ticket, failure])
                instance.quitting = (failure, time.monotonic())
                if at_once:
                    instance.finish(failure=failure)
            self.poll()

    def abort(self, channel: Channel, epoch: int, failure: Failure) -> None:
        """Give up the transfers that were ordered in an epoch, on every member."""
        with self.lock:
            if epoch >= channel.epoch:
                channel.end_epoch(epoch, failure)
                self.wire.post(channel.ranks, ["abort", channel.id, epoch, failure])

    def fail_group(self, members: Membership) -> None:
        """Fail what a group that has just failed has announced."""
        for instance in list(self.live.values()):
            if instance.members is members and members.failure and instance.stage is Stage.ANNOUNCED:
                self.give_up(instance, members.failure, at_once=True)

    def start_workers(self) -> None:
        """Give a thread to each channel whose transfers nobody is moving. One of them may be holding up another."""
        if not self._loaded:
            return
        with self.lock:
            self._loaded = {channel for channel in self._loaded if channel.queue}
            awaited = {instance.channel for instance, _ in list(self.blocked.values())}
            idle = [channel for channel in self._loaded - awaited if not channel.has_worker]
            for channel in idle:
                channel.has_worker = True
        for channel in idle:
            threading.Thread(target=mover.work, args=(self, channel), name="nkern-mover", daemon=True).start()

    def _read(self, probes: int = 1) -> None:
        """A leader that has been away must learn who has given up before it hears its own arrival."""
        for _ in range(_THOROUGH if time.monotonic() > self._read_at + _AWAY else probes):
            while found := self.wire.read():
                rank, (kind, *fields) = found
                self.handlers[kind](rank, *fields)
        self._read_at = time.monotonic()

    def _peers(self, instance: Instance) -> list[Instance]:
        return [other for other in self.held if other.key == instance.key]

    def _release(self) -> None:
        """Announce each held instance whose group has formed and whose gates are open, keeping each key's order."""
        waiting, self.held, stuck = self.held, [], set()
        for instance in waiting:
            members = instance.members
            if members.ranks is None and not members.has_claimed:
                self.registry.claim(members)
                self.wake.set()
            if (members.failure or (members.ranks and instance.is_local)) and not instance.channel:
                instance.finish(failure=members.failure)
                del self.live[instance.ticket]
                continue
            if members.ranks and not instance.channel:
                instance.channel = self.channel(members.ranks)
                instance.channel.mark(instance.word, 1)
            if instance.channel and instance.key not in stuck and all(g.is_open(instance) for g in instance.gates):
                self._announce(instance, instance.channel)
            else:
                self.held.append(instance)
                stuck.add(instance.key)

    def _announce(self, instance: Instance, channel: Channel) -> None:
        operation, out = instance.operation, instance.out
        place = [channel.id, instance.key, channel.group_rank, len(channel.ranks), instance.failure]
        fields = [instance.ticket, operation.terms, operation.detail(None if out is None else out.shape), instance.line]
        self.wire.post(channel.ranks[:1], ["arrival", *place, *fields, *instance.fingerprint])
        channel.announced.setdefault(instance.key, collections.deque()).append(instance)
        instance.stage = Stage.ANNOUNCED

    def _hear_failed(self, rank: int, ticket: int, failure: Any) -> None:
        instance = self.live[ticket]
        instance.finish(failure=instance.quitting[0] if instance.quitting else Failure(*failure))

    def _hear_failed_early(self, rank: int, group: str, key: str, turn: int, failure: Any) -> None:
        peers = [instance for instance in self.held if instance.key == key and instance.members.name == group]
        if turn < len(peers) and peers[turn].members.ranks is None:
            peers[turn].finish(failure=Failure(*failure))

    def _hear_verdict(
        self, rank: int, id: int, key: str, failure: Any, epoch: int, order: int, gathered: Any, fingerprint: int
    ) -> None:
        channel = self.channels[id]
        instance = channel.announced[key].popleft()
        if not channel.announced[key]:
            del channel.announced[key]
        channel.mark(instance.word, -1)
        instance.members.has_met = True
        instance.stage, instance.epoch, instance.order, instance.quitting = Stage.AGREED, epoch, order, None
        instance.fingerprint[0] = fingerprint
        instance.gathered = gathered and Gathered(instance.name, channel.ranks, *gathered)
        if failure:
            instance.finish(failure=Failure(*failure))
        elif instance.failure:
            self.abort(channel, epoch, instance.failure)
        elif not instance.operation.moves:
            instance.finish(instance.gathered)
        else:
            instance.since = time.monotonic()
            channel.queue.append(instance)
            self._loaded.add(channel)
            return
        del self.live[instance.ticket]

    def _hear_abort(self, rank: int, id: int, epoch: int, failure: Any) -> None:
        self.channels[id].end_epoch(epoch, Failure(*failure))

    def _hear_deadlocked(self, rank: int, ticket: int, failure: Any) -> None:
        instance = self.live.get(ticket)
        if instance and instance.channel and instance.stage is Stage.ANNOUNCED:
            self.wire.post(instance.channel.ranks[:1], ["quit", ticket, failure])

    def _hear_letter(self, rank: int, key: str, letter: Any) -> None:
        self.letters.setdefault(key, collections.deque(maxlen=MAX_LETTERS)).append(letter)
