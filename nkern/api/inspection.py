"""What the array API standard lets a program ask about dtypes, devices and the namespace itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.infer import arguments, dtypes
from nkern.infer.arguments import MAX_AXES, Shape, ShapeLike, as_shape
from nkern.infer.dtypes import DType, DTypeLike
from nkern.infer.errors import ArgumentError, DTypeError, located
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.placement import Placement, as_placement
from nkern.infer.layout.scopes import current_scope
from nkern.runtime import world

_Kind = DTypeLike | tuple[DTypeLike, ...]
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True)
class FloatInfo:
    """What `finfo` returns."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


def _dtype_of(x: object) -> DType:
    return dtypes.as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x))


@located
def finfo(type: object, /) -> FloatInfo:
    """Return the limits of a float dtype, of a complex one's parts, or of a tensor's."""
    dtype = dtypes.part(_dtype_of(type))
    if not dtypes.is_float(dtype):
        raise _LimitsError(f"{dtype} is not a floating-point dtype.", "Use iinfo.")
    found = dtypes.limits(dtype)
    return FloatInfo(found.bits, float(found.eps), float(found.max), float(found.min), float(found.tiny), dtype)


@located
def iinfo(type: object, /) -> "np.iinfo[Any]":
    """Return the limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGERS:
        raise _LimitsError(f"{dtype} is not an integer dtype.", "Use finfo.")
    return np.iinfo(dtype)


@located
def result_type(*arrays_and_dtypes: object) -> DType:
    """Return the dtype to which tensors, dtypes and Python numbers promote."""
    if not arrays_and_dtypes:
        raise ArgumentError("it needs at least one tensor or dtype.")
    return dtypes.promote(*map(_part_in_promotion, arrays_and_dtypes))


def _part_in_promotion(x: object) -> DType | type:
    if isinstance(x, Number):
        return x.type
    return type(x) if type(x) in (bool, int, float, complex) else _dtype_of(x)


@located
def can_cast(from_: object, to: DTypeLike, /) -> bool:
    """Return whether promotion can take one dtype to another."""
    return dtypes.promote(_dtype_of(from_), dtypes.as_dtype(to)) == dtypes.as_dtype(to)


@located
def isdtype(dtype: DTypeLike, kind: _Kind) -> bool:
    """Return whether a dtype is another, or of a kind such as "integral", or is one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ArgumentError(f"{kind!r} is not a kind of dtype.", f"The kinds are {', '.join(map(repr, _KINDS))}.")
    dtype = dtypes.as_dtype(dtype)
    return dtypes.kind(dtype) in _KINDS[kind] if isinstance(kind, str) else dtype == dtypes.as_dtype(kind)


@located
def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """Return the shape to which some shapes broadcast."""
    return arguments.broadcast_shapes((), *map(as_shape, shapes))


class __array_namespace_info__:
    """The standard's inspection functions. A device is a `Placement`."""

    def capabilities(self) -> dict[str, bool | int]:
        """Return what eager calls can do. Under `jit`, no shape can depend on data."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> Placement:
        """Return the scope's placement."""
        return current_scope().placement

    def devices(self) -> tuple[Placement, ...]:
        """Return the scope's placement, and every rank on each kind of device that this one has."""
        kinds = ["cpu", "cuda"] if world.has_gpu() else ["cpu"]
        return tuple(dict.fromkeys([self.default_device(), *map(Placement, kinds)]))

    def default_dtypes(self, *, device: Placement | None = None) -> dict[str, DType]:
        """Return the dtypes that Python's numbers get, which are the same on every device."""
        as_placement(device or "cpu")
        kinds = ("real floating", "complex floating", "integral", "indexing")
        return dict(zip(kinds, (dtypes.float64, dtypes.complex128, dtypes.int64, dtypes.int64), strict=True))

    def dtypes(self, *, device: Placement | None = None, kind: _Kind | None = None) -> dict[str, DType]:
        """Return the standard's dtypes, by name. Every device has them all, and the half types besides."""
        as_placement(device or "cpu")
        standard = (dtype for dtype in dtypes.SUPPORTED if not dtypes.is_half(dtype))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


class _LimitsError(DTypeError, ValueError):
    """NumPy raises a ValueError."""
