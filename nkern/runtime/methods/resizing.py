"""Gives a tensor another shape in place, as `x.shape = ...` and `x.resize(...)` do."""

import gc
import math

from nkern.infer.arguments import ShapeLike, as_shape
from nkern.infer.errors import ArgumentError, Error, TracingError
from nkern.infer.functions import padding, shapes, view_chains
from nkern.infer.functions.view_steps import Reshape
from nkern.infer.ir.graph import Value
from nkern.runtime import dispatch, views
from nkern.runtime.methods import view_functions
from nkern.runtime.tensor_data import ARRAY_0D, Tensor, View
from nkern.runtime.tracing import active


class _InPlaceError(ArgumentError, AttributeError):
    """NumPy raises an AttributeError."""


def set_shape(x: Tensor, shape: ShapeLike) -> None:
    """Make `x` what `x.reshape(shape)` is, if that is a view. The views of `x` stay its views."""
    was_viewed = getattr(x, "_was_viewed", False)
    try:
        reshaped = view_functions.reshaped("reshape", shapes.reshape, x, shape)
        x._was_viewed = was_viewed
        if reshaped.shape == x.shape:
            return
        _check_own(x)
        if reshaped._base is not x._base:
            raise _InPlaceError(f"a view with these strides cannot take the shape {reshaped.shape}.", "Use reshape.")
        if x._base is x:
            _reshape_base(x, reshaped)
        else:
            reshaped._bring_up_to_date()
            _take_over(x, reshaped, reshaped._view)
    except Error as error:
        error.locate("shape")
        raise


def resize(x: Tensor, shape: ShapeLike) -> None:
    """Make `x` its leading elements in another shape, followed by zeros if there are too few."""
    shape = as_shape(shape)
    if not x._chain.is_contiguous:
        raise ArgumentError("only a row-major tensor can be resized in place.", "Use np.resize.")
    if math.prod(shape) == x.size:
        set_shape(x, shape)
        return
    _check_own(x)
    if x._base is not x or _views_of(x):
        raise ArgumentError("a view, or a tensor that has views, cannot change its size.", "Use np.resize.")
    _take_over(x, dispatch.call("resize", _resized, (x,), shape), None if shape else ARRAY_0D)


def _resized(x: Value, shape: tuple[int, ...]) -> Value:
    size = math.prod(shape)
    return padding.pad(x.reshape(-1)[:size], [(0, max(size - x.size, 0))]).reshape(shape)


def _check_own(x: Tensor) -> None:
    trace = active.get()
    if trace is not None and not trace.may_reshape(x):
        cause = "a traced function cannot change the shape of an argument, or of a tensor from outside it."
        raise TracingError(cause, "Write x = x.reshape(...).")


def _reshape_base(x: Tensor, reshaped: Tensor) -> None:
    """Each view of `x` now starts with a reshape back to the old shape."""
    old_shape = x.shape
    chain = reshaped._chain.as_base()
    # A view's spec and chain may have yet to be worked out, from the base's old shape.
    others = [(each, each.spec, each._view) for each in _views_of(x, ignored=reshaped)]
    contents = dispatch.call("reshape", view_functions.sharing(shapes.reshape), (x,), reshaped.shape)
    x._expire_views()
    _take_over(x, contents, View(None, chain) if chain.form or not chain.shape else None)
    for each, _, view in others:
        assert view is not None
        rebased = view_chains.extended(chain, (Reshape(old_shape), *view.chain.steps), view.chain.is_writable)
        assert rebased is not None
        each._view = view._replace(chain=rebased)


def _views_of(x: Tensor, ignored: Tensor | None = None) -> list[Tensor]:
    """A base keeps no list of all its views, which would slow every slice. So they are sought among all objects."""
    if not getattr(x, "_was_viewed", False):
        return []
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    # Another thread may be halfway through making a tensor, whose last field is then unset.
    tensors = [each for each in gc.get_objects() if type(each) is Tensor and hasattr(each, "_origin")]
    if was_frozen:
        gc.freeze()
    return [each for each in tensors if each._base is x and each is not x and each is not ignored]


def _take_over(x: Tensor, new: Tensor, view: View | None) -> None:
    """Give `x` the contents of a tensor that nothing else refers to."""
    spec = new.spec
    x._view = None
    x._hold(spec, new._shard)
    x._fingerprint, x._origin, x._value = new._fingerprint, new._origin, new._value
    if new._value is not None:
        x._key = None
    if view is not None:
        views.attach(x, view)
