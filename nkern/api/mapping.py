"""`vmap`: a function of one example, applied to many at once."""

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nkern.api.creation import asarray
from nkern.api.functions import moveaxis, stack
from nkern.api.gradients import name_of
from nkern.api.staging import Staged
from nkern.arrays import foreign
from nkern.arrays.devices import is_cupy_array
from nkern.infer import overrides
from nkern.infer.errors import ArgumentError, ArgumentTypeError, AxisError, ShapeError, UnsupportedError, located
from nkern.infer.functions import shapes
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.loops import Parameter, element_spec
from nkern.infer.primitives.shards import whole_along
from nkern.infer.transforms.batching import batched
from nkern.infer.transforms.mapped_axis import Mapped, MappedAxis
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.listening import unreported
from nkern.runtime.taped_traces import EagerOnlyError
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import flatten, leaf_name, unassigned

Function = Callable[..., Any]

_NUMBERS = (np.generic, Number, int, float, complex)


@located
def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Return the function that applies `f` to each slice of its arguments along an axis, and stacks the results.

    `f` is traced once, on one example, and its ops then run on all the examples together. If the mapped axis is split,
    each rank computes its own examples.

    Args:
        in_axes: the axis to map in each positional argument, or None for one that all the examples share. It is one
            entry for all, or a tuple with a tree of entries for each. Keyword arguments are mapped along axis 0.
        out_axes: where the mapped axis goes in each result, or None for one that is the same for every example.

    >>> rows = nk.asarray([[3.0, 4.0], [5.0, 12.0]], sbp=nk.S(0))
    >>> nk.vmap(lambda row, scale: scale * nk.linalg.norm(row), in_axes=(0, None))(rows, 2).tolist()
    [10.0, 26.0]
    """
    name = name_of(f)
    inner = f._function if isinstance(f, Jitted) else f
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    _check_axes("in_axes", in_axes)
    _check_axes("out_axes", out_axes)
    if not (in_axes is None or isinstance(in_axes, tuple | numbers.Integral)):
        raise ArgumentTypeError(
            f"in_axes is a {type(in_axes).__name__}.", "Pass a tuple, with an entry for each argument."
        )

    def traced(*args: object, **kwargs: object) -> Any:
        return _traced(inner, _Arguments(args, kwargs, in_axes), out_axes)

    traced.__name__ = name
    staged = Staged(traced, "vmap", inner, (in_axes, out_axes))

    @located
    def vmap(*args: object, **kwargs: object) -> object:
        overrides.refuse("vmap", args, kwargs)
        args = tuple(map(_keys_joined, args, _axis_of_each(args, in_axes)))
        try:
            returned = traced(*args, **kwargs) if is_tracing() else staged(*args, **kwargs)
        except EagerOnlyError:
            if is_tracing():
                raise
            return _one_by_one(inner, _Arguments(args, kwargs, in_axes), out_axes)
        if not isinstance(returned, _Written):
            return returned
        _Arguments(args, kwargs, in_axes).write(name, returned.changes)
        return returned.result

    wrapped = functools.wraps(inner)(vmap)
    return f._like(wrapped) if isinstance(f, Jitted) else wrapped


class _Written(NamedTuple):
    """What a function returned, and the new values of the leaves that it wrote to, by their positions."""

    result: Any
    changes: dict[int, Tensor]


class _Arguments:
    """A call's arguments.

    Attributes:
        axes: the axis of each leaf that is mapped, by its position.
        size: the number of examples.
    """

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object], in_axes: Any) -> None:
        self.leaves, self._structure = flatten((args, kwargs))
        given = _for_each_leaf("in_axes", in_axes, args, "the arguments")
        given += [0] * (len(self.leaves) - len(given))
        self.axes = {at: self._checked(at, axis) for at, axis in enumerate(given) if axis is not None}
        sizes = {at: self.leaves[at].shape[axis] for at, axis in self.axes.items()}
        if not sizes:
            raise ArgumentError("no argument is mapped.", "Give in_axes an axis for at least one tensor.")
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{size} in {self._name(at)}" for at, size in sizes.items())
            raise ShapeError(
                f"the mapped axes have different extents: {listed}.", "Give a shared argument None in in_axes."
            )
        self.size: int = next(iter(sizes.values()))

    def _name(self, at: int) -> str:
        return f"argument {leaf_name(self._structure, at).partition('.')[2]}"

    def _checked(self, at: int, axis: int) -> int:
        x = self.leaves[at] = foreign.viewed(self.leaves[at])
        if not _is_array(x) or not x.ndim:
            kind = (
                "a 0-d tensor" if _is_array(x) else "a number" if isinstance(x, _NUMBERS) else f"a {type(x).__name__}"
            )
            fix = "Give it None in in_axes, or pass a tensor. A list is a tree, whose items are mapped one by one."
            raise ShapeError(f"{self._name(at)} is {kind}, which has no axis to map.", fix)
        if not -x.ndim <= axis < x.ndim:
            raise AxisError(f"in_axes is {axis} for {self._name(at)}, which has shape {x.shape}.")
        return int(axis % x.ndim)

    def call(self, f: Function, examples: Sequence[Tensor]) -> Any:
        """Return the result of a function on one example of each mapped leaf."""
        replaced = dict(zip(self.axes, examples, strict=True))
        copies = self._structure.unflatten([replaced.get(at, x) for at, x in enumerate(self.leaves)])
        with unassigned(name_of(f), copies, ()):
            return f(*copies[0], **copies[1])

    def write(self, name: str, changes: dict[int, Tensor]) -> None:
        """Assign to the leaves whose examples were written to, as a loop over their slices would have."""
        tensors = [x for x in self.leaves if isinstance(x, Tensor)]
        for at in changes:
            x = self.leaves[at]
            if isinstance(x, Tensor) and sum(map(x._overlaps, tensors)) > 1:
                fix = "Pass it once, or write to a copy."
                raise ArgumentError(f"{name} writes to {self._name(at)}, which overlaps another argument.", fix)
        for at, new in changes.items():
            self.leaves[at][...] = new


def _traced(f: Function, arguments: _Arguments, out_axes: Any) -> Any:
    trace = current_trace()
    graph = trace.graph
    wholes = _mapped_values(arguments)
    axis = MappedAxis(arguments.size, next((x.spec for x in wholes if x.spec.splitters(0)), None))
    cause = "a mapped function assigns into a tensor that its examples share."
    with trace.repeating(UnsupportedError(cause, "Write to a copy and return it, or map that tensor too.")):
        graph.begin("vmap")
        parameters = list(map(_example_of, wholes))
        examples = list(map(Tensor._tracing, parameters))
        leaves, structure = flatten(returned := arguments.call(f, examples))
        results = [_result_value(x, parameters[0]) for x in leaves]
        finals = list(map(trace.value, examples))
    changed = {at: new for at, new, old in zip(arguments.axes, finals, parameters, strict=True) if new is not old}
    placed = _for_each_leaf("out_axes", out_axes, returned, "the result")
    placed += [arguments.axes[at] for at in changed]
    sources = dict(zip(parameters, wholes, strict=True))
    found = unreported(batched, axis, sources, [*results, *changed.values()])
    graph.begin("vmap")
    stacked = [Tensor._tracing(_stacked(axis, x, place)) for x, place in zip(found, placed, strict=True)]
    result = structure.unflatten(stacked[: len(leaves)])
    return _Written(result, dict(zip(changed, stacked[len(leaves) :], strict=True))) if changed else result


def _mapped_values(arguments: _Arguments) -> list[Value]:
    """Return the mapped leaves with that axis first. An array takes the placement of the first tensor."""
    trace = current_trace()
    beside = [x for x in arguments.leaves if isinstance(x, Tensor) and trace.is_placed(trace.value(x))][:1]
    moved = [
        trace.call("vmap", _axis_first, [arguments.leaves[at], *beside], (axis,)) for at, axis in arguments.axes.items()
    ]
    return list(map(trace.value, moved))


def _axis_first(x: Value, *others: Any) -> Value:
    """As a batch axis, the mapped one stays split wherever an op has a choice."""
    x = shapes.moveaxis(x, others[-1], 0)
    return x.graph.box(x, replace(x.spec, batch_axis=0))


def _example_of(whole: Value) -> Value:
    example = whole.graph.add(Parameter(element_spec(whole_along(whole.spec.resolved(), 0))))
    # A pipeline finds its stages by following the batch.
    run = whole.graph.phase.run
    if run and whole in run.varying:
        run.varying.add(example)
    return example


def _result_value(x: object, beside: Value) -> Value:
    trace = current_trace()
    if not (_is_array(x) or isinstance(x, _NUMBERS)):
        raise ArgumentTypeError(f"the function returned a {type(x).__name__}.", "Return tensors, in any tree.")
    if isinstance(x, Tensor) and trace.is_placed(trace.value(x)):
        return trace.value(x)
    return trace.value(trace.call("vmap", _first, [x, Tensor._tracing(beside)], ()))


def _first(x: Value, _: Value) -> Value:
    return x


def _stacked(axis: MappedAxis, x: Mapped, place: int | None) -> Value:
    if place is None:
        if x.is_batched:
            raise ArgumentError("out_axes is None for a result that depends on the example.", "Give it an axis.")
        return x.value
    whole = axis.batched(x)
    if not -whole.ndim <= place < whole.ndim:
        raise AxisError(f"out_axes is {place} for a result that has shape {whole.shape} with the mapped axis first.")
    return shapes.moveaxis(whole, 0, place)


def _one_by_one(f: Function, arguments: _Arguments, out_axes: Any) -> Any:
    """Call a function that cannot be traced on each example in turn."""
    if not arguments.size:
        raise ShapeError("there are no examples, and the function cannot be traced to find its results' shapes.")
    wholes = [moveaxis(arguments.leaves[at], axis, 0) for at, axis in arguments.axes.items()]
    returned = [arguments.call(f, [x[row] for x in wholes]) for row in range(arguments.size)]
    structure = flatten(returned[0])[1]
    columns = zip(*map(structure.flatten_up_to, returned), strict=True)
    placed = _for_each_leaf("out_axes", out_axes, returned[0], "the result")
    return structure.unflatten([x[0] if at is None else stack(x, at) for x, at in zip(columns, placed, strict=True)])


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) or is_cupy_array(x)


def _is_none(x: object) -> bool:
    return x is None


def _check_axes(name: str, axes: object) -> None:
    for x in flatten(axes)[0]:
        if not isinstance(x, numbers.Integral) or isinstance(x, bool):
            raise ArgumentTypeError(f"{name} holds {x!r:.60}.", "Give each entry an axis, or None.")


def _for_each_leaf(name: str, axes: Any, tree: object, subject: str) -> list[Any]:
    """Return an axis or None for each leaf of a tree. An entry of `axes` may stand for a whole subtree."""
    entries, outline = flatten(axes, _is_none)
    structure = flatten(tree)[1]
    try:
        subtrees = [flatten(x)[1] for x in outline.flatten_up_to(tree)]
    except ValueError as error:
        raise ArgumentError(f"{name} does not have the tree of {subject}: {error!s:.200}") from None
    filled = [own.unflatten([entry] * own.num_leaves) for own, entry in zip(subtrees, entries, strict=True)]
    return list(structure.flatten_up_to(outline.unflatten(filled)))


def _axis_of_each(args: Sequence[object], in_axes: Any) -> Sequence[Any]:
    if not isinstance(in_axes, tuple):
        return [in_axes] * len(args)
    if len(in_axes) != len(args):
        fix = "Give it an entry for each positional argument."
        raise ArgumentError(f"in_axes has {len(in_axes)} entries, for {len(args)} positional arguments.", fix)
    return in_axes


def _keys_joined(x: object, axis: object) -> object:
    """Return the keys that `random.split` gave as one key with an axis, and anything else as it is."""
    if not (isinstance(axis, numbers.Integral) and isinstance(x, tuple | list) and x):
        return x
    if not all(isinstance(key, Key) and not getattr(key.bits, "ndim", 0) for key in x):
        return x
    bits = [key.bits for key in x]
    if all(type(each) is int for each in bits):
        return Key(np.array(bits, np.int64))
    return Key(stack([asarray(each, dtype=np.int64) for each in bits]))
