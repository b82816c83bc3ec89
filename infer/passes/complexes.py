"""Rewrites a row program on complex numbers as one on their parts, so that no back end needs a complex type."""

from dataclasses import replace
from typing import TypeVar

from nkern.infer import dtypes
from nkern.infer.ir.row_programs import LOAD, STORE
from nkern.infer.ir.scalar import cast
from nkern.infer.ir.steps import FusedKernel, Step
from nkern.infer.ir.views import View
from nkern.infer.primitives.elementwise import imag, joined, real

_Step = TypeVar("_Step", bound=Step)


def in_parts(step: _Step) -> _Step:
    """Return the step with two lines, and two views, for each complex one."""
    if not isinstance(step, FusedKernel) or not any(map(dtypes.is_complex, {line.dtype for line in step.program})):
        return step
    draft = step.draft()
    # The one or two new lines that stand for each old one.
    parts: list[list[int]] = []
    for line in step.program:
        arguments = [parts[index] for index in line.arguments]
        if line.op in (real, joined):
            parts.append([x[0] for x in arguments])
            continue
        if line.op is imag:
            parts.append([arguments[0][1]])
            continue
        dtype = dtypes.part(line.dtype)
        count = 2 if dtypes.is_complex(line.dtype) else 1
        if line.op is cast and len(arguments[0]) < count:
            zero = draft.emit(LOAD, dtype, [], View.constant(0, dtype, step.views[-1].shape))
            arguments = [[*arguments[0], zero]]
        view = step.view_of(line)
        halves = []
        for half in range(count):
            # A real argument, such as a condition or a position, serves both parts.
            own = [x[half % len(x)] for x in arguments]
            halves.append(draft.emit(line.op, dtype, own, view and _part(view, half)))
        parts.append(halves)
    writes = sum(line.op is STORE for line in draft.program)
    return replace(step, views=tuple(draft.views), program=tuple(draft.program), writes=writes)


def _part(view: View, half: int) -> View:
    dtype = dtypes.part(view.dtype)
    data = view.buffer.data
    if data is not None and dtype != view.dtype:
        return View.constant((data.imag if half else data.real).item(), dtype, view.shape, view.buffer.device)
    return replace(view, dtype=dtype, offset=view.offset + half * dtype.itemsize)
