"""The methods of NumPy's arrays that only call a function of the namespace."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nkern.infer.errors import ArgumentError
from nkern.infer.functions.methods import no_out

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


def _method(name: str) -> Callable[..., Any]:
    def method(self: "Methods", *args: Any, out: None = None, **kwargs: Any) -> Any:
        if out is not None:
            raise no_out(name)
        return getattr(self.__array_namespace__(), name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `nk.{name}`."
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

    all, any, prod, std, var = map(_method, ("all", "any", "prod", "std", "var"))
    cumsum, cumprod, argsort, nonzero = map(_method, ("cumsum", "cumprod", "argsort", "nonzero"))
    clip, round, dot, ravel = map(_method, ("clip", "round", "dot", "ravel"))
    squeeze, swapaxes, take, repeat = map(_method, ("squeeze", "swapaxes", "take", "repeat"))
    diagonal, trace, searchsorted = map(_method, ("diagonal", "trace", "searchsorted"))
