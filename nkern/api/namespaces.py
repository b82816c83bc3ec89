"""Fills the public namespaces from the declarations."""

import importlib
from collections.abc import Callable

from nkern.api import handlers as handlers
from nkern.api.public import from_declaration
from nkern.infer.functions import registry

# The namespaces that hold functions of tensors. "" is `nk` itself.
NAMESPACES = ("", "nn", "linalg", "fft", "random")


def declared_in(namespace: str) -> dict[str, Callable[..., object]]:
    """Return the public function of each declaration and alias in a namespace."""
    found: dict[str, Callable[..., object]] = {}
    for qualified_name, declaration in registry.declarations().items():
        home, _, name = qualified_name.rpartition(".")
        if home == namespace:
            found[name] = from_declaration(declaration)
    return found


def fill(module: dict[str, object], *written: Callable[..., object]) -> list[str]:
    """Add its declared functions to a module's globals, and return its `__all__`: those, and the `written` ones."""
    functions = declared_in(str(module["__name__"]).removeprefix("nkern."))
    module.update(functions)
    return sorted([*functions, *(x.__name__ for x in written)])


def is_op(x: object) -> bool:
    """Return whether a member of a namespace is a function that can be an op of a job."""
    # Asking `nk.special` for an attribute would import SciPy.
    return callable(x) and hasattr(x, "is_op")


def public_functions() -> dict[str, Callable[..., object]]:
    """Return each public function that can be an op of a job, under its name below `nk`, such as "linalg.qr"."""
    found = {}
    for namespace in NAMESPACES:
        module = importlib.import_module(f"nkern.{namespace}".removesuffix("."))
        for name in module.__all__:
            candidate = getattr(module, name)
            if is_op(candidate):
                found[f"{namespace}.{name}".removeprefix(".")] = candidate
    return found
