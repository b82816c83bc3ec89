"""The ranks that work on one file, in steps that succeed on all of them or fail on all."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nkern.comm.errors import CancelledError, Failure, ranks_text
from nkern.comm.mailbox import Mailbox
from nkern.comm.operations import Gathered
from nkern.infer.errors import Error, TracingError, user_line
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.scopes import current_scope
from nkern.infer.paths import PathLike, local_path
from nkern.io.errors import as_ours, packed, unpacked
from nkern.runtime import divergence, faults, fingerprints, world
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.running.collectives import keyspace_of
from nkern.runtime.tensor import Tensor


@dataclass
class Step:
    """What a rank tells the others at the end of a step.

    Attributes:
        facts: lines that must be the same on every rank.
        own: a value of this rank's that JSON can hold.
        by_rank: once the step is over, each member's `own`.
    """

    facts: list[str] = field(default_factory=list)
    own: Any = None
    by_rank: dict[int, Any] = field(default_factory=dict)


class FileGroup:
    """The ranks of some placements, or with none, those of the scope's. The lowest is the leader.

    Attributes:
        result: what the leader sends as JSON to the ranks outside, if all goes well.
    """

    def __init__(self, name: str, placements: Iterable[Placement]) -> None:
        if is_tracing():
            raise TracingError("a file cannot be read or written while a function is traced.", "Call it outside jit.")
        distinct = set(placements) or {current_scope().placement}
        for placement in distinct:
            world.check_placement(placement.on("cpu"))
        self.ranks = tuple(sorted({rank for placement in distinct for rank in placement.ranks}))
        self.is_member = world.rank() in self.ranks
        self.leader = self.ranks[0]
        self.is_leader = world.rank() == self.leader
        self.shares_a_machine = any(set(self.ranks) <= set(ranks) for ranks in world.machines())
        self.path = ""
        self.result: object = None
        self._name = name
        # Outsiders are told the outcome without being waited for, since they need not call at all.
        self._mailbox = Mailbox(f"{name} at {user_line()} on {ranks_text(self.ranks)}", self.leader)

    def outcome(self) -> Any:
        """On a rank outside, wait for the members to finish. Return their result, or raise their error."""
        failure, result = json.loads(self._mailbox.read() or "")
        if failure:
            raise unpacked(failure)
        return result

    @contextlib.contextmanager
    def working_on(self, path: PathLike) -> Iterator[str]:
        """Enclose a member's steps, and give the path as text.

        The members meet first, so that each finds whatever another has written before the call.
        """
        failure = None
        try:
            with self.step("Pass the same path on every rank.") as step:
                self.path = local_path(path)
                # `~` may stand for another folder on each machine.
                step.facts = [f"the path {os.fsdecode(path)}"]
            yield self.path
        except BaseException as error:
            failure = packed(self._as_ours(error))
            raise
        finally:
            if self.is_leader and len(self.ranks) < world.world_size():
                outsiders = sorted(set(range(world.world_size())) - set(self.ranks))
                self._mailbox.post(outsiders, json.dumps([failure, self.result]))

    @contextlib.contextmanager
    def step(self, fix: str = "") -> Iterator[Step]:
        """Enclose work that does not communicate. `fix` is the advice for ranks whose facts differ."""
        step = Step()
        try:
            yield step
        except Exception as error:
            failure = self._as_ours(error)
            self._end_step(step, failure, fix)
            raise failure from (None if failure is error else error)
        except BaseException as error:
            if len(self.ranks) > 1:
                keyspace_of(self.ranks).refuse(self._name, self._as_ours(error))
            raise
        self._end_step(step, None, fix)

    def compare(self, tensors: Sequence[Tensor]) -> None:
        """Raise on every member if a tensor has a fault, or if the ranks that hold it did not make it alike."""
        own = [x._fingerprint if world.rank() in x.placement else 0 for x in tensors]
        fault = next((each for each in own if type(each) is Failure), None)
        if len(self.ranks) == 1:
            if fault:
                raise faults.raised(fault)
            return
        # A digest for each placement is all that has to be sent, unless they differ.
        held: dict[int, list[object]] = {x.placement.id: [] for x in tensors}
        for x, fingerprint in zip(tensors, own, strict=True):
            if fingerprint and not fault:
                held[x.placement.id].append(fingerprint)
        own_digests = [hash(tuple(each)) if each else 0 for each in held.values()]
        all_faults, digests = zip(*self._gather([fault, own_digests]).details, strict=True)
        if first_fault := next(filter(None, all_faults), None):
            raise faults.raised(Failure(*first_fault))
        if _first_difference(digests) is None:
            return
        at = _first_difference(self._gather(own).details) or 0
        entry = ((0, own[at]), *fingerprints.user_place()) if own[at] else None
        raise divergence.explained(keyspace_of(self.ranks), self._name, entry)

    def _as_ours(self, error: BaseException) -> Error:
        if isinstance(error, Exception):
            return as_ours(error, self.path)
        return CancelledError(f"{self.path}: rank {world.rank()} was interrupted by {error!r}.")

    def _end_step(self, step: Step, failure: Error | None, fix: str) -> None:
        """Raise if another rank has failed. If this one has, leave that to the caller, which has the traceback."""
        if len(self.ranks) == 1:
            step.by_rank = {self.leader: step.own}
            return
        digest = hashlib.sha256(json.dumps(step.facts).encode()).hexdigest()[:16]
        own_failure = packed(failure) if failure else None
        failures, digests, values = zip(*self._gather([own_failure, digest, step.own]).details, strict=True)
        step.by_rank = dict(zip(self.ranks, values, strict=True))
        shown = own_failure or next(filter(None, failures), None)
        if shown:
            error = failure or unpacked(shown)
            alike = tuple(rank for rank, each in zip(self.ranks, failures, strict=True) if each == shown)
            if alike != self.ranks:
                error.cause = f"on {ranks_text(alike)}: {error.cause}"
            if not failure:
                raise error
        elif len(set(digests)) > 1:
            gathered = self._gather(step.facts)
            rows = itertools.zip_longest(*gathered.details, fillvalue="nothing more")
            differing = next(row for row in rows if len(set(row)) > 1)
            views = [f"{fact:.300}" for fact in differing]
            raise gathered._replace(name=self.path).mismatch("what is read or written", views, fix)

    def _gather(self, own: Sequence[object]) -> Gathered:
        return keyspace_of(self.ranks).all_gather_object(self._name, {}, own)


def _first_difference(rows: Sequence[Sequence[int]]) -> int | None:
    """Return the first position at which the members' numbers differ, where 0 stands for none."""
    return next((at for at, column in enumerate(zip(*rows, strict=True)) if len(set(column) - {0}) > 1), None)
