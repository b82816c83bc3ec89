# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from collections.abc import Sequence
from typing import Literal

from nkern.api.creation import fftfreq as fftfreq
from nkern.api.creation import rfftfreq as rfftfreq
from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes
from nkern.runtime.tensor_data import Tensor

def fft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return the discrete Fourier transform, of `n` points along an axis."""

def fft2(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = (-2, -1),
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `fft` over several axes, with the lengths `s`."""

def fftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = None,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `fft` over several axes, with the lengths `s`."""

def fftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Return `x` with the zero frequency in the middle."""

def hfft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return the real transform of a Hermitian signal, of `n` points along an axis."""

def ifft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return the inverse transform, of `n` points along an axis."""

def ifft2(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = (-2, -1),
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `ifft` over several axes, with the lengths `s`."""

def ifftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = None,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `ifft` over several axes, with the lengths `s`."""

def ifftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Undo `fftshift`."""

def ihfft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return the Hermitian signal that `hfft` came from, of `n` points along an axis."""

def irfft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return the real signal that `rfft` came from, of `n` points along an axis."""

def irfft2(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = (-2, -1),
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `irfft` over several axes, with the lengths `s`."""

def irfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = None,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `irfft` over several axes, with the lengths `s`."""

def rfft(
    x: TensorLike,
    /,
    n: int | None = None,
    axis: int = -1,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return a real signal's frequencies that are not negative, of `n` points along an axis."""

def rfft2(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = (-2, -1),
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `rfft` over several axes, with the lengths `s`."""

def rfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Axes = None,
    norm: Literal["backward", "ortho", "forward"] | None = "backward",
) -> Tensor:
    """Return `rfft` over several axes, with the lengths `s`."""
