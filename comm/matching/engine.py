"""Takes each instance from its start to an agreement, by messages to and from its leader. No data moves until then.

An instance is held until its group has formed and its dependencies are met. It is then announced to the leader, whose
verdict either fails it or queues it in its channel. Nothing here waits: `progress` does.
"""

import collections
import contextvars
import itertools
import threading
import time

from nkern.comm.environment import Environment
from nkern.comm.errors import CollectiveError, Failure
from nkern.comm.matching import messages
from nkern.comm.matching.instance import Channel, Instance, Stage
from nkern.comm.matching.leader import Leader
from nkern.comm.matching.membership import Membership, Registry
from nkern.comm.operations import Gathered

# The seconds for which a rank waits for another to answer before it acts alone.
ANSWER_TIMEOUT = 1.0
# The most texts that a mailbox keeps. Only those that nobody reads can pile up so.
MAX_MAIL = 4096
ENDED = "MPI has been finalised, the environment has been closed, or the program has ended."

# True while a thread is in one of the user's callbacks.
in_callback = contextvars.ContextVar("in_callback", default=False)


class Engine:
    """This rank's running collectives. `lock` guards everything but the moving of data.

    Attributes:
        live: by ticket, the instances that are unfinished, or that have failed before every member arrived.
        held: those that have not been announced to their leader, oldest first.
        busy_channels: those that may have agreed instances.
        blocked: by thread, the instance that it is waiting for, and since when.
        mail: by mailbox, what has been left for this rank.
        wake: set to rouse the service thread.
        callbacks: the instances whose callbacks have yet to finish.
        has_ended: whether the program has, so that only callbacks may start anything.
        refusal: why nothing more can be started, once that is so.
    """

    def __init__(self, here: Environment) -> None:
        self.endpoint = here.endpoint
        self.rank = here.rank
        self.lock = self.endpoint.lock
        self.wake = threading.Event()
        self.live: dict[int, Instance] = {}
        self.held: list[Instance] = []
        self.busy_channels: set[Channel] = set()
        self.blocked: dict[int, tuple[Instance, float]] = {}
        self.mail: dict[str, collections.deque[messages.Mail]] = {}
        self.callbacks: set[Instance] = set()
        self.has_ended = False
        self.refusal = ""

        self._tickets = itertools.count()
        self._channels_by_id: dict[int, Channel] = {}
        self._channels_by_ranks: dict[tuple[int, ...], Channel] = {}
        self._machine_of = {rank: machine for machine, ranks in enumerate(here.machines) for rank in ranks}

        self.messenger = messages.Messenger(self.endpoint)
        self.registry = Registry(self.endpoint, self.messenger, self._fail_group)
        self.leader = Leader(self.endpoint, self.messenger, self._channels_by_id)
        self.messenger.subscribe(messages.Failed, self._on_failed)
        self.messenger.subscribe(messages.FailedBeforeForming, self._on_failed_before_forming)
        self.messenger.subscribe(messages.Verdict, self._on_verdict)
        self.messenger.subscribe(messages.Abort, self._on_abort)
        self.messenger.subscribe(messages.Deadlocked, self._on_deadlocked)
        self.messenger.subscribe(messages.Mail, self._on_mail)

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        """Return the channel of these ranks."""
        if ranks not in self._channels_by_ranks:
            with self.lock:
                if ranks not in self._channels_by_ranks:
                    channel = Channel(ranks, self.rank, self._machine_of)
                    self._channels_by_id[channel.id] = channel
                    self._channels_by_ranks[ranks] = channel
        return self._channels_by_ranks[ranks]

    def close(self, reason: str) -> None:
        """Refuse every collective from now on."""
        self.refusal = reason
        for channel in list(self._channels_by_id.values()):
            channel.close_fast_path()

    def check_open(self) -> None:
        """Raise if this process can no longer communicate."""
        if self.refusal:
            raise CollectiveError(self.refusal)

    def enter(self, instance: Instance) -> None:
        """Count an instance among the live ones."""
        with self.lock:
            instance.ticket = next(self._tickets)
            instance.since = time.monotonic()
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
                self.messenger.read(messages.THOROUGH_PROBES)
            self.enter(instance)
            self.held.append(instance)
            self.poll()

    def poll(self) -> None:
        """Act on the messages that have arrived, and announce the instances that are ready."""
        with self.lock:
            self.messenger.read()
            if self.held:
                self._release()
                self.messenger.read()

    def give_up(self, instance: Instance, failure: Failure, at_once: bool = False) -> None:
        """Fail an instance on every member. Unless `at_once`, a verdict that is already on its way prevails."""
        with self.lock:
            if instance.is_done:
                return
            members, channel = instance.members, instance.channel
            if instance.stage is Stage.HELD:
                instance.finish(failure=failure)
                if members.ranks is None and members.has_claimed:
                    turn = [other for other in self.held if other.key == instance.key].index(instance)
                    message = messages.FailedBeforeForming(members.name, instance.key, turn, failure)
                    self.messenger.send(self.registry.claimants(members), message)
            elif channel and instance.stage is Stage.AGREED:
                self.abort(channel, instance.epoch, failure)
            elif channel:
                self.messenger.send([channel.leader], messages.Withdrawal(instance.ticket, failure))
                instance.withdrawn_at = time.monotonic()
                instance.withdrawal = failure
                if at_once:
                    instance.finish(failure=failure)
            self.poll()

    def abort(self, channel: Channel, epoch: int, failure: Failure) -> None:
        """Give up the transfers that were ordered in an epoch, on every member."""
        with self.lock:
            if epoch >= channel.epoch:
                channel.end_epoch(epoch, failure)
                self.messenger.send(channel.ranks, messages.Abort(channel.id, epoch, failure))

    def _fail_group(self, members: Membership) -> None:
        """Fail the announced instances of a group that has just failed."""
        for instance in list(self.live.values()):
            if instance.members is members and members.failure and instance.stage is Stage.ANNOUNCED:
                self.give_up(instance, members.failure, at_once=True)

    def _release(self) -> None:
        """Announce each held instance whose group has formed and whose dependencies are met, in each key's order."""
        waiting = self.held
        self.held = []
        held_keys = set[str]()
        for instance in waiting:
            members = instance.members
            if members.ranks is None and not members.has_claimed:
                self.registry.claim(members)
                self.wake.set()
            if not instance.channel:
                if members.failure or (members.ranks and instance.is_local):
                    instance.finish(failure=members.failure)
                    del self.live[instance.ticket]
                    continue
                if members.ranks:
                    instance.channel = self.channel(members.ranks)
                    instance.channel.count_pending(instance.key_id, 1)
            is_next = instance.key not in held_keys
            dependencies = instance.dependencies
            if instance.channel and is_next and (not dependencies or all(x.is_met(instance) for x in dependencies)):
                self._announce(instance, instance.channel)
            else:
                self.held.append(instance)
                held_keys.add(instance.key)

    def _announce(self, instance: Instance, channel: Channel) -> None:
        operation = instance.operation
        detail = operation.detail(None if instance.out is None else instance.out.shape)
        arrival = messages.Arrival(
            channel.id,
            instance.key,
            channel.group_rank,
            len(channel.ranks),
            instance.ticket,
            operation.terms,
            detail,
            instance.line,
            instance.fingerprint[0],
            instance.failure,
        )
        self.messenger.send([channel.leader], arrival)
        channel.announced.setdefault(instance.key, collections.deque()).append(instance)
        instance.stage = Stage.ANNOUNCED

    def _on_failed(self, sender: int, message: messages.Failed) -> None:
        instance = self.live[message.ticket]
        instance.finish(failure=instance.withdrawal or message.failure)

    def _on_failed_before_forming(self, sender: int, message: messages.FailedBeforeForming) -> None:
        calls = [x for x in self.held if x.key == message.key and x.members.name == message.group]
        if message.turn < len(calls) and calls[message.turn].members.ranks is None:
            calls[message.turn].finish(failure=message.failure)

    def _on_verdict(self, sender: int, verdict: messages.Verdict) -> None:
        channel = self._channels_by_id[verdict.channel]
        announced = channel.announced[verdict.key]
        instance = announced.popleft()
        if not announced:
            del channel.announced[verdict.key]
        channel.count_pending(instance.key_id, -1)
        instance.members.has_met = True
        instance.stage = Stage.AGREED
        instance.epoch = verdict.epoch
        instance.order = verdict.order
        instance.withdrawal = None
        instance.fingerprint[0] = verdict.fingerprint
        if verdict.details:
            instance.gathered = Gathered(instance.name, channel.ranks, verdict.details, verdict.lines)
        if verdict.failure:
            instance.finish(failure=verdict.failure)
        elif instance.failure:
            # This rank gave up without waiting for the leader, and the others are about to move data.
            self.abort(channel, verdict.epoch, instance.failure)
        elif not instance.operation.moves_data:
            instance.finish()
        else:
            instance.since = time.monotonic()
            channel.agreed.append(instance)
            self.busy_channels.add(channel)
            return
        del self.live[instance.ticket]

    def _on_abort(self, sender: int, message: messages.Abort) -> None:
        self._channels_by_id[message.channel].end_epoch(message.epoch, message.failure)

    def _on_deadlocked(self, sender: int, message: messages.Deadlocked) -> None:
        instance = self.live.get(message.ticket)
        if instance and instance.channel and instance.stage is Stage.ANNOUNCED:
            self.messenger.send([instance.channel.leader], messages.Withdrawal(message.ticket, message.failure))

    def _on_mail(self, sender: int, mail: messages.Mail) -> None:
        self.mail.setdefault(mail.key, collections.deque(maxlen=MAX_MAIL)).append(mail)
