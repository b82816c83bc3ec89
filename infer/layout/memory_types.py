"""Whether each input and output of an op is in the host's memory or the device's. The rules are TensorFlow's."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError

HOST, DEVICE = "host", "device"

# No device holds these. With no kernel to ask, int32 is taken for a shape, and kept on the host too.
_ALWAYS_HOST = ("string", "resource")

# Each argument's name, and its dtype or, for a list, one for each of its tensors.
Arguments = Sequence[tuple[str, DTypeLike | Sequence[DTypeLike]]]


class MemoryTypes(NamedTuple):
    """ "host" or "device" for each tensor of an op, with lists laid out flat."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def infer_memory_types(
    inputs: Arguments,
    outputs: Arguments,
    host_arguments: Collection[str] | None = (),
    *,
    is_call: bool = False,
    host_inputs: Collection[int] = (),
    host_outputs: Collection[int] = (),
) -> MemoryTypes:
    """Return where an op's tensors are.

    Args:
        host_arguments: the names that its kernel declares to be on the host, or None if it has no kernel. A name is
            an input's if it can be, and otherwise an output's.
        is_call: whether it calls a function. Then, as with no kernel, only the dtypes count.
        host_inputs, host_outputs: more tensors to keep on the host, by position. What is no position is ignored.
    """
    if host_arguments is None or is_call:
        by_dtype = (*_ALWAYS_HOST, "int32")
        return MemoryTypes(_types(inputs, (), (), by_dtype), _types(outputs, (), (), by_dtype))
    if isinstance(host_arguments, str):
        raise ArgumentTypeError("host_arguments is one name.", "Pass a list of them.")
    output_names = set(host_arguments) - {name for name, _ in inputs}
    unknown = output_names - {name for name, _ in outputs}
    if unknown:
        fix = f"Its arguments are {[name for name, _ in (*inputs, *outputs)]}."
        raise ArgumentError(f"the host argument {min(unknown)!r} is not the op's.", fix, "argument_not_found")
    input_types = _types(inputs, host_arguments, list(host_inputs), _ALWAYS_HOST)
    return MemoryTypes(input_types, _types(outputs, output_names, list(host_outputs), _ALWAYS_HOST))


def _types(
    arguments: Arguments, names: Collection[str], positions: Collection[int], dtypes: Collection[str]
) -> tuple[str, ...]:
    """Return where each tensor is: on the host if it has one of these names, positions or dtypes."""
    found: list[str] = []
    for name, given in arguments:
        for dtype in [given] if isinstance(given, str) or not isinstance(given, Sequence) else given:
            is_on_host = name in names or len(found) in positions or _name(dtype) in dtypes
            found.append(HOST if is_on_host else DEVICE)
    return tuple(found)


@functools.lru_cache(maxsize=64)
def _name(dtype: DTypeLike) -> str:
    if isinstance(dtype, str):
        return dtype
    return "string" if np.dtype(dtype).kind in "SUT" else np.dtype(dtype).name
