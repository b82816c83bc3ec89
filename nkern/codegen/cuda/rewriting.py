"""Rewrites a plan's kernel as what a GPU runs well: products for cuBLAS, and long reductions cut among many blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nkern.codegen.cuda.driver import Matrices
from nkern.codegen.cuda.fitting import schedule_of
from nkern.codegen.passes import needs, passes, varying
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import UnsupportedError
from nkern.infer.plan.programs import merged_views
from nkern.infer.plan.steps import Instruction, Kernel
from nkern.infer.plan.views import View, collapse

# The kind of a buffer that lasts for one step of the plan.
SCRATCH = "scratch"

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
    return _product(kernel) if kernel.kind == "matmul" else _reduction(kernel) if kernel.kind == "rows" else [kernel]


def _scratch(shape: Shape, dtype: DType) -> View:
    view = View.fresh(shape, dtype, "cuda")
    view.buffer.kind = SCRATCH
    return view


def _product(kernel: Kernel) -> list[Kernel | Product]:
    """An operand that cuBLAS cannot read is packed first. An epilogue that is more than a rounding comes after."""
    operands, result, steps = list(kernel.views[:2]), kernel.views[-1], list[Kernel | Product]()
    if max(math.prod(result.shape[:-2]), *result.shape[-2:], operands[0].shape[-1]) > _MOST_EXTENT:
        raise UnsupportedError(f"cuBLAS takes extents of up to {_MOST_EXTENT}.", "Split the product over more ranks.")
    for index, view in enumerate(operands):
        if _layout(view) is None:
            operands[index] = _scratch(view.shape, view.dtype)
            copy = (Instruction("load", view.dtype, (), 0), Instruction("store", view.dtype, (0,), 1))
            steps.append(_flat(replace(kernel, views=(view, operands[index]), program=copy, writes=1)))
    wide, layout = dtypes.widened(operands[0].dtype), _layout(result)
    is_plain = [line.op for line in kernel.program] in (["product", "store"], ["product", "cast", "store"])
    is_direct = is_plain and result.dtype in (wide, operands[0].dtype) and layout is not None and not layout.by_columns
    sums = result if is_direct else _scratch(result.shape, wide)
    steps.append(Product(views := (*operands, sums), tuple(filter(None, map(_layout, views)))))
    if not is_direct:
        program = [Instruction("load", wide, (), 1) if line.op == "product" else line for line in kernel.program]
        steps.append(_flat(_pruned(kernel, program, (sums, sums, *kernel.views[2:]))))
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


def _flat(kernel: Kernel) -> Kernel:
    return replace(kernel, kind="rows", views=tuple(merged_views(kernel.views, range(len(kernel.views[0].shape)))))


def _pruned(kernel: Kernel, program: Sequence[Instruction], views: Sequence[View]) -> Kernel:
    """Return the kernel of a program's stores, without the lines and views that they do not need."""
    stores = [index for index, line in enumerate(program) if line.op == "store"]
    lines = {old: new for new, old in enumerate(needs(tuple(program), stores, lambda _: False))}
    used = [operand for old in lines if (operand := program[old].operand) is not None]
    kept = tuple(
        Instruction(op, dtype, tuple(map(lines.get, arguments)), None if operand is None else used.index(operand))  # type: ignore[arg-type]
        for op, dtype, arguments, operand in map(program.__getitem__, lines)
    )
    return replace(kernel, views=tuple(views[operand] for operand in used), program=kept, writes=len(stores))


def _reduction(kernel: Kernel) -> list[Kernel]:
    """Each level of reduction becomes a kernel over parts of the rows, and one over their results."""
    schedule, views = schedule_of(kernel)
    *outer, length = shape = views[0].shape
    breadth = min(outer[-1], 128) if schedule == "column" else 1
    parts = min(4 * _BLOCKS * breadth // math.prod(outer), length * breadth // _LEAST, length // 64)
    if schedule == "flat" or math.prod(outer) >= _BLOCKS * breadth or parts < 4:
        return [kernel]
    step = -(-length // (64 * parts)) * 64
    parts, rest = divmod(length, step)
    program, steps = list(kernel.program), list[Kernel]()
    *levels, stores = passes(kernel.program)
    axes = tuple((axis, 0, 1) for axis in range(len(outer)))

    def storing(lines: Sequence[Instruction], views: Sequence[View], results: Mapping[int, View]) -> Kernel:
        added = [
            Instruction("store", x.dtype, (line,), len(views) + at) for at, (line, x) in enumerate(results.items())
        ]
        return _pruned(kernel, [*lines, *added], [*views, *results.values()])

    for level in levels:
        # The parts come first in memory, so that a column's results stay adjacent.
        partial = {line: _scratch((parts + bool(rest), *outer), program[line].dtype) for line in level}
        for first, count, extent in [(0, parts, step), (parts, 1, rest)][: 1 + bool(rest)]:
            cut = [
                replace(
                    x,
                    shape=(count, *outer, extent),
                    strides=(step * x.strides[-1], *x.strides),
                    offset=x.offset + first * step * x.strides[-1],
                )
                for x in views
            ]
            places = tuple((axis, 0 if axis else first, 1) for axis in range(len(shape)))
            steps.append(
                storing(
                    program[: stores[0]], cut, {line: x.reindexed(places, cut[0].shape) for line, x in partial.items()}
                )
            )
        for line, x in partial.items():
            total, turned = _scratch(tuple(outer), x.dtype), (*outer, x.shape[0])
            merge = [Instruction("load", x.dtype, (), 0), program[line]._replace(arguments=(0,))]
            steps.append(
                storing(merge, [x.reindexed(((len(outer), 0, 1), *axes), turned)], {1: total.reindexed(axes, turned)})
            )
            program[line] = Instruction("load", x.dtype, (), len(views))
            views.append(total.reindexed(axes, shape))
    if varying(tuple(program), [index for index, x in enumerate(views) if x.strides[-1]]).isdisjoint(stores):
        views = [replace(x, shape=(*outer, 1)) for x in views]
    if schedule == "column":
        order = (*axes[:-1], (len(outer), 0, 1), (len(outer) - 1, 0, 1))
        views = [x.reindexed(order, (*outer[:-1], x.shape[-1], outer[-1])) for x in views]
    return [*steps, _flat(_pruned(kernel, program, views))]
