"""Gives each module of this package the rest of the names of NumPy's module, and supplies the modules with no file."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = "nkern."


def complete(scope: dict[str, Any], lazy: Collection[str] = (), find: Callable[[str], object] | None = None) -> None:
    """Give a module NumPy's `__all__`, and a `__getattr__` for the names that it does not define.

    Args:
        lazy: the names that it does define, but that `find` has yet to import.
    """
    own_name = scope["__name__"]
    theirs = importlib.import_module(own_name.removeprefix(_PREFIX))

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name not in scope["__all__"]:
            raise AttributeError(f"module {own_name!r} has no attribute {name!r}")
        scope[name] = find(name) if find and name in lazy else _borrowed(theirs, name)
        return scope[name]

    scope["__getattr__"] = __getattr__
    scope["__dir__"] = lambda: sorted({*scope, *scope["__all__"]})
    scope["__all__"] = list(getattr(theirs, "__all__", [name for name in dir(theirs) if not name.startswith("_")]))


def _borrowed(theirs: ModuleType, name: str) -> object:
    found = getattr(theirs, name)
    if isinstance(found, ModuleType):
        is_inside = found.__name__.startswith("numpy.") and "._" not in found.__name__
        return importlib.import_module(_PREFIX + found.__name__) if is_inside else found
    # It imports the runtime, which `import nkern.numpy` need not wait for.
    return importlib.import_module("nkern.numpy._fallback").adapted(found, f"{theirs.__name__}.{name}")


class _Finder:
    """Answers `import nkern.numpy.polynomial.legendre` and the like, after no file has been found."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("nkern.numpy.") or "._" in name:
            return None
        theirs = name.removeprefix(_PREFIX)
        if theirs not in sys.modules and importlib.util.find_spec(theirs) is None:
            return None
        is_package = hasattr(importlib.import_module(theirs), "__path__")
        return ModuleSpec(name, cls, is_package=is_package)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        complete(vars(module))


sys.meta_path.append(_Finder)
