"""A space of instance keys among some members, and the way from a call to an instance."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.arrays.devices import device_of, gpu
from nkern.comm import launcher, recording, timeline
from nkern.comm.errors import CancelledError, CollectiveArgumentError, CollectiveTimeoutError, Failure
from nkern.comm.handle import Handle
from nkern.comm.matching.instance import NO_FINGERPRINT, Gate, Instance
from nkern.comm.matching.keys import digest
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, AllGatherObject, Gathered, Operation
from nkern.comm.options import as_algorithm, as_out, as_source, as_timeout, check_out, key_text
from nkern.comm.recording import active
from nkern.comm.service import engine
from nkern.comm.timeline import Meeting, timelines
from nkern.comm.transports import device
from nkern.comm.transports.selection import Algorithm
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import Error, user_line

if TYPE_CHECKING:
    from nkern.comm.fast_path import Express

# Called with the source's shape and dtype, the group's size, and the call's other arguments.
Maker = Callable[..., Operation]

# How many kinds of call a keyspace keeps ready, and at least how many ended keys `wait_for` can refer to.
_KEPT_CALLS, REMEMBERED_KEYS = 256, 4096
_WORDS = 2**28


@dataclass(slots=True)
class _Ready:
    operation: Operation
    express: "Express | None" = None


class KeySpace:
    """Collectives whose keys end with `name`, such as "in group 7". Nothing of an ended one is kept but its word.

    If it is not numbered, the calls that name no instance all have one key.

    Attributes:
        parent: the keyspace of the whole group, whose keys `wait_for` may name too.
        last_gate: gives a gate for each instance, from the start of its key.
    """

    def __init__(self, members: Membership, name: str, is_numbered: bool = True) -> None:
        self._members, self._name, self._engine, self._is_numbered = members, name, engine(), is_numbered
        # Starting apart keeps the keyspace of one channel from marking each other's words.
        self._first = digest(name) % _WORDS
        self._numbers: Iterator[int] = (itertools.count if is_numbered else itertools.repeat)(self._first)
        self._ready: dict[tuple[Any, ...], _Ready] = {}
        self._ended: set[int] = set()
        self._ended_before: set[int] = set()
        self.parent: KeySpace | None = None
        self.last_gate: Callable[[str], Gate] | None = None

    def call(
        self, make: Maker, x: Any, arguments: tuple[Any, ...], options: Any, fingerprint: list[int] = NO_FINGERPRINT
    ) -> Any:
        """Run a collective and return its result. The commonest calls end in the first few lines.

        `fingerprint` is as `Instance` has it. Members that have one must have the same.
        """
        out = options.pop("out", None)
        if options:
            text, word = self._key(options)
            timeout = options.get("timeout")
            is_plain = not options or (len(options) == 1 and type(timeout) in (int, float) and timeout > 0)
        else:
            text, word, is_plain = "", next(self._numbers), True
        try:
            express = (ready := self._ready[make, x.shape, x.dtype, arguments]).express
        except (AttributeError, KeyError, TypeError):
            express = None
        statuses: list[int] = []
        target = None
        try:
            if express is not None and is_plain and not active:
                target = express.allocate() if out is None else out
                if not express.transfer(express.program, x, target, word, express.mode, statuses, fingerprint):
                    if text:
                        self._remember(word)
                    return target
            began = timeline.now()
            # A profile alone times the same short way.
            if timelines and express is not None and is_plain and not statuses and active == timelines:
                target = express.allocate() if out is None else out
                if not express.transfer(express.program, x, target, word, express.mode, statuses, fingerprint):
                    self._note(ready.operation, text, word, began)
                    return target
            instance, ready = self._instance(make, x, arguments, options, out, text, word, fingerprint)
            for events in timelines:
                events.follow(instance, began)
            # This also replaces one whose lane has been retired.
            current = self._express(instance, ready)
            if (express := express if statuses else current) is not None and instance.stream is None:
                express.complete(self._engine, instance, statuses, target)
        except BaseException as error:
            self._explain(
                make, error, text, word, lambda x: bool(express and express.abandon(self._engine, statuses, x))
            )
            raise
        return instance.outcome() if instance.is_done else self._engine.run(instance)

    def _note(self, operation: Operation, text: str, word: int, began: int) -> None:
        ended = timeline.now()
        if text:
            self._remember(word)
        for events in timelines:
            meeting = Meeting(operation, self._members, self._full(text, word), False, "shared memory", ended)
            events.add(meeting, began, user_line())

    def start(
        self, make: Maker, x: Any, arguments: tuple[Any, ...], options: Any, fingerprint: list[int] = NO_FINGERPRINT
    ) -> Handle[Any]:
        """Start a collective and return its handle."""
        out = options.pop("out", None)
        text, word = self._key(options)
        try:
            instance, _ = self._instance(make, x, arguments, options, out, text, word, fingerprint)
        except BaseException as error:
            self._explain(make, error, text, word, lambda _: False)
            raise
        handle = recording.TimedHandle(instance, on[0]) if (on := timelines[:]) else Handle[Any](instance)
        self._engine.submit(instance)
        self._engine.start_workers()
        self._engine.wake.set()
        return handle

    def all_gather_object(self, name: str, terms: dict[str, str], mine: Any) -> Gathered:
        """Return one plain value from each member."""
        operation, word = AllGatherObject(name, terms, mine), next(self._numbers)
        place = (user_line(), launcher.default_timeout(), True)
        instance = Instance(self._members, self._full("", word), word, operation, EMPTY, None, *place)
        for events in timelines:
            events.follow(instance, timeline.now())
        return self._engine.run(instance)  # type: ignore[no-any-return]

    def refuse(self, name: str, error: Exception) -> None:
        """Fail the next collective on the other members, because this one cannot make it."""
        word = next(self._numbers)
        self._tell(self._failure(name, error, "", word), "", word)

    def fail(self, name: str, failure: Failure) -> None:
        """Have the other members raise an error of this one's in place of the next collective."""
        self._tell(failure, "", next(self._numbers), name)

    def _key(self, options: dict[str, Any]) -> tuple[str, int]:
        """Take the key out of the options. Return its text, which is empty for a plain number, and its word."""
        instance, frame, iteration = options.pop("instance", None), options.pop("frame", 0), options.pop("iteration", 0)
        if "wait_for" in options:
            options["wait_for"] = (options["wait_for"], frame, iteration)
        try:
            if instance is not None:
                return _named(self._name, instance, frame, iteration)
            word = next(self._numbers)
            if not (operator.index(frame) or operator.index(iteration)):
                return "", word
            return _spelled(self._name, f"number {word - self._first}", frame, iteration)
        except (TypeError, ValueError) as error:
            cause = f"an instance is an int or a str, and its frame and iteration are ints: {error}"
            raise CollectiveArgumentError(f"a collective {self._name} at {user_line()}: {cause}") from None

    def _instance(
        self,
        make: Maker,
        x: Any,
        arguments: tuple[Any, ...],
        options: Any,
        out: Any,
        text: str,
        word: int,
        fingerprint: list[int],
    ) -> tuple[Instance, _Ready]:
        source, out = as_source(x), as_out(out)
        places = {device_of(array) for array in (source, out) if array is not None and array is not EMPTY}
        if len(places) > 1:
            raise TypeError("the array and out must both be on the host, or both on the GPU.")
        is_aware = device.is_aware(self._engine.wire.mpi) if "cuda" in places else None
        ready = self._prepared(make, source, arguments, options, is_aware)
        if out is not None:
            check_out(out, ready.operation)
        timeout = as_timeout(options.pop("timeout", None))
        gates = self._gates(*options.pop("wait_for")) if "wait_for" in options else []
        if options:
            raise TypeError(f"it has no option {min(options)!r}.")
        patience = timeout or launcher.default_timeout()
        key = self._full(text, word)
        instance = Instance(self._members, key, word, ready.operation, source, out, user_line(), patience, not timeout)
        if fingerprint is not NO_FINGERPRINT:
            instance.fingerprint = fingerprint
        if is_aware is not None:
            instance.stream = gpu().stream()
        instance.gates = gates + ([self.last_gate(key.removesuffix(self._name))] if self.last_gate else [])
        if text:
            instance.listeners.append(lambda _: self._remember(word))
        elif not self._is_numbered:
            instance.listeners.append(self._realign)
        if active:
            recording.watch(instance)
        return instance, ready

    def _full(self, text: str, word: int) -> str:
        return text or (f"number {word - self._first} {self._name}" if self._is_numbered else self._name)

    def _explain(
        self, make: Maker, error: BaseException, text: str, word: int, was_seen: Callable[[Failure], bool]
    ) -> None:
        """Tell the other members why a call was not made, or this rank's next would be taken for it."""
        is_bad = isinstance(error, Error | TypeError | ValueError | OverflowError | MemoryError)
        failure = self._failure(getattr(make, "name", "collective"), error if is_bad else repr(error), text, word)
        failure = failure if is_bad else failure._replace(kind=CancelledError.__name__)
        if not was_seen(failure):
            self._tell(failure, text, word)
        if is_bad:
            raise failure.error() from error.__cause__

    def _failure(self, name: str, cause: object, text: str, word: int) -> Failure:
        place = f"on rank {self._engine.rank}, at {user_line()}"
        return Failure.of(CollectiveArgumentError, f"{name} {self._full(text, word)}: {place}: {cause}")

    def _tell(self, failure: Failure, text: str, word: int, name: str = "") -> None:
        key, operation = self._full(text, word), AllGatherObject(name or failure.cause.partition(" ")[0], {})
        instance = Instance(self._members, key, word, operation, EMPTY, None, user_line(), 1, False)
        for events in timelines:
            events.follow(instance, timeline.now())
        instance.finish(failure=failure)
        self._engine.submit(instance)
        if text:
            self._remember(word)

    def _realign(self, instance: Instance) -> None:
        """After a call that some member may never make, go on only with those that failed at the same line."""
        if instance.failure and isinstance(instance.failure.error(), CollectiveTimeoutError | CancelledError):
            self._name = f"{self._members.name} since the failure at {instance.line}"
            self._numbers = itertools.repeat(digest(self._name) % _WORDS)
            self._ready.clear()

    def _prepared(
        self, make: Maker, source: Array, arguments: tuple[Any, ...], options: Any, is_aware: bool | None
    ) -> _Ready:
        algorithm, size = Algorithm(), self._members.size
        if chosen := {name: options.pop(name) for name in options.keys() & getattr(make, "choices", ())}:
            algorithm = as_algorithm(chosen.get("hint", "auto"), chosen.get("subdiv_offsets"), size)
        dtype = dtypes.as_dtype(source.dtype)
        name = (
            make,
            source.shape,
            dtype,
            arguments,
            *([algorithm, is_aware] if algorithm.hint != "auto" or is_aware is not None else []),
        )
        try:
            return self._ready[name]
        except (KeyError, TypeError) as error:
            is_hashable = isinstance(error, KeyError)
        ready = _Ready(make(source.shape, dtype, size, *arguments))
        ready.operation.use(algorithm, is_aware)
        if is_hashable:
            if len(self._ready) >= _KEPT_CALLS:
                self._ready.clear()
            self._ready[name] = ready
        return ready

    def _express(self, instance: Instance, ready: _Ready) -> "Express | None":
        """Return the express for an instance, if it has one and may take it."""
        operation, members = ready.operation, self._members
        if not members.ranks or members.failure or instance.gates:
            return None
        channel = self._engine.channel(members.ranks)
        lane = channel.express_lane
        if lane is None or not (ready.express or operation.likeness):
            ready.express = None
        elif ready.express is None or ready.express.lane is not lane:
            from nkern.comm.fast_path import Express

            ready.express = Express(channel, lane, self._name, operation, instance.source.nbytes)
        return ready.express

    def _gates(self, wanted: Any, frame: int, iteration: int) -> list[Gate]:
        listed = () if wanted is None else [wanted] if isinstance(wanted, str) or not np.iterable(wanted) else wanted
        return [self._gate(each, frame, iteration) for each in listed]

    def _gate(self, awaited: Any, frame: int, iteration: int) -> Gate:
        if isinstance(awaited, Handle):
            return Gate(lambda _: awaited._instance.is_done, awaited._instance.located)
        keys = {
            keyspace: _named(keyspace._name, awaited, frame, iteration) for keyspace in (self, self.parent) if keyspace
        }
        texts = [text for text, _ in keys.values()]
        with self._engine.lock:
            running = [other for other in self._engine.live.values() if other.key in texts and not other.is_done]
        if running:
            return Gate(lambda _: all(other.is_done for other in running), running[-1].located)

        def has_ended(_: object = None) -> bool:
            return any(
                word in keyspace._ended or word in keyspace._ended_before for keyspace, (_, word) in keys.items()
            )

        waiting = f"its wait_for, {texts[-1]}, which this rank has not finished"
        return Gate((lambda _: True) if has_ended() else has_ended, waiting)

    def _remember(self, word: int) -> None:
        self._ended.add(word)
        if len(self._ended) > REMEMBERED_KEYS:
            self._ended, self._ended_before = set(), self._ended


@functools.lru_cache(maxsize=4096, typed=True)
def _named(keyspace: str, instance: Any, frame: Any, iteration: Any) -> tuple[str, int]:
    return _spelled(keyspace, key_text(instance), frame, iteration)


def _spelled(keyspace: str, instance: str, frame: Any, iteration: Any) -> tuple[str, int]:
    frame, iteration = operator.index(frame), operator.index(iteration)
    text = (
        f"{instance} (frame {frame}, iteration {iteration}) {keyspace}"
        if frame or iteration
        else f"{instance} {keyspace}"
    )
    return text, digest(text)
