"""Texts that one rank leaves for others without waiting, and that they may never ask for."""

import collections
import time
from collections.abc import Iterable, Sequence

from nkern.comm.endpoint import pause
from nkern.comm.errors import CollectiveError
from nkern.comm.matching import progress
from nkern.comm.matching.engine import MAX_MAIL
from nkern.comm.matching.instance import Dependency, Instance
from nkern.comm.matching.membership import Membership
from nkern.comm.matching.messages import Mail
from nkern.comm.operations import AllGatherObject
from nkern.comm.service import engine

# By key, how many texts this rank has posted or read.
_counts = collections.Counter[str]()


class Mailbox:
    """One author's texts under one key. A reader reads every one, in order, or none."""

    def __init__(self, key: str, author: int) -> None:
        self.key = key
        self.author = author

    def post(self, readers: Iterable[int], text: str | None) -> None:
        """Send the next text."""
        here = engine()
        here.check_open()
        _counts[self.key] += 1
        with here.lock:
            here.messenger.send(readers, Mail(self.key, _counts[self.key], text))

    def read(self) -> str | None:
        """Wait for the next text. The wait is a collective of this rank alone, so the watchdog looks after it."""
        here = engine()
        _counts[self.key] += 1
        taken: list[Mail] = []

        def take(_: Instance) -> bool:
            if waiting := here.mail.get(self.key):
                taken.append(waiting.popleft())
                if not waiting:
                    del here.mail[self.key]
            return bool(taken)

        alone = Membership(self.key, 1, (here.rank,))
        instance = Instance.without_arrays(alone, self.key, 0, AllGatherObject("the result of", {}))
        instance.dependencies.append(Dependency(take, f"rank {self.author}", (self.author,)))
        progress.run(here, instance)
        if taken[0].number != _counts[self.key]:
            raise CollectiveError(f"{self.key}: this rank has fallen more than {MAX_MAIL} calls behind.")
        return taken[0].text


def ready_within(mailboxes: Sequence[Mailbox], seconds: float) -> list[Mailbox]:
    """Return the mailboxes that can be read without waiting, once all can or the time is up."""
    start = time.monotonic()
    while True:
        ready = [mailbox for mailbox in mailboxes if mailbox.key in engine().mail]
        waited = time.monotonic() - start
        if len(ready) == len(mailboxes) or waited >= seconds:
            return ready
        engine().poll()
        pause(waited)


def discard(prefix: str) -> None:
    """Drop the unread texts of the mailboxes whose keys start with `prefix`."""
    here = engine()
    with here.lock:
        for key in [key for key in here.mail if key.startswith(prefix)]:
            del here.mail[key]
