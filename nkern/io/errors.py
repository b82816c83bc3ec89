"""The errors of files, and their form as plain data for the other ranks."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any

from nkern.infer.errors import ArgumentError, Error, FormatError, OutOfMemoryError


class FileError(Error, OSError):
    """The system could not read or write a file. It has an `errno` and a `filename`."""

    kind = "file"


class _NotFoundError(FileError, FileNotFoundError):
    kind = "file_not_found"


class _PermissionError(FileError, PermissionError):
    pass


class _IsAFolderError(FileError, IsADirectoryError):
    pass


class _NotAFolderError(FileError, NotADirectoryError):
    pass


class TruncatedError(FormatError, EOFError):
    """A file ends too soon."""

    kind = "truncated"


class MissingNameError(ArgumentError, KeyError):
    """A file has nothing of this name."""

    kind = "name_not_found"


_BY_NUMBER: dict[int, type[FileError]] = {
    errno.ENOENT: _NotFoundError,
    errno.EACCES: _PermissionError,
    errno.EPERM: _PermissionError,
    errno.EISDIR: _IsAFolderError,
    errno.ENOTDIR: _NotAFolderError,
}


def file_error(number: int, path: str, cause: str = "", fix: str = "") -> FileError:
    """Return the error of an `errno`, which is also the built-in that Python raises for it."""
    error = _BY_NUMBER.get(number, FileError)(f"{path}: {cause or os.strerror(number)}.", fix)
    error.errno = number
    error.strerror = os.strerror(number)
    error.filename = path
    return error


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Make the errors of code that knows nothing of files say which file or entry they concern."""
    try:
        yield
    except Error as error:
        error.cause = f"{subject}: {error.cause}"
        raise


def as_ours(error: Exception, path: str) -> Error:
    """Return any failure in the work on `path` as an error of nkern's."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return file_error(error.errno or errno.EIO, path, error.strerror or str(error))
    if isinstance(error, MemoryError):
        return OutOfMemoryError(f"{path}: there is not enough memory.")
    return Error(f"{path}: {error!r}")


def packed(error: Error) -> list[object]:
    """Return an error as what JSON can hold."""
    details = {name: getattr(error, name) for name in ("errno", "strerror", "filename") if hasattr(error, name)}
    return [_label(type(error)), error.cause, error.fix, error.kind, details]


def unpacked(data: Sequence[Any]) -> Error:
    """Return a new exception from the result of `packed`."""
    label, cause, fix, kind, details = data
    error_class = next((each for each in _family(Error) if _label(each) == label), Error)
    error = error_class(cause, fix, kind)
    for name, value in details.items():
        setattr(error, name, value)
    return error


def _label(kind: type[Error]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type[Error]) -> Iterator[type[Error]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
