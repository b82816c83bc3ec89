"""News that one rank posts to others without waiting, because they may never ask for it."""

import collections

from nkern.comm.environment import environment
from nkern.comm.errors import CollectiveError
from nkern.comm.meeting import Meeting
from nkern.comm.wire import MAX_WAITING

_issues: collections.Counter[str] = collections.Counter()


class Bulletin:
    """A series of texts under one key. A reader reads every one, in order, or none."""

    def __init__(self, key: str, author: int) -> None:
        self.key, self.author = key, author

    def post(self, readers: list[int], text: str | None) -> None:
        """Send the next text."""
        wire = environment().wire
        assert wire is not None
        _issues[self.key] += 1
        wire.abandon(wire.post(self.key, readers, [_issues[self.key], text]))

    def read(self) -> str | None:
        """Wait for the next text."""
        _issues[self.key] += 1
        issue, text = Meeting(self.key, [self.author]).hear(self.author).fields
        if issue != _issues[self.key]:
            raise CollectiveError(f"{self.key}: this rank has fallen more than {MAX_WAITING} calls behind.")
        return text  # type: ignore[no-any-return]
