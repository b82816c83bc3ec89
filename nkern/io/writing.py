"""Writes tensors into one file, each rank its own part, and puts the file in place only once it is whole."""

import contextlib
import errno
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from nkern.arrays.checksums import checksum
from nkern.arrays.devices import device_of
from nkern.arrays.transfers import to_host
from nkern.comm.transports.patterns import bytes_of
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, UnsupportedError
from nkern.infer.ir.views import row_major
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.io import files
from nkern.io.errors import about, file_error
from nkern.io.file_group import FileGroup
from nkern.io.per_rank import PerRank
from nkern.io.reading import offset_of
from nkern.runtime import world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array

SAME_TENSORS = (
    "Every rank must save the same things. For one rank's value, pass nk.from_rank(value). To keep each rank's own, "
    "pass nk.per_rank(value) to nk.save."
)
SHARED_FOLDER = "Save to a folder that all the ranks share."

# A tensor that would be written in more and shorter runs than these is first moved into longer ones.
_MANY_RUNS = 256
_SHORT_RUN = 2**15


def savable(name: str, x: object, group: FileGroup) -> tuple[Tensor, str]:
    """Return a tensor that has values, and all that the ranks must agree on to write it together.

    An array stands for a tensor that the group's leader holds, so every rank's must have the same elements.
    """
    if isinstance(x, PerRank):
        raise ArgumentTypeError("only a checkpoint can hold a value for each rank.", "Use nk.save.")
    if not isinstance(x, Tensor):
        array = plain_array(x)
        spec = TensorSpec.create(array.shape, array.dtype, Placement(device_of(array), group.ranks[:1]), B)
        elements = checksum(array) if len(group.ranks) > 1 else 0
        fact = f"{name} is a {array.shape} {array.dtype} array on {device_of(array)} with the checksum {elements:016x}"
        return Tensor._holding(spec, array if group.is_leader else None), fact
    x._check_usable()
    if x.spec.mirrored:
        raise UnsupportedError("a mirrored tensor has another value on each rank, so it is not one array.")
    return x, f"{name} {x.spec}, cut at {x.spec.cuts}"


def all_savable(arrays: Mapping[str, object], group: FileGroup, facts: list[str]) -> dict[str, Tensor]:
    """Return `savable` tensors by name, and add what the ranks must agree on to `facts`."""
    tensors = {}
    for name, x in arrays.items():
        with about(repr(name)):
            tensors[name], fact = savable(name, x, group)
        facts.append(fact)
    return tensors


def reduced(x: Tensor) -> Tensor:
    """Return a tensor with no reduction pending."""
    return x.to(sbp=x.spec.resolved().sbp) if x.spec.pending else x


def shard_bytes(x: Tensor) -> Array:
    """Return this rank's shard as row-major bytes on the host."""
    shard = x._shard
    return bytes_of(shard if isinstance(shard, np.ndarray) and shard.flags.c_contiguous else to_host(shard))


def write_file(group: FileGroup, header: bytes, tensors: Sequence[Tensor]) -> None:
    """Write a header and then each tensor in row-major order, as the file at the group's path."""
    group.compare(tensors)
    offsets = np.cumsum([len(header), *(x.size * x.dtype.itemsize for x in tensors)]).tolist()
    layouts = [(offset, x, _better_sbp(x.spec)) for offset, x in zip(offsets, tensors, strict=False)]
    with contextlib.ExitStack() as cleanup:
        with group.step() as step:
            if group.is_leader:
                target = files.destination(group.path)
                step.own = files.hidden_beside(target, f".{os.urandom(6).hex()}")
                cleanup.enter_context(files.removed_on_failure(step.own))
                files.create_partial(group.path, step.own, header, offsets[-1])
        partial = step.by_rank[group.leader]
        if not group.is_leader:
            cleanup.enter_context(files.removed_on_failure(partial))
        with group.step():
            _write(group, partial, [(offset, x) for offset, x, sbp in layouts if sbp is None])
        # The rest are moved one at a time, so that a rank never holds more than one extra shard.
        for offset, x, sbp in layouts:
            if sbp is not None:
                moved = x.to(sbp=sbp)
                with group.step():
                    _write(group, partial, [(offset, moved)])
                del moved
        with group.step():
            if group.is_leader:
                os.replace(partial, target)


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


def _write(group: FileGroup, partial: str, tensors: Sequence[tuple[int, Tensor]]) -> None:
    own = [(offset, x) for offset, x in tensors if _is_first_holder(x.spec)]
    if not own:
        return
    try:
        with files.opened(partial, os.O_WRONLY) as descriptor:
            for offset, x in own:
                _write_shard(descriptor, offset, x)
    except FileNotFoundError:
        cause = f"the file that rank {group.leader} has begun is not to be found"
        raise file_error(errno.ENOENT, group.path, cause, SHARED_FOLDER) from None


def _is_first_holder(spec: TensorSpec) -> bool:
    position = spec.placement.coordinates(world.rank())
    return position is not None and all(at == 0 for at, entry in zip(position, spec.sbp, strict=True) if entry is B)


def _write_shard(descriptor: int, offset: int, x: Tensor) -> None:
    shard = x.spec.shard(world.rank())
    if shard is None or 0 in shard.shape:
        return
    strides = row_major(x.shape, x.dtype)
    # From the last axis that is not whole, the elements lie end to end in the file.
    lead = max((axis for axis in range(x.ndim) if shard.shape[axis] != x.shape[axis]), default=0)
    offset += offset_of(shard.offsets, strides)
    runs = shard_bytes(x).reshape(math.prod(shard.shape[:lead]), -1)
    for index, run in zip(np.ndindex(*shard.shape[:lead]), runs, strict=True):
        files.write_at(descriptor, offset + offset_of(index, strides), run)
