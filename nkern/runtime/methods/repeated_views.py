"""Takes a view that has been taken before of a tensor like this one, without running a plan.

Most views move no data, so their shard is only NumPy's view of their operand's.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from nkern.arrays import memory
from nkern.backends.buffer_map import ArrayRef, BufferMap, find_arrays
from nkern.comm.timeline import timelines
from nkern.infer.functions import subscripts
from nkern.infer.functions.view_chains import Chain
from nkern.infer.ir.views import BufferKind
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import dispatch, fingerprints, tape, views
from nkern.runtime.tensor_data import Tensor, View
from nkern.runtime.tracing import active


class _Known(NamedTuple):
    """A result. With no `chain` it is a scalar, and with no `digest` this rank is alone.

    `spelling` is the text of the call's options, which tells 2 from 2.0 and True. An index has been checked for those.
    """

    spec: TensorSpec
    key: Hashable
    chain: Chain | None
    refs: list[ArrayRef]
    digest: int | None
    spelling: str | None


def find(function: Callable[..., object], x: object, options: tuple[object, ...]) -> Tensor | None:
    """Return `function(x, *options)`, if `keep` has been given such a call."""
    if type(x) is not Tensor or active.get() is not None or tape.sessions or timelines:
        return None
    view, key, shard = x._view, x._key, x._shard
    if key is None:
        return None
    try:
        known = dispatch.eager_cache.views.get((function, entered.get(), options, key, view and view.chain))
    except TypeError:
        return None
    if known is None or x._key is not key:
        return None
    result = object.__new__(Tensor)
    result._spec, result._key, chain, refs, digest, spelling = known
    if (spelling and spelling != repr(options)) or (digest is not None and type(x._fingerprint) is not int):
        return None
    (result._shard,) = find_arrays(refs, (shard,), ())  # type: ignore[arg-type]
    result._reduced_copy = result._value = result._spent = result._origin = result._views = None
    result._direct = result._root = result._path = result._shape_varies = None
    result._fingerprint = 0 if digest is None else fingerprints.noted((digest, x._fingerprint), 5)
    if chain is None:
        result._known_view = None
        result._shard = memory.copy(result._shard)
        return result
    base = x if view is None or view.base is None else view.base
    # A named tuple's own constructor is a Python function, which would add a tenth to the call.
    result._known_view = tuple.__new__(View, (base, chain, view.indices if view else ()))
    views.watch(result, base)
    return result


def keep(name: str, function: Callable[..., Any], x: Any, options: tuple[Any, ...], result: Tensor) -> Tensor:
    """Note a call that has just given a view of `x`, or one of its elements, and return that."""
    is_eager = type(x) is Tensor and active.get() is None and not x._is_scalar
    if not is_eager or result._shard is None or not (result._is_scalar or result._base is x._base):
        return result
    program = dispatch.program_of(name, function, (x,), *options)
    plan, recipes = program.plan, program.recipes
    are_views = all(view and view.buffer.kind is BufferKind.INPUT for view in plan.outputs)
    if plan.steps or len(plan.inputs) > 1 or not are_views:
        return result
    recipe = recipes.outputs[0] if recipes else None
    chain = None if result._is_scalar else result._chain
    refs = [ref for ref in BufferMap(plan).outputs if ref]
    spelling = None if function is subscripts.get else repr(options)
    known = _Known(result.spec, result._key, chain, refs, recipe.digest if recipe else None, spelling)
    cache = dispatch.eager_cache
    if len(cache.views) >= cache.capacity:
        cache.views.clear()
    # Options such as a list cannot be a key.
    with contextlib.suppress(TypeError):
        cache.views[function, entered.get(), options, x._key, x._view and x._view.chain] = known
    return result
