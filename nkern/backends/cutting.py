"""Cuts a few long reductions into parts that many threads can share. The parts depend on the shape alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from nkern.backends.passes import early_stores, needs, passes, varying
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import LOAD, STORE, Draft, Instruction
from nkern.infer.ir.steps import FusedKernel, RowStep
from nkern.infer.ir.views import View, merged_views

# The kind of a buffer that lasts for one step of the plan, and that all threads see.
SCRATCH: Final = "scratch"


def scratch(shape: Shape, dtype: DType, device: str) -> View:
    """Return the whole of a new buffer of that kind."""
    view = View.fresh(shape, dtype, device)
    view.buffer.kind = SCRATCH
    return view


def flat(kernel: RowStep) -> RowStep:
    """Return a kernel that does not reduce, over as few axes as it can have."""
    return replace(kernel, views=tuple(merged_views(kernel.views, range(len(kernel.views[0].shape)))))


def pruned(
    kernel: FusedKernel, program: Sequence[Instruction], views: Sequence[View], stores: Sequence[int]
) -> RowStep:
    """Return the kernel of some of a program's stores, without the lines and views that they do not need."""
    draft = Draft()
    lines: dict[int, int] = {}
    for index in needs(tuple(program), stores, lambda _: False):
        op, dtype, arguments, operand = program[index]
        view = None if operand is None else views[operand]
        lines[index] = draft.emit(op, dtype, [lines[argument] for argument in arguments], view)
    return RowStep(tuple(draft.views), kernel.ops, kernel.line, tuple(draft.program), len(stores))


def cut(kernel: RowStep, given: Sequence[View], step: int, by_columns: bool, in_turn: bool = False) -> list[RowStep]:
    """Each level of reduction becomes a kernel over parts of the rows, `step` long, and one over their results.

    If it goes `by_columns`, the axis of the views before the last is their densest. Parts that go `in_turn` take
    one element each at a time, rather than one run.
    """
    views, program, steps = list(given), list(kernel.program), list[RowStep]()
    *outer, length = shape = views[0].shape
    parts, rest = divmod(length, step)
    *levels, stores = passes(kernel.program)
    axes = tuple((axis, 0, 1) for axis in range(len(outer)))
    early = early_stores(kernel.program, varying(kernel.program, _moving(views)))

    def storing(
        lines: Sequence[Instruction], views: Sequence[View], results: Mapping[int, View], also: Sequence[int] = ()
    ) -> RowStep:
        added = [Instruction(STORE, x.dtype, (line,), len(views) + at) for at, (line, x) in enumerate(results.items())]
        return pruned(
            kernel, [*lines, *added], [*views, *results.values()], [*also, *range(len(lines), len(lines) + len(added))]
        )

    for level in levels:
        # The parts come first in memory, so that a column's results stay adjacent.
        partial = {line: scratch((parts + bool(rest), *outer), program[line].dtype, kernel.device) for line in level}
        for first, count, extent in [(0, parts, step), (parts, 1, rest)][: 1 + bool(rest)]:
            apart, along = (1, count) if in_turn else (step, 1)
            some = [
                replace(
                    x,
                    shape=(count, *outer, extent),
                    strides=(apart * x.strides[-1], *x.strides[:-1], along * x.strides[-1]),
                    offset=x.offset + first * step * x.strides[-1],
                )
                for x in views
            ]
            places = tuple((axis, 0 if axis else first, 1) for axis in range(len(shape)))
            results = {line: x.reindexed(places, some[0].shape) for line, x in partial.items()}
            steps.append(storing(program, some, results, early if level is levels[-1] else ()))
        for line, x in partial.items():
            total, turned = scratch(tuple(outer), x.dtype, kernel.device), (*outer, x.shape[0])
            merge = [Instruction(LOAD, x.dtype, (), 0), program[line]._replace(arguments=(0,))]
            steps.append(
                storing(merge, [x.reindexed(((len(outer), 0, 1), *axes), turned)], {1: total.reindexed(axes, turned)})
            )
            program[line] = Instruction(LOAD, x.dtype, (), len(views))
            views.append(total.reindexed(axes, shape))
    stores = [line for line in stores if line not in early]
    if varying(tuple(program), _moving(views)).isdisjoint(stores):
        views = [replace(x, shape=(*outer, 1)) for x in views]
    if by_columns:
        order = (*axes[:-1], (len(outer), 0, 1), (len(outer) - 1, 0, 1))
        views = [x.reindexed(order, (*outer[:-1], x.shape[-1], outer[-1])) for x in views]
    return [*steps, flat(pruned(kernel, program, views, stores))]


def _moving(views: Sequence[View]) -> list[int]:
    return [index for index, x in enumerate(views) if x.strides[-1]]
