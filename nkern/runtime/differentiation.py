"""The two ways to take a gradient: by adding to the job that is being traced, and by walking eager calls back.

Each eager call's gradient is itself an eager call, whose program holds that call's backward pass. So both ways use the
same rules, and either can be differentiated again.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from nkern.infer import dtypes
from nkern.infer.errors import TracingError
from nkern.infer.functions.marks import gives_arrays, may_share
from nkern.infer.ir.graph import Value
from nkern.infer.transforms import gradients
from nkern.infer.transforms.backward import ancestry, backward
from nkern.runtime import dispatch, tape, views
from nkern.runtime.listening import unreported
from nkern.runtime.tape import Origin, Pull
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active

_parents = operator.attrgetter("parents")


def _refuse_captured(name: str, *_: object) -> NoReturn:
    raise TracingError(
        f"{name} has a custom gradient, but reads a tensor that is being differentiated and is not its argument.",
        "Pass that tensor as an argument, or wrap it in nk.stop_gradient.",
    )


class Traced:
    """Differentiates within a trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._graph = trace.graph

    def now(self) -> int:
        """Return a number that is above those of all the tensors so far."""
        return len(self._graph.values)

    @contextlib.contextmanager
    def watching(self, arguments: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Give new tensors for the arguments, whose gradients can be taken after the block."""
        watched = [self.alias(x) for x in arguments]
        self._targets = list(map(self._trace.value, watched))
        yield watched

    def gradients(self, result: Tensor, seed: Tensor) -> list[Tensor | None]:
        """Return the gradient of each tensor that was watched."""
        arguments = (self._trace.value(result), self._trace.value(seed), self._targets)
        if self._trace.has_users_gradients:
            found = gradients.gradients(*arguments)
        else:
            found = unreported(gradients.gradients, *arguments)
        return [None if value is None else Tensor._tracing(value) for value in found]

    def alias(self, x: Tensor) -> Tensor:
        """Return another tensor that is `x`."""
        return views.of_kind(Tensor._tracing(self._graph.alias(self._trace.value(x))), x)

    def stopped(self, x: Tensor) -> Tensor:
        """Return `x` as a constant."""
        return views.of_kind(Tensor._tracing(self._graph.stopped(self._trace.value(x))), x)

    def customised(self, name: str, result: Tensor, inputs: Sequence[Tensor], pull: Pull, first: int) -> Tensor:
        """Return `result` with the gradient `pull`. What was made from number `first` on is its function's own."""
        self._trace.has_users_gradients = True
        value, *given = map(self._trace.value, (result, *inputs))
        _, captured = ancestry([value], first, gradients.parents, given)
        # These stand between the result and what it captured, so that a gradient which goes there is noticed.
        refuse = functools.partial(_refuse_captured, name)
        guards = [self._graph.derive(self._graph.alias(x), refuse, [x]) for x in captured]

        def pull_values(g: Value, *_: Value) -> list[Value | None]:
            parts = [None if part is None else self._trace.value(part) for part in pull(Tensor._tracing(g))]
            return [*parts, *guards]

        return Tensor._tracing(self._graph.derive(self._graph.alias(value), pull_values, [*given, *guards]))

    def recompute(self, results: Sequence[Tensor], first: int) -> None:
        """Let go of what was made from number `first` on, apart from `results`."""
        gradients.recompute(self._graph, first, list(map(self._trace.value, results)))


class Eager:
    """Differentiates calls that run at once. It has the methods of `Traced`."""

    def now(self) -> int:
        return next(tape.numbers)

    @contextlib.contextmanager
    def watching(self, arguments: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        watched = list(map(self.alias, arguments))
        self._targets = []
        for x in watched:
            x._origin = x._origin or Origin(frozenset())
            x._origin.sessions |= {self}
            self._targets.append(x._origin)
        tape.sessions.add(self)
        token = tape.is_taking.set(True)
        inner = tape.customised_from.set(math.inf)
        try:
            yield watched
        finally:
            tape.sessions.discard(self)
            tape.is_taking.reset(token)
            tape.customised_from.reset(inner)

    def gradients(self, result: Tensor, seed: Tensor) -> list[Tensor | None]:
        if result._origin is None:
            return [None] * len(self._targets)
        self._again: dict[Origin, Tensor] = {}
        return backward({result._origin: seed}, self._targets, _parents, self._pull, operator.add)

    def gradient_for(self, x: Tensor, result: Tensor, seed: Tensor) -> Tensor | None:
        """Return the gradient of a tensor that is on the tape, whether or not it was watched."""
        self._targets = [x._origin]
        return self.gradients(result, seed)[0]

    def alias(self, x: Tensor) -> Tensor:
        alias = self.stopped(x)
        if tape.origin_of(x):
            tape.record(alias, "alias", _same, [tape.snapshot(x)])
        return alias

    def stopped(self, x: Tensor) -> Tensor:
        copy = tape.snapshot(x)
        copy._origin = None
        return views.of_kind(copy, x)

    def customised(self, name: str, result: Tensor, inputs: Sequence[Tensor], pull: Pull, first: int) -> Tensor:
        result._bring_up_to_date()
        given = list(filter(None, map(tape.origin_of, inputs)))
        _, captured = ancestry(filter(None, [tape.origin_of(result)]), first, _parents, given)
        guards = [Origin(x.sessions, parents=[x], pull=functools.partial(_refuse_captured, name)) for x in captured]
        result = self.stopped(result)
        if given or guards:
            origin = tape.record_pull(result, name, inputs, lambda g: [*pull(g), *[g] * len(guards)])
            origin.parents += guards
            origin.sessions = origin.sessions.union(*(guard.sessions for guard in guards))
        return result

    def recompute(self, results: Sequence[Tensor], first: int) -> None:
        for x in results:
            x._bring_up_to_date()
        inside, _ = ancestry(filter(None, map(tape.origin_of, results)), first, _parents)
        for origin in inside:
            for index, parent in enumerate(origin.parents[: len(origin.operands)]):
                if parent and parent.number >= first and parent.function:
                    origin.operands[index] = parent

    def _pull(self, origin: Origin, g: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        self._again.pop(origin, None)
        if origin.pull:
            return origin.pull(g)
        operands = [*self._operands(origin), g]
        name = f"grad of {origin.name.removeprefix('grad of ')}"

        def gradient(index: int) -> Tensor | None:
            part = dispatch.call(name, _pullback(origin.function, index, len(wanted)), operands, *origin.static)
            return None if part.dtype == dtypes.bool_ else part

        return [gradient(index) if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def _operands(self, origin: Origin) -> list[Any]:
        """Return a call's operands, having computed again those that were let go."""

        def forgotten(node: Origin) -> list[Origin | None]:
            return [x for x in node.operands if isinstance(x, Origin) and x not in self._again]

        def known(node: Origin) -> list[Any]:
            return [self._again[x] if isinstance(x, Origin) else x for x in node.operands]

        for node in ancestry([origin], 0, forgotten)[0][:-1]:
            self._again[node] = dispatch.call(node.name, node.function, known(node), *node.static)
        return known(origin)


def differentiator() -> Traced | Eager:
    """Return a new one of whichever suits this thread's calls."""
    trace = active.get()
    return Eager() if trace is None else Traced(trace)


def _same(x: Value) -> Value:
    return x


@functools.lru_cache(maxsize=1024)
def _pullback(function: Callable[..., Value], index: int, count: int) -> Callable[..., Value]:
    """Return the function that takes another's `count` operands and its result's gradient, and gives one operand's.

    It gives a bool if the result does not depend on that operand. Zeros would be passed further back, where an infinite
    derivative would turn them into NaN.
    """

    def pullback(*arguments: Any) -> Value:
        operands = list(arguments[:count])
        g, *static = arguments[count:]
        x = operands[index] = g.graph.alias(operands[index])
        (found,) = gradients.gradients(function(*operands, *static), g, [x])
        return g.graph.scalar(False, dtypes.bool_, g.placement) if found is None else found

    pullback.__dict__.update({name: getattr(function, name, ()) for name in ("scalar_positions", "none_positions")})
    return gives_arrays(may_share(pullback))
