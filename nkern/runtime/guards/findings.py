"""What has been found while a function is traced, which all the frames that are followed add to."""

import abc
import types
from collections.abc import Sequence

from nkern.runtime.guards.accesses import Accesses
from nkern.runtime.guards.calls import Calls
from nkern.runtime.guards.effects import Journal
from nkern.runtime.guards.inputs import CapturingTrace, History
from nkern.runtime.guards.refusals import Refusals
from nkern.runtime.guards.sources import Source, Sources
from nkern.runtime.guards.texts import Texts


class Findings(abc.ABC):
    """The state that one trace of a function has read and changed so far.

    Attributes:
        unseen: why the trace can serve only the call that made it, or "" if it can be kept.
        last_operands: what the function last gave to nkern.
    """

    def __init__(self, name: str, leaves: Sequence[object], is_local: bool, history: History) -> None:
        self.sources = Sources()
        self.journal = Journal(self.sources)
        self.refusals = Refusals(name, self.sources)
        self.accesses = Accesses(self.sources, self.journal, self.refusals)
        self.calls = Calls(self.sources, self.journal, self.refusals, self.accesses)
        self.trace = CapturingTrace(leaves, is_local, self.sources, history)
        self.texts = Texts()
        self.unseen = ""
        self.last_operands: Sequence[object] = ()
        # The cells and functions that the function made, which are kept so that no other object takes their ids.
        self._made: dict[int, object] = {}

    @abc.abstractmethod
    def library_above(self, frame: types.FrameType) -> str | None:
        """Return the library that the nearest followed frame above another is calling, if it is calling one."""

    def made(self, x: object) -> None:
        """Note an object that does not outlast the call."""
        self._made[id(x)] = x

    def cell(self, cell: types.CellType, name: str) -> Source | None:
        """Return the source of a closure's cell, unless it is a variable of this very call."""
        return None if id(cell) in self._made else self.sources.root(cell, name)
