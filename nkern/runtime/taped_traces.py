"""Runs a function as one plan while an eager gradient is being taken, and puts it on the tape as one call.

The trace is kept. Going back through the call adds a backward pass to it, which is run and taped in the same way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer import dtypes
from nkern.infer.errors import TracingError
from nkern.infer.ir.graph import Value
from nkern.infer.transforms.gradients import joint_gradients
from nkern.infer.transforms.tangents import tangents
from nkern.runtime import tape
from nkern.runtime.compiling import jit_program, plain_planner
from nkern.runtime.tape import Origin
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active
from nkern.runtime.trees import flatten


class EagerOnlyError(TracingError):
    """What an eager call has recorded can only be gone through eagerly."""


class _Seeds(dict[Value, Tensor]):
    """The gradients of some of a call's results."""

    def __add__(self, other: "_Seeds") -> "_Seeds":
        return _Seeds({**self, **{value: self[value] + g if value in self else g for value, g in other.items()}})


def run_traced(function: Callable[[], Any]) -> Any:
    """Return the tree of tensors that a function gives. Every tensor that it reads gets its gradient."""
    trace = Trace([], is_local=False)
    with trace.running():
        results, tree = flatten(function())
        values = list(map(trace.value, results))
    return tree.unflatten(_TapedTrace(trace).run(values))


class _TapedTrace:
    """A trace, and its leaves as they were when it first read them."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._leaves: list[Tensor] = []

    def run(self, values: Sequence[Value]) -> list[Tensor]:
        """Return a tensor for each of some values, and note how it was made."""
        trace = self._trace
        for x in trace.leaves[len(self._leaves) :]:
            x._bring_up_to_date()
            self._leaves.append(tape.snapshot(x))
        program = jit_program(trace, [Tensor._tracing(x) for x in values], (), plain_planner(), wants_code=True)
        results: list[Tensor] = program.run(list(self._leaves))
        watched = {at: origin for at, x in enumerate(self._leaves) if (origin := tape.origin_of(x))}
        if not watched:
            return results
        sessions = frozenset[object]().union(*(origin.sessions for origin in watched.values()))
        call = Origin(sessions, parents=[*watched.values()], pull=lambda seeds: self._gradients(seeds, [*watched]))
        call.push = functools.partial(self._tangents, values, [*watched])
        for x, value in zip(results, values, strict=True):
            if dtypes.is_inexact(x.dtype):
                x._origin = Origin(sessions, parents=[call], pull=_seeding(value), push=_picking(value))
        return results

    def _gradients(self, seeds: _Seeds, positions: Sequence[int]) -> list[Tensor | None]:
        if active.get() is not None:
            cause = "this goes back through a loop or a vmap that an eager vjp ran, which cannot be traced afterwards."
            raise EagerOnlyError(cause, "Call nk.vjp inside the function that is traced.")
        trace = self._trace
        targets = [value for at in positions if (value := trace.initial[at]) is not None]
        with trace.running():
            traced = {value: trace.value(tape.snapshot(g)) for value, g in seeds.items()}
            found = joint_gradients(trace.graph, traced, targets)
        results = iter(self.run([g for g in found if g is not None]))
        return [None if g is None else next(results) for g in found]

    def _tangents(
        self, values: Sequence[Value], positions: Sequence[int], given: Sequence[Tensor | None]
    ) -> dict[Value, Tensor]:
        trace = self._trace
        with trace.running():
            pairs = zip([trace.initial[at] for at in positions], given, strict=True)
            seeds = {x: trace.value(tape.snapshot(t)) for x, t in pairs if x is not None and t is not None}
            found = {x: t for x, t in zip(values, tangents(seeds, values), strict=True) if t is not None}
        return dict(zip(found, self.run(list(found.values())), strict=True))


def _picking(value: Value) -> Callable[[Sequence[dict[Value, Tensor]]], Tensor | None]:
    return lambda found: found[0].get(value)


def _seeding(value: Value) -> Callable[[Tensor], Sequence[_Seeds]]:
    return lambda g: [_Seeds({value: g})]
