"""Whether each input and output of an op is in the host's memory or the device's. The rules are TensorFlow's."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.errors import ArgumentError, ArgumentTypeError

HOST, DEVICE = "host", "device"

# No device holds these. With no kernel to ask, int32 is taken for a shape, and kept on the host too.
_ALWAYS_HOST = ("string", "resource")

# Each argument's name, and its dtype or, for a list, one for each of its tensors.
Arguments = Sequence[tuple[str, Any]]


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
    sides = [[(name, _name(x)) for name, given in side for x in _listed(given)] for side in (inputs, outputs)]
    if host_arguments is None or is_call:
        return MemoryTypes(
            *(tuple(HOST if x in (*_ALWAYS_HOST, "int32") else DEVICE for _, x in side) for side in sides)
        )
    if isinstance(host_arguments, str):
        raise ArgumentTypeError("host_arguments is one name.", "Pass a list of them.")
    left = set(host_arguments) - {name for name, _ in inputs}
    if unknown := left - {name for name, _ in outputs}:
        names = [name for name, _ in (*inputs, *outputs)]
        raise ArgumentError(
            f"the host argument {min(unknown)!r} is not the op's.", f"Its arguments are {names}.", "argument_not_found"
        )
    return MemoryTypes(
        *(
            tuple(
                HOST if name in named or x in _ALWAYS_HOST or at in list(pinned) else DEVICE
                for at, (name, x) in enumerate(side)
            )
            for side, named, pinned in zip(sides, (host_arguments, left), (host_inputs, host_outputs), strict=True)
        )
    )


def _listed(dtypes: Any) -> Sequence[Any]:
    return dtypes if isinstance(dtypes, list | tuple) else [dtypes]


def _name(dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    return "string" if np.dtype(dtype).kind in "SUT" else np.dtype(dtype).name
