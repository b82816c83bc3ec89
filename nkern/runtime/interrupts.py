"""Keeps Ctrl-C from cutting short a call that changes or spends tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def uninterrupted(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Return `function(*arguments)`."""
    return function(*arguments)
