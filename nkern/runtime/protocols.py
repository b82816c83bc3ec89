"""Sends NumPy's ufuncs and functions, when they are called on tensors, to nkern's of the same name."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer.errors import ArgumentTypeError, GatherWarning, UnsupportedError, user_line, warn
from nkern.runtime.signatures import flattener
from nkern.runtime.tensor import Tensor

_SPACES = {"numpy": "nkern", "numpy.linalg": "nkern.linalg", "numpy.fft": "nkern.fft"}
# nkern's function of this name does something else.
_UNLIKE = ("save",)
_UFUNCS = {"fabs": "abs", "rint": "round", "radians": "deg2rad", "degrees": "rad2deg"}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_FOLDS = {
    "reduce": _REDUCTIONS | {"logical_and": "all", "logical_or": "any"},
    "accumulate": {"add": "cumsum", "multiply": "cumprod"},
}
# NumPy's optional parameters that nkern names otherwise.
_RENAMED = {"a_min": "min", "a_max": "max"}
# These read nothing but a shape or a dtype, which a stand-in can give.
_ABOUT = (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj)


def ufunc(function: np.ufunc, method: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """Return a ufunc's result as a tensor, which has also been assigned to any `out`."""
    name, (out, *_) = function.__name__, options.pop("out", (None,))
    if method == "at" or (out is not None and (function.nout > 1 or not isinstance(out, Tensor))):
        raise ArgumentTypeError(
            f"numpy.{name}{'.at' * (method == 'at')} at {user_line()} cannot work in place, since it has a tensor.",
            "Use its result, as in a = a + x; or take an array from the tensor with x.numpy().",
        )
    ours = _of_ufunc(function, method)
    if method in _FOLDS:
        options = {"axis": 0, **options}
    if ours is None or not _fits(ours, operands, options):
        result = _gathered(f"numpy.{name}", getattr(function, method), operands, options)
    else:
        result = ours(*operands, **options)
        if method == "__call__" and function.nin == 1 and getattr(operands[0], "dtype", np.dtype(float)).kind in "biu":
            # The standard and NumPy differ on what a few functions make of integers.
            result = result.astype(function.resolve_dtypes((operands[0].dtype, None))[1], copy=False)
    return result if out is None else _assigned(name, out, result)


def _of_ufunc(function: np.ufunc, method: str) -> Callable[..., Any] | None:
    name, space = function.__name__, importlib.import_module("nkern")
    if getattr(np, name, None) is not function:
        return None
    if method == "__call__":
        return divmod if name == "divmod" else getattr(space, _UFUNCS.get(name, name), None)
    if method == "outer" and (pairwise := _of_ufunc(function, "__call__")):
        return lambda a, b: pairwise(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)
    return getattr(space, _FOLDS.get(method, {}).get(name, ""), None)


def function(theirs: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result of one of NumPy's functions: nkern's if it has the function and the options."""
    if theirs in _ABOUT:
        return theirs(*_replaced(args, lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape)), **kwargs)
    name, ours = f"{theirs.__module__}.{theirs.__name__}", _of_function(theirs)
    given, options = _as_ours(theirs, args, kwargs)
    out = options.pop("out", None)
    if ours is None or not isinstance(out, Tensor | None) or not _fits(ours, given, options):
        return _gathered(name, theirs, args, kwargs)
    return ours(*given, **options) if out is None else _assigned(name, out, ours(*given, **options))


@functools.cache
def _of_function(theirs: Any) -> Callable[..., Any] | None:
    if theirs.__module__ not in _SPACES or theirs.__name__ in _UNLIKE:
        return None
    space = importlib.import_module(_SPACES[theirs.__module__])
    if theirs is np.where:
        return lambda x, *choices: space.where(x, *choices) if choices else space.nonzero(x)
    return getattr(space, theirs.__name__) if theirs.__name__ in space.__all__ else None


@functools.lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def _as_ours(theirs: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Pass what NumPy requires by position and the rest by name, leaving out whatever only repeats a default."""
    if (signature := _signature(theirs)) is None:
        return list(args), dict(kwargs)
    given, options = list[Any](), dict[str, Any]()
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            given += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
            given.append(value)
        elif not (type(value) is type(parameter.default) and value == parameter.default):
            options[_RENAMED.get(name, name)] = value
    return given, options


def _fits(ours: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if not options or (signature := _signature(inspect.unwrap(ours))) is None:
        return not options
    try:
        signature.bind(*args, **options)
    except TypeError:
        return False
    return True


def _assigned(name: str, out: Tensor, result: Any) -> Tensor:
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise ArgumentTypeError(f"the {result.dtype} result of {name} does not fit out, which is {out.dtype}.")
    out[...] = result
    return out


def _replaced(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    leaves, structure = flattener()(tree)
    return structure.unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves])


def _gathered(name: str, theirs: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Leave a call to NumPy. Its arrays are read-only, since a write to one would never reach the tensor."""
    found = []

    def whole(x: Tensor) -> Any:
        if x._value is not None:
            raise UnsupportedError(
                f"{name} at {user_line()} cannot be traced, since nkern lacks it or one of these options.",
                "Write it with nk's functions, or make it an op with nk.op.",
            )
        if not x.spec.is_broadcast:
            warn(
                f"nkern lacks {name} or one of these options, so each rank gathers the whole tensor for NumPy. "
                "Write it with nk's functions or nk.op, or gather it yourself with x.numpy().",
                GatherWarning,
            )
        found.append(array := x.numpy())
        array.flags.writeable = False
        return array

    args, kwargs = _replaced((args, dict(kwargs)), whole)
    # NumPy also looks inside containers that are no trees, and would come straight back here.
    return (theirs if found else getattr(theirs, "_implementation", theirs))(*args, **kwargs)
