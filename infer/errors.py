"""The error family, and the way an error finds the user's line."""

import builtins
import contextvars
import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import ParamSpec, TypeVar

import numpy as np

from nkern.infer.tracebacks import is_own, trim

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Error(Exception):
    """The base of every nkern error. Each subclass is also the built-in that a NumPy user would catch.

    Attributes:
        kind: a word for the cause that a program can test, such as "shape_mismatch".
        op: the public call that failed, if one did.
        line: the user's ``file:line``, if it is known.
    """

    kind = "check_failed"
    op: str | None = None
    line: str | None = None

    def __init__(self, cause: str, fix: str = "", kind: str = "") -> None:
        super().__init__(cause)
        if kind:
            self.kind = kind
        self.cause = cause
        self.fix = fix
        self._operands: Sequence[str] = ()

    def locate(self, op: str, operands: Sequence[str] = ()) -> None:
        """Name the call, its operands and the user's line, unless an inner call already has. Trim the traceback."""
        trim(self)
        if self.op is None:
            self.op, self._operands, self.line = op, operands, user_line()

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.cause}" if self.op else self.cause]
        lines += [f"  operand {index}: {text}" for index, text in enumerate(self._operands)]
        if self.line:
            lines.append(f"  at {self.line}")
        if self.fix:
            lines.append(self.fix)
        return "\n".join(lines)


class ArgumentError(Error, ValueError):
    """An argument has a value that the call cannot use."""

    kind = "bad_argument"


class ShapeError(ArgumentError):
    """Shapes do not fit the op or each other."""

    kind = "shape_mismatch"


class AxisError(ArgumentError, np.exceptions.AxisError):
    """An axis does not exist."""

    kind = "bad_axis"


class PlacementError(ArgumentError):
    """A placement or an SBP (split, broadcast, partial sum) is malformed, or does not fit the tensor or the job."""

    kind = "bad_placement"


class BoxingError(PlacementError):
    """An op needs boxing, which moves data between ranks to change a layout, and `disable_boxing` forbids it."""

    kind = "boxing_disabled"


class JobError(ArgumentError):
    """A job cannot be built or run as asked. Each cause has a `kind` of its own."""


class FormatError(ArgumentError):
    """Stored text is damaged, or is of another format."""

    kind = "bad_format"


class ArgumentTypeError(Error, TypeError):
    """An argument has a type that the call cannot use."""

    kind = "bad_argument_type"


class DTypeError(ArgumentTypeError):
    """A dtype is unknown, or does not fit the op."""

    kind = "bad_dtype"


class TracingError(ArgumentTypeError):
    """A traced function needs a value that exists only at run time."""

    kind = "tracing"


class IndexingError(Error, IndexError):
    """An index is out of range or malformed."""

    kind = "bad_index"


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or its decomposition did not converge."""

    kind = "linear_algebra"


class RangeError(Error, OverflowError):
    """A number does not fit its dtype."""

    kind = "out_of_range"


class UnsupportedError(Error, NotImplementedError):
    """The request is meaningful, but nkern does not offer it."""

    kind = "unsupported"


class SpentError(Error, RuntimeError):
    """A tensor was used after it was donated."""

    kind = "spent"


class SetupError(Error, RuntimeError):
    """The launcher, the MPI library or a setting is wrong."""

    kind = "setup"


class OutOfMemoryError(Error, builtins.MemoryError):
    """A buffer could not be allocated."""

    kind = "out_of_memory"


class UnknownSymbolError(Error, KeyError):
    """No living symbol has this id."""

    kind = "symbol_not_found"


class RetraceWarning(UserWarning):
    """A `jit` function is traced at nearly every call, which costs far more than running it."""


class GatherWarning(UserWarning):
    """An op has to gather a large operand, so its memory does not fall with the number of ranks."""


def located(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make the errors of a public function name it and the user's line."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Error as error:
            error.locate(function.__name__)
            raise

    return wrapper


def trimmed(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Take nkern's frames out of the errors of a public function. One that has to be quick calls `trim` itself."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Error as error:
            trim(error)
            raise

    return wrapper


# On the thread that runs launched jobs, the line of the launch in progress.
launched_at = contextvars.ContextVar("launched_at", default="")


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the innermost caller outside nkern."""
    level = 1
    caller: FrameType | None = sys._getframe()
    while caller is not None and is_own(caller):
        level, caller = level + 1, caller.f_back
    warnings.warn(message, category, level)


def user_line() -> str:
    """Return ``file:line`` of the innermost caller outside nkern."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("nkern.") and module not in ("nkern", "contextlib"):
            if module == "concurrent.futures.thread" and launched_at.get():
                return launched_at.get()
            return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"
