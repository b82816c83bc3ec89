"""The methods of NumPy's arrays that only call a function of the namespace."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nkern.infer.errors import ArgumentError

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_NUMPYS_OPTIONS = frozenset(("out", "where", "initial", "order", "mode", "mean", "descending"))


@functools.cache
def numpy_namespace() -> Any:
    """Return `nkern.numpy`, which is built on tensors and so cannot be imported with them."""
    return importlib.import_module("nkern.numpy")


def _method(name: str, most: int = 2) -> Callable[..., Any]:
    """`nk`'s function takes at `most` so many arguments by position after the tensor. Any more are NumPy's."""

    def method(self: "Methods", *args: object, **kwargs: object) -> object:
        is_numpys = len(args) > most or not _NUMPYS_OPTIONS.isdisjoint(kwargs)
        return getattr(numpy_namespace() if is_numpys else sys.modules["nkern"], name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See `nk.{name}`."
    return method


def _numpys_method(name: str) -> Callable[..., Any]:
    """For these, `nkern.numpy` takes all that `nk` does, and makes small calls with no plan."""

    def method(self: "Methods", *args: object, **kwargs: object) -> object:
        return getattr(numpy_namespace(), name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See `np.{name}`."
    return method


class Methods:
    """Part of `Tensor`."""

    __slots__ = ()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *_VERSIONS):
            raise ArgumentError(
                f"nkern does not follow version {api_version!r} of the array API.", f"Ask for {_VERSIONS[-1]}."
            )
        return sys.modules["nkern"]

    def _with_options(self, name: str, **options: object) -> Any:
        return getattr(numpy_namespace(), name)(self, **options)

    all = _method("all", 1)
    any = _method("any", 1)
    argsort = _method("argsort")
    clip = _method("clip")
    cumprod = _numpys_method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal", 3)
    dot = _method("dot", 1)
    nonzero = _numpys_method("nonzero")
    prod = _method("prod")
    ravel = _method("ravel", 0)
    repeat = _numpys_method("repeat")
    round = _numpys_method("round")
    searchsorted = _numpys_method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    swapaxes = _method("swapaxes")
    take = _numpys_method("take")
    trace = _numpys_method("trace")
    var = _method("var")
