"""A space of instance keys among some members, and the way from a call to an instance."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nkern.arrays.devices import AnyArray, DeviceArray, gpu
from nkern.comm import launcher, recording, timeline
from nkern.comm.errors import CancelledError, CollectiveArgumentError, CollectiveTimeoutError, Failure
from nkern.comm.handle import Handle
from nkern.comm.matching import progress
from nkern.comm.matching.instance import NO_FINGERPRINT, Dependency, Instance
from nkern.comm.matching.keys import Key, RecentKeys, first_id, full_key, named_key
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, AllGatherObject, Gathered, Operation
from nkern.comm.options import as_algorithm, as_out, as_source, as_timeout, check_out
from nkern.comm.recording import active
from nkern.comm.service import engine
from nkern.comm.timeline import CollectiveEvent, timelines
from nkern.comm.transports.device import DeviceMemory, is_aware
from nkern.comm.transports.selection import DEFAULT_ALGORITHM, Algorithm
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import Error, user_line
from nkern.infer.tracebacks import trim

if TYPE_CHECKING:
    from nkern.comm.fast_path import FastPath

# Called with the source's shape and dtype, the group's size, and the call's other arguments.
Maker = Callable[..., Operation]
Arguments = tuple[object, ...]
# A dict of the user's keywords, as yet unchecked. Each is taken out when it has been read.
Keywords: TypeAlias = Any

# How many kinds of call a key space keeps prepared.
_KEPT_CALLS = 256
# The exceptions that mean that a call was given something that it cannot use.
_BAD_ARGUMENT = (Error, TypeError, ValueError, OverflowError, MemoryError)


@dataclass(slots=True)
class _Prepared:
    operation: Operation
    fast_path: "FastPath | None" = None


class KeySpace:
    """Collectives whose keys end with `name`, such as "in group 7". Of an ended one, only its key's id is kept.

    Calls that name no instance are numbered, or else all have one key. Within this class, a `text` that is empty
    stands for such a key, which is spelled out only when it is needed.

    Args:
        parent: the key space of the whole group, whose keys `wait_for` may name too.
        last_dependency: one that every instance gets, after those of its `wait_for`.
    """

    def __init__(
        self,
        members: Membership,
        name: str,
        is_numbered: bool = True,
        parent: "KeySpace | None" = None,
        last_dependency: Dependency | None = None,
    ) -> None:
        self.members = members
        self._name = name
        self._is_numbered = is_numbered
        self._parent = parent
        self._last_dependency = last_dependency
        self._engine = engine()
        self._first_id = first_id(name)
        self._ids: Iterator[int] = itertools.count(self._first_id) if is_numbered else itertools.repeat(self._first_id)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._ended = RecentKeys()
        # A group's key spaces for messages, by the other member's group rank and whether this one sends.
        self.pairs: dict[tuple[int, bool], KeySpace] = {}

    def call(
        self, make: Maker, x: Any, arguments: Arguments, options: Keywords, fingerprint: list[int] = NO_FINGERPRINT
    ) -> Array:
        """Run a collective and return its result. `fingerprint` is as `Instance` has it.

        A repeat of a call, with no option but its key, `out` and a timeout, first tries the fast path with no check in
        Python. That takes about a microsecond, so the lines up to the first `return` make no call that they can avoid.
        """
        out = options.pop("out", None)
        if options:
            text, key_id = self._take_key(options)
            timeout = options.get("timeout")
            is_plain = not options or (len(options) == 1 and type(timeout) in (int, float) and timeout > 0)
        else:
            text = ""
            key_id = next(self._ids)
            is_plain = True
        try:
            fast = self._prepared[make, x.shape, x.dtype, arguments].fast_path
        except (AttributeError, KeyError, TypeError):
            fast = None
        statuses: list[int] = []
        target = None
        try:
            if fast is not None and is_plain and not active:
                target = fast.allocate() if out is None else out
                if not fast.transfer(fast.program, x, target, key_id, fast.mode, statuses, fingerprint):
                    if text:
                        self._ended.add(key_id)
                    return target
            began = timeline.now()
            # A record needs an instance, but a profile should time the path that the call would take without it.
            if timelines and fast is not None and is_plain and not statuses and active == timelines:
                target = fast.allocate() if out is None else out
                if not fast.transfer(fast.program, x, target, key_id, fast.mode, statuses, fingerprint):
                    self._end_timed(fast, text, key_id, began)
                    return target
            instance, prepared = self._instance(make, x, arguments, options, out, text, key_id, fingerprint)
            for events in timelines:
                events.follow(instance, began)
            renewed = self._fast_path(instance, prepared)
            # An attempt that has begun must end on the shared memory that it began on.
            if not statuses:
                fast = renewed
            if fast is not None and instance.stream is None:
                fast.complete(self._engine, instance, statuses, target)
        except BaseException as error:
            try:
                self._abandon(make, error, text, key_id, fast, statuses)
            except Error as refusal:
                trim(refusal)
                raise
            raise
        try:
            return instance.outcome() if instance.is_done else progress.run(self._engine, instance)
        except Error as error:
            trim(error)
            raise

    def fast_path_of(self, make: Maker, shape: Shape, dtype: DType) -> "tuple[FastPath, int] | None":
        """Return the fast path that a repeat of a call with no arguments would try, if any, and its key's id.

        Native code may then make that call any number of times, since the calls are not numbered.
        """
        assert not self._is_numbered
        prepared = self._prepared.get((make, shape, dtype, ()))
        if prepared is None or prepared.fast_path is None or active:
            return None
        return prepared.fast_path, next(self._ids)

    def resume(self, make: Maker, x: Array, out: Array, fingerprint: list[int], fast: "FastPath", status: int) -> None:
        """Finish a call that native code began on the fast path, and in which a member then stood still."""
        try:
            instance, _ = self._instance(make, x, (), {}, out, "", next(self._ids), fingerprint)
            fast.complete(self._engine, instance, [status], out)
        except BaseException as error:
            self.give_up(make, error, fast, status)
            raise
        try:
            if instance.is_done:
                instance.outcome()
            else:
                progress.run(self._engine, instance)
        except Error as error:
            trim(error)
            raise

    def give_up(self, make: Maker, error: BaseException, fast: "FastPath", status: int) -> None:
        """Tell the other members that such a call will not be finished."""
        name = getattr(make, "name", "collective")
        fast.abandon(self._engine, [status], self._failure(CancelledError, name, repr(error), "", next(self._ids)))

    def start(
        self, make: Maker, x: object, arguments: Arguments, options: Keywords, fingerprint: list[int] = NO_FINGERPRINT
    ) -> Handle[Any]:
        """Start a collective and return its handle."""
        out = options.pop("out", None)
        text, key_id = self._take_key(options)
        try:
            instance, _ = self._instance(make, x, arguments, options, out, text, key_id, fingerprint)
        except BaseException as error:
            try:
                self._abandon(make, error, text, key_id, None, [])
            except Error as refusal:
                trim(refusal)
                raise
            raise
        handle = recording.handle_of(instance)
        self._engine.submit(instance)
        progress.start_workers(self._engine)
        self._engine.wake.set()
        return handle

    def all_gather_object(
        self, name: str, terms: dict[str, str], own: int | str | Sequence[object] | Mapping[str, object]
    ) -> Gathered:
        """Return one small value from each member, as JSON would give it back. The members' `terms` must be equal."""
        instance = self._without_arrays(AllGatherObject(name, terms, own), "", next(self._ids))
        progress.run(self._engine, instance)
        assert instance.gathered is not None
        return instance.gathered

    def refuse(self, name: str, error: Exception) -> None:
        """Fail the next collective on the other members, because this one cannot make it."""
        key_id = next(self._ids)
        self._submit_failure(name, self._failure(CollectiveArgumentError, name, error, "", key_id), "", key_id)

    def fail(self, name: str, failure: Failure) -> None:
        """Have the other members raise an error of this one's in place of the next collective."""
        self._submit_failure(name, failure, "", next(self._ids))

    def _take_key(self, options: Keywords) -> tuple[str, int]:
        """Take the key out of the options, and return its text and id."""
        instance = options.pop("instance", None)
        frame = options.pop("frame", 0)
        iteration = options.pop("iteration", 0)
        if "wait_for" in options:
            options["wait_for"] = (options["wait_for"], frame, iteration)
        try:
            if instance is not None:
                return named_key(self._name, instance, frame, iteration)
            key_id = next(self._ids)
            if not (operator.index(frame) or operator.index(iteration)):
                return "", key_id
            return full_key(self._name, f"number {key_id - self._first_id}", frame, iteration)
        except (TypeError, ValueError) as error:
            cause = f"an instance is an int or a str, and its frame and iteration are ints: {error}"
            raise CollectiveArgumentError(f"a collective {self._name} at {user_line()}: {cause}") from None

    def _key_text(self, text: str, key_id: int) -> str:
        if text:
            return text
        return f"number {key_id - self._first_id} {self._name}" if self._is_numbered else self._name

    def _instance(
        self,
        make: Maker,
        x: object,
        arguments: Arguments,
        options: Keywords,
        out: object,
        text: str,
        key_id: int,
        fingerprint: list[int],
    ) -> tuple[Instance, _Prepared]:
        """Check a call's arguments, and return its instance."""
        source = as_source(x)
        out = as_out(out)
        is_on_device = isinstance(out if source is EMPTY else source, DeviceArray)
        if out is not None and isinstance(out, DeviceArray) != is_on_device:
            raise TypeError("the array and out must both be on the host, or both on the GPU.")
        device = DeviceMemory(is_aware(self._engine.endpoint.mpi)) if is_on_device else None
        algorithm = DEFAULT_ALGORITHM
        if options and (names := options.keys() & getattr(make, "choices", ())):
            algorithm = as_algorithm(self.members.size, **{name: options.pop(name) for name in names})
        if is_on_device:
            algorithm = algorithm._replace(device=device)
        prepared = self._prepare(make, source, arguments, algorithm)
        target = None if out is None else check_out(out, prepared.operation)
        timeout = as_timeout(options.pop("timeout", None))
        dependencies = self._dependencies(*options.pop("wait_for")) if "wait_for" in options else []
        if options:
            raise TypeError(f"it has no option {min(options)!r}.")

        key = self._key_text(text, key_id)
        if self._last_dependency:
            dependencies.append(self._last_dependency)
        seconds = timeout or launcher.default_timeout()
        operation = prepared.operation
        instance = Instance(
            self.members, key, key_id, operation, source, target, user_line(), seconds, not timeout, dependencies
        )
        if fingerprint is not NO_FINGERPRINT:
            instance.fingerprint = fingerprint
        if is_on_device:
            instance.stream = gpu().stream()
        if text:
            instance.listeners.append(lambda _: self._ended.add(key_id))
        elif not self._is_numbered:
            instance.listeners.append(self._realign)
        if active:
            recording.watch(instance)
        return instance, prepared

    def _prepare(self, make: Maker, source: AnyArray, arguments: Arguments, algorithm: Algorithm) -> _Prepared:
        """Return the operation of a call, from the cache if it is there."""
        dtype = dtypes.as_dtype(source.dtype)
        signature: Hashable = (make, source.shape, dtype, arguments)
        # `call` looks a signature up without the algorithm, and so finds only the default one.
        if algorithm != DEFAULT_ALGORITHM:
            signature = (signature, algorithm)
        try:
            return self._prepared[signature]
        except (KeyError, TypeError) as error:
            is_hashable = isinstance(error, KeyError)
        prepared = _Prepared(make(source.shape, dtype, self.members.size, *arguments))
        prepared.operation.use(algorithm)
        if is_hashable:
            if len(self._prepared) >= _KEPT_CALLS:
                self._prepared.clear()
            self._prepared[signature] = prepared
        return prepared

    def _fast_path(self, instance: Instance, prepared: _Prepared) -> "FastPath | None":
        """Return the fast path of an instance, if it may take one. One whose epoch has ended is replaced."""
        members = self.members
        if not members.ranks or members.failure or instance.dependencies:
            return None
        channel = self._engine.channel(members.ranks)
        shm_channel = channel.shm_channel
        if shm_channel is None or not (prepared.fast_path or prepared.operation.fast_path_terms):
            prepared.fast_path = None
        elif prepared.fast_path is None or prepared.fast_path.shm_channel is not shm_channel:
            # This import loads the compiler.
            from nkern.comm.fast_path import FastPath

            prepared.fast_path = FastPath(channel, shm_channel, self._name, prepared.operation, instance.source.nbytes)
        return prepared.fast_path

    def _end_timed(self, fast: "FastPath", text: str, key_id: int, began: int) -> None:
        ended = timeline.now()
        if text:
            self._ended.add(key_id)
        key = self._key_text(text, key_id)
        for events in timelines:
            event = CollectiveEvent(fast.operation, self.members, key, False, fast.transport, ended)
            events.add(event, began, user_line())

    def _dependencies(self, wait_for: Any, frame: int, iteration: int) -> list[Dependency]:
        if wait_for is None:
            return []
        if isinstance(wait_for, str) or not np.iterable(wait_for):
            wait_for = [wait_for]
        return [self._dependency(awaited, frame, iteration) for awaited in wait_for]

    def _dependency(self, awaited: Handle[object] | Key, frame: int, iteration: int) -> Dependency:
        if isinstance(awaited, Handle):
            return Dependency(lambda _: awaited._instance.is_done, awaited._instance.located)
        spaces = [self, self._parent] if self._parent else [self]
        keys = [named_key(space._name, awaited, frame, iteration) for space in spaces]
        texts = [text for text, _ in keys]
        with self._engine.lock:
            running = [other for other in self._engine.live.values() if other.key in texts and not other.is_done]
        if running:
            return Dependency(lambda _: all(other.is_done for other in running), running[-1].located)

        def has_ended() -> bool:
            return any(key_id in space._ended for space, (_, key_id) in zip(spaces, keys, strict=True))

        # The key may be forgotten by the time that the engine asks.
        had_ended = has_ended()
        text = f"its wait_for, {texts[-1]}, which this rank has not finished"
        return Dependency(lambda _: had_ended or has_ended(), text)

    def _abandon(
        self, make: Maker, error: BaseException, text: str, key_id: int, fast: "FastPath | None", statuses: list[int]
    ) -> None:
        """Tell the other members why a call was not made, or this rank's next would be taken for it.

        A bad argument is then raised as the same error that they get.
        """
        name = getattr(make, "name", "collective")
        is_bad_argument = isinstance(error, _BAD_ARGUMENT)
        if is_bad_argument:
            failure = self._failure(CollectiveArgumentError, name, error, text, key_id)
        else:
            failure = self._failure(CancelledError, name, repr(error), text, key_id)
        if fast is None or not fast.abandon(self._engine, statuses, failure):
            self._submit_failure(name, failure, text, key_id)
        if is_bad_argument:
            raise failure.error() from error.__cause__

    def _failure(self, kind: type[Error], name: str, cause: object, text: str, key_id: int) -> Failure:
        place = f"on rank {self._engine.rank}, at {user_line()}"
        return Failure.of(kind, f"{name} {self._key_text(text, key_id)}: {place}: {cause}")

    def _submit_failure(self, name: str, failure: Failure, text: str, key_id: int) -> None:
        """Take a key's turn with an instance that has already failed."""
        # Nothing waits for it, so any timeout will do, and the default might be what was wrong with the call.
        instance = self._without_arrays(AllGatherObject(name, {}), text, key_id, timeout=1)
        instance.finish(failure=failure)
        self._engine.submit(instance)
        if text:
            self._ended.add(key_id)

    def _without_arrays(self, operation: Operation, text: str, key_id: int, timeout: float | None = None) -> Instance:
        instance = Instance.without_arrays(self.members, self._key_text(text, key_id), key_id, operation, timeout)
        for events in timelines:
            events.follow(instance, timeline.now())
        return instance

    def _realign(self, instance: Instance) -> None:
        """After a call that some member may never make, go on only with the members that failed at the same line."""
        if instance.failure and isinstance(instance.failure.error(), CollectiveTimeoutError | CancelledError):
            self._name = f"{self.members.name} since the failure at {instance.line}"
            self._ids = itertools.repeat(first_id(self._name))
            self._prepared.clear()
