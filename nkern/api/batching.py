"""`micro_batched`: one construct for gradient accumulation and for pipelines."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nkern.api.creation import asarray
from nkern.api.gradients import stop_gradient
from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError, located
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.phases import MicroBatches, Parts, Phase, united
from nkern.infer.layout.sbp import B
from nkern.infer.primitives.batches import JoinParts, TakePart, alike_parts, summed
from nkern.infer.primitives.elementwise import astype, where, widen
from nkern.infer.transforms.batch_means import share_counts
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.repeating import RepeatCheck
from nkern.runtime.signatures import Parameters, parameters_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import flatten, unassigned

Function = Callable[..., Any]


@located
def micro_batched(
    f: Function, count: int, *, batch: Parameters | None = None, weight: Function | None = None
) -> Jitted:
    """Return the `jit` function that gives the mean of `f` over `count` parts of a batch, one part at a time.

    Its gradient is accumulated, so only one part's activations are held. Inside `f`, tensors on different placements
    may meet: each placement of the weights is a stage of a pipeline, which alternates forward and backward passes.

    Args:
        f: returns a float tensor, such as a mean loss, or a tree of them.
        batch: the positions or names of the arguments whose tensors and arrays are cut along their first axis. By
            default they are all but the first.
        weight: takes the arguments of `f` and returns how much that part counts. By default each counts by its rows,
            and a sum that is divided by a count, as in `nn.cross_entropy`, is divided by the whole batch's count.

    >>> loss = nk.micro_batched(lambda w, x: nk.mean(w * x), 2)  # two rows of x at a time
    >>> float(nk.grad(loss)(nk.asarray(1.0), nk.arange(4.0)))
    1.5
    """
    if not callable(f) or not (weight is None or callable(weight)):
        raise ArgumentTypeError("f and weight must be functions.", "Pass the functions, not their results.")
    count = as_int(count, "count")
    if count < 1:
        raise ArgumentError(f"count is {count}.", "Pass a positive number of micro-batches.")
    inner = f._function if isinstance(f, Jitted) else f
    listed = parameters_of(inner, 0 if batch is None else batch)

    @functools.wraps(inner)
    def mean(*args: Any, **kwargs: Any) -> Any:
        overrides.refuse("micro_batched", args, kwargs)
        if not is_tracing():
            raise UnsupportedError("an eager gradient cannot pass through micro-batches.", "Take it under nk.jit.")
        if current_trace().graph.phase.run:
            raise UnsupportedError("micro-batches cannot be nested.", "Multiply the two counts instead.")
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        names = [name for name in arguments if (name in listed) != (batch is None)]
        return _mean(inner, weight, _Batch(arguments, names), count)

    return f._like(mean) if isinstance(f, Jitted) else Jitted(mean)


class _Batch:
    """A call's arguments, of which some are cut."""

    def __init__(self, arguments: dict[int | str, Any], names: Sequence[int | str]) -> None:
        trace, self._arguments = current_trace(), arguments
        leaves, self._structure = flatten({name: arguments[name] for name in names})
        self._leaves = [trace.call("asarray", _same, [x], ()) if _is_array(x) else x for x in leaves]
        self.tensors = [x for x in self._leaves if _has_rows(x)]
        extents = sorted({x.shape[0] for x in self.tensors})
        if len(extents) != 1:
            cause = f"the batch's tensors have {extents} rows." if extents else "no argument holds a batch."
            raise ShapeError(cause, "Name the arguments to cut in batch=, and give their tensors one first extent.")
        self.rows: int = extents[0]

    def cut(self, parts: Parts) -> list[Any]:
        """Every `count`-th row leaves each rank its own share of a split batch, where a run of rows would not."""
        if parts.count == 1:
            return [x[:] if _has_rows(x) else x for x in self._leaves]
        return [current_trace().call("getitem", _part, [x], (parts,)) if _has_rows(x) else x for x in self._leaves]

    def call(self, function: Function, leaves: Sequence[Any]) -> Any:
        """Return a function's result on what `cut` gave."""
        copies = self._structure.unflatten(leaves)
        arguments = {**self._arguments, **copies}
        positional = [x for name, x in arguments.items() if isinstance(name, int)]
        keywords = {name: x for name, x in arguments.items() if isinstance(name, str)}
        cause = "micro-batches have no order, so they cannot assign into their arguments or into captured tensors."
        fix = "Write x = x + y for x += y, and return what is to be kept: it is averaged."
        with current_trace().repeating(UnsupportedError(cause, fix)), unassigned("a micro-batch", copies, ()):
            return function(*positional, **keywords)


