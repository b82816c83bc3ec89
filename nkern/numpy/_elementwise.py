"""The functions of each element that are not ufuncs, and the comparisons of whole arrays."""

import math
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, DTypeError
from nkern.infer.functions import reductions
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import astype, where
from nkern.numpy._declaring import composite, native, pure
from nkern.numpy._operands import ArrayLike, operand, shape_of, tensor
from nkern.numpy._writing import into
from nkern.runtime.dispatch import is_tracing

# From here on the asymptotic series of `i0` reaches float64's precision before it diverges.
_FAR = 25


@native
def real(val: ArrayLike) -> Any:
    return nk.real(val)


@native
def imag(val: ArrayLike) -> Any:
    return nk.imag(val)


@pure
def angle(z: ArrayLike, deg: bool = False) -> Any:
    # NumPy's imaginary part of bools is Python's 0, which widens them.
    z = z.astype(nk.float64) if getattr(z, "dtype", None) == nk.bool else z
    return nk.rad2deg(nk.angle(z)) if deg else nk.angle(z)


@pure
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Any:
    return into(out, nk.round(a, decimals))


@pure
def around(a: ArrayLike, decimals: int = 0, out: Any = None) -> Any:
    return into(out, nk.round(a, decimals))


@pure
def fix(x: ArrayLike, out: Any = None) -> Any:
    return into(out, nk.trunc(x))


@native
def clip(
    a: ArrayLike,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    **kwargs: Any,
) -> Any:
    if kwargs.keys() - {"casting"}:
        return NotImplemented
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("it was given one bound twice.", "Pass min= and max=, or a_min= and a_max=.")
    result = nk.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)
    return into(out, result, kwargs.get("casting", "same_kind"))


@pure
def nan_to_num(x: ArrayLike, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = nk.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
    return result if copy or not shape_of(x) or isinstance(x, list | tuple) else into(x, result)


def _real(x: ArrayLike) -> Any:
    x = tensor(x)
    dtypes.check_ordered(x.dtype)
    return x


@pure
def isposinf(x: ArrayLike, out: Any = None) -> Any:
    return into(out, _real(x) == math.inf)


@pure
def isneginf(x: ArrayLike, out: Any = None) -> Any:
    return into(out, _real(x) == -math.inf)


@pure
def isreal(x: ArrayLike) -> Any:
    return nk.imag(x) == 0


@pure
def iscomplex(x: ArrayLike) -> Any:
    return nk.imag(x) != 0


@native
def real_if_close(a: ArrayLike, tol: float = 100) -> Any:
    x = tensor(a)
    if not dtypes.is_complex(x.dtype):
        return x
    bound = tol * dtypes.epsilon(x.dtype) if tol > 1 else tol
    return x.real if nk.all(abs(x.imag) < bound) else x


@composite
def sinc(x: Value) -> Value:
    turned = math.pi * reductions.inexact(x)
    is_zero = turned == 0
    return where(is_zero, 1, scalar_ops.sin(turned) / where(is_zero, 1, turned))


@composite
def i0(x: Value) -> Value:
    """Both series are summed from their last terms, by the ratio of each term to the one before."""
    if dtypes.is_complex(x.dtype):
        raise DTypeError("it takes real numbers.")
    size = abs(astype(x, dtypes.float64))
    quarter_square = scalar_ops.minimum(size, _FAR) ** 2 / 4
    near: Any = 1
    for k in range(42, 0, -1):
        near = 1 + near * quarter_square * (1 / k**2)
    large = scalar_ops.maximum(size, _FAR)
    eighth = 1 / (8 * large)
    far: Any = 1
    for k in range(20, 0, -1):
        far = 1 + far * eighth * ((2 * k - 1) ** 2 / k)
    far = far * scalar_ops.exp(large) / scalar_ops.sqrt(2 * math.pi * large)
    return astype(where(size <= _FAR, near, far), reductions.inexact(x).dtype)


@pure
def isclose(a: ArrayLike, b: ArrayLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return nk.isclose(a, b, rtol, atol, equal_nan)


def _all(holds: Any) -> Any:
    """Return Python's bool, as NumPy does, unless there is no value yet."""
    return nk.all(holds) if is_tracing() else bool(nk.all(holds))


@pure
def allclose(a: ArrayLike, b: ArrayLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _all(nk.isclose(a, b, rtol, atol, equal_nan))


@pure
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Any:
    a, b = operand(a1), operand(a2)
    if a.shape != b.shape:
        return False
    return _all(nk.equal(a, b) | (nk.isnan(a) & nk.isnan(b)) if equal_nan else nk.equal(a, b))


@pure
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Any:
    try:
        np.broadcast_shapes(shape_of(a1), shape_of(a2))
    except ValueError:
        return False
    return _all(nk.equal(a1, a2))
