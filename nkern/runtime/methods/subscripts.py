"""Reading and assigning by a key."""

import dis
import functools
import gc
import math
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.errors import ArgumentTypeError, Error, TracingError
from nkern.infer.functions import positions, subscripts, view_chains
from nkern.infer.functions.view_steps import Pick, Reshape, Slice, Step
from nkern.runtime import dispatch, views, world
from nkern.runtime.methods import masked, repeated_views, selecting, unsplitting, view_functions, writes
from nkern.runtime.namespace_methods import numpy_namespace
from nkern.runtime.tensor_data import Tensor

_STORE_SUBSCR = dis.opmap["STORE_SUBSCR"]


def get(x: Tensor, key: object) -> Tensor:
    """Return `x[key]`, as a view if the key has no arrays, and as a scalar if it names one element."""
    if masked.is_in(key):
        key = masked.with_mask(x, key)
        gathered = masked.at_positions(x, key)
        if gathered is not None:
            return gathered
    template, arrays, mask = _taken_apart(x, key)
    if mask is not None and dispatch.is_tracing():
        return masked.select(x, mask, template)
    if x._base.spec.is_automatic:
        unsplitting.note_read(x, template, arrays)
    if not arrays:
        known = repeated_views.find(subscripts.get, x, (template, None))
        if known is not None:
            return known
        if _is_moving(x, template, "index"):
            return _get_at_any_position(x, template)
    found = None if mask is None else _counted(x, mask, template)
    result = dispatch.call("index", subscripts.get, (x, *arrays), template, found)
    is_scalar = not result.spec.shape and ... not in template
    if not arrays:
        if ... in template and x._is_scalar:
            return views.as_array(result)
        result = result if is_scalar else views.make_view(result, x, _basic_steps(x, template))
        return repeated_views.keep("index", subscripts.get, x, (template, None), result)
    if is_scalar or not all(isinstance(index, Tensor) and index._is_scalar for index in arrays):
        return result
    selection = subscripts.select(x.shape, template)
    pick = Pick(selection.axes, len(views.own(x)._indices))
    return views.make_view(result, x, (Slice(selection.window), Reshape(selection.shape), pick), arrays)


def assign(x: Tensor, key: object, value: object) -> None:
    """Carry out `x[key] = value`."""
    key = masked.with_mask(x, key) if masked.is_in(key) else key
    template, arrays, mask = _taken_apart(x, key)
    if type(value) is masked.Masked:
        masked.assign(x, mask, template, value)
        return
    if x._base.spec.is_automatic:
        unsplitting.note_index(x, template, arrays)
    is_view = isinstance(value, Tensor) and value._view is not None
    if not arrays and (is_view or x._view is not None or _is_moving(x, template, "assign")):
        steps = _located_steps(x, template)
        writes.assign(x, steps, value)
    else:
        value, found = _with_counts(x, mask, template, value)
        writes.update("assign", subscripts.assign, x, (value, *arrays), template, found)


def _is_moving(x: Tensor, template: subscripts.Template, name: str) -> bool:
    """Return whether an eager call has a position that is to be a run-time number."""
    if dispatch.is_tracing():
        return False
    window, reshape = _located_steps(x, template, name)
    assert isinstance(window, Slice)
    # A slice that keeps a split axis has cuts of its own, even if it has one element.
    rest = [item for item in template if item is not None]
    gap = rest.index(...) if ... in rest else len(rest)
    kept = [at if at < gap else at + x.ndim - len(rest) for at, item in enumerate(rest) if type(item) is tuple]
    has_own_cuts = name == "index" and any(x.spec.splitters(axis) and window.window[axis][2] == 1 for axis in kept)
    return bool(positions.lifted(x.spec, (window, reshape))[1]) and not has_own_cuts


def _get_at_any_position(x: Tensor, template: subscripts.Template) -> Tensor:
    steps = _basic_steps(x, template)
    result = dispatch.call("index", *writes.at_any_position(positions.read, (x,), steps, -1))
    is_scalar = not result.shape and ... not in template
    return result if is_scalar else views.make_view(result, x, steps)


