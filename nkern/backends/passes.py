"""The passes that a row program makes over its inner axis, on any back end."""

import math
from collections.abc import Collection, Container, Iterable, Sequence

from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, Program, Reduction, reductions_in
from nkern.infer.ir.views import View

# How an operand runs along an axis: adjacent elements, one element for them all, or any other stride.
UNIT = "unit"
SAME = "same"
STRIDED = "strided"


def varying(program: Program, operands: Collection[int]) -> set[int]:
    """Return the lines whose values change along an axis, given the operands that do."""
    found: set[int] = set()
    for index, line in enumerate(program):
        if isinstance(line.op, Reduction):
            continue
        if line.op is MATMUL or line.operand in operands or not found.isdisjoint(line.arguments):
            found.add(index)
    return found


def steady(program: Program, moving: Container[int]) -> set[int]:
    """Return the other lines, given those that vary."""
    return {index for index in range(len(program)) if index not in moving}


def passes(program: Program) -> list[list[int]]:
    """Return the lines that each pass is for: the reductions, level by level, and last the stores."""
    reductions = reductions_in(program)
    # How many reductions in a row lead to each line.
    levels: list[int] = []
    for index, line in enumerate(program):
        level = max((levels[argument] for argument in line.arguments), default=0)
        levels.append(level + 1 if index in reductions else level)
    found = [[index for index in reductions if levels[index] == level] for level in range(1, max(levels) + 1)]
    return [*found, [index for index, line in enumerate(program) if line.op is STORE]]


def early_stores(program: Program, moving: Collection[int]) -> list[int]:
    """Return the stores that the last reducing pass can make, if that leaves nothing for a pass after it to sweep."""
    *levels, stores = passes(program)
    early = [index for index in stores if index in moving]
    if not levels or len(early) == len(stores):
        return []
    return early if set(levels[-1]).isdisjoint(needs(program, early)) else []


def needs(program: Program, lines: Iterable[int], known: Container[int] = ()) -> list[int]:
    """Return, in order, `lines` and what they need, looking no further back than the lines that are `known`."""
    needed = set(lines)
    for index in range(max(needed, default=0), -1, -1):
        if index in needed and index not in known:
            needed.update(program[index].arguments)
    return sorted(needed)


def inputs(program: Program, lines: Sequence[int]) -> list[int]:
    """Return what a pass for some lines must evaluate at each position: a reduction's argument, or else the line."""
    return [program[index].arguments[0] if isinstance(program[index].op, Reduction) else index for index in lines]


def pass_needs(program: Program, lines: Sequence[int], known: Container[int] = ()) -> list[int]:
    """Return the `needs` of a pass's `inputs`."""
    return needs(program, inputs(program, lines), known)


def densest_axis(views: Sequence[View], program: Program) -> int:
    """Return the axis along which the largest operand that is read steps least, preferring later ones."""
    loads = [views[line.operand] for line in program if line.op is LOAD and line.operand is not None]
    largest = max(loads or views, key=_distinct_elements)
    return min(range(len(largest.shape)), key=lambda axis: (abs(largest.strides[axis]) or math.inf, -axis))


def _distinct_elements(view: View) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride)
