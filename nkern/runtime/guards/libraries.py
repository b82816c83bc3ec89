"""Tells the user's code, which is followed instruction by instruction, from libraries, whose calls are taken whole."""

import dataclasses
import functools
import io
import os
import sys
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

# These parts of the standard library only pass the user's data around, so they are followed as the user's code is.
_FOLLOWED = {"_collections_abc", "argparse", "collections", "configparser", "contextlib", "copy", "dataclasses"}
_FOLLOWED |= {"functools", "os"}
_NUMERICAL = {"nkern", "numpy", "scipy", "sklearn", "pandas", "torch", "jax", "cupy", "numba", "llvmlite", "ml_dtypes"}
_NUMERICAL |= {"optree", "mpi4py", "sympy", "mpmath", "matplotlib", "lazy_loader"}
_LOGGERS = {"logging", "warnings", "_py_warnings", "pprint", "traceback", "tqdm", "rich", "loguru", "structlog"}
_LOGGERS |= {"absl", "wandb", "mlflow", "tensorboard", "tensorboardX"}
_LOGGING = {"debug", "info", "warning", "warn", "error", "exception", "critical", "log", "print", "pprint", "pp"}
_LOGGING |= {"write", "writelines", "add_scalar", "log_metric", "log_metrics", "set_postfix", "set_description"}
# Nothing that these run, even of the user's code, is part of the traced function.
_APART = {"logging", "warnings", "importlib", "_frozen_importlib", "_frozen_importlib_external", "weakref"}
_APART |= {"bdb", "pdb", "_pytest", "pluggy", "coverage", "debugpy", "pydevd", "_pydevd_bundle", "IPython", "ipykernel"}
_STANDARD_FOLDER = os.path.dirname(os.__file__)

_read_positions: "weakref.WeakKeyDictionary[Any, Sequence[int]]" = weakref.WeakKeyDictionary()


def passes_on(wrapper: object, *, reads: Sequence[int] = ()) -> None:
    """Declare that a wrapper of the user's function looks into no arguments but those at some positions."""
    if all(at >= 0 for at in reads):
        _read_positions[wrapper] = reads


def arguments_read(function: object, arguments: Sequence[object]) -> Sequence[Any]:
    """Return those of its arguments that a function of nkern may look into."""
    if not isinstance(function, types.FunctionType) or function not in _read_positions:
        return arguments
    return [x for at, x in enumerate(arguments) if at in _read_positions[function]]


def is_followed(namespace: Mapping[str, Any]) -> bool:
    """Return whether the code that has these globals is the user's."""
    return _library(namespace.get("__name__")) is None


def is_standard(namespace: Mapping[str, Any]) -> bool:
    """Return whether followed code is the standard library's, whose functions and globals never change."""
    return str(namespace.get("__name__")).partition(".")[0] in _FOLLOWED


def is_apart(namespace: Mapping[str, Any]) -> bool:
    """Return whether the code that has these globals logs, imports or debugs."""
    return _library(namespace.get("__name__")) in _APART


def library_of(x: object) -> str | None:
    """Return the library that a function, class or module belongs to, or None if it is the user's."""
    if isinstance(x, types.FunctionType):
        return _library(x.__globals__.get("__name__"))
    if isinstance(x, types.ModuleType):
        return _library(x.__name__)
    if isinstance(x, type):
        # Before Python 3.12, `make_dataclass` puts its classes in `types`.
        return None if x.__module__ == "types" and dataclasses.is_dataclass(x) else _library(x.__module__)
    is_function = isinstance(x, types.BuiltinFunctionType) or type(x).__name__ == "cython_function_or_method"
    module = getattr(x, "__module__", None) if is_function else type(x).__module__
    return _library(module) or str(module).partition(".")[0]


def is_users(x: object) -> bool:
    """Return whether a class or module is the user's own, and so may be changed."""
    name = x.__name__ if isinstance(x, types.ModuleType) else x.__module__
    return library_of(x) is None and not is_standard({"__name__": name})


def is_logger(x: object) -> bool:
    """Return whether `x` is a function whose arguments end in a log, and nowhere else."""
    if isinstance(x, types.MethodType):
        x = x.__func__
    if isinstance(x, types.FunctionType):
        return x.__name__ in _LOGGING and library_of(x) in _LOGGERS
    if isinstance(x, types.BuiltinFunctionType | types.MethodDescriptorType):
        # What is written to memory may be read back.
        owner = x.__objclass__ if isinstance(x, types.MethodDescriptorType) else type(x.__self__)
        if owner in (io.StringIO, io.BytesIO):
            return False
        return x is print or x.__name__ in ("warn", "write", "writelines")
    return False


@functools.cache
def _library(module: str | None) -> str | None:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        # A module of the user's may have the name of a standard one.
        file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
        is_standard = package in sys.modules and file.startswith(_STANDARD_FOLDER)
        return package if is_standard and package not in _FOLLOWED else None
    if package.startswith("_cython_"):
        return "cython"
    return package if package in _NUMERICAL | _LOGGERS | _APART else None
