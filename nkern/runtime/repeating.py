"""Checks that a function that is traced once, to run many times, would add the same ops each time.

One that draws from a generator or advances a counter would not, and its loop would repeat the first values in silence.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from nkern.arrays.checksums import checksum
from nkern.arrays.devices import ARRAY_TYPES
from nkern.infer.errors import TracingError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.batches import JoinParts, SumParts, TakePart
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.loops import Parameter
from nkern.infer.transforms.backward import ancestry
from nkern.runtime.guards.inputs import watching_counters

SCAN_FIX = "Put the counter, the flag or the random key in the carry, or make the values first and pass them in xs."


class RepeatError(TracingError):
    """A loop's function does something that cannot be repeated from one trace of it, such as advancing a counter."""

    # An outer scan's trial step, which ignores type errors, lets this one through.


class RepeatCheck:
    """Made just before a function's first trace, to compare that with later ones.

    Args:
        fingerprints: those of the constant inputs, of which a rank may hold only a part.
    """

    def __init__(self, graph: Graph, fix: str, fingerprints: Mapping[int, Hashable] = MappingProxyType({})) -> None:
        self._graph = graph
        self._fix = fix
        self._stages = graph.phase.run.visited if graph.phase.run else []
        self._at_start = self._settled()
        self._counters = graph.tape.counters_taken
        self._numbering = _Numbering(len(graph.values), fingerprints)

    def _settled(self) -> tuple[int, int]:
        """Return how many pending layouts, and how many stages of a pipeline, tracing has settled."""
        return len(self._graph.settled), len(self._stages)

    def _unsettle(self) -> None:
        layouts, stages = self._at_start
        self._graph.unsettle(layouts)
        del self._stages[stages:]

    def _with_same_counters(self, trace_again: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """The loops inside the function have to get the counters that they had, or their ops would differ."""
        tape = self._graph.tape
        taken, tape.counters_taken = tape.counters_taken, self._counters
        values = trace_again()
        tape.counters_taken = max(taken, tape.counters_taken)
        return values

    def compare(self, values: Sequence[Value], trace_again: Callable[[], Sequence[Value]]) -> None:
        """Refuse the function unless it gives the same when run again. A trace's values are its carries and results.

        The second trace may differ for no fault of the function's, if the first has settled the layouts of what it
        captures, or a pipeline's stages. Then a third has to be like the second, and one without those like the first.
        """
        number = self._numbering.of
        first = number(values)
        trace_again = functools.partial(self._with_same_counters, trace_again)
        with watching_counters():
            second = number(trace_again())
        if second == first:
            return
        if self._settled() != self._at_start and number(trace_again()) == second:
            self._unsettle()
            if number(trace_again()) == first:
                return
        cause = (
            "the function computes something else each time that it is called, or at its first call, as it does if it "
            "draws from a generator, advances a counter or clears a flag. It is traced and not called at each step, so "
            "every step would repeat the same values."
        )
        raise RepeatError(cause, self._fix)


class _Numbering:
    """Gives one number to all the values that the same ops make of the same data."""

    def __init__(self, first: int, fingerprints: Mapping[int, Hashable]) -> None:
        self._first = first
        self._fingerprints = fingerprints
        self._numbers: dict[Hashable, int] = {}

    def of(self, results: Sequence[Value]) -> list[Hashable]:
        """Return the numbers of some values. One that is older than the function stands for itself."""
        found: dict[Value, Hashable] = {}
        positions = {x: at for at, x in enumerate(dict.fromkeys(results))}
        for value in ancestry(results, self._first, _reads)[0]:
            # Only their order tells apart two carries of one spec.
            position = positions.get(value) if isinstance(value.op, Parameter) else value.output
            key = (self._op(value), position, *(found.get(x, x) for x in _reads(value)))
            found[value] = self._numbers.setdefault(key, len(self._numbers))
        return [found.get(x, x) for x in results]

    def _op(self, value: Value) -> Hashable:
        """Return a value's op, less whatever counts the calls that have been traced."""
        match value.op:
            case Input(spec, index):
                # On one rank a fingerprint is only a serial number, and the data is all there.
                fingerprint = self._fingerprints.get(index) if spec.placement.size > 1 else None
                return spec, fingerprint, _data(value.graph.sources[index])
            case TakePart() | JoinParts() | SumParts():
                return value.op.name
            case Call() as call:
                return replace(call, routine=call.routine.partition(" #")[0])
        return value.op


def _reads(value: Value) -> list[Value]:
    return [*value.inputs, *(x for body in value.regions for x in body.results)]


def _data(source: Hashable) -> Hashable:
    if isinstance(source, Number):
        return source.index
    return checksum(source) if isinstance(source, ARRAY_TYPES) else source
