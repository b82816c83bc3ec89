"""Makes one pass over memory of two row kernels that visit the same large array in step.

Fusion joins a node with its one reader. This joins what it cannot: a stored result with the sum that reads it, and two
updates or two sums that read one operand. It runs once buffers are shared, so it sees every overwrite.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard, TypeVar

from nkern.infer.ir.row_programs import GATHER, LOAD, STORE
from nkern.infer.ir.scalar import check
from nkern.infer.ir.steps import FusedKernel, MatmulStep, RowStep, Step
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.passes import fusion

# A kernel moves past at most so many steps, and grows to so many lines.
_REACH = 8
_LINES = 96
# The most columns of a matmul that reduces its rows, which one thread must then make whole.
NARROW = 64

_Kernel = TypeVar("_Kernel", bound=FusedKernel)


def merge_passes(steps: Sequence[Step]) -> list[Step]:
    """Return the steps, with some pairs of kernels made one."""
    done: list[Step] = []
    uses = Counter([buffer for step in steps for buffer in {view.buffer for view in step.views}])
    for step in steps:
        last = done[-1] if done else None
        if isinstance(last, MatmulStep) and isinstance(step, RowStep) and _can_be_epilogue(last, step):
            # Nothing is stored that only the reduction reads.
            result = last.views[-1]
            is_own = result.buffer.kind is BufferKind.TEMPORARY and uses[result.buffer] == 2
            done[-1] = _joined(last, step, result if is_own and result not in step.results else None)
        elif not (_is_candidate(step) and _merge_into(done, step)):
            done.append(step)
    return done


def _can_be_epilogue(matmul: MatmulStep, step: RowStep) -> bool:
    """Return whether a narrow matmul can reduce each of its rows at once."""
    result = matmul.views[-1]
    *_, rows, columns = result.shape
    if not 1 < columns <= NARROW < rows or step.device != "cpu" or result.size < fusion.LARGE:
        return False
    if result not in step.views or not step.reduces or matmul.reduces:
        return False
    if any(a != b for a, b in _conflicts(matmul, step)):
        return False
    # An epilogue has no memory in which to keep expensive values from one pass to the next.
    if any(line.op is GATHER or line.op.is_expensive for line in matmul.program + step.program):
        return False
    return not any(x.buffer is y.buffer for x in matmul.views[:2] for y in step.results)


def _is_candidate(step: Step) -> TypeGuard[RowStep]:
    if not isinstance(step, RowStep) or step.views[-1].size < fusion.LARGE or step.device != "cpu":
        return False
    return {check, GATHER}.isdisjoint([line.op for line in step.program]) and not any(x.shifts for x in step.views)


def _merge_into(done: list[Step], step: RowStep) -> bool:
    """Merge a kernel with the latest of the recent steps that allows it, and return whether any did."""
    for at in reversed(range(max(len(done) - _REACH, 0), len(done))):
        earlier = done[at]
        merged = _merged(earlier, done[at + 1 :], step) if _is_candidate(earlier) else None
        if merged:
            done[at:] = merged
            return True
    return False


def _merged(first: RowStep, between: list[Step], second: RowStep) -> list[Step] | None:
    if len(first.program) + len(second.program) > _LINES:
        return None
    is_same_shape = first.views[-1].shape == second.views[-1].shape
    if first.reduces and not (second.reduces and is_same_shape and not _conflicts(first, second)):
        return None
    if len(second.views[-1].shape) == 1 and not second.reduces:
        second = _unmerged(second, first.views[-1].shape[1:])
    first = _unmerged(first, second.views[-1].shape[1:])
    # The first may be one patch of what the second reads. The second's other rows then come after the other patches.
    start = _first_row(first, second)
    if start is None:
        return None
    stop = start + first.views[-1].shape[0]
    middle = _rows(second, start, stop)
    others = [_rows(second, low, high) for low, high in [(0, start), (stop, second.views[-1].shape[0])] if low < high]
    if any(a != b for a, b in _conflicts(first, middle)):
        return None
    if not any(_conflicts(first, step) for step in between):
        return [*between, _joined(first, middle), *others]
    if not any(_conflicts(step, middle) for step in between):
        return [_joined(first, middle), *between, *others]
    return None


def _unmerged(kernel: RowStep, tail: tuple[int, ...]) -> RowStep:
    """Return a kernel over one axis as one whose rows have this shape, if they can."""
    shape = kernel.views[-1].shape
    if not tail or len(shape) != 1 or shape[0] % math.prod(tail):
        return kernel
    new = (shape[0] // math.prod(tail), *tail)
    steps = [math.prod(new[axis + 1 :]) for axis in range(len(new))]
    views = (x.strided(new, tuple(x.strides[0] * step for step in steps)) for x in kernel.views)
    return replace(kernel, views=tuple(views))


def _first_row(first: RowStep, second: RowStep) -> int | None:
    """Return the row of the second kernel at which it is in step with the first on some large array."""
    count, *tail = first.views[-1].shape
    rows, *other_tail = second.views[-1].shape
    if tail != other_tail or 8 * count < 7 * rows or (count != rows and not tail):
        return None
    for a in reversed(first.views):
        for b in second.views:
            if a.buffer is b.buffer and a.strides == b.strides and _is_swept(a):
                start, rest = divmod(a.offset - b.offset, a.strides[0])
                if not rest and 0 <= start <= rows - count:
                    return start
    return None


def _is_swept(view: View) -> bool:
    """Return whether a kernel visits each element of a view once, and goes through its memory in runs."""
    return view.buffer.kind is not BufferKind.COUNTER and all(view.strides) and view.dtype.itemsize in view.strides[-2:]


def _rows(kernel: RowStep, start: int, stop: int) -> RowStep:
    if (start, stop) == (0, kernel.views[-1].shape[0]):
        return kernel
    shape = (stop - start, *kernel.views[-1].shape[1:])
    views = (replace(x, shape=shape, offset=x.offset + start * x.strides[0]) for x in kernel.views)
    return replace(kernel, views=tuple(views), shape=None)


def _conflicts(first: Step, second: Step) -> list[tuple[View, View]]:
    """Return the views of two steps that may share bytes which one of them writes."""
    pairs = [(a, b) for a in first.results for b in second.views if a.buffer is b.buffer]
    pairs += [(a, b) for b in second.results for a in first.views if a.buffer is b.buffer]
    if pairs and _stays_in_its_views(first) and _stays_in_its_views(second):
        return [(a, b) for a, b in pairs if a.may_overlap(b)]
    return pairs


def _stays_in_its_views(step: Step) -> bool:
    return isinstance(step, RowStep) and all(line.op is not GATHER for line in step.program)


def _joined(first: _Kernel, second: RowStep, dead: View | None = None) -> _Kernel:
    """The second takes what the first stores from its registers. All the stores come last, and none is to `dead`."""
    draft = first.draft()
    known: dict[View, int] = {}
    stores: dict[View, int] = {}
    for kernel in (first, second):
        lines: list[int] = []
        for line in kernel.program:
            arguments = [lines[at] for at in line.arguments]
            view = kernel.view_of(line)
            if view and line.op is STORE:
                lines.append(arguments[0])
                known[view] = stores[view] = arguments[0]
            elif view and line.op is LOAD:
                if view not in known:
                    known[view] = draft.emit(LOAD, line.dtype, (), view)
                lines.append(known[view])
            else:
                lines.append(draft.emit(line.op, line.dtype, arguments, view))
    if dead:
        del stores[dead]
    for view, source in stores.items():
        draft.emit(STORE, view.dtype, [source], view)
    ops = tuple(dict.fromkeys(first.ops + second.ops))
    return type(first)(tuple(draft.views), ops, second.line, tuple(draft.program), len(stores), second.shape)
