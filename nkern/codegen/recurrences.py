"""Solves a first-order linear recurrence with NumPy or CuPy, neither of which has a function for it."""

from typing import Any

from nkern.codegen.ordering import flipped


def recurrence(place: Any, a: Any, b: Any, axis: int, backwards: bool) -> None:
    """Fill the result with the s for which `s[i] = a[i] * s[i - 1] + b[i]` along an axis, from 0."""
    a, b, out = (place.xp.moveaxis(flipped(x, axis, backwards), axis, 0) for x in (a, b, place.out[0]))
    _solve(place.xp, a, b, out)


def _solve(xp: Any, a: Any, b: Any, out: Any) -> None:
    """Two steps in a row are one step of the same form. That gives the odd positions, and those give the even ones."""
    out[:1] = b[:1]
    if len(b) > 1:
        _solve(xp, _times(xp, a[1::2], a[:-1:2]), _times(xp, a[1::2], b[:-1:2]) + b[1::2], out[1::2])
    if len(b) > 2:
        out[2::2] = _times(xp, a[2::2], out[1:-1:2]) + b[2::2]


def _times(xp: Any, a: Any, b: Any) -> Any:
    """A term that has a factor of 0 is absent, even if its other factors have overflowed."""
    return xp.where((a == 0) | (b == 0), 0, a * b)
