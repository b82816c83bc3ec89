"""Writes tensors into one file, each rank its own part, and puts the file in place only once it is whole."""

import contextlib
import ctypes
import errno
import math
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nkern.arrays.checksums import checksum
from nkern.arrays.devices import device_of
from nkern.arrays.transfers import to_host
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, UnsupportedError
from nkern.infer.ir.views import row_major
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.io.errors import file_error
from nkern.io.file_group import Team
from nkern.io.per_rank import PerRank
from nkern.io.reading import as_bytes
from nkern.runtime import world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array

SAME_TENSORS = (
    "Every rank must save the same things. For one rank's value, pass nk.from_rank(value). To keep each rank's own, "
    "pass nk.per_rank(value) to nk.save."
)
SHARED_FOLDER = "Save to a folder that all the ranks share."

# A tensor that would be written in more and shorter runs than these is first moved into longer ones.
_MANY_RUNS, _SHORT_RUN = 256, 2**15
_RESERVED_FROM = 2**24


def savable(name: str, x: Any, team: Team) -> tuple[Tensor, str]:
    """Return a tensor that has values, and all that the ranks must agree on to write it together.

    An array stands for a tensor that the team's leader holds, so every rank's must have the same elements.
    """
    if isinstance(x, PerRank):
        raise ArgumentTypeError("only a checkpoint can hold a value for each rank.", "Use nk.save.")
    if not isinstance(x, Tensor):
        array = plain_array(x)
        spec = TensorSpec.create(array.shape, array.dtype, Placement(device_of(array), team.ranks[:1]), B)
        elements = checksum(array) if len(team.ranks) > 1 else 0
        fact = f"{name} is a {array.shape} {array.dtype} array on {device_of(array)} with the checksum {elements:016x}"
        return Tensor._holding(spec, array if team.is_leader else None), fact
    x._check_usable()
    if x.spec.mirrored:
        raise UnsupportedError("a mirrored tensor has another value on each rank, so it is not one array.")
    return x, f"{name} {x.spec}, cut at {x.spec.cuts}"


def reduced(x: Tensor) -> Tensor:
    """Return a tensor with no reduction pending."""
    return x.to(sbp=x.spec.resolved().sbp) if x.spec.pending else x


def shard_bytes(x: Tensor) -> Array:
    """Return this rank's shard as row-major bytes on the host."""
    shard = x._shard
    return as_bytes(shard if isinstance(shard, np.ndarray) and shard.flags.c_contiguous else to_host(shard))


def put(descriptor: int, offset: int, data: Array | bytes) -> None:
    """Write all of some bytes."""
    rest = memoryview(data) if isinstance(data, bytes) else data.data
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Give a file descriptor. Closing it can raise, as some file systems report a failed write only then."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def destination(path: str) -> str:
    """Return the absolute name that a save replaces. A link itself is replaced, as others may share what it leads to.

    As for any system call, a path that ends in a slash means the folder behind the link.
    """
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name) if os.path.islink(path) else os.path.realpath(path)


def hidden_beside(path: str, suffix: str) -> str:
    """Return the name under which `path` is written until it is whole."""
    folder, name = os.path.split(path)
    # A name has at most 255 bytes.
    return os.path.join(folder, f".{os.fsdecode(os.fsencode(name)[:200])}{suffix}.partial")


