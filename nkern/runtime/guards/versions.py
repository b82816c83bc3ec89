"""The programs that one signature has, one for each state of what the function captures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.arrays.picking import picker
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime.guards.effects import Arguments
from nkern.runtime.guards.guard import Guard, has_values, is_equal
from nkern.runtime.guards.inputs import History
from nkern.runtime.guards.objects import is_number
from nkern.runtime.guards.observer import Observer
from nkern.runtime.guards.sources import Source
from nkern.runtime.identities import distinct_counter
from nkern.runtime.keys import call_key
from nkern.runtime.known_values import table_of
from nkern.runtime.signatures import Signature
from nkern.runtime.tracing import plain_array

if TYPE_CHECKING:
    from optree import PyTreeSpec

    from nkern.runtime.running.program import Program

_MOST_VERSIONS = 32
# A version that holds larger copies of arrays than this is not kept in case its state comes back.
_MOST_SPARE_BYTES = 2**20


class Version:
    """A program, what it assumes of the captured state, and what it stores there.

    Attributes:
        structure: the tree of the function's results.
        unseen: why it can serve only the call that traced it, or "".
        takes_specs: whether a `TensorSpec` stands for one of its tensors, so that it can only be explained.
        nbytes: the size of the copies of arrays that it keeps, to compare or to store.
        numbers: the captured numbers that it read, by their paths, and `varying` those that are its inputs.
        needed: the number arguments whose values shaped it, by their positions among the leaves.
        tables: copies of the captured tensors and arrays whose values shaped it, likewise.
    """

    def __init__(
        self, program: "Program", tree: "PyTreeSpec", observer: Observer, signature: Signature, inputs: list[Source]
    ) -> None:
        sources = observer.sources.all
        journal = observer.journal
        self.program = program
        self.structure = tree
        self.effects = journal.effects
        self.aliases = observer.aliases
        wanted = [*inputs, *journal.captured]
        self._first_alias = len(wanted)
        self.guard = Guard(sources, wanted + self.aliases.sources, observer.statics, observer.trace.conditions)
        self.needed = observer.needed
        self.tables = observer.trace.known_values.tables
        self.unseen = observer.unseen
        self.has_run = False
        self.is_rejected = False
        self.takes_specs = TensorSpec in map(type, signature.leaves)
        self.nbytes = self.guard.nbytes + sum(x.nbytes for x in journal.made.values() if isinstance(x, np.ndarray))
        self.numbers = {x.path: x.value for x in sources if is_number(x.value) and x.is_used}
        self.varying = {x.path for x in sources if x.number is not None}
        values = [x.value for x in inputs]
        self._count = len(values)
        self._gpu_arrays = [at for at, x in enumerate(values) if is_cupy_array(x)]
        self._with_memory = picker([at for at, x in enumerate(values) if not is_number(x)])
        self._count_distinct = distinct_counter(self._count)
        self._distinct = self._count_distinct(self._with_memory(values))
        self._key = call_key(None, (), self.inputs(values))

    def inputs(self, values: Sequence[object]) -> list[Any]:
        """Return the program's captured leaves, given the values that the guard found."""
        inputs = list(values[: self._count])
        for at in self._gpu_arrays:
            inputs[at] = plain_array(inputs[at])
        return inputs

    def match(self, signature: Signature, arguments: Arguments) -> "Call | None":
        """Return the call, if this version can make it."""
        if self.needed and not all(is_equal(signature.leaves[at], x) for at, x in self.needed.items()):
            return None
        guard = self.guard
        values = guard.check(*map(signature.items.__getitem__, guard.statics)) if guard.statics else guard.check()
        if values is None or self.is_rejected or not self.aliases.hold(arguments, values[self._first_alias :]):
            return None
        leaves = signature.leaves
        if self._count:
            inputs = self.inputs(values)
            # Two that have become one would no longer see each other's changes.
            distinct = self._count_distinct(self._with_memory(values))
            if call_key(None, (), inputs) != self._key or distinct != self._distinct:
                return None
            leaves = leaves + inputs
        if self.tables and not all(has_values(table_of(leaves[at]), x) for at, x in self.tables.items()):
            return None
        return Call(self, leaves, values[self._count :]) if self.program.inputs.fit(leaves) else None


class Call(NamedTuple):
    """A version, the leaves of its program, and the objects that its stores need: captured, or made by its trace."""

    version: Version
    leaves: list[Any]
    captured: Sequence[Any]
    made: Mapping[int, object] = {}

    def result(self, outputs: list[Any], arguments: Arguments) -> Any:
        """Make the function's stores, and return its result."""
        structure = self.version.structure
        self.version.effects.apply(outputs, self.captured, arguments, self.made)
        return structure.unflatten(outputs[: structure.num_leaves])


def first_call(program: "Program", structure: "PyTreeSpec", observer: Observer, signature: Signature) -> Call:
    """Return the call that a function has just been traced for."""
    inputs = observer.trace.input_sources(len(signature.leaves))
    version = Version(program, structure, observer, signature, inputs)
    observer.sources.release()
    leaves = signature.leaves + version.inputs([source.value for source in inputs])
    return Call(version, leaves, [source.value for source in observer.journal.captured], observer.journal.made)


class Versions:
    """The versions of one signature, the latest first.

    One rank alone may ask for a plan, so only a version that has run has any bearing on the later ones.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self._kept: list[Version] = []
        self._latest: Version | None = None

    def match(self, signature: Signature, arguments: Arguments) -> Call | None:
        """Return the call, if a version can make it."""
        for version in self._kept:
            call = version.match(signature, arguments)
            if call is not None:
                return call
        return None

    def add(self, version: Version) -> None:
        """Keep a version, if it can be used again."""
        self._latest = version
        if not version.unseen and version not in self._kept:
            spare = [x for x in self._kept if x.nbytes <= _MOST_SPARE_BYTES]
            self._kept = [version, *spare[: _MOST_VERSIONS - 1]]

    def note_run(self, version: Version) -> None:
        """Note a version's first run."""
        version.has_run = True
        self._kept = [x for x in self._kept if x.has_run]
        self.history.note_run(version.numbers, version.varying)

    def reject(self, version: Version) -> None:
        """Forget a version whose captured numbers cannot be run-time inputs after all."""
        version.is_rejected = True
        self.history.fixed |= version.varying

    def why_missed(self) -> str:
        """Return why the latest version cannot make the next call, or "" if nothing that it captures is to blame."""
        if self._latest is None:
            return ""
        name = self._latest.guard.changed()
        if not name and self._latest.tables:
            name = "an integer array that it captures"
        if not name and self._latest.needed:
            return self._latest.unseen
        name = name or "the layout of a tensor or array that it captures"
        return self._latest.unseen or f"{name} keeps changing"
