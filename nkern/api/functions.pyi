# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from collections.abc import Sequence
from typing import Literal

import nkern.linalg
from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes, ShapeLike
from nkern.infer.dtypes import DTypeLike
from nkern.infer.functions.sorting import TopKResult
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.runtime.tensor_data import Tensor

def abs(x: TensorLike, /) -> Tensor:
    """Return the absolute value, for each element."""

def acos(x: TensorLike, /) -> Tensor:
    """Return the inverse cosine, for each element."""

def acosh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic cosine, for each element."""

def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 + x2`, for each element."""

def all(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element is true."""

def angle(x: TensorLike, /) -> Tensor:
    """Return the angle from the positive real axis, for each element."""

def any(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether some element is true."""

def append(x: TensorLike, /, values: TensorLike, axis: int | None = None) -> Tensor:
    """Return `concat` of two operands, which are flattened if there is no axis."""

def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of the maximum, or of NaN, along an axis or in the flattened tensor."""

def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of the minimum, or of NaN, along an axis or in the flattened tensor."""

def argsort(
    x: TensorLike,
    /,
    axis: int | None = -1,
    kind: Literal["quicksort", "mergesort", "heapsort", "stable"] | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """Return the positions that `sort` takes its elements from."""

def array_split(x: TensorLike, /, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Return `split`, but the sections' extents may differ by one."""

def asin(x: TensorLike, /) -> Tensor:
    """Return the inverse sine, for each element."""

def asinh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic sine, for each element."""

def atan(x: TensorLike, /) -> Tensor:
    """Return the inverse tangent, for each element."""

def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the angle of the point (`x2`, `x1`), for each element."""

def atanh(x: TensorLike, /) -> Tensor:
    """Return the inverse hyperbolic tangent, for each element."""

def atleast_1d(x: TensorLike, /) -> Tensor:
    """Return a number as a vector, and anything else as it is."""

def atleast_2d(x: TensorLike, /) -> Tensor:
    """Return a number or a vector as a row, and anything else as it is."""

def average(
    x: TensorLike, /, axis: Axes = None, weights: TensorLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the mean, with weights that have the shape of `x` or its extents along `axis`."""

def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 & x2`, for each element."""

def bitwise_invert(x: TensorLike, /) -> Tensor:
    """Return `~x`, for each element."""

def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 << x2`, for each element."""

def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 | x2`, for each element."""

def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 >> x2`, for each element."""

def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 ^ x2`, for each element."""

def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """Return the tensors broadcast against each other. Those that grow are read-only views."""

def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """Return `x` broadcast to `shape`, as a read-only view."""

def ceil(x: TensorLike, /) -> Tensor:
    """Return `x` rounded up, for each element."""

def clip(
    x: TensorLike,
    /,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    *,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
) -> Tensor:
    """Return `x` held between two bounds, either of which may be None. NumPy also calls them `a_min` and `a_max`."""

def column_stack(arrays: Sequence[TensorLike], /) -> Tensor:
    """Return the tensors joined along axis 1, with each vector as a column."""

def concat(arrays: Sequence[TensorLike], /, axis: int | None = 0) -> Tensor:
    """Return the tensors joined along an axis, or flattened and joined for None."""

def conj(x: TensorLike, /) -> Tensor:
    """Return the complex conjugate, for each element."""

def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the size of `x1` with the sign of `x2`, for each element."""

def corrcoef(x: TensorLike, /, y: TensorLike | None = None, rowvar: bool = True) -> Tensor:
    """Return `cov`, scaled to Pearson's coefficients."""

def cos(x: TensorLike, /) -> Tensor:
    """Return the cosine, for each element."""

def cosh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic cosine, for each element."""

def count_nonzero(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return how many elements are true."""

def cov(
    x: TensorLike, /, y: TensorLike | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Tensor:
    """Return the covariance matrix of the rows of `x` and `y`, or with `rowvar=False` of their columns."""

def cumprod(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Return `cumulative_prod`, of the flattened tensor if there is no axis."""

def cumsum(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Return `cumulative_sum`, of the flattened tensor if there is no axis."""

def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running product, as `cumulative_sum` does the sum."""

def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along an axis, which a vector need not name. With `include_initial`, it begins with 0."""

def deg2rad(x: TensorLike, /) -> Tensor:
    """Return degrees as radians."""

def diag(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return a matrix's diagonal `k`, or the matrix that has a vector there."""

def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a diagonal of the matrices that two axes form, along a new last axis."""

def diff(
    x: TensorLike, /, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """Return the differences of neighbours along an axis, taken `n` times over."""

def disable_boxing(x: TensorLike, /, disabled: bool = True) -> Tensor:
    """Return `x`, marked so that an op on it, or on what is computed from it, raises rather than move data."""

def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 / x2`, for each element."""

def dot(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Multiply, and sum over the last axis of `a` and the last but one of `b`. For matrices it is `matmul`."""

def einsum(subscripts: str, /, *operands: TensorLike, optimize: bool | str = True) -> Tensor:
    """Return the sum of products that subscripts such as "ij,jk->ik" describe."""

def empty_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Placement | None = None,
    placement: Placement | None = None,
    sbp: SBPLike | None = None,
) -> Tensor:
    """Return `empty` with the shape, dtype and layout of `x`, unless it is given others."""

def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 == x2`, for each element."""

def erf(x: TensorLike, /) -> Tensor:
    """Return the error function, for each element."""

def exp(x: TensorLike, /) -> Tensor:
    """Return e to the power `x`, for each element."""

def expand_dims(x: TensorLike, /, axis: ShapeLike = 0) -> Tensor:
    """Return `x` with new axes of extent 1, at these positions in the result."""

def expm1(x: TensorLike, /) -> Tensor:
    """Return `exp(x) - 1`, accurately near 0, for each element."""

def flip(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """Return `x` reversed along some axes, or along all."""

def floor(x: TensorLike, /) -> Tensor:
    """Return `x` rounded down, for each element."""

def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 // x2`, for each element."""

def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: Placement | None = None,
    placement: Placement | None = None,
    sbp: SBPLike | None = None,
) -> Tensor:
    """Return `full` with the shape, dtype and layout of `x`, unless it is given others. Nothing is sent."""

def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 > x2`, for each element."""

def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 >= x2`, for each element."""

def hstack(arrays: Sequence[TensorLike], /) -> Tensor:
    """Return vectors joined end to end, or anything else along axis 1."""

def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)`, without overflow, for each element."""

def imag(x: TensorLike, /) -> Tensor:
    """Return the imaginary parts, as a view if `x` is complex."""

def inner(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Multiply, and sum over the last axis of each."""

def interp(
    x: TensorLike, /, xp: TensorLike, fp: TensorLike, left: TensorLike | None = None, right: TensorLike | None = None
) -> Tensor:
    """Return, at `x`, the straight lines through the points (`xp`, `fp`), of which `xp` ascends."""

def isclose(
    a: TensorLike, b: TensorLike, /, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Return where `abs(a - b) <= atol + rtol * abs(b)`."""

def isfinite(x: TensorLike, /) -> Tensor:
    """Return where `x` is neither NaN nor infinite, for each element."""

def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Return where an element of `x1` equals one of `x2`."""

def isinf(x: TensorLike, /) -> Tensor:
    """Return where `x` is infinite, for each element."""

def isnan(x: TensorLike, /) -> Tensor:
    """Return where `x` is NaN, for each element."""

def kron(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the Kronecker product: `b` times each element of `a`, as blocks."""

def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 < x2`, for each element."""

def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 <= x2`, for each element."""

def log(x: TensorLike, /) -> Tensor:
    """Return the natural logarithm, for each element."""

def log10(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 10, for each element."""

def log1p(x: TensorLike, /) -> Tensor:
    """Return `log(1 + x)`, accurately near 0, for each element."""

def log2(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 2, for each element."""

def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without overflow, for each element."""

def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where both are true, for each element."""

def logical_not(x: TensorLike, /) -> Tensor:
    """Return where `x` is false, for each element."""

def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where either is true, for each element."""

def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return where exactly one is true, for each element."""

def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the matrix multiplication `x1 @ x2`, with NumPy's rules for vectors and stacks of matrices."""

def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Return `x` with its last two axes swapped."""

def max(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum, or NaN if any element is."""

def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the larger, or NaN if either is, for each element."""

def mean(x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean."""

def median(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the median, or NaN if any element is."""

def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Return a grid of coordinates for each vector. With "xy" rather than "ij", the first two axes are swapped."""

def min(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the minimum, or NaN if any element is."""

def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the smaller, or NaN if either is, for each element."""

def moveaxis(x: TensorLike, /, source: ShapeLike, destination: ShapeLike) -> Tensor:
    """Return `x` with some axes moved, and the others in their order."""

def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 * x2`, for each element."""

def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Return `x` with numbers in place of NaN and the infinities, by default zero and the dtype's limits."""

def nanargmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of `nanmax`. A line that is all NaN raises."""

def nanargmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the first position of `nanmin`. A line that is all NaN raises."""

def nanmax(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum of what is not NaN, or NaN if all is."""

def nanmean(x: TensorLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Return the mean of what is not NaN."""

def nanmedian(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the median of what is not NaN."""

def nanmin(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the minimum of what is not NaN, or NaN if all is."""

def nanpercentile(
    x: TensorLike,
    /,
    q: TensorLike,
    axis: Axes = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return `nanquantile` of `q / 100`."""

def nanprod(x: TensorLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Return the product of what is not NaN."""

def nanquantile(
    x: TensorLike,
    /,
    q: TensorLike,
    axis: Axes = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return `quantile` of what is not NaN."""

def nanstd(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Return `std` of what is not NaN."""

def nansum(x: TensorLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Return the sum of what is not NaN."""

def nanvar(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Return `var` of what is not NaN."""

def negative(x: TensorLike, /) -> Tensor:
    """Return `-x`, for each element."""

def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the next float after `x1` in the direction of `x2`, for each element."""

def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 != x2`, for each element."""

def ones_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Placement | None = None,
    placement: Placement | None = None,
    sbp: SBPLike | None = None,
) -> Tensor:
    """Return `ones` with the shape, dtype and layout of `x`, unless it is given others."""

def outer(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the outer product of two flattened tensors."""

def pad(
    x: TensorLike,
    /,
    pad_width: int | Sequence[ShapeLike],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: TensorLike = 0,
) -> Tensor:
    """Return `x` padded as by `np.pad`, in the mode "constant", "edge", "reflect", "symmetric" or "wrap"."""

def percentile(
    x: TensorLike,
    /,
    q: TensorLike,
    axis: Axes = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return `quantile` of `q / 100`."""

def permute_dims(x: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` with its axes in this order, or reversed for None."""

def positive(x: TensorLike, /) -> Tensor:
    """Return `+x`, for each element."""

def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 ** x2`, for each element."""

def prod(x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the product. Integers and bools accumulate in 64 bits unless `dtype` is given."""

def ptp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum less the minimum."""

def quantile(
    x: TensorLike,
    /,
    q: TensorLike,
    axis: Axes = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return the quantiles `q`, whose axes come first."""

def rad2deg(x: TensorLike, /) -> Tensor:
    """Return radians as degrees."""

def ravel(x: TensorLike, /) -> Tensor:
    """Return the elements along one axis, as a view if they have no gaps."""

def real(x: TensorLike, /) -> Tensor:
    """Return the real parts, as a view."""

def reciprocal(x: TensorLike, /) -> Tensor:
    """Return `1 / x`, for each element."""

def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 % x2`, for each element."""

def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """Return the same elements, in row-major order, in another shape. One extent may be -1."""

def roll(x: TensorLike, /, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Return `x` shifted cyclically along some axes, or as if it were flat."""

def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Return the nearest number that has so many decimals, ties to even, for each element."""

def searchsorted(
    x1: TensorLike, x2: TensorLike, /, side: Literal["left", "right"] = "left", sorter: TensorLike | None = None
) -> Tensor:
    """Return where each of `x2` would go in the sorted vector `x1`."""

def sign(x: TensorLike, /) -> Tensor:
    """Return -1, 0 or 1, or NaN for NaN, for each element."""

def signbit(x: TensorLike, /) -> Tensor:
    """Return where the sign bit of `x` is set, for each element."""

def sin(x: TensorLike, /) -> Tensor:
    """Return the sine, for each element."""

def sinh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic sine, for each element."""

def sort(
    x: TensorLike,
    /,
    axis: int | None = -1,
    kind: Literal["quicksort", "mergesort", "heapsort", "stable"] | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """Return the elements in order along an axis. On a split axis it is a sample sort, and shards keep their sizes."""

def split(x: TensorLike, /, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Return so many equal slices along an axis, or the slices between some indices. Each stays where it lies."""

def sqrt(x: TensorLike, /) -> Tensor:
    """Return the square root, for each element."""

def square(x: TensorLike, /) -> Tensor:
    """Return `x * x`, for each element."""

def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """Return `x` without these axes of extent 1, or without all of them for None."""

def stack(arrays: Sequence[TensorLike], /, axis: int = 0) -> Tensor:
    """Return the tensors joined along a new axis."""

def std(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Return the standard deviation, the square root of `var`."""

def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 - x2`, for each element."""

def sum(x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the sum, accurate at any length. Integers and bools accumulate in 64 bits unless `dtype` is given."""

def swapaxes(x: TensorLike, /, axis1: int, axis2: int) -> Tensor:
    """Return `x` with two axes swapped."""

def take(x: TensorLike, /, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Return the slices of `x` at `indices` along an axis, or the elements of the flattened `x` for None."""

def take_along_axis(x: TensorLike, /, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Return the element that `indices` names in each line along an axis."""

def tan(x: TensorLike, /) -> Tensor:
    """Return the tangent, for each element."""

def tanh(x: TensorLike, /) -> Tensor:
    """Return the hyperbolic tangent, for each element."""

def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[ShapeLike] = 2) -> Tensor:
    """Multiply, and sum over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""

def tile(x: TensorLike, /, reps: ShapeLike) -> Tensor:
    """Return the whole of `x` so many times along each axis."""

def top_k(
    x: TensorLike, /, k: int, axis: int = -1, *, mode: Literal["largest", "smallest"] = "largest"
) -> TopKResult[Tensor]:
    """Return the `k` "largest" or "smallest" elements along an axis, in order, and their positions."""

def trace(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of `diagonal`."""

def tril(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros above the diagonal `k`."""

def triu(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros below the diagonal `k`."""

def trunc(x: TensorLike, /) -> Tensor:
    """Return `x` rounded toward zero, for each element."""

def unravel_index(indices: TensorLike, /, shape: ShapeLike) -> tuple[Tensor, ...]:
    """Return positions in a flattened tensor as positions along each of its axes."""

def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return each slice along an axis."""

def var(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Return the variance, dividing by the count less `correction`, which NumPy calls `ddof`."""

def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products along an axis."""

def vstack(arrays: Sequence[TensorLike], /) -> Tensor:
    """Return the tensors joined along axis 0, with each vector as a row."""

def zeros_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Placement | None = None,
    placement: Placement | None = None,
    sbp: SBPLike | None = None,
) -> Tensor:
    """Return `zeros` with the shape, dtype and layout of `x`, unless it is given others."""

absolute = abs
amax = max
amin = min
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
around = round
concatenate = concat
conjugate = conj
cross = nkern.linalg.cross
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
right_shift = bitwise_right_shift
transpose = permute_dims
true_divide = divide
