"""Rewrites a row program on complex numbers as one on their parts, so that no target needs a complex type."""

from dataclasses import replace
from typing import TypeVar

from nkern.infer import dtypes
from nkern.infer.ir.views import View
from nkern.infer.passes.steps import Draft, Kernel, Step

_Step = TypeVar("_Step", bound=Step)


def in_parts(step: _Step) -> _Step:
    """Return the step with two lines, and two views, for each complex one."""
    if not isinstance(step, Kernel) or not any(dtypes.is_complex(line.dtype) for line in step.program):
        return step
    draft = Draft(step.views[: 2 * (step.kind == "matmul")])
    parts: list[list[int]] = []
    for line in step.program:
        arguments, dtype = [parts[index] for index in line.arguments], dtypes.part(line.dtype)
        view, halves = step.view_of(line), range(1 + (dtype != line.dtype))
        if line.op in ("real", "imag", "complex"):
            parts.append([x[line.op == "imag"] for x in arguments])
            continue
        if line.op == "cast" and len(arguments[0]) < len(halves):
            arguments = [[*arguments[0], draft.emit("load", dtype, [], View.constant(0, dtype, step.views[-1].shape))]]
        # A real argument, such as a condition or a position, serves both parts.
        parts.append(
            [draft.emit(line.op, dtype, [x[at % len(x)] for x in arguments], view and _part(view, at)) for at in halves]
        )
    writes = sum(x.op == "store" for x in draft.program)
    return replace(step, views=tuple(draft.views), program=tuple(draft.program), writes=writes)


def _part(view: View, at: int) -> View:
    dtype, data = dtypes.part(view.dtype), view.buffer.data
    if data is not None and dtype != view.dtype:
        return View.constant((data.imag if at else data.real).item(), dtype, view.shape, view.buffer.device)
    return replace(view, dtype=dtype, offset=view.offset + at * dtype.itemsize)
