"""Python's `max` and `min` for traced scalars, on which the built-ins would branch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import where
from nkern.runtime import dispatch
from nkern.runtime.guards.objects import is_number
from nkern.runtime.tensor import Tensor


def _candidates(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments[0] if len(arguments) == 1 and type(arguments[0]) in (list, tuple) else arguments


def _chosen(name: str, is_better: Callable[[Any, Any], Any], arguments: Sequence[Any]) -> Any:
    """The earliest wins a tie, and a NaN only if it comes first, as with the built-ins."""
    best, *others = _candidates(arguments)
    for x in others:
        better = is_better(x, best)
        if isinstance(better, Tensor | Number):
            best = dispatch.call(name, where, (better, x, best))
        elif better:
            best = x
    return best


def _max(*arguments: Any) -> Any:
    return _chosen("max", operator.gt, arguments)


def _min(*arguments: Any) -> Any:
    return _chosen("min", operator.lt, arguments)


def replacement(function: object, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Return what to call in place of a function, if that is `max` or `min` of scalars among which is a tensor."""
    if function is not max and function is not min:
        return None
    candidates = _candidates(arguments)
    tensors = [x for x in candidates if type(x) is Tensor]
    are_numbers = all(type(x) in (Tensor, Number) or is_number(x) for x in candidates)
    if len(candidates) < 2 or not tensors or not are_numbers or any(x.ndim for x in tensors):
        return None
    return _max if function is max else _min
