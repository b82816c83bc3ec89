"""Checks the caller's arrays that a call writes to: those given as `out=`, and arguments that it assigns into."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import ARRAY_TYPES, HOST, AnyArray, DeviceArray, is_cupy_array
from nkern.arrays.transfers import to_host
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError
from nkern.infer.ir.views import View
from nkern.infer.layout.spec import TensorSpec


class _OutError(ArgumentError, TypeError):
    """NumPy raises a ValueError for an `out` of the wrong shape, and a TypeError for one of the wrong type."""


def checked_outs(given: Sequence[object], specs: Sequence[TensorSpec] | None) -> list[AnyArray]:
    """Return our view of each array that is to hold a result, having refused any that cannot.

    With no `specs`, the function returns something other than arrays.
    """
    if specs is None or len(given) != len(specs):
        fix = "Pass an array for a function that returns one, and a tuple for one that returns several."
        raise ArgumentError(f"out has {len(given)} array(s), which is not what the function returns.", fix)
    outs = list(map(_checked_out, given, specs))
    for first, second in itertools.combinations(outs, 2):
        if overlaps(first, second, np.shares_memory):
            raise _OutError("two arrays of out overlap.", "Pass one of its own for each result.")
    return outs


def _checked_out(out: object, spec: TensorSpec) -> AnyArray:
    if not isinstance(out, np.ndarray):
        out = foreign.viewed(out)
    if isinstance(out, np.ndarray):
        out = np.asarray(out)
    elif is_cupy_array(out):
        out = DeviceArray.of(out)
    is_on_gpu = spec.placement.device != HOST
    if not isinstance(out, ARRAY_TYPES) or (type(out) is DeviceArray) != is_on_gpu:
        raise _OutError(f"out is not a {'CuPy' if is_on_gpu else 'NumPy'} array.", "Pass a writable array.")
    if not out.flags.writeable:
        raise _OutError("out is read-only.", "Pass a writable array.")
    if out.shape != spec.shape or out.dtype != spec.dtype:
        raise _OutError(
            f"out is {out.shape} {out.dtype}, but the result is {spec.shape} {spec.dtype}.",
            "Pass an array of the result's shape and dtype.",
        )
    if 0 in out.strides and out.size and repeats_elements(out):
        raise _OutError("out is a broadcast view, whose elements share memory.", "Pass an array of its own.")
    return out


def repeats_elements(array: AnyArray | View) -> bool:
    """Return whether it is broadcast along some axis."""
    return any(extent > 1 and not stride for extent, stride in zip(array.shape, array.strides, strict=True))


def check_assignable(array: AnyArray, leaves: Sequence[object]) -> None:
    """Refuse an argument that a function assigns into, if that would be lost or would change another argument."""
    if not array.flags.writeable:
        raise ArgumentError("the function assigns into a read-only or byte-swapped array.", "Pass a copy of it.")
    for other in leaves:
        if other is not array and overlaps(other, array, np.shares_memory):
            raise ArgumentError("the function assigns into an array that overlaps another.", "Pass a copy of one.")


def overlaps(x: object, array: AnyArray, test: Callable[[Array, Array], bool] = np.may_share_memory) -> bool:
    """Return whether anything shares memory with an array. The default test is quick, and may err towards True."""
    if isinstance(array, np.ndarray):
        return isinstance(x, np.ndarray) and test(x, array)
    return array.overlaps(x)


def is_same_memory(x: AnyArray, array: AnyArray) -> bool:
    """Return whether two row-major arrays cover the same bytes."""
    return x is array or (x.nbytes == array.nbytes and memory.any_address(x) == memory.any_address(array))


def write(array: AnyArray, values: AnyArray) -> None:
    """Copy an output to the caller's array, which may be on the host though the output is not."""
    if isinstance(array, np.ndarray) and isinstance(values, DeviceArray):
        values = to_host(values)
    array[...] = values
