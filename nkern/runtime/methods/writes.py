"""Writes to tensors and through their views, eagerly and under `jit` alike.

Only a base is ever written to. That puts its views out of date: they drop their contents, and are read from it again
when next used. Both happen in program order, so the ranks agree on when data has to move.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from nkern.arrays import memory
from nkern.infer.errors import ArgumentError
from nkern.infer.functions import positions, view_chains
from nkern.infer.functions.view_chains import Chain
from nkern.infer.functions.view_steps import Reshape, Slice, Step, whole_window
from nkern.infer.ir.graph import Value
from nkern.runtime import dispatch
from nkern.runtime.direct import calls as direct_calls
from nkern.runtime.direct.tensors import elements
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active
from nkern.runtime.views import own, watch


def refresh(x: Tensor) -> None:
    """Read a view that is out of date from its base again."""
    if direct_calls.bring_up_to_date(x):
        return
    base = x._base
    if base._value is None and active.get() is not None:
        # A view that the function captures is an input, and has to hold its values when the plan runs.
        context = contextvars.copy_context()
        context.run(active.set, None)
        context.run(refresh, x)
        return
    assert x._view is not None
    function, operands, steps = at_any_position(view_chains.read, (base, *x._view.indices), x._view.chain.steps)
    fresh = dispatch.call("view", function, operands, steps, x.spec)
    if fresh._value is None:
        x._hold(fresh.spec, fresh._shard)
    else:
        x.spec = fresh.spec
    x._value = fresh._value
    x._origin = fresh._origin
    x._fingerprint = fresh._fingerprint
    watch(x, base)


def refresh_sends(x: Tensor) -> bool:
    """Return whether bringing a view up to date would take a collective."""
    if elements(x) is not None:
        return False
    assert x._view is not None
    function, operands, steps = at_any_position(view_chains.read, (x._base, *x._view.indices), x._view.chain.steps)
    return bool(dispatch.program_of("view", function, operands, steps, x.spec).plan.collectives)


def at_any_position(
    function: Callable[..., Value], operands: Sequence[Any], steps: tuple[Step, ...], steps_at: int = -2
) -> tuple[Callable[..., Value], Sequence[Any], tuple[Step, ...]]:
    """Return an eager call on a base and steps as one whose plan also serves the other positions of a loop."""
    base, *others = operands
    lifted, numbers = (steps, []) if active.get() is not None else positions.lifted(base.spec, steps)
    if not numbers:
        return function, operands, steps
    return positions.positioned(function, len(numbers), steps_at), (base, *numbers, *others), lifted


def update(name: str, change: Callable[..., Value], x: Tensor, operands: Sequence[object], *options: object) -> None:
    """Make a tensor `change(x, *operands, *options)`. If it is a view, that changes its base."""
    if x._view is None and x._views is None:
        dispatch.update(name, change, (x, *operands), *options)
        return
    x = own(x)
    base = x._base
    chain = _writable_chain(name, x)
    operands = _apart(operands, base)
    if chain.steps:
        dispatch.update(
            name, *at_any_position(view_chains.through(change), (base, *operands, *x._indices), chain.steps), options
        )
    else:
        dispatch.update(name, change, (base, *operands), *options)


def assign(x: Tensor, steps: tuple[Step, ...], value: object) -> None:
    """Assign to all that some steps lead to from `x`, whether or not that would be a view."""
    x = own(x)
    base = x._base
    chain = _writable_chain("assign", x)
    indices = x._indices
    steps, shape = view_chains.followed(chain, steps)
    # Python ends `x[i] += 1` by assigning the view to itself.
    if isinstance(value, Tensor) and value._base is base and value._chain.steps == steps and not indices:
        return
    steps = steps or (Slice(whole_window(shape)),)
    operands = (base, *_apart([value], base), *indices)
    dispatch.update("assign", *at_any_position(view_chains.assign, operands, steps), shape)


def update_flat(change: Callable[..., Value], x: Tensor, operands: Sequence[object], *options: object) -> None:
    """`update` the elements of `x` as one axis, whether or not that would be a view."""
    x = own(x)
    steps, _ = view_chains.followed(_writable_chain("assign", x), (Reshape((x.size,)),))
    operands = _apart(operands, x._base)
    dispatch.update("assign", view_chains.through(change), (x._base, *operands, *x._indices), steps, options)


def _writable_chain(name: str, x: Tensor) -> Chain:
    if x._spent:
        x._check_usable()
    chain = x._chain
    if not chain.is_writable:
        error = ArgumentError("this view is read-only, as NumPy's is.", "Write to its base, or to a copy.")
        error.locate(name)
        raise error
    return chain


def _apart(operands: Sequence[object], base: Tensor) -> list[Any]:
    """Let go of all that shares the memory of a base which is about to change, so that it can do so in place."""
    if base._shard is None:
        return list(operands)
    found = [_copied(x) if isinstance(x, Tensor) and x is not base and x._base is base else x for x in operands]
    base._expire_views()
    return found


def _copied(x: Tensor) -> Tensor:
    x._check_usable()
    copy = Tensor._holding(x.spec, None if x._shard is None else memory.copy(x._shard), x._fingerprint)
    copy._origin = x._origin
    return copy