def write_file(team: Team, header: bytes, tensors: Sequence[Tensor]) -> None:
    """Write a header and then each tensor in row-major order, as the file at the team's path."""
    team.compare(tensors)
    offsets = np.cumsum([len(header), *(x.size * x.dtype.itemsize for x in tensors)]).tolist()
    moves = [(offset, x, _better_sbp(x.spec)) for offset, x in zip(offsets, tensors, strict=False)]
    target = partial = ""
    try:
        with team.step() as step:
            if team.is_leader:
                target = destination(team.path)
                step.mine = partial = hidden_beside(target, f".{os.urandom(6).hex()}")
                _begin(team.path, partial, header, offsets[-1])
        partial = step.everyones[0]
        with team.step():
            _write(team, partial, [(offset, x) for offset, x, sbp in moves if sbp is None])
        for offset, x, sbp in moves:
            if sbp is not None:
                moved = x.to(sbp=sbp)
                with team.step():
                    _write(team, partial, [(offset, moved)])
                del moved
        with team.step():
            if team.is_leader:
                os.replace(partial, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _begin(path: str, partial: str, header: bytes, size: int) -> None:
    """Make the new file. A rename would succeed in cases that writing to `path` does not, so refuse those."""
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if path.endswith(os.sep) or (mode is not None and stat.S_ISDIR(mode)):
        raise file_error(errno.EISDIR, path)
    if mode is not None and not stat.S_ISREG(mode):
        raise file_error(errno.ESPIPE, path, "it is not a regular file")
    if mode is not None and os.path.islink(path):
        # The file behind it is left alone, so it may be read-only.
        mode |= stat.S_IWUSR
    elif mode is not None and not os.access(path, os.W_OK):
        raise file_error(errno.EACCES, path)
    with opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        if mode is not None:
            # Some file systems have no modes.
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(mode))
        put(descriptor, 0, header)
        os.ftruncate(descriptor, size)
        if size >= _RESERVED_FROM:
            _reserve(descriptor, size)


def _reserve(descriptor: int, size: int) -> None:
    """Writing is quicker once the blocks are there, and if they cannot be had it will say why.

    `os.posix_fallocate` would write to every block where the file system cannot reserve them.
    """
    if fallocate := getattr(ctypes.CDLL(None), "fallocate", None):
        fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _better_sbp(spec: TensorSpec) -> tuple[SBP, ...] | None:
    """Return the SBP to which a tensor must first be moved, if any. It is the same on every rank."""
    split = max((axis for axis, cuts in enumerate(spec.cuts) if len(cuts) > 2), default=0)
    if split and spec.size:
        run = math.prod(spec.shape[split:]) * spec.dtype.itemsize // (len(spec.cuts[split]) - 1)
        # The first axis that is long enough to share out.
        axis = next((axis for axis in range(split) if spec.shape[axis] >= spec.placement.size), None)
        if axis is not None and math.prod(spec.shape[:split]) > _MANY_RUNS and run < _SHORT_RUN:
            return (S(axis),) * spec.placement.ndim
    return spec.resolved().sbp if spec.pending else None


def _write(team: Team, partial: str, tensors: Sequence[tuple[int, Tensor]]) -> None:
    if not (own := [(offset, x) for offset, x in tensors if _is_first_holder(x.spec)]):
        return
    try:
        with opened(partial, os.O_WRONLY) as descriptor:
            for offset, x in own:
                _write_shard(descriptor, offset, x)
    except FileNotFoundError:
        cause = f"the file that rank {team.ranks[0]} has begun is not to be found"
        raise file_error(errno.ENOENT, team.path, cause, SHARED_FOLDER) from None


def _is_first_holder(spec: TensorSpec) -> bool:
    position = spec.placement.coordinates(world.rank())
    return position is not None and not any(at and entry is B for at, entry in zip(position, spec.sbp, strict=True))


def _write_shard(descriptor: int, offset: int, x: Tensor) -> None:
    shard, strides = x.spec.shard(world.rank()), row_major(x.shape, x.dtype)
    if shard is None or 0 in shard.shape:
        return
    # From the last axis that is not whole, the elements lie end to end in the file.
    lead = max((axis for axis in range(x.ndim) if shard.shape[axis] != x.shape[axis]), default=0)
    offset += sum(start * stride for start, stride in zip(shard.offsets, strides, strict=True))
    runs = shard_bytes(x).reshape(math.prod(shard.shape[:lead]), -1)
    for index, run in zip(np.ndindex(*shard.shape[:lead]), runs, strict=True):
        put(descriptor, offset + sum(at * stride for at, stride in zip(index, strides, strict=False)), run)
