"""Differences, derivatives, integrals and interpolation of sampled functions."""

import math
from typing import Any

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError
from nkern.infer.functions import interpolation, padding, reductions, sorting
from nkern.infer.functions.indexing import slices_at
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import concat, lying_along
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import promotion
from nkern.infer.primitives.elementwise import Operand, as_value, astype, where
from nkern.infer.primitives.movement import along
from nkern.numpy._declaring import composite, planned, pure
from nkern.numpy._operands import ArrayLike, operand
from nkern.numpy._writing import check_cast


@pure
def diff(a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Any:
    return nk.diff(a, n=n, axis=axis, prepend=prepend, append=append)


@composite
def ediff1d(ary: Value, to_end: Value | None = None, to_begin: Value | None = None) -> Value:
    flat = ary.reshape(-1)
    parts = [x.reshape(-1) for x in (to_begin, flat[1:] - flat[:-1], to_end) if x is not None]
    for x in parts:
        check_cast(x.dtype, flat.dtype, "same_kind")
    return concat([astype(x, flat.dtype) for x in parts])


def _parabola_slope(f: list[Value], before: Value, after: Value, place: int) -> Value:
    """Return the slope, at the first, middle or last of three points, of the parabola through them.

    The points are `before` and `after` apart. The slope of each chord is the parabola's halfway along it.
    """
    first = (f[1] - f[0]) / before
    second = (f[2] - f[1]) / after
    half_curvature = (second - first) / (before + after)
    if place == 2:
        return second + half_curvature * after
    return first + half_curvature * before if place == 1 else first - half_curvature * before


@planned
def _gradient(f: Value, spacing: Operand, axis: int, edge_order: int) -> Value:
    f = reductions.inexact(f)
    extent = f.shape[axis]
    if edge_order not in (1, 2):
        raise ArgumentError(f"edge_order is {edge_order}.", "Pass 1 or 2.")
    if extent <= edge_order:
        raise ShapeError(f"an axis of extent {extent} is too short for edge_order={edge_order}.")

    def at(x: Value, position: int) -> Value:
        return along(x, axis, position, position + 1 or None)

    if isinstance(spacing, Value) and spacing.ndim:
        if spacing.shape != (extent,):
            raise ShapeError(f"coordinates of shape {spacing.shape} do not fit an axis of extent {extent}.")
        gaps = lying_along(padding.diff(reductions.inexact(spacing)), axis, f.ndim)
        triples = [along(f, axis, start, extent - 2 + start) for start in range(3)]
        inner = _parabola_slope(triples, along(gaps, axis, 0, -1), along(gaps, axis, 1, None), 1)
        # Evenly spaced points leave out the middle one, which may be NaN.
        central = (triples[2] - triples[0]) / (2.0 * at(gaps, 0))
        inner = where(reductions.all_(gaps == at(gaps, 0)), central, inner)
        end_gaps = {position: at(gaps, position) for position in (0, 1, -2, -1)}
    else:
        inner = (along(f, axis, 2, None) - along(f, axis, 0, -2)) / (2.0 * spacing)
        end_gaps = dict.fromkeys((0, 1, -2, -1), as_value(spacing, promotion.common_type(f, spacing), f))
    if edge_order == 1:
        first = (at(f, 1) - at(f, 0)) / end_gaps[0]
        last = (at(f, -1) - at(f, -2)) / end_gaps[-1]
    else:
        first = _parabola_slope([at(f, 0), at(f, 1), at(f, 2)], end_gaps[0], end_gaps[1], 0)
        last = _parabola_slope([at(f, -3), at(f, -2), at(f, -1)], end_gaps[-2], end_gaps[-1], 2)
    return laid_out_as(concat([astype(x, f.dtype) for x in (first, inner, last)], axis), f)


@pure
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    f = operand(f)
    axes = as_axes(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not operand(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise ArgumentTypeError(f"there are {len(spacings)} spacings for {len(axes)} axes.")
    results = tuple(_gradient(f, spacing, each, edge_order) for spacing, each in zip(spacings, axes, strict=True))
    return results[0] if len(results) == 1 else results


@composite
def trapezoid(y: Value, x: Value | None = None, dx: Operand = 1.0, axis: int = -1) -> Value:
    axis = as_axis(axis, y.ndim)
    if x is not None:
        dx = lying_along(padding.diff(x), axis, y.ndim) if x.ndim == 1 else padding.diff(x, axis=axis - y.ndim)
    areas = dx * (along(y, axis, 1, None) + along(y, axis, 0, -1)) / 2.0
    return areas.sum(axis - y.ndim)


@composite
def unwrap(p: Value, discont: Operand | None = None, axis: int = -1, *, period: Operand = 2 * math.pi) -> Value:
    axis = as_axis(axis, p.ndim)
    dtype = promotion.common_type(p, period)
    cycle = as_value(period, dtype, p)
    steps = astype(padding.diff(p, axis=axis), dtype)
    p = astype(p, dtype)
    half = cycle / 2 if dtypes.is_inexact(dtype) else cycle // 2
    wrapped = (steps + half) % cycle - half
    # A step of exactly half a period keeps its sign.
    wrapped = where((wrapped == -half) & (steps > 0) & (half + half == cycle), half, wrapped)
    is_kept = abs(steps) < (cycle / 2 if discont is None else discont)
    corrections = reductions.cumsum(where(is_kept, 0, wrapped - steps), axis, dtype)
    return laid_out_as(concat([along(p, axis, 0, 1), along(p, axis, 1, None) + corrections], axis), p)


@planned
def _periodic_interp(x: Value, xp: Value, fp: Value, period: Operand) -> Value:
    """The first point is repeated a period later, and the last a period earlier."""
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise ShapeError(f"shapes {xp.shape} and {fp.shape} are not the coordinates of some points.")
    cycle = abs(as_value(period, dtypes.float64, x))
    knots = xp % cycle
    order = sorting.argsort(knots)
    knots, values = slices_at(knots, order, 0), slices_at(fp, order, 0)
    knots = concat([knots[-1:] - cycle, knots, knots[:1] + cycle])
    return interpolation.interp(x % cycle, knots, concat([values[-1:], values, values[:1]]))


@pure
def interp(x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None, period: Any = None) -> Any:
    if period is None:
        return nk.interp(x, xp, fp, left, right)
    if isinstance(period, int | float) and not period:
        raise ArgumentError("the period is zero.")
    return _periodic_interp(x, xp, fp, period)
