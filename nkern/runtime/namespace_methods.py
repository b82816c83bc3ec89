"""The methods of NumPy's arrays that only call a function of the namespace."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nkern.infer.errors import ArgumentError
from nkern.infer.functions.methods import no_out

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _method(name: str) -> Callable[..., Any]:
    def method(self: "Methods", *args: object, out: None = None, **kwargs: object) -> object:
        if out is not None:
            raise no_out(name)
        return getattr(self.__array_namespace__(), name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See `nk.{name}`."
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

    all = _method("all")
    any = _method("any")
    argsort = _method("argsort")
    clip = _method("clip")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    nonzero = _method("nonzero")
    prod = _method("prod")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")
