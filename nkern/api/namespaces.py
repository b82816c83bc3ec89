"""Gives the public namespaces their declared functions, each made on first use."""

import importlib
from collections.abc import Callable

from nkern.api import handlers as handlers
from nkern.api.public import from_declaration
from nkern.infer import missing_names
from nkern.infer.functions import registry

# The namespaces that hold functions of tensors. "" is `nk` itself.
NAMESPACES = ("", "nn", "linalg", "fft", "random")


def declared_names(namespace: str) -> list[str]:
    """Return the name of each declaration and alias in a namespace."""
    parts = (qualified_name.rpartition(".") for qualified_name in registry.declarations())
    return [name for own, _, name in parts if own == namespace]


def attach(module: dict[str, object], namespace: str, *written: Callable[..., object]) -> None:
    """Let a module, given its globals, offer a namespace's declared functions beside the `written` ones.

    Only listing them imports all the declarations.
    """

    def names() -> list[str]:
        return sorted([*declared_names(namespace), *(x.__name__ for x in written)])

    def find(name: str) -> object:
        if name == "__all__":
            module[name] = names()
            return module[name]
        declaration = None if name.startswith("_") else registry.find(f"{namespace}.{name}".removeprefix("."))
        if declaration is None:
            raise missing_names.missing(str(module["__name__"]), name)
        module[name] = from_declaration(declaration)
        return module[name]

    module.update(__getattr__=find, __dir__=names)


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
