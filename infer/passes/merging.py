"""Makes one pass over memory of two row kernels that visit the same large array in step.

Fusion joins a node with its one reader. This joins what it cannot: a stored result with the sum that reads it, and two
updates or two sums that read one operand. It runs once buffers are shared, so it sees every overwrite.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.ir.views import Buffer, View, extent_in_bytes
from nkern.infer.layout.sbp import REDUCTIONS
from nkern.infer.passes import fusion
from nkern.infer.passes.steps import Draft, Kernel, Step

# A kernel moves past at most so many steps, and grows to so many lines.
_REACH, _LINES = 8, 96
# The most columns of a product that reduces its rows, which one thread must then make whole.
NARROW = 64


def merge_passes(steps: Sequence[Step]) -> list[Step]:
    """Return the steps, with some pairs of kernels made one."""
    done: list[Step] = []
    uses = Counter(buffer for step in steps for buffer in {view.buffer for view in step.views})
    for step in steps:
        if done and (ended := _as_epilogue(done[-1], step, uses)):
            done[-1] = ended
            continue
        done.append(step)
        for at in reversed(range(max(len(done) - 1 - _REACH, 0), len(done) - 1)) if _is_candidate(step) else ():
            if _is_candidate(done[at]) and (merged := _merged(done[at], done[at + 1 : -1], step)):  # type: ignore[arg-type]
                done[at:] = merged
                break
    return done


def _as_epilogue(product: Step, step: Step, uses: Counter[Buffer]) -> Kernel | None:
    """Let a narrow product reduce each of its rows at once, and store nothing that only that reduction reads."""
    if not (
        isinstance(product, Kernel) and isinstance(step, Kernel) and (product.kind, step.kind) == ("matmul", "rows")
    ):
        return None
    result = product.views[-1]
    if step.device != "cpu" or result.size < fusion.LARGE or not 1 < result.shape[-1] <= NARROW < result.shape[-2]:
        return None
    if (
        result not in step.views
        or not _reduces(step)
        or _reduces(product)
        or any(a != b for a, b in _conflicts(product, step))
    ):
        return None
    # An epilogue has no memory in which to keep dear values from one pass to the next.
    if any(
        line.op == "gather" or (line.op in SCALAR_OPS and SCALAR_OPS[line.op].is_expensive)
        for line in product.program + step.program
    ):
        return None
    if any(x.buffer is y.buffer for x in product.views[:2] for y in step.results):
        return None
    is_dead = result.buffer.kind == "temporary" and uses[result.buffer] == 2 and result not in step.results
    return replace(_joined(product, step, [result] * is_dead), kind="matmul")


def _is_candidate(step: Step) -> bool:
    if (
        not isinstance(step, Kernel)
        or (step.kind, step.device) != ("rows", "cpu")
        or step.views[-1].size < fusion.LARGE
    ):
        return False
    return not any(x.op in ("check", "gather") for x in step.program) and not any(x.shifts for x in step.views)


def _reduces(kernel: Kernel) -> bool:
    return any(line.op in REDUCTIONS for line in kernel.program)


def _merged(first: Kernel, between: list[Step], second: Kernel) -> list[Step] | None:
    shapes = first.views[-1].shape, second.views[-1].shape
    if len(first.program) + len(second.program) > _LINES:
        return None
    if _reduces(first) and not (_reduces(second) and shapes[0] == shapes[1] and not _conflicts(first, second)):
        return None
    if len(shapes[1]) == 1 and not _reduces(second):
        second = _unmerged(second, shapes[0][1:])
    first = _unmerged(first, second.views[-1].shape[1:])
    # The first may be one patch of what the second reads. The second's other rows then come after the other patches.
    start = _first_row(first, second)
    if start is None:
        return None
    stop, rows = start + first.views[-1].shape[0], second.views[-1].shape[0]
    middle, others = _rows(second, start, stop), [_rows(second, *x) for x in [(0, start), (stop, rows)] if x[0] < x[1]]
    if any(a != b for a, b in _conflicts(first, middle)):
        return None
    if not any(_conflicts(first, step) for step in between):
        return [*between, _joined(first, middle), *others]
    if not any(_conflicts(step, middle) for step in between):
        return [_joined(first, middle), *between, *others]
    return None


def _unmerged(kernel: Kernel, tail: tuple[int, ...]) -> Kernel:
    """Return a kernel over one axis as one whose rows have this shape, if they can."""
    shape = kernel.views[-1].shape
    if len(shape) != 1 or shape[0] % math.prod(tail):
        return kernel
    new = (shape[0] // math.prod(tail), *tail)
    steps = [math.prod(new[axis + 1 :]) for axis in range(len(new))]
    views = (x.strided(new, tuple(x.strides[0] * n for n in steps)) for x in kernel.views)
    return replace(kernel, views=tuple(views))


def _first_row(first: Kernel, second: Kernel) -> int | None:
    """Return the row of the second kernel at which it is in step with the first on some large array."""
    (count, *tail), (rows, *other) = first.views[-1].shape, second.views[-1].shape
    if tail != other or 8 * count < 7 * rows or (count != rows and not tail):
        return None
    for a in reversed(first.views):
        for b in second.views:
            if (
                a.buffer is b.buffer
                and a.strides == b.strides
                and all(a.strides)
                and a.dtype.itemsize in a.strides[-2:]
            ):
                start, rest = divmod(a.offset - b.offset, a.strides[0])
                if a.buffer.kind != "counter" and not rest and 0 <= start <= rows - count:
                    return start
    return None


def _rows(kernel: Kernel, start: int, stop: int) -> Kernel:
    if (start, stop) == (0, kernel.views[-1].shape[0]):
        return kernel
    views = (
        replace(x, shape=(stop - start, *x.shape[1:]), offset=x.offset + start * x.strides[0]) for x in kernel.views
    )
    return replace(kernel, views=tuple(views), shape=None)


def _conflicts(first: Step, second: Step) -> list[tuple[View, View]]:
    """Return the views of two steps that may share bytes which one of them writes."""
    pairs = [(a, b) for a in first.results for b in second.views] + [
        (a, b) for a in first.views for b in second.results
    ]
    return [
        (a, b)
        for a, b in pairs
        if a.buffer is b.buffer and (first.kind != "rows" or second.kind != "rows" or _overlap(first, a, second, b))
    ]


def _overlap(first: Step, a: View, second: Step, b: View) -> bool:
    if a.shifts or b.shifts or any(line.op == "gather" for x in (first, second) for line in getattr(x, "program", ())):
        return True
    (low, high), (start, stop) = (extent_in_bytes(x.offset, x.shape, x.strides, x.dtype) for x in (a, b))
    return low < stop and start < high


def _joined(first: Kernel, second: Kernel, dead: Sequence[View] = ()) -> Kernel:
    """The second takes what the first stores from its registers. All the stores come last."""
    draft = Draft(first.views[: 2 * (first.kind == "matmul")])
    known: dict[View, int] = {}
    stores: dict[View, int] = {}
    for kernel in (first, second):
        lines: list[int] = []
        for line in kernel.program:
            arguments, view = [lines[at] for at in line.arguments], kernel.view_of(line)
            if view and line.op == "store":
                lines.append(arguments[0])
                known[view] = stores[view] = arguments[0]
            elif view and line.op == "load":
                if view not in known:
                    known[view] = draft.emit("load", line.dtype, (), view)
                lines.append(known[view])
            else:
                lines.append(draft.emit(line.op, line.dtype, arguments, view))
    stores = {view: source for view, source in stores.items() if view not in dead}
    for view, source in stores.items():
        draft.emit("store", view.dtype, [source], view)
    ops = tuple(dict.fromkeys(first.ops + second.ops))
    return replace(second, views=tuple(draft.views), ops=ops, program=tuple(draft.program), writes=len(stores))
