"""Marks that tell the runtime how to call a function of values. A declaration's annotations stand for `takes`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from nkern.infer.functions.registry import Composite

_Function = TypeVar("_Function", bound=Composite)


def takes(scalars: Sequence[int] = (), none: Sequence[int] = ()) -> Callable[[_Function], _Function]:
    """Mark the positions at which a function takes weak scalars, and None. Any other operand is made a value."""

    def mark(function: _Function) -> _Function:
        function.__dict__.update(scalar_positions=scalars, none_positions=none)
        return function

    return mark


def may_share(function: _Function) -> _Function:
    """Mark a function whose results need no memory of their own: they are views, or no user gets them."""
    function.__dict__.update(may_share=True)
    return function


def gives_arrays(function: _Function) -> _Function:
    """Mark a function whose 0-d results are arrays rather than scalars. They can change, and may stay pending."""
    function.__dict__.update(gives_arrays=True)
    return function
