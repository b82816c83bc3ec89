"""The array API standard's Fourier transforms. One along a split axis splits another first, or else gathers."""

from collections.abc import Callable, Sequence
from typing import Any

from nkern.api.creation import How, Where, arange
from nkern.api.elementwise import where
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, located
from nkern.infer.functions import fourier
from nkern.infer.primitives.elementwise import is_scalar
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]


def _along_one(name: str, result: str) -> Callable[..., Tensor]:
    def function(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
        return call(name, fourier.transform, (x,), name, n, axis, norm)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {result}, of `n` points along an axis."
    return function


def _over_several(name: str, single: str, default: Axes) -> Callable[..., Tensor]:
    def function(
        x: Any, /, s: Sequence[int] | None = None, axes: Axes = default, norm: str | None = "backward"
    ) -> Tensor:
        return call(name, fourier.transform_axes, (x,), single, s, axes, norm)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return `{single}` over several axes, with the lengths `s`."
    return function


fft = _along_one("fft", "the discrete Fourier transform")
ifft = _along_one("ifft", "the inverse transform")
rfft = _along_one("rfft", "a real signal's frequencies that are not negative")
irfft = _along_one("irfft", "the real signal that `rfft` came from")
hfft = _along_one("hfft", "the real transform of a Hermitian signal")
ihfft = _along_one("ihfft", "the Hermitian signal that `hfft` came from")
fftn, ifftn, rfftn, irfftn = (_over_several(f"{name}n", name, None) for name in ("fft", "ifft", "rfft", "irfft"))
fft2, ifft2, rfft2, irfft2 = (_over_several(f"{name}2", name, (-2, -1)) for name in ("fft", "ifft", "rfft", "irfft"))


def fftshift(x: Any, /, axes: Axes = None) -> Tensor:
    """Return `x` with the zero frequency in the middle."""
    return call("fftshift", fourier.shifted, (x,), axes, 1)


def ifftshift(x: Any, /, axes: Axes = None) -> Tensor:
    """Undo `fftshift`."""
    return call("ifftshift", fourier.shifted, (x,), axes, -1)


@located
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Where = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return the frequency of each of `fft`'s results, for samples `d` apart."""
    index = arange(n, device=device, placement=placement, sbp=sbp)
    return _scaled(where(2 * index < n, index, index - n), n, d, dtype)


@located
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Where = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return the frequency of each of `rfft`'s results."""
    return _scaled(arange(as_int(n, "n") // 2 + 1, device=device, placement=placement, sbp=sbp), n, d, dtype)


def _scaled(index: Tensor, n: int, d: float, dtype: Any) -> Tensor:
    if not is_scalar(d) and getattr(d, "shape", None) != ():
        raise ArgumentTypeError(f"d must be a number, not {d!r:.60}.")
    if as_int(n, "n") < 1 or (isinstance(d, int | float) and d == 0):
        raise ArgumentError(f"{n} points that are {d} apart have no frequencies.")
    if not dtypes.is_float(dtype := dtypes.as_dtype(dtype)):
        raise DTypeError(f"frequencies cannot be {dtype}.", "Pass a real floating-point dtype.")
    return (index * (1.0 / (n * d))).astype(dtype)
