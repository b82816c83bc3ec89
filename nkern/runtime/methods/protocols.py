"""Sends NumPy's ufuncs and functions, when they are called on tensors, to nkern's of the same name."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer import dtypes, overrides
from nkern.infer.dtypes import Array
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    GatherWarning,
    ShapeError,
    UnsupportedError,
    user_line,
    warn,
)
from nkern.infer.primitives import elementwise
from nkern.runtime.dispatch import call
from nkern.runtime.equality import exact_key
from nkern.runtime.methods import numpy_views
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.trees import flatten

_Function = Callable[..., Any]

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
# NumPy's default. nkern's is the standard's, which grows with the matrix.
_PINV_CUTOFF = 1e-15
_ACCUMULATING = {
    *("sum", "prod", "mean", "var", "std", "trace", "einsum"),
    *("nansum", "nanprod", "nanmean", "nanvar", "nanstd"),
    *("cumsum", "cumprod", "cumulative_sum", "cumulative_prod"),
}
# These read nothing but a shape or a dtype, which a stand-in can give.
_ABOUT = (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj)


def ufunc(function: np.ufunc, method: str, operands: Sequence[object], options: dict[str, Any]) -> Any:
    """Return a ufunc's result as a tensor, which has also been assigned to any `out`."""
    name = function.__name__
    outs = options.pop("out", ())
    out = next((x for x in outs if x is not None), None)
    if method == "at" or (out is not None and (function.nout > 1 or not isinstance(out, Tensor))):
        called = f"numpy.{name}.at" if method == "at" else f"numpy.{name}"
        raise ArgumentTypeError(
            f"{called} at {user_line()} cannot work in place, since it has a tensor.",
            "Use its result, as in a = a + x; or take an array from the tensor with x.numpy().",
        )
    if out is None:
        return _applied(function, method, operands, options)
    if method in ("__call__", "outer"):
        return _assigned_elementwise(function, method, operands, options, out)
    options = _with_dtype_of(out, operands, options) if function in (np.add, np.multiply) else options
    return _assigned(name, out, _applied(function, method, operands, options))


