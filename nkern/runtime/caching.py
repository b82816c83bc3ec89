"""Keeps programs by their calls' keys, and asks for a shortcut to each that is called often."""

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nkern.infer.layout.environment import providers
from nkern.runtime import native_hook
from nkern.runtime.native_hook import HotCall, Shortcut

if TYPE_CHECKING:
    from nkern.runtime.running.program import Program

_Kept = TypeVar("_Kept")

# A program gets a shortcut at this many calls, or at a later power of two. One that is not compiled waits longer.
_HOT, _HOT_IN_NUMPY = 32, 256
# With more work than this, Python's part of a call no longer shows.
_SMALL = 2**23


class ProgramCache(Generic[_Kept]):
    """Programs, or sets of their versions, by key. When it is full, the oldest goes.

    Attributes:
        views: what `repeated_views` has noted, by key.
        shortcut: makes those of the calls that have gone native.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.programs: dict[Hashable, _Kept] = {}
        self.views: dict[Hashable, Any] = {}
        self.shortcut: Shortcut = native_hook.no_shortcut

    def clear(self) -> None:
        self.programs.clear()
        self.views.clear()
        self.shortcut = native_hook.no_shortcut

    def add(self, key: Hashable, program: _Kept) -> None:
        self.programs[key] = program
        if len(self.programs) > self.capacity:
            for old in list(self.programs)[: -self.capacity]:
                self.programs.pop(old, None)

    def add_shortcut(self, call: HotCall) -> bool:
        """Have the shortcut make a call from now on, if it can. Return whether it has learnt the call."""
        shortcut = providers["shortcuts"]().extended(self.shortcut, call, self.capacity)
        if shortcut is not None:
            self.shortcut = shortcut
        return shortcut is not None


def is_hot(program: "Program") -> bool:
    """Return whether a program whose `calls` have reached its `next_review` should get a shortcut."""
    program.next_review = 2 * program.calls
    if not native_hook.is_on() or program.calls < _HOT or program.plan.work > _SMALL:
        return False
    return program.executable.is_compiled or (program.calls >= _HOT_IN_NUMPY and not os.environ.get("NKERN_TARGET"))
