"""Which tensors NumPy can work on as they are, and the tensors that are made of its results.

Those are made without a spec or a chain, which cost more than a small call does. `describe` and `find_view` supply them
when they are first asked for. A view holds no memory either: it is a base and a path, which is followed at each use.
"""

import functools
import os
from collections.abc import Sequence
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST
from nkern.comm.errors import Failure
from nkern.infer import dtypes
from nkern.infer.dtypes import Array, DType
from nkern.infer.functions import subscripts, view_chains
from nkern.infer.functions.view_chains import Chain
from nkern.infer.functions.view_steps import (
    Broadcast,
    Diagonal,
    Part,
    Pick,
    Reshape,
    Slice,
    Step,
    Strided,
    Transpose,
    Windows,
)
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import views, world
from nkern.runtime.direct import stamps
from nkern.runtime.tensor_data import Tensor, View

# What a tensor's `_direct` says, once it is not None. They are bits, so that those of two operands can be joined.
REFUSED, REAL, COMPLEX = 0, 1, 2
# A plan stores its results row by row. This bit says that NumPy would have put the axes in another order.
REORDERED = 4
# NumPy computes half types in another way than a plan does.
KINDS: dict[DType, int] = {
    **dict.fromkeys((dtypes.bool_, *dtypes.INTEGERS, dtypes.float32, dtypes.float64), REAL),
    **dict.fromkeys((dtypes.complex64, dtypes.complex128), COMPLEX),
}
# The types of NumPy's arrays, and of its scalars that have those dtypes.
NUMPYS = frozenset([np.ndarray, *(dtype.type for dtype in KINDS)])
# Each item of a path is a key of basic indexing, which has one of these types, or else a step that is no slice.
KEYS = frozenset([int, slice, tuple, type(None), type(...)])
Path = tuple[Any, ...]
# A path that has grown longer than this is merged, as a chain is.
LONGEST_PATH = 8

# Whether there are other ranks, and so fingerprints. It is known by the time that any tensor is admitted.
has_peers = False

_allocate = object.__new__


class Settings(NamedTuple):
    """What the environment and the launch decide.

    Attributes:
        placement: the only one whose tensors are taken, since a rank outside another would have to plan.
        target: the value of `NKERN_TARGET`.
    """

    placement: Placement
    target: str


@functools.cache
def settings() -> Settings:
    global has_peers
    size = world.world_size()
    has_peers = size > 1
    return Settings(Placement(HOST, range(size)), os.environ.get("NKERN_TARGET", ""))


def is_on() -> bool:
    """Return whether any call may go without a plan."""
    return settings().target in ("", "numpy")


def elements(x: Tensor) -> Any:
    """Return NumPy's array or scalar of a tensor's own memory, or None if calls on it have to be planned."""
    if not x._direct and not _admit(x):
        return None
    base = x._root
    if base is None:
        return x._shard
    if not base._direct and not _admit(base):
        return None
    array: Any = base._shard
    for step in x._path:
        array = array[step] if type(step) in KEYS else stepped(array, step)
        if array is None:
            break
    return array


def sound_elements(x: Tensor) -> Any:
    """Return `elements`, unless a fault stands in their place. A shape that depended on those could differ by rank."""
    array = elements(x)
    base = x if x._root is None else x._root
    return None if type(base._fingerprint) is Failure else array


def writable_elements(x: Tensor) -> Any:
    """Return `elements`, having made sure that a write to them reaches nothing but the tensor's base and views."""
    if not x._direct and not _admit(x):
        return None
    base = x._root
    if base is None:
        base = x
    elif not base._direct and not _admit(base):
        return None
    if base._views is not None:
        base._expire_views()
    # As in `memory.seen_elsewhere`, each count includes the reference that is passed.
    held: Any = base
    is_seen = getrefcount(held._shard) != 2 or (held._shard.base is not None and getrefcount(held._shard.base) != 2)
    if is_seen or not held._shard.flags.writeable or (held._direct & REORDERED and not held._shard.flags.c_contiguous):
        _detach(base)
    return held._shard if base is x else elements(x)


def _detach(base: Tensor) -> None:
    """Give a base memory of its own."""
    shard = base._shard
    if not isinstance(shard, np.ndarray):
        return
    if shard.flags.c_contiguous:
        base._shard = memory.copy(shard)
    else:
        origin = base._origin
        order: Any = "C" if base._direct and base._direct & REORDERED else "K"
        base._hold(base.spec, shard.copy(order))
        base._origin = origin
        _admit(base)


def stepped(array: Array, step: Step) -> Array | None:
    """Return NumPy's view after a step, or None if memory that is `REORDERED` does not allow one."""
    match step:
        case Reshape(shape):
            try:
                return array.reshape(shape, copy=False)
            except ValueError:
                return None
        case Transpose(axes):
            return array.transpose(axes)
        case Part(is_real):
            return array.real if is_real else array.imag
        case Broadcast(shape):
            return np.broadcast_to(array, shape)
        case Windows(axis, size):
            return np.lib.stride_tricks.sliding_window_view(array, size, axis)
    assert isinstance(step, Diagonal)
    return array.diagonal(step.offset, -2, -1)


def new(data: Any, kind: int, shape_varies: bool | None) -> Tensor:
    """Return the tensor of an array that nothing else refers to, or of NumPy's scalar."""
    x = _allocate(Tensor)
    x._shard = data
    x._direct = kind
    x._shape_varies = shape_varies
    x._fingerprint = 0
    x._root = x._path = x._spec = x._key = x._known_view = x._views = None
    x._reduced_copy = x._value = x._spent = x._origin = None
    return x


