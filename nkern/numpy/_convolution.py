"""Convolution and correlation of vectors. Along a split signal, ranks exchange only as much as the kernel is long."""

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ShapeError
from nkern.infer.functions.padding import pad
from nkern.infer.functions.shapes import at_least, flip
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls
from nkern.infer.primitives.elementwise import as_values, astype, conj, widen
from nkern.numpy._declaring import composite

# A kernel of up to this many elements is a stencil, which fuses with what is around it.
_SHORT = 16


def _sliding_sums(x: Value, kernel: Value) -> Value:
    """Return `sum(x[i : i + len(kernel)] * kernel)` for each i at which the kernel fits."""
    count = x.size - kernel.size + 1
    if kernel.size <= _SHORT:
        total = x[:count] * kernel[0]
        for at in range(1, kernel.size):
            total = total + x[at : at + count] * kernel[at]
        return total
    halos: calls.UserAttributes = {"halos": (("n", (0, kernel.size - 1)),)}
    (sums,) = calls.call("sliding_sums", "n, _ -> n", [x, kernel], [(x.shape, x.dtype)], attributes=halos)

    def pull(g: Value, y: Value, x: Value, kernel: Value) -> list[Value]:
        return [_sliding_sums(pad(g, kernel.size - 1), flip(conj(kernel))), _sliding_sums(conj(x), g)]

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
    return astype(_sliding_sums(pad(widen(longer), [widths[mode]]), widen(shorter)), longer.dtype)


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
