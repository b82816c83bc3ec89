"""Makes run-time inputs of the arrays that a function captures, and of the numbers that have been seen to change."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.placement import Placement
from nkern.runtime.guards.counters import LoopCounters
from nkern.runtime.guards.objects import is_number
from nkern.runtime.guards.sources import Access, Source, Sources
from nkern.runtime.known_values import KnownValues
from nkern.runtime.listening import unreported
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active, plain_array


@dataclasses.dataclass
class History:
    """What the calls of one signature have shown of the numbers that the function captures, each by its path.

    A constant and an input give other fingerprints, and a slice may even take other collectives. One rank alone may
    have run with another value, so where there are several, a number is an input just while it is not its first value.

    Attributes:
        is_shared: whether other ranks must make the same choices.
        values: the first to have run, by their paths and types.
        varying: those that stay run-time inputs whatever their values.
        fixed: those whose values shape the plan.
    """

    is_shared: bool = False
    values: dict[tuple[Hashable, type], Any] = dataclasses.field(default_factory=dict)
    varying: set[Hashable] = dataclasses.field(default_factory=set)
    fixed: set[Hashable] = dataclasses.field(default_factory=set)

    def first_value(self, source: Source) -> Any:
        return self.values.get((source.path, type(source.value)))

    def has_changed(self, source: Source) -> bool:
        """Return whether a number should be an input. One that never changes stays a constant, which is quicker."""
        if not is_number(source.value) or source.path in self.fixed:
            return False
        first = self.first_value(source)
        return source.path in self.varying or (first is not None and bool(first != source.value))

    def note_run(self, numbers: dict[Hashable, Any], varying: set[Hashable]) -> None:
        """Note the numbers of a version that runs, and which of them are its inputs."""
        for path, x in numbers.items():
            self.values.setdefault((path, type(x)), x)
        if not self.is_shared:
            self.varying |= varying


class CapturingTrace(Trace):
    """A trace whose leaves go on, after the arguments, with the tensors, arrays and numbers that it captures.

    Attributes:
        conditions: run-time numbers whose values the function needed after all, with True; or only their types.
    """

    def __init__(
        self, leaves: Sequence[object], is_local: bool, sources: Sources, history: History, counters: LoopCounters
    ) -> None:
        self.counters = counters
        self._sources = sources
        self._history = history
        self._positions: dict[Source, int] = {}
        # For each entry of the tape, the captured numbers that it is made of, with None for an argument.
        self._origins: list[frozenset[Source | None]] = []
        self.conditions: list[tuple[Number, bool]] = []
        self.known_values = KnownValues(None)
        super().__init__(leaves, is_local)
        self.can_draw = not is_local

    def known_value(self, x: Tensor) -> Array | None:
        return unreported(self.known_values.of, self, x)

    def input_sources(self, count: int) -> list[Source]:
        """Return the source of each leaf after the first `count`."""
        added = {at: source for source, at in self._positions.items()}
        return [added.get(at) or self._sources.root(x, "a tensor") for at, x in enumerate(self.leaves) if at >= count]

    def loaded(self, source: Source) -> Any:
        """Return what the function is to have in place of a value that it has just loaded."""
        x = source.value
        if type(x) is Key:
            bits = self._sources.child(source, Access.ATTRIBUTE, "bits")
            number = self.loaded(bits)
            return x if number is bits.value else dataclasses.replace(x, bits=number)
        if source.number is None and self._history.has_changed(source):
            source.number = self.graph.tape.argument(self._add_leaf(source, x), x)
            if self._history.is_shared:
                source.unlike = self._history.first_value(source)
        if source.number is not None:
            return source.number
        source.uses += 1
        return x

    def with_numbers(self, x: Any, outer: tuple[int, ...] = ()) -> Any:
        """Return a copy of a captured container with run-time numbers for those that change, or else itself."""
        source = self._sources.of(x) if type(x) in (dict, list, tuple) else None
        if source is None or source.before is not None or id(x) in outer:
            return x
        children = self._sources.item_sources(source)
        items = [
            self.loaded(child) if is_number(child.value) else self.with_numbers(child.value, (*outer, id(x)))
            for child in children
        ]
        if all(item is child.value for item, child in zip(items, children, strict=True)):
            return x
        for child in children:
            if child.number is None:
                child.use()
        return dict(zip(x, items, strict=True)) if type(x) is dict else type(x)(items)

    def origins(self, x: object) -> frozenset[Source | None]:
        """Return what a run-time number is made of: the sources of captured numbers, and None for any argument."""
        if type(x) is not Number or x.tape is not self.graph.tape or not self._positions:
            return frozenset()
        if x.index in x.tape.varying or x.tape.is_drawn(x):
            # A loop's counter and a random number are as unknown as an argument.
            return frozenset([None])
        added = {at: source for source, at in self._positions.items()}
        for function, operands in x.tape.entries[len(self._origins) : x.index + 1]:
            parts = [self._origins[y.index] for y in operands if type(y) is Number]
            self._origins.append(frozenset([added.get(operands[0])]) if function is None else frozenset().union(*parts))
        return self._origins[x.index]

    def is_captured_number(self, x: object) -> bool:
        """Return whether `x` is a run-time number where the plain function would have a known one."""
        origins = self.origins(x)
        return bool(origins) and None not in origins

    def fix(self, number: Number) -> None:
        """Have the guard require the value that a run-time number has now."""
        self.conditions.append((number, True))

    def known(self, x: Any) -> Any:
        """Return an operand with the values of its captured numbers, which the guard then requires."""
        if type(x) is slice:
            bounds = (x.start, x.stop, x.step)
            return slice(*map(self.known, bounds)) if Number in map(type, bounds) else x
        if type(x) is tuple and any(type(y) in (Number, slice) for y in x):
            items = tuple(map(self.known, x))
            return x if all(a is b for a, b in zip(items, x, strict=True)) else items
        if not self.is_captured_number(x):
            return x
        self.fix(x)
        return x.example

    def example(self, x: Any) -> Any:
        """Return an operand with this trace's values of its captured numbers, for where they make no difference."""
        if type(x) is tuple and any(map(self.is_captured_number, x)):
            return tuple(map(self.example, x))
        return x.example if self.is_captured_number(x) else x

    def _add_leaf(self, source: Source, x: object) -> int:
        if source not in self._positions:
            self._positions[source] = len(self.leaves)
            self.leaves.append(x)
            self.stand_ins.append(None)
            self.initial.append(None)
        return self._positions[source]

    def _operand(self, x: object, placement: Placement | None) -> Value:
        source = self._sources.of(x)
        if source is None or not ((type(x) is np.ndarray and x.dtype in dtypes.SUPPORTED) or is_cupy_array(x)):
            return super()._operand(x, placement)
        source.operand_uses += 1
        array = plain_array(x)
        return self._host(Leaf(self._add_leaf(source, array)), array, placement)


def watching_counters() -> contextlib.AbstractContextManager[None]:
    """Return the context in which to trace a loop's function again. Only `jit` follows what that reads."""
    trace = active.get()
    return trace.counters.watching() if isinstance(trace, CapturingTrace) else contextlib.nullcontext()


def watching_stores() -> contextlib.AbstractContextManager[None]:
    """Return the context in which to trace a function that may not run, such as a branch."""
    trace = active.get()
    return trace.counters.watching_stores() if isinstance(trace, CapturingTrace) else contextlib.nullcontext()


def note_values_read(x: object) -> None:
    """Note that an array's values shape the plan. One that is also an operand would be taken for no more than that."""
    trace = active.get()
    if isinstance(trace, CapturingTrace):
        for source in trace._sources.within(x):
            trace._sources.read_values(source)
