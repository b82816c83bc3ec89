"""Puts an op's tensors in the memory that its memory types say.

A tensor of a "cuda" op that is kept on the host lies on the same ranks' "cpu". So a copy is a boxing, which the planner
makes once however many ops need it.
"""

from collections.abc import Sequence
from typing import Any

from nkern.infer.builder.catalogue import OpType
from nkern.infer.builder.entries import JobTensor
from nkern.infer.errors import UnsupportedError
from nkern.infer.functions.arithmetic import moved
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.memory_types import HOST, MemoryTypes, infer_memory_types


def memory_types(kind: OpType, config: OpConfig, operands: Sequence[Any], outputs: Sequence[JobTensor]) -> MemoryTypes:
    """Return an op's memory types. A mirrored tensor counts once, and a list once for each item."""
    slots = [slot.rstrip("?") for slot in kind.inputs] * (len(operands) if kind.inputs == ("*",) else 1)
    sides = (zip(slots, operands, strict=True), (("out", x) for x in outputs))
    inputs, results = (
        [(name, [x.dtype] * (len(x.items) if x.is_list else 1)) for name, x in side if isinstance(x, JobTensor)]
        for side in sides
    )
    pinned = {name: config.get(name, ()) for name in ("host_inputs", "host_outputs")}
    return infer_memory_types(inputs, results, kind.host_arguments, **pinned)


def brought(operands: Sequence[Any], types: Sequence[str]) -> list[Any]:
    """Return the operands in the memory of the kernel that will read them."""
    return [_in(x, types) if isinstance(x, JobTensor) and x.placement.device == "cuda" else x for x in operands]


def settled(output: JobTensor, types: Sequence[str], is_cuda: bool) -> JobTensor:
    """Return an op's output in its own memory."""
    return _in(output, types) if is_cuda else output


def _in(x: JobTensor, types: Sequence[str]) -> JobTensor:
    if len(set(types)) > 1:
        raise UnsupportedError(
            "an op reads all its inputs from one memory, and writes to one.", "Pin them all, or none."
        )
    device = "cpu" if HOST in types else "cuda"
    if x._values[0].placement.device == device:
        found = JobTensor(x._job, x.name, x._contents, x._mirrored_on)
    else:
        found = x._mapped(x.name, lambda value: moved(value, value.placement.on(device), None))
    found._mirrored_on, found._is_pinned = x._mirrored_on and x._mirrored_on.on(device), device == "cpu"
    return found
