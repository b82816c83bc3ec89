"""The keywords that collectives take, and the checks of their arguments."""

import numbers
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from nkern.arrays import foreign
from nkern.arrays.devices import AnyArray, DeviceArray, is_cupy_array
from nkern.comm.handle import Handle
from nkern.comm.matching.keys import Key
from nkern.comm.operations import Operation
from nkern.comm.transports.selection import HINTS, Algorithm
from nkern.infer.arguments import as_ints
from nkern.infer.dtypes import Array

MAX_RINGS = 64


class Timing(TypedDict, total=False):
    """The keywords that every collective takes.

    Attributes:
        instance: with `frame` and `iteration`, names the collective. By default it is the group's next number.
        timeout: the seconds to wait for the other members.
        wait_for: handles, or instances of this group with the same frame and iteration, that must end first.
    """

    instance: Key | None
    frame: int
    iteration: int
    timeout: float | None
    wait_for: Sequence[Key | Handle[object]] | Key | Handle[object] | None


class Receiving(Timing, total=False):
    """The keywords of `recv`.

    Attributes:
        out: the array to write the result to. It may be, or overlap, the array that is passed.
    """

    out: Array | None


class Options(Receiving, total=False):
    """The keywords of a collective that moves data among all the members.

    Attributes:
        hint: the algorithm, the same on every member.
    """

    hint: str


class RingOptions(Options, total=False):
    """The keywords of `all_reduce`.

    Attributes:
        subdiv_offsets: share the work among rings that start at these members. A negative one runs backwards.
    """

    subdiv_offsets: Sequence[int] | None


def as_timeout(timeout: object) -> float | None:
    """Return positive seconds, or None for the default."""
    if timeout is None:
        return None
    if not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}.")
    return float(timeout)


def as_algorithm(size: int, hint: str = "auto", subdiv_offsets: Sequence[int] | None = None) -> Algorithm:
    """Return the algorithm that `hint=` and `subdiv_offsets=` ask for."""
    if hint not in HINTS:
        raise ValueError(f"hint is one of {', '.join(HINTS)}, not {hint!r}.")
    if subdiv_offsets is None:
        return Algorithm(hint)
    offsets = as_ints(subdiv_offsets, "each of subdiv_offsets")
    if len(offsets) > MAX_RINGS or any(not -size <= offset < size for offset in offsets):
        raise ValueError(f"subdiv_offsets holds up to {MAX_RINGS} numbers from {-size} to {size - 1}, not {offsets}.")
    # With "nccl", TensorFlow's programs pass the offsets of the ring that it falls back on.
    if hint not in ("auto", "ring", "nccl"):
        raise ValueError(f'subdiv_offsets is for hint="ring", not {hint!r}.')
    return Algorithm("ring", offsets)


def as_source(x: object) -> AnyArray:
    """Return an array, without a copy if `x` already is one."""
    if hasattr(x, "sbp"):
        raise TypeError("collectives take arrays, not tensors. Pass x.local(), or use x.to().")
    x = _viewed(x)
    if isinstance(x, DeviceArray):
        return x
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise TypeError("a masked array would lose its mask. Pass x.filled(value).")
    try:
        return np.asarray(x)
    except RuntimeError as error:
        raise TypeError(f"a {type(x).__name__} could not be made an array: {error}") from error


def as_out(out: object) -> object:
    """Return our view of the array that a collective is about to write to, if it is given one."""
    if out is None:
        return None
    view = _viewed(out)
    foreign.mark_written(out)
    return view


def _viewed(x: object) -> object:
    """Return a CuPy array or a foreign one as our own view of it, and anything else as it is."""
    x = foreign.viewed(x)
    return DeviceArray.of(x) if is_cupy_array(x) else x


def check_out(out: object, operation: Operation) -> AnyArray:
    """Return an `out` that can hold the result, as far as that is known, or else refuse it."""
    shape, dtype = operation.shape, operation.dtype
    if not operation.gives_result:
        raise TypeError("it has no option 'out'.")
    if not isinstance(out, np.ndarray | DeviceArray):
        found = type(out).__name__
    elif not out.flags.writeable:
        found = "a read-only one"
    elif out.dtype != dtype or shape not in (None, out.shape):
        found = f"{out.dtype} and shape {out.shape}"
    else:
        return out
    wanted = f"{dtype}" if shape is None else f"{dtype} and shape {shape}"
    raise ValueError(f"out must be a writable array of {wanted}, not {found}.")
