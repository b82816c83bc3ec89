"""Writes small functions that have a declaration's real signature.

Python itself then binds a call's arguments, which takes no longer than for a function written by hand. Binding them
with `inspect` would take longer than the whole of a small eager call.
"""

import inspect
import types
from collections.abc import Iterable, Mapping, Sequence

from nkern.infer.errors import Error
from nkern.infer.functions.registry import Declaration, Parameter

_TEMPLATE = """
def wrapper{parameters}:
    try:
        {statements}
    except _Error as error:
        error.locate({name!r})
        raise
"""


def wrapper(
    name: str, signature: inspect.Signature, statements: Sequence[str], scope: Mapping[str, object]
) -> types.FunctionType:
    """Return a function whose errors name it. The names in its `scope` begin with "_", as no parameter's does."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([inspect.Parameter(x.name, x.kind) for x in parameters])
    source = _TEMPLATE.format(name=name, parameters=bare, statements="\n        ".join(statements))
    # A module's name marks the frame as nkern's own, for those that look for the user's line.
    namespace = {**scope, "_Error": Error, "__name__": __name__}
    exec(compile(source, f"<nkern {name}>", "exec"), namespace)
    made = namespace["wrapper"]
    assert isinstance(made, types.FunctionType)
    made.__name__ = made.__qualname__ = name
    made.__code__ = made.__code__.replace(co_name=name, co_qualname=name)
    defaulted = [x for x in parameters if x.default is not x.empty]
    made.__defaults__ = tuple(x.default for x in defaulted if x.kind is not x.KEYWORD_ONLY)
    made.__kwdefaults__ = {x.name: x.default for x in defaulted if x.kind is x.KEYWORD_ONLY}
    annotations = {x.name: x.annotation for x in parameters} | {"return": signature.return_annotation}
    made.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    return made


def with_keyword(signature: inspect.Signature, name: str, annotation: object) -> inspect.Signature:
    """Return a signature that has one more parameter, which is given by keyword and is None by default."""
    added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    return signature.replace(parameters=[*signature.parameters.values(), added])


def operands_source(declaration: Declaration) -> str:
    """Return the source of the tuple of a call's operands."""
    return "(" + "".join(f"{'*' if x.is_variadic else ''}{x.name}, " for x in declaration.operands) + ")"


def names_source(parameters: Iterable[Parameter]) -> str:
    """Return the source that passes on some parameters by position."""
    return ", ".join(x.name for x in parameters)
