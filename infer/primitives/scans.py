"""Running sums and products, and their gradients. Along a split axis, ranks exchange only each piece's total.

Each piece is scanned on its own, and then combined with the running total of the pieces before it. A piece's last
result is thus the very number from which the next one starts. So, as on one rank, adding 0 repeats a result, and adding
a positive number never lowers it.
"""

import functools
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.dtypes import Scalar
from nkern.infer.ir.devices import ABILITIES
from nkern.infer.ir.graph import Value
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype, conj, multiply_or_zero
from nkern.infer.primitives.movement import Concat, along


def scan(x: Value, kind: str, axis: int, backwards: bool = False) -> Value:
    """Return the running sum or product, in the dtype of `x`."""
    if shards.is_split(shards.settled(x), axis) and x.size:
        result = _split_scan(x, kind, axis, backwards)
    else:
        operands = [x, shards.filled(x, axis, 1, dtypes.identity(kind, x.dtype))]
        results = [(x.shape, x.dtype)]
        (result,) = calls.call_along(SpecialRoutine.SCAN, operands, results, axis, kind=kind, backwards=backwards)
    pull = _through_product if kind == "prod" else _through_sum
    return calls.derived(result, functools.partial(pull, axis, backwards), [x])


def _split_scan(x: Value, kind: str, axis: int, backwards: bool) -> Value:
    spec = shards.settled(x)
    own = _scan_pieces(x, spec, kind, axis, backwards)
    # A piece's own total can overflow where the running value does not, unless it is a float32 sum, made in float64.
    can_overflow = dtypes.is_inexact(x.dtype) and (kind == "prod" or own.dtype == x.dtype)
    # A tree of partial totals can overflow on one rank too, so it has no such promise to keep.
    if can_overflow and ABILITIES[x.placement.device].scans_in_order:
        needs = [spec, own.spec]
        mesh_axes = spec.splitters(axis)
        return shards.call_each(
            SpecialRoutine.CARRY, [x, own], needs, [spec], mesh_axes, kind=kind, axis=axis, backwards=backwards
        )[0]
    running = scan(_ends(own, axis, backwards), kind, axis, backwards)
    before = _spread(_shifted(running, axis, backwards, dtypes.identity(kind, own.dtype)), own.spec, axis)
    return astype(before + own if kind == "sum" else before * own, x.dtype)


def _scan_pieces(x: Value, spec: TensorSpec, kind: str, axis: int, backwards: bool) -> Value:
    """Return the scan of each piece alone, not yet rounded from 64 bits."""
    stacked = shards.with_pieces(spec, axis, [1] * len(shards.pieces(spec, axis)))
    identities = x.graph.full(stacked, dtypes.identity(kind, x.dtype))
    result = replace(spec, dtype=running_type(x.dtype))
    return shards.call_each(
        SpecialRoutine.SCAN, [x, identities], [spec, stacked], [result], kind=kind, axis=axis, backwards=backwards
    )[0]


def running_type(dtype: dtypes.DType) -> dtypes.DType:
    """Return the dtype in which a scan keeps its running value."""
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtype


def _ends(x: Value, axis: int, backwards: bool) -> Value:
    """Return, on every rank, the slice at which a scan leaves each piece that is not empty."""
    few = shards.at_most(x.spec, axis, 1)
    ends = shards.each("first" if backwards else "last", [x], [x.spec], few, axis)
    return shards.boxed(ends, shards.whole_along(few, axis))


def _spread(slices: Value, spec: TensorSpec, axis: int) -> Value:
    """Return a value that is laid out as `spec`, in which each piece that is not empty repeats one of `slices`."""
    return shards.each("repeat", [slices], [shards.at_most(spec, axis, 1)], spec, axis)


def _shifted(x: Value, axis: int, backwards: bool, start: Scalar) -> Value:
    """Return the element that a scan meets before each, or `start` for the first. It is cut as `x` is."""
    if not x.size:
        return x
    first = shards.filled(x, axis, 1, start)
    parts = [along(x, axis, 1, None), first] if backwards else [first, along(x, axis, 0, -1)]
    return shards.boxed(x.graph.add(Concat(axis), parts), shards.settled(x))


def _through_sum(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    return [scan(g, "sum", axis, not backwards)]


def _through_product(axis: int, backwards: bool, g: Value, y: Value, x: Value) -> list[Value]:
    """Element i gets `y[i - 1] * s[i]`, where `s[i] = g[i] + x[i + 1] * s[i + 1]`.

    Nothing is divided, so zeros need no care in this derivative or in later ones.
    """
    wide = conj(astype(x, running_type(x.dtype)))
    later = _recurrence(_shifted(wide, axis, not backwards, 0), astype(g, wide.dtype), axis, not backwards)
    return [astype(multiply_or_zero(product_before(wide, axis, backwards), later), x.dtype)]


def product_before(x: Value, axis: int, backwards: bool) -> Value:
    """Return the product of the elements that a scan meets before each."""
    return _shifted(scan(x, "prod", axis, backwards), axis, backwards, 1)


def _recurrence(a: Value, b: Value, axis: int, backwards: bool) -> Value:
    """Return the s for which `s[i] = a[i] * s[i - 1] + b[i]`, from 0."""
    spec = shards.settled(a)
    if shards.is_split(spec, axis) and a.size:
        (own,) = shards.call_each("recurrence", [a, b], [spec, spec], [spec], axis=axis, backwards=backwards)
        factors = _scan_pieces(a, spec, "prod", axis, backwards)
        running = _recurrence(_ends(factors, axis, backwards), _ends(own, axis, backwards), axis, backwards)
        result = own + multiply_or_zero(factors, _spread(_shifted(running, axis, backwards, 0), spec, axis))
    else:
        (result,) = calls.call_along("recurrence", [a, b], [(a.shape, a.dtype)], axis, backwards=backwards)

    def pull(g: Value, s: Value, a: Value, b: Value) -> list[Value]:
        for_b = _recurrence(_shifted(conj(a), axis, not backwards, 0), g, axis, not backwards)
        return [multiply_or_zero(for_b, conj(_shifted(s, axis, backwards, 0))), for_b]

    return calls.derived(result, pull, [a, b])
