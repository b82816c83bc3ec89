"""How an operand runs along a vector's lanes, and the loads and stores that spare it a gather or a scatter."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from nkern.backends.cpu.emitter import Mask, Pointer
from nkern.backends.llvm.vectors import Vec
from nkern.backends.passes import SAME, STRIDED, UNIT
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import LOAD, STORE, Instruction
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import BufferKind, View

# How an operand runs besides the ways of `passes`: over every other element, perhaps with the next operand in between,
# as the parts of complex numbers do.
PAIRED = "paired"
FIRST = "first"
SECOND = "second"
PAIRS = (PAIRED, FIRST, SECOND)
# Or backwards over adjacent ones.
REVERSED = "reversed"


def access_of(view: View) -> str:
    """Return how a view runs along its last axis."""
    if view.buffer.kind is BufferKind.COUNTER:
        return STRIDED if view.strides[-1] or view.shape[-1] == 1 else SAME
    if view.shape[-1] == 1 and view.buffer.kind not in (BufferKind.CONSTANT, BufferKind.FAULT):
        return UNIT
    size = view.dtype.itemsize
    if view.strides[-1] == 2 * size and size >= 4:
        return PAIRED
    return {size: UNIT, -size: REVERSED, 0: SAME}.get(view.strides[-1], STRIDED)


def accesses(kernel: RowStep, views: Sequence[View]) -> tuple[str, ...]:
    """Return each view's. Neighbouring lines may load, or store, the two halves of each pair of elements."""
    found = list(map(access_of, views))
    for a, b in itertools.pairwise(kernel.program):
        at = a.operand
        if at is None or a.op is not b.op or a.op not in (LOAD, STORE) or b.operand != at + 1:
            continue
        beside = replace(views[at], offset=views[at].offset + a.dtype.itemsize)
        if found[at] == PAIRED and views[at + 1] == beside:
            found[at : at + 2] = FIRST, SECOND
    return tuple(found)


def paired(at: Pointer, access: str, line: Instruction, stored: Sequence[Vec], lanes: int, mask: Mask) -> Vec:
    """Load or store every other element as a vector of twice the lanes.

    The second of a pair is given the first's address, and stores them both.
    """
    doubled = [lane // 2 for lane in range(2 * lanes)]
    wanted = None if mask is None else mask.shuffle(doubled)
    if access == PAIRED:
        is_even = (at.emitter.counting(2 * lanes, dtypes.int32) & 1).equals(0)
        wanted = is_even if wanted is None else is_even & wanted
    if line.op is LOAD:
        first = 1 if access == SECOND else 0
        return at.load(line.dtype, 2 * lanes, wanted).shuffle(range(first, 2 * lanes, 2))
    if access != FIRST:
        picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        at.store(stored[0].splat(lanes).shuffle(picks, stored[-1].splat(lanes)), line.dtype, wanted)
    return stored[-1]


def backwards(at: Pointer, dtype: dtypes.DType, lanes: int, mask: Mask) -> Vec:
    """Load the element at an address and those before it."""
    turned = range(lanes - 1, -1, -1)
    wanted = None if mask is None else mask.shuffle(turned)
    return (at + (1 - lanes) * dtype.itemsize).load(dtype, lanes, wanted).shuffle(turned)
