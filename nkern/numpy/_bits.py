"""Bits packed into bytes, and unpacked again."""

from nkern.infer import dtypes
from nkern.infer.arguments import as_int, with_extent
from nkern.infer.errors import ArgumentError, DTypeError
from nkern.infer.functions.shapes import concat, expand_dims, flattened_if_none, lying_along
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.movement import along
from nkern.numpy._declaring import composite


def _places(x: Value, axis: int, bitorder: str) -> Value:
    """Return where in its byte each bit goes, along a new axis after `axis`."""
    if bitorder not in ("big", "little"):
        raise ArgumentError(f"bitorder is {bitorder!r}.", 'Pass "big" or "little".')
    position = lying_along(x.graph.iota((8,), 0, x.placement), axis + 1, x.ndim + 1)
    return astype(7 - position if bitorder == "big" else position, dtypes.uint8)


def _with_zeros(x: Value, axis: int, count: int) -> Value:
    return concat([x, shards.filled(x, axis, count, 0)], axis) if count > 0 else x


@composite
def packbits(a: Value, /, axis: int | None = None, bitorder: str = "big") -> Value:
    if dtypes.is_inexact(a.dtype):
        raise DTypeError(f"it takes integers or bools, not {a.dtype}.")
    bits, axis = flattened_if_none(astype(a != 0, dtypes.uint8), axis)
    bits = _with_zeros(bits, axis, -bits.shape[axis] % 8)
    groups = bits.reshape(*bits.shape[:axis], bits.shape[axis] // 8, 8, *bits.shape[axis + 1 :])
    return (groups << _places(bits, axis, bitorder)).sum(axis + 1, dtypes.uint8)


@composite
def unpackbits(a: Value, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Value:
    if a.dtype != dtypes.uint8:
        raise DTypeError(f"it takes uint8, not {a.dtype}.")
    x, axis = flattened_if_none(a, axis)
    extent = 8 * x.shape[axis]
    bits = ((expand_dims(x, axis + 1) >> _places(x, axis, bitorder)) & 1).reshape(with_extent(x.shape, axis, extent))
    count = extent if count is None else as_int(count, "count")
    if count < -extent:
        raise ArgumentError(f"count is {count}, but there are {extent} bits.")
    return along(_with_zeros(bits, axis, count - extent), axis, 0, count)
