"""Derives the kernels on plain arrays, forward and backward, from the declarations. `nkern.kernels` offers them."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from nkern.api.public import TensorLike, public_signature
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, ShapeError
from nkern.infer.functions import optimizers, registry, wrappers
from nkern.infer.functions.registry import Declaration
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.movement import zeros
from nkern.infer.transforms.gradients import gradients
from nkern.runtime.dispatch import call, call_many, call_on_arrays
from nkern.runtime.jit.fused import Fused, kernel
from nkern.runtime.signatures import Parameters
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

_MODULE = "nkern.kernels"


def fuse(f: Callable[..., object], *, static: Parameters = ()) -> Fused:
    """Return `f`, written with operators and `nk` functions, as fused kernels on plain arrays. It takes `out=` too.

    As under `nk.jit`, integers and floats are run-time values unless `static` lists their positions or names.

    >>> scaled_relu = nk.kernels.fuse(lambda x, scale: nk.maximum(x, 0) * scale)
    >>> scaled_relu(np.array([-1.0, 2.0]), 10.0)
    array([ 0., 20.])
    """
    return Fused(f, static=static)


def declared_kernels() -> dict[str, Fused]:
    """Return the forward and the backward kernel of each function that is declared to have them."""
    found: dict[str, Fused] = {}
    for qualified_name, declaration in registry.declarations().items():
        if declaration.kernel and qualified_name == declaration.qualified_name:
            static = [x.name for x in declaration.options]
            found[declaration.name] = kernel(*static)(_forward(declaration))
            found[f"{declaration.name}_backward"] = _fused(*static)(_backward(declaration))
    return found


def _fused(*static: str) -> Callable[[Callable[..., object]], Fused]:
    def decorate(function: Callable[..., object]) -> Fused:
        fused = Fused(function, static=static)
        # Its shapes are the caller's business, so many traces are no mistake.
        fused._watch.silence()
        return fused

    return decorate


def _named_parameters(declaration: Declaration) -> list[inspect.Parameter]:
    """A kernel's arguments can all be given by name."""
    parameters = public_signature(declaration).parameters.values()
    return [x.replace(kind=x.POSITIONAL_OR_KEYWORD) if x.kind is x.POSITIONAL_ONLY else x for x in parameters]


def _forward(declaration: Declaration) -> types.FunctionType:
    signature = inspect.Signature(_named_parameters(declaration), return_annotation=Array)
    signature = wrappers.with_keyword(signature, "out", TensorLike | None)
    operands = wrappers.operands_source(declaration)
    options = wrappers.names_source(declaration.options)
    statement = f"return _call({declaration.name!r}, _apply, {operands}, out, {options})"
    scope = {"_call": call_on_arrays, "_apply": declaration.apply}
    function = wrappers.wrapper(declaration.name, signature, [statement], scope)
    function.__module__ = _MODULE
    function.__doc__ = f"Return `nk.{declaration.qualified_name}` of plain arrays."
    return function


def _backward(declaration: Declaration) -> types.FunctionType:
    """Return `f_backward(g, ...)`, which takes the gradient of the result and then the arguments of `f`."""
    parameters = _named_parameters(declaration)
    operands = wrappers.operands_source(declaration)
    if declaration.backward is not None:
        operands = "(y,)"
        parameters[0] = parameters[0].replace(name="y")
    gradient = inspect.Parameter("g", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=TensorLike)
    signature = inspect.Signature([gradient, *parameters], return_annotation=_backward_type(declaration))
    statement = f"return _backward(_declaration, g, {operands}, {wrappers.names_source(declaration.options)})"
    scope = {"_backward": _from_result if declaration.backward else _pulled_back, "_declaration": declaration}
    function = wrappers.wrapper(f"{declaration.name}_backward", signature, [statement], scope)
    function.__module__ = _MODULE
    function.__doc__ = _backward_doc(declaration)
    return function


def _backward_type(declaration: Declaration) -> object:
    wanted = declaration.differentiated
    if len(wanted) == 1:
        return Array
    # With optional operands it is one array or a tuple, and a union would make every caller test which.
    return Any if any(x.is_optional for x in wanted) else tuple[Array, ...]


def _backward_doc(declaration: Declaration) -> str:
    required = [f"`{x.name}`" for x in declaration.differentiated if not x.is_optional]
    optional = [f"`{x.name}`" for x in declaration.differentiated if x.is_optional]
    text = f"Return the gradient{'s' if required[1:] else ''} of {_listed(required, 'and')}"
    if declaration.backward is not None:
        return f"{text}, given the result `y` of `{declaration.name}` in its place."
    if optional:
        return f"{text}, in a tuple with that of {_listed(optional, 'or')} if it is given."
    return f"{text}."


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if words[1:] else words[0]


def _check_fits(g: object, result: Any) -> None:
    if getattr(g, "shape", None) != result.shape:
        raise ShapeError(f"the gradient must have the result's shape, {result.shape}.", "Pass the gradient first.")


def _from_result(declaration: Declaration, g: object, operands: Sequence[object], *options: object) -> object:
    assert declaration.backward is not None
    _check_fits(g, operands[0])
    return call(f"{declaration.name}_backward", declaration.backward, (g, *operands), *options)


def _pulled_back(declaration: Declaration, g: object, operands: Sequence[object], *options: object) -> object:
    """Return the gradient of each differentiated operand that was given, or of the only one."""
    wanted = [
        at
        for at, parameter in enumerate(declaration.operands)
        if parameter in declaration.differentiated and not (parameter.is_optional and operands[at] is None)
    ]

    @functools.wraps(declaration.apply)
    def pull(*arguments: Any) -> tuple[Value, ...]:
        *given, g = arguments
        for at in wanted:
            given[at] = g.graph.alias(given[at])
        result = declaration.apply(*given, *options)
        _check_fits(g, result)
        targets = [given[at] for at in wanted]
        found = gradients(result, astype(g, result.dtype), targets)
        return tuple(zeros(x.spec, g) if y is None else astype(y, x.dtype) for x, y in zip(targets, found, strict=True))

    results = call_many(f"{declaration.name}_backward", pull, [*operands, g])
    return results if results[1:] else results[0]


@_fused("betas", "eps", "weight_decay")
def adamw(
    p: Any,
    g: Any,
    mean: Any,
    square: Any,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """Update a parameter and its two moments in place, as `nk.optim.AdamW` does. `step` counts from 1.

    >>> p, mean, square = np.ones(2), np.zeros(2), np.zeros(2)
    >>> nk.kernels.adamw(p, np.array([5.0, -5.0]), mean, square, step=1, lr=0.1)
    >>> p.round(3)
    array([0.899, 1.099])
    """
    if not all(isinstance(x, Tensor) for x in (p, g, mean, square)):
        raise ArgumentTypeError("adamw needs four arrays: a parameter, its gradient and its two moments.")
    if len({x.shape for x in (p, g, mean, square)}) > 1:
        raise ShapeError(f"adamw: a parameter of shape {p.shape} has a gradient or a moment of another shape.")
    trace = current_trace()
    trace.graph.begin("adamw")
    trace.graph.tape.apply(optimizers.check_step, lr, step)
    value, gradient, *moments = map(trace.value, (p, g, mean, square))
    news = optimizers.updated(optimizers.AdamW(0, betas, eps, weight_decay), lr, step, value, gradient, moments)
    for old, new in zip((p, mean, square), news, strict=True):
        old[...] = Tensor._tracing(new)
