"""Makes this package's public functions. Each has the signature and the meaning of NumPy's function of its name."""

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from nkern.api.public import from_declaration
from nkern.infer import overrides
from nkern.infer.errors import DTypeError, Error, UnsupportedError
from nkern.infer.functions.registry import Declaration
from nkern.numpy import _fallback, _small
from nkern.numpy._fallback import Function
from nkern.numpy._operands import has_data, is_long_list, with_tensors
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.tensor import Tensor


def native(function: Function, is_pure: bool = False) -> Function:
    """Declare a function of tensors. NumPy makes the calls that have no data, and those that it declines.

    It declines by returning `NotImplemented`, or by raising for a dtype.
    """
    name, theirs = _counterpart(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Tensor:
            if not has_data([*args, *kwargs.values()]) or (args and is_long_list(args[0])):
                return _fallback.call(name, theirs, args, kwargs)
            args = tuple(map(with_tensors, args))
        if is_pure and (result := _small.evaluate(name, theirs, args, kwargs)) is not NotImplemented:
            return result
        return _called(function, name, theirs, args, kwargs)

    return _described(wrapper, function, theirs)


def pure(function: Function) -> Function:
    """Declare one, as `native` does, whose small eager calls NumPy makes. `runtime.direct` has no rule for it."""
    return native(function, is_pure=True)


def unconditional(function: Function) -> Function:
    """Declare one, as `native` does, that also makes the calls which have no data, as `zeros` must."""
    name, theirs = _counterpart(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _called(function, name, theirs, args, kwargs)

    return _described(wrapper, function, theirs)


def _called(function: Function, name: str, theirs: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return our function's result, or NumPy's if ours declines."""
    try:
        result = function(*args, **kwargs)
    except Error as error:
        return recovered(error, name, theirs, args, kwargs)
    except TypeError:
        if not _has_unknown_option(function, theirs, kwargs):
            raise
        result = NotImplemented
    return _fallback.call(name, theirs, args, kwargs) if result is NotImplemented else result


def composite(body: Function) -> Function:
    """Declare a function of values, as `pure` does one of tensors."""
    function = planned(body)
    function.__module__ = body.__module__
    return pure(function)


def planned(body: Function) -> Function:
    """Return a function of values as one of tensors, whose call is one plan. Annotations mark its operands."""
    return from_declaration(Declaration(body.__name__.strip("_"), "numpy", body))


def recovered(error: Error, name: str, theirs: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Raise the error of a call, unless NumPy can make that call, as it can the maximum of complex numbers."""
    has_no_values = overrides.find(args, kwargs) or (is_tracing() and has_data([*args, *kwargs.values()]))
    if isinstance(error, DTypeError | UnsupportedError) and not has_no_values:
        try:
            return _fallback.call(name, theirs, args, kwargs)
        except (TypeError, ValueError, IndexError):
            pass
    error.locate(name.rpartition(".")[2])
    raise error from None


def _has_unknown_option(function: Function, theirs: Function, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call has an option of the installed NumPy that ours lacks, as an older or newer one may."""
    unknown = kwargs.keys() - inspect.signature(function).parameters.keys()
    try:
        return bool(unknown) and unknown <= inspect.signature(theirs).parameters.keys()
    except ValueError:
        return False


def _counterpart(function: Function) -> tuple[str, Function]:
    """Private modules hold the names of the package itself."""
    module = function.__module__.removeprefix("nkern.").partition("._")[0]
    return f"{module}.{function.__name__}", getattr(importlib.import_module(module), function.__name__)


def _described(wrapper: Function, function: Function, theirs: Function) -> Function:
    functools.update_wrapper(wrapper, function, updated=())
    wrapper.__doc__ = theirs.__doc__
    # Pickle finds a function by its module and name.
    wrapper.__module__ = function.__module__.partition("._")[0]
    vars(wrapper)["theirs"] = theirs
    return wrapper
