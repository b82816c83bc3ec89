"""Things that are left for a rank without waiting for it: news that it may never ask for, and arrays sent to itself."""

import collections
from typing import Any

from nkern.arrays.devices import gpu
from nkern.arrays.transfers import to_host
from nkern.comm import launcher
from nkern.comm.errors import CollectiveError, disagreement
from nkern.comm.matching.engine import MAX_LETTERS
from nkern.comm.matching.instance import Gate, Instance
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import EMPTY, AllGatherObject
from nkern.comm.service import engine
from nkern.infer.errors import user_line

_issues: collections.Counter[str] = collections.Counter()


class Mailbox:
    """A keyspace of texts under one key. A reader reads every one, in order, or none."""

    def __init__(self, key: str, author: int) -> None:
        self.key, self.author = key, author

    def post(self, readers: list[int], text: str | None) -> None:
        """Send the next text."""
        here = engine()
        here.check_open()
        _issues[self.key] += 1
        with here.lock:
            here.wire.post(readers, ["letter", self.key, [_issues[self.key], text]])

    def read(self) -> str | None:
        """Wait for the next text."""
        here, found = engine(), list[Any]()
        _issues[self.key] += 1
        alone, operation = Membership(self.key, 1, (here.rank,)), AllGatherObject("the result of", {})
        instance = Instance(alone, self.key, 0, operation, EMPTY, None, user_line(), launcher.default_timeout(), True)
        instance.gates = [Gate(lambda _: _collect(self.key, found), f"rank {self.author}", (self.author,))]
        here.run(instance)
        issue, text = found[0]
        if issue != _issues[self.key]:
            raise CollectiveError(f"{self.key}: this rank has fallen more than {MAX_LETTERS} calls behind.")
        return text  # type: ignore[no-any-return]


def posting(key: str) -> Gate:
    """Return the gate at which a send to this very rank leaves a copy of its array."""

    def post(instance: Instance) -> bool:
        letters = engine().letters.setdefault(key, collections.deque())
        with gpu().current(instance.stream):
            letters.append((to_host(instance.read()), instance.line))
        return True

    return Gate(post, "")


def collecting(key: str) -> Gate:
    """Return the gate at which a receive from this very rank waits for its array."""

    def collect(instance: Instance) -> bool:
        found, operation, rank = list[Any](), instance.operation, engine().rank
        if _collect(key, found):
            instance.source, line = found[0]
            sent, wanted = (f"{x.shape} {x.dtype}" for x in (instance.source, operation))
            if sent != wanted:
                views = [(rank, f"sends {sent}", line), (rank, f"receives {wanted}", instance.line)]
                instance.finish(failure=disagreement(instance.name, "shape or dtype", views, ""))
        return bool(found)

    return Gate(collect, "its own send")


def _collect(key: str, found: list[Any]) -> bool:
    letters = engine().letters
    if key in letters:
        found.append(letters[key].popleft())
        if not letters[key]:
            del letters[key]
    return bool(found)