def _part(x: Value, parts: Parts) -> Value:
    return x.graph.add(TakePart(parts), [x])


def _same(x: Any) -> Any:
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_cupy_array(x)


def _has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def _mean(f: Function, weight: Function | None, batch: _Batch, count: int) -> Any:
    graph = current_trace().graph
    run = MicroBatches[Value](max(min(count, batch.rows), 1), batch.rows)
    kinds = alike_parts(len(graph.values), run.count, [x.spec for x in batch.tensors])
    shares = None if weight is None else _shares(weight, batch, kinds)
    run.varying.update(_values(batch.tensors))
    first = len(graph.values)
    results: dict[Parts, list[Any]] = {}
    structures = []
    for parts in kinds:
        with _phase(Phase(run, parts)):
            results[parts], structure = _traced_parts(f, batch, parts)
        structures.append(structure)
    if any(other != structure for other in structures):
        raise ArgumentError("the function returned different trees for different micro-batches.")
    for column in zip(*results.values(), strict=True):
        _check_alike(column)
    traced = {parts: _values(own) for parts, own in results.items()}
    if weight is None and run.count > 1:
        share_counts(graph, first, run, traced)
    graph.begin("micro_batched")
    means = []
    for column in zip(*traced.values(), strict=True):
        terms = {}
        for parts, x in zip(kinds, column, strict=True):
            with _phase(Phase(run, parts)):
                terms[parts] = _weighted(x, shares, parts, batch.rows)
        total = Tensor._tracing(astype(summed(terms) if run.count > 1 else terms[kinds[0]], column[0].dtype))
        everywhere = united([*run.stages, total.placement])
        means.append(total if everywhere is total.placement else total.to(everywhere, B))
        graph.begin("micro_batched")
    return structure.unflatten(means)


def _traced_parts(f: Function, batch: _Batch, parts: Parts) -> tuple[list[Any], Any]:
    """Return the leaves and the tree of what a function gives for each of some parts."""

    def traced() -> tuple[list[Any], Any]:
        leaves, structure = flatten(batch.call(f, batch.cut(parts)))
        return leaves, structure

    trace = current_trace()
    fix = "Make the values outside, with a row for each of the batch's. nk.random's differ by part with one key."
    check = RepeatCheck(trace.graph, fix, trace.fingerprints)
    leaves, structure = traced()
    if parts.stop - parts.start > 1:
        check.compare(_values(leaves), lambda: _values(traced()[0]))
    return leaves, structure


@contextlib.contextmanager
def _phase(phase: Phase) -> Iterator[None]:
    graph = current_trace().graph
    outer = graph.phase
    graph.phase = phase
    try:
        yield
    finally:
        graph.phase = outer


def _values(leaves: Iterable[object]) -> list[Value]:
    return [current_trace().value(x) for x in leaves if isinstance(x, Tensor)]


def _check_alike(column: Sequence[Any]) -> None:
    """Refuse one of the results, from each part, unless they can be averaged."""
    if not all(isinstance(x, Tensor) and dtypes.is_float(x.dtype) for x in column):
        raise ArgumentTypeError(f"the function returned {column[0]!r:.60}.", "Return float tensors, to be averaged.")
    if len({x.shape for x in column}) > 1:
        raise ShapeError("a result's shape depends on the micro-batch.", "Return a mean over its rows.")


def _shares(weight: Function, batch: _Batch, kinds: Sequence[Parts]) -> Value:
    """Return each part's share. They are worked out first, so that no backward pass waits for a later forward one."""
    trace = current_trace()
    joined = []
    for parts in kinds:
        x = stop_gradient(batch.call(weight, batch.cut(parts)))
        if not isinstance(x, Tensor | Number | numbers.Real) or _has_rows(x):
            raise ShapeError(f"weight returned {x!r:.60}.", "Return one number, such as a count of tokens.")
        row = trace.value(asarray(x).astype(dtypes.float64).reshape(1))
        joined.append(trace.graph.add(JoinParts(parts, parts.count), [row]) if parts.count > 1 else row)
    trace.graph.begin("micro_batched")
    weights = functools.reduce(operator.add, joined)
    return weights / weights.sum()


def _weighted(x: Value, shares: Value | None, parts: Parts, rows: int) -> Value:
    """A part that counts for nothing may have a mean of NaN."""
    x = widen(x)
    if shares is None:
        return x * (parts.rows(rows) / rows if rows else 1.0)
    shares = astype(x.graph.box(shares, shares.spec.moved(x.placement, B)), x.dtype)
    share = (_part(shares, parts) if parts.count > 1 else shares).reshape(())
    return where(share == 0, 0, x * share)