class Flat:
    """What `x.flat` gives: the elements of a tensor as one axis. Reading gives copies, and assigning changes it."""

    def __init__(self, x: Tensor) -> None:
        self._tensor = x
        self.index = 0

    @property
    def base(self) -> Tensor:
        """The tensor."""
        return self._tensor

    def copy(self) -> Tensor:
        """Return the elements as a new vector."""
        return view_functions.flattened(self._tensor)

    def __next__(self) -> Tensor:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __len__(self) -> int:
        return self._tensor.size

    def __iter__(self) -> Iterator[Tensor]:
        return self

    def __getitem__(self, key: object) -> Tensor:
        found = self._tensor.reshape(-1)[key]
        return found if found._is_scalar else found.copy()

    def __setitem__(self, key: object, value: object) -> None:
        x = self._tensor
        if type(key) is int and x.ndim and views.own(x)._chain.is_contiguous:
            # Through a view, a new position need not be planned.
            x.reshape(-1)[key] = value
            return
        value = self._cycled(key, value)
        template, arrays, mask = _taken_apart(x, key)
        value, found = _with_counts(x if mask is None else x.reshape(-1), mask, template, value)
        writes.update_flat(subscripts.assign, x, (value, *arrays), template, found)

    def _cycled(self, key: object, value: object) -> object:
        """NumPy does not broadcast here. It takes the values in order, and starts again when they run out."""
        if type(value) is not Tensor and not isinstance(value, np.ndarray | list | tuple | range):
            return value
        values = dispatch.as_operand(value)
        if values.size <= 1:
            return value
        shape = self._tensor.reshape(-1)[key].shape
        return value if shape in ((), values.shape) else numpy_namespace().resize(values, shape)

    def __eq__(self, other: object) -> Any:
        return self.copy() == other

    def __ne__(self, other: object) -> Any:
        return self.copy() != other

    def __lt__(self, other: object) -> Any:
        return self.copy() < other

    def __le__(self, other: object) -> Any:
        return self.copy() <= other

    def __gt__(self, other: object) -> Any:
        return self.copy() > other

    def __ge__(self, other: object) -> Any:
        return self.copy() >= other

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        return view_functions.flattened(self._tensor).__array__(dtype, copy)


def _with_counts(
    x: Tensor, mask: object, template: subscripts.Template, value: object
) -> tuple[object, tuple[int, ...] | None]:
    """One number needs no counts, and nor does a rank that holds nothing."""
    if mask is None:
        return value, None
    value = dispatch.as_operand(value) if isinstance(value, list | tuple) else value
    if dispatch.is_tracing() or world.rank() not in x.placement or math.prod(getattr(value, "shape", ())) == 1:
        return value, None
    return value, tuple(dispatch.call("index", subscripts.counted, (x, mask), template).numpy().tolist())


def _basic_steps(x: Tensor, template: subscripts.Template) -> tuple[Step, ...]:
    """A run-time number cannot be hashed."""
    try:
        return _steps_to(x.spec.shape, template)
    except TracingError:
        return _steps_to.__wrapped__(x.spec.shape, template)


def _located_steps(x: Tensor, template: subscripts.Template, name: str = "assign") -> tuple[Step, ...]:
    try:
        return _basic_steps(x, template)
    except Error as error:
        error.locate(name, [repr(x.spec)])
        raise


@functools.lru_cache(maxsize=1024)
def _steps_to(shape: Shape, template: subscripts.Template) -> tuple[Step, ...]:
    selection = subscripts.select(shape, template)
    return Slice(selection.window), Reshape(selection.shape)


def refuse_shuffling(x: Tensor, position: int, value: Tensor, caller: FrameType) -> None:
    """NumPy's `shuffle` runs `x[i], x[j] = x[j], x[i]` on what is not its own array, which would lose a row.

    In Python that line means the same as it does on an array. So it is refused only where compiled code runs it: the
    caller is then not at an assignment, and holds a view of the row that is about to be overwritten.
    """
    if caller.f_code.co_code[caller.f_lasti] == _STORE_SUBSCR or value._base is not x._base:
        return
    base = x._base
    row, _ = view_chains.followed(x._chain, _located_steps(x, (position,)))
    # A direct view is not among those that its base watches.
    others = [each() for each in base._views or ()]
    others += [each for each in gc.get_referrers(base) if type(each) is Tensor and each._root is base]
    if any(other is not None and other is not value and other._chain.steps == row for other in others):
        error = ArgumentTypeError(
            "it swaps rows through views, which would lose some.", "Write x[...] = x[rng.permutation(len(x))]."
        )
        error.locate("shuffle")
        raise error


def _taken_apart(tensor: Tensor, key: object) -> tuple[subscripts.Template, list[Any], Any]:
    """Return a key's template, its arrays, and its mask if it has nothing else. Other masks become positions."""
    template = subscripts.plain_template(key)
    if template is not None:
        return template, [], None
    template, arrays = subscripts.separate(key, dispatch.as_operand)
    masks = [x for x in arrays if x.dtype == dtypes.bool_]
    # A NumPy mask gives a shape that a trace, or a rank outside the placement, can know without any counts.
    if not masks or (len(arrays) == 1 and (isinstance(masks[0], Tensor) or _all_can_count(tensor))):
        return template, arrays, masks[0] if masks else None
    return template, [each for x in arrays for each in _as_positions(x)], None


def _as_positions(index: Any) -> Sequence[object]:
    if index.dtype != dtypes.bool_:
        return [index]
    return np.nonzero(index) if isinstance(index, np.ndarray) else selecting.nonzero(index)


def _all_can_count(x: Tensor) -> bool:
    return not dispatch.is_tracing() and x.placement.size == world.world_size()


def _counted(x: Tensor, mask: object, template: subscripts.Template) -> tuple[int, ...]:
    return selecting.read_counts("index", subscripts.counted, (x, mask), template)
