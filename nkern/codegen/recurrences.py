"""Solves a first-order linear recurrence with NumPy or CuPy, neither of which has a function for it."""

from collections.abc import Callable
from typing import Any

from nkern.codegen.ordering import flipped


def recurrence(place: Any, a: Any, b: Any, axis: int, backwards: bool) -> None:
    """Fill the result with the s for which `s[i] = a[i] * s[i - 1] + b[i]` along an axis, from 0."""
    xp = place.xp
    a, b, out = (xp.moveaxis(flipped(x, axis, backwards), axis, 0) for x in (a, b, place.out[0]))
    _solve(xp.multiply, a, b, out)
    if xp.isnan(out).any():
        # A term that has a factor of 0 is absent, even if its other factors have overflowed.
        _solve(lambda x, y: xp.where((x == 0) | (y == 0), 0, x * y), a, b, out)


def _solve(times: Callable[[Any, Any], Any], a: Any, b: Any, out: Any) -> None:
    """Two steps in a row are one step of the same form. That gives the odd positions, and those give the even ones."""
    out[:1] = b[:1]
    if len(b) > 1:
        _solve(times, times(a[1::2], a[:-1:2]), times(a[1::2], b[:-1:2]) + b[1::2], out[1::2])
    if len(b) > 2:
        out[2::2] = times(a[2::2], out[1:-1:2]) + b[2::2]
