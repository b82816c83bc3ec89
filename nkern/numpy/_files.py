"""NumPy's files. Each rank reads for itself. After a write, every rank that made the call has the file or the error.

The readers of text are NumPy's own, through the fallback.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nkern.api.creation import asarray
from nkern.comm.attendance import all_attend
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, TracingError, located, warn
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.paths import local_path
from nkern.io.file_group import FileGroup
from nkern.io.npy import save_npy
from nkern.numpy import _fallback
from nkern.numpy._layouts import default_sbp
from nkern.numpy._operands import is_supported
from nkern.runtime import fingerprints, world
from nkern.runtime.dispatch import is_tracing, stacked
from nkern.runtime.tensor import Tensor

_PATHS = (str, bytes, os.PathLike)
_NO_PICKLE = "nkern never pickles. Store arrays of numbers or text, or call NumPy itself."


@located
def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """Write an array as a .npy file. An array of objects is refused, whatever `allow_pickle` is.

    >>> import nkern.numpy as np
    >>> np.save("counts", np.arange(3))
    >>> np.load("counts.npy").tolist()
    [0, 1, 2]
    """
    arr = _savable(arr)

    def in_parts() -> None:
        path = os.fsdecode(file)
        save_npy(path if path.endswith(".npy") else f"{path}.npy", arr)

    is_split = isinstance(arr, Tensor) and arr.spec.is_split and isinstance(file, _PATHS)
    written_once("save", file, functools.partial(np.save, allow_pickle=False), [arr], in_parts if is_split else None)


@located
def savez(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Write several arrays as a .npz file."""
    _save_archive(np.savez, file, args, kwds)


