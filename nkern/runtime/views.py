"""Makes a new tensor a view, a scalar or a 0-d array where NumPy's would be one. `writes` keeps views up to date."""

import weakref
from collections.abc import Sequence

from nkern.infer.functions import view_chains
from nkern.infer.functions.view_steps import Step
from nkern.runtime.tensor_data import ARRAY_0D, Tensor, View
from nkern.runtime.tracing import active

_SWEPT_FROM = 64


def as_array(x: Tensor) -> Tensor:
    """Return a new tensor, having made it an array if it is 0-d."""
    if x._is_scalar:
        x._view = ARRAY_0D
    return x


def of_kind(result: Tensor, x: object) -> Tensor:
    """Return a conversion of `x`, which is a scalar only if `x` is one."""
    if not isinstance(x, Tensor):
        return as_array(result)
    trace = None if x.shape else active.get()
    if trace is not None:
        trace.pass_kind(result, x)
    return result if x._is_scalar else as_array(result)


def own(x: Tensor) -> Tensor:
    """Return the tensor that this thread's calls change in place of `x`. Under `jit` it is a traced one."""
    trace = active.get()
    return x if trace is None else trace.stand_in(x)


def is_rebound(x: Tensor) -> bool:
    """Return whether `x += y` gives a new tensor, as it does for a scalar."""
    trace = active.get()
    if trace is not None:
        trace.note_kind(x)
    return x._is_scalar


def make_view(
    result: Tensor, x: object, steps: tuple[Step, ...], indices: Sequence[Tensor] = (), is_writable: bool = True
) -> Tensor:
    """Return `result`, which some steps have just read from `x`, having made it a view if NumPy's would be one."""
    if not isinstance(x, Tensor) or x._is_scalar:
        return of_kind(result, x)
    x = own(x)
    chain = view_chains.extended(x._chain, steps, is_writable)
    if chain is not None:
        attach(result, View(x._base, chain, (*x._indices, *indices)))
    return result


def attach(x: Tensor, view: View) -> None:
    """Make a new tensor a view, or give it a view's strides."""
    has_other_key = x._key is not None and (x._view is not None or view.chain.form)
    x._view = view
    if has_other_key:
        origin = x._origin
        x._hold(x.spec, x._shard)
        x._origin = origin
    if view.base is not None:
        watch(x, view.base)


def watch(x: Tensor, base: Tensor) -> None:
    """Have a view put out of date by the next write to its base."""
    watched = base._views
    if watched is None:
        watched = base._views = []
        base._was_viewed = True
    watched.append(weakref.ref(x))
    count = len(watched)
    # Dead ones are looked for at each doubling, and dropped if they are most.
    if count >= _SWEPT_FROM and count.bit_count() == 1:
        alive = [each for each in watched if each() is not None]
        if 2 * len(alive) < count:
            base._views = alive
