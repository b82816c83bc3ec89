"""`micro_batched`: one construct for gradient accumulation and for pipelines."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nkern.api.creation import asarray
from nkern.api.elementwise import where
from nkern.api.gradients import stop_gradient
from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError, located
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.phases import MicroBatches, Phase, united
from nkern.infer.layout.sbp import B
from nkern.infer.transforms.batch_means import Part, share_counts
from nkern.runtime.differentiation import differentiator
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit import Jitted
from nkern.runtime.signatures import Parameters, flattener, parameters_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

Function = Callable[..., Any]

# Each micro-batch is traced and planned on its own.
MAX_MICRO_BATCHES = 1024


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
    """
    if not callable(f) or not (weight is None or callable(weight)):
        raise ArgumentTypeError("f and weight must be functions.", "Pass the functions, not their results.")
    if not 1 <= (count := as_int(count, "count")) <= MAX_MICRO_BATCHES:
        raise ArgumentError(f"count is {count}.", f"Pass a number of micro-batches from 1 to {MAX_MICRO_BATCHES}.")
    inner = f._function if isinstance(f, Jitted) else f
    listed = parameters_of(inner, 0 if batch is None else batch)

    @functools.wraps(inner)
    def mean(*args: Any, **kwargs: Any) -> Any:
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
        leaves, self._structure = flattener()({name: arguments[name] for name in names})
        self._leaves = [trace.call("asarray", _same, [x], ()) if _is_array(x) else x for x in leaves]
        self.tensors = [x for x in self._leaves if _has_rows(x)]
        extents = sorted({x.shape[0] for x in self.tensors})
        if len(extents) != 1:
            cause = f"the batch's tensors have {extents} rows." if extents else "no argument holds a batch."
            raise ShapeError(cause, "Name the arguments to cut in batch=, and give their tensors one first extent.")
        self.rows: int = extents[0]

    def rows_of(self, part: int, count: int) -> int:
        """Return how many rows a part has."""
        return len(range(part, self.rows, count))

    def cut(self, part: int, count: int) -> list[Any]:
        """Every `count`-th row leaves each rank its own share of a split batch, where a run of rows would not."""
        return [x[part::count] if _has_rows(x) else x for x in self._leaves]

    def call(self, function: Function, leaves: Sequence[Any]) -> Any:
        """Return a function's result on what `cut` gave."""
        cut = self._structure.unflatten(leaves)
        arguments = {**self._arguments, **cut}
        keywords = {name: x for name, x in arguments.items() if isinstance(name, str)}
        trace, known = current_trace(), len(current_trace().stand_ins)
        outer = [x for x in (*flattener()(arguments)[0], *trace.stand_ins) if isinstance(x, Tensor)]
        before = [x._value for x in outer]
        result = function(*(x for name, x in arguments.items() if isinstance(name, int)), **keywords)
        captured = list(zip(trace.stand_ins, trace.initial, strict=True))[known:]
        if any(getattr(x, "_value", None) is not old for x, old in (*zip(outer, before, strict=True), *captured)):
            fix = "Write x = x + y for x += y, and return what is to be kept: it is averaged."
            raise UnsupportedError("micro-batches have no order, so they cannot assign into their arguments.", fix)
        return result


def _same(x: Any) -> Any:
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_cupy_array(x)


def _has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def _mean(f: Function, weight: Function | None, batch: _Batch, count: int) -> Any:
    trace, count = current_trace(), max(min(count, batch.rows), 1)
    graph, run = trace.graph, MicroBatches(count, batch.rows)
    shares = _shares(weight, batch, count)
    run.varying.update(map(trace.value, batch.tensors))
    outer, first = graph.phase, len(graph.values)
    cuts, results, structures = dict[int, list[Any]](), dict[int, list[Any]](), []
    try:
        # The backward pass goes from the last op to the first, and so adds up the gradients from part 0 on.
        for part in reversed(range(count)):
            graph.phase = Phase(run, part)
            cuts[part] = batch.cut(part, count)
            results[part], structure = flattener()(batch.call(f, cuts[part]))
            structures.append(structure)
    finally:
        graph.phase = outer
    if any(other != structure for other in structures):
        raise ArgumentError("the function returned different trees for different micro-batches.")
    columns = list(zip(*(results[part] for part in range(count)), strict=True))
    for column in columns:
        _check_alike(column)
    if weight is None and count > 1:
        parts = [
            Part(_values(filter(_has_rows, cuts[part])), _values(results[part]), batch.rows_of(part, count))
            for part in range(count)
        ]
        if share_counts(graph, first, parts):
            # What is made of arrays alone could be traced again on another placement, with each part's own counts.
            columns = [tuple(map(differentiator().alias, column)) for column in columns]
    means = []
    for column in columns:
        total = functools.reduce(operator.add, map(_weighted, column, shares)).astype(column[0].dtype)
        everywhere = united([*run.stages, total.placement])
        means.append(total if everywhere is total.placement else total.to(everywhere, B))
    return structure.unflatten(means)


def _values(tensors: Iterable[Tensor]) -> list[Value]:
    return list(map(current_trace().value, tensors))


def _check_alike(column: Sequence[Any]) -> None:
    """Refuse one of the results, from each part, unless they can be averaged."""
    if not all(isinstance(x, Tensor) and dtypes.is_float(x.dtype) for x in column):
        raise ArgumentTypeError(f"the function returned {column[0]!r:.60}.", "Return float tensors, to be averaged.")
    if len({x.shape for x in column}) > 1:
        raise ShapeError("a result's shape depends on the micro-batch.", "Return a mean over its rows.")


def _shares(weight: Function | None, batch: _Batch, count: int) -> list[Any]:
    """They are worked out first, so that no backward pass has to wait for a later forward one."""
    if weight is None:
        return [batch.rows_of(part, count) / batch.rows if batch.rows else 1.0 for part in range(count)]
    weights = [stop_gradient(batch.call(weight, batch.cut(part, count))) for part in range(count)]
    for x in weights:
        if not isinstance(x, Tensor | Number | numbers.Real) or _has_rows(x):
            raise ShapeError(f"weight returned {x!r:.60}.", "Return one number, such as a count of tokens.")
    weights = [asarray(x).astype(dtypes.float64) for x in weights]
    total = sum(weights)
    return [x / total for x in weights]


def _weighted(x: Tensor, share: Any) -> Tensor:
    """A part that counts for nothing may have a mean of NaN."""
    x = x.astype(dtypes.widened(x.dtype))
    if not isinstance(share, Tensor):
        return x * float(share)
    share = share.to(x.placement, B).astype(x.dtype)
    return where(share == 0, 0, x * share)
