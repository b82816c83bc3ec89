"""Convolution and correlation of vectors. Along a split signal, ranks exchange only as much as the kernel is long."""

import functools
import operator

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.padding import pad
from nkern.infer.functions.shapes import at_least, flip
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls
from nkern.infer.primitives.elementwise import as_values, astype, conj, where, widen
from nkern.numpy._declaring import composite

# A kernel of up to this many elements is a stencil, which fuses with what is around it.
_SHORT = 16


def _sliding_sums(signal: Value, kernel: Value, before: int = 0, after: int = 0) -> Value:
    """Return the sum of the products with the kernel, at each place where it overhangs by at most so much.

    What overhangs is left out, rather than multiplied by zero, since it may be infinite.
    """
    x = pad(signal, [(before, after)])
    count = x.size - kernel.size + 1
    stop = before + signal.size
    if kernel.size <= _SHORT:
        position = x.graph.iota((count,), 0, x.placement)
        terms = []
        for at in range(kernel.size):
            term = x[at : at + count] * kernel[at]
            term = where(position >= before - at, term, False) if at < before else term
            terms.append(where(position < stop - at, term, False) if at + count > stop else term)
        return functools.reduce(operator.add, terms)
    halos: calls.UserAttributes = {"halos": (("n", (0, kernel.size - 1)),)}
    results = [(x.shape, x.dtype)]
    (sums,) = calls.call("sliding_sums", "n, _ -> n", [x, kernel], results, attributes=halos, start=before, stop=stop)

    def pull(g: Value, y: Value, x: Value, kernel: Value) -> list[Value]:
        overhang = kernel.size - 1
        return [_sliding_sums(g, flip(conj(kernel)), overhang, overhang), _sliding_sums(conj(x), g)]

    return calls.derived(sums[:count], pull, [x, kernel])


def _operands(a: Value, v: Value) -> list[Value]:
    vectors = as_values(dtypes.promote(a.dtype, v.dtype), at_least(a, 1), at_least(v, 1))
    if any(x.ndim != 1 or not x.size for x in vectors):
        raise ShapeError(f"it takes two vectors that are not empty, not shapes {a.shape} and {v.shape}.")
    return vectors


def _slid(longer: Value, shorter: Value, mode: str, is_mirrored: bool = False) -> Value:
    """In the mode "same", a kernel of even length overhangs more on the left, unless it `is_mirrored`."""
    overhang = shorter.size - 1
    left = overhang // 2 if is_mirrored else shorter.size // 2
    widths = {"valid": (0, 0), "same": (left, overhang - left), "full": (overhang, overhang)}
    if mode not in widths:
        raise ArgumentError(f"mode is {mode!r}.", 'Pass "full", "same" or "valid".')
    return astype(_sliding_sums(widen(longer), widen(shorter), *widths[mode]), longer.dtype)


def convolved(a: Value, v: Value, mode: str = "full") -> Value:
    """Return `convolve` of two values."""
    a, v = _operands(a, v)
    longer, shorter = (a, v) if a.size >= v.size else (v, a)
    return _slid(longer, flip(shorter), mode)


@composite
def convolve(a: Value, v: Value, mode: str = "full") -> Value:
    return convolved(a, v, mode)


@composite
def correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    a, v = _operands(a, v)
    if a.size >= v.size:
        return _slid(a, conj(v), mode)
    return _slid(flip(conj(v)), flip(a), mode, is_mirrored=True)
