"""NumPy's `fft`."""

from collections.abc import Sequence
from typing import Any

import nkern as nk
from nkern.numpy import _modules
from nkern.numpy._creation import as_device
from nkern.numpy._declaring import pure, unconditional
from nkern.numpy._operands import ArrayLike
from nkern.numpy._writing import into


def _along_one_axis(name: str) -> Any:
    ours = getattr(nk.fft, name)

    def function(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
        return into(out, ours(a, n=n, axis=axis, norm=norm))

    function.__name__ = function.__qualname__ = name
    return pure(function)


def _over_axes(name: str, default: Sequence[int] | None = None) -> Any:
    ours = getattr(nk.fft, name)

    def function(a: ArrayLike, s: Any = None, axes: Any = default, norm: str | None = None, out: Any = None) -> Any:
        return into(out, ours(a, s=s, axes=axes, norm=norm))

    function.__name__ = function.__qualname__ = name
    return pure(function)


fft = _along_one_axis("fft")
ifft = _along_one_axis("ifft")
rfft = _along_one_axis("rfft")
irfft = _along_one_axis("irfft")
hfft = _along_one_axis("hfft")
ihfft = _along_one_axis("ihfft")
fft2 = _over_axes("fft2", (-2, -1))
ifft2 = _over_axes("ifft2", (-2, -1))
rfft2 = _over_axes("rfft2", (-2, -1))
irfft2 = _over_axes("irfft2", (-2, -1))
fftn = _over_axes("fftn")
ifftn = _over_axes("ifftn")
rfftn = _over_axes("rfftn")
irfftn = _over_axes("irfftn")


@unconditional
def fftfreq(n: int, d: Any = 1.0, device: Any = None) -> Any:
    return nk.fft.fftfreq(n, d=d, device=as_device(device))


@unconditional
def rfftfreq(n: int, d: Any = 1.0, device: Any = None) -> Any:
    return nk.fft.rfftfreq(n, d=d, device=as_device(device))


@pure
def fftshift(x: ArrayLike, axes: Any = None) -> Any:
    return nk.fft.fftshift(x, axes=axes)


@pure
def ifftshift(x: ArrayLike, axes: Any = None) -> Any:
    return nk.fft.ifftshift(x, axes=axes)


_modules.complete(globals())
