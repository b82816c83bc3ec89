"""Lets an operand take over a call of a public function, as `__array_function__` does in NumPy.

A job's tensors do so: `nk.exp(x)` then adds an op to the job of `x`. A public function begins with

    if overrides.active and (override := overrides.find(args, kwargs)):
        return override(function, args, kwargs)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nkern.infer.errors import UnsupportedError
from nkern.infer.layout.symbols import Symbol

# It takes the function, or the name of an op type.
Override = Callable[[Any, Sequence[object], Mapping[str, object]], Any]

# The open jobs. While there is none, a call pays only for the test of this set.
active: set[object] = set()

_NUMBERS = frozenset((bool, int, float, complex))


class Overriding:
    """The base of operands that take over calls."""

    __slots__ = ()

    def _override(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        raise NotImplementedError


def find(args: Sequence[object], kwargs: Mapping[str, object]) -> Override | None:
    """Return what makes the call, if an argument takes it over. That may be inside a container or a dataclass."""
    return _among(args) or _among(kwargs.values())


def refuse(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Raise if a call of a transformed function has a job's tensor, whose ops the transform would not see."""
    if active and find(args, kwargs):
        fix = "Transform a function of ordinary tensors, and make its job with nk.jit(f).job(...)."
        error = UnsupportedError("it cannot be applied to a job's tensors.", fix)
        error.locate(name)
        raise error


def _among(items: Iterable[object], inside: tuple[int, ...] = ()) -> Override | None:
    """`inside` has the ids of the dataclasses that hold the items, which may in turn hold those."""
    for x in items:
        found: Override | None = None
        if isinstance(x, Overriding):
            found = x._override
        elif isinstance(x, list | tuple) and not _NUMBERS.issuperset(map(type, x)):
            found = _among(x, inside)
        elif isinstance(x, dict):
            found = _among(x.values(), inside)
        elif not isinstance(x, Symbol) and id(x) not in inside and hasattr(type(x), "__dataclass_fields__"):
            fields = getattr(x, "__dataclass_fields__", ())
            found = _among([getattr(x, name, None) for name in fields], (*inside, id(x)))
        if found is not None:
            return found
    return None