def new_view(x: Tensor, step: object, kind: int, shape_varies: bool | None) -> Tensor:
    """Return the view that one more key or step leads to, from a tensor that `elements` takes."""
    view = _allocate(Tensor)
    if x._root is None:
        view._root = x
        x._was_viewed = True
        view._path = (step,)
    else:
        view._root = x._root
        path = x._path if len(x._path) < LONGEST_PATH else _path_of(x._chain.steps)
        view._path = (*path, step)
    view._direct = kind
    view._shape_varies = shape_varies
    view._fingerprint = 0
    view._shard = view._spec = view._key = view._known_view = view._views = None
    view._reduced_copy = view._value = view._spent = view._origin = None
    if has_peers:
        view._path_digest = stamps.of_path(view._path)
        stamps.note_view(view)
    return view


def _admit(x: Tensor) -> bool:
    """Find out whether NumPy can work on a tensor that a plan has made or changed."""
    if x._direct is None:
        x._direct = _kind_of(x)
    return bool(x._direct)


def _kind_of(x: Tensor) -> int | None:
    spec = x.spec
    if not spec.is_replicated_on_host or x._value is not None or x._spent:
        return REFUSED
    if spec.placement is not settings().placement or not is_on():
        return REFUSED
    view = x._known_view
    if x._root is None and view is not None and view.base is not None:
        if not _has_path(view.chain):
            return REFUSED
        x._path = _path_of(view.chain.steps)
        x._path_digest = stamps.of_path(x._path)
        x._root = view.base
    kind = KINDS.get(spec.dtype, REFUSED)
    if x._root is not None:
        is_reordered = spec.ndim > 1 and _admit(x._root) and (x._root._direct or 0) & REORDERED
    elif type(x._shard) is not np.ndarray or (view is not None and not view.chain.is_writable):
        return REFUSED
    else:
        is_reordered = not _lies_as_in_numpy(x._shard, view and view.chain)
    return kind | REORDERED if kind and is_reordered else kind


def _lies_as_in_numpy(shard: Array, chain: Chain | None) -> bool:
    if chain is None or chain.form is None:
        return shard.flags.c_contiguous
    strides = tuple(stride // shard.itemsize for stride, n in zip(shard.strides, shard.shape, strict=True) if n > 1)
    outermost_first = sorted(range(shard.ndim), key=lambda axis: -shard.strides[axis])
    return chain.form == (strides, False, True) and shard.transpose(outermost_first).flags.c_contiguous


def _has_path(chain: Chain) -> bool:
    """Return whether NumPy's own steps give the view, read-only just if it is."""
    kinds = set(map(type, chain.steps))
    moves = any(isinstance(step, Slice) and step.moves for step in chain.steps)
    return (
        kinds.isdisjoint((Pick, Strided))
        and not moves
        and chain.is_writable == kinds.isdisjoint((Broadcast, Diagonal, Windows))
    )


def _path_of(steps: Sequence[Step]) -> Path:
    return tuple((*map(_as_slice, step.window), ...) if isinstance(step, Slice) else step for step in steps)


def _as_slice(entry: tuple[int, int, int, int | None]) -> slice:
    start, step, extent, _ = entry
    stop = start + step * extent
    return slice(start, stop if stop >= 0 else None, step) if extent else slice(0, 0)


def outline(x: Tensor) -> Any:
    """Return an array that has the shape and dtype of a tensor with no spec, even if its base has been spent."""
    base = x._root
    if base is None:
        return x._shard
    array: Any = elements(x) if x._direct else None
    if array is not None:
        return array
    array = np.broadcast_to(np.zeros((), base.dtype), base.shape)
    for step in x._path:
        array = array[step] if type(step) in KEYS else stepped(array, step)
    return array


@functools.lru_cache(maxsize=4096)
def _spec_of(shape: tuple[int, ...], dtype: DType) -> TensorSpec:
    return TensorSpec.create(shape, dtype, settings().placement, B)


def describe(x: Tensor) -> TensorSpec:
    """Give a tensor its spec, and return that. One that is no view can then be an operand of a plan."""
    array = outline(x)
    spec = _spec_of(array.shape, array.dtype)
    if x._root is not None:
        x._spec = spec
        return spec
    if not isinstance(array, np.ndarray):
        array = np.array(array)
    elif not array.flags.c_contiguous:
        x._known_view = View(None, view_chains.strided(array.shape, array.strides, array.itemsize))
    _hold(x, spec, array)
    return spec


def _hold(x: Tensor, spec: TensorSpec, array: Array) -> None:
    """Set what a plan reads of a tensor whose values stay the same."""
    kind, origin = x._direct, x._origin
    is_as_in_numpy = x._root is None or (array.flags.writeable and not (x._root._direct or 0) & REORDERED)
    if array.flags.c_contiguous and is_as_in_numpy:
        # Its key does not depend on its chain.
        x._shard = array
        x._spec = x._key = spec
    else:
        x._hold(spec, array)
    x._direct, x._origin = kind, origin


def find_view(x: Tensor) -> View | None:
    """Return a tensor's `_view`, which has yet to be worked out."""
    base = x._root
    if base is None:
        describe(x)
        return x._known_view
    chain: Chain | None = base._chain
    for step in x._path:
        assert chain is not None
        steps: tuple[Step, ...] = (step,)
        if type(step) in KEYS:
            selection = subscripts.select(chain.shape, subscripts.separate(step)[0])
            steps = (Slice(selection.window), Reshape(selection.shape))
        chain = view_chains.extended(chain, steps, not isinstance(step, Diagonal | Windows))
    assert chain is not None
    x._known_view = View(base, chain)
    return x._known_view


def hold_view(x: Tensor, array: Array) -> None:
    """Let a view be an operand of a plan, until the next write to its base."""
    assert x._root is not None
    _hold(x, x._spec or _spec_of(array.shape, array.dtype), array)
    views.watch(x, x._root)
