"""Puts an op's tensors in the memory that its memory types say.

A tensor of a "cuda" op that is kept on the host lies on the same ranks' "cpu". So a copy is a boxing, which the planner
makes once however many ops need it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.builder.op_types import OpType, functions
from nkern.infer.builder.values import JobValue
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError
from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.memory_types import DEVICE, HOST, MemoryTypes, infer_memory_types
from nkern.infer.primitives.calls import USERS_ROUTINES, Call


def memory_types(
    kind: OpType, config: OpConfig, operands: Sequence[object], outputs: Sequence[JobValue]
) -> MemoryTypes:
    """Return an op's memory types. A mirrored tensor counts once, and a list once for each item."""
    slots = [slot.rstrip("?") for slot in kind._slots(config)]
    slots += ["*"] * (len(operands) - len(slots))
    inputs = [(slot, _dtypes(x)) for slot, x in zip(slots, operands, strict=True) if isinstance(x, JobValue)]
    results = [("out", _dtypes(x)) for x in outputs]
    hosted = {name for name, _ in (*inputs, *results)}.intersection(kind.host_arguments)
    host_inputs, host_outputs = config.get("host_inputs", ()), config.get("host_outputs", ())
    return infer_memory_types(inputs, results, hosted, host_inputs=host_inputs, host_outputs=host_outputs)


def check_pins(config: OpConfig, types: MemoryTypes) -> None:
    """Refuse a position in `host_inputs` or `host_outputs` at which an op has no tensor."""
    for name, count in (("host_inputs", len(types.inputs)), ("host_outputs", len(types.outputs))):
        for at in config.get(name, ()):
            if not 0 <= at < count:
                fix = "Count from 0, and leave out the inputs that are arrays or numbers."
                raise ArgumentError(f"{name} has the position {at}, but there are {count} such tensors.", fix)


def _dtypes(x: JobValue) -> list[DType]:
    return [item.dtype for item in x.rows[0]]


def brought(kind: OpType, config: OpConfig, operands: Sequence[object]) -> list[object]:
    """Return the operands on the device of the kernel that will read them.

    An op whose inputs are all pinned runs on the host. Any other runs on the GPU, and takes its pinned inputs from
    the host's memory.
    """
    pinned = config.get("host_inputs", ())
    count = sum(len(x.rows[0]) for x in operands if isinstance(x, JobValue))
    is_on_host = "out" in kind.host_arguments or all(at in pinned for at in range(count))
    positions = itertools.count()

    def staged(x: JobValue) -> JobValue:
        is_pinned = [next(positions) in pinned for _ in x.rows[0]]
        return _staged(x, is_pinned, "cpu" if is_on_host else "cuda") if x.placement.device == "cuda" else x

    return [staged(x) if isinstance(x, JobValue) else x for x in operands]


def on_host(x: JobValue) -> JobValue:
    """Return a tensor on its ranks' "cpu"."""
    return _staged(x, [False] * len(x.rows[0]), "cpu")


def _staged(x: JobValue, is_pinned: Sequence[bool], device: str) -> JobValue:
    rows = tuple(
        tuple(_on(_on(item, "cpu") if pinned else item, device) for item, pinned in zip(row, is_pinned, strict=True))
        for row in x.rows
    )
    return JobValue(rows, x.is_list, x.mirrored_on and x.mirrored_on.on(device))


def settled(outputs: Sequence[JobValue], types: Sequence[str]) -> list[JobValue]:
    """Return a "cuda" op's outputs, each in its own memory. A list is on the host if any of its items is."""
    remaining = iter(types)
    found = []
    for x in outputs:
        is_pinned = HOST in [next(remaining) for _ in x.rows[0]]
        found.append(replace(_staged(x, [False] * len(x.rows[0]), "cpu" if is_pinned else "cuda"), is_pinned=is_pinned))
    return found


def _on(x: Value, device: str) -> Value:
    return x.graph.box(x, x.spec.moved(x.placement.on(device)))


def traced_memory_types(values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]) -> MemoryTypes:
    """Return the memory types of an op that is known only by its primitives."""
    given = set(inputs)
    on_host: set[Value] = set()
    if any(x.placement.device == "cuda" for x in (*inputs, *values)):
        on_host = {x for x in (*inputs, *outputs) if x.placement.device == "cpu"}
    for call in values:
        routine = call.op.routine if isinstance(call.op, Call) else ""
        kind = functions().type_named(routine) if routine in USERS_ROUTINES else None
        if kind is None:
            continue
        if "out" in kind.host_arguments:
            on_host.update(outputs)
        for name, x in zip(kind.inputs, call.inputs, strict=False):
            while x not in given and isinstance(x.op, Box):
                x = x.inputs[0]
            if name in kind.host_arguments:
                on_host.add(x)
    return MemoryTypes(*(tuple(HOST if x in on_host else DEVICE for x in side) for side in (inputs, outputs)))