def _applied(function: np.ufunc, method: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    ours = _of_ufunc(function, method)
    options = {"axis": 0, **options} if method in _FOLDS else options
    # NumPy has already checked how many operands a ufunc has.
    if ours is None or (options and not _fits(ours, operands, options)):
        return _gathered(f"numpy.{function.__name__}", getattr(function, method), operands, options)
    if method == "__call__" and function.nin == 1 and getattr(operands[0], "dtype", dtypes.float64).kind in "biu":
        # The standard and NumPy differ on what a few functions make of integers.
        taken, given = function.resolve_dtypes((operands[0].dtype, None))
        return ours(operands[0].astype(taken, copy=False), **options).astype(given, copy=False)
    return ours(*operands, **options)


def _assigned_elementwise(
    function: np.ufunc, method: str, operands: Sequence[object], options: dict[str, Any], out: Tensor
) -> Tensor:
    """Where the option `where` is false, `out` keeps its values."""
    mask = options.pop("where", True)
    casting = options.get("casting", "same_kind")
    if mask is not True:
        mask = mask if isinstance(mask, Tensor | np.ndarray) else np.asarray(mask, bool)
        if mask.dtype != dtypes.bool_:
            raise ArgumentTypeError(f"where= of numpy.{function.__name__} is {mask.dtype}.", "Pass bools.")
        if method == "__call__":
            # What is left out must raise no error, and put no NaN in a gradient.
            operands = [
                _selected(mask, x, np.ones((), x.dtype)) if isinstance(x, Tensor | np.ndarray) else x for x in operands
            ]
    result = _applied(function, method, operands, options)
    _check_cast(function.__name__, result, out, casting)
    out[...] = result if mask is True else _selected(mask, result.astype(out.dtype), out)
    return out


def _selected(mask: object, chosen: object, other: object) -> Tensor:
    return call("where", elementwise.where, (mask, chosen, other))


def _of_ufunc(function: np.ufunc, method: str) -> _Function | None:
    name = function.__name__
    space = importlib.import_module("nkern")
    if getattr(np, name, None) is not function:
        return None
    if method == "__call__":
        return _divmod if name == "divmod" else getattr(space, _UFUNCS.get(name, name), None)
    if method == "outer":
        pairwise = _of_ufunc(function, "__call__")
        return None if pairwise is None else functools.partial(_outer, pairwise)
    return getattr(space, _FOLDS.get(method, {}).get(name, ""), None)


def _outer(pairwise: Callable[..., object], a: Any, b: Any) -> object:
    return pairwise(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)


def _divmod(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    return np.floor_divide(a, b), np.remainder(a, b)


def function(theirs: _Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Return the result of one of NumPy's functions: nkern's if it has the function and the options."""
    if theirs in _ABOUT:
        return theirs(*_replaced(args, lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape)), **kwargs)
    if theirs in numpy_views.FUNCTIONS:
        result = numpy_views.FUNCTIONS[theirs](*args, **kwargs)
        if result is not NotImplemented:
            return result
    name = f"{theirs.__module__}.{theirs.__name__}"
    ours = _of_function(theirs)
    given, options = _as_ours(theirs, args, kwargs)
    out = options.pop("out", None)
    if theirs is np.linalg.pinv and not options.keys() & {"rcond", "rtol"}:
        options["rcond"] = _PINV_CUTOFF
    if isinstance(out, Tensor) and theirs.__name__ in _ACCUMULATING:
        options = _with_dtype_of(out, given, options)
    if ours is not None and isinstance(out, Tensor | None) and _fits(ours, given, options):
        return ours(*given, **options) if out is None else _assigned(name, out, ours(*given, **options))
    if not isinstance(out, Tensor):
        return _gathered(name, theirs, args, kwargs)
    # NumPy writes to a copy, and may keep some of what is there.
    copy = _whole(name, out)
    signature = _signature(theirs)
    names = dict(enumerate(signature.parameters if signature else ()))
    args = [copy if x is out and names.get(at) == "out" else x for at, x in enumerate(args)]
    _gathered(name, theirs, args, {**kwargs, "out": copy} if "out" in kwargs else kwargs)
    return _assigned(name, out, copy)


def _with_dtype_of(out: Tensor, operands: Sequence[object], options: dict[str, Any]) -> dict[str, Any]:
    """NumPy accumulates in the dtype of `out`, if that is the wider."""
    given = [x.dtype for x in operands if hasattr(x, "dtype")]
    dtype = dtypes.promote(*given) if given else out.dtype
    is_wider = dtype != out.dtype and np.can_cast(dtype, out.dtype)
    return {**options, "dtype": out.dtype} if is_wider and options.get("dtype") is None else options


@functools.cache
def _of_function(theirs: _Function) -> _Function | None:
    if theirs.__module__ not in _SPACES or theirs.__name__ in _UNLIKE:
        return None
    space = importlib.import_module(_SPACES[theirs.__module__])
    if theirs is np.where:
        return lambda x, *choices: space.where(x, *choices) if choices else space.nonzero(x)
    return getattr(space, theirs.__name__) if theirs.__name__ in space.__all__ else None


@functools.lru_cache(maxsize=1024)
def _signature(function: _Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def _as_ours(
    theirs: _Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[Any], dict[str, Any]]:
    """Pass what NumPy requires by position and the rest by name, leaving out whatever only repeats a default."""
    signature = _signature(theirs)
    if signature is None:
        return list(args), dict(kwargs)
    given: list[object] = []
    options: dict[str, object] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            given += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
            given.append(value)
        elif not (type(value) is type(parameter.default) and exact_key(value) == exact_key(parameter.default)):
            options[_RENAMED.get(name, name)] = value
    return given, options


def _fits(ours: _Function, args: Sequence[object], options: Mapping[str, object]) -> bool:
    if not options and len(args) < 2:
        return True
    signature = _signature(inspect.unwrap(ours))
    if signature is None:
        return not options
    try:
        signature.bind(*args, **options)
    except TypeError:
        return False
    return True


def _assigned(name: str, out: Tensor, result: Tensor | Array) -> Tensor:
    if result.shape != out.shape:
        raise ShapeError(f"the result of {name} has shape {result.shape}, but out has {out.shape}.")
    _check_cast(name, result, out, "same_kind")
    out[...] = result
    return out


def _check_cast(name: str, result: Tensor | Array, out: Tensor, casting: Any) -> None:
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise ArgumentTypeError(f"the {result.dtype} result of {name} does not fit out, which is {out.dtype}.")


def _replaced(tree: object, change: Callable[[Tensor], Any]) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves])


def _gathered(name: str, theirs: _Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Leave a call to NumPy. Its arrays are read-only, since a write to one would never reach the tensor."""
    if overrides.find(args, kwargs):
        raise _untraceable(name)
    found = []

    def read_only(x: Tensor) -> Array:
        array = _whole(name, x)
        found.append(array)
        array.flags.writeable = False
        return array

    args, kwargs = _replaced((args, dict(kwargs)), read_only)
    # NumPy also looks inside containers that are no trees, and would come straight back here.
    try:
        return (theirs if found else getattr(theirs, "_implementation", theirs))(*args, **kwargs)
    except ValueError as error:
        if not found or "read-only" not in str(error):
            raise
        cause = f"{name} at {user_line()} cannot write to a tensor, and gets a read-only copy."
        raise ArgumentError(cause, "Assign by an index or a mask, as in x[indices] = values.") from None


def _untraceable(name: str) -> UnsupportedError:
    cause = f"{name} at {user_line()} cannot be traced, since nkern lacks it or one of these options."
    return UnsupportedError(cause, "Write it with nk's functions, or make it an op with nk.op.")


def _whole(name: str, x: Tensor) -> Array:
    if x._value is not None:
        raise _untraceable(name)
    if not x.spec.is_broadcast:
        warn(
            f"nkern lacks {name} or one of these options, so each rank gathers the whole tensor for NumPy. "
            "Write it with nk's functions or nk.op, or gather it yourself with x.numpy().",
            GatherWarning,
        )
    return x.numpy()
