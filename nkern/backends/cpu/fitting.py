"""Fits a plan's kernel to the CPU: which code it needs, how it is cut into tiles, and its scratch memory.

The thread count decides only how the result is cut into tiles. No sum crosses a tile, so it never changes a bit.
"""

from nkern.backends.cpu import columns, scan, scatter
from nkern.backends.cpu.attention_fitting import of_attention, of_attention_gradient
from nkern.backends.cpu.launch import Launch, batch_of, claims_of, grained, operand_of, pieces_of, step_of
from nkern.backends.cpu.matmul_fitting import of_matmul
from nkern.backends.cpu.row_fitting import of_rows
from nkern.backends.cpu.target import Target
from nkern.infer.arguments import Shape
from nkern.infer.ir.steps import (
    AttentionGradientStep,
    AttentionStep,
    Kernel,
    MatmulStep,
    RoutineStep,
    RowStep,
    ScatterStep,
)
from nkern.infer.ir.views import View


def prepare(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    """Return the launches that carry out a kernel, in order."""
    match kernel:
        case RowStep():
            return of_rows(kernel, target, threads)
        case MatmulStep():
            return of_matmul(kernel, target, threads)
        case AttentionStep():
            return of_attention(kernel, target, threads)
        case AttentionGradientStep():
            return of_attention_gradient(kernel, target, threads)
        case ScatterStep():
            return _scatter_add(kernel, threads)
        case RoutineStep():
            return _scan(kernel, threads)
    raise AssertionError(f"the CPU has no code for a step of the kind {kernel.kind!r}.")


def _scatter_add(kernel: ScatterStep, threads: int) -> list[Launch]:
    _, values, result = kernel.views
    batch, count, width = values.shape
    claims = claims_of(values.size + result.size, threads)
    columns_in_tile = step_of(width, pieces_of(min(claims, threads), batch), 64)
    code = scatter.ScatterKernel(operand_of(values), width < 4)
    launch = Launch(code, kernel.views, (count, width), (count, columns_in_tile), result.shape[1:2])
    return [grained(launch, claims)]


def _scan(kernel: RoutineStep, threads: int) -> list[Launch]:
    options = dict(kernel.call.options)
    result = kernel.views[-1]
    views = [_down_rows(view, result.shape, options["axis"], options["backwards"]) for view in kernel.views]
    height, width = views[-1].shape[-2:]
    claims = claims_of(result.size, threads)
    is_wide = width > 1 and views[-1].strides[-1] == result.dtype.itemsize
    step = step_of(width, pieces_of(claims, batch_of(views)), 64 if is_wide else 1)
    tile = (height, min(step, columns.COLUMNS))
    code = scan.ScanKernel(operand_of(views[0]), result.dtype, options["kind"], is_wide)
    return [grained(Launch(code, views, (height, width), tile, scratch=columns.COLUMN_PITCH), claims)]


def _down_rows(view: View, shape: Shape, axis: int, backwards: bool) -> View:
    """Return an operand of a scan whose result has this shape, as matrices that are scanned from top to bottom."""
    others = [other for other, extent in enumerate(shape) if other != axis and extent > 1]
    order = [*others[:-1], axis, *others[-1:]]
    # For each axis of the view, the axis that it becomes, where that starts and its step. Those of extent 1 go.
    index = [(order.index(each), 0, 1) if each in order else (-1, 0, 0) for each in range(len(view.shape))]
    if backwards:
        index[axis] = (order.index(axis), view.shape[axis] - 1, -1)
    extents = tuple(shape[each] for each in order)
    return view.reindexed(tuple(index), extents if others else (*extents, 1))
