"""Draws from a generator that has state, as NumPy's have. Under `jit` Python makes them again before each run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nkern.arrays.devices import AnyArray
from nkern.infer.errors import TracingError
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime.tensor_data import ARRAY_0D, Tensor
from nkern.runtime.tracing import Trace

KEY_FIX = "Draw the numbers first and pass them in, or draw with nk.random from a key."


class Stream:
    """The base of such generators. One that is passed to a `jit` function is static, and told by its identity."""


class Drawn(NamedTuple):
    """This rank's shard of a draw, and the word for its fingerprint."""

    shard: AnyArray | None
    word: tuple[int, ...]


class DrawnSource(NamedTuple):
    """The source of an input that is drawn: the index of the tape's entry that gives its `Drawn`."""

    entry: int

    def shard(self, leaves: Sequence[object], numbers: Sequence[Any]) -> AnyArray | None:
        found: Drawn = numbers[self.entry]
        return found.shard

    def word(self, leaves: Sequence[object], numbers: Sequence[Any]) -> tuple[int, ...]:
        found: Drawn = numbers[self.entry]
        return found.word


def at_each_call(trace: Trace, function: Callable[..., object], operands: Sequence[object], example: object) -> Number:
    """Return the result of a function that is called before each run, in the order of the program."""
    if trace.is_repeating or trace.graph.phase.run is not None or not trace.can_draw:
        cause = "this code is traced once and run many times, so every run would get the same random numbers."
        raise TracingError(cause, KEY_FIX)
    return trace.graph.tape.effect(function, tuple(operands), example)


def traced_draw(trace: Trace, function: Callable[..., Drawn], operands: Sequence[object], spec: TensorSpec) -> Tensor:
    """Return the traced tensor, on the host, whose shard a function draws before each run."""
    entry = at_each_call(trace, function, operands, None)
    x = Tensor._tracing(trace.graph.input(spec, DrawnSource(entry.index)))
    if not spec.shape:
        x._view = ARRAY_0D
    return x
