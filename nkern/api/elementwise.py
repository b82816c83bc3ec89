"""The functions of each element that need the runtime: for 0-d arrays, devices or shapes from data."""

from typing import cast, overload

from nkern.api.creation import Where, asarray
from nkern.api.public import TensorLike, public, unwrapped_public
from nkern.infer import overrides
from nkern.infer.dtypes import DTypeLike
from nkern.infer.primitives import elementwise
from nkern.runtime import views
from nkern.runtime.dispatch import call
from nkern.runtime.methods import selecting
from nkern.runtime.tensor import Tensor


@overload
def where(condition: TensorLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...
@unwrapped_public
def where(
    condition: TensorLike, x1: TensorLike | None = None, x2: TensorLike | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """Return `x1` where `condition` is true, and `x2` elsewhere. With neither, it is `nonzero`.

    >>> x = nk.asarray([-2, 3, -1])
    >>> nk.where(x > 0, x, 0).tolist()
    [0, 3, 0]
    """
    # A wrapper would add a quarter to a small call.
    if overrides.active:
        arguments = (condition, x1, x2)
        override = overrides.find(arguments, {})
        if override is not None:
            return cast(Tensor, override(where, arguments, {}))
    if x1 is None and x2 is None:
        return selecting.nonzero(condition)
    return views.as_array(call("where", elementwise.where, (condition, x1, x2)))


@public
def astype(x: TensorLike, dtype: DTypeLike, /, *, copy: bool = True, device: Where = None) -> Tensor:
    """Return `x` converted to `dtype`. With `copy=False`, a tensor that already has it is returned itself.

    >>> nk.astype(nk.asarray([1.9, -1.9]), nk.int32).tolist()
    [1, -1]
    """
    if device is not None and device is not getattr(x, "placement", None):
        return asarray(x, dtype, device=device)
    if not copy and isinstance(x, Tensor) and x.dtype == dtype:
        return x
    return views.of_kind(call("astype", elementwise.astype, (x,), dtype), x)
