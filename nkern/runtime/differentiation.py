"""The two ways to differentiate: by adding to the job that is being traced, and by walking over eager calls.

Each eager call's gradient or tangent is itself an eager call, whose program holds that call's backward or forward pass.
So both ways use the same rules, and either can be differentiated again.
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
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.transforms import gradients, tangents
from nkern.infer.transforms.backward import ancestry, backward, forward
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

    def node(self, result: Tensor) -> Any:
        """Return what stands for a result as it is now, whatever is written to it later."""
        return self._trace.value(result)

    def gradients(self, nodes: Sequence[Any], seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradient of each tensor that was watched, given those of some results."""
        if active.get() is not self._trace:
            cause = "the function that vjp returned has leaked out of the traced function that called vjp."
            raise TracingError(cause, "Call it there, and return its results.")
        summed = gradients.by_node(nodes, map(self._trace.value, seeds))
        return self._added(gradients.joint_gradients, self._graph, summed, self._targets)

    def tangents(self, nodes: Sequence[Any], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the tangent of each of some results, given one or None for each tensor that was watched."""
        given = {x: self._trace.value(seed) for x, seed in zip(self._targets, seeds, strict=True) if seed is not None}
        return self._added(tangents.tangents, given, nodes)

    def _added(self, transform: Callable[..., list[Value | None]], *arguments: object) -> list[Tensor | None]:
        found = transform(*arguments) if self._trace.has_users_gradients else unreported(transform, *arguments)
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

        tangents.may_be_nonlinear(pull_values, name)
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

    def node(self, result: Tensor) -> Any:
        result._bring_up_to_date()
        return result._origin

    def gradients(self, nodes: Sequence[Any], seeds: Sequence[Tensor]) -> list[Tensor | None]:
        self._again: dict[Origin, Tensor] = {}
        try:
            return backward(gradients.by_node(nodes, seeds), self._targets, _parents, self._pull, operator.add)
        finally:
            self._again = {}

    def tangents(self, nodes: Sequence[Any], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        self._again = {}
        given = {x: seed for x, seed in zip(self._targets, seeds, strict=True) if seed is not None}
        return forward(given, nodes, _parents, self._push)

    def gradient_for(self, x: Tensor, result: Tensor, seed: Tensor) -> Tensor | None:
        """Return the gradient of a tensor that is on the tape, whether or not it was watched."""
        self._targets = [x._origin]
        return self.gradients([result._origin], [seed])[0]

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
        refuse = functools.partial(_refuse_captured, name)
        guards = [Origin(x.sessions, parents=[x], pull=refuse, push=refuse) for x in captured]
        result = self.stopped(result)
        if given or guards:

            def guarded(g: Tensor) -> list[Tensor | None]:
                return [*pull(g), *[g] * len(guards)]

            origin = tape.record_pull(result, name, inputs, guarded)
            origin.push = functools.partial(_through_custom_gradient, name, guarded, result.spec)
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

    def _push(self, origin: Origin, given: Sequence[Any]) -> Any:
        if origin.push:
            return origin.push(given)
        if origin.pull:
            assert origin.spec is not None
            return _transposed(origin.name, origin.pull, origin.spec, given)
        varied = tuple(at for at, tangent in enumerate(given) if tangent is not None)
        operands = [*self._operands(origin), *(given[at] for at in varied)]
        function = _pushforward(origin.function, varied, len(given))
        tangent = dispatch.call(f"jvp of {origin.name}", function, operands, *origin.static)
        return None if tangent.dtype == dtypes.bool_ else tangent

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

    return _with_operands_of(function, pullback)


@functools.lru_cache(maxsize=1024)
def _pushforward(function: Callable[..., Value], varied: tuple[int, ...], count: int) -> Callable[..., Value]:
    """Return the function that takes another's `count` operands and the tangents of some, and gives its result's.

    As in `_pullback`, a bool says that there is none.
    """

    def pushforward(*arguments: Any) -> Value:
        operands = list(arguments[:count])
        given = arguments[count : count + len(varied)]
        graph: Graph = given[0].graph
        for at in varied:
            operands[at] = graph.alias(operands[at])
        result = function(*operands, *arguments[count + len(varied) :])
        (found,) = tangents.tangents({operands[at]: t for at, t in zip(varied, given, strict=True)}, [result])
        return graph.scalar(False, dtypes.bool_, result.placement) if found is None else found

    return _with_operands_of(function, pushforward)


def _with_operands_of(function: Callable[..., Value], derived: Callable[..., Value]) -> Callable[..., Value]:
    derived.__dict__.update({name: getattr(function, name, ()) for name in ("scalar_positions", "none_positions")})
    return gives_arrays(may_share(derived))


def _transposed(name: str, pull: Pull, spec: TensorSpec, given: Sequence[Tensor | None]) -> Tensor | None:
    """Return a result's tangent, which is the gradient of its `pull`, since that is linear."""
    way = Eager()
    beside = way.stopped(next(tangent for tangent in given if tangent is not None))
    with way.watching([dispatch.call(name, _ones, [beside], spec)]) as (g,):
        pairs = [
            (x, tangent) for x, tangent in zip(pull(g), given, strict=True) if x is not None and tangent is not None
        ]
        nodes = [way.node(x) for x, _ in pairs]
    return way.gradients(nodes, [tangent for _, tangent in pairs])[0]


def _through_custom_gradient(name: str, pull: Pull, spec: TensorSpec, given: Sequence[Tensor | None]) -> Tensor | None:
    """Only a trace of the user's gradient shows whether it is linear. One that reads values has none."""
    trace = Trace([], is_local=False)
    with contextlib.suppress(TracingError), trace.running():

        def pull_values(g: Value) -> list[Value | None]:
            return [None if x is None else trace.value(x) for x in pull(Tensor._tracing(g))]

        traced = [None if tangent is None else trace.value(tangent) for tangent in given]
        tangents.transposed(trace.graph, pull_values, spec, traced, name)
    return _transposed(name, pull, spec, given)


def _ones(beside: Value, spec: TensorSpec) -> Value:
    return beside.graph.full(spec.resolved(), 1)
