"""Checks that a function that is traced once, to run many times, would add the same ops each time.

One that draws from a generator or advances a counter would not, and its loop would repeat the first values in silence.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from nkern.arrays.checksums import checksum
from nkern.arrays.devices import ARRAY_TYPES
from nkern.infer.errors import TracingError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.batches import JoinParts, SumParts, TakePart
from nkern.infer.primitives.calls import Call
from nkern.infer.transforms.backward import ancestry

SCAN_FIX = "Put the counter or the random key in the carry, or make the values first and pass them in xs."


def check_repeatable(
    first: int,
    results: Sequence[Value],
    trace_again: Callable[[], Sequence[Value]],
    fix: str,
    fingerprints: Mapping[int, Hashable] = MappingProxyType({}),
) -> None:
    """Refuse the function that gave `results`, from value number `first` on, unless it gives the same when run again.

    The second trace may differ for no fault of the function's, since the first has settled the layouts of what it
    captures. So it is refused only if a third differs again.

    Args:
        fingerprints: those of the constant inputs, of which a rank may hold only a part.
    """
    numbering = _Numbering(first, fingerprints)
    latest = numbering.of(results)
    for _ in range(2):
        before = latest
        latest = numbering.of(trace_again())
        if latest == before:
            return
    cause = (
        "the function computes something else each time that it is called, as it does if it draws from a generator or "
        "advances a counter. It is traced and not called at each step, so every step would repeat the same values."
    )
    raise TracingError(cause, fix)


class _Numbering:
    """Gives one number to all the values that the same ops make of the same data."""

    def __init__(self, first: int, fingerprints: Mapping[int, Hashable]) -> None:
        self._first = first
        self._fingerprints = fingerprints
        self._numbers: dict[Hashable, int] = {}

    def of(self, results: Sequence[Value]) -> list[Hashable]:
        """Return the numbers of some values. One that is older than the function stands for itself."""
        found: dict[Value, Hashable] = {}
        for value in ancestry(results, self._first, _reads)[0]:
            key = (self._op(value), value.output, *(found.get(x, x) for x in _reads(value)))
            found[value] = self._numbers.setdefault(key, len(self._numbers))
        return [found.get(x, x) for x in results]

    def _op(self, value: Value) -> Hashable:
        """Return a value's op, less whatever counts the calls that have been traced."""
        match value.op:
            case Input(spec, index):
                return spec, self._fingerprints.get(index), _data(value.graph.sources[index])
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
