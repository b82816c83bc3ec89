"""NumPy's weighted means, covariances, histograms and interpolation."""

from typing import Any

import numpy as np

from nkern.api import statistics
from nkern.infer import dtypes
from nkern.infer.arguments import Axes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError, located
from nkern.infer.functions import keys, summaries
from nkern.runtime.dispatch import as_operand, call, call_many, is_tracing
from nkern.runtime.tensor import Tensor


def ptp(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum less the minimum."""
    return call("ptp", summaries.spread, (x,), axis, keepdims)


def average(x: Any, /, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean, with weights that have the shape of `x` or its extents along `axis`."""
    return call("average", summaries.average, (x, weights), axis, keepdims)


def cov(x: Any, /, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    """Return the covariance matrix of the rows of `x` and `y`, or with `rowvar=False` of their columns."""
    return call("cov", summaries.covariance, (x, y), rowvar, int(not bias) if ddof is None else ddof)


def corrcoef(x: Any, /, y: Any = None, rowvar: bool = True) -> Tensor:
    """Return `cov`, scaled to Pearson's coefficients."""
    return call("corrcoef", summaries.correlation, (x, y), rowvar)


@located
def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the count or the weight in each bin, and the bins' edges. `jit` needs the edges or their `range`."""
    x = as_operand(x)
    if isinstance(bins, str):
        raise ArgumentTypeError(f"bins is {bins!r}.", "Pass their number, or their edges.")
    dtypes.check_ordered(x.dtype)
    bins, ends = np.asarray(as_operand(bins)), []
    if range is None and not bins.ndim and x.size:
        if is_tracing():
            raise keys.shape_from_data("leaving out range=")
        ends = [statistics.min(x).item(), statistics.max(x).item()]
    try:
        sample = np.array(ends, {"b": np.uint8, "V": np.float32}.get(x.dtype.kind, x.dtype))
        edges = np.histogram_bin_edges(sample, bins, None if range is None else tuple(as_operand(range).tolist()))
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"there is no room for {bins} bins.") from None
    except (TypeError, ValueError, IndexError) as error:
        raise (ArgumentTypeError if isinstance(error, TypeError) else ArgumentError)(f"{error}.") from None
    counts, edges_there = call_many("histogram", summaries.histogram, (x, edges, weights), density, bool(ends))
    return counts, edges_there


def interp(x: Any, /, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    """Return, at `x`, the straight lines through the points (`xp`, `fp`), of which `xp` ascends."""
    return call("interp", summaries.interpolated, (x, xp, fp, left, right))
