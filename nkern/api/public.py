"""Makes the public functions: from a declaration, or around one that is written by hand because it needs the runtime.

Their annotations tell the job builder which parameters take tensors: `TensorLike`, a `Sequence` of them, and `Key`.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from nkern.infer import overrides
from nkern.infer.arguments import as_list
from nkern.infer.errors import Error
from nkern.infer.functions import wrappers
from nkern.infer.functions.random_keys import bits_of
from nkern.infer.functions.registry import Composite, Declaration, Parameter, declaration_of
from nkern.infer.ir.graph import Value
from nkern.runtime import dispatch
from nkern.runtime.tensor import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class TensorLike(Protocol):
    """A tensor, or anything that `nk.asarray` takes: an array of NumPy or another library, nested lists or a number."""


Handler: TypeAlias = Callable[..., object]
_Handler = TypeVar("_Handler", bound=Handler)

# Each handler, followed by the arguments that it gets before the call's own.
_handlers: dict[Declaration, tuple[object, ...]] = {}


def delegate(body: Composite, handler: Handler, *leading: object) -> None:
    """Have a handler make the calls of a declared function that needs more than a plan, as a view does.

    It gets `leading`, and then each argument of the call, by position and in the order of the signature.
    """
    _handlers[declaration_of(body)] = (handler, *leading)


def handles(*bodies: Composite) -> Callable[[_Handler], _Handler]:
    """Return the decorator that delegates some functions to a handler, which first gets the declaration."""

    def register(handler: _Handler) -> _Handler:
        for body in bodies:
            delegate(body, handler, declaration_of(body))
        return handler

    return register


def public(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a hand-written function public: its errors name it, and it adds an op when it is given a job's tensors."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            if overrides.active and (override := overrides.find(args, kwargs)):
                return cast(_Result, override(wrapper, args, kwargs))
            return function(*args, **kwargs)
        except Error as error:
            error.locate(function.__name__)
            raise

    return unwrapped_public(wrapper)


def unwrapped_public(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a hand-written function public, with no wrapper. If it takes tensors, it looks for an override itself."""
    vars(function)["is_op"] = True
    return function


@functools.cache
def from_declaration(declaration: Declaration) -> types.FunctionType:
    """Return the public function of a declaration."""
    scope = {
        "_active": overrides.active,
        "_find_override": overrides.find,
        "_declaration": declaration,
        "_apply": declaration.apply,
        **{f"_{at}": x for at, x in enumerate(_handlers.get(declaration, ()))},
        "_call": dispatch.call,
        "_call_many": dispatch.call_many,
        "_as_list": as_list,
        "_bits_of": bits_of,
    }
    statements = [*_override_source(declaration), *_conversions_source(declaration), _call_source(declaration)]
    function = wrappers.wrapper(declaration.name, public_signature(declaration), statements, scope)
    function.__module__ = f"nkern.{declaration.namespace}".removesuffix(".")
    function.__doc__ = declaration.body.__doc__
    function.__globals__["_itself"] = function
    vars(function).update(is_op=True, declaration=declaration)
    return function


def _override_source(declaration: Declaration) -> list[str]:
    by_keyword = [x for x in declaration.parameters if x.kind is inspect.Parameter.KEYWORD_ONLY]
    by_position = [x for x in declaration.parameters if x not in by_keyword]
    stars = {x.name: "*" if x.kind is inspect.Parameter.VAR_POSITIONAL else "" for x in by_position}
    args = "".join(f"{star}{name}, " for name, star in stars.items())
    kwargs = ", ".join(f"{x.name!r}: {x.name}" for x in by_keyword)
    return [
        "if _active:",
        f"    _arguments = ({args}), {{{kwargs}}}",
        "    if _override := _find_override(*_arguments):",
        "        return _override(_itself, *_arguments)",
    ]


def _conversions_source(declaration: Declaration) -> list[str]:
    statements = []
    for x in declaration.operands:
        if x.is_key:
            statements.append(f"{x.name} = _bits_of({x.name})")
        elif x.is_variadic and x.kind is not inspect.Parameter.VAR_POSITIONAL:
            statements.append(f"{x.name} = _as_list({x.name})")
    return statements


def _call_source(declaration: Declaration) -> str:
    if declaration in _handlers:
        handler, *leading = (f"_{at}" for at in range(len(_handlers[declaration])))
        return f"return {handler}({', '.join(leading)}, {wrappers.names_source(declaration.parameters)})"
    operands = wrappers.operands_source(declaration)
    arguments = f"{declaration.name!r}, _apply, {operands}, {wrappers.names_source(declaration.options)}"
    if declaration.results_type is None:
        return f"return _call({arguments})"
    return f"return _declaration.packed(_call_many({arguments}))"


def public_signature(declaration: Declaration) -> inspect.Signature:
    """Return a declaration's signature as users see it, with tensors in place of values."""
    signature = declaration.signature
    parameters = [signature.parameters[x.name].replace(annotation=_public_type(x)) for x in declaration.parameters]
    return inspect.Signature(parameters, return_annotation=_with_tensors(signature.return_annotation))


def _public_type(parameter: Parameter) -> object:
    if not parameter.is_operand:
        return parameter.annotation
    if parameter.is_variadic and parameter.kind is not inspect.Parameter.VAR_POSITIONAL:
        return Sequence[TensorLike]
    kind = parameter.public_type or TensorLike
    return kind | None if parameter.is_optional else kind


def _with_tensors(annotation: Any) -> Any:
    if annotation is Value:
        return Tensor
    arguments = tuple(map(_with_tensors, typing.get_args(annotation)))
    origin = typing.get_origin(annotation)
    if origin in (types.UnionType, typing.Union):
        # An option decides which it is, and a union would make every caller test that again.
        return Any
    return origin[arguments] if arguments else annotation
