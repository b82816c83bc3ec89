"""Solves a first-order linear recurrence with NumPy or CuPy, neither of which has a function for it."""

from collections.abc import Callable

from nkern.backends.routines.ordering import along, flipped
from nkern.backends.routines.place import Place
from nkern.infer.dtypes import Array


def recurrence(place: Place, a: Array, b: Array, axis: int, backwards: bool) -> None:
    """Fill the result with the s for which `s[i] = a[i] * s[i - 1] + b[i]` along an axis, from 0."""
    xp = place.xp
    a, b, out = (flipped(x, axis, backwards) for x in (a, b, place.out[0]))
    _solve(xp.multiply, a, b, out, axis)
    if xp.flatnonzero(out != out).size:
        # A term that has a factor of 0 is absent, even if its other factors have overflowed.
        _solve(lambda x, y: xp.where((x == 0) | (y == 0), 0, x * y), a, b, out, axis)


def _solve(times: Callable[[Array, Array], Array], a: Array, b: Array, out: Array, axis: int) -> None:
    """Two steps in a row are one step of the same form. That gives the odd positions, and those give the even ones."""
    first = along(axis, slice(1))
    out[first] = b[first]
    if out.shape[axis] > 1:
        odd, before = along(axis, slice(1, None, 2)), along(axis, slice(0, -1, 2))
        _solve(times, times(a[odd], a[before]), times(a[odd], b[before]) + b[odd], out[odd], axis)
    if out.shape[axis] > 2:
        even, before = along(axis, slice(2, None, 2)), along(axis, slice(1, -1, 2))
        out[even] = times(a[even], out[before]) + b[even]
