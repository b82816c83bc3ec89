"""The passes that a row program makes over its inner axis, on any target."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, Program, Reduction, reductions_in
from nkern.infer.ir.views import View

# How an operand runs along an axis: adjacent elements, one element for them all, or any other stride.
UNIT, SAME, STRIDED = "unit", "same", "strided"


def varying(program: Program, operands: Collection[int]) -> set[int]:
    """Return the lines whose values change along an axis, given the operands that do."""
    found: set[int] = set()
    for index, line in enumerate(program):
        if isinstance(line.op, Reduction):
            continue
        if line.op is MATMUL or line.operand in operands or not found.isdisjoint(line.arguments):
            found.add(index)
    return found


def passes(program: Program) -> list[list[int]]:
    """Return the lines that each pass is for: the reductions, level by level, and last the stores."""
    levels: list[int] = []
    for line in program:
        levels.append(max((levels[index] for index in line.arguments), default=0) + (isinstance(line.op, Reduction)))
    reductions = reductions_in(program)
    found = [[index for index in reductions if levels[index] == level] for level in range(1, max(levels) + 1)]
    return [*found, [index for index, line in enumerate(program) if line.op is STORE]]


def early_stores(program: Program, moving: Collection[int]) -> list[int]:
    """Return the stores that the last reducing pass can make, if that leaves nothing for a pass after it to sweep."""
    *levels, stores = passes(program)
    early = [index for index in stores if index in moving]
    is_ready = (
        levels and len(early) < len(stores) and set(levels[-1]).isdisjoint(needs(program, early, lambda _: False))
    )
    return early if is_ready else []


def needs(program: Program, lines: Iterable[int], known: Callable[[int], bool]) -> list[int]:
    """Return, in order, `lines` and what they need, looking no further back than what is `known`."""
    needed = set(lines)
    for index in range(max(needed, default=0), -1, -1):
        if index in needed and not known(index):
            needed.update(program[index].arguments)
    return sorted(needed)


def inputs(program: Program, lines: Sequence[int]) -> list[int]:
    """Return what a pass must evaluate at each position."""
    return [program[index].arguments[0] if isinstance(program[index].op, Reduction) else index for index in lines]


def densest_axis(views: Sequence[View], program: Program) -> int:
    """Return the axis along which the largest operand that is read steps least, preferring later ones."""
    loads = [views[line.operand] for line in program if line.op is LOAD and line.operand is not None]
    main = max(
        loads or views, key=lambda v: math.prod(n for n, stride in zip(v.shape, v.strides, strict=True) if stride)
    )
    return min(range(len(main.shape)), key=lambda axis: (abs(main.strides[axis]) or math.inf, -axis))
