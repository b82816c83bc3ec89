"""Fits a plan's kernel to the CPU: which code it needs, how it is cut into tiles, and its scratch memory.

The thread count decides only how the result is cut into tiles. No sum crosses a tile, so it never changes a bit.
"""

from nkern.backends.cpu import columns, scan, scatter
from nkern.backends.cpu.launch import (
    Launch,
    batch_of,
    claims_of,
    grained,
    operand_of,
    pieces_of,
    step_of,
)
from nkern.backends.cpu.matmul_fitting import of_attention, of_attention_gradient, of_product
from nkern.backends.cpu.row_fitting import of_rows
from nkern.backends.cpu.target import Target
from nkern.infer.ir.steps import (
    AttentionGradientStep,
    AttentionStep,
    Kernel,
    MatmulStep,
    RoutineStep,
    RowStep,
    ScatterStep,
)


def prepare(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    """Return the launches that carry out a kernel, in order."""
    match kernel:
        case RowStep():
            return of_rows(kernel, target, threads)
        case MatmulStep():
            return of_product(kernel, target, threads)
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
    (batch, count, width), claims = values.shape, claims_of(values.size + result.size, threads)
    tile = (count, step_of(width, pieces_of(min(claims, threads), batch), 64))
    launch = Launch(
        scatter.ScatterKernel(operand_of(values), width < 4), kernel.views, (count, width), tile, result.shape[1:2]
    )
    return [grained(launch, claims)]


def _scan(kernel: RoutineStep, threads: int) -> list[Launch]:
    options, result = dict(kernel.call.options), kernel.views[-1]
    axis, step = options["axis"], -1 if options["backwards"] else 1
    others = [a for a, extent in enumerate(result.shape) if a != axis and extent > 1]
    views, shape = (
        [],
        (*(result.shape[a] for a in others[:-1]), result.shape[axis], *(result.shape[a] for a in others[-1:])),
    )
    places = {a: (at, 0, 1) for at, a in enumerate([*others[:-1], axis, *others[-1:]])}
    for view in kernel.views:
        places[axis] = (places[axis][0], (view.shape[axis] - 1) * (step < 0), step)
        views.append(
            view.reindexed(
                tuple(places.get(a, (-1, 0, 0)) for a in range(len(view.shape))),
                (*shape, 1)[: len(shape) + (not others)],
            )
        )
    (height, width), claims = views[-1].shape[-2:], claims_of(result.size, threads)
    is_wide = width > 1 and views[-1].strides[-1] == result.dtype.itemsize
    tile = (height, min(step_of(width, pieces_of(claims, batch_of(views)), 64 if is_wide else 1), columns.COLUMNS))
    code = scan.ScanKernel(operand_of(views[0]), result.dtype, options["kind"], is_wide)
    return [grained(Launch(code, views, (height, width), tile, scratch=columns.COLUMN_PITCH), claims)]
