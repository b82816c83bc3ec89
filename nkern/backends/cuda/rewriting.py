"""Rewrites a plan's kernel as what a GPU runs well: products for cuBLAS, and long reductions cut among many blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.backends.cuda.driver import Matrices
from nkern.backends.cuda.fitting import schedule_of
from nkern.backends.cutting import cut, flat, pruned, scratch
from nkern.backends.passes import passes
from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, Instruction
from nkern.infer.ir.scalar import cast
from nkern.infer.ir.steps import Kernel, MatmulStep, RowStep
from nkern.infer.ir.views import View, collapse

# A reduction is cut if it has fewer blocks than this, into parts with at least this many elements for each block.
_BLOCKS, _LEAST = 256, 2**14
_MOST_EXTENT = 2**31 - 1


@dataclass(frozen=True)
class Product:
    """A call of cuBLAS, on three views."""

    views: tuple[View, ...]
    layouts: tuple[Matrices, ...]


def rewritten(kernel: Kernel) -> Sequence[Kernel | Product]:
    """Return what carries out a kernel, in order."""
    if isinstance(kernel, MatmulStep):
        return _product(kernel)
    return _reduction(kernel) if isinstance(kernel, RowStep) else [kernel]


def _product(kernel: MatmulStep) -> list[Kernel | Product]:
    """An operand that cuBLAS cannot read is packed first. An epilogue that is more than a rounding comes after."""
    operands, result, steps = list(kernel.views[:2]), kernel.views[-1], list[Kernel | Product]()
    if max(math.prod(result.shape[:-2]), *result.shape[-2:], operands[0].shape[-1]) > _MOST_EXTENT:
        raise UnsupportedError(f"cuBLAS takes extents of up to {_MOST_EXTENT}.", "Split the product over more ranks.")
    for index, view in enumerate(operands):
        if _layout(view) is None:
            operands[index] = scratch(view.shape, view.dtype, "cuda")
            steps.append(RowStep.copy(view, operands[index], kernel.ops, kernel.line))
    wide, layout = dtypes.widened(operands[0].dtype), _layout(result)
    is_plain = [line.op for line in kernel.program] in ([MATMUL, STORE], [MATMUL, cast, STORE])
    is_direct = is_plain and result.dtype in (wide, operands[0].dtype) and layout is not None and not layout.by_columns
    sums = result if is_direct else scratch(result.shape, wide, "cuda")
    steps.append(Product(views := (*operands, sums), tuple(filter(None, map(_layout, views)))))
    if not is_direct:
        program = [Instruction(LOAD, wide, (), 1) if line.op is MATMUL else line for line in kernel.program]
        steps.append(flat(pruned(kernel, program, (sums, sums, *kernel.views[2:]), passes(kernel.program)[-1])))
    return steps


def _layout(view: View) -> Matrices | None:
    size, (rows, columns), (down, across) = view.dtype.itemsize, view.shape[-2:], view.strides[-2:]
    _, (steps,) = collapse(view.shape[:-2], [view.strides[:-2]])
    if len(steps) > 1 or min(steps, default=0) < 0:
        return None
    for by_columns, lines, length, pitch, unit in [
        (False, rows, columns, down, across),
        (True, columns, rows, across, down),
    ]:
        pitch = pitch // size if lines > 1 else length
        if (unit == size or length == 1) and length <= pitch <= _MOST_EXTENT:
            return Matrices(view.dtype, by_columns, pitch, sum(steps) // size)
    return None


def _reduction(kernel: RowStep) -> list[RowStep]:
    schedule, views = schedule_of(kernel)
    *outer, length = views[0].shape
    breadth = min(outer[-1], 128) if schedule == "column" else 1
    parts = min(4 * _BLOCKS * breadth // math.prod(outer), length * breadth // _LEAST, length // 64)
    if schedule == "flat" or math.prod(outer) >= _BLOCKS * breadth or parts < 4:
        return [kernel]
    return cut(kernel, views, -(-length // (64 * parts)) * 64, schedule == "column")