@located
def savez_compressed(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Write several arrays as a compressed .npz file."""
    _save_archive(np.savez_compressed, file, args, kwds)


def _save_archive(theirs: Callable[..., None], file: Any, args: Sequence[object], named: Mapping[str, object]) -> None:
    def write(file: Any, *arrays: object) -> None:
        theirs(file, *arrays[: len(args)], **dict(zip(named, arrays[len(args) :], strict=True)))

    written_once(theirs.__name__, file, write, [_savable(x) for x in (*args, *named.values())])


@located
def savetxt(
    fname: Any,
    X: Any,
    fmt: Any = "%.18e",
    delimiter: str = " ",
    newline: str = "\n",
    header: str = "",
    footer: str = "",
    comments: str = "# ",
    encoding: str | None = None,
) -> None:
    """Write a vector or a matrix as text."""

    def write(file: Any, array: Any) -> None:
        np.savetxt(file, array, fmt, delimiter, newline, header, footer, comments, encoding)

    written_once("savetxt", fname, write, [stacked(X)])


def _savable(x: object) -> Any:
    x = stacked(x)
    if not isinstance(x, Tensor) and np.asanyarray(x).dtype.hasobject:
        raise ArgumentError("an array of Python's objects can only be stored by pickle.", _NO_PICKLE)
    return x


def written_once(
    name: str,
    file: Any,
    write: Callable[..., object],
    arrays: Sequence[object],
    in_parts: Callable[[], None] | None = None,
) -> None:
    """Have one rank call `write(file, *arrays)`, with NumPy's arrays for tensors, while the others wait.

    Ranks that name different paths, such as temporary ones, each get their file. If they name one, they call
    `in_parts` instead, where there is one. A rank that holds all the arrays may also make the call alone.
    """
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    group = FileGroup(name, [x.placement for x in tensors])
    if not group.is_member:
        group.outcome()
        return
    is_path = isinstance(file, _PATHS)
    file = local_path(file) if is_path else file
    may_be_alone = len(group.ranks) == world.world_size() and all(map(_is_at_hand, tensors))
    if may_be_alone and not all_attend(group.ranks):
        _write(write, file, arrays)
        return
    for x in tensors:
        x._check_usable()
    split = [x for x in tensors if not _is_held_by(x, group.ranks)]
    whole = [x for x in arrays if not any(x is each for each in split)]
    with group.working_on("the file"):
        group.path = file if is_path else "the open file"
        with group.step("Pass the same arrays on every rank.") as step:
            step.facts = [repr(x.spec) for x in split]
            step.own = [_destination(file), _digests(whole) if len(group.ranks) > 1 else []]
        writers = _writers(name, step.by_rank)
        if in_parts is not None and len(writers) == 1:
            in_parts()
            return
        group.compare(split)
        moved = {id(x): x.to(Placement("cpu", writers), B) for x in split}
        with group.step():
            if world.rank() in writers:
                _write(write, file, [moved.get(id(x), x) for x in arrays])


def _is_at_hand(x: Tensor) -> bool:
    """Return whether every rank can read all of a tensor alone."""
    is_stale = x._is_out_of_date and not x._base.spec.is_broadcast
    return not is_stale and _is_held_by(x, range(world.world_size()))


def _is_held_by(x: Tensor, ranks: Sequence[int]) -> bool:
    return x.spec.is_broadcast and x.placement.size == len(ranks)


def _write(write: Callable[..., object], file: Any, arrays: Sequence[object]) -> None:
    with _as_our_errors():
        write(file, *(_elements(x) if isinstance(x, Tensor) else x for x in arrays))
        if hasattr(file, "flush"):
            file.flush()


def _elements(x: Tensor) -> Any:
    return x.numpy() if x._is_on_gpu or x.spec.storage_dtype != x.dtype else x.local()


def _destination(file: Any) -> str:
    """Return a text that is the same on the ranks for which one write will do."""
    if isinstance(file, str):
        return os.path.abspath(file)
    if _has_own_position(file):
        return f"the file object of rank {world.rank()}"
    return f"the open file {getattr(file, 'name', '')}"


def _writers(name: str, by_rank: Mapping[int, Any]) -> list[int]:
    """Return the first rank that has each destination. Warn if another there has other values, as of a timing."""
    firsts: dict[str, int] = {}
    for rank, (destination, _) in sorted(by_rank.items()):
        firsts.setdefault(destination, rank)
    destination, digests = by_rank[world.rank()]
    first = firsts[destination]
    if digests != by_rank[first][1]:
        cause = f"{name}: the arrays differ between ranks {first} and {world.rank()}, and rank {first}'s are written."
        warn(f"{cause} To keep each rank's, give each a path of its own.", RuntimeWarning)
    return list(firsts.values())


def _has_own_position(file: Any) -> bool:
    """Ranks that have each opened one file write the same bytes to the same places, unless they append."""
    is_seekable = hasattr(file, "seekable") and file.seekable()
    is_standard = str(getattr(file, "name", "")) in ("<stdout>", "<stderr>")
    return is_seekable and not is_standard and "a" not in str(getattr(file, "mode", ""))


def _digests(arrays: Sequence[Any]) -> list[str]:
    """A tensor that has a fault raises here, and so on every rank."""
    return [_digest(np.asarray(_elements(x) if isinstance(x, Tensor) else x)) for x in arrays]


def _digest(array: Any) -> str:
    word = fingerprints.array_word(np.frombuffer(array.tobytes(), np.uint8)) if not array.dtype.hasobject else ()
    return f"{array.shape} {array.dtype} {word}"


@contextlib.contextmanager
def _as_our_errors() -> Iterator[None]:
    """Only nkern's errors reach the other ranks with their types."""
    try:
        yield
    except (Error, OSError):
        raise
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None


@located
def load(
    file: Any,
    mmap_mode: Any = None,
    allow_pickle: bool = False,
    fix_imports: bool = True,
    encoding: Any = "ASCII",
    *,
    max_header_size: int = 10000,
) -> Any:
    """Return the array of a .npy file, or the archive of a .npz file. A pickle is refused, whatever `allow_pickle` is.

    Of a file that is large enough to be split, each rank reads its own part. With an `mmap_mode` that writes to the
    file, the result is NumPy's memory map.
    """
    if is_tracing():
        raise TracingError("a file cannot be read while a function is traced.", "Call it outside jit.")
    read = functools.partial(np.load, file, fix_imports=fix_imports, encoding=encoding, max_header_size=max_header_size)
    with _without_pickle():
        if mmap_mode not in (None, "r", "c"):
            return read(mmap_mode)
        found = _mapped(read) if isinstance(file, _PATHS) and default_sbp() is not None else None
        found = read(mmap_mode) if found is None else found
    if isinstance(found, np.lib.npyio.NpzFile):
        return NpzFile(found)
    loaded = _as_ours(found)
    return _fallback.read_only(loaded) if mmap_mode == "r" and isinstance(loaded, Tensor) else loaded


def _mapped(read: Callable[[Any], Any]) -> Any:
    """Return a file of numbers as a memory map, or None. A plain read then gives it, or says what is wrong with it."""
    try:
        found = read("r")
    except (OSError, ValueError):
        return None
    return found if not isinstance(found, np.ndarray) or _is_of_numbers(found) else None


@contextlib.contextmanager
def _without_pickle() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise ArgumentError("this is a pickle, holds one, or is not one of NumPy's files.", _NO_PICKLE) from None


def _is_of_numbers(array: Any) -> bool:
    return isinstance(array, np.ndarray) and is_supported(array.dtype.newbyteorder("="))


def _as_ours(array: Any) -> Any:
    return asarray(np.asarray(array), sbp=default_sbp()) if _is_of_numbers(array) else array


class NpzFile(Mapping[str, Any]):
    """The arrays of a .npz file, each read when it is asked for.

    Attributes:
        files: their names.
        f: gives them as attributes.
    """

    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self.files: list[str] = archive.files

    @property
    def f(self) -> Any:
        return _Attributes(self)

    def __getitem__(self, key: str) -> Any:
        with _without_pickle():
            return _as_ours(self._archive[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __contains__(self, key: object) -> bool:
        return key in self._archive

    def close(self) -> None:
        """Close the file."""
        self._archive.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._archive)


class _Attributes:
    def __init__(self, archive: NpzFile) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        if name not in self._archive:
            raise AttributeError(f"the archive has no array {name!r}")
        return self._archive[name]
