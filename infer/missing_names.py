"""Says where a public name lives, to someone who looked for it elsewhere.

The names are read from the stubs, so a probe with `hasattr` imports nothing.
"""

import functools
import importlib
import opcode
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

# "" is `nk` itself. A name that several have is sought in this order.
NAMESPACES = ("", "nn", "linalg", "fft", "random", "optim", "kernels", "comm", "infer", "testing")
# Those whose functions take a tensor first, and so may be mistaken for methods.
_OF_TENSORS = ("nn", "linalg", "fft")

_ALL = re.compile(r"^__all__ = \[([^]]*)\]", re.MULTILINE)
_STATED = re.compile(r"^(?:def |from \S+ import \w+ as |(?=\w+ = ))(\w+)", re.MULTILINE)
_FUNCTION = re.compile(r"^(?:def |from \.api\.(?:functions|elementwise) import )([a-z]\w*)", re.MULTILINE)


def names_in(namespace: str) -> list[str]:
    """Return a namespace's public names."""
    listed = _ALL.search(_stub(namespace))
    return re.findall(r"\w+", listed[1]) if listed else _STATED.findall(_stub(namespace))


def missing(module: str, name: str) -> Exception:
    """Return the error for a name that a public module lacks. That module's `__getattr__` must be the caller."""
    homes = [] if name.startswith("_") else _homes().get(name, [])
    if not homes:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # An import statement would replace an AttributeError with a message of its own.
    frame = sys._getframe(1).f_back
    if frame is not None and frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        right = f"nkern.{homes[0]}".removesuffix(".")
        return ImportError(f"cannot import name {name!r} from {module!r}. Write: from {right} import {name}")
    options = " or ".join(_spelled(home, name) for home in homes)
    return _hinting(f"module {module!r} has no attribute {name!r}. Use {options}.", name)


def pointing(
    module: str, find: Callable[[str], object], borrowed: Mapping[str, str] | None = None
) -> Callable[[str], object]:
    """Return the `__getattr__` of a module that has an `__all__`, given what finds the names in that.

    It also answers to the `borrowed` names, each from the module given for it.
    """

    def __getattr__(name: str) -> object:
        if name in sys.modules[module].__all__:
            return find(name)
        if borrowed and name in borrowed:
            return getattr(importlib.import_module(borrowed[name]), name)
        raise missing(module, name)

    return __getattr__


def nothing_lazy(module: str) -> Callable[[str], object]:
    """Return the `__getattr__` of a module that already holds all its names."""
    return pointing(module, vars(sys.modules[module]).__getitem__)


@functools.cache
def _stub(namespace: str) -> str:
    folder = sys.modules["nkern"].__path__[0]
    for file in (f"{namespace}.pyi", os.path.join(namespace, "__init__.pyi"), f"{namespace}.py"):
        if os.path.isfile(path := os.path.join(folder, file)):
            with open(path, encoding="utf-8") as stream:
                return stream.read()
    return ""


@functools.cache
def _homes() -> dict[str, list[str]]:
    homes: dict[str, list[str]] = {}
    for namespace in NAMESPACES:
        for name in names_in(namespace):
            homes.setdefault(name, []).append(namespace)
    return homes


def _spelled(namespace: str, name: str) -> str:
    return f"nk.{namespace}.{name}" if namespace else f"nk.{name}"


def _hinting(message: str, name: str) -> AttributeError:
    """Python adds a guess of its own to the message, unless the error is said to be about another object."""
    return AttributeError(message, name=name, obj=None)


class _NoMethod:
    """Stands in a class for a function that is not one of its methods."""

    def __init__(self, namespace: str, name: str) -> None:
        self._namespace = namespace
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        function = _spelled(self._namespace, self._name)
        raise _hinting(f"{owner.__name__!r} object has no attribute {self._name!r}. Use {function}(x).", self._name)


class PointsToFunctions:
    """The last base of a tensor's class, which answers `x.softmax`. A `__getattr__` would slow every attribute."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        kind = type(self)
        return [name for name in object.__dir__(self) if name not in vars(PointsToFunctions) or hasattr(kind, name)]


for _namespace in (*reversed(_OF_TENSORS), ""):
    for _name in _FUNCTION.findall(_stub(_namespace)):
        setattr(PointsToFunctions, _name, _NoMethod(_namespace, _name))
