"""The declared functions of `nk` itself, each made on first use. `nkern/__init__.pyi` imports them from here."""

from collections.abc import Callable

from nkern.api import handlers as handlers
from nkern.api.public import from_declaration
from nkern.infer.functions import registry


def __getattr__(name: str) -> Callable[..., object]:
    declaration = None if name.startswith("_") else registry.find(name)
    if declaration is None:
        raise AttributeError(f"no function {name!r} is declared")
    globals()[name] = function = from_declaration(declaration)
    return function
