"""Discrete Fourier transforms, one axis at a time. A split axis waits until last, and then hands its split on."""

from collections.abc import Sequence
from typing import Literal

from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_axes, as_axis, as_int, as_ints, with_extent
from nkern.infer.errors import ArgumentError, DTypeError
from nkern.infer.functions.padding import roll
from nkern.infer.functions.reductions import inexact
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import concat, lying_along
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import calls, shards
from nkern.infer.primitives.elementwise import astype, conj, real, where, widen
from nkern.infer.primitives.movement import along
from nkern.infer.primitives.shards import filled

Norm = Literal["backward", "ortho", "forward"]

# The scaling under which the opposite transform is a transform's adjoint.
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def transform(x: Value, name: str, n: int | None, axis: int, norm: str | None) -> Value:
    """Return one of NumPy's six transforms along an axis."""
    norm = "backward" if norm is None else norm
    axis = as_axis(axis, x.ndim)
    if norm not in tuple(_OPPOSITE):
        raise ArgumentError(f"norm is {norm!r}.", 'Pass "backward", "ortho" or "forward".')
    if name == "hfft":
        return transform(conj(x), "irfft", n, axis, _OPPOSITE[norm])
    if name == "ihfft":
        return conj(transform(x, "rfft", n, axis, _OPPOSITE[norm]))
    if name == "rfft" and dtypes.is_complex(x.dtype):
        raise DTypeError(f"a real transform cannot take {x.dtype}.", "Use fft, or take nk.real first.")
    x = widen(inexact(x))
    dtype = dtypes.promote(x.dtype, complex)
    x = x if name == "rfft" else astype(x, dtype)
    default = 2 * x.shape[axis] - 2 if name == "irfft" else x.shape[axis]
    n = default if n is None else as_int(n, "n")
    if n < 1:
        raise ArgumentError(f"a transform cannot have {n} points.")
    x = _resized(x, axis, n // 2 + 1 if name == "irfft" else n)

    def pull(g: Value, y: Value, x: Value) -> list[Value]:
        back = transform(g, {"ifft": "fft", "irfft": "rfft"}.get(name, "ifft"), n, axis, _OPPOSITE[norm])
        if name == "irfft":
            # Each frequency but the first and the middle stands for its mirror image too.
            index = lying_along(g.graph.iota(x.shape[axis : axis + 1], 0, g.placement), axis, x.ndim)
            back = where((index == 0) | (2 * index == n), back, 2 * back)
        return [real(back) if name == "rfft" else back]

    shape = with_extent(x.shape, axis, n // 2 + 1 if name == "rfft" else n)
    result = shape, dtypes.part(dtype) if name == "irfft" else dtype
    (y,) = calls.call_along("fft", [x], [result], axis, function=name, n=n, norm=norm)
    return calls.derived(y, pull, [x])


def _resized(x: Value, axis: int, extent: int) -> Value:
    if extent <= x.shape[axis]:
        return along(x, axis, 0, extent)
    return concat([x, filled(x, axis, extent - x.shape[axis], 0)], axis)


def _transform_axes(x: Value, name: str, lengths: Sequence[int] | None, axes: Axes, norm: str | None) -> Value:
    """Return a transform over several axes. The real one is along the last that is listed."""
    sizes = None if lengths is None else as_ints(lengths, "each of s")
    chosen = range(-len(sizes), 0) if axes is None and sizes is not None else axes
    order = list(range(x.ndim)) if chosen is None else [as_axis(axis, x.ndim) for axis in as_ints(chosen, "an axis")]
    if sizes is not None and len(sizes) != len(order):
        raise ArgumentError(f"s has {len(sizes)} lengths for {len(order)} axes.")
    if not order and name.endswith("rfft"):
        raise ArgumentError("a real transform needs an axis.")
    counts: Sequence[int | None] = sizes or [None] * len(order)
    steps = [(axis, x.shape[axis] if n == -1 else n) for axis, n in zip(order, counts, strict=True)]
    halved = steps.pop() if name.endswith("rfft") else None
    if halved and name == "rfft":
        x = transform(x, name, halved[1], halved[0], norm)
    while steps:
        # An axis that is not split goes first, and among those the last.
        axis, n = step = min(reversed(steps), key=lambda step: shards.is_split(x.spec, step[0]))
        steps.remove(step)
        x = transform(x, name.replace("r", ""), n, axis, norm)
    return transform(x, name, halved[1], halved[0], norm) if halved and name == "irfft" else x


def _declare_along_one_axis(name: str, result: str) -> None:
    def body(x: Value, /, n: int | None = None, axis: int = -1, norm: Norm | None = "backward") -> Value:
        return transform(x, name, n, axis, norm)

    body.__doc__ = f"Return {result}, of `n` points along an axis."
    function("fft", name=name)(body)


def _declare_over_axes(name: str, suffix: str, default: Axes) -> None:
    def body(
        x: Value, /, s: Sequence[int] | None = None, axes: Axes = default, norm: Norm | None = "backward"
    ) -> Value:
        return _transform_axes(x, name, s, axes, norm)

    body.__doc__ = f"Return `{name}` over several axes, with the lengths `s`."
    function("fft", name=name + suffix)(body)


_declare_along_one_axis("fft", "the discrete Fourier transform")
_declare_along_one_axis("ifft", "the inverse transform")
_declare_along_one_axis("rfft", "a real signal's frequencies that are not negative")
_declare_along_one_axis("irfft", "the real signal that `rfft` came from")
_declare_along_one_axis("hfft", "the real transform of a Hermitian signal")
_declare_along_one_axis("ihfft", "the Hermitian signal that `hfft` came from")
for _name in ("fft", "ifft", "rfft", "irfft"):
    _declare_over_axes(_name, "n", None)
    _declare_over_axes(_name, "2", (-2, -1))


@function("fft")
def fftshift(x: Value, /, axes: Axes = None) -> Value:
    """Return `x` with the zero frequency in the middle."""
    chosen = as_axes(axes, x.ndim)
    return roll(x, [x.shape[axis] // 2 for axis in chosen], chosen)


@function("fft")
def ifftshift(x: Value, /, axes: Axes = None) -> Value:
    """Undo `fftshift`."""
    chosen = as_axes(axes, x.ndim)
    return roll(x, [-(x.shape[axis] // 2) for axis in chosen], chosen)
